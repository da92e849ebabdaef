"""A request's generation options, over the server's defaults."""

import dataclasses
import math
from typing import Any

from ternary.engine.options import ChatOptions, GenerationOptions
from ternary.server.errors import ApiError
from ternary.server.fields import Fields, take, without_nulls
from ternary.server.messages import take_tools

CONSTRAINTS = ("json_schema", "regex", "grammar")
_THINKING = ("enable_thinking", "reasoning_effort")
_MAX_ALTERNATIVES = 20
# Other servers' names for our options, and the value of each that means "off".
_ALIASES = {
    "n_predict": ("max_tokens", -1),
    "repetition_penalty": ("repeat_penalty", 1),
    "reasoning_budget_tokens": ("reasoning_budget", -1),
    "thinking_budget_tokens": ("reasoning_budget", -1),
}


def take_options(fields: Fields, chat: bool, defaults: Fields) -> Fields:
    names = [field.name for field in dataclasses.fields(ChatOptions if chat else GenerationOptions)]
    _rename(fields, names)
    given: Fields = {"logprobs": _take_logprobs(fields, chat)}
    if chat:
        given["tools"] = take_tools(fields) or None
    given |= {name: fields.pop(name) for name in names if name in fields and name != "stages"}
    _read_idle_values(given)
    if "logit_bias" in given:
        given["logit_bias"] = _logit_bias(given["logit_bias"])
    if (schema := _schema(take(fields, "response_format", dict, {}))) is not None:
        given["json_schema"] = schema
    for flag in given.keys() & {"ignore_eos", "draft"}:
        given[flag] = take(given, flag, bool)
    return _over_defaults(given, {name: value for name, value in defaults.items() if name in names})


def _rename(fields: Fields, names: list[str]) -> None:
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    for alias, (name, off) in _ALIASES.items():
        if alias in fields and name in names:
            value = fields.pop(alias)
            if fields.get(name, off) == off:
                fields[name] = value
            elif value not in (off, fields[name]):
                raise ApiError(400, f"{alias} is another name for {name}, but their values differ", alias)


def _read_idle_values(given: Fields) -> None:
    """Clients' ways to say "off"."""
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if type(seed := given.get("seed")) is int and seed < 0:
        given["seed"] = None if seed == -1 else seed % 2**64  # -1 is llama.cpp's "random"
    if isinstance(stop := given.get("stop"), list):
        given["stop"] = [text for text in stop if text != ""]
    for name in ("stop", "regex", "grammar", "reasoning_effort"):
        if given.get(name) == "":
            given[name] = None


def _over_defaults(given: Fields, defaults: Fields) -> Fields:
    """What the request says wins, also where the server's flag says it under another name."""
    if any(given.get(name) is not None for name in CONSTRAINTS):
        defaults = {name: value for name, value in defaults.items() if name not in CONSTRAINTS}
    variables = take(given, "chat_template_kwargs", dict, {})
    default_variables = dict(defaults.pop("chat_template_kwargs", None) or {})
    for name in _THINKING:
        if name in default_variables:
            defaults.setdefault(name, default_variables.pop(name))
    said = without_nulls({name: variables.get(name, given.get(name)) for name in _THINKING})
    if said:
        defaults.pop("enable_thinking", None)
        if "reasoning_effort" in said or defaults.get("reasoning_effort") == "none":
            defaults.pop("reasoning_effort", None)
    if variables or default_variables:
        given["chat_template_kwargs"] = default_variables | variables
    return defaults | given


def _take_logprobs(fields: Fields, chat: bool) -> int | None:
    if chat or isinstance(fields.get("logprobs"), bool):
        wanted, alternatives = take(fields, "logprobs", bool, False), take(fields, "top_logprobs", int, 0)
        if alternatives and not wanted:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        alternatives = alternatives if wanted else None
    else:
        alternatives = take(fields, "logprobs", int, None)
    if (alternatives or 0) > _MAX_ALTERNATIVES:
        raise ApiError(400, f"logprobs can have at most {_MAX_ALTERNATIVES} alternatives", "logprobs")
    return alternatives


def _logit_bias(biases: Any) -> dict[int, Any]:
    """OpenAI's object, or llama-server's list of pairs."""
    if isinstance(biases, list) and all(
        isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in biases
    ):
        biases = {str(token): bias for token, bias in biases}
    if not isinstance(biases, dict) or not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in biases):
        raise ApiError(400, "logit_bias must map token ids to numbers", "logit_bias")
    return {int(token): -math.inf if bias is False else bias for token, bias in biases.items()}


def _schema(response_format: Fields) -> Fields | None:
    kind = response_format.get("type")
    if kind == "text" or not response_format:
        return None
    if kind == "json_object":
        return take(response_format, "schema", dict, {"type": "object"})
    if kind == "json_schema":
        holder = take(response_format, "json_schema", dict, response_format if "schema" in response_format else ...)
        return take(holder, "schema", dict, {})
    raise ApiError(400, "response_format.type must be text, json_object or json_schema", "response_format")

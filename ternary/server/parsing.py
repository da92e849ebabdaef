"""From OpenAI's request fields to generations. A field is used, or harmless, or refused by name."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from ternary.engine.generation import Generation
from ternary.engine.loaded import LoadedModel
from ternary.engine.options import GenerationOptions
from ternary.server.errors import ApiError

Fields = dict[str, Any]
MAX_CHOICES = 128
MAX_INPUTS = 2048
_MAX_ALTERNATIVES = 20
_OPTIONS = [field.name for field in dataclasses.fields(GenerationOptions) if field.name not in ("stages", "logprobs")]
_HARMLESS = {
    "model",
    "parsed",  # the openai client adds it to a message that it has parsed
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
    "cache_prompt",
}
# Unsupported, but with values that ask for nothing.
_IDLE: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
}


@dataclass(frozen=True)
class Completion:
    generations: list[Generation]  # one for each choice
    choices_per_prompt: int
    stream: bool
    stream_usage: bool


def parse_completion(fields: Fields, model: LoadedModel, chat: bool, draft: bool) -> Completion:
    stream, count = _take(fields, "stream", bool, False), _take(fields, "n", int, 1)
    stream_usage = _take(_take(fields, "stream_options", dict, {}), "include_usage", bool, False)
    prompts: list[Any] = [_messages(_take(fields, "messages", list))] if chat else _texts(fields, "prompt", MAX_CHOICES)
    if not 0 < count * len(prompts) <= MAX_CHOICES:
        raise ApiError(400, f"n times the number of prompts must be from 1 to {MAX_CHOICES}", "n")
    options = _options(fields, chat, draft)
    _refuse_the_rest(fields)
    generations = []
    for prompt in prompts:
        if chat:
            first = model.chat_generation(prompt, options)
        else:
            first = model.generation(model.prompt_ids(prompt, special=True), options)
        generations.append(first)
        for index in range(1, count):
            seed = None if options.seed is None else options.seed + index
            generations.append(model.generation(first.prompt, dataclasses.replace(options, seed=seed)))
    return Completion(generations, count, stream, stream_usage)


def parse_embedding(fields: Fields, model: LoadedModel) -> tuple[list[list[int]], bool]:
    """The inputs' tokens, and whether to answer in base64."""
    texts, encoding = _texts(fields, "input", MAX_INPUTS), _take(fields, "encoding_format", str, "float")
    if encoding not in ("float", "base64"):
        raise ApiError(400, "encoding_format must be float or base64", "encoding_format")
    if _take(fields, "dimensions", int, model.config.width) != model.config.width:
        raise ApiError(400, f"dimensions can only be the model's own, {model.config.width}", "dimensions")
    _refuse_the_rest(fields)
    return [model.prompt_ids(text) for text in texts], encoding == "base64"


def _take(fields: Fields, name: str, kind: type, default: Any = ...) -> Any:
    value = fields.pop(name, None)
    if value is None and default is not ...:
        return default
    if type(value) is not kind:
        wanted = {bool: "true or false", int: "an integer", str: "a string", list: "an array", dict: "an object"}[kind]
        raise ApiError(400, f"{name} {'is required, and ' * (value is None)}must be {wanted}", name)
    return value


def _refuse_the_rest(fields: Fields) -> None:
    for name, value in fields.items():
        if name not in _HARMLESS and value not in _IDLE.get(name, []):
            raise ApiError(400, f"the parameter {name[:100]!r} is not supported", name)


def _texts(fields: Fields, name: str, most: int) -> list[Any]:
    """A string or token ids, or a list of either."""
    value = fields.pop(name, None)
    if not isinstance(value, str | list) or value == []:
        raise ApiError(400, f"{name} must be a string, an array of token ids, or an array of either", name)
    texts = [value] if isinstance(value, str) or type(value[0]) is int else value
    if len(texts) > most:
        raise ApiError(400, f"{name} has {len(texts)} entries, more than the limit of {most}", name)
    return texts


def _messages(messages: list[Any]) -> list[dict[str, str]]:
    plain = []
    for message in messages:
        if not isinstance(message, dict):
            raise ApiError(400, "each message must be an object", "messages")
        role, content = _take(message, "role", str), message.pop("content", None)
        if role not in ("system", "developer", "user", "assistant"):
            raise ApiError(400, f"the role {role[:100]!r} is not supported", "messages")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise ApiError(400, "only text parts are supported in a message's content", "messages")
            content = "\n".join(_take(part, "text", str) for part in content)
        named = {"name": _take(message, "name", str)} if message.get("name") else {}
        _refuse_the_rest({name: value for name, value in message.items() if value})
        plain.append({"role": "system" if role == "developer" else role, "content": content, **named})
    return plain


def _options(fields: Fields, chat: bool, draft: bool) -> GenerationOptions:
    given: Fields = {"draft": draft} | {name: fields.pop(name) for name in _OPTIONS if name in fields}
    if "max_completion_tokens" in fields:
        given["max_tokens"] = fields.pop("max_completion_tokens")
    if type(seed := given.get("seed")) is int and seed < 0:
        given["seed"] = None if seed == -1 else seed % 2**64  # -1 is llama.cpp's "random"
    if "logit_bias" in given:
        given["logit_bias"] = _logit_bias(_take(given, "logit_bias", dict))
    if "response_format" in fields and (schema := _schema(_take(fields, "response_format", dict))) is not None:
        given["json_schema"] = schema
    if chat:
        alternatives = _take(fields, "top_logprobs", int, 0)
        if _take(fields, "logprobs", bool, False):
            given["logprobs"] = alternatives
        elif alternatives:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    else:
        given["logprobs"] = _take(fields, "logprobs", int, None)
    if (given.get("logprobs") or 0) > _MAX_ALTERNATIVES:
        raise ApiError(400, f"logprobs can have at most {_MAX_ALTERNATIVES} alternatives", "logprobs")
    for flag in ("ignore_eos", "draft"):
        given[flag] = _take(given, flag, bool, False)
    return GenerationOptions(**given)


def _logit_bias(biases: Fields) -> dict[int, Any]:
    if not all(token.isascii() and token.isdecimal() and len(token) < 10 for token in biases):
        raise ApiError(400, "logit_bias must map token ids to numbers", "logit_bias")
    return {int(token): -math.inf if bias is False else bias for token, bias in biases.items()}


def _schema(response_format: Fields) -> Fields | None:
    kind = response_format.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return _take(response_format, "schema", dict, {"type": "object"})
    if kind == "json_schema":
        return _take(_take(response_format, "json_schema", dict), "schema", dict, {})
    raise ApiError(400, "response_format.type must be text, json_object or json_schema", "response_format")

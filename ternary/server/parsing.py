"""From OpenAI's request fields to generations. A field is used, or harmless, or refused by name."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ternary.engine.generation import Generation
from ternary.engine.loaded import LoadedModel
from ternary.engine.options import GenerationOptions
from ternary.errors import ContextError
from ternary.server.errors import ApiError

Fields = dict[str, Any]
MAX_CHOICES = 128
MAX_INPUTS = 2048
MAX_LOGPROBS = 1 << 24  # that one request could come to
_MAX_ALTERNATIVES = 20
_SCOPE = ("user", "safety_identifier", "prompt_cache_key")  # requests share a cached prefix only if these agree
_OPTIONS = [each.name for each in dataclasses.fields(GenerationOptions) if each.name not in ("stages", "logprobs")]
_HARMLESS = {
    "model",
    "parsed",  # the openai client adds it to a message that it has parsed
    "metadata",
    "store",
    "service_tier",
    "parallel_tool_calls",
    "cache_prompt",  # this and the scope matter only to completions
    *_SCOPE,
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
    "truncate": [False],  # only a conversation has turns to drop
}


@dataclass
class Completion:
    chat: bool
    choices_per_prompt: int = 1
    stream: bool = False
    stream_usage: bool = False
    has_schema: bool = False
    generations: list[Generation] = field(default_factory=list)  # one for each choice
    text_starts: list[int] = field(default_factory=list)  # for each choice, its prompt's characters


@dataclass
class Embedding:
    as_base64: bool = False
    inputs: list[np.ndarray] = field(default_factory=list)


def parse_completion(body: bytes, job: Completion, model: LoadedModel, defaults: Fields) -> Iterator[None]:
    """Fills `job` in steps, between which it can be dropped."""
    fields = _fields(body)
    job.stream = _take(fields, "stream", bool, False)
    job.choices_per_prompt = count = _take(fields, "n", int, 1)
    job.stream_usage = _take(_take(fields, "stream_options", dict, {}), "include_usage", bool, False)
    prompts: list[Any] = (
        [_messages(_take(fields, "messages", list))] if job.chat else _texts(fields, "prompt", MAX_CHOICES)
    )
    if not 0 < count * len(prompts) <= MAX_CHOICES:
        raise ApiError(400, f"n times the number of prompts must be from 1 to {MAX_CHOICES}", "n")
    truncate = job.chat and _take(fields, "truncate", bool, False)
    scope, reuses_prefix = _scope(fields), _take(fields, "cache_prompt", bool, True)
    options = model.options(_options(fields, job.chat, defaults))
    _refuse_the_rest(fields)
    job.has_schema = options.json_schema is not None
    _check_reply_size(options, count * len(prompts), model.context)
    for prompt in prompts:
        if job.chat:
            first, start = model.chat_generation(prompt, options, truncate), 0
        else:
            first = model.generation(_ids(model, prompt, partial(model.prompt_ids, special=True)), options)
            start = 0 if options.logprobs is None else _characters(model, prompt)
        for index in range(count):
            if job.generations:  # not after the last, which would cost a small request a turn among large ones
                yield
            seed = None if options.seed is None else options.seed + index
            generation = model.generation(first.prompt, dataclasses.replace(options, seed=seed)) if index else first
            generation.cache_scope, generation.reuses_prefix = scope, reuses_prefix
            generation.dropped_messages = first.dropped_messages
            job.generations.append(generation)
            job.text_starts.append(start)


def parse_embedding(body: bytes, job: Embedding, model: LoadedModel) -> Iterator[None]:
    """Fills `job` in steps, between which it can be dropped."""
    fields = _fields(body)
    texts, encoding = _texts(fields, "input", MAX_INPUTS), _take(fields, "encoding_format", str, "float")
    if encoding not in ("float", "base64"):
        raise ApiError(400, "encoding_format must be float or base64", "encoding_format")
    if _take(fields, "dimensions", int, model.config.width) != model.config.width:
        raise ApiError(400, f"dimensions can only be the model's own, {model.config.width}", "dimensions")
    _refuse_the_rest(fields)
    job.as_base64 = encoding == "base64"
    for index, text in enumerate(texts):
        if index:
            yield
        if not (ids := _ids(model, text, model.embedding_ids)):
            raise ApiError(400, f"input {index} is empty, so it has no vector", "input")
        job.inputs.append(np.array(ids, np.int32))  # compact, as it may wait long


def _fields(body: bytes) -> Fields:
    """The body's fields, without those that are null."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the request's body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def _ids(model: LoadedModel, text: Any, encode: Callable[[Any], list[int]]) -> list[int]:
    if isinstance(text, list) and len(text) > model.context:
        raise ContextError(f"{len(text)} tokens are more than the context of {model.context} (-c)")
    return encode(text)


def _characters(model: LoadedModel, prompt: str | list[int]) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return len(model.tokenizer.decode(token for token in prompt if token < len(model.tokenizer)))


def _scope(fields: Fields) -> bytes:
    names = [fields.pop(name) if type(fields.get(name)) is int else _take(fields, name, str, None) for name in _SCOPE]
    return hashlib.sha256(json.dumps(names).encode()).digest()


def _check_reply_size(options: GenerationOptions, choices: int, context: int) -> None:
    tokens = context if options.max_tokens is None or options.max_tokens < 0 else min(options.max_tokens, context)
    if options.logprobs is not None and (most := choices * tokens * (1 + options.logprobs)) > MAX_LOGPROBS:
        cause = f"the reply could hold {most} log-probabilities, more than the limit of {MAX_LOGPROBS}"
        raise ApiError(400, f"{cause}: set a lower max_tokens", "max_tokens")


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
    fields.clear()  # a harmless field may be large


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


def _options(fields: Fields, chat: bool, defaults: Fields) -> Fields:
    given = {"draft": True} | defaults | {name: fields.pop(name) for name in _OPTIONS if name in fields}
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
    return given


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

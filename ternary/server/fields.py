"""Reading a request's fields. Each is taken out as it is used; what is left must be harmless, or is refused by name."""

import json
from collections.abc import Callable, Collection
from typing import Any

from ternary.engine.loaded import LoadedModel
from ternary.errors import ContextError
from ternary.server.errors import ApiError

Fields = dict[str, Any]
SCOPE = ("user", "safety_identifier", "prompt_cache_key")  # requests share a cached prefix only if these agree
_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "an array", dict: "an object"}
_HARMLESS = {
    *("model", "metadata", "store", "service_tier"),
    *("prediction", "prompt_cache_retention", "cache_prompt", *SCOPE),  # these could change only the speed
    *("parallel_tool_calls", "max_tool_calls"),  # where there are no tools, and for built-in ones
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent"),  # settings of samplers that must be off
}
# Not supported, or not on every endpoint, but with values that ask for nothing.
_IDLE: dict[str, list[Any]] = {
    **{name: [[]] for name in ("tools", "functions", "lora")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    **{name: [False] for name in ("echo", "truncate", "background", "use_beam_search", "timings_per_token")},
    **{name: [0] for name in ("top_logprobs", "n_probs", "min_tokens", "min_keep")},
    **{name: [0] for name in ("mirostat", "xtc_probability", "dynatemp_range", "top_a")},
    **{name: [1] for name in ("best_of", "length_penalty", "tfs_z")},
    "top_n_sigma": [-1, 0],
    "modalities": [["text"]],
    "suffix": [""],
    "verbosity": ["medium"],
    "reasoning_format": ["auto", "deepseek"],
}


def read_fields(body: bytes) -> Fields:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the request's body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    return without_nulls(fields)


def without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def take(fields: Fields, name: str, kind: type, default: Any = ...) -> Any:
    value = fields.pop(name, None)
    if value is None and default is not ...:
        return default
    if type(value) is not kind:
        raise ApiError(400, f"{name} {'is required, and ' * (value is None)}must be {_KINDS[kind]}", name)
    return value


def take_objects(fields: Fields, name: str, default: Any = ...) -> list[Fields]:
    items = take(fields, name, list, default)
    if not all(isinstance(item, dict) for item in items):
        raise ApiError(400, f"each entry of {name} must be an object", name)
    return list(map(without_nulls, items))


def take_texts(fields: Fields, name: str, most: int) -> list[Any]:
    """A string or token ids, or a list of either."""
    value = fields.pop(name, None)
    if not isinstance(value, str | list) or value == []:
        raise ApiError(400, f"{name} must be a string, an array of token ids, or an array of either", name)
    texts = [value] if isinstance(value, str) or type(value[0]) is int else value
    if len(texts) > most:
        raise ApiError(400, f"{name} has {len(texts)} entries, more than the limit of {most}", name)
    return texts


def token_ids(model: LoadedModel, text: Any, encode: Callable[[Any], list[int]]) -> list[int]:
    if isinstance(text, list) and len(text) > model.context:
        raise ContextError(f"{len(text)} tokens are more than the context of {model.context} (-c)")
    return encode(text)


def refuse_the_rest(fields: Fields) -> None:
    for name, value in fields.items():
        if name not in _HARMLESS and value not in _IDLE.get(name, []):
            raise ApiError(400, f"the parameter {name[:100]!r} is not supported", name)
    fields.clear()  # a harmless field may be large


def refuse_unless_empty(fields: Fields, owner: str, harmless: Collection[str] = ()) -> None:
    """For what is left of an object inside the request, such as a message."""
    for name, value in fields.items():
        if value and name not in harmless:
            raise ApiError(400, f"the field {name[:100]!r} of {owner} is not supported", name)

"""Messages in the shapes of OpenAI's chat API, checked and put as templates expect them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ternary.errors import TernaryError
from ternary.tokenizer.limits import check_count

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
_MAX_NESTING = 128


def check_messages(messages: Any, limit: int | None) -> list[Message]:
    """The messages as plain dicts, lists and strings, so that a template reaches none of the caller's objects."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise TernaryError("messages must be a non-empty list of mappings with a 'role' and a 'content'")
    check_count(len(messages), limit)
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def map_strings(value: Any, change: Callable[[str], Any], what: str = "a message", depth: int = 0) -> Any:
    """A copy of JSON-like data with each string changed. Messages may carry more than a role and a content."""
    if depth > _MAX_NESTING:
        raise TernaryError(f"{what} is nested more than {_MAX_NESTING} levels deep")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(str(key)): map_strings(item, change, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change, what, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise TernaryError(f"{what} may hold only strings, numbers, lists and mappings, not {type(value).__name__}")


def _checked(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise TernaryError(f"{where} must be a mapping, not {type(given).__name__}")
    message = {key: value for key, value in map_strings(given, str.__str__).items() if value is not None}
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise TernaryError(f"{where} has a part that is not text")
        message["content"] = "\n".join(part["text"] for part in parts)
    for key in ("role", "content"):
        if not isinstance(message.get(key), str):
            raise TernaryError(f"{where} needs a string as its {key!r}")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise TernaryError(f"{where} needs a string as its 'reasoning_content'")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise TernaryError(f"{where}.tool_calls must be a list")
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _call(call: Any, where: str) -> dict[str, Any]:
    """Clients send the arguments as JSON text, and templates want a mapping."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TernaryError(f"{where} needs a 'function' with a 'name'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = map_strings(json.loads(arguments), str, where)
        except (ValueError, RecursionError) as error:
            raise TernaryError(f"the arguments of {where} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise TernaryError(f"the arguments of {where} must be a JSON object")
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else {"type": "function", "function": function}

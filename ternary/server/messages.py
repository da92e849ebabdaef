"""A chat request's messages and tools, without what clients add for their own use."""

from collections.abc import Collection

from ternary.server.errors import ApiError
from ternary.server.fields import Fields, refuse_unless_empty, take, take_objects, without_nulls

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def take_messages(fields: Fields, system_prompt: str | None) -> list[Fields]:
    """`system_prompt` is for a conversation that has none of its own."""
    messages = list(map(_message, take_objects(fields, "messages")))
    if system_prompt and messages and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def take_text(fields: Fields, name: str, kinds: Collection[str] = ("text",)) -> str:
    """A string, or parts of these kinds."""
    if not isinstance(fields.get(name), list):
        return take(fields, name, str)
    parts = take_objects(fields, name)
    for part in parts:
        if (kind := take(part, "type", str)) not in kinds:
            raise ApiError(400, f"only text parts are supported in {name}, not {kind[:100]!r}", name)
    return "\n".join(take(part, "text", str) for part in parts)


def take_tools(fields: Fields) -> list[Fields]:
    tools = []
    for tool in take_objects(fields, "tools", []):
        function = _function(tool, "tools")
        take(function, "strict", bool, False)  # every call fits its schema
        refuse_unless_empty(tool, "a tool", ["cache_control"])
        tools.append({"type": "function", "function": function})
    return tools


def check_is_function(item: Fields, parameter: str) -> None:
    if (kind := take(item, "type", str, "function")) != "function":
        raise ApiError(400, f"{parameter} can only be of the type 'function', not {kind[:100]!r}", parameter)


def _function(item: Fields, parameter: str) -> Fields:
    check_is_function(item, parameter)
    if not isinstance(function := item.pop("function", None), dict):
        raise ApiError(400, f"each entry of {parameter} needs an object named function", parameter)
    return without_nulls(function)


def _message(given: Fields) -> Fields:
    if (role := take(given, "role", str)) not in _ROLES:
        raise ApiError(400, f"the role {role[:100]!r} is not supported", "messages")
    if role == "assistant":
        given.setdefault("content", "")
    message = {"role": _ROLES[role], "content": take_text(given, "content")}
    optional = {"name": take(given, "name", str, None)}
    if role == "assistant":
        other_name = take(given, "reasoning", str, None)  # vLLM's and Ollama's
        optional["reasoning_content"] = take(given, "reasoning_content", str, None) or other_name
        optional["tool_calls"] = list(map(_call, take_objects(given, "tool_calls", [])))
    elif role == "tool":
        optional["tool_call_id"] = take(given, "tool_call_id", str, None)
    refuse_unless_empty(given, f"a message from the {role}", ["parsed", "cache_control", "metadata"])
    return message | {name: value for name, value in optional.items() if value}


def _call(given: Fields) -> Fields:
    function = _function(given, "tool_calls")
    plain = {"name": take(function, "name", str), "arguments": function.pop("arguments", None) or "{}"}
    call = without_nulls({"id": take(given, "id", str, None), "type": "function", "function": plain})
    refuse_unless_empty(given | function, "a tool call", ["index", "parsed_arguments"])  # the openai client adds these
    return call

"""From a request to /v1/responses to the chat request that says the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ternary.engine.loaded import LoadedModel
from ternary.server.completions import Completion, fill_completion
from ternary.server.errors import ApiError
from ternary.server.fields import Fields, read_fields, refuse_unless_empty, take, take_objects, without_nulls
from ternary.server.messages import check_is_function, take_text
from ternary.server.settings import Settings

_STATELESS = "this server stores nothing, so send the whole conversation as input, with store: false"
_REPEATED = ("instructions", "metadata", "tools", "tool_choice", "parallel_tool_calls", "truncation")
_ONLY_IN_CHAT = ("messages", "n", "logprobs")
_LABELS = ("id", "status", "phase", "parsed_arguments")  # of an item that was output, and nothing to the model
_TEXT_PARTS = ("input_text", "output_text", "text")


@dataclass
class ResponseJob(Completion):
    chat: bool = True
    repeated: Fields = field(default_factory=dict)  # the request's fields that a response gives back


def parse_response(body: bytes, job: ResponseJob, model: LoadedModel, settings: Settings) -> Iterator[None]:
    """Fills `job` in steps, between which it can be dropped."""
    fields = read_fields(body)
    _refuse_the_unsupported(fields)
    job.repeated = {name: fields[name] for name in _REPEATED if name in fields}
    text, reasoning = (without_nulls(take(fields, name, dict, {})) for name in ("text", "reasoning"))
    job.repeated |= {"text": {"format": {"type": "text"}} | text, "reasoning": {"effort": reasoning.get("effort")}}
    chat = {
        "messages": _take_conversation(fields),
        "tools": list(map(_tool, take_objects(fields, "tools", []))),
        "tool_choice": _tool_choice(fields.pop("tool_choice", None)),
        "max_tokens": take(fields, "max_output_tokens", int, None),
        "response_format": _response_format(take(text, "format", dict, None)),
        "verbosity": text.pop("verbosity", None),
        "reasoning_effort": take(reasoning, "effort", str, None),
        "truncate": _truncates(take(fields, "truncation", str, "disabled")) or None,
    }
    refuse_unless_empty(text, "text")
    refuse_unless_empty(reasoning, "reasoning", ["summary", "generate_summary"])  # the reasoning is given whole
    yield from fill_completion(fields | without_nulls(chat), job, model, settings)


def _refuse_the_unsupported(fields: Fields) -> None:
    for name in ("previous_response_id", "conversation", "prompt"):
        if fields.pop(name, None):
            raise ApiError(400, f"{name} is not supported: {_STATELESS}", name)
    for name in _ONLY_IN_CHAT:
        if name in fields:
            raise ApiError(400, f"the parameter {name!r} is supported only in /v1/chat/completions", name)
    # What else can be included is encrypted reasoning, and the details of built-in tools and images.
    if "message.output_text.logprobs" in take(fields, "include", list, []) or fields.get("top_logprobs"):
        name = "top_logprobs" if fields.get("top_logprobs") else "include"
        raise ApiError(400, f"{name} asks for log-probabilities, which only /v1/chat/completions gives", name)
    metadata = fields.get("metadata", {})
    if not isinstance(metadata, dict) or any(isinstance(value, dict | list) for value in metadata.values()):
        raise ApiError(400, "metadata must map names to strings", "metadata")


def _take_conversation(fields: Fields) -> list[Fields]:
    if isinstance(fields.get("input"), str):
        fields["input"] = [{"role": "user", "content": fields["input"]}]
    messages = list(map(_message, take_objects(fields, "input")))
    if instructions := take(fields, "instructions", str, None):
        messages.insert(0, {"role": "system", "content": instructions})
    turns: list[list[Fields]] = []
    for message in messages:
        if turns and _continues(turns[-1][-1], message):
            turns[-1].append(message)
        else:
            turns.append([message])
    return list(map(_joined, turns))


def _continues(previous: Fields, message: Fields) -> bool:
    """One turn of the assistant is several items: reasoning, text, calls. Templates take one system message."""
    if previous["role"] != message["role"]:
        return False
    if message["role"] == "assistant":
        return "tool_calls" in previous or "tool_calls" in message or "reasoning_content" in previous
    return message["role"] == "system"


def _joined(turn: list[Fields]) -> Fields:
    if len(turn) == 1:
        return turn[0]
    texts = {
        name: "\n\n".join(part[name] for part in turn if part.get(name)) for name in ("content", "reasoning_content")
    }
    return {
        "role": turn[0]["role"],
        **texts,
        "tool_calls": [*part.get("tool_calls", []) for part in turn],
    }


def _message(item: Fields) -> Fields:
    kind = take(item, "type", str, "item_reference" if item.keys() == {"id"} else "message")
    message: Fields
    if kind == "message":
        role = take(item, "role", str)
        message = {
            "role": "system" if role == "developer" else role,
            "content": take_text(item, "content", _TEXT_PARTS),
        }
    elif kind == "reasoning":
        message = {"role": "assistant", "reasoning_content": _take_reasoning(item)}
    elif kind == "function_call":
        function = {"name": take(item, "name", str), "arguments": take(item, "arguments", str)}
        message = {"role": "assistant", "tool_calls": [{"id": take(item, "call_id", str), "function": function}]}
    elif kind == "function_call_output":
        message = {"role": "tool", "tool_call_id": take(item, "call_id", str), "name": take(item, "name", str, None)}
        message["content"] = take_text(item, "output", _TEXT_PARTS)
    else:
        advice = f": {_STATELESS}" if kind == "item_reference" else ""
        raise ApiError(400, f"an input of the type {kind[:100]!r} is not supported{advice}", "input")
    refuse_unless_empty(item, f"an input of the type {kind!r}", _LABELS)
    return message


def _take_reasoning(item: Fields) -> str:
    """Encrypted reasoning with no text beside it is left in the item, to be refused."""
    parts = {name: item.pop(name, []) for name in ("content", "summary")}
    text = take_text(parts, "content", ["reasoning_text"]) or take_text(parts, "summary", ["summary_text"])
    if text:
        item.pop("encrypted_content", None)
    return text


def _tool(tool: Fields) -> Fields:
    check_is_function(tool, "tools")
    function = {name: tool.pop(name) for name in ("name", "description", "parameters", "strict") if name in tool}
    refuse_unless_empty(tool, "a tool")
    return {"type": "function", "function": function}


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    choice = dict(choice)
    check_is_function(choice, "tool_choice")
    return {"type": "function", "function": {"name": take(choice, "name", str)}}


def _response_format(text_format: Fields | None) -> Fields | None:
    if text_format and text_format.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": dict(text_format)}
    return text_format and dict(text_format)


def _truncates(truncation: str) -> bool:
    if truncation not in ("auto", "disabled"):
        raise ApiError(400, "truncation must be auto or disabled", "truncation")
    return truncation == "auto"

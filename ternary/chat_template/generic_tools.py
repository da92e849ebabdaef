"""Tools for a template that has none: they, the calls and the results are written into ordinary messages."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from ternary.chat_template.messages import Message
from ternary.chat_template.tags import CALL, END_CALL, END_RESULT, RESULT

# It does not name the tags of a result, since small models then write those themselves.
_INSTRUCTIONS = f"""\
You can call these tools:
{{tools}}

If the user asks for just what one of these tools does, reply with only a call in this form:
{CALL}[{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}]{END_CALL}
For any other question, do not use a tool: answer it yourself, in plain words."""
_AFTER_RESULTS = (
    "That is what the tool returned. Use it to answer my question in plain words, unless you need another tool."
)

Escape = Callable[[str], str]


def with_tools_as_text(
    messages: list[Message], tools: Sequence[dict[str, Any]], takes_system: bool, escape: Escape
) -> list[Message]:
    """A result becomes part of a user's turn, since many templates want the roles to alternate."""
    written: list[Message] = []
    for index, message in enumerate(messages):
        content, role = message["content"], message["role"]
        if calls := message.get("tool_calls"):
            listed = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
            content += "\n" * bool(content) + CALL + escape(_json(listed)) + END_CALL
        if role == "tool":
            content, role = f"{RESULT}\n{escape(content)}\n{END_RESULT}", "user"
            if index + 1 == len(messages) or messages[index + 1]["role"] == "assistant":
                content += f"\n{_AFTER_RESULTS}"
        if index and role == "user" and messages[index - 1]["role"] == "tool":
            written[-1]["parts"].append(content)
        else:
            written.append({**message, "role": role, "parts": [content]})
    for message in written:
        message["content"] = "\n".join(message.pop("parts"))
        message.pop("tool_calls", None)
    if not tools:
        return written
    instructions = _INSTRUCTIONS.replace("{tools}", "\n".join(escape(_json(tool["function"])) for tool in tools))
    first = written[0]
    if first["role"] == "system":
        first["content"] += f"\n\n{instructions}"
    elif takes_system:
        written.insert(0, {"role": "system", "content": instructions})
    else:
        first["content"] = f"{instructions}\n\n{first['content']}"
    return written


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

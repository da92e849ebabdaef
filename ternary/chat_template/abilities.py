"""What a template can do, found by rendering small conversations with it."""

import re
from functools import cached_property
from typing import Any, Literal

from ternary.chat_template.messages import Message
from ternary.chat_template.tags import CALL, END_CALL
from ternary.chat_template.template import ChatTemplate
from ternary.errors import TernaryError

CallSyntax = Literal["tagged", "json"]
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_QUESTION = {"role": "user", "content": "a"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "a"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "probe_purpose", "parameters": _PARAMETERS}}
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {"probe_key": "a"}}}
_STEP: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "probecall", "name": "probe", "content": "probe_result"},
]


class Abilities:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """None unless the template lists tools, and writes calls in a way that we can read."""
        text = self._render(_STEP, tools=[_TOOL])
        if "probe_purpose" not in text or "probe_result" not in text:
            return None
        call = text[: text.rindex("probe_result")].rpartition(CALL)[2].partition(END_CALL)
        if call[1] and call[0].split()[:2] == ["<function=probe>", "<parameter=probe_key>"]:
            return "tagged"
        return "json" if call[1] and re.search(r'"name":\s*"probe"', call[0]) else None

    @property
    def call_token(self) -> int | None:
        """The token that opens a call, if the model was trained on one."""
        return self._template.token_of(CALL) if self.call_syntax else None

    @cached_property
    def keeps_calls_without_tools(self) -> bool:
        """Falcon3's, for one, leaves out calls and results when no tools are on offer."""
        text = self._render(_STEP)
        return "probe_key" in text and "probe_result" in text

    @cached_property
    def takes_system(self) -> bool:
        return "probe_system" in self._render([{"role": "system", "content": "probe_system"}, _QUESTION])

    @cached_property
    def takes_several_systems(self) -> bool:
        systems = [{"role": "system", "content": f"probe_{place}"} for place in ("first", "second")]
        return all(system["content"] in self._render([*systems, _QUESTION]) for system in systems)

    def nearest_effort(self, effort: str) -> str:
        """Of those that the template accepts; of two as near, the higher."""
        wanted = EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - wanted), default=effort)

    @cached_property
    def _efforts(self) -> list[str]:
        return [effort for effort in EFFORTS if self._render([_QUESTION], variables={"reasoning_effort": effort})]

    def _render(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._template.render(messages, **arguments)
        except TernaryError:
            return ""

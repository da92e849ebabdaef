"""A request's tools and template variables, and how they join a conversation in a prompt."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from ternary.chat_template.abilities import Abilities
from ternary.chat_template.generic_tools import with_tools_as_text
from ternary.chat_template.messages import Message, Messages, check_messages, map_strings
from ternary.chat_template.tags import END_THINK, REASONING_TAGS, THINK, TOOL_TAGS
from ternary.chat_template.template import ChatTemplate, any_of
from ternary.errors import TernaryError


class Prompter:
    def __init__(
        self,
        template: ChatTemplate,
        abilities: Abilities,
        tools: Sequence[dict[str, Any]],
        variables: Mapping[str, Any],
    ) -> None:
        self.template, self.abilities, self._tools, self._variables = template, abilities, tools, variables

    def encode(self, messages: Messages, limit: int | None = None) -> list[int]:
        """The prompt for the assistant's next turn, or for the rest of a last message that is the assistant's."""
        checked = check_messages(messages, limit)
        begun = begun_reply(checked, self.template)
        if begun:
            checked[-1] = begun
        elif len(checked) > 1 and checked[-1]["role"] == "assistant":  # nothing of it is written yet
            checked.pop()
        checked, tools = self._with_tools(self._with_systems_joined(checked))
        return self.template.encode(checked, tools=tools, variables=self._variables, continues=bool(begun), limit=limit)

    def _with_systems_joined(self, messages: list[Message]) -> list[Message]:
        """Agent libraries start with several system messages, where some templates take only one."""
        systems = list(takewhile(lambda message: message["role"] == "system", messages))
        if len(systems) < 2 or self.abilities.takes_several_systems:
            return messages
        return [systems[0] | {"content": "\n\n".join(each["content"] for each in systems)}, *messages[len(systems) :]]

    def _with_tools(self, messages: list[Message]) -> tuple[list[Message], Sequence[dict[str, Any]]]:
        abilities = self.abilities
        if self._tools:
            is_native = abilities.call_syntax is not None
        else:
            is_native = not any("tool_calls" in message for message in messages) or abilities.keeps_calls_without_tools
        if not is_native:
            escape = _Escape([*TOOL_TAGS, *self._plain_tags()])
            return with_tools_as_text(messages, self._tools, abilities.takes_system, escape), ()
        if not (self._tools or any(message["role"] == "tool" for message in messages)):
            return messages, ()
        escape = _Escape(self._plain_tags())
        results = [
            {**message, "content": escape(message["content"])} if message["role"] == "tool" else message
            for message in messages
        ]
        return results, map_strings(self._tools, escape, "a tool")

    def _plain_tags(self) -> list[str]:
        """Those in use that have no token of their own, so that no way of tokenizing tells a forged one apart."""
        source = self.template.source
        written = [tag for tag in TOOL_TAGS if tag in source] + re.findall(r"<\|\w+\|>", source)
        written += REASONING_TAGS if self.template.reasons else ()
        return [tag for tag in written if self.template.token_of(tag) is None]


class _Escape:
    """Writes the `<` of some tags as JSON would escape it."""

    def __init__(self, tags: list[str]) -> None:
        self._tags = any_of(tags)

    def __call__(self, text: str) -> str:
        return self._tags.sub(lambda tag: "\\u003c" + tag[0][1:], text)


def begun_reply(messages: Messages, template: ChatTemplate) -> Message | None:
    """The last message, if it is the start of the reply. One that has no content yet is still in its reasoning."""
    (last,) = check_messages([messages[-1]], None)
    if last["role"] != "assistant":
        return None
    if "tool_calls" in last:
        raise TernaryError("the last message has tool calls: add a message with the role 'tool' for each result")
    content = last["content"].lstrip()
    if THINK in template.source and content.startswith(THINK) and END_THINK not in content:
        last |= {"content": "", "reasoning_content": content.removeprefix(THINK).lstrip()}
    return last if last["content"] or last.get("reasoning_content") else None

"""What a reply may hold, and what it has to fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ternary.engine.reply.tags import Tag
from ternary.engine.results import ToolCall

if TYPE_CHECKING:  # not lazily, since a dataclass looks at its annotations
    import regex

    from ternary.engine.schemas import Grammar
    from ternary.engine.tools.toolset import Toolset


@dataclass(frozen=True)
class Reasoning:
    opening: Tag | None  # None if the model may not open it
    closing: Tag
    is_open: bool  # at the end of the prompt
    budget: int | None
    closing_ids: list[int]  # written for the model, to close it
    separator_ids: list[int]  # between the closing tag and the answer
    opening_grammar: Grammar | None  # for a reply that is constrained from its first token


@dataclass(frozen=True)
class Calls:
    opening: Tag
    tools: Toolset
    grammar: Grammar  # from an opening tag to its closing one
    is_required: bool
    is_parallel: bool
    untagged: regex.Pattern[bytes] | None  # the start of a reply that is a call, although it lacks the tag


@dataclass(frozen=True)
class Form:
    """As it stands, free text."""

    stops: Sequence[str] = ()
    answer: Grammar | None = None
    reasoning: Reasoning | None = None
    calls: Calls | None = None
    banned: Sequence[int] = ()
    continued: Mapping[str, Any] | None = None  # the message of which the reply is the rest

    @property
    def has_grammar(self) -> bool:
        return bool(self.answer or self.calls)

    @property
    def demands_answer(self) -> bool:
        """Whether what follows the reasoning is constrained from its start, and may not be left out."""
        return bool(self.answer or (self.calls and self.calls.is_required))

    @property
    def begun_answer(self) -> str:
        return self.continued["content"] if self.continued else ""

    def validate(self, answer: str | None, calls: Sequence[ToolCall]) -> None:
        """Takes those parts that were finished. A grammar lets a few values through that do not fit their schema."""
        if self.answer and answer is not None:
            self.answer.validate(self.begun_answer + answer)
        for call in calls:
            assert self.calls
            self.calls.tools.validate(call)

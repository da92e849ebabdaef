"""Follows a reply as its tokens are chosen: which part each belongs to, and which tokens may come next.

    [opening] -> reasoning -> [opening] -> answer -> call -> between -> call ...

In an opening it is not yet known which part begins. Any part may be missing.
"""

import codecs
import re
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache, partial, reduce

import numpy as np

from ternary.engine.reply.form import Form
from ternary.engine.reply.tags import Scanner
from ternary.engine.results import Progress
from ternary.engine.text import TextFilter
from ternary.errors import TernaryError
from ternary.loops.stop import Vouched
from ternary.tokenizer import Tokenizer
lazy from ternary.engine.schemas import Constraint

_LONGEST_GAP = 8  # bytes of blank space between two calls
_SEPARATOR = re.compile(rb"\A(?:\s*\n| +)")  # after reasoning; it spares the indentation of the answer's first line
_NO_TOKEN = -1


class _Part(Enum):
    OPENING = auto()
    REASONING = auto()
    CLOSING = auto()  # tokens that are written for the model, up to the answer
    ANSWER = auto()
    CALL = auto()
    BETWEEN = auto()


class Reader:
    """Its state follows from the tokens alone, so it goes back by reading them again."""

    def __init__(self, form: Form, tokenizer: Tokenizer | None) -> None:
        self._form, self._tokenizer = form, tokenizer
        self._budget = form.reasoning.budget if form.reasoning else None
        tags = [form.calls and form.calls.opening, form.reasoning and form.reasoning.opening]
        self._tag_texts = {tag.token: tag.text for tag in tags if tag}  # a control token has no bytes of its own
        self.piece = cache(partial(_piece, tokenizer))  # loop detection and sampling ask for the same tokens again
        self.restart(())

    def restart(self, tokens: Sequence[int]) -> None:
        """Go back to where only `tokens` had been pushed."""
        form = self._form
        self.forced = deque[int]()  # tokens that come next, whatever the model would choose
        self.section = 0  # rises where reasoning ends and where calls begin
        self.reasoning_tokens = self._count = 0
        self.ended = False
        self._parts: list[Progress] = []
        self._held = b""  # in an opening, or between calls
        self._constraints: dict[_Part, Constraint] = {}  # several only in an opening
        self._vouched: Vouched | None = None
        self._filter = TextFilter(form.stops)
        self._call_scanner = Scanner(form.calls.opening) if form.calls and not form.demands_answer else None
        self._parser = form.calls.tools.parser() if form.calls else None
        self._has_reasoned = False
        if form.reasoning and form.reasoning.is_open:
            self._begin_reasoning(is_continued=form.continued is not None)
        else:
            self._begin_opening()
        self._keep_budget()
        for token in tokens:
            self.push(token)

    @property
    def is_reasoning(self) -> bool:
        return self._part is _Part.REASONING

    @property
    def is_calling(self) -> bool:
        return self._part in (_Part.CALL, _Part.BETWEEN)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come."""
        return self._filter.stopped

    @property
    def whole_calls(self) -> int:
        return self._parser.finished if self._parser else 0

    def allowed(self) -> np.ndarray | None:
        """None for any token, which is what keeps free text fast."""
        if not self._constraints:
            return None
        return reduce(np.logical_or, (constraint.allowed() for constraint in self._constraints.values()))

    def ends_before(self, token: int) -> bool:
        """A reply ends with its calls, so after one, only another may follow."""
        if self._part is not _Part.BETWEEN:
            return False
        assert self._form.calls
        text, tag = self._held + self._bytes(token), self._form.calls.opening.text
        start = text.lstrip()
        return text == self._held or len(text) - len(start) > _LONGEST_GAP or not tag.startswith(start[: len(tag)])

    def vouched(self, tokens: Sequence[int], start: int) -> int:
        """Takes the tokens of the current section."""
        if self._part is _Part.CALL and self._parser and self._parser.demands_repeats:
            return len(tokens)
        return self._vouched(tokens, start) if self._vouched else 0

    def close_reasoning(self) -> None:
        self._budget = self._count
        self._keep_budget()

    def push(self, token: int) -> list[Progress]:
        """What the token adds to the reply."""
        self._count += 1
        piece = self._bytes(token)
        if self.forced:
            self._take_forced()
        elif self._part is _Part.ANSWER:
            if constraint := self._constraints.get(_Part.ANSWER):
                constraint.push(token)
            self._take_answer(token, piece)
        elif self._part is _Part.REASONING:
            self._take_reasoning(token, piece)
        elif self._part is _Part.CALL:
            self._constraints[_Part.CALL].push(token)
            self._take_call(piece)
        elif self._part is _Part.BETWEEN:
            self._take_between(token, piece)
        elif self._constraints:
            self._take_constrained_opening(token, piece)
        else:
            self._take_opening(token, piece)
        self._keep_budget()
        parts, self._parts = self._parts, []
        return parts

    def flush(self) -> list[Progress]:
        """What was held back in case it began a tag or a stop string."""
        if self._part is _Part.REASONING:
            self._think(self._reasoning_scanner.flush().rstrip())
        elif self._part is _Part.OPENING and (not self._constraints or _Part.ANSWER in self._constraints):
            self._begin_answer(_NO_TOKEN)
        if self._part is _Part.ANSWER:
            self._say(self._call_scanner.flush() if self._call_scanner else b"")
        self._add_text(self._filter.flush())
        return self._parts

    def release(self) -> None:
        """A matcher is large, and a finished generation may be kept for long."""
        self._constraints = {}

    def _bytes(self, token: int) -> bytes:
        return self._tag_texts.get(token) or self.piece(token)

    def _begin_opening(self) -> None:
        form = self._form
        self._part, self._held = _Part.OPENING, b""
        if not form.demands_answer:
            if not form.reasoning and not (form.calls and form.calls.untagged and not form.begun_answer):
                self._part = _Part.ANSWER
            return
        if form.answer and not (form.calls and form.calls.is_required):
            self._constraints[_Part.ANSWER] = constraint = form.answer.follow()
            if form.begun_answer:
                constraint.accepts(form.begun_answer.encode())
        if form.calls and (form.calls.is_required or not form.begun_answer):
            self._constraints[_Part.CALL] = form.calls.grammar.follow()
        if form.reasoning and form.reasoning.opening_grammar and not self._has_reasoned:
            self._constraints[_Part.REASONING] = form.reasoning.opening_grammar.follow()

    def _take_opening(self, token: int, piece: bytes) -> None:
        reasoning, calls = self._form.reasoning, self._form.calls
        self._held += piece
        start = self._held.lstrip()
        if piece and not start:
            return
        if reasoning and (tag := reasoning.opening) and not self._has_reasoned:
            if start.startswith(tag.text) and tag.token in (None, token):
                self._begin_reasoning()
                return self._take_reasoning(_NO_TOKEN, start.removeprefix(tag.text))
            if piece and tag.token is None and tag.text.startswith(start):
                return
        if piece and calls and calls.untagged and (match := calls.untagged.match(start, partial=True)):
            if match.partial:
                return
            if self._begin_call(_NO_TOKEN, b"".join(start[match.start("call") :].split())):
                return
        self._begin_answer(token)

    def _take_constrained_opening(self, token: int, piece: bytes) -> None:
        """The reply may begin in several ways, and each token has to fit one of them."""
        calls = self._form.calls
        constraints = self._constraints
        if len(constraints) == 1:
            next(iter(constraints.values())).push(token)
        elif fitting := {part: each for part, each in constraints.items() if each.accepts(token)}:
            self._constraints = fitting
        else:
            raise TernaryError(f"token {token} was chosen, which the reply's schema or grammar does not allow")
        self._held += piece
        if _Part.REASONING in self._constraints and self._constraints[_Part.REASONING].may_end:
            self._begin_reasoning()
        elif calls and _Part.CALL in self._constraints and self._held.startswith(calls.opening.text):
            self._enter_call(self._constraints[_Part.CALL], self._held.removeprefix(calls.opening.text))
        elif list(self._constraints) == [_Part.ANSWER]:
            self._begin_answer(token)

    def _begin_reasoning(self, is_continued: bool = False) -> None:
        assert self._form.reasoning
        self._part, self._constraints, self._has_reasoned = _Part.REASONING, {}, True
        self._reasoning_scanner = Scanner(self._form.reasoning.closing)
        self._decoder, self._has_thought = codecs.getincrementaldecoder("utf-8")("replace"), is_continued

    def _take_reasoning(self, token: int, piece: bytes) -> None:
        form = self._form
        assert form.reasoning
        if form.calls and token == form.calls.opening.token:  # models sometimes leave out the closing tag
            self._think(self._reasoning_scanner.flush().rstrip())
            self._begin_call(token, b"")
            return
        self.reasoning_tokens = self._count
        text, rest = self._reasoning_scanner.push(token, piece)
        self._think(text if rest is None else text.rstrip())
        if rest is None:
            return
        if form.demands_answer and not rest.strip(b" "):  # a grammar has no place for the blank line that comes here
            self._part = _Part.CLOSING
            self.forced.extend(form.reasoning.separator_ids)
            return
        self._end_reasoning()
        if rest and not form.demands_answer:
            self._take_opening(_NO_TOKEN, rest)

    def _keep_budget(self) -> None:
        if self._budget is not None and self._count >= self._budget and self.is_reasoning and not self.forced:
            assert self._form.reasoning
            self.forced.extend(self._form.reasoning.closing_ids)

    def _take_forced(self) -> None:
        if self.is_reasoning:
            self._think(self._reasoning_scanner.flush().rstrip())
        self.forced.popleft()
        self._part, self.reasoning_tokens = _Part.CLOSING, self._count
        if not self.forced:
            self._end_reasoning()

    def _end_reasoning(self) -> None:
        self.section += 1
        self._begin_opening()

    def _think(self, piece: bytes) -> None:
        text = self._decoder.decode(piece)
        if text := text if self._has_thought else text.lstrip():
            self._has_thought = True
            self._parts.append(Progress("", [], reasoning=text))

    def _begin_answer(self, token: int) -> None:
        form = self._form
        self._part = _Part.ANSWER
        if form.answer:
            self._vouched = form.answer.vouching(self.piece, form.begun_answer.encode())
        elif self._has_reasoned:
            self._held = _SEPARATOR.sub(b"", self._held)
        self._take_answer(token, self._held)

    def _take_answer(self, token: int, piece: bytes) -> None:
        scanner, tokenizer = self._call_scanner, self._tokenizer
        text, rest = scanner.push(token, piece) if scanner else (piece, None)
        if rest is not None:
            assert self._form.calls
            self._say(text.rstrip())
            if not self.stopped and not self._begin_call(token, rest):  # it only spoke of the tag
                self._say(text[len(text.rstrip()) :] + self._form.calls.opening.text + rest)
        elif tokenizer and token in tokenizer.control_ids and token not in self._tag_texts:
            self._say(text + (scanner.flush() if scanner else b""))
            self._say(b"", tokenizer.spelling(token).decode(errors="replace"))
        else:
            self._say(text)

    def _say(self, piece: bytes, control: str = "") -> None:
        if (piece or control) and not self.stopped:
            self._add_text(self._filter.push(piece, control))

    def _add_text(self, text: str) -> None:
        if text:
            self._parts.append(Progress(text, []))

    def _begin_call(self, token: int, rest: bytes) -> bool:
        """False if the `rest` after the opening tag cannot start a call."""
        calls = self._form.calls
        assert calls
        constraint, rest = calls.grammar.follow(), b"\n" if rest.isspace() else rest
        if accepted := constraint.accepts(token if token == calls.opening.token else calls.opening.text + rest):
            self._enter_call(constraint, rest)
        return accepted

    def _enter_call(self, constraint: Constraint, rest: bytes) -> None:
        self._add_text(self._filter.flush())
        self.section += self._part is not _Part.BETWEEN
        self._part, self._constraints = _Part.CALL, {_Part.CALL: constraint}
        self._take_call(rest)

    def _take_call(self, piece: bytes) -> None:
        assert self._parser and self._form.calls
        self._parts += [Progress("", [], call=delta) for delta in self._parser.push(piece)]
        if not self._constraints[_Part.CALL].may_end:
            return
        self._constraints, self._held = {}, b""
        if self._parser.finished:
            self._part, self.ended = _Part.BETWEEN, not self._form.calls.is_parallel
        else:  # an empty list is how some models say that they need no tool
            self._part = _Part.ANSWER

    def _take_between(self, token: int, piece: bytes) -> None:
        assert self._form.calls
        self._held += piece
        _, found, rest = self._held.partition(self._form.calls.opening.text)
        if found:
            self.ended = not self._begin_call(token, rest)


def _piece(tokenizer: Tokenizer | None, token: int) -> bytes:
    # Some heads have padding rows past the tokenizer's last token.
    return tokenizer.piece(token) if tokenizer and token < len(tokenizer) else b""

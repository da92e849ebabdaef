"""What the reader is given. A chosen token is held first, since it may yet be taken back as part of a loop."""

import copy
from collections import deque
from collections.abc import Sequence

from ternary.engine.results import Progress, TokenLogprob
from ternary.engine.text import TextFilter
from ternary.tokenizer import Tokenizer


class Delivery:
    """`tokens`, `text`, `logprobs` and the reports all come from the released tokens, so they always agree."""

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str]) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self._tokenizer = tokenizer
        self._held = deque[tuple[int, TokenLogprob | None]]()
        self._filter, self._texts = TextFilter(stops), list[str]()
        self._scout = TextFilter(stops) if stops else None  # reads held tokens too
        self._reported_logprobs = 0

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come, held or not."""
        return self._scout is not None and self._scout.stopped

    def piece(self, token: int) -> bytes:
        # Some heads have padding rows past the tokenizer's last token.
        return self._tokenizer.piece(token) if self._tokenizer and token < len(self._tokenizer) else b""

    def hold(self, token: int, logprob: TokenLogprob | None) -> None:
        self._held.append((token, logprob))
        if self._scout:
            self._read(self._scout, token)

    def release(self, length: int | None) -> list[Progress]:
        """Give out held tokens until there are `length` in all, or with None until none is held."""
        reports = []
        while self._held and (length is None or len(self.tokens) < length):
            token, logprob = self._held.popleft()
            self.tokens.append(token)
            if logprob:
                self.logprobs.append(logprob)
            if text := self._read(self._filter, token):
                reports.append(self._report(text))
        return reports

    def drop_held(self) -> None:
        self._held.clear()
        if self._scout:
            self._scout = copy.deepcopy(self._filter)

    def flush(self) -> list[Progress]:
        """The last report, if anything is left for it."""
        text = self._filter.flush()
        return [self._report(text)] if text or len(self.logprobs) > self._reported_logprobs else []

    def _read(self, reader: TextFilter, token: int) -> str:
        if self._tokenizer and token in self._tokenizer.control_ids:
            return reader.push(self.piece(token), self._tokenizer.spelling(token).decode(errors="replace"))
        return reader.push(self.piece(token))

    def _report(self, text: str) -> Progress:
        self._texts.append(text)
        logprobs, self._reported_logprobs = self.logprobs[self._reported_logprobs :], len(self.logprobs)
        return Progress(text, logprobs)

"""Exact cycles: the same tokens, over and over."""

from collections.abc import Sequence

import numpy as np

from ternary.loops.record import Loop

LONGEST_PERIOD = 1024
# Rulers, padding and rows of zeros have few distinct tokens, so such cycles get longer than sentences do.
SENTENCE_SPAN, FILLER_SPAN, SENTENCE_DISTINCT = 76, 96, 8
# An exact copy's ends may run on by a few tokens that the prompt spells otherwise.
COPY_SLACK = 8
SHORTEST_KEPT = 32


def proving_span(period: float) -> float:
    """How long a cycle must run to be a loop: four periods, or three once they fill 256 tokens."""
    return max(SENTENCE_SPAN, min(4 * period, 256), 3 * period)


def kept_span(period: int) -> int:
    """How much of a loop the reader is given."""
    return max(2 * period, SHORTEST_KEPT)


PERIODS = range(1, LONGEST_PERIOD + 1)
MATCHES = np.array([proving_span(period) - period for period in PERIODS], dtype=np.int32)
KEPT_MATCHES = np.array([kept_span(period) - period for period in PERIODS], dtype=np.int32)
_SHORTEST_ECHO = int(KEPT_MATCHES.min())  # fewer matches than this mean nothing for any period


class ExactCycles:
    """Counts, for every period at once, how many tokens in a row equalled the token one period before."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.surplus = 0  # how many of the latest tokens are past the kept span of some cycle
        self._prompt = prompt
        self._matches = np.zeros(LONGEST_PERIOD, dtype=np.int32)
        self._recent = np.full(LONGEST_PERIOD, -1, dtype=np.int64)  # newest first
        self._counted, self._endings = 0, set[int]()
        self._allowance: tuple[tuple[int, int], int] | None = None

    def update(self, tokens: list[int]) -> Loop | None:
        """Takes in the last of `tokens`, and returns the cycle that they now end in."""
        # Most text has no long echo, and a set tells that several times faster than counting does.
        ending = hash(tuple(tokens[-_SHORTEST_ECHO:]))
        if ending not in self._endings:
            self._endings.add(ending)
            self.surplus = 0
            return None
        self._count_matches(tokens)
        beyond = self._matches - KEPT_MATCHES
        self.surplus = max(int(beyond[beyond.argmax()]), 0)
        if not self.surplus:
            return None
        due = self._matches >= MATCHES
        shortest = int(due.argmax())
        if not due[shortest]:
            return None
        period = shortest + 1
        span = int(self._matches[shortest]) + period
        start = len(tokens) - span
        if span < FILLER_SPAN and len(set(tokens[-period:])) < SENTENCE_DISTINCT:
            return None
        if self._allowance is None or self._allowance[0] != (start, period):
            self._allowance = (start, period), self._span_in_prompt(tokens[start : start + period])
        if span <= self._allowance[1] + max(period, COPY_SLACK):
            return None
        return Loop(start, period, span // period)

    def _count_matches(self, tokens: list[int]) -> None:
        """After a gap it starts again, since no period can then have had as many as _SHORTEST_ECHO matches."""
        start = self._counted
        if start < len(tokens) - _SHORTEST_ECHO:
            start = len(tokens) - _SHORTEST_ECHO
            earlier = tokens[max(start - LONGEST_PERIOD, 0) : start][::-1]
            self._matches[:], self._recent[: len(earlier)] = 0, earlier
        for token in tokens[start:]:
            self._matches += 1
            self._matches *= self._recent == token
            self._recent[1:] = self._recent[:-1]
            self._recent[0] = token
        self._counted = len(tokens)

    def _span_in_prompt(self, cycle: list[int]) -> int:
        """The length of the prompt's longest stretch that repeats `cycle`, from any of its phases."""
        period = len(cycle)
        prompt = np.asarray(self._prompt, dtype=np.int64)
        if len(prompt) <= period:
            return 0
        edges = np.flatnonzero(np.diff(prompt[period:] == prompt[:-period], prepend=False, append=False))
        starts, spans = edges[::2], edges[1::2] - edges[::2] + period
        ordered = sorted(cycle)
        for run in np.argsort(-spans):
            if spans[run] < 2 * period:
                break
            if sorted(prompt[starts[run] : starts[run] + period].tolist()) == ordered:
                return int(spans[run])
        return 0

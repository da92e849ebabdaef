"""`stop`: an alarm is only a suspicion. The text is held back, and is cut if the model does not come out by itself."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, pairwise

from ternary.loops.drift import Drift
from ternary.loops.exact import ExactCycles, kept_span
from ternary.loops.near import CHECK_EVERY, NearCycles, Pair
from ternary.loops.record import Loop
from ternary.loops.watch import Watch
from ternary.sampling import Piece

HORIZON = 1024  # tokens after an alarm, in which the model may end or leave the repetition
# A near cycle has been left once most of the latest pairs of tokens are new to it, or its alarm has long been silent.
LATEST_PAIRS, FEWEST_NEW_PAIRS, LONGEST_SILENCE = 16, 10, 256
FIRST_GUESSES = 15  # they double with each pass, so that a cycle which soon ends wastes few
LETTER = re.compile(rb"[A-Za-z\x80-\xff]")

Vouched = Callable[[Sequence[int], int], int]
"""Takes the tokens and where their last repetition starts. Gives how many of them a schema demands or bounds."""


@dataclass
class _Suspicion:
    loop: Loop
    alarm: int  # where the horizon starts
    kept: int
    began_exact: bool

    def spare(self, vouched: int) -> None:
        self.alarm, self.kept = max(self.alarm, vouched), max(self.kept, vouched)


class _Novelty:
    """Whether a near cycle's latest tokens are unlike the rest of it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._seen: set[Pair] = set()
        self._latest = deque[bool](maxlen=LATEST_PAIRS)
        for pair in pairwise(tokens):
            self.push(pair)

    def push(self, pair: Pair) -> None:
        self._latest.append(pair not in self._seen)
        self._seen.add(pair)

    @property
    def high(self) -> bool:
        return sum(self._latest) >= FEWEST_NEW_PAIRS


class Stop(Watch):
    """Exact and near cycles are followed apart: one changed token ends an exact cycle, but not a near one.

    Loops of words drift, so such an exact cycle is a near cycle too. Zeros with something between them are data.
    Drift is a third suspicion, which outlasts the gaps in the other two.
    """

    settled: int

    def __init__(self, prompt: Sequence[int], piece: Piece | None, vouched: Vouched | None = None) -> None:
        self.settled = 0
        self._tokens: list[int] = []
        self._piece, self._vouched = piece, vouched
        self._exact_cycles, self._near_cycles = ExactCycles(prompt), NearCycles(prompt)
        self._exact: dict[int, _Suspicion] = {}  # by period, oldest first, since a cycle may hold shorter ones
        self._near: _Suspicion | None = None
        self._novelty, self._last_near_alarm = _Novelty([]), 0
        self._drift = Drift(prompt, piece) if piece else None
        self._drifting: _Suspicion | None = None

    def push(self, token: int) -> int | None:
        self._tokens.append(token)
        self._follow_near(self._follow_exact())
        length = len(self._tokens)
        if self._drift and not length % CHECK_EVERY:
            self._follow_drift(self._drift)
        settled = length - self._exact_cycles.surplus
        if self._exact or self._near or self._drifting:
            suspicions = [each for each in (*self._exact.values(), self._near, self._drifting) if each]
            if self._near and not self._exact and self._drift and self._drift.is_heading_somewhere:
                self._near.spare(length)
            if self._vouched:
                for each in suspicions:
                    each.spare(vouched := self._vouched(self._tokens, each.loop.start))
                    settled = max(settled, vouched)
            if any(map(self._is_proven, suspicions)):
                return self._cut(min(suspicions, key=lambda each: each.kept))
            settled = min(settled, *(each.kept for each in suspicions))
        self.settled = max(self.settled, settled)
        return None

    def at_limit(self) -> int | None:
        length = len(self._tokens)
        if exact := next((each for each in self._exact.values() if each.kept < length), None):
            is_earlier = self._near and self._near.began_exact and self._near.kept <= exact.kept
            return self._cut(self._near if self._near and is_earlier else exact)
        near = None if self._exact else self._near or self._drifting
        if near and not (self._vouched and self._vouched(self._tokens, near.loop.start) == length):
            self.loop = near.loop
        return None

    def guess(self, most: int) -> list[int]:
        if not self._exact:
            return []
        period, oldest = next(iter(self._exact.items()))
        lasted = len(self._tokens) - oldest.loop.start - oldest.loop.repeats * period
        return list(islice(cycle(self._tokens[-period:]), min(most, FIRST_GUESSES + lasted)))

    def _follow_exact(self) -> _Suspicion | None:
        """Returns the cycle that raises the alarm at this token, if it has words."""
        tokens = self._tokens
        if self._exact:
            self._exact = {period: each for period, each in self._exact.items() if tokens[-1] == tokens[-1 - period]}
        if not (loop := self._exact_cycles.update(tokens)):
            return None
        if loop.period not in self._exact:
            self._exact[loop.period] = _Suspicion(loop, len(tokens), loop.start + kept_span(loop.period), True)
        has_words = self._piece and any(map(LETTER.search, map(self._piece, tokens[-loop.period :])))
        return self._exact[loop.period] if has_words else None

    def _follow_near(self, exact: _Suspicion | None) -> None:
        tokens = self._tokens
        if (loop := self._near_cycles.update(tokens, looks=not exact)) or exact:
            if self._drifting and self._last_near_alarm <= self._drifting.loop.start:
                self._drifting.alarm = len(tokens)  # a stretch's first alarm is given its whole horizon
            self._last_near_alarm = len(tokens)
        if self._near:
            self._novelty.push((tokens[-2], tokens[-1]))
        elif near := (exact and replace(exact)) or (loop and _Suspicion(loop, len(tokens), len(tokens), False)):
            self._near, self._novelty = near, _Novelty(tokens[near.loop.start :])
        if self._near and (self._novelty.high or len(tokens) - self._last_near_alarm > LONGEST_SILENCE):
            self._near = None

    def _follow_drift(self, drift: Drift) -> None:
        drift.update(self._tokens)
        length = len(self._tokens)
        if self._near and drift.is_run_on():  # it has lost its period, but has not been left
            self._last_near_alarm = length
        self._drifting = (self._drifting or _Suspicion(drift.loop, length, length, False)) if drift.loop else None

    def _is_proven(self, suspicion: _Suspicion) -> bool:
        if suspicion is self._drifting:  # the look that shows it has been left may be the next but one
            return len(self._tokens) >= suspicion.alarm + HORIZON + 2 * CHECK_EVERY
        if suspicion is self._near:  # it takes a few tokens to see that one has been left
            return self._last_near_alarm >= suspicion.alarm + HORIZON + LATEST_PAIRS
        return len(self._tokens) > suspicion.alarm + HORIZON

    def _cut(self, suspicion: _Suspicion) -> int:
        self.loop = suspicion.loop
        return max(suspicion.kept, self.settled)

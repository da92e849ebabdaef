"""Watching a reply for loops. Its reasoning, its answer and its calls are watched apart, as each may quote the last."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ternary.engine.options import OnLoop
from ternary.loops import Loop
from ternary.loops.escape import Escape
from ternary.loops.steering import Steering
from ternary.loops.stop import Stop, Vouched
from ternary.loops.watch import Warn, Watch
from ternary.sampling import Candidates, Piece, Stage


class Watching:
    """As a `Watch`, with positions that count from the start of the reply."""

    def __init__(self, policy: OnLoop | None, prompt: list[int], piece: Piece | None, vouched: Vouched | None) -> None:
        self._policy, self._piece, self._vouched = policy, piece, vouched
        self._prompt_length, self._start = len(prompt), 0
        self._earlier: Loop | None = None
        self._steering = _Steering()
        self.stages: list[Stage] = [self._steering] if policy == "escape" else []
        self._watch = self._new_watch(prompt, False)

    @property
    def escapes(self) -> bool:
        return isinstance(self._watch, Escape)

    @property
    def loop(self) -> Loop | None:
        loop = self._watch.loop
        return replace(loop, start=self._start + loop.start) if loop else self._earlier

    @property
    def settled(self) -> int | None:
        return self._shifted(self._watch.settled)

    def push(self, token: int) -> int | None:
        return self._shifted(self._watch.push(token))

    def at_limit(self) -> int | None:
        return self._shifted(self._watch.at_limit())

    def guess(self, most: int) -> list[int]:
        return self._watch.guess(most)

    def restart(self, history: list[int], is_calling: bool) -> None:
        """All tokens so far are settled, and count as the prompt."""
        self._earlier, self._start = self.loop, len(history) - self._prompt_length
        self._watch = self._new_watch(list(history), is_calling)

    def _new_watch(self, prompt: list[int], is_calling: bool) -> Watch:
        self._steering.stage = None
        if self._policy == "escape" and not is_calling:  # calls rightly repeat, and steering would falsify them
            escape = Escape(prompt, self._piece)
            self._steering.stage = escape.steering
            return escape
        if self._policy in ("stop", "escape"):
            return Stop(prompt, self._piece, self._vouched)
        return Warn(prompt) if self._policy == "warn" and not self._earlier else Watch()

    def _shifted(self, position: int | None) -> int | None:
        return None if position is None else self._start + position


class _Steering:
    """A fixed place in the sampling chain for the steering of the current `Escape`."""

    def __init__(self) -> None:
        self.stage: Steering | None = None

    def touched(self, history: Sequence[int]) -> np.ndarray:
        return self.stage.touched(history) if self.stage else np.empty(0, np.int64)

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        return self.stage(candidates, history) if self.stage else candidates

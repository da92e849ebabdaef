"""The loop detector, token by token or over a whole list."""

from collections.abc import Iterable

from ternary.loops.exact import ExactCycles
from ternary.loops.near import NearCycles
from ternary.loops.record import Loop


class LoopDetector:
    """Watches the generated tokens of one sequence. Repetition copied from `prompt` is not a loop."""

    def __init__(self, prompt: Iterable[int] = ()) -> None:
        self.tokens: list[int] = []
        self.first_loop: Loop | None = None
        prompt = list(prompt)
        self._exact, self._near = ExactCycles(prompt), NearCycles(prompt)

    def push(self, token: int) -> Loop | None:
        """Takes the next generated token, and returns a loop if the text is now seen to be in one."""
        self.tokens.append(token)
        exact, near = self._exact.update(self.tokens), self._near.update(self.tokens)
        loop = exact or near
        self.first_loop = self.first_loop or loop
        return loop


def find_loop(ids: Iterable[int], prompt: Iterable[int] = ()) -> Loop | None:
    """The first loop in `ids`, or None."""
    return next(filter(None, map(LoopDetector(prompt).push, ids)), None)

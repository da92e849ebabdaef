"""What a generation asks of each value of `on_loop`. Positions count generated tokens."""

from collections.abc import Sequence

from ternary.loops.detector import LoopDetector
from ternary.loops.record import Loop


class Watch:
    """As it stands it does nothing, which is `off`."""

    loop: Loop | None = None
    settled: int | None = None  # how many tokens will not be taken back; None for all

    def push(self, token: int) -> int | None:
        """Takes the next token. To have tokens taken back, it returns how many stay."""
        return None

    def at_limit(self) -> int | None:
        """As `push`, once no more tokens can be written."""
        return None

    def guess(self, most: int) -> list[int]:
        """The next tokens, if the text is in a suspected cycle."""
        return []


class Warn(Watch):
    def __init__(self, prompt: Sequence[int]) -> None:
        self._detector = LoopDetector(prompt)

    def push(self, token: int) -> None:
        self.loop = self.loop or self._detector.push(token)

"""`escape`: echoes are held back. Once one proves to be a repeat it is taken back, and the rest is steered."""

from collections.abc import Sequence

from ternary.loops.detector import LoopDetector
from ternary.loops.passages import Passages
from ternary.loops.steering import Steering
from ternary.loops.watch import Watch
from ternary.sampling import Piece

ECHO_TOKENS = 4  # an echo starts with this many tokens that came in the same order before
LONGEST_GAP = 12  # between two of those in one echo, which lets a counter or a word change
MOST_HELD = 512


class Escape(Watch):
    """`steering` goes in front of the sampling chain. It is idle until the rewind, and keeps repeats out after it."""

    def __init__(self, prompt: Sequence[int], piece: Piece | None) -> None:
        piece = piece or _stand_in_piece
        self.steering = Steering(piece)
        self._detector, self._passages = LoopDetector(prompt), Passages(prompt, piece)
        self._phrases: set[tuple[int, ...]] = set()
        self._settled, self._last_echo = 0, -LONGEST_GAP

    def push(self, token: int) -> int | None:
        if self.loop:
            self.steering.extend([token])
            return None
        cycle, passage = self._detector.push(token), self._passages.push(token)
        tokens = self._detector.tokens
        if (phrase := tuple(tokens[-ECHO_TOKENS:])) in self._phrases:
            self._last_echo = len(tokens)
        self._phrases.add(phrase)
        if loop := cycle or passage:
            kept = min(max(self._settled, loop.start + loop.period), len(tokens) - 1)
            self.loop, self.settled = loop, None
            self.steering.extend(tokens[:kept])
            return kept
        echoing = len(tokens) - self._last_echo < LONGEST_GAP
        self.settled = self._settled = max(self._settled, len(tokens) - (MOST_HELD if echoing else 0))
        return None


def _stand_in_piece(token: int) -> bytes:
    """Without a tokenizer, each id stands for a word of its own, in bytes that folding leaves alone."""
    return b" " + bytes(0x80 | token >> shift & 0x3F for shift in (0, 6, 12, 18))

"""DRY ("don't repeat yourself"): a penalty on tokens that would lengthen a repeat of earlier text."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ternary.errors import TernaryError
from ternary.sampling.adjustments import OverWindow
from ternary.sampling.candidates import LARGEST_LOGIT, Candidates, Piece
from ternary.sampling.checks import brief, check_integer, check_number

DEFAULT_BREAKERS = ("\n", ":", '"', "*")
MAX_BREAKERS = 256
MAX_BREAKER_LENGTH = 256


class Dry:
    """Subtracts `multiplier * base ** (n - allowed_length)` from a token that once followed the last n tokens.

    It looks at the last `last_n` tokens (-1: all). A repeat does not reach back past one of the `breakers`, and a
    token that holds one is never penalized. Breakers are text, so they take effect only with `piece`.
    """

    def __init__(
        self,
        multiplier: float,
        base: float = 1.75,
        allowed_length: int = 2,
        last_n: int = -1,
        breakers: Sequence[str] = DEFAULT_BREAKERS,
        piece: Piece | None = None,
    ) -> None:
        check_number("dry_multiplier", multiplier, 0)
        check_number("dry_base", base, 1)
        check_integer("dry_allowed_length", allowed_length, 0)
        check_integer("dry_penalty_last_n", last_n, -1)
        self.multiplier, self.base, self.allowed_length = float(multiplier), float(base), int(allowed_length)
        self.active = multiplier != 0 and last_n != 0
        self._breakers = _encode(breakers)
        self._piece = piece
        self._holds_breaker: dict[int, bool] = {}
        # Past this length the power would overflow float32, so longer repeats need not be measured.
        self._longest = self.allowed_length + (int(math.log(LARGEST_LOGIT, base)) if base > 1 else 0)
        self.penalties = OverWindow(self._compute, last_n if self.active else 0)  # ids and amounts, given a history

    def touched(self, history: Sequence[int]) -> np.ndarray:
        return self.penalties(history)[0]

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        ids, amounts = self.penalties(history)
        return candidates.adjust(ids, lambda logits: logits - amounts)

    def _compute(self, window: list[int]) -> tuple[np.ndarray, np.ndarray]:
        lengths: dict[int, int] = {}
        if len(window) > self.allowed_length:
            if self.allowed_length == 0:
                lengths = dict.fromkeys(window[1:], 0)
            for follower, length in _repeats(window, self.allowed_length, self._longest):
                if length > lengths.get(follower, -1):
                    lengths[follower] = length
        limit = self._tokens_since_breaker(window, max(lengths.values(), default=0))
        ids = [token for token in lengths if not self._is_breaker(token)] if limit >= self.allowed_length else []
        amounts = [self.multiplier * self.base ** (min(lengths[token], limit) - self.allowed_length) for token in ids]
        return np.array(ids, dtype=np.int64), np.array(amounts)

    def _is_breaker(self, token: int) -> bool:
        if self._piece is not None and token not in self._holds_breaker:
            self._holds_breaker[token] = any(map(self._piece(token).__contains__, self._breakers))
        return self._holds_breaker.get(token, False)

    def _tokens_since_breaker(self, window: list[int], most: int) -> int:
        """How many whole tokens follow the last breaker, up to `most`."""
        if self._piece is None or not self._breakers or not most:
            return most
        # A breaker may begin some tokens before the one it ends in.
        pieces = [self._piece(token) for token in window[-(most + max(map(len, self._breakers))) :]]
        text = b"".join(pieces)
        end = max((text.rfind(breaker) + len(breaker) for breaker in self._breakers if breaker in text), default=-1)
        remaining = len(text) - end
        for count, piece in enumerate(reversed(pieces[-most:])):
            remaining -= len(piece)
            if remaining < 0:
                return count
        return most


def _repeats(window: list[int], shortest: int, longest: int) -> Iterator[tuple[int, int]]:
    """For each earlier copy of the window's end: the token that followed it, and its length up to `longest`.

    This is the Z algorithm, run backwards and only where the last one or two tokens match, so it is linear at worst.
    """
    backwards = window[::-1]
    tokens = np.fromiter(backwards, np.int32, len(backwards))
    matches = tokens[1:] == tokens[0]
    if shortest >= 2:
        matches = matches[:-1] & (tokens[2:] == tokens[1])
    known: dict[int, int] = {}
    left = right = 0
    for distance in (np.flatnonzero(matches) + 1).tolist():
        length = min(known.get(distance - left, 0), right - distance) if distance < right else 0
        most = min(longest, len(backwards) - distance)
        while length < most and backwards[length] == backwards[distance + length]:
            length += 1
        known[distance] = length
        if distance + length > right:
            left, right = distance, distance + length
        if length >= shortest:
            yield backwards[distance - 1], length


def _encode(breakers: Sequence[str]) -> list[bytes]:
    listed = isinstance(breakers, Sequence) and not isinstance(breakers, str)
    if listed and len(breakers) > MAX_BREAKERS:
        raise TernaryError(f"dry_sequence_breakers has {len(breakers)} entries, more than the limit of {MAX_BREAKERS}")
    if not listed or not all(isinstance(breaker, str) and breaker for breaker in breakers):
        raise TernaryError(f"dry_sequence_breakers must be a list of non-empty strings, not {brief(breakers)}")
    if max(map(len, breakers), default=0) > MAX_BREAKER_LENGTH:
        raise TernaryError(f"each of dry_sequence_breakers may have at most {MAX_BREAKER_LENGTH} characters")
    return [breaker.encode(errors="surrogatepass") for breaker in breakers]

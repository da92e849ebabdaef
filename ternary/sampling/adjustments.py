"""Stages that change the logits of a few tokens, each on its own."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ternary.errors import TernaryError
from ternary.sampling.candidates import LARGEST_LOGIT, Candidates
from ternary.sampling.checks import check_integer, check_number

LARGEST_ID = 2**31 - 1
MAX_BIASES = 300_000  # more than any vocabulary


class OverWindow[Result]:
    """A function of the last `size` tokens (-1: all), remembered so that `touched` and the stage share one call.

    It is keyed by the tokens themselves, so one stage can serve several sequences and threads.
    """

    def __init__(self, compute: Callable[[list[int]], Result], size: int) -> None:
        self._compute = compute
        self._size = size
        self._last: tuple[list[int], Result] | None = None

    def __call__(self, history: Sequence[int]) -> Result:
        window = list(history if self._size < 0 else history[max(len(history) - self._size, 0) :])
        last = self._last
        if last is None or last[0] != window:
            self._last = last = (window, self._compute(window))
        return last[1]


class LogitBias:
    """Adds a number to the logits of given tokens. -inf bans a token."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        if not isinstance(bias, Mapping):
            raise TernaryError(f"logit_bias must map token ids to numbers, not be a {type(bias).__name__}")
        if len(bias) > MAX_BIASES:
            raise TernaryError(f"logit_bias has {len(bias)} entries, more than the limit of {MAX_BIASES}")
        for token, amount in bias.items():
            # The first test only saves time, on a bias that covers most of a vocabulary.
            plain = type(token) is int and type(amount) in (int, float) and 0 <= token <= LARGEST_ID
            if not (plain and (abs(amount) <= LARGEST_LOGIT or amount == -math.inf)):
                _check_bias(token, amount)
        ids = np.array(list(bias), dtype=np.int64)
        order = ids.argsort()
        self.ids, self._amounts = ids[order], np.array(list(bias.values()), dtype=np.float64)[order]

    def touched(self, history: Sequence[int]) -> np.ndarray:
        return self.ids

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        return candidates.adjust(self.ids, lambda logits: logits + self._amounts)


def _check_bias(token: int, amount: float) -> None:
    check_integer("a token id in logit_bias", token, 0)
    if token > LARGEST_ID:
        raise TernaryError(f"logit_bias names token {token}, which no vocabulary has")
    if not (isinstance(amount, float | np.floating) and amount == -math.inf):
        check_number(f"logit_bias for token {token}, unless -inf,", amount)


class Penalties:
    """Lowers the tokens among the last `last_n` (-1: all).

    A positive logit is divided by `repeat` and a negative one multiplied; then `presence` is subtracted once, and
    `frequency` for each occurrence.
    """

    def __init__(self, repeat: float = 1.0, frequency: float = 0.0, presence: float = 0.0, last_n: int = 64) -> None:
        check_number("repeat_penalty", repeat)
        if repeat < np.finfo(np.float32).tiny:
            raise TernaryError(f"repeat_penalty must be above 0 (1 turns it off), not {repeat!r}")
        check_number("frequency_penalty", frequency)
        check_number("presence_penalty", presence)
        check_integer("repeat_last_n", last_n, -1)
        self.repeat, self.frequency, self.presence = float(repeat), float(frequency), float(presence)
        self.active = last_n != 0 and (repeat, frequency, presence) != (1, 0, 0)
        self._counts = OverWindow(_count, last_n if self.active else 0)

    def touched(self, history: Sequence[int]) -> np.ndarray:
        return self._counts(history)[0]

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        ids, counts = self._counts(history)

        def penalize(logits: np.ndarray) -> np.ndarray:
            scaled = np.where(logits > 0, logits / self.repeat, logits * self.repeat)
            return scaled - (counts * self.frequency + self.presence)

        return candidates.adjust(ids, penalize)


def _count(window: list[int]) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(np.fromiter(window, np.int32, len(window)), return_counts=True)

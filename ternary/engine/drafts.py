"""Guessing the next tokens from where the latest ones occurred before, so that one pass can check several."""

from collections.abc import Sequence

_NGRAM = 3
_LONGEST_MATCH = 16
_WORTH_CHECKING = 0.45  # the chance that a guess and all before it are right, below which it costs more than it saves
_LEARNING_RATE = 0.15


class Drafter:
    """Learns how often its guesses are right by watching every token, so backing off and resuming cost no passes."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = _NGRAM
        self._source = 0  # where the guess is copied from; 0 for none
        self._match = 0  # how many tokens before the source equal the latest ones
        self._accuracy = [0.3, 0.55, 0.8, 0.93]  # after matches of 3, 4 to 7, 8 to 15, and more tokens

    def observe(self, history: Sequence[int]) -> None:
        """Call after each new token."""
        if self._source:
            right, bucket = history[self._source] == history[-1], _bucket(self._match)
            self._accuracy[bucket] += _LEARNING_RATE * (right - self._accuracy[bucket])
            if right:
                self._source, self._match = self._source + 1, self._match + 1
                return
        for end in range(self._indexed, len(history)):
            self._after[tuple(history[end - _NGRAM : end])] = end
        self._indexed = max(self._indexed, len(history))
        self._source, self._match = self._after.get(tuple(history[-_NGRAM:]), 0), _NGRAM
        while self._match < min(self._source, _LONGEST_MATCH):
            if history[self._source - self._match - 1] != history[-self._match - 1]:
                break
            self._match += 1

    def guess(self, history: Sequence[int], most: int) -> list[int]:
        guesses: list[int] = []
        chance, period = 1.0, len(history) - self._source
        while self._source and len(guesses) < most:
            chance *= self._accuracy[_bucket(self._match + len(guesses))]
            if chance < _WORTH_CHECKING:
                break
            guesses.append(history[self._source + len(guesses) % period])
        return guesses


def _bucket(match: int) -> int:
    return min(match, _LONGEST_MATCH).bit_length() - 2

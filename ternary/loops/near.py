"""Near cycles: one sentence with a counter or a word changed, or a few sentences in any order.

Tables, code and JSON repeat too, and ids do not say what is punctuation. But their rows differ in several places, and
each row uses its delimiters many times, whereas the tokens of a sentence are nearly all different.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ternary.loops.exact import proving_span
from ternary.loops.record import Loop

# The longer windows are for longer sentences. Unless they count something, limits are shares of a window.
WINDOWS = (192, 256, 384, 768)
CHECK_EVERY = 16
MOST_DISTINCT_PAIRS = 0.4
MOST_COPIED = 0.5
MOST_OF_ONE_TOKEN = 0.16

# One sentence with a slot that changes. A pair is fixed if it is in most cycles; a slot is a stretch of other pairs.
FEWEST_CYCLES = 7
FIXED_IN_CYCLES = 0.6
FEWEST_FIXED_PAIRS = 6.5
MOST_SLOTS_PER_CYCLE = 1.28
LONGEST_SLOT = 4
FEWEST_TOKENS_PER_FIXED_PAIR = 0.76

# A few sentences in any order.
MOST_LATE_PAIRS = 0.02
FEWEST_TOKENS_PER_PAIR = 0.72
PHRASE = 6
MOST_SINGLE_PHRASES = 0.2
MOST_ROUNDS_PER_MEAN = 1.35

Pair = tuple[int, int]


class NearCycles:
    """Looks, every few tokens, at how often each pair of neighbouring tokens occurs in the latest windows."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._pairs: list[Pair] = []
        self._generated: Counter[Pair] = Counter()
        self._prompt = Counter(pairwise(prompt))
        self._due = {size: size for size in WINDOWS}  # the earliest length at which each window may hold a cycle

    def update(self, tokens: list[int], looks: bool = True) -> Loop | None:
        """Takes in the last of `tokens`, and returns the near cycle that they now end in."""
        pair = (tokens[-2] if len(tokens) > 1 else -1, tokens[-1])
        self._pairs.append(pair)
        self._generated[pair] += 1
        if len(tokens) % CHECK_EVERY or not looks:
            return None
        for size in WINDOWS:
            if len(tokens) < self._due[size]:
                continue
            pairs = self._pairs[-size:]
            if (excess := len(set(pairs)) - MOST_DISTINCT_PAIRS * size) > 0:
                self._due[size] = len(tokens) + int(excess)  # each token takes at most one pair out of the window
                continue
            window, counts = tokens[-size:], Counter(pairs)
            if max(Counter(window).values()) > MOST_OF_ONE_TOKEN * size or self._copied(counts) > MOST_COPIED * size:
                continue
            occurrences = np.array([counts[pair] for pair in pairs])
            if _is_one_sentence(window, occurrences) or _is_few_sentences(window, pairs, occurrences):
                return self._describe(tokens, counts, occurrences)
        return None

    def _copied(self, counts: Counter[Pair]) -> int:
        """How many of a window's pairs the prompt holds about as often as all the generated text does."""
        return sum(count for pair, count in counts.items() if 2 * self._prompt[pair] >= self._generated[pair])

    def _describe(self, tokens: list[int], counts: Counter[Pair], occurrences: np.ndarray) -> Loop:
        size = len(occurrences)
        window = np.array(tokens[-size:])
        agreement = [np.count_nonzero(window[lag:] == window[:-lag]) for lag in range(1, size // 2 + 1)]
        period = int(np.argmax(agreement)) + 1
        if agreement[period - 1] < 0.7 * (size - period):
            period = round(size / float(np.median(occurrences)))
        # The loop starts where recurring pairs begin to outweigh the others.
        pairs = self._pairs[-2 * size :]
        balance = np.cumsum([1 if counts[pair] > 1 else -1 for pair in reversed(pairs)])
        span = min(int(balance.argmax()) + 2, len(tokens))
        return Loop(len(tokens) - span, period, span // period)


def _is_one_sentence(window: list[int], occurrences: np.ndarray) -> bool:
    # Most pairs belong to the fixed part, and so occur once in each cycle.
    cycles = float(np.median(occurrences))
    fixed = occurrences >= FIXED_IN_CYCLES * cycles
    fixed_per_cycle = np.count_nonzero(fixed) / cycles
    slots = np.count_nonzero(fixed[:-1] & ~fixed[1:])
    return bool(
        cycles >= FEWEST_CYCLES
        and fixed_per_cycle >= FEWEST_FIXED_PAIRS
        and slots <= MOST_SLOTS_PER_CYCLE * cycles
        and np.count_nonzero(~fixed) <= LONGEST_SLOT * slots
        and len(set(np.array(window)[fixed].tolist())) >= FEWEST_TOKENS_PER_FIXED_PAIR * fixed_per_cycle
    )


def _is_few_sentences(window: list[int], pairs: list[Pair], occurrences: np.ndarray) -> bool:
    size, distinct, rounds = len(window), len(set(pairs)), float(np.median(occurrences))
    if (
        # Distinct triples number about as many as the tokens in one round.
        size < proving_span(len(set(phrases(window, 3))))
        # Rows that share most of their text have some pairs far more often than the rest.
        or rounds > MOST_ROUNDS_PER_MEAN * size / distinct
        # The last third brings nothing new.
        or distinct - len(set(pairs[: 2 * size // 3])) > MOST_LATE_PAIRS * distinct
        or len(set(window)) < FEWEST_TOKENS_PER_PAIR * distinct
    ):
        return False
    return list(Counter(phrases(window, PHRASE)).values()).count(1) <= MOST_SINGLE_PHRASES * size


def phrases[Item](items: Sequence[Item], length: int) -> Iterator[tuple[Item, ...]]:
    return zip(*(items[offset:] for offset in range(length)), strict=False)

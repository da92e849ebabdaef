"""Four trits of which exactly one is zero, in five bits: STQ1_0's weights at 1.25 bits, for the kernels of `triples`.

Up to their sign there are 16 such sets, so one is a nibble and a sign bit, as a triple is. A half of a block is four
batches, and has no pairs. A set's columns are 16 apart, as in the file.
"""

import itertools
from typing import Any

import numpy as np

from ternary.kernels import triples

BATCHES = 4
BLOCK_BYTES = BATCHES * triples.BATCH_BYTES
_SETS = [trits for trits in itertools.product((-1, 0, 1), repeat=4) if trits.count(0) == 1 and trits > (0, 0, 0, 0)]
TRITS = [list(place) for place in zip(*_SETS, strict=True)]  # [place][nibble]
VALUES = [sum(trit * 3**place for place, trit in enumerate(trits)) for trits in _SETS]  # from -40 to 40


def column(batch: Any, member: int, place: int) -> Any:
    return batch // 2 * 64 + batch % 2 * triples.TRIPLES + (place * 16 + member)


def quad_columns() -> list[list[int]]:
    members = itertools.product(range(BATCHES), range(triples.TRIPLES))
    return [[column(batch, member, place) for place in range(4)] for batch, member in members]


def pack(codes: np.ndarray, out: np.ndarray) -> None:
    """As `triples.pack`. A row of padding, which is all zeros, becomes the first set."""
    entries = np.zeros(81, np.uint8)  # the nibble, and above it the sign
    entries[40 + np.array(VALUES)], entries[40 - np.array(VALUES)] = np.arange(16), np.arange(16) + 16
    places = codes.view(np.uint64).reshape(len(out), triples.ROWS, -1, 2, 2, 4, 2).transpose(5, 4, 6, 0, 2, 3, 1)
    numbers = sum(words * np.uint64(3**place) for place, words in enumerate(places))
    found = entries[np.ascontiguousarray(numbers).view(np.uint8)].reshape(BATCHES, -1)
    triples.pack_batches(found & 15, found > 15, out)

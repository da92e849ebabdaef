"""Three trits in five bits, for CPUs whose best tool is a byte shuffle: 1.69 bits a weight.

A triple stands for t0 + 3 t1 + 9 t2, from -13 to 13. Its magnitude is a nibble, which a shuffle can look up, and its
sign is a bit elsewhere. A vector has a byte for each of 16 rows in each half of a block of 256 columns.

A half's 128 columns are five batches of eight triples, then four pairs. A batch is a vector of signs, first triple
highest, and four of magnitudes; the pairs, which need no sign, are two vectors. Of two neighbours, the first has
the low nibbles.
"""

from typing import Any

import numpy as np

ROWS, VECTOR, HALF = 16, 32, 128
BATCHES, TRIPLES, PAIRS = 5, 8, 4
BATCH_COLUMNS, BATCH_BYTES = 3 * TRIPLES, (1 + TRIPLES // 2) * VECTOR
BLOCK_BYTES = BATCHES * BATCH_BYTES + PAIRS // 2 * VECTOR
# [place][nibble]
TRIPLE_TRITS = [[(nibble + 13) // 3**place % 3 - 1 for nibble in range(16)] for place in range(3)]
PAIR_TRITS = [[nibble // 3**place % 3 - 1 for nibble in range(16)] for place in range(2)]


def triple_column(batch: Any, triple: int, place: int) -> Any:
    return batch * BATCH_COLUMNS + place * TRIPLES + triple


def pair_column(pair: int, place: int) -> int:
    return BATCHES * BATCH_COLUMNS + place * PAIRS + pair


def quad_columns() -> list[list[int]]:
    """A half's columns in fours: each three triples share out the trits of a fourth, and pairs go two by two."""
    quads = [
        [*(triple_column(batch, first + own, place) for place in range(3)), triple_column(batch, first + 3, own)]
        for batch in range(BATCHES)
        for first in range(0, TRIPLES, 4)
        for own in range(3)
    ]
    return quads + [[pair_column(first + n // 2, n % 2) for n in range(4)] for first in range(0, PAIRS, 2)]


def pack(codes: np.ndarray, out: np.ndarray) -> None:
    """From [whole tiles of rows, whole blocks of columns] to [tile, block, BLOCK_BYTES]."""
    # Eight columns to a word, so that NumPy's loops are long. No byte carries into its neighbour.
    words = codes.view(np.uint64).reshape(len(out), ROWS, -1, 2, HALF // 8).transpose(4, 0, 2, 3, 1).copy()
    low, middle, high = (words[place : 3 * BATCHES : 3] for place in range(3))
    values = ((high * np.uint64(3) + middle) * np.uint64(3) + low).view(np.int8) - np.int8(13)
    pack_batches(np.abs(values), values < 0, out)
    pairs = _as_nibbles((words[-1] + (words[-1] >> np.uint64(32)) * np.uint64(3)).astype(np.uint32))
    out.reshape(*out.shape[:2], -1, VECTOR)[:, :, -2:] = pairs.reshape(*out.shape[:2], VECTOR, -1).swapaxes(2, 3)


def pack_batches(magnitudes: np.ndarray, negative: np.ndarray, out: np.ndarray) -> None:
    """Both are [batch, tile, block, half, row, triple], in any shape that keeps the first axis."""
    signs = np.packbits(negative.ravel()).reshape(len(negative), -1)
    vectors, shape = out.reshape(*out.shape[:2], -1, VECTOR), (*out.shape[:2], VECTOR, -1)
    for batch, nibbles in enumerate(_as_nibbles(magnitudes)):
        first = batch * BATCH_BYTES // VECTOR
        vectors[:, :, first] = signs[batch].reshape(shape[:3])
        vectors[:, :, first + 1 : first + 5] = nibbles.reshape(shape).swapaxes(2, 3)


def _as_nibbles(values: np.ndarray) -> np.ndarray:
    neighbours = values.view(np.uint16)
    return (neighbours | neighbours >> np.uint16(4)).astype(np.uint8)

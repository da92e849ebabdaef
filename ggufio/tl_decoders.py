"""Decoders of TL1 and TL2, one tile of rows at a time.

Both first turn every eight weights of a row into one base-3 number, working on whole planes in the file's order.
Only those numbers are then transposed, and one table lookup writes eight codes.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from ggufio.tile_sizes import Tiles

# Reads (offset, size) from the tensor's bytes.
Read = Callable[[int, int], np.ndarray]
# For TL2's triple t of row 16h + j, the bit 15 - (2t + h) of a sign word, as [t % 4, h] within the word's bytes.
_SIGN_BITS = (128 >> np.arange(8)).astype(np.uint8).reshape(4, 2, 1)


class ImpossibleCode(Exception):
    """A bit pattern that no encoder writes."""


def decode_tl1(read: Read, tile: int, tiles: Tiles, out: np.ndarray) -> None:
    """Fill `out`, uint8 [tiles.rows, K], with the codes of one tile."""
    size = out.size // 4
    inner = tiles.inner_rows
    step = 256 // inner  # columns that lie together
    pairs = read(tile * size, size).reshape(-1, tiles.rows // inner, tiles.columns // step, inner // 16, step // 4, 16)
    _expand(_pair_numbers(pairs.transpose(1, 3, 5, 0, 2, 4).reshape(tiles.rows, -1)).astype(np.intp), out)


def decode_tl2(read: Read, tile: int, tiles: Tiles, matrix_rows: int, out: np.ndarray) -> None:
    """Fill `out`, uint8 [tiles.rows, K], with the codes of one tile."""
    rows, columns = out.shape
    rest = columns % tiles.columns
    in_triples = columns - rest

    def section(before: int, row_bytes: int) -> np.ndarray:
        return read(matrix_rows * before + tile * rows * row_bytes, rows * row_bytes)

    numbers = np.empty((rows, columns // 8), np.intp)
    if in_triples:
        magnitudes, signs = section(0, in_triples // 6), section(in_triples // 6, in_triples // 24)
        by_half = numbers.reshape(rows // 32, 2, 16, -1)
        for word, plane in enumerate(_triple_numbers(magnitudes, signs, tiles, in_triples)):
            by_half[..., word : in_triples // 8 : 3] = plane.reshape(2, rows // 32, -1, 16).transpose(1, 0, 3, 2)
    if rest:
        pairs = section(in_triples * 5 // 24, rest // 4).reshape(-1, rows // 32, 8, 2, 2, 8)
        numbers[:, in_triples // 8 :] = _pair_numbers(pairs.transpose(1, 4, 3, 5, 0, 2).reshape(rows, -1))
    _expand(numbers, out)


@lru_cache(maxsize=8)
def tl2_orders(tiles: Tiles, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Where a tile keeps the parts of its units, each 32 rows by 24 columns; units go by rows, then by columns.

    The first result lists 8-byte words of magnitudes as [6 columns of the 24][16 rows of the 32][unit][8 rows of
    the 16]; the second lists the units' 32 bytes of signs.
    """
    stored = (columns // tiles.columns, tiles.rows // 32, tiles.columns // 24)
    units = np.arange(math.prod(stored)).reshape(stored).transpose(1, 0, 2).ravel()
    within = np.arange(16).reshape(4, 2, 2).transpose(0, 2, 1)
    return (16 * units[:, None] + within[:, :, None, :]).ravel(), units


def _triple_numbers(magnitudes: np.ndarray, signs: np.ndarray, tiles: Tiles, columns: int) -> list[np.ndarray]:
    """Three uint16 [half of the 32 rows][unit][16 rows]: the numbers of each unit's three runs of eight columns."""
    word_order, unit_order = tl2_orders(tiles, columns)
    words = magnitudes.view(np.uint64).take(word_order, mode="clip").reshape(4, -1)
    nibbles = np.empty((4, 2, words.shape[1]), np.uint64)
    np.right_shift(words, 4, out=nibbles[:, 0])
    nibbles[:, 1] = words
    nibbles &= 0x0F0F0F0F0F0F0F0F
    triples = nibbles.view(np.uint8).reshape(8, 2, -1)
    if triples.max() > 13:
        raise ImpossibleCode

    sign_words = signs.view("V32").take(unit_order, mode="clip").view("<u2")
    sign_bytes = np.stack([(sign_words >> 8).astype(np.uint8), sign_words.astype(np.uint8)])
    factors = ((sign_bytes[:, None, None] & _SIGN_BITS) != 0).view(np.uint8).reshape(triples.shape)
    np.negative(factors, out=factors)
    factors |= 1
    triples *= factors  # modulo 256
    triples += 13

    # Triples 2 and 5 straddle two runs.
    head2, head5 = triples[2] // 3, triples[5] // 9
    return [
        _join(triples[0], (triples[1], 27), (head2, 9)),
        _join((triples[2] - head2 * 3) * 27 + triples[3], (triples[4] * 3 + head5, 81)),
        _join((triples[5] - head5 * 9) * 27 + triples[6], (triples[7], 27)),
    ]


def _join(first: np.ndarray, *rest: tuple[np.ndarray, int]) -> np.ndarray:
    """The number that has these digits, each after the first given with its base."""
    number = first.astype(np.uint16)
    for digit, base in rest:
        number *= base
        number += digit
    return number


def _pair_numbers(pairs: np.ndarray) -> np.ndarray:
    """The numbers of row-major bytes that hold two pairs of weights each."""
    high, low = pairs >> 4, pairs & 15
    if max(high.max(), low.max()) > 8:
        raise ImpossibleCode
    fours = high * 9 + low
    return _join(fours[:, 0::2], (fours[:, 1::2], 81))


@cache
def _eight_digits() -> np.ndarray:
    return np.indices((3,) * 8, np.uint8).reshape(8, -1).T.ravel().view(np.uint64)


def _expand(numbers: np.ndarray, out: np.ndarray) -> None:
    # Any mode but "raise" writes straight into `out`.
    _eight_digits().take(numbers, out=out.view(np.uint64), mode="clip")

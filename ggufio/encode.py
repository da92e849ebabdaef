"""The inverse of `Tensor.codes`: codes and scales into the bytes of a tensor."""

from collections.abc import Callable

import numpy as np

from ggufio.bits import trit_runs
from ggufio.blocks import STQ1_0_GROUPS
from ggufio.errors import GGUFError
from ggufio.tensor import I2S_RUNS
from ggufio.tile_sizes import PUBLISHED, Tiles, tiles_fit
from ggufio.tl_decoders import tl2_orders
from ggufio.types import SCALE_TAIL, TYPES, Codes, TensorType


def encode(codes: Codes, type_name: str, tiles: Tiles | None = None, *, i2s_layout: str = "x86") -> np.ndarray:
    """The flat uint8 bytes of a matrix whose codes mean what they mean in `type_name`.

    One scale may stand for several of the type's groups; scales are rounded to the type's precision. TL1 and TL2
    need `tiles` unless the shape is a published one.
    """
    if type_name not in ("I2_S", "TL1", "TL2", *_BLOCK_ENCODERS):
        raise GGUFError(f"cannot encode {type_name}")
    kind = TYPES[type_name]
    rows, columns = codes.codes.shape
    nbytes = kind.nbytes(rows, columns)
    if nbytes is None or (type_name == "I2_S" and rows * columns % I2S_RUNS[i2s_layout]):
        raise GGUFError(f"a {rows} x {columns} matrix does not fill whole blocks of {type_name}")
    if codes.codes.dtype != np.uint8 or codes.codes.max() >= kind.levels:
        raise GGUFError(f"{type_name} takes uint8 codes from 0 to {kind.levels - 1}")
    if codes.mins is not None and not np.all(codes.mins == (codes.scales / -2 if kind.has_mins else 0)):
        raise GGUFError(f"{type_name} cannot store these mins")
    if kind.group:
        return np.hstack(_BLOCK_ENCODERS[type_name](codes.codes.reshape(-1, kind.block), _halves(codes, kind))).ravel()

    scale = codes.scales.flat[0]
    if not np.isfinite(scale) or np.any(codes.scales != scale):
        raise GGUFError(f"{type_name} has one finite scale for the whole matrix")
    if type_name == "I2_S":
        body = i2s_body(codes.codes, i2s_layout)
    else:
        tiles = Tiles(*tiles) if tiles else PUBLISHED.get((rows, columns), {}).get(type_name)
        if not tiles or not tiles_fit(tiles, type_name, rows, columns):
            raise GGUFError(f"a {rows} x {columns} {type_name} matrix needs tile sizes that fit it")
        body = (_tl1_body if type_name == "TL1" else _tl2_body)(codes.codes, tiles)
    return np.concatenate([body, np.zeros(nbytes - SCALE_TAIL - len(body), np.uint8), scale_tail(scale)])


def i2s_body(codes: np.ndarray, i2s_layout: str = "x86") -> np.ndarray:
    """The bytes of whole runs of I2_S, for writing a matrix in pieces; `scale_tail` follows the last."""
    return _pack(codes, 2, I2S_RUNS[i2s_layout] // 4, high_first=True)


def scale_tail(scale: float) -> np.ndarray:
    tail = np.zeros(SCALE_TAIL // 4, "<f4")
    tail[0] = scale
    return tail.view(np.uint8)


def _pack(codes: np.ndarray, bits: int, run: int, *, high_first: bool = False) -> np.ndarray:
    """The inverse of `bits.unpack`."""
    fields = np.ascontiguousarray(codes).reshape(-1).view(f"V{run}").reshape(-1, 8 // bits).T
    words = np.zeros(fields.shape[1] * run, np.uint8).view(f"u{min(run, 8)}")
    for field in fields if high_first else fields[::-1]:
        words <<= bits
        words |= np.ascontiguousarray(field).view(words.dtype)
    return words.view(np.uint8)


def _halves(codes: Codes, kind: TensorType) -> np.ndarray:
    """uint8 [blocks, 2]: each block's float16 scale."""
    repeats, uneven = divmod(codes.codes.shape[1] // kind.group, codes.scales.shape[1])
    if uneven:
        raise GGUFError(f"{kind.name} has one scale for {kind.group} columns, too few for these scales")
    with np.errstate(over="ignore"):
        halves = (codes.scales / 2 if kind.name == "Q1_0" else codes.scales).astype("<f2")
    if not np.isfinite(halves).all():
        raise GGUFError(f"a scale does not fit the float16 of {kind.name}")
    return halves.repeat(repeats).view(np.uint8).reshape(-1, 2)


def _tq1_0(codes: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    parts, start = [], 0
    for run, count in trit_runs(codes.shape[1]):
        digits = codes[:, start : start + count * run].reshape(-1, count, run)
        start += count * run
        number = sum(digits[:, place] * 3 ** (4 - place) for place in range(count))
        parts.append(((np.asarray(number, np.uint16) * 256 + 242) // 243).astype(np.uint8))  # rounded up to 256ths
    return [*parts, scales]


def _q2_0(codes: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    return [scales, _pack(codes, 2, 1).reshape(len(codes), -1)]


def _stq1_0(codes: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    by_code = np.full((3,) * 4, 255, np.uint8)
    by_code[tuple(STQ1_0_GROUPS.T)] = range(len(STQ1_0_GROUPS))
    groups = by_code[tuple(codes.reshape(-1, 4, 16).transpose(1, 0, 2))].reshape(-1, 64)
    if groups.max() == 255:
        raise GGUFError("STQ1_0 needs exactly one zero in each group of four weights")
    return [_pack(groups & 15, 4, 1).reshape(-1, 32), np.packbits(groups >> 4, axis=1, bitorder="little"), scales]


# From [blocks, weights] and [blocks, 2] to the fields of the blocks, in order.
_BLOCK_ENCODERS: dict[str, Callable[[np.ndarray, np.ndarray], list[np.ndarray]]] = {
    "TQ1_0": _tq1_0,
    "PTQ1_0": _tq1_0,
    "TQ2_0": lambda codes, scales: [_pack(codes, 2, 32).reshape(-1, 64), scales],
    "STQ1_0": _stq1_0,
    "Q1_0": lambda codes, scales: [scales, np.packbits(codes, axis=1, bitorder="little")],
    "Q2_0": _q2_0,
    "Q2_0_G128": _q2_0,
    "PQ2_0": _q2_0,
    "Q4_0": lambda codes, scales: [scales, _pack(codes, 4, 16).reshape(-1, 16)],
    "Q8_0": lambda codes, scales: [scales, codes ^ 128],
}


def _pair_bytes(codes: np.ndarray) -> np.ndarray:
    return codes[:, 0::4] * 48 + codes[:, 1::4] * 16 + codes[:, 2::4] * 3 + codes[:, 3::4]


def _tl1_body(codes: np.ndarray, tiles: Tiles) -> np.ndarray:
    inner = tiles.inner_rows
    step = 256 // inner
    by_rows = (len(codes) // tiles.rows, tiles.rows // inner, inner // 16, 16)
    pairs = _pair_bytes(codes).reshape(*by_rows, -1, tiles.columns // step, step // 4)
    return pairs.transpose(0, 4, 1, 5, 2, 6, 3).ravel()


def _tl2_body(codes: np.ndarray, tiles: Tiles) -> np.ndarray:
    rest = codes.shape[1] % tiles.columns
    in_triples = codes.shape[1] - rest
    word_order, unit_order = tl2_orders(tiles, in_triples)
    by_tile = codes.reshape(-1, tiles.rows, codes.shape[1])
    magnitudes = np.empty((len(by_tile), len(word_order)), np.uint64)
    signs = np.empty((len(by_tile), len(unit_order), 16), "<u2")
    sign_values = (0x8000 >> np.arange(16)).astype(np.uint16).reshape(8, 2, 1, 1)
    for number, tile in enumerate(by_tile):
        triples = tile[:, 0:in_triples:3] * 9 + tile[:, 1:in_triples:3] * 3 + tile[:, 2:in_triples:3]
        planes = triples.reshape(tiles.rows // 32, 2, 16, in_triples // 24, 8).transpose(4, 1, 0, 3, 2)
        values = planes.ravel().view(np.int8).reshape(8, 2, len(unit_order), 16) - 13
        nibbles = np.abs(values).view(np.uint8)
        magnitudes[number, word_order] = (nibbles[0::2] * 16 + nibbles[1::2]).ravel().view(np.uint64)
        signs[number, unit_order] = ((values < 0) * sign_values).sum(axis=(0, 1), dtype=np.uint16)
    pairs = _pair_bytes(codes[:, in_triples:]).reshape(len(by_tile), tiles.rows // 32, 2, 2, 8, rest // 32, 8)
    sections = [magnitudes, signs, pairs.transpose(0, 5, 1, 6, 3, 2, 4)]
    return np.concatenate([section.ravel().view(np.uint8) for section in sections])

"""Decoders of the types whose rows are made of blocks, each with its own scales.

Each takes uint8 [blocks, bytes]. Its results are in the order of the weights, in whatever shape is handy.
"""

from collections.abc import Callable

import numpy as np

from ggufio.bits import field_floats, flat, fraction_trits, trit_runs, unpack, unpack_adjacent
from ggufio.types import Codes

_TRITS_AT_ONCE = 1 << 19  # more would have the allocator fetch and return the temporaries' pages each time
_IQ4_NL_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_IQ4_NL_CODES = (_IQ4_NL_VALUES + 128).astype(np.uint8)


def _stq1_0_groups() -> np.ndarray:
    """The four codes of a group, by its nibble plus 16 times its flip bit. The nibble places the zero."""
    trits = [np.insert([1, -1 if n & 1 else 1, -1 if n & 2 else 1], n >> 2, 0) for n in range(16)]
    return (1 + np.concatenate([trits, np.negative(trits)])).astype(np.uint8)


STQ1_0_GROUPS = _stq1_0_groups()


def _q1_0(blocks: np.ndarray) -> Codes:
    scales = field_floats(blocks, 0)
    return Codes(np.unpackbits(flat(blocks[:, 2:]), bitorder="little"), 2 * scales, -scales)


def _q2_0(blocks: np.ndarray) -> Codes:
    return Codes(unpack_adjacent(flat(blocks[:, 2:])), field_floats(blocks, 0))


def _tq2_0(blocks: np.ndarray) -> Codes:
    return Codes(unpack(blocks[:, :64], 2, 32), field_floats(blocks, 64))


def _tq1_0(blocks: np.ndarray, weights: int = 256) -> Codes:
    codes = np.empty((len(blocks), weights), np.uint8)
    step = _TRITS_AT_ONCE // weights
    for first in range(0, len(blocks), step):
        packed, out = blocks[first : first + step], codes[first : first + step]
        for run, digits in trit_runs(weights):
            trits = fraction_trits(flat(packed[:, :run]), digits)
            out[:, : digits * run].view(f"V{run}")[...] = trits.view(f"V{run}").T
            packed, out = packed[:, run:], out[:, digits * run :]
    return Codes(codes, field_floats(blocks, blocks.shape[1] - 2))


def _stq1_0(blocks: np.ndarray) -> Codes:
    """A group's four weights lie 16 apart."""
    groups = np.unpackbits(flat(blocks[:, 32:40]), bitorder="little") << 4
    nibbles = flat(blocks[:, :32]).astype("<u2")
    groups |= ((nibbles | nibbles << 4) & 0x0F0F).view(np.uint8)
    bit_pairs = (STQ1_0_GROUPS << np.arange(0, 8, 2, dtype=np.uint8)).sum(axis=1, dtype=np.uint8)
    return Codes(unpack(bit_pairs.take(groups), 2, 16), field_floats(blocks, 40))


def _q4_0(blocks: np.ndarray) -> Codes:
    return Codes(unpack(blocks[:, 2:], 4, 16), field_floats(blocks, 0))


def _q4_1(blocks: np.ndarray) -> Codes:
    return Codes(unpack(blocks[:, 4:], 4, 16), field_floats(blocks, 0), field_floats(blocks, 2))


def _five_bits(packed: np.ndarray) -> np.ndarray:
    return np.unpackbits(packed[:, :4].ravel(), bitorder="little") * 16 | unpack(packed[:, 4:], 4, 16)


def _q5_0(blocks: np.ndarray) -> Codes:
    return Codes(_five_bits(blocks[:, 2:]), field_floats(blocks, 0))


def _q5_1(blocks: np.ndarray) -> Codes:
    return Codes(_five_bits(blocks[:, 4:]), field_floats(blocks, 0), field_floats(blocks, 2))


def _q8_0(blocks: np.ndarray) -> Codes:
    return Codes(flat(blocks[:, 2:]) ^ 128, field_floats(blocks, 0))


def _iq4_nl(blocks: np.ndarray) -> Codes:
    indices, scales, _ = _q4_0(blocks)
    return Codes(_IQ4_NL_CODES.take(indices), scales)


def _q2_k(blocks: np.ndarray) -> Codes:
    scales, mins = blocks[:, :16] & 15, blocks[:, :16] >> 4
    return Codes(unpack(blocks[:, 16:80], 2, 32), field_floats(blocks, 80) * scales, -field_floats(blocks, 82) * mins)


def _q3_k(blocks: np.ndarray) -> Codes:
    codes = unpack(blocks[:, :32], 1, 32) * 4 | unpack(blocks[:, 32:96], 2, 32)
    scales = unpack(blocks[:, 104:108], 2, 4) * 16 | unpack(blocks[:, 96:104], 4, 8)
    return Codes(codes, field_floats(blocks, 108) * (scales.view(np.int8).reshape(-1, 16) - 32))


def _with_six_bit_scales(codes: np.ndarray, blocks: np.ndarray) -> Codes:
    """Four scales and four mins have a byte each; the other four of each use those bytes' top bits and a nibble."""
    first_scales, first_mins, nibbles = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first_scales & 63, first_scales >> 6 << 4 | nibbles & 15])
    mins = np.hstack([first_mins & 63, first_mins >> 6 << 4 | nibbles >> 4])
    return Codes(codes, field_floats(blocks, 0) * scales, -field_floats(blocks, 2) * mins)


def _q4_k(blocks: np.ndarray) -> Codes:
    return _with_six_bit_scales(unpack(blocks[:, 16:], 4, 32), blocks)


def _q5_k(blocks: np.ndarray) -> Codes:
    return _with_six_bit_scales(unpack(blocks[:, 16:48], 1, 32) * 16 | unpack(blocks[:, 48:], 4, 32), blocks)


def _q6_k(blocks: np.ndarray) -> Codes:
    codes = unpack(blocks[:, 128:192], 2, 32) * 16 | unpack(blocks[:, :128], 4, 64)
    return Codes(codes, field_floats(blocks, 208) * blocks[:, 192:208].view(np.int8))


# ik_llama.cpp's types start each row with its scale, so these three take [rows, bytes].
def _iq1_bn(rows: np.ndarray) -> Codes:
    trits = fraction_trits(flat(rows[:, 2:]), 5).reshape(5, -1, 13)[::-1]  # the least significant digit comes first
    codes = np.empty((trits.shape[1], 4, 16), np.uint8)
    for digit in range(5):
        codes[:, :, digit:15:5] = trits[digit, :, :12].reshape(-1, 4, 3)
    codes[:, :, 15] = trits[:4, :, 12].T
    return Codes(codes, field_floats(rows, 0))


def _iq2_bn(rows: np.ndarray) -> Codes:
    return Codes(unpack(rows[:, 4:], 2, 16), field_floats(rows, 0, "<f4"))


def _iq2_bn_r4(rows: np.ndarray) -> Codes:
    """Four rows share their bytes: four scales, then 16 columns of each row in turn."""
    fours = rows.reshape(len(rows) // 4, -1)
    codes = unpack(fours[:, 16:], 2, 4).view("V16").reshape(len(fours), -1, 4)
    return Codes(codes.transpose(0, 2, 1).ravel().view(np.uint8), fours[:, :16].view("<f4").astype(np.float32))


DECODERS: dict[str, Callable[[np.ndarray], Codes]] = {
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "Q2_0_G128": _q2_0,
    "PQ2_0": _q2_0,
    "TQ1_0": _tq1_0,
    "PTQ1_0": lambda blocks: _tq1_0(blocks, 128),
    "TQ2_0": _tq2_0,
    "STQ1_0": _stq1_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "IQ4_NL": _iq4_nl,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ1_BN": _iq1_bn,
    "IQ2_BN": _iq2_bn,
    "IQ2_BN_R4": _iq2_bn_r4,
}

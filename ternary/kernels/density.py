"""Whether trits take 1.6 bits or 2. The denser layout costs arithmetic, which is free once memory is the limit."""

import contextlib
from typing import NamedTuple

import numpy as np

from ternary.kernels import memory, tuning
from ternary.kernels.isa import Isa
from ternary.kernels.layout import Layout, PackedMatrix
from ternary.kernels.linear import Product, linear
from ternary.kernels.pool import Pool
from ternary.kernels.program import Program

_ROWS, _COLUMNS, _MATRICES = 8192, 2560, 48  # 250 MB, more than any cache
# Of passes, as {tokens: how many}. Drafts and other requests make some longer, and there arithmetic counts for more.
_MIX = {1: 3, 4: 1}
_MOST_TIME = 0.97  # two-bit words are better for longer passes still, so a tie goes to them
_FILLING_THREADS = 8  # so many x86 cores fill a memory bus
_TIMED_FROM_BYTES = 32 << 20  # a smaller model stays in the caches
_MOST_LOOSE_BYTES = 1 << 30  # for a larger model, the memory that dense trits save counts for more than a timing


class Density(NamedTuple):
    """For each kind of ternary matrix, whether it takes the denser layout."""

    row_scales: bool
    group_scales: bool
    one_zero_in_four: bool


def choose(isa: Isa, threads: int, low_bit_bytes: int) -> Density:
    """For a model with so many bytes of such weights. Timings are made as needed."""
    dense = isa.byte_tables or not isa.has_dot  # VBMI unpacks almost for free, and triples cost a lone token no more
    is_settled = isa.byte_tables or (dense and (threads >= _FILLING_THREADS or low_bit_bytes > _MOST_LOOSE_BYTES))
    if isa.dense_trits and low_bit_bytes >= _TIMED_FROM_BYTES and not is_settled:
        dense = _dense_pays(isa, threads)
    return Density(
        row_scales=dense,
        group_scales=dense or not isa.has_dot,  # without a dot product, a group's scale costs words more than triples
        one_zero_in_four=dense or isa.dense_trits == "triples",  # at 1.25 bits they also take the least arithmetic
    )


def _dense_pays(isa: Isa, threads: int) -> bool:
    dense, plain = tuning.remembered(isa, ("density", threads), lambda: _mix_seconds(isa, threads))
    return bool(dense < _MOST_TIME * plain)


def _mix_seconds(isa: Isa, threads: int) -> np.ndarray:
    layouts = [Layout(isa, 3, 1, 0, dense=dense) for dense in (True, False)]
    data = memory.zeros(_MATRICES * layouts[1].size(_ROWS, _COLUMNS))
    data[:] = 1
    capacity = max(_MIX)
    x, out, row_scales = memory.rows(capacity, _COLUMNS), memory.rows(capacity, _ROWS), memory.rows(1, _ROWS)[0]
    with contextlib.closing(Pool(isa, threads)) as pool:
        programs = [Program(pool, capacity) for _ in layouts]
        for program, layout in zip(programs, layouts, strict=True):
            for part in data[: _MATRICES * layout.size(_ROWS, _COLUMNS)].reshape(_MATRICES, -1):
                linear(program, x, [Product(PackedMatrix(layout, _ROWS, _COLUMNS, part, row_scales), out)])
        return np.sum([count * tuning.least_seconds(programs, tokens) for tokens, count in _MIX.items()], axis=0)

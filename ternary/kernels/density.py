"""Whether trits take 1.6 bits or 2. The denser layout costs arithmetic, which is free once memory is the limit."""

import contextlib
import functools

import numpy as np

from ternary.kernels import memory, tuning
from ternary.kernels.isa import Isa
from ternary.kernels.layout import Layout, PackedMatrix
from ternary.kernels.linear import Product, linear
from ternary.kernels.pool import Pool
from ternary.kernels.program import Program

_ROWS, _COLUMNS, _MATRICES = 8192, 2560, 48  # 250 MB, more than any cache
_MOST_TIME = 0.97  # two-bit words are better for several tokens, so a tie goes to them


def is_always_dense(isa: Isa) -> bool:
    """With VBMI unpacking is nearly free, and without a dot product triples even take fewer instructions."""
    return isa.byte_tables or not isa.has_dot


@functools.cache
def dense_pays(isa: Isa, threads: int) -> bool:
    if is_always_dense(isa) or not isa.dense_trits:
        return True
    dense, plain = tuning.remembered(isa, ("density", threads), lambda: _lone_token_seconds(isa, threads))
    return bool(dense < _MOST_TIME * plain)


def _lone_token_seconds(isa: Isa, threads: int) -> np.ndarray:
    layouts = [Layout(isa, 3, 1, 0, dense=dense) for dense in (True, False)]
    data = memory.zeros(_MATRICES * layouts[1].size(_ROWS, _COLUMNS))
    data[:] = 1
    x, out, row_scales = memory.rows(1, _COLUMNS), memory.rows(1, _ROWS), memory.rows(1, _ROWS)[0]
    with contextlib.closing(Pool(isa, threads)) as pool:
        programs = [Program(pool, 1) for _ in layouts]
        for program, layout in zip(programs, layouts, strict=True):
            for part in data[: _MATRICES * layout.size(_ROWS, _COLUMNS)].reshape(_MATRICES, -1):
                linear(program, x, [Product(PackedMatrix(layout, _ROWS, _COLUMNS, part, row_scales), out)])
        return tuning.least_seconds(programs, 1)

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
# Of passes, as {tokens: how many}. Drafts and other requests make some longer, and there arithmetic counts for more.
_MIX = {1: 3, 4: 1}
_MOST_TIME = 0.97  # two-bit words are better for longer passes still, so a tie goes to them
_FILLING_THREADS = 8  # so many x86 cores fill a memory bus


def is_dense_by_default(isa: Isa) -> bool:
    """With VBMI unpacking is nearly free, and without a dot product triples cost a lone token no more."""
    return isa.byte_tables or not isa.has_dot


@functools.cache
def dense_pays(isa: Isa, threads: int) -> bool:
    if isa.byte_tables or not isa.dense_trits or (is_dense_by_default(isa) and threads >= _FILLING_THREADS):
        return True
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

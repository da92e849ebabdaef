"""How a matrix that is stored by columns meets many tokens: as slabs of rows, and lists of the columns that matter.

A slab has one vector of 2-bit codes for each column, in the order of `lines.py`. There is a list for each block of
columns and each token: a count, then so many quads of the columns whose activations are not zero. A quad is four
16-bit offsets into a slab's block, then the four activations.
"""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.records import declare_arguments

BLOCK = 256  # columns, so that a slab's block stays in the first-level cache
LIST_HEADER, QUAD_VALUES, QUAD_BYTES = 4, 8, 12
LIST_BYTES = 64 + BLOCK // 4 * QUAD_BYTES
USUAL_LIST_BYTES = 320  # to prefetch

declare_arguments("cut_slabs", "weights rows columns out")
declare_arguments("list_columns", "input input_stride columns lists")
declare_arguments(
    "slab_sums", "input input_stride out out_stride combine weights rows columns row_scales segments lists"
)


def slab_rows(isa: Isa) -> int:
    return 4 * isa.vector_bytes


def slab_count(isa: Isa, rows: Any) -> Any:
    return (rows + (slab_rows(isa) - 1)) // slab_rows(isa)


def block_count(columns: Any) -> Any:
    return (columns + (BLOCK - 1)) // BLOCK


def slab_bytes(isa: Isa, columns: Any) -> Any:
    return block_count(columns) * (BLOCK * isa.vector_bytes)


def list_offset(tokens: Any, block: Any, token: Any) -> Any:
    return (block * tokens + token) * LIST_BYTES

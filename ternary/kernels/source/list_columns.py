"""For each of many tokens, the columns whose rounded activations are not zero."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.slabs import (
    BLOCK,
    LIST_BYTES,
    LIST_HEADER,
    QUAD_BYTES,
    QUAD_VALUES,
    USUAL_LIST_BYTES,
    block_count,
    list_offset,
)
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.picks import PADDING_BYTES, nonzero_columns
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import I8, I16, I32, I64, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

_PICKS = Scratch().take(4 * BLOCK + PADDING_BYTES)


@inline
def write_lists(e: Emitter, a: Record, token: Value, work: Value) -> None:
    for block in e.range(block_count(a.columns)):
        x, out = a.input + token * a.input_stride + block * BLOCK, a.lists + list_offset(a.tokens, block, token)
        e.prefetch(x + a.input_stride, BLOCK)  # for the next token
        e.prefetch(out + LIST_BYTES, USUAL_LIST_BYTES)
        picks = nonzero_columns(e, work + _PICKS, x, e.constant(I64, 0), e.constant(I64, BLOCK))
        count = picks.count.value
        e.store(out, ((count + 3) // 4).to(I32))
        e.store(picks.at(count), e.full(I32, 0))
        for index in e.range((count + 3) // 4):
            quad = out + LIST_HEADER + index * QUAD_BYTES
            e.store(quad, e.load(I32, picks.at(4 * index), 4).to(I16) * e.isa.vector_bytes)
            for slot in range(4):
                e.store(quad + QUAD_VALUES + slot, e.scalar(I8, x + picks[4 * index + slot]))
        # The last quad is filled up with the first column, times zero.
        e.store(out + LIST_HEADER + count // 4 * QUAD_BYTES + QUAD_VALUES + count % 4, e.constant(I32, 0))


def build(isa: Isa) -> Kernel:
    def list_columns(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, a.tokens):
            write_lists(a, thread.item, thread.work)

    return list_columns

"""A plain read of memory: the bandwidth that generation is measured against."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.values import I32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_neighbour

_PIECE = 1 << 16


@inline
def read_piece(e: Emitter, source: Value, out: Value) -> None:
    total = Variable(e.full(I32, 0))
    for line in e.range(_PIECE // 64):
        e.prefetch(source + line * 64 + 4096)
        total.value += e.load(I32, source + line * 64)
    e.store(out, total.value)


def build(isa: Isa) -> Kernel:
    def stream(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, a.size // _PIECE):
            piece = thread.item
            read_piece(a.input + piece * _PIECE, thread.work)

    return stream

"""Adds each token's experts' outputs to its row, by their shares, from the best expert down."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.normalize import add_to_row
from ternary.kernels.source.record import Record
from ternary.kernels.source.route import choice_at
from ternary.kernels.source.values import F32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_neighbour

_VECTORS = 4  # at a time


@inline
def mix(e: Emitter, a: Record, token: Value) -> None:
    lanes, size = e.isa.lanes, e.isa.vector_bytes
    for index in e.range((a.columns + _VECTORS * lanes - 1) // (_VECTORS * lanes)):
        first, totals = index * _VECTORS, [Variable(e.full(F32, 0)) for _ in range(_VECTORS)]
        for number in e.range(a.used):
            choice = choice_at(e, a, token, number)
            source, share = a.input + choice.place * a.input_stride + first * size, choice.share
            for offset, total in enumerate(totals):
                total.value = e.fma(e.load(F32, source + offset * size), share, total.value)
        for offset, total in enumerate(totals):
            out = a.out + token * a.out_stride + (first + offset) * size
            add_to_row(e, out, total.value, a.columns - (first + offset) * lanes)


def build(isa: Isa) -> Kernel:
    def mix_experts(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, a.tokens):
            mix(a, thread.item)

    return mix_experts

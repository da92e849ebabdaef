"""RMSNorm of each token's row."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, claim_neighbour

_CHAINS = 4


def emit_rms_norm(e: Emitter, source: Value, weight: Value, columns: Value, epsilon: Value, out: Value) -> None:
    """Rows and weights are padded with zeros to a multiple of 64 floats."""
    size = e.isa.vector_bytes
    padded_bytes = (columns + 63) // 64 * 256
    sums = [Variable(e.full(F32, 0)) for _ in range(_CHAINS)]
    for index in e.range(padded_bytes // (_CHAINS * size)):
        for chain, total in enumerate(sums):
            x = e.load(F32, source + (index * _CHAINS + chain) * size)
            total.value = e.fma(x, x, total.value)
    squares = ((sums[0].value + sums[1].value) + (sums[2].value + sums[3].value)).reduce()
    scale = 1.0 / e.sqrt(squares / columns.to(F32) + epsilon) + squares * 0.0  # an overflow must not become zeros
    for index in e.range(padded_bytes // size):
        e.store(out + index * size, e.load(F32, source + index * size) * scale * e.load(F32, weight + index * size))


@inline
def rms_norm(e: Emitter, a: Record, source: Value, out: Value) -> None:
    emit_rms_norm(e, source, a.norm, a.columns, a.epsilon, out)


def build(isa: Isa) -> Kernel:
    def normalize(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, a.tokens):
            token = thread.item
            rms_norm(a, a.input + token * a.input_stride, a.out + token * a.out_stride)

    return normalize

"""Activations to int8, after an optional RMSNorm and rotation: one scale for the token, as in BitNet, or per group."""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.records import MAX_WIDTH
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.hadamard import emit_hadamard
from ternary.kernels.source.normalize import rms_norm
from ternary.kernels.source.products import segment_at
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I8, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour


def build(isa: Isa, group: int, rotation_block: int) -> Kernel:
    run = min(4 * isa.lanes, group or 64)  # values at a time: four vectors of them narrow into one
    smallest = 1e-30 if group else 1e-5
    changed_at = Scratch().take(4 * (MAX_WIDTH + group))

    @inline
    def to_bytes(e: Emitter, a: Record, source: Value, out: Value) -> None:
        width = e.constant(I64, group) if group else (a.columns + 63) // 64 * 64
        segments = out + a.segments
        for segment in e.range((a.columns + width - 1) // width):
            floats, start = source + segment * width * 4, out + segment * width
            # As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
            largest = Variable(e.constant(F32, smallest).spread(run).view(I32))
            for index in e.range(width // run):
                sizes = e.load(F32, floats + index * 4 * run, run).magnitude().view(I32)
                largest.value = largest.value.at_least(sizes)
            factor = 127.0 / largest.value.reduce(Value.at_least).view(F32)
            sums = Variable(e.constant(I32, 0).spread(run))
            for index in e.range(width // run):
                whole = e.round(e.load(F32, floats + index * 4 * run, run) * factor)
                sums.value += whole
                e.store(start + index * run, whole.to(I8))
            total, scale, entry = sums.value.reduce(), 1.0 / factor, segment_at(e, segments, segment)
            entry.offset = (0 - a.twice_zero * total.to(I64)).signed_shift(1).to(I32)
            entry.scale, entry.sum = scale, total.to(F32) * scale

    @inline
    def clear_padding(e: Emitter, a: Record, row: Value) -> None:
        end = row + (a.columns + 63) // 64 * 256
        for offset in range(0, 4 * max(group - 64, 0), isa.vector_bytes):
            e.store(end + offset, e.full(F32, 0))

    @inline
    def rotate(e: Emitter, a: Record, source: Value, out: Value) -> None:
        if rotation_block:
            emit_hadamard(e, a, source, out, rotation_block)

    def quantize(a: Any, thread: Any) -> None:
        # Every thread does a lone token for itself: no thread waits on another, and it saves a barrier.
        alone = a.tokens == 1
        while alone or claim_neighbour(thread, a.tokens):
            token = 0 if alone else thread.item
            source = a.input + token * a.input_stride
            changed = thread.work + changed_at
            clear_padding(a, changed)
            if a.norm:
                rms_norm(a, source, changed)
                source = changed
            if rotation_block:
                rotate(a, source, changed)
                source = changed
            to_bytes(a, source, thread.private if alone else a.out + token * a.out_stride)
            if alone:
                break

    return quantize

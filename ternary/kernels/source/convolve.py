"""What the delta rule needs of each token: the causal convolution with SiLU, unit queries and keys, and the gates."""

from typing import Any

from ternary.kernels.delta_layout import DeltaShape
from ternary.kernels.isa import Isa
from ternary.kernels.records import GATES
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.delta_runs import (
    checkpoint_after,
    clear_if_first,
    copy,
    log_entry,
    prepared_token,
    run_at,
    run_count,
)
from ternary.kernels.source.functions import exp, sigmoid, silu, softplus
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

_LEAST_DECAY = 2.0**-60  # a smaller one forgets everything too, but through subnormal numbers, which are slow
_PREFETCH_TOKENS = 4


def build(isa: Isa, shape: DeltaShape) -> Kernel:
    size, head_bytes, heads = isa.vector_bytes, shape.head_bytes, shape.heads
    vectors, window_bytes = head_bytes // size, (shape.taps - 1) * head_bytes
    window_at = Scratch().take(window_bytes)

    def convolve_token(e: Emitter, weights: Value, window: Value, new: Value, out: Value) -> Value:
        """Moves the window on. Returns the sum of the results' squares."""
        squares = Variable(e.full(F32, 0))
        for index in e.range(vectors):
            places = [index * size + tap * head_bytes for tap in range(shape.taps)]
            inputs = [*(e.load(F32, window + place) for place in places[:-1]), e.load(F32, new + index * size)]
            total = e.full(F32, 0)
            for x, place in zip(inputs, places, strict=True):
                total = e.fma(x, e.load(F32, weights + place), total)
            for x, place in zip(inputs[1:], places, strict=False):
                e.store(window + place, x)
            result = silu(e, total)
            squares.value = e.fma(result, result, squares.value)
            e.store(out + index * size, result)
        return squares.value.reduce()

    def write_gates(e: Emitter, a: Record, row: Value, value_head: Value, gates: Record) -> None:
        own = row * a.gate_stride + 4 * value_head
        rate = softplus(e, e.broadcast(F32, a.alpha + own) + e.scalar(F32, a.bias + 4 * value_head))
        decay = exp(e, rate * e.scalar(F32, a.decay_scale + 4 * value_head))
        gates.decay = (decay < _LEAST_DECAY).choose(0.0, decay).lane(0)
        gates.strength = sigmoid(e, e.broadcast(F32, a.beta + own)).lane(0)

    @inline
    def convolve_head(e: Emitter, a: Record, index: Value, head: Value, work: Value) -> None:
        run, window, offset = run_at(e, a, index), work + window_at, shape.window(a.layer, head)
        weights, value_head = a.weights + head * (shape.taps * head_bytes), head - 2 * shape.key_heads
        e.prefetch(weights + shape.taps * head_bytes, shape.taps * head_bytes)
        e.prefetch(run.state + offset + window_bytes, window_bytes)
        copy(e, run.state + offset, window, window_bytes)
        clear_if_first(e, run, window, window_bytes)
        for step in e.range(run.replay):
            logged = log_entry(shape, a, run, step - run.replay) + shape.logged_input(head)
            copy(e, window + head_bytes, window, window_bytes - head_bytes)
            copy(e, logged, window + (window_bytes - head_bytes), head_bytes)
        for token in e.range(run.count):
            new = a.input + (run.row + token) * a.input_stride + head * head_bytes
            prepared = prepared_token(shape, a, run, token)
            out = prepared + shape.prepared(head)
            e.prefetch(new + _PREFETCH_TOKENS * a.input_stride, head_bytes)
            squares = convolve_token(e, weights, window, new, out)
            with e.when(value_head < 0):
                length = (head < shape.key_heads).choose(e.constant(F32, shape.head_size**-0.5), 1.0)
                scale = length / e.sqrt(squares + a.epsilon)
                for vector in e.range(vectors):
                    e.store(out + vector * size, e.load(F32, out + vector * size) * scale)
            with e.when(value_head >= 0):
                write_gates(e, a, run.row + token, value_head, Record(e, prepared + shape.gates(head), GATES.fields))
            with e.when(token.equals(run.firm - 1)):
                copy(e, window, run.state + offset, window_bytes)
            with e.when(token >= run.firm):
                copy(e, new, log_entry(shape, a, run, token) + shape.logged_input(head), head_bytes)
            with e.when((checkpoint := checkpoint_after(e, a, run, token)) > 0):
                copy(e, window, checkpoint + offset, window_bytes)

    def convolve(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, run_count(a) * heads):
            item = thread.item
            convolve_head(a, item // heads, item % heads, thread.work)

    return convolve

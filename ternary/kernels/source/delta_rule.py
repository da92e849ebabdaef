"""The gated delta rule, token after token: S = decay S + strength (v - decay S k) kᵀ, then out = rms(S q) SiLU(z).

One sweep over S updates it, reads it with q, and reads it with the next token's k. Every token takes the same
arithmetic, so a prompt at once has the bits of one fed token by token.
"""

import math
from typing import Any

from ternary.kernels.delta_layout import DeltaShape
from ternary.kernels.isa import Isa
from ternary.kernels.kv_layout import padded_head
from ternary.kernels.records import GATES, MAX_TOKENS
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.delta_runs import checkpoint_after, clear_if_first, copy, prepared_token, run_at, run_count
from ternary.kernels.source.functions import silu
from ternary.kernels.source.normalize import emit_rms_norm
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour

_KEYS_AT_ONCE = 4
_PREFETCH_BYTES = 4096


def build(isa: Isa, shape: DeltaShape) -> Kernel:
    size, head_size, key_heads, value_heads = isa.vector_bytes, shape.head_size, shape.key_heads, shape.value_heads
    tile = math.gcd(isa.tile, head_size)
    row_bytes, tile_bytes, result_bytes = 4 * tile, 4 * tile * head_size, 4 * padded_head(head_size)
    panels = range(0, row_bytes, size)
    scratch = Scratch()
    guessed_at, results_at = scratch.take(tile_bytes), scratch.take(MAX_TOKENS * result_bytes)

    def read(e: Emitter, matrix: Value, key: Value) -> list[Value]:
        """S k, for a run's first token."""
        sums = [Variable(e.full(F32, 0)) for _ in panels]
        for index in e.range(head_size):
            e.prefetch(matrix + index * row_bytes + _PREFETCH_BYTES, row_bytes)
            for panel, total in zip(panels, sums, strict=True):
                stored = e.load(F32, matrix + index * row_bytes + panel)
                total.value = e.fma(stored, e.broadcast(F32, key + index * 4), total.value)
        return [total.value for total in sums]

    def sweep(e: Emitter, matrix: Value, decay: Value, changes: list[Value], vectors: list[Value]) -> list[list[Value]]:
        """S = decay S + changes kᵀ, where k is the first of `vectors`. Returns S times each of the others."""
        sums = [[Variable(e.full(F32, 0)) for _ in panels] for _ in vectors[1:]]
        for group in e.range(head_size // _KEYS_AT_ONCE):
            for index in (group * _KEYS_AT_ONCE + offset for offset in range(_KEYS_AT_ONCE)):
                key, *others = (e.broadcast(F32, vector + index * 4) for vector in vectors)
                for number, (panel, change) in enumerate(zip(panels, changes, strict=True)):
                    where = matrix + index * row_bytes + panel
                    updated = e.fma(change, key, e.load(F32, where) * decay)
                    e.store(where, updated)
                    for totals, other in zip(sums, others, strict=True):
                        totals[number].value = e.fma(updated, other, totals[number].value)
        return [[total.value for total in totals] for totals in sums]

    def update_tile(e: Emitter, a: Record, run: Record, head: Value, part: Value, work: Value) -> None:
        offset = shape.matrix(a.layer, head) + part * tile_bytes
        query_at, key_at = shape.prepared(head % key_heads), shape.prepared(head % key_heads + key_heads)
        value_at, gates_at = (place(head + 2 * key_heads) for place in (shape.prepared, shape.gates))
        settled, guessed = run.state + offset, work + guessed_at
        clear_if_first(e, run, settled, tile_bytes)
        recalled = list(map(Variable, read(e, settled, prepared_token(shape, a, run, 0 - run.replay) + key_at)))
        for step in e.range(run.replay + run.count):
            token = step - run.replay
            with e.when(token.equals(run.firm)):
                copy(e, settled, guessed, tile_bytes)
            matrix = (token < run.firm).choose(settled, guessed)
            own, following = (prepared_token(shape, a, run, t) for t in (token, (token + 1).at_most(run.count - 1)))
            for place in (following + query_at, following + key_at + a.prepared_stride):
                e.prefetch(place, shape.head_bytes)
            gates, values = Record(e, own + gates_at, GATES.fields), own + value_at + part * row_bytes
            e.prefetch(following + value_at + part * row_bytes, row_bytes)
            e.prefetch(following + gates_at)
            decay = gates.decay.spread(isa.lanes)
            changes = [
                (e.load(F32, values + panel) - old.value * decay) * gates.strength
                for panel, old in zip(panels, recalled, strict=True)
            ]
            results, next_recalled = sweep(
                e, matrix, decay, changes, [own + key_at, own + query_at, following + key_at]
            )
            for old, new in zip(recalled, next_recalled, strict=True):
                old.value = new
            with e.when(token >= 0):
                for panel, result in zip(panels, results, strict=True):
                    e.store(work + results_at + token * result_bytes + part * row_bytes + panel, result)
                with e.when((checkpoint := checkpoint_after(e, a, run, token)) > 0):
                    copy(e, matrix, checkpoint + offset, tile_bytes)

    @inline
    def update_head(e: Emitter, a: Record, index: Value, head: Value, work: Value) -> None:
        run = run_at(e, a, index)
        for part in e.range(head_size // tile):
            update_tile(e, a, run, head, part, work)
        place = (a.grouped > 0).choose(head % key_heads * (value_heads // key_heads) + head // key_heads, head)
        for token in e.range(run.count):
            result, row = work + results_at + token * result_bytes, run.row + token
            for padding in range(shape.head_bytes, result_bytes, size):
                e.store(result + padding, e.full(F32, 0))
            emit_rms_norm(e, result, a.norm, e.constant(I64, head_size), a.epsilon, result)
            gate = a.gate + row * a.gate_stride + head * shape.head_bytes
            out = a.out + row * a.out_stride + place * shape.head_bytes
            e.prefetch(gate + 2 * a.gate_stride, shape.head_bytes)
            for vector in e.range(shape.head_bytes // size):
                gated = e.load(F32, result + vector * size) * silu(e, e.load(F32, gate + vector * size))
                e.store(out + vector * size, gated)

    def delta_rule(a: Any, thread: Any) -> None:
        while claim_neighbour(thread, run_count(a) * value_heads):
            item = thread.item
            update_head(a, item // value_heads, item % value_heads, thread.work)

    return delta_rule

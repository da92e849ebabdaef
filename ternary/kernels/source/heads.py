"""One token's heads, made ready for attention: RoPE and optional norms, then rounding to int16."""

from ternary.kernels.attention_records import factor_bytes
from ternary.kernels.isa import Isa
from ternary.kernels.kv_layout import KEY_CHUNK, HeadLayout, padded_head
from ternary.kernels.source.normalize import emit_rms_norm
from ternary.kernels.source.record import Record
from ternary.kernels.source.spans import cached_head, query_at
from ternary.kernels.source.values import F32, I16, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.word_products import LARGEST, round_words, write_factor
from ternary.kernels.source.work import Scratch

_LONGEST = 46000.0  # a rounded head's length, so that the product of two fits in 32 bits
_SMALLEST = 1e-12


class HeadWriter:
    def __init__(self, isa: Isa, head_size: int, gated: bool, norms_last: bool, scratch: Scratch) -> None:
        self._size, self._padded, self._gated, self._norms_last = head_size, padded_head(head_size), gated, norms_last
        self._layout, self._vectors = HeadLayout(head_size, isa.tile), -(-head_size // isa.lanes)
        self._frame = scratch.take(12 * self._padded)  # a head between zeros
        self._turned, self._words = scratch.take(4 * self._padded), scratch.take(2 * self._padded)

    def clear(self, e: Emitter, work: Value) -> None:
        """Before the others."""
        for start, size in [
            (self._frame, 12 * self._padded),
            (self._turned, 4 * self._padded),
            (self._words, 2 * self._padded),
        ]:
            e.clear(work + start, size)

    def write_queries(self, e: Emitter, a: Record, work: Value, row: Value, kv_head: Value, out: Value) -> None:
        """Those that share a KV head, as factors."""
        group = a.heads // a.kv_heads
        for member in e.range(group):
            source = query_at(a, row, kv_head * group + member, self._size, self._gated)
            head, where = self._turn(e, a, work, source, a.q_norm, row), out + member * factor_bytes(self._size)
            write_factor(e, head, self._vectors, self._multiplier(e, head, _LONGEST), a.query_scale, where)

    def store(self, e: Emitter, a: Record, work: Value, span: Record, token: Value | int, kv_head: Value) -> None:
        """A key and its value, into the cache."""
        row, position, layout, words = span.row + token, span.position + token, self._layout, work + self._words
        offset, slot = row * a.kv_stride + kv_head * (4 * self._size), position % KEY_CHUNK
        cached = cached_head(e, a, span, position // KEY_CHUNK, kv_head, self._size)
        key = self._turn(e, a, work, a.k + offset, a.k_norm, row)
        e.store(cached + layout.key_scale(slot), self._round(e, key, _LONGEST, words))
        for pair in e.range(layout.depth // 2):
            e.store(cached + layout.key(slot, 0) + pair * (4 * layout.tile), e.scalar(I32, words + pair * 4))
        value = self._copy(e, work, a.v + offset)
        e.store(cached + layout.value_scale(slot), self._round(e, value, None, words))
        for tile in e.range(-(-self._size // layout.tile)):
            out = cached + layout.value(slot, tile * layout.tile)
            for column in range(layout.tile):  # one by one, since another thread may write the neighbouring position
                e.store(out + 4 * column, e.scalar(I16, words + (tile * layout.tile + column) * 2))

    def _copy(self, e: Emitter, work: Value, source: Value) -> Value:
        head = work + self._frame + 4 * self._padded
        for start in range(0, self._size, e.isa.lanes):
            e.store(head + 4 * start, e.load_floats("F32", source + 4 * start, self._size - start))
        return head

    def _turn(self, e: Emitter, a: Record, work: Value, source: Value, norm: Value, row: Value) -> Value:
        """Each dimension takes its partner from above or from below; the table has a zero for the other side."""
        head, out = self._copy(e, work, source), work + self._turned
        angles, distance = a.angles + row * (12 * self._padded), a.pair_distance * 4
        if not self._norms_last:
            self._normalize(e, a, head, norm)
        for index in e.range(self._vectors):
            offset = index * e.isa.vector_bytes
            cosine, from_above, from_below = (e.load(F32, angles + offset + 4 * n * self._padded) for n in range(3))
            above, own, below = (
                e.load(F32, at) for at in (head + offset + distance, head + offset, head + offset - distance)
            )
            e.store(out + offset, own * cosine + (above * from_above + below * from_below))
        if self._norms_last:
            self._normalize(e, a, out, norm)
        return out

    def _normalize(self, e: Emitter, a: Record, head: Value, norm: Value) -> None:
        with e.when(norm > 0):
            emit_rms_norm(e, head, norm, e.constant(I64, self._size), a.epsilon, head)

    def _round(self, e: Emitter, head: Value, longest: float | None, out: Value) -> Value:
        """Returns the words' scale."""
        multiplier = self._multiplier(e, head, longest)
        round_words(e, head, self._vectors, multiplier, out, kept=True)
        return 1.0 / multiplier

    def _multiplier(self, e: Emitter, head: Value, longest: float | None) -> Value:
        # As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
        largest, squares = Variable(e.full(F32, _SMALLEST).view(I32)), Variable(e.full(F32, 0))
        for index in e.range(self._vectors):
            x = e.load(F32, head + index * e.isa.vector_bytes)
            largest.value, squares.value = largest.value.at_least(x.magnitude().view(I32)), e.fma(x, x, squares.value)
        multiplier = float(LARGEST) / largest.value.reduce(Value.at_least).view(F32)
        return multiplier.at_most(longest / e.sqrt(squares.value.reduce())) if longest else multiplier

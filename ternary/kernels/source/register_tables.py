"""Ternary weights times many tokens, by tables in registers with dot products beside them.

Three activations make a table of their 27 possible sums, and one instruction looks up 32 rows in it. Lookups and
dot products run on different execution ports, so each segment's columns are shared between the two: of 256,
148 by dot product and 108 by table. Sums are exact, and equal to the dot-product kernel's.
"""

from functools import partial
from typing import NamedTuple

from ggufio.types import round_up
from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.records import TOKEN_TILE
from ternary.kernels.source.blocked import PART_TOKENS, Blocking, Part, blocked_kernel
from ternary.kernels.source.products import add_group, segment_at, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_step
from ternary.kernels.source.values import F32, I8, I16, I32, Value, Variable
from ternary.kernels.source.vector import ByteSum, Emitter
from ternary.kernels.source.work import Kernel, Scratch

_VECTOR = 64
_PANELS = range(4)
_TOKENS = range(TOKEN_TILE)
_WORD = 256  # one quad of codes, or one token's totals, for a tile's 64 rows
_MOST_TABLES, _MOST_QUADS = 36, 64  # for a block
_PREFETCH_BYTES = 1024
_BLOCKING = Blocking(64, TOKEN_TILE, most_rows=1280, tables_cost=95, unpacking_cost=5)

# What a round reads lies at one stride, so that the loop steps few pointers.
_scratch = Scratch()
_CODES = _scratch.take(65 * _WORD)  # [quad][panel]
_INDICES = _scratch.take(_MOST_TABLES * 2 * _VECTOR)  # [segment][table][pair of panels]
_PAIRS = _scratch.take(2 * _WORD)
_QUADS = _scratch.take(PART_TOKENS * _MOST_QUADS * 4)  # [token tile][segment][quad][token]
_TABLES = _scratch.take(PART_TOKENS * _MOST_TABLES * _VECTOR)  # [token tile][segment][table][token]
_TOTALS = _scratch.take(4 * PART_TOKENS * _BLOCKING.most_rows)  # [tile][token][row]


class _Split(NamedTuple):
    """A segment's first quads go by dot product. Each three of the others make four tables, one for each byte."""

    segments: int  # in a block
    quads: int
    triples: int

    @classmethod
    def of(cls, layout: Layout) -> "_Split":
        columns = layout.segment or TERNARY_BLOCK
        return cls(TERNARY_BLOCK // columns, columns // 4, 9 * columns // TERNARY_BLOCK)

    @property
    def tables(self) -> int:
        return 4 * self.triples

    @property
    def dot_quads(self) -> int:
        return self.quads - 3 * self.triples

    def quads_at(self, work: Value, token_tile: Value, segment: Value) -> Value:
        return work + _QUADS + (token_tile * self.segments + segment) * (round_up(self.dot_quads, 16) * TOKEN_TILE * 4)

    def tables_at(self, work: Value, token_tile: Value, segment: Value) -> Value:
        return work + _TABLES + (token_tile * self.segments + segment) * (self.tables * TOKEN_TILE * _VECTOR)

    def indices_at(self, work: Value, segment: Value) -> Value:
        return work + _INDICES + segment * (self.tables * 2 * _VECTOR)


def _prepare_tokens(
    e: Emitter, split: _Split, rows: list[Value], work: Value, token_tile: Value, segment: Value
) -> None:
    """Quads for the dot products, and tables. Table 4 * triple + byte covers that byte of three neighbouring quads."""
    for start in range(0, split.dot_quads, 16):
        for index, mixed in enumerate(e.interleave([e.load(I32, row + 4 * start) for row in rows])):
            e.store(split.quads_at(work, token_tile, segment) + (16 * start + index * _VECTOR), mixed)
    # An entry is two products of byte pairs: the first two activations by their digits, and the third by its own.
    digits = [[entry // 3**place % 3 for entry in range(32) for place in places] for places in ((0, 1), (2, 4))]
    firsts = [12 * triple + byte for triple in range(4) for byte in range(4)]
    orders = [[first + 4 * place for first in firsts for place in places * 2] for places in ((0, 1), (2, 2))]
    stride = rows[1] - rows[0]
    for t in e.range(TOKEN_TILE):
        for start in range(0, split.triples, 4):  # each pair twice, as broadcasting 32 bits needs no shuffle
            x = e.load(I8, rows[0] + t * stride + (4 * split.dot_quads + 12 * start))
            for number, order in enumerate(orders):
                e.store(work + (_PAIRS + number * _WORD + 16 * start), x.shuffle(order))
        tables = split.tables_at(work, token_tile, segment) + t * _VECTOR
        for triple in e.range(split.triples):
            for table in (triple * 4 + byte for byte in range(4)):
                pairs = (e.broadcast(I32, work + _PAIRS + number * _WORD + 4 * table).view(I8) for number in range(2))
                low, high = map(e.pair_products, map(e.held_bytes, digits), pairs)
                e.store(tables + table * (TOKEN_TILE * _VECTOR), low + high)


def _unpack(e: Emitter, layout: Layout, weights: Value, work: Value) -> None:
    for step in e.range(layout.steps):
        words = weights + layout.header_bytes + step * (layout.step_words * _WORD)
        for panel in _PANELS:
            for quad, codes in enumerate(unpack_step(e, layout, words + panel * _VECTOR)):
                e.store(work + _CODES + (step * layout.step_quads + quad) * _WORD + panel * _VECTOR, codes)
    # A vector of indices has one panel's rows in its even lanes and the next panel's in its odd lanes.
    alternate, split = [lane + 32 * (lane % 2) for lane in range(32)], _Split.of(layout)
    for segment in e.range(split.segments):
        for triple in e.range(split.triples):
            quads = work + _CODES + (segment * split.quads + triple * 3 + split.dot_quads) * _WORD
            digits = [[e.load(I16, quads + (place * _WORD + p * _VECTOR)) for place in range(3)] for p in _PANELS]
            indices = [(low + (middle + high * 3) * 3).view(I32) for low, middle, high in digits]
            for pair in range(2):
                even, odd = indices[2 * pair : 2 * pair + 2]
                front = even.view(I16).shuffle(alternate, (odd << 16).view(I16))
                back = (even >> 16).view(I16).shuffle(alternate, odd.view(I16))
                for byte, index in enumerate((front, front >> 8, back, back >> 8)):
                    e.store(split.indices_at(work, segment) + ((triple * 4 + byte) * 2 + pair) * _VECTOR, index)


def _segment_sums(
    e: Emitter, split: _Split, work: Value, token_tile: Value, segment: Value, totals: Value
) -> list[list[Value]]:
    """[token][panel], for the unpacked tile."""
    quads, tables = split.quads_at(work, token_tile, segment), split.tables_at(work, token_tile, segment)
    all_codes, all_indices = work + _CODES + segment * (split.quads * _WORD), split.indices_at(work, segment)
    sums = [[ByteSum(e, 3) for _ in _PANELS] for _ in _TOKENS]
    looked_up = [[Variable(e.full(I16, 0)) for _ in range(2)] for _ in _TOKENS]

    def add_quad(quad: Value, with_tables: bool) -> None:
        codes = [e.load(I8, all_codes + quad * _WORD + panel * _VECTOR) for panel in _PANELS]
        indices = [e.load(I16, all_indices + (quad * 2 + pair) * _VECTOR) for pair in range(2 * with_tables)]
        for t in _TOKENS:
            four = e.broadcast(I32, quads + (quad * TOKEN_TILE + t) * 4).view(I8)
            for panel in _PANELS:
                sums[t][panel].add(codes[panel], four)
            if with_tables:
                e.prefetch(tables + (quad * TOKEN_TILE + t) * _VECTOR + _PREFETCH_BYTES)
                table = e.load(I16, tables + (quad * TOKEN_TILE + t) * _VECTOR)
                for total, index in zip(looked_up[t], indices, strict=True):
                    total.value += e.look_up_words(table, index)

    for pair in e.range(split.tables // 2):
        e.prefetch(totals + segment * (split.tables * 32) + pair * 64)
        add_quad(2 * pair, with_tables=True)
        add_quad(2 * pair + 1, with_tables=True)
    for quad in e.range(split.dot_quads - split.tables):
        add_quad(quad + split.tables, with_tables=False)
    halves = [[half for total in totals_16 for half in e.split_words(total.value)] for totals_16 in looked_up]
    return [[sums[t][panel].total() + halves[t][panel] for panel in _PANELS] for t in _TOKENS]


def _add_block(layout: Layout, e: Emitter, a: Record, part: Part, block: Value) -> None:
    work, token_tiles, split = part.work, part.tokens // TOKEN_TILE, _Split.of(layout)
    activations, stride, segments = a.input + part.first_token * a.input_stride, a.input_stride, a.segments
    for index in e.range(token_tiles):
        for segment in e.range(split.segments):
            start = activations + block * TERNARY_BLOCK + segment * (4 * split.quads)
            _prepare_tokens(
                e, split, [start + (index * TOKEN_TILE + t) * stride for t in _TOKENS], work, index, segment
            )
    lines_ahead = (layout.block_bytes // 64 + token_tiles - 1) // token_tiles
    for tile in e.range(part.tiles):
        here = (part.first_tile + tile) * part.blocks + block
        following = (tile + 1 < part.tiles).choose(here + part.blocks, part.first_tile * part.blocks + block + 1)
        weights, upcoming = (a.weights + where * layout.block_bytes for where in (here, following))
        _unpack(e, layout, weights, work)
        for index in e.range(token_tiles):
            token = index * TOKEN_TILE
            totals = work + _TOTALS + (tile * part.tokens + token) * _WORD
            for line in e.range(lines_ahead):
                e.prefetch(upcoming + (index * lines_ahead + line) * 64, level=2)
            with e.when(block.equals(0)):
                for offset in range(0, TOKEN_TILE * _WORD, _VECTOR):
                    e.store(totals + offset, e.full(I32, 0))
            for segment in e.range(split.segments):
                for t, panels in enumerate(_segment_sums(e, split, work, index, segment, totals)):
                    entry = segment_at(
                        e, activations + (token + t) * stride + segments, block * split.segments + segment
                    )
                    _add_to_totals(e, layout, totals + t * _WORD, panels, weights + segment * layout.scale_bytes, entry)


def _add_to_totals(
    e: Emitter, layout: Layout, totals: Value, panels: list[Value], scales: Value, entry: Record
) -> None:
    for panel, whole in enumerate(panels):
        where = totals + panel * _VECTOR
        if layout.group:
            own_scales = scales + panel * layout.scale_bytes // len(panels)
            e.store(where, add_group(e, layout, e.load(F32, where), whole + entry.offset, own_scales, entry))
        else:
            e.store(where, e.load(I32, where) + whole)


def _write_part(layout: Layout, e: Emitter, a: Record, part: Part) -> None:
    for token in e.range(part.tokens.at_most(a.tokens - part.first_token)):
        for tile in e.range(part.tiles):
            totals, row = part.work + _TOTALS + (tile * part.tokens + token) * _WORD, part.first_token + token
            e.prefetch(a.out + (row + 1) * a.out_stride + (part.first_tile + tile) * _WORD, _WORD)
            write_tile(e, layout, a, totals, a.input, row, part.first_tile + tile)


def build(isa: Isa, layout: Layout) -> Kernel:
    return blocked_kernel(_BLOCKING, partial(_add_block, layout), partial(_write_part, layout))

"""Ternary weights times many tokens, by tables in registers with dot products beside them.

Three activations make a table of their 27 possible sums, and one instruction looks up 32 rows in it. Lookups and
dot products run on different execution ports, so each segment's columns are shared between the two: of 256,
148 by dot product and 108 by table. Sums are exact, and equal to the dot-product kernel's.
"""

from functools import cache, partial
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from ggufio.types import round_up
from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.records import TOKEN_TILE
from ternary.kernels.source.blocked import PART_TOKENS, Blocking, Part, blocked_kernel
from ternary.kernels.source.products import add_group, segment_at, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import UPPER_VALUES, unpack_step, upper_index
from ternary.kernels.source.values import F32, I8, I16, I32, Value, Variable, size_of
from ternary.kernels.source.vector import ByteSum, Emitter
from ternary.kernels.source.work import Kernel, Scratch

_VECTOR = 64
_PANELS = range(4)
_TOKENS = range(TOKEN_TILE)
_WORD = 256  # one quad of codes, or one token's totals, for a tile's 64 rows
_MOST_TABLES, _MOST_QUADS = 36, 64  # for a block
_PREFETCH_BYTES = 1024
_BLOCKING = Blocking(64, TOKEN_TILE, most_rows=1280, tables_cost=70, unpacking_cost=3)

# What a round reads lies at one stride, so that the loop steps few pointers.
_scratch = Scratch()
_CODES = _scratch.take(40 * _WORD)  # [segment][quad][panel]
_INDICES = _scratch.take(_MOST_TABLES * 2 * _VECTOR)  # [segment][table][pair of panels]
_PAIRS = _scratch.take(2 * _WORD)
_QUADS = _scratch.take(PART_TOKENS * _MOST_QUADS * 4)  # [token tile][segment][quad][token]
_TABLES = _scratch.take(PART_TOKENS * _MOST_TABLES * _VECTOR)  # [token tile][segment][table][token]
_TOTALS = _scratch.take(4 * PART_TOKENS * _BLOCKING.most_rows)  # [tile][token][row]


class _Split(NamedTuple):
    """Some of a segment's quads go by dot product. A triple of the others makes four tables, one for each byte."""

    segments: int  # in a block
    quads: int
    triples: int

    @classmethod
    def of(cls, layout: Layout) -> _Split:
        columns = layout.segment or TERNARY_BLOCK
        return cls(TERNARY_BLOCK // columns, columns // 4, 9 * columns // TERNARY_BLOCK)

    @property
    def tables(self) -> int:
        return 4 * self.triples

    @property
    def dot_quads(self) -> int:
        return self.quads - 3 * self.triples

    def quads_at(self, work: Value, token_tile: Value, segment: Value | int) -> Value:
        return work + _QUADS + (token_tile * self.segments + segment) * (round_up(self.dot_quads, 16) * TOKEN_TILE * 4)

    def tables_at(self, work: Value, token_tile: Value, segment: Value | int) -> Value:
        return work + _TABLES + (token_tile * self.segments + segment) * (self.tables * TOKEN_TILE * _VECTOR)

    def indices_at(self, work: Value, segment: Value | int) -> Value:
        return work + _INDICES + segment * (self.tables * 2 * _VECTOR)


def _share_out(layout: Layout, segment: int) -> tuple[list[int], list[int]]:
    """Of a block's quads, a segment's that go by dot product, and the first of each of its triples.

    In base 3 a triple is the end of a word, whose bytes are almost its indices already.
    """
    split = _Split.of(layout)
    quads = range(segment * split.quads, (segment + 1) * split.quads)
    firsts = [quad for quad in quads if quad % 5 == 2] if layout.base3 else list(quads[::3])
    firsts = firsts[: split.triples]
    return [quad for quad in quads if not any(0 <= quad - first < 3 for first in firsts)], firsts


def _gather(e: Emitter, kind: ir.Type, address: Value, places: list[int]) -> Value:
    """A vector of the values at these places. The last one fills it up."""
    lanes, first = _VECTOR // size_of(kind), min(places)
    window = e.load(kind, address + first * size_of(kind), round_up(max(places) + 1 - first, lanes))
    return window.shuffle([place - first for place in places + places[-1:] * (lanes - len(places))])


def _prepare_tokens(
    e: Emitter, layout: Layout, rows: list[Value], work: Value, token_tile: Value, segment: int
) -> None:
    """Quads for the dot products, and tables. Table 4 * triple + byte covers that byte of a triple's quads."""
    split, (dots, firsts) = _Split.of(layout), _share_out(layout, segment)
    for start in range(0, split.dot_quads, 16):
        for index, mixed in enumerate(e.interleave([_gather(e, I32, row, dots[start : start + 16]) for row in rows])):
            e.store(split.quads_at(work, token_tile, segment) + (16 * start + index * _VECTOR), mixed)
    # An entry is two products of byte pairs: the first two activations by their digits, and the third by its own.
    values = UPPER_VALUES if layout.base3 else range(32)
    digits = [[value // 3**place % 3 for value in values for place in places] for places in ((0, 1), (2, 4))]
    columns = [4 * first + byte for first in firsts for byte in range(4)]
    for t in e.range(TOKEN_TILE):
        row = rows[0] + t * (rows[1] - rows[0])
        for start, (number, places) in product(range(0, split.tables, 16), enumerate([(0, 4), (8, 8)])):
            # Each pair twice, as broadcasting 32 bits needs no shuffle.
            order = [column + place for column in columns[start : start + 16] for place in places * 2]
            e.store(work + (_PAIRS + number * _WORD + 4 * start), _gather(e, I8, row, order))
        tables = split.tables_at(work, token_tile, segment) + t * _VECTOR
        for triple in e.range(split.triples):
            for table in (triple * 4 + byte for byte in range(4)):
                pairs = (e.broadcast(I32, work + _PAIRS + number * _WORD + 4 * table).view(I8) for number in range(2))
                low, high = map(e.pair_products, map(e.held_bytes, digits), pairs, strict=True)
                e.store(tables + table * (TOKEN_TILE * _VECTOR), low + high)


def _unpack_pair(e: Emitter, layout: Layout, weights: Value, work: Value, pair: Value) -> None:
    """Of panels. A vector of indices has one's rows in its even lanes, and the other's in its odd lanes."""
    split, alternate = _Split.of(layout), [lane + 32 * (lane % 2) for lane in range(32)]

    def words_at(step: int, panel: int) -> Value:
        return weights + layout.header_bytes + step * layout.step_words * _WORD + (2 * pair + panel) * _VECTOR

    @cache
    def unpacked(step: int, panel: int) -> list[Value]:
        return list(unpack_step(e, layout, words_at(step, panel)))

    def codes(quad: int, panel: int) -> Value:
        return unpacked(quad // layout.step_quads, panel)[quad % layout.step_quads]

    def indices(first: int, panel: int) -> Value:
        if layout.base3:
            return upper_index(e, e.load(I8, words_at(first // layout.step_quads, panel)))
        low, middle, high = (codes(first + place, panel).view(I16) for place in range(3))
        return low + (middle + high * 3) * 3

    for segment in range(split.segments):
        dots, firsts = _share_out(layout, segment)
        for quad in sorted(dots + firsts):
            if quad in dots:
                out = work + _CODES + (segment * split.dot_quads + dots.index(quad)) * _WORD + pair * (2 * _VECTOR)
                for panel in range(2):
                    e.store(out + panel * _VECTOR, codes(quad, panel))
                continue
            even, odd = (indices(quad, panel).view(I32) for panel in range(2))
            front = even.view(I16).shuffle(alternate, (odd << 16).view(I16))
            back = (even >> 16).view(I16).shuffle(alternate, odd.view(I16))
            out = split.indices_at(work, segment) + (firsts.index(quad) * 8 + pair) * _VECTOR
            for byte, index in enumerate((front, front >> 8, back, back >> 8)):
                e.store(out + byte * (2 * _VECTOR), index)


def _segment_sums(
    e: Emitter, split: _Split, work: Value, token_tile: Value, segment: Value, totals: Value
) -> list[list[Value]]:
    """[token][panel], for the unpacked tile."""
    quads, tables = split.quads_at(work, token_tile, segment), split.tables_at(work, token_tile, segment)
    all_codes, all_indices = work + _CODES + segment * (split.dot_quads * _WORD), split.indices_at(work, segment)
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
    halves = [[*e.split_words(total.value) for total in totals_16] for totals_16 in looked_up]
    return [[sums[t][panel].total() + halves[t][panel] for panel in _PANELS] for t in _TOKENS]


def _add_block(layout: Layout, e: Emitter, a: Record, part: Part, block: Value) -> None:
    work, token_tiles, split = part.work, part.tokens // TOKEN_TILE, _Split.of(layout)
    activations, stride, segments = a.input + part.first_token * a.input_stride, a.input_stride, a.segments
    for index in e.range(token_tiles):
        rows = [activations + block * TERNARY_BLOCK + (index * TOKEN_TILE + t) * stride for t in _TOKENS]
        for number in range(split.segments):
            _prepare_tokens(e, layout, rows, work, index, number)
    lines_ahead = (layout.block_bytes // 64 + token_tiles - 1) // token_tiles
    for tile in e.range(part.tiles):
        here = (part.first_tile + tile) * part.blocks + block
        following = (tile + 1 < part.tiles).choose(here + part.blocks, part.first_tile * part.blocks + block + 1)
        weights, upcoming = (a.weights + where * layout.block_bytes for where in (here, following))
        for pair in e.range(2):
            _unpack_pair(e, layout, weights, work, pair)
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

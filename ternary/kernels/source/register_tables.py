"""Ternary weights times many tokens, by tables in registers with dot products beside them.

Three activations make a table of their 27 possible sums, and one instruction looks up 32 rows in it. Lookups and
dot products run on different execution ports, so each block's columns are shared between the two: 148 by dot
product, 108 by table. Sums are exact, and equal to the dot-product kernel's.
"""

from functools import partial

from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.records import TOKEN_TILE
from ternary.kernels.source.blocked import PART_ROWS, PART_TOKENS, Part, blocked_kernel
from ternary.kernels.source.products import add_group, segment_at, unpack_step, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I8, I16, I32, Value, Variable
from ternary.kernels.source.vector import ByteSum, Emitter
from ternary.kernels.source.work import Kernel, Scratch

_VECTOR = 64
_PANELS = range(4)
_TOKENS = range(TOKEN_TILE)
_WORD = 256  # one quad of codes, or one token's totals, for a tile's 64 rows
_ROUNDS = 36  # each is one quad by dot product and one table
_DOT_QUADS = _ROUNDS + 1

# What a round reads lies at one stride, so that the loop steps few pointers.
_scratch = Scratch()
_CODES = _scratch.take(65 * _WORD)  # [quad][panel]
_INDICES = _scratch.take(_ROUNDS * 2 * _VECTOR)  # [round][pair of panels]
_PAIRS = _scratch.take(512)
_QUADS = _scratch.take(PART_TOKENS * 48 * 4)  # [token tile][quad][token]
_TABLES = _scratch.take(PART_TOKENS * _ROUNDS * _VECTOR)  # [token tile][round][token]
_TOTALS = _scratch.take(4 * PART_TOKENS * PART_ROWS)  # [tile][token][row]


def _prepare_tokens(e: Emitter, rows: list[Value], work: Value, token: Value) -> None:
    """Quads for the dot products, and tables. Table 4 * triple + byte covers that byte of three neighbouring quads."""
    for start in range(0, 48, 16):
        for index, mixed in enumerate(e.interleave([e.load(I32, row + 4 * start) for row in rows])):
            e.store(work + _QUADS + token * (48 * 4) + (16 * start + index * _VECTOR), mixed)
    digits = [e.vector(I16, [entry // 3**place % 3 for entry in range(32)]) for place in range(3)]
    stride = rows[1] - rows[0]
    for t in e.range(TOKEN_TILE):
        for index in range(7):  # each activation twice over, since broadcasting 32 bits needs no shuffle
            x = e.load(I8, rows[0] + t * stride + (4 * _DOT_QUADS + 16 * index), 16).to(I32)
            e.store(work + (_PAIRS + index * _VECTOR), (x & 0xFFFF) | (x << 16))
        tables = work + _TABLES + (token * _ROUNDS + t) * _VECTOR
        for triple in e.range(_ROUNDS // 4):
            for byte in range(4):
                first = work + _PAIRS + (triple * 12 + byte) * 4
                low, middle, high = (e.broadcast(I32, first + 16 * p).view(I16) * digits[p] for p in range(3))
                e.store(tables + (triple * 4 + byte) * (TOKEN_TILE * _VECTOR), low + middle + high)


def _unpack(e: Emitter, layout: Layout, weights: Value, work: Value) -> None:
    for step in e.range(layout.steps):
        words = weights + layout.header_bytes + step * (layout.step_words * _WORD)
        for panel in _PANELS:
            for quad, codes in enumerate(unpack_step(e, layout, words + panel * _VECTOR)):
                e.store(work + _CODES + (step * layout.step_quads + quad) * _WORD + panel * _VECTOR, codes)
    # A vector of indices has one panel's rows in its even lanes and the next panel's in its odd lanes.
    alternate = [lane + 32 * (lane % 2) for lane in range(32)]
    for triple in e.range(_ROUNDS // 4):
        quads = work + _CODES + (triple * 3 + _DOT_QUADS) * _WORD
        digits = [[e.load(I16, quads + (place * _WORD + p * _VECTOR)) for place in range(3)] for p in _PANELS]
        indices = [(low + (middle + high * 3) * 3).view(I32) for low, middle, high in digits]
        for pair in range(2):
            even, odd = indices[2 * pair : 2 * pair + 2]
            front = even.view(I16).shuffle(alternate, (odd << 16).view(I16))
            back = (even >> 16).view(I16).shuffle(alternate, odd.view(I16))
            for byte, index in enumerate((front, front >> 8, back, back >> 8)):
                e.store(work + _INDICES + ((triple * 4 + byte) * 2 + pair) * _VECTOR, index)


def _block_sums(e: Emitter, work: Value, token: Value, totals: Value) -> list[list[Value]]:
    """[token][panel], for the unpacked tile."""
    quads, tables = work + _QUADS + token * (48 * 4), work + _TABLES + token * (_ROUNDS * _VECTOR)
    sums = [[ByteSum(e, 3) for _ in _PANELS] for _ in _TOKENS]
    looked_up = [[Variable(e.full(I16, 0)) for _ in range(2)] for _ in _TOKENS]

    def add_quad(quad: Value | int, with_tables: bool) -> None:
        codes = [e.load(I8, work + _CODES + quad * _WORD + panel * _VECTOR) for panel in _PANELS]
        indices = [e.load(I16, work + _INDICES + (quad * 2 + pair) * _VECTOR) for pair in range(2)]
        for t in _TOKENS:
            four = e.broadcast(I32, quads + (quad * TOKEN_TILE + t) * 4).view(I8)
            for panel in _PANELS:
                sums[t][panel].add(codes[panel], four)
            if with_tables:
                table = e.load(I16, tables + (quad * TOKEN_TILE + t) * _VECTOR)
                for total, index in zip(looked_up[t], indices, strict=True):
                    total.value += e.look_up_words(table, index)

    for quad in e.range(_ROUNDS):
        e.prefetch(totals + quad * 32)
        add_quad(quad, with_tables=True)
    add_quad(_ROUNDS, with_tables=False)
    halves = [[half for total in totals_16 for half in e.split_words(total.value)] for totals_16 in looked_up]
    return [[sums[t][panel].total() + halves[t][panel] for panel in _PANELS] for t in _TOKENS]


def _add_block(layout: Layout, e: Emitter, a: Record, part: Part, block: Value) -> None:
    work, token_tiles = part.work, part.tokens // TOKEN_TILE
    activations, stride, segments = a.input + part.first_token * a.input_stride, a.input_stride, a.segments
    for index in e.range(token_tiles):
        rows = [activations + (index * TOKEN_TILE + t) * stride + block * TERNARY_BLOCK for t in _TOKENS]
        _prepare_tokens(e, rows, work, index * TOKEN_TILE)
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
            for t, panels in enumerate(_block_sums(e, work, token, totals)):
                segment = segment_at(e, activations + (token + t) * stride + segments, block)
                for panel, whole in enumerate(panels):
                    where = totals + (t * _WORD + panel * _VECTOR)
                    if layout.group:
                        scales, whole = weights + panel * layout.scale_bytes // 4, whole + segment.offset
                        e.store(where, add_group(e, layout, e.load(F32, where), whole, scales, segment))
                    else:
                        e.store(where, e.load(I32, where) + whole)


def _write_part(layout: Layout, e: Emitter, a: Record, part: Part) -> None:
    for token in e.range(part.tokens.at_most(a.tokens - part.first_token)):
        for tile in e.range(part.tiles):
            totals, row = part.work + _TOTALS + (tile * part.tokens + token) * _WORD, part.first_token + token
            e.prefetch(a.out + (row + 1) * a.out_stride + (part.first_tile + tile) * _WORD, _WORD)
            write_tile(e, layout, a, totals, a.input, row, part.first_tile + tile)


def build(isa: Isa, layout: Layout) -> Kernel:
    return blocked_kernel(isa.tile, TOKEN_TILE, partial(_add_block, layout), partial(_write_part, layout))

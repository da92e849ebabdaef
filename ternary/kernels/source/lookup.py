"""Ternary weights times many tokens, by tables in registers with dot products beside them.

Three activations make a table of their 27 possible sums, and one instruction looks up 32 rows in it. Lookups and
dot products run on different execution ports, so each block's columns are shared between the two: 148 by dot
product, 108 by table. Sums are exact, and equal to the dot-product kernel's.
"""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.records import SEGMENT_BYTES, TOKEN_TILE
from ternary.kernels.source.products import add_group, segment_offset, tile_writer, unpack_step
from ternary.kernels.source.values import F32, I8, I16, I32, Value, Variable
from ternary.kernels.source.vector import ByteSum, Emitter, Record, inline
from ternary.kernels.source.work import Kernel, claim_item, least

_VECTOR = 64
_WORD = 256  # one quad of codes for a tile's 64 rows
_ROUNDS = 36  # each is one quad by dot product and one table
_DOT_QUADS = _ROUNDS + 1
_TOKEN_BLOCK = 128  # shares the cost of unpacking a tile
_TILE_BLOCK = 20  # shares the cost of building tables

# Scratch memory
_CODES = 0
_INDICES = _CODES + 65 * _WORD
_PAIRS = _INDICES + _ROUNDS * 2 * _VECTOR
_TABLES = _PAIRS + 512
_TOTALS = _TABLES + _TOKEN_BLOCK * _ROUNDS * _VECTOR


@inline
def build_tables(e: Emitter, activations: Value, work: Value, token: Value) -> None:
    """Table 4 * triple + byte covers that byte of three neighbouring quads."""
    for index in range(7):  # each activation twice over, since broadcasting 32 bits needs no shuffle
        x = e.load(I8, activations + (4 * _DOT_QUADS + 16 * index), 16).to(I32)
        e.store(work + (_PAIRS + index * _VECTOR), (x & 0xFFFF) | (x << 16))
    tables = work + _TABLES + (token // TOKEN_TILE * (_ROUNDS * TOKEN_TILE) + token % TOKEN_TILE) * _VECTOR
    digits = [e.vector(I16, [entry // 3**place % 3 for entry in range(32)]) for place in range(3)]
    for triple in e.range(_ROUNDS // 4):
        for byte in range(4):
            first = work + _PAIRS + (triple * 12 + byte) * 4
            low, middle, high = (e.broadcast(I32, first + 16 * place).view(I16) * digits[place] for place in range(3))
            e.store(tables + (triple * 4 + byte) * (TOKEN_TILE * _VECTOR), low + middle + high)


def build(isa: Isa, layout: Layout) -> Kernel:
    panels, block_bytes = range(isa.panels), layout.block_bytes
    step_bytes = layout.step_words * layout.word_bytes
    write_tile = tile_writer(layout)

    @inline
    def unpack(e: Emitter, block: Value, upcoming: Value, work: Value) -> None:
        for step in e.range(layout.steps):
            offset = layout.header_bytes + step * step_bytes
            e.prefetch(upcoming + offset, step_bytes, near=False)
            for panel in panels:
                for quad, codes in enumerate(unpack_step(e, layout, block + offset + panel * _VECTOR)):
                    e.store(work + (step * layout.step_quads + quad) * _WORD + panel * _VECTOR, codes)
        # A vector of indices has one panel's rows in its even lanes and the next panel's in its odd lanes.
        alternate = [lane + 32 * (lane % 2) for lane in range(32)]
        for triple in e.range(_ROUNDS // 4):
            quads = work + (triple * 3 + _DOT_QUADS) * _WORD
            digits = [[e.load(I16, quads + (place * _WORD + p * _VECTOR)) for place in range(3)] for p in panels]
            indices = [(low + (middle + high * 3) * 3).view(I32) for low, middle, high in digits]
            for pair in range(2):
                even, odd = indices[2 * pair : 2 * pair + 2]
                front = even.view(I16).shuffle(alternate, (odd << 16).view(I16))
                back = (even >> 16).view(I16).shuffle(alternate, odd.view(I16))
                for byte, index in enumerate((front, front >> 8, back, back >> 8)):
                    e.store(work + _INDICES + ((triple * 4 + byte) * 2 + pair) * _VECTOR, index)

    @inline
    def multiply(e: Emitter, a: Record, work: Value, weights: Value, block: Value, first: Value, token: Value,
                 totals: Value) -> None:  # fmt: skip
        tokens = range(TOKEN_TILE)
        rows = [a.input + (first + token + t) * a.input_stride for t in tokens]
        tables = work + _TABLES + token * (_ROUNDS * _VECTOR)
        sums = [[ByteSum(e, 3) for _ in panels] for _ in tokens]
        looked_up = [[Variable(e.full(I16, 0)) for _ in range(2)] for _ in tokens]

        def add_quad(quad: Value | int, with_tables: bool) -> None:
            codes = [e.load(I8, work + quad * _WORD + panel * _VECTOR) for panel in panels]
            indices = [e.load(I16, work + _INDICES + (quad * 2 + pair) * _VECTOR) for pair in range(2)]
            for t in tokens:
                four = e.broadcast(I32, rows[t] + block * TERNARY_BLOCK + quad * 4).view(I8)
                for panel in panels:
                    sums[t][panel].add(codes[panel], four)
                if with_tables:
                    table = e.load(I16, tables + (quad * TOKEN_TILE + t) * _VECTOR)
                    for total, index in zip(looked_up[t], indices, strict=True):
                        total.value += e.look_up_words(table, index)

        e.prefetch(totals, TOKEN_TILE * _WORD)
        for quad in e.range(_ROUNDS):
            add_quad(quad, with_tables=True)
        add_quad(_ROUNDS, with_tables=False)
        segments = a.segments + block * SEGMENT_BYTES
        for t in tokens:
            halves = [half for total in looked_up[t] for half in e.split_words(total.value)]
            for panel in panels:
                where, whole = totals + (t * _WORD + panel * _VECTOR), sums[t][panel].total() + halves[panel]
                if layout.group:
                    segment, scales = rows[t] + segments, weights + panel * layout.scale_bytes // isa.panels
                    whole += segment_offset(e, segment)
                    e.store(where, add_group(e, layout, e.load(F32, where), whole, scales, segment))
                else:
                    e.store(where, e.load(I32, where) + whole)

    @inline
    def clear(e: Emitter, address: Value, size: Value) -> None:
        for index in e.range(size // _VECTOR):
            e.store(address + index * _VECTOR, e.full(I32, 0))

    def lookup(a: Any, thread: Any) -> None:
        work = thread.work
        tiles, blocks = (a.rows + 63) // 64, (a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK
        token_tiles = (a.tokens + TOKEN_TILE - 1) // TOKEN_TILE
        token_parts = (a.tokens + _TOKEN_BLOCK - 1) // _TOKEN_BLOCK
        row_parts = (tiles + _TILE_BLOCK - 1) // _TILE_BLOCK
        while row_parts < tiles and row_parts * token_parts % thread.threads:
            row_parts += 1
        while claim_item(thread, row_parts * token_parts):
            item = thread.item
            row_part, token_part = item // token_parts, item % token_parts
            start, stop = tiles * row_part // row_parts, tiles * (row_part + 1) // row_parts
            first = token_tiles * token_part // token_parts * TOKEN_TILE
            count = token_tiles * (token_part + 1) // token_parts * TOKEN_TILE - first
            for block in range(blocks):
                for token in range(count):
                    build_tables(a.input + (first + token) * a.input_stride + block * TERNARY_BLOCK, work, token)
                for tile in range(start, stop):
                    weights = a.weights + (tile * blocks + block) * block_bytes
                    upcoming = (tile + 1) * blocks + block if tile + 1 < stop else start * blocks + block + 1
                    totals = work + _TOTALS + (tile - start) * count * _WORD
                    unpack(weights, a.weights + upcoming * block_bytes, work)
                    for token in range(0, count, TOKEN_TILE):
                        if block == 0:
                            clear(totals + token * _WORD, TOKEN_TILE * _WORD)
                        multiply(a, work, weights, block, first, token, totals + token * _WORD)
            for token in range(least(count, a.tokens - first)):
                for tile in range(start, stop):
                    write_tile(
                        a, work + _TOTALS + ((tile - start) * count + token) * _WORD, a.input, first + token, tile
                    )

    return lookup

"""Ternary weights times a few tokens, by byte shuffles: for AVX2, where it beats multiplying and reads fewer bytes.

Three activations make a table of 14 sums, one for each magnitude of a triple, and a shuffle looks up 32 triples in it.
An entry is too large for a byte, so it is split as 31 high + low; eight of either part add up without overflow.
Sums are exact, and equal to the other kernels'.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from ternary.kernels import sparse_quads, triples
from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.records import MAX_WIDTH, SEGMENT, WORK_BYTES
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.products import add_group, segment_at, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_pairs, unpack_triples
from ternary.kernels.source.values import F32, I8, I16, I32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour, extend_claim, least
from ternary.kernels.triples import BATCHES, HALF, PAIRS, TRIPLES, VECTOR

_RADIX = 31
_TABLE = 2 * VECTOR  # the low parts, then the high ones
_BLOCK_TABLES = (BATCHES * TRIPLES + PAIRS) * _TABLE
_TILES = 2  # they share the loading of tables
_TOTALS_BYTES = 4 * triples.ROWS
_MOST_TOKENS = 12
_TILE_TOTALS = _MOST_TOKENS * _TOTALS_BYTES
_PREFETCH_BYTES = 1728
_PREFETCH_PIECE = 192  # for each batch, so that a block and its scales are covered

_scratch = Scratch()
_TOTALS = _scratch.take(_TILES * _TILE_TOTALS)  # [tile][token][row]
_TABLE_ROOM = WORK_BYTES - 4096
_TABLES = _scratch.take(_TABLE_ROOM)  # [block][token][table]
assert _TABLE_ROOM >= MAX_WIDTH // TERNARY_BLOCK * _BLOCK_TABLES


def _write_tables(e: Emitter, places: list[Value], count: int, trits: list[list[int]], out: Value) -> None:
    """Table i is of the i-th activation after each of `places`, in both halves of the block."""
    both = [e.load(I8, at, 8).shuffle(range(16), e.load(I8, at + HALF, 8)).to(I16) for at in places]
    for index in range(count):
        spread = [x.shuffle([index] * 8 + [index + 8] * 8) for x in both]
        parts = []
        for start in (0, 8):
            first, *others = (
                e.with_sign(x, e.vector(I16, own[start : start + 8] * 2)) for x, own in zip(spread, trits, strict=True)
            )
            entries = sum(others, first)
            high = e.rounded_quotient(entries, _RADIX)
            parts.append((entries - high * _RADIX, high))
        for offset, (front, back) in zip((0, VECTOR), zip(*parts, strict=True), strict=True):
            e.store(out + (index * _TABLE + offset), e.narrow_halves(front, back))


def _build_tables(e: Emitter, layout: Layout, a: Record, work: Value, activations: Value, tokens: Value) -> None:
    column, trits = (
        (sparse_quads.column, sparse_quads.TRITS)
        if layout.sparse_quads
        else (triples.triple_column, triples.TRIPLE_TRITS)
    )
    for block in e.range((a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK):
        for token in e.range(tokens):
            source = activations + token * a.input_stride + block * TERNARY_BLOCK
            out = work + _TABLES + (block * tokens + token) * _BLOCK_TABLES
            for batch in e.range(_batches(layout)):
                places = [source + column(batch, 0, place) for place in range(len(trits))]
                _write_tables(e, places, TRIPLES, trits, out + batch * (TRIPLES * _TABLE))
            if not layout.sparse_quads:
                places = [source + triples.pair_column(0, place) for place in range(2)]
                _write_tables(e, places, PAIRS, triples.PAIR_TRITS, out + BATCHES * TRIPLES * _TABLE)


def _batches(layout: Layout) -> int:
    return sparse_quads.BATCHES if layout.sparse_quads else BATCHES


def _block_sums(
    e: Emitter, layout: Layout, tiles: list[Value], tables: list[Value]
) -> dict[tuple[int, int], list[Value]]:
    """By tile and token, for each panel: int16 sums for its rows over the block's first half, then over its second."""
    cells = list(itertools.product(range(len(tiles)), range(len(tables))))
    sums = {cell: [Variable(e.full(I16, 0)) for _ in range(2)] for cell in cells}

    def add(first_table: Value | int, by_tile: list[Iterable[tuple[Value, Value | None]]]) -> None:
        parts = {cell: [e.full(I8, 0), e.full(I8, 0)] for cell in cells}
        for number, members in enumerate(zip(*by_tile, strict=True)):
            for token, part in itertools.product(range(len(tables)), range(2)):
                table = e.load(I8, tables[token] + (first_table + number) * _TABLE + part * VECTOR)
                for tile, (nibbles, signs) in enumerate(members):
                    found = e.shuffle_bytes(table, nibbles)
                    found = found if signs is None else e.with_sign(found, signs)
                    parts[tile, token][part] = e.pinned(parts[tile, token][part] + found)
        for cell, (low, high) in parts.items():
            for total, joined in zip(sums[cell], e.join_bytes(low, high, _RADIX), strict=True):
                total.value += joined

    for batch in e.range(_batches(layout)):
        for codes in tiles:
            e.prefetch(codes + batch * _PREFETCH_PIECE + _PREFETCH_BYTES, _PREFETCH_PIECE, e.read_once)
        add(batch * TRIPLES, [unpack_triples(e, codes, batch) for codes in tiles])
    if not layout.sparse_quads:
        add(BATCHES * TRIPLES, [((nibbles, None) for nibbles in unpack_pairs(e, codes)) for codes in tiles])
    return {cell: [total.value for total in panels] for cell, panels in sums.items()}


def _add_to_totals(e: Emitter, layout: Layout, panels: list[Value], header: Value, entries: Value, out: Value) -> None:
    for panel, sums in enumerate(panels):
        where, halves = out + panel * VECTOR, [sums.shuffle(range(start, start + 8)) for start in (0, 8)]
        wholes = [half.to(I32) for half in (halves if layout.segment == HALF else [halves[0] + halves[1]])]
        if not layout.group:
            e.store(where, e.load(I32, where) + wholes[0])
            continue
        total = e.load(F32, where)
        for index, whole in enumerate(wholes):
            scales = header + index * layout.scale_bytes + panel * layout.scale_bytes // len(panels)
            total = add_group(e, layout, total, whole, scales, segment_at(e, entries, index))
        e.store(where, total)


def _block_product(layout: Layout, tiles: int, tokens: int) -> Any:
    @inline
    def multiply(e: Emitter, a: Record, block: Value, other: Value, tables: Value, entries: Value, out: Value) -> None:
        """`other` is the second tile's block."""
        blocks, own_tables = [block, other][:tiles], [tables + token * _BLOCK_TABLES for token in range(tokens)]
        sums = _block_sums(e, layout, [header + layout.header_bytes for header in blocks], own_tables)
        for (tile, token), panels in sums.items():
            where = out + tile * _TILE_TOTALS + token * _TOTALS_BYTES
            _add_to_totals(e, layout, panels, blocks[tile], entries + token * a.input_stride, where)

    return multiply


@inline
def clear_totals(e: Emitter, totals: Value, tokens: Value) -> None:
    for index in e.range(tokens * (_TOTALS_BYTES // VECTOR)):
        for tile in range(_TILES):
            e.store(totals + tile * _TILE_TOTALS + index * VECTOR, e.full(I32, 0))


def build(isa: Isa, layout: Layout) -> Kernel:
    assert layout.triples and isa.tile == triples.ROWS and layout.item_tiles == _TILES
    one, two, four = _block_product(layout, _TILES, 1), _block_product(layout, 1, 2), _block_product(layout, 1, 4)
    tile_rows, block_bytes = isa.tile, layout.block_bytes
    entry_bytes = TERNARY_BLOCK // (layout.segment or TERNARY_BLOCK) * SEGMENT.itemsize

    @inline
    def build_tables(e: Emitter, a: Record, work: Value, activations: Value, tokens: Value) -> None:
        _build_tables(e, layout, a, work, activations, tokens)

    @inline
    def start_stream(e: Emitter, weights: Value) -> None:
        e.prefetch(weights, _PREFETCH_BYTES, e.read_once)

    @inline
    def write(e: Emitter, a: Record, totals: Value, activations: Value, token: Value, tile: Value) -> None:
        write_tile(e, layout, a, totals, activations, token, tile, centred=True)

    def shuffle_tables(a: Any, thread: Any) -> None:
        activations, totals = thread.private if a.tokens == 1 else a.input, thread.work + _TOTALS
        tiles, blocks = (a.rows + tile_rows - 1) // tile_rows, (a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK
        most_tokens = least(_MOST_TOKENS, _TABLE_ROOM // (blocks * _BLOCK_TABLES))
        row_parts, built = (tiles + _TILES - 1) // _TILES, -1
        while claim_neighbour(thread, row_parts * ((a.tokens + most_tokens - 1) // most_tokens)):
            start, group = thread.item % row_parts * _TILES, thread.item // row_parts
            apart = extend_claim(thread, (group + 1) * row_parts) - thread.item  # each half of the run is a stream
            first_token, tokens = group * most_tokens, least(most_tokens, a.tokens - group * most_tokens)
            rows = activations + first_token * a.input_stride
            for half in range(_TILES):
                start_stream(a.weights + (start + half * apart) * blocks * block_bytes)
            if built != group:
                build_tables(a, thread.work, rows, tokens)
                built = group
            for first_tile in range(start, start + apart):
                tile_count = _TILES if first_tile + apart < tiles else 1
                clear_totals(totals, tokens)
                for block in range(blocks):
                    first = a.weights + (first_tile * blocks + block) * block_bytes
                    last, token = first + (tile_count - 1) * apart * blocks * block_bytes, 0
                    while token < tokens:
                        tables = thread.work + _TABLES + (block * tokens + token) * _BLOCK_TABLES
                        entries = rows + token * a.input_stride + a.segments + block * entry_bytes
                        out = totals + token * _TOTALS_BYTES
                        count = 4 if tokens - token >= 4 else least(2, tokens - token)
                        if count == 1:
                            one(a, first, last, tables, entries, out)
                        for tile in range(0 if count == 1 else tile_count):
                            if count == 2:
                                two(a, last if tile else first, 0, tables, entries, out + tile * _TILE_TOTALS)
                            else:
                                four(a, last if tile else first, 0, tables, entries, out + tile * _TILE_TOTALS)
                        token += count
                for tile in range(tile_count):
                    for token in range(tokens):
                        own = totals + tile * _TILE_TOTALS + token * _TOTALS_BYTES
                        write(a, own, activations, first_token + token, first_tile + tile * apart)

    return shuffle_tables

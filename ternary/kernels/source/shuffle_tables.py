"""Ternary weights times a few tokens, by byte shuffles: for AVX2, where it beats multiplying and reads fewer bytes.

Three activations make a table of 14 sums, one for each magnitude of a triple, and a shuffle looks up 32 triples in it.
An entry is too large for a byte, so it is split as 31 high + low; eight of either part add up without overflow.
Sums are exact, and equal to the other kernels'.
"""

from collections.abc import Iterable
from typing import Any

from ternary.kernels import triples
from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.records import MAX_WIDTH, SEGMENT, TOKEN_TILE, WORK_BYTES
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.products import add_group, segment_at, unpack_pairs, unpack_triples, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I8, I16, I32, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour, least
from ternary.kernels.triples import BATCHES, HALF, PAIRS, TRIPLES, VECTOR

_RADIX = 31
_TABLE = 2 * VECTOR  # the low parts, then the high ones
_BLOCK_TABLES = (BATCHES * TRIPLES + PAIRS) * _TABLE
_TILES = 4  # they take a block's tables from the first-level cache
_TOTALS_BYTES = 4 * triples.ROWS
_MOST_TOKENS = 12
_PREFETCH_BLOCKS = 2
_PREFETCH_PIECE = 192  # for each batch, so that a block and its scales are covered

_scratch = Scratch()
_TOTALS = _scratch.take(_TILES * _MOST_TOKENS * _TOTALS_BYTES)  # [tile][token][row]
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


@inline
def build_tables(e: Emitter, a: Record, work: Value, activations: Value, tokens: Value) -> None:
    for block in e.range((a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK):
        for token in e.range(tokens):
            source = activations + token * a.input_stride + block * TERNARY_BLOCK
            out = work + _TABLES + (block * tokens + token) * _BLOCK_TABLES
            for batch in e.range(BATCHES):
                places = [source + triples.triple_column(batch, 0, place) for place in range(3)]
                _write_tables(e, places, TRIPLES, triples.TRIPLE_TRITS, out + batch * (TRIPLES * _TABLE))
            places = [source + triples.pair_column(0, place) for place in range(2)]
            _write_tables(e, places, PAIRS, triples.PAIR_TRITS, out + BATCHES * TRIPLES * _TABLE)


def _block_sums(e: Emitter, codes: Value, tables: list[Value], ahead: Value, level: int) -> list[list[Value]]:
    """[token][panel]: int16 sums for eight rows, over the block's first half and then over its second."""
    sums = [[Variable(e.full(I16, 0)) for _ in range(2)] for _ in tables]

    def add(first_table: Value | int, members: Iterable[tuple[Value, Value | None]]) -> None:
        parts = [[e.full(I8, 0), e.full(I8, 0)] for _ in tables]
        for number, (nibbles, signs) in enumerate(members):
            for own, totals in zip(tables, parts, strict=True):
                for part, total in enumerate(totals):
                    found = e.shuffle_bytes(e.load(I8, own + (first_table + number) * _TABLE + part * VECTOR), nibbles)
                    totals[part] = e.pinned(total + (found if signs is None else e.with_sign(found, signs)))
        for pair, (low, high) in zip(sums, parts, strict=True):
            for total, joined in zip(pair, e.join_bytes(low, high, _RADIX), strict=True):
                total.value += joined

    for batch in e.range(BATCHES):
        e.prefetch(ahead + batch * _PREFETCH_PIECE, _PREFETCH_PIECE, level)
        add(batch * TRIPLES, unpack_triples(e, codes, batch))
    add(BATCHES * TRIPLES, ((nibbles, None) for nibbles in unpack_pairs(e, codes)))
    return [[total.value for total in pair] for pair in sums]


def _block_product(layout: Layout, tokens: int) -> Any:
    level, segments = 0 if layout.isa.read_once_hint else 1, TERNARY_BLOCK // (layout.segment or TERNARY_BLOCK)

    @inline
    def multiply(e: Emitter, a: Record, block: Value, ahead: Value, tables: Value, entries: Value, out: Value) -> None:
        own_tables = [tables + token * _BLOCK_TABLES for token in range(tokens)]
        for token, panels in enumerate(_block_sums(e, block + layout.header_bytes, own_tables, ahead, level)):
            for panel, sums in enumerate(panels):
                where, halves = (
                    out + token * _TOTALS_BYTES + panel * VECTOR,
                    [sums.shuffle(range(n, n + 8)) for n in (0, 8)],
                )
                wholes = [half.to(I32) for half in (halves if segments == 2 else [halves[0] + halves[1]])]
                if not layout.group:
                    e.store(where, e.load(I32, where) + wholes[0])
                    continue
                total = e.load(F32, where)
                for index, whole in enumerate(wholes):
                    scales = block + index * layout.scale_bytes + panel * layout.scale_bytes // 2
                    total = add_group(
                        e, layout, total, whole, scales, segment_at(e, entries + token * a.input_stride, index)
                    )
                e.store(where, total)

    return multiply


@inline
def clear_totals(e: Emitter, totals: Value, count: Value) -> None:
    for index in e.range(count * (_TOTALS_BYTES // VECTOR)):
        e.store(totals + index * VECTOR, e.full(I32, 0))


def build(isa: Isa, layout: Layout) -> Kernel:
    assert layout.triples and isa.tile == triples.ROWS
    one, two, four = (_block_product(layout, tokens) for tokens in (1, 2, TOKEN_TILE))
    tile_rows, block_bytes = isa.tile, layout.block_bytes
    entry_bytes = TERNARY_BLOCK // (layout.segment or TERNARY_BLOCK) * SEGMENT.itemsize

    @inline
    def write(e: Emitter, a: Record, totals: Value, activations: Value, token: Value, tile: Value) -> None:
        write_tile(e, layout, a, totals, activations, token, tile, centred=True)

    def shuffle_tables(a: Any, thread: Any) -> None:
        activations, totals = thread.private if a.tokens == 1 else a.input, thread.work + _TOTALS
        tiles, blocks = (a.rows + tile_rows - 1) // tile_rows, (a.columns + TERNARY_BLOCK - 1) // TERNARY_BLOCK
        most_tiles = least(_TILES, 1 + tiles // (8 * thread.threads))
        most_tokens = least(_MOST_TOKENS, _TABLE_ROOM // (blocks * _BLOCK_TABLES))
        row_parts, built = (tiles + most_tiles - 1) // most_tiles, -1
        while claim_neighbour(thread, row_parts * ((a.tokens + most_tokens - 1) // most_tokens)):
            first_tile, first_token = thread.item % row_parts * most_tiles, thread.item // row_parts * most_tokens
            tile_count, tokens = least(most_tiles, tiles - first_tile), least(most_tokens, a.tokens - first_token)
            rows = activations + first_token * a.input_stride
            if built != first_token:
                build_tables(a, thread.work, rows, tokens)
                built = first_token
            clear_totals(totals, tile_count * tokens)
            for block in range(blocks):
                # Each tile is a stream, which goes on in the next part's tile.
                skipped = (most_tiles - 1) * blocks if block + _PREFETCH_BLOCKS >= blocks else 0
                for tile in range(tile_count):
                    weights = a.weights + ((first_tile + tile) * blocks + block) * block_bytes
                    ahead, token = weights + (_PREFETCH_BLOCKS + skipped) * block_bytes, 0
                    while token < tokens:
                        tables = thread.work + _TABLES + (block * tokens + token) * _BLOCK_TABLES
                        entries = rows + token * a.input_stride + a.segments + block * entry_bytes
                        out = totals + (tile * tokens + token) * _TOTALS_BYTES
                        if tokens - token == 1:
                            one(a, weights, ahead, tables, entries, out)
                            token += 1
                        elif tokens - token < TOKEN_TILE:
                            two(a, weights, ahead, tables, entries, out)
                            token += 2
                        else:
                            four(a, weights, ahead, tables, entries, out)
                            token += TOKEN_TILE
            for index in range(tile_count * tokens):
                write(
                    a,
                    totals + index * _TOTALS_BYTES,
                    activations,
                    first_token + index % tokens,
                    first_tile + index // tokens,
                )

    return shuffle_tables

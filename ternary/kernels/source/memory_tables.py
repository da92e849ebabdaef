"""Ternary weights times many tokens, by tables in the first-level cache. For CPUs without wide table instructions.

Four activations make a table of their 81 possible sums, with a lane for each token. A byte of weights picks an
entry, so one load and one add stand for four multiplications for every token. Sums are exact, and equal to the
dot-product kernel's.
"""

from collections.abc import Iterator
from functools import partial

from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.source.blocked import PART_TOKENS, Blocking, Part, blocked_kernel
from ternary.kernels.source.products import segment_at, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.table_indices import (
    ENTRIES,
    PASSES,
    ROOM_BYTES,
    TABLES_AT_ONCE,
    Indices,
    quad_columns,
    write_indices,
)
from ternary.kernels.source.values import F32, I8, I16, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch

_PART_ROWS = 2560
_PASS_COLUMNS = 4 * TABLES_AT_ONCE
_ROWS_AT_ONCE = 2  # with more, the loop for groups runs out of registers
_VECTOR = 32  # the most bytes, on any CPU that uses this kernel

_scratch = Scratch()
_TABLES = _scratch.take(TABLES_AT_ONCE * ENTRIES * _VECTOR)  # [table][entry][token]
_COLUMNS = _scratch.take(TERNARY_BLOCK * _VECTOR)  # [column][token], int16
_ORDER = _scratch.take(TERNARY_BLOCK)  # [table][place], columns
_TOKEN_SCALES = _scratch.take(PASSES * 2 * _VECTOR)  # [segment][token]
_SQUARE = _scratch.take(max(ROOM_BYTES, 4096))  # [token][row of a tile]
_INDICES = _scratch.take(_PART_ROWS * PASSES * (TABLES_AT_ONCE + 4))
_BOUNDS = _scratch.take(4 * PART_TOKENS)  # for each token, the most that its int16 sums can have reached
_STRIDES = _scratch.take(2 * PART_TOKENS)  # for each token tile, that of its totals: 0 while they are all zero
_SUMS = _scratch.take(2 * PART_TOKENS * _PART_ROWS)  # [token tile][row][token], int16
_TOTALS = _scratch.take(4 * PART_TOKENS * _PART_ROWS)  # [token tile][row][token]


def _token_tile(isa: Isa) -> int:
    return 2 * isa.lanes


def _prepare_weights(layout: Layout, e: Emitter, a: Record, part: Part, block: Value) -> tuple[Indices, Value]:
    """The block's indices, and the part's first row among them."""
    own, is_shared = Indices(part.work + _INDICES, part.tiles * e.isa.tile), a.indices > 0
    for tile in e.range(is_shared.choose(0, part.tiles)):
        weights = a.weights + ((part.first_tile + tile) * part.blocks + block) * layout.block_bytes
        e.prefetch(weights + 3 * part.blocks * layout.block_bytes, layout.block_bytes, level=2)
        write_indices(layout, e, weights, tile, own, part.work + _SQUARE)
    indices = Indices(*map(is_shared.choose, Indices.shared(layout, a, block), own, strict=True))
    return indices, is_shared.choose(part.first_tile * e.isa.tile, 0)


def _prepare_tokens(layout: Layout, e: Emitter, a: Record, work: Value, first: Value, block: Value) -> None:
    """Transpose a tile of tokens. Each vector has one half of its tokens in even lanes and the other in odd lanes."""
    lanes, size, tokens = e.isa.lanes, e.isa.vector_bytes, _token_tile(e.isa)
    if layout.group:
        count = TERNARY_BLOCK // layout.segment
        for token in e.range(tokens):
            for index in range(count):
                segment = segment_at(e, a.input + (first + token) * a.input_stride + a.segments, block * count + index)
                e.store(work + _TOKEN_SCALES + (token + index * tokens) * 4, segment.scale)
    source, stride = a.input + first * a.input_stride + block * TERNARY_BLOCK, a.input_stride
    for piece in e.range(TERNARY_BLOCK // size):
        rows = [e.load(I32, source + token * stride + piece * size) for token in range(tokens)]
        for quad, (even, odd) in enumerate(zip(e.interleave(rows[:lanes]), e.interleave(rows[lanes:]), strict=True)):
            front, back = ((even & 0xFFFF) | (odd << 16)).view(I16), ((even >> 16) | ((odd >> 16) << 16)).view(I16)
            for byte, pairs in enumerate((front << 8, front, back << 8, back)):
                e.store(work + _COLUMNS + (piece * size + (4 * quad + byte)) * size, pairs.signed_shift(8))


def _build_tables(e: Emitter, work: Value, step: Value) -> None:
    """Entries are sums over trits, not codes: only those fit in 16 bits for a whole block."""
    size = e.isa.vector_bytes
    for table in e.range(TABLES_AT_ONCE):
        columns = e.scalar(I32, work + _ORDER + (step * TABLES_AT_ONCE + table) * 4).to(I64)
        x = [e.load(I16, work + _COLUMNS + ((columns >> 8 * place) & 255) * size) for place in range(4)]
        low, high = ([x[p] * (n % 3 - 1) + x[p + 1] * (n // 3 - 1) for n in range(9)] for p in (0, 2))
        for index in range(ENTRIES):
            e.store(work + _TABLES + (table * ENTRIES + index) * size, high[index // 9] + low[index % 9])


def _look_up(
    e: Emitter, part: Part, weights: tuple[Indices, Value], step: Value, earlier: Value | None
) -> Iterator[tuple[Value, Value]]:
    """One pass: a loop that gives each row and its int16 sums, on top of the `earlier` ones."""
    work, size, start = part.work, e.isa.vector_bytes, weights[0].at(step, weights[1])
    e.prefetch(start, 512)
    _build_tables(e, work, step)
    # Indices are loaded a round early, or lookups that wait for their addresses would fill the processor's queues.
    upcoming = [Variable(e.scalar(I64, start + row * TABLES_AT_ONCE)) for row in range(_ROWS_AT_ONCE)]
    for group in e.range(part.tiles * e.isa.tile // _ROWS_AT_ONCE):
        for offset, loaded in enumerate(upcoming):
            row, indices = group * _ROWS_AT_ONCE + offset, loaded.value
            loaded.value = e.pinned(e.scalar(I64, start + (row + _ROWS_AT_ONCE) * TABLES_AT_ONCE))
            sums = e.full(I16, 0) if earlier is None else e.load(I16, earlier + row * size)
            for table in range(TABLES_AT_ONCE):
                sums += e.load(I16, work + _TABLES + table * ENTRIES * size + e.scaled_byte(indices, table, size))
            yield row, sums


def _sums(e: Emitter, part: Part, token_tile: Value) -> Value:
    return part.work + _SUMS + token_tile * part.tiles * (e.isa.tile * e.isa.vector_bytes)


def _totals(e: Emitter, part: Part, token_tile: Value) -> Value:
    return part.work + _TOTALS + token_tile * part.tiles * (e.isa.tile * 2 * e.isa.vector_bytes)


def _stride_at(part: Part, token_tile: Value) -> Value:
    return part.work + _STRIDES + token_tile * 8


def _clear_totals(e: Emitter, part: Part, token_tile: Value, all_rows: bool) -> None:
    """Or only the first, which then stands for all."""
    size, start = 2 * e.isa.vector_bytes, _totals(e, part, token_tile)
    e.clear(start, _totals(e, part, token_tile + 1) - start if all_rows else size)
    e.store(_stride_at(part, token_tile), e.constant(I64, size * all_rows))


def _add_groups(layout: Layout, e: Emitter, part: Part, weights: tuple[Indices, Value], token_tile: Value) -> None:
    """A block whose segments each end in float totals."""
    size, passes, running = e.isa.vector_bytes, layout.segment // _PASS_COLUMNS, part.work + _SUMS

    def add_pass(step: Value, earlier: Value | None) -> None:
        for row, sums in _look_up(e, part, weights, step, earlier):
            e.store(running + row * size, sums)

    for segment in e.range(PASSES // passes):
        first, totals = segment * passes, _totals(e, part, token_tile)
        scales = weights[0].scale(segment // (layout.group // layout.segment), weights[1])
        if passes > 1:
            add_pass(first, None)
            for step in e.range(passes - 2):
                add_pass(first + step + 1, running)
        token_scales = [e.load(F32, part.work + _TOKEN_SCALES + (2 * segment + half) * size) for half in range(2)]
        for row, sums in _look_up(e, part, weights, first + (passes - 1), running if passes > 1 else None):
            scale = e.scalar(F32, scales + row * 4)
            for half, whole in enumerate(e.split_words(sums)):
                out = totals + (2 * row + half) * size
                e.store(out, e.fma(whole.to(F32), scale * token_scales[half], e.load(F32, out)))


def _largest_sums(e: Emitter, part: Part, running: Value) -> Value:
    """Each token's, by magnitude."""
    highest, lowest = Variable(e.full(I16, 0)), Variable(e.full(I16, 0))
    for row in e.range(part.tiles * e.isa.tile):
        sums = e.load(I16, running + row * e.isa.vector_bytes)
        highest.value, lowest.value = highest.value.at_least(sums), lowest.value.at_most(sums)
    return highest.value.at_least(0 - lowest.value)


def _move_to_totals(e: Emitter, part: Part, token_tile: Value) -> None:
    size, running, totals = e.isa.vector_bytes, _sums(e, part, token_tile), _totals(e, part, token_tile)
    with e.when(e.scalar(I64, _stride_at(part, token_tile)).equals(0)):
        _clear_totals(e, part, token_tile, all_rows=True)
    for row in e.range(part.tiles * e.isa.tile):
        for offset, whole in zip((0, size), e.split_words(e.load(I16, running + row * size)), strict=True):
            out = totals + row * (2 * size) + offset
            e.store(out, e.load(I32, out) + whole)
        e.store(running + row * size, e.full(I16, 0))


def _add_whole(e: Emitter, part: Part, weights: tuple[Indices, Value], token_tile: Value, block: Value) -> None:
    """A block of rows with one scale. Sums stay in 16 bits for as long as they are sure to fit, mostly to the end."""
    size, running = e.isa.vector_bytes, _sums(e, part, token_tile)
    growth, bounds = Variable(e.full(I16, 0)), part.work + _BOUNDS + token_tile * size

    def may_overflow() -> Value:
        return (e.load(I16, bounds) + growth.value).reduce(Value.at_most) < 0

    for column in e.range(TERNARY_BLOCK):
        x = e.load(I16, part.work + _COLUMNS + column * size)
        growth.value += x.at_least(0 - x)
    with e.when(block.equals(0)):
        e.clear(running, _sums(e, part, token_tile + 1) - running)
        e.store(bounds, e.full(I16, 0))
    with e.when(may_overflow()):
        e.store(bounds, _largest_sums(e, part, running))  # terms cancel, so these are far below the bounds
        with e.when(may_overflow()):
            _move_to_totals(e, part, token_tile)
            e.store(bounds, e.full(I16, 0))
    e.store(bounds, e.load(I16, bounds) + growth.value)
    for step in e.range(PASSES):
        for row, sums in _look_up(e, part, weights, step, running):
            e.store(running + row * size, sums)


def _add_block(layout: Layout, e: Emitter, a: Record, part: Part, block: Value) -> None:
    tokens = _token_tile(e.isa)
    e.store(part.work + _ORDER, e.vector(I8, quad_columns(layout)))
    weights = _prepare_weights(layout, e, a, part, block)
    for index in e.range(part.tokens // tokens):
        with e.when(block.equals(0)):
            _clear_totals(e, part, index, all_rows=bool(layout.group))
        _prepare_tokens(layout, e, a, part.work, part.first_token + index * tokens, block)
        if layout.group:
            _add_groups(layout, e, part, weights, index)
        else:
            _add_whole(e, part, weights, index, block)


def _row_totals(layout: Layout, e: Emitter, part: Part, token_tile: Value, stride: Value, row: Value) -> list[Value]:
    """For each half of the tokens."""
    size = e.isa.vector_bytes
    totals = [e.load(I32, _totals(e, part, token_tile) + row * stride + offset) for offset in (0, size)]
    if layout.group:
        return totals
    sums = e.split_words(e.load(I16, _sums(e, part, token_tile) + row * size))
    return [total + rest for total, rest in zip(totals, sums, strict=True)]


def _write_part(layout: Layout, e: Emitter, a: Record, part: Part) -> None:
    isa, tokens = e.isa, _token_tile(e.isa)
    for index in e.range(part.tokens // tokens):
        first, stride = part.first_token + index * tokens, e.scalar(I64, _stride_at(part, index))
        for tile in e.range(part.tiles):
            for panel in e.range(isa.panels):
                rows = [tile * isa.tile + panel * isa.lanes + lane for lane in range(isa.lanes)]
                halves = zip(*(_row_totals(layout, e, part, index, stride, row) for row in rows), strict=True)
                for number, values in enumerate([*e.interleave(list(half)) for half in halves]):
                    e.store(part.work + _SQUARE + (number * isa.tile + panel * isa.lanes) * 4, values)
            for token in e.range((a.tokens - first).at_most(tokens)):
                totals = part.work + _SQUARE + token * layout.word_bytes
                write_tile(e, layout, a, totals, a.input, first + token, part.first_tile + tile, centred=True)


def build(isa: Isa, layout: Layout) -> Kernel:
    assert isa.vector_bytes <= _VECTOR
    blocking = Blocking(isa.tile, _token_tile(isa), _PART_ROWS, tables_cost=130, unpacking_cost=1)
    return blocked_kernel(blocking, partial(_add_block, layout), partial(_write_part, layout))

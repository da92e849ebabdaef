"""Ternary weights times many tokens, by tables in the first-level cache. For CPUs without wide table instructions.

Four activations make a table of their 81 possible sums, with a lane for each token. A byte of weights picks an
entry, so one load and one add stand for four multiplications for every token. Sums are exact, and equal to the
dot-product kernel's.
"""

from functools import partial

from ternary.kernels import triples
from ternary.kernels.isa import Isa
from ternary.kernels.layout import TERNARY_BLOCK, Layout
from ternary.kernels.source.blocked import PART_ROWS, PART_TOKENS, Part, blocked_kernel
from ternary.kernels.source.products import segment_at, write_tile
from ternary.kernels.source.record import Record
from ternary.kernels.source.unpacking import unpack_pairs, unpack_triples
from ternary.kernels.source.values import F32, I8, I16, I32, I64, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch

_TABLES_AT_ONCE = 8  # 21 KB with AVX2, which leaves room in a 32 KB cache
_ENTRIES = 81
_PASS_COLUMNS = 4 * _TABLES_AT_ONCE
_PASSES = TERNARY_BLOCK // _PASS_COLUMNS
_PASS_INDICES = PART_ROWS * _TABLES_AT_ONCE
_ROWS_AT_ONCE = 2
_VECTOR = 32  # the most bytes, on any CPU that uses this kernel

_scratch = Scratch()
_TABLES = _scratch.take(_TABLES_AT_ONCE * _ENTRIES * _VECTOR)  # [table][entry][token]
_COLUMNS = _scratch.take(TERNARY_BLOCK * _VECTOR)  # [column][token], int16
_ORDER = _scratch.take(TERNARY_BLOCK)  # [table][place], columns
_TOKEN_SCALES = _scratch.take(_PASSES * 2 * _VECTOR)  # [segment][token]
_SQUARE = _scratch.take(4096)  # [token][row of a tile]
_SCALES = _scratch.take(_PASSES * 4 * PART_ROWS)  # [group][row]
_INDICES = _scratch.take(_PASSES * _PASS_INDICES)  # [pass][row][table]
_SUMS = _scratch.take(PART_ROWS * _VECTOR)  # [row][token], int16
_TOTALS = _scratch.take(4 * PART_TOKENS * PART_ROWS)  # [token tile][row][token]


def _token_tile(isa: Isa) -> int:
    return 2 * isa.lanes


def _bit_pairs(layout: Layout, e: Emitter, words: Value) -> list[Value]:
    """A step's two words of two-bit codes."""
    if not layout.binary:
        return [e.load(I16, words + word * layout.word_bytes) for word in range(2)]
    nibbles = [(e.load(I16, words) >> shift) & 0x0F0F for shift in (0, 4)]
    pairs = [(x | (x << 2)) & 0x3333 for x in nibbles]
    return [((x << 1) | (x << 2)) & 0xAAAA for x in pairs]


def _indices_from_words(layout: Layout, e: Emitter, codes: Value, out: Value) -> None:
    """Each byte's four bit pairs become a base-3 number."""
    size = e.isa.vector_bytes
    for step in e.range(_PASSES):
        for panel in range(e.isa.panels):
            words = codes + step * (layout.step_words * layout.word_bytes) + panel * size
            nibbles = [x - ((x >> 2) & 0x3333) for x in _bit_pairs(layout, e, words)]
            numbers = [(x - ((x >> 4) & 0x0F0F) * 7).view(I32) for x in nibbles]
            for half, mixed in enumerate(e.interleave(numbers)):
                e.store(out + step * _PASS_INDICES + (2 * panel + half) * size, mixed)


def _indices_from_triples(e: Emitter, codes: Value, out: Value, room: Value) -> None:
    """For the quads of `triples.quad_columns`."""
    size, quads = triples.VECTOR, triples.HALF // 4
    for batch in e.range(triples.BATCHES):
        members = list(unpack_triples(e, codes, batch))
        for first in range(0, triples.TRIPLES, 4):
            shared, shared_signs = members[first + 3]
            for own, trits in enumerate(triples.TRIPLE_TRITS):
                top = e.with_sign(
                    e.shuffle_bytes(e.vector(I8, [27 * trit for trit in trits] * 2), shared), shared_signs
                )
                index = e.with_sign(*members[first + own]) + top + _ENTRIES // 2
                e.store(room + (batch * 6 + (first // 4 * 3 + own)) * size, index)
    pairs = list(unpack_pairs(e, codes))
    for number, (low, high) in enumerate(zip(pairs[::2], pairs[1::2], strict=True), quads - 2):
        e.store(room + number * size, low + (high.view(I16) * 9).view(I8))
    for step in e.range(_PASSES // 2):
        by_quad = [e.load(I8, room + (step * _TABLES_AT_ONCE + table) * size) for table in range(_TABLES_AT_ONCE)]
        for number, by_row in enumerate(e.interleave(by_quad, within_16_bytes=True)):
            for half in range(2):
                where = out + (step + half * _PASSES // 2) * _PASS_INDICES + number * 16
                e.store(where, by_row.shuffle(range(16 * half, 16 * half + 16)))


def _prepare_weights(layout: Layout, e: Emitter, a: Record, part: Part, block: Value) -> None:
    """Each row's scales, and its indices for a pass side by side."""
    isa = e.isa
    for tile in e.range(part.tiles):
        weights = a.weights + ((part.first_tile + tile) * part.blocks + block) * layout.block_bytes
        e.prefetch(weights + 3 * part.blocks * layout.block_bytes, layout.block_bytes, level=2)
        for group in range(layout.header_bytes // layout.scale_bytes):
            for panel in range(isa.panels):
                scales = e.load_floats("F16", weights + group * layout.scale_bytes + 2 * isa.lanes * panel)
                row = tile * isa.tile + panel * isa.lanes
                e.store(part.work + _SCALES + (row + group * PART_ROWS) * 4, scales)
        codes, out = weights + layout.header_bytes, part.work + _INDICES + tile * (isa.tile * _TABLES_AT_ONCE)
        if layout.triples:
            _indices_from_triples(e, codes, out, part.work + _SQUARE)
        else:
            _indices_from_words(layout, e, codes, out)


def _quad_columns(layout: Layout) -> list[int]:
    """The four columns of each of a block's tables."""
    if layout.triples:
        return [half + column for half in (0, triples.HALF) for quad in triples.quad_columns() for column in quad]
    return [table // 4 * 16 + table % 4 + 4 * place for table in range(TERNARY_BLOCK // 4) for place in range(4)]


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
    for table in e.range(_TABLES_AT_ONCE):
        columns = e.scalar(I32, work + _ORDER + (step * _TABLES_AT_ONCE + table) * 4).to(I64)
        x = [e.load(I16, work + _COLUMNS + ((columns >> 8 * place) & 255) * size) for place in range(4)]
        low, high = ([x[p] * (n % 3 - 1) + x[p + 1] * (n // 3 - 1) for n in range(9)] for p in (0, 2))
        for index in range(_ENTRIES):
            e.store(work + _TABLES + (table * _ENTRIES + index) * size, high[index // 9] + low[index % 9])


def _add_pass(layout: Layout, e: Emitter, part: Part, step: Value, totals: Value, first: bool, last: bool) -> None:
    work, size = part.work, e.isa.vector_bytes
    _build_tables(e, work, step)
    for group in e.range(part.tiles * e.isa.tile // _ROWS_AT_ONCE):
        for row in (group * _ROWS_AT_ONCE + offset for offset in range(_ROWS_AT_ONCE)):
            indices = e.scalar(I64, work + _INDICES + (step * PART_ROWS + row) * _TABLES_AT_ONCE)
            sums = e.full(I16, 0) if first else e.load(I16, work + _SUMS + row * size)
            for table in range(_TABLES_AT_ONCE):
                sums += e.load(I16, work + _TABLES + table * _ENTRIES * size + e.scaled_byte(indices, table, size))
            if last:
                _add_to_totals(layout, e, work, sums, totals + row * (2 * size), row, step)
            else:
                e.store(work + _SUMS + row * size, sums)


def _add_to_totals(layout: Layout, e: Emitter, work: Value, sums: Value, out: Value, row: Value, step: Value) -> None:
    for offset, whole in zip((0, e.isa.vector_bytes), e.split_words(sums), strict=True):
        if layout.group:
            group, segment = (step // (columns // _PASS_COLUMNS) for columns in (layout.group, layout.segment))
            token_scales = e.load(F32, work + _TOKEN_SCALES + segment * (2 * e.isa.vector_bytes) + offset)
            scale = e.scalar(F32, work + _SCALES + (group * PART_ROWS + row) * 4) * token_scales
            e.store(out + offset, e.fma(whole.to(F32), scale, e.load(F32, out + offset)))
        else:
            e.store(out + offset, e.load(I32, out + offset) + whole)


def _totals(e: Emitter, part: Part, token_tile: Value) -> Value:
    return part.work + _TOTALS + token_tile * part.tiles * (e.isa.tile * 4 * _token_tile(e.isa))


def _add_block(layout: Layout, e: Emitter, a: Record, part: Part, block: Value) -> None:
    tokens, size = _token_tile(e.isa), e.isa.vector_bytes
    passes = (layout.segment or TERNARY_BLOCK) // _PASS_COLUMNS
    e.store(part.work + _ORDER, e.vector(I8, _quad_columns(layout)))
    _prepare_weights(layout, e, a, part, block)
    for index in e.range(part.tokens // tokens):
        totals = _totals(e, part, index)
        for vector in e.range(block.equals(0).choose((_totals(e, part, index + 1) - totals) // size, 0)):
            e.store(totals + vector * size, e.full(I32, 0))
        _prepare_tokens(layout, e, a, part.work, part.first_token + index * tokens, block)
        for segment in e.range(_PASSES // passes):
            _add_pass(layout, e, part, segment * passes, totals, first=True, last=passes == 1)
            if passes > 1:
                for step in e.range(passes - 2):
                    _add_pass(layout, e, part, segment * passes + step + 1, totals, first=False, last=False)
                _add_pass(layout, e, part, segment * passes + (passes - 1), totals, first=False, last=True)


def _write_part(layout: Layout, e: Emitter, a: Record, part: Part) -> None:
    isa, tokens = e.isa, _token_tile(e.isa)
    for index in e.range(part.tokens // tokens):
        first = part.first_token + index * tokens
        for tile in e.range(part.tiles):
            for piece in e.range(isa.panels * tokens // isa.lanes):
                row, token = piece % isa.panels * isa.lanes, piece // isa.panels * isa.lanes
                source = _totals(e, part, index) + ((tile * isa.tile + row) * tokens + token) * 4
                square = e.interleave([e.load(I32, source + lane * 4 * tokens) for lane in range(isa.lanes)])
                for lane, values in enumerate(square):
                    e.store(part.work + _SQUARE + ((token + lane) * isa.tile + row) * 4, values)
            for token in e.range((a.tokens - first).at_most(tokens)):
                totals = part.work + _SQUARE + token * layout.word_bytes
                write_tile(e, layout, a, totals, a.input, first + token, part.first_tile + tile, centred=True)


def build(isa: Isa, layout: Layout) -> Kernel:
    assert isa.vector_bytes <= _VECTOR
    return blocked_kernel(isa.tile, _token_tile(isa), partial(_add_block, layout), partial(_write_part, layout))

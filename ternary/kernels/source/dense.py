"""Float weights, row by row as files hold them, times float activations.

Each product is summed in one fixed order, so it has the same bits in any batch and for any choice of rows.
"""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.records import MAX_WIDTH, TOKEN_TILE
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.products import emit_output
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I32, I64, Value, Variable
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, Scratch, claim_neighbour, least

_ROW_BLOCK = 32
_TOKEN_BLOCK = 48


def build(isa: Isa, format: str, tail: int) -> Kernel:
    """`tail` is the number of columns past the last whole vector."""
    weight_bytes, lanes, rows_at_once = 4 if format == "F32" else 2, isa.lanes, isa.panels
    scratch = Scratch()
    results_at = scratch.take(4 * _ROW_BLOCK * _TOKEN_BLOCK)
    addresses_at = scratch.take(64 + rows_at_once * MAX_WIDTH * weight_bytes)  # and rows read from the file

    def tile_product(tokens: int) -> Any:
        @inline
        def multiply(e: Emitter, a: Record, addresses: Value, activations: Value, out: Value) -> None:
            rows = [e.scalar(I64, addresses + 8 * row) for row in range(rows_at_once)]
            inputs = [activations + token * a.input_stride for token in range(tokens)]
            sums = [[Variable(e.full(F32, 0)) for _ in rows] for _ in inputs]
            ahead, whole = a.columns * (rows_at_once * weight_bytes), a.columns // lanes

            def add(index: Value, count: int) -> None:
                weights = [e.load_floats(format, row + index * (lanes * weight_bytes), count) for row in rows]
                for source, totals in zip(inputs, sums, strict=True):
                    x = e.load(F32, source + index * isa.vector_bytes)
                    for weight, total in zip(weights, totals, strict=True):
                        total.value = e.fma(weight, x, total.value)

            for index in e.range(whole):
                step = rows_at_once * lanes * weight_bytes
                e.prefetch(rows[0] + ahead + index * step, step, level=2)
                add(index, lanes)
            if tail:
                add(whole, tail)
            for token, totals in enumerate(sums):
                for row, total in enumerate(totals):
                    e.store(out + 4 * (token * _ROW_BLOCK + row), total.value.reduce())

        return multiply

    one, four = tile_product(1), tile_product(TOKEN_TILE)

    @inline
    def locate_rows(e: Emitter, a: Record, first: Value, addresses: Value) -> None:
        """Note where the next rows are. Picked rows are read from the file, where the system has a call for it."""
        size = a.columns * weight_bytes
        for slot in e.range(rows_at_once):
            row, entry = Variable((first + slot).at_most(a.rows - 1)), addresses + 8 * slot
            with e.when(a.picks > 0):
                row.value = e.scalar(I64, a.picks + 8 * row.value)
            e.store(entry, a.weights + row.value * size)
            with e.when(a.read > 0):
                copy = addresses + 64 + slot * size
                e.store(entry, copy)
                with e.when(e.call(a.read, I64, a.file.to(I32), copy, size, a.file_offset + row.value * size) < size):
                    e.store(copy, e.constant(I32, -1))  # NaN in every format: a failed read must not pass

    @inline
    def write_rows(e: Emitter, a: Record, results: Value, token: Value, first: Value, count: Value) -> None:
        out, combine, rows_left = a.out + token * a.out_stride + first * 4, a.combine, a.rows - first
        for index in e.range(count // lanes):
            product = e.load(F32, results + index * isa.vector_bytes) * a.scale
            emit_output(e, combine, out + index * isa.vector_bytes, product, rows_left - index * lanes)

    def dense(a: Any, thread: Any) -> None:
        results, addresses = thread.work + results_at, thread.work + addresses_at
        block = lanes if a.picks else _ROW_BLOCK  # picked rows are few, and slow to fetch
        row_blocks = (a.rows + block - 1) // block
        while claim_neighbour(thread, row_blocks * ((a.tokens + _TOKEN_BLOCK - 1) // _TOKEN_BLOCK)):
            item = thread.item
            first_row, first_token = item % row_blocks * block, item // row_blocks * _TOKEN_BLOCK
            count = least(_TOKEN_BLOCK, a.tokens - first_token)
            for row in range(0, least(block, a.rows - first_row), rows_at_once):
                locate_rows(a, first_row + row, addresses)
                for token in range(0, count, TOKEN_TILE):
                    activations = a.input + (first_token + token) * a.input_stride
                    if count - token == 1:
                        one(a, addresses, activations, results + 4 * (token * _ROW_BLOCK + row))
                    else:
                        four(a, addresses, activations, results + 4 * (token * _ROW_BLOCK + row))
            for token in range(count):
                write_rows(a, results + 4 * token * _ROW_BLOCK, first_token + token, first_row, block)

    return dense

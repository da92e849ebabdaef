"""The join between Numba functions and the vector layer.

An `@inline` function runs while Numba compiles its caller, and emits instructions through an `Emitter`. Its Python
loops therefore unroll, and `for i in e.range(n)` is a loop in the machine code.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ternary.kernels.source.values import F32, I64, Value
from ternary.kernels.source.vector import Emitter


class Record:
    """A record in memory, with its fields as attributes. Each use of a field is a load."""

    _e: Emitter
    _fields: Any
    address: Value

    def __init__(self, e: Emitter, address: Value, fields: Any) -> None:
        vars(self).update(_e=e, _fields=fields, address=address)

    def address_of(self, name: str) -> Value:
        return self.address + self._fields[name][1]

    def __getattr__(self, name: str) -> Value:
        return self._e.scalar(F32 if str(self._fields[name][0]) == "float32" else I64, self.address_of(name))

    def __setattr__(self, name: str, value: Value | int) -> None:
        self._e.store(self.address_of(name), value if isinstance(value, Value) else self._e.constant(I64, value))


def inline(body: Callable[..., Value | None]) -> Any:
    """Make body(emitter, ...) callable from Numba, on integers and records. It returns an integer or nothing."""
    signature = inspect.signature(body)
    result = types.void if signature.return_annotation is None else types.int64

    def generate(context: Any, builder: ir.IRBuilder, call: Any, raw: Sequence[ir.Value]) -> ir.Value:
        e = Emitter(builder, context.codegen().isa)
        arguments = [
            Record(e, Value(builder, builder.ptrtoint(value, I64)), kind.fields)
            if isinstance(kind, types.Record)
            else Value(builder, value)
            for kind, value in zip(call.args, raw, strict=True)
        ]
        returned = body(e, *arguments)
        return context.get_dummy_value() if returned is None else returned.raw

    def typer(_: Any, *kinds: Any) -> Any:
        return result(*(kind if isinstance(kind, types.Record) else types.int64 for kind in kinds)), generate

    typer.__signature__ = signature  # type: ignore[attr-defined]
    return intrinsic(typer)

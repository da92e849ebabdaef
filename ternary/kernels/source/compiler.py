"""The only file that uses Numba's insides: its ahead-of-time pipeline, and the join to the vector layer.

An `@inline` function runs while Numba compiles its caller, and emits instructions through an `Emitter`. Its Python
loops therefore unroll, and `for i in e.range(n)` is a loop in the machine code.
"""

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ternary.kernels import records
from ternary.kernels.isa import Isa
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import I64, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.target import ENTRY, target_options


def inline(body: Callable[..., Value | None]) -> Any:
    """Make body(emitter, ...) callable from Numba, on integers and records. It returns an integer or nothing."""
    signature = inspect.signature(body)
    result = types.void if signature.return_annotation is None else types.int64

    def generate(context: Any, builder: ir.IRBuilder, call: Any, raw: Sequence[ir.Value]) -> ir.Value:
        e = Emitter(builder, context.codegen().isa)
        e.align_stack()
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


class _Codegen(codegen.AOTCPUCodegen):
    """Aimed at one instruction set, and apart from the host's own Numba settings."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        super().__init__("ternary")

    def _customize_tm_options(self, options: dict[str, Any]) -> None:
        options.update(target_options(self.isa))

    def _pass_builder(self, **options: Any) -> Any:
        # Vectors and unrolling are explicit in the source; LLVM's own would only add compile time.
        settings = {"opt": min(options.get("opt", 2), 2), "loop_vectorize": False, "slp_vectorize": False}
        return super()._pass_builder(**options | settings)


@global_compiler_lock
def compile_kernel(name: str, isa: Isa, parameters: dict[str, Any]) -> codegen.AOTCodeLibrary:
    function = importlib.import_module(f"{__package__}.{name}").build(isa, **parameters)
    generator = _Codegen(isa)
    context = cpu_target.target_context.subtarget(_internal_codegen=generator, aot_mode=True)
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"  # kernels never raise
    library = generator.create_library(name)
    arguments = (numba.from_dtype(records.ARGUMENTS[name]), numba.from_dtype(records.THREAD))
    result = compiler.compile_extra(
        cpu_target.typing_context, context, function, arguments, numba.void, flags, locals={}, library=library
    )
    library.get_function(result.fndesc.llvm_func_name).name = ENTRY
    library.finalize()
    return library

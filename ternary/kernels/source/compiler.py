"""Numba's ahead-of-time pipeline, aimed at one instruction set and apart from the host's own Numba settings."""

import importlib
from typing import Any

import numba
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from ternary.kernels import records
from ternary.kernels.isa import Isa
from ternary.kernels.target import ENTRY, target_options


class _Codegen(codegen.AOTCPUCodegen):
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

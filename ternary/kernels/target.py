"""What compiling and loading a kernel agree on."""

from typing import Any

import llvmlite.binding as llvm

from ternary.kernels.isa import Isa

ENTRY = "kernel"


def target_options(isa: Isa) -> dict[str, Any]:
    """The baseline CPU plus the instruction set's features, so that LLVM emits nothing else."""
    x86 = llvm.get_process_triple().startswith("x86")
    # Without this hint LLVM splits a product of words in two, as if its sum had no others to overlap with.
    features = (*isa.features, "fast-dpwssd") if isa.unsigned_dot else isa.features
    return {
        "cpu": "x86-64" if x86 else "generic",
        "features": ",".join(f"+{feature}" for feature in features),
        "opt": 3,
        "reloc": "static" if x86 else "default",
        "codemodel": "jitdefault",
        "jit": True,
    }

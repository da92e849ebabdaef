"""The instruction sets that kernels are compiled for, and the choice among them."""

import functools
import os
import platform
from dataclasses import dataclass, replace
from typing import Literal

import llvmlite.binding as llvm
lazy from numpy._core._multiarray_umath import __cpu_features__  # private, so only where needed

from ternary.errors import TernaryError


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]  # all that LLVM may use beyond the architecture's baseline
    vector_bytes: int
    registers: int
    read_once_hint: bool = False  # whether prefetching past the outer caches pays, as it does on AMD's

    @property
    def lanes(self) -> int:
        """32-bit values in a vector."""
        return self.vector_bytes // 4

    @property
    def panels(self) -> int:
        """Vectors across a register tile: four tokens or queries by this many fill half the registers."""
        return self.registers // 8

    @property
    def tile(self) -> int:
        """Matrix rows, or attention keys, in a register tile."""
        return self.lanes * self.panels

    @property
    def unsigned_dot(self) -> bool:
        """Whether the dot-product instruction takes any unsigned byte as a weight; otherwise it takes signed ones."""
        return "avx512vnni" in self.features or "avxvnni" in self.features

    @property
    def has_dot(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane."""
        return self.unsigned_dot or "dotprod" in self.features

    @property
    def dense_trits(self) -> Literal["base3", "triples", None]:
        """How it can read trits that take fewer than two bits."""
        if self.byte_tables or "dotprod" in self.features:
            return "base3"
        return "triples" if self.vector_bytes == 32 else None

    @property
    def byte_tables(self) -> bool:
        """Whether one instruction looks bytes up in a table of 64."""
        return "avx512vbmi" in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi2", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Best first. A name stands for the first of its variants that the CPU has.
ALL = (
    Isa("avx512", (*_AVX512, "avx512vbmi"), 64, 32),
    Isa("avx512", _AVX512, 64, 32),
    Isa("avxvnni", (*_AVX2, "avxvnni"), 32, 16),
    Isa("avx2", _AVX2, 32, 16),
    Isa("neon", ("neon", "dotprod"), 16, 32),
    Isa("neon", ("neon",), 16, 32),
    Isa("portable", (), 16, 16),
)


@functools.cache
def available() -> tuple[Isa, ...]:
    """What this CPU can run, best first."""
    features = _cpu_features()
    return tuple(replace(isa, read_once_hint="sse4a" in features) for isa in ALL if features.issuperset(isa.features))


def choose() -> Isa:
    """The best instruction set, or the one that TERNARY_ISA names."""
    name = os.environ.get("TERNARY_ISA", "").strip().lower()
    for isa in available():
        if name in ("", isa.name):
            return isa
    usable = ", ".join(dict.fromkeys(isa.name for isa in available()))
    problem = "this CPU lacks" if any(isa.name == name for isa in ALL) else "is not an instruction set"
    raise TernaryError(f"TERNARY_ISA names {name!r}, which {problem}; this CPU runs {usable}")


def _cpu_features() -> set[str]:
    if not llvm.get_process_triple().startswith(("aarch64", "arm64")):
        try:
            return {name for name, present in llvm.get_host_cpu_features().items() if present}
        except RuntimeError:  # an architecture whose features LLVM cannot read
            return set()
    # LLVM's list for ARM is incomplete on some systems; NumPy asks the kernel.
    has_dot = __cpu_features__.get("ASIMDDP") or platform.system() == "Darwin"
    return {"neon", "dotprod"} if has_dot else {"neon"}

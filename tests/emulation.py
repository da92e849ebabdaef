"""The AVX-512 and AVX-VNNI paths on a CPU that lacks them, which qemu cannot provide: `pytest --emulate`.

The kernels are built as for those paths, but their few special instructions are spelled out, and LLVM splits the
wide vectors. That checks everything except the instructions themselves.
"""

from dataclasses import replace

from llvmlite import ir

from ternary.kernels import isa as isas
from ternary.kernels import loader
from ternary.kernels.source import compiler
from ternary.kernels.source.values import I8, I16, I32, I64, Value, size_of
from ternary.kernels.source.vector import Emitter
from ternary.kernels.target import target_options

SUFFIX = "-emulated"


def _dot(e, total, codes, activations):
    products = (codes.view(I8).to(I32) & 255) * activations.view(I8).to(I32)
    return sum((products.shuffle(range(byte, products.lanes, 4)) for byte in range(4)), total)


def _word_dot(e, total, left, right):
    products = left.view(I16).to(I32) * right.view(I16).to(I32)
    return sum((products.shuffle(range(word, products.lanes, 2)) for word in range(2)), total)


def _pair_products(e, unsigned, signed):
    products = (unsigned.to(I16) & 255) * signed.to(I16)
    return products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2))


def _look_up(e, entries, index):
    with e.builder.goto_entry_block():
        room = e.builder.alloca(ir.ArrayType(I8, 128))
    table, size = Value(e.builder, e.builder.ptrtoint(room, I64)), size_of(index.kind)
    e.store(table, entries)
    e.store(table + 64, index)
    for lane in e.range(index.lanes):
        entry = e.scalar(index.kind, table + 64 + lane * size).to(I64) & (index.lanes - 1)
        e.store(table + 64 + lane * size, e.scalar(index.kind, table + entry * size))
    return e.load(index.kind, table + 64)


_INSTRUCTIONS = {
    "llvm.x86.avx512.vpdpbusd.256": _dot,
    "llvm.x86.avx512.vpdpbusd.512": _dot,
    "llvm.x86.avx512.vpdpwssd.256": _word_dot,
    "llvm.x86.avx512.vpdpwssd.512": _word_dot,
    "llvm.x86.avx512.pmaddubs.w.512": _pair_products,
    "llvm.x86.avx512.permvar.qi.512": _look_up,
    "llvm.x86.avx512.permvar.hi.512": _look_up,
}


def install():
    """Adds the missing paths to those that are available, after the real ones."""
    real, intrinsic, pinned = isas.available(), Emitter._intrinsic, Emitter.pinned
    missing = [isa for isa in isas.ALL if isa.unsigned_dot and all(isa.features != own.features for own in real)]
    isas.available = lambda: (*real, *(replace(isa, name=isa.name + SUFFIX) for isa in missing))

    def spelled_out(e, name, result, *arguments):
        if e.isa.name.endswith(SUFFIX) and name in _INSTRUCTIONS:
            return _INSTRUCTIONS[name](e, *arguments)
        return intrinsic(e, name, result, *arguments)

    Emitter._intrinsic = spelled_out
    Emitter.pinned = lambda e, x, in_order=False: x if e.isa.name.endswith(SUFFIX) else pinned(e, x, in_order)
    for module in (loader, compiler):
        module.target_options = lambda isa: target_options(real[0] if isa.name.endswith(SUFFIX) else isa)

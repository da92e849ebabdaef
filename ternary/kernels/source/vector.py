"""The vector layer: the only kernel code that names an instruction set."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from ternary.kernels.isa import Isa
from ternary.kernels.source.values import F16, F32, I8, I16, I32, I64, Value, Variable, size_of

_ROUNDER = 1.5 * 2**23  # adding it leaves a small float's nearest integer in the low bits
_LINE = 64
_EXP2_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(7)]
_EXP2_FIT = [1.0, 0.69312199, 0.24023718, 0.055916894, 0.0096003955]  # least squares, from -0.5 to 0.5


class Emitter:
    def __init__(self, builder: ir.IRBuilder, isa: Isa) -> None:
        self.builder, self.isa = builder, isa
        self._loops: list[
            tuple[ir.Block, dict[tuple[int, ...], Value]]
        ] = []  # the block before each, and what it holds

    def constant(self, kind: ir.Type, value: float) -> Value:
        return Value(self.builder, kind(value))

    def full(self, kind: ir.Type, value: float) -> Value:
        return self.constant(kind, value).spread(self.isa.vector_bytes // size_of(kind))

    def vector(self, kind: ir.Type, values: Sequence[float]) -> Value:
        return Value(self.builder, ir.VectorType(kind, len(values))(list(values)))

    def held_bytes(self, values: int | Sequence[int]) -> Value:
        """A constant that stays in a register through the innermost loop, if there are AVX-512's many.

        LLVM would rather fill them with the constants of outer loops, and read this one from the stack at each use.
        """
        key = (values,) * self.isa.vector_bytes if isinstance(values, int) else tuple(values)
        if not self._loops or not self._has("avx512f"):
            return self.vector(I8, key)
        before, held = self._loops[-1]
        if key not in held:
            with self.builder.goto_block(before):
                held[key] = self.pinned(self.vector(I8, key).view(I32), in_order=True).view(I8)
        return held[key]

    def count_from(self, first: Value) -> Value:
        """A vector of consecutive int32."""
        return self.vector(I32, range(self.isa.lanes)) + first.to(I32)

    # Control flow

    def range(self, stop: Value | int) -> Iterator[Value]:
        builder, before = self.builder, self.builder.block
        test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
        count = stop.raw if isinstance(stop, Value) else I64(stop)
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.phi(I64)
        index.add_incoming(I64(0), before)
        builder.cbranch(builder.icmp_signed("<", index, count), body, after)
        builder.position_at_end(body)
        self._loops.append((before, {}))
        yield Value(builder, index)
        self._loops.pop()
        index.add_incoming(builder.add(index, I64(1), flags=["nsw"]), builder.block)
        no_unrolling = builder.module.add_metadata(["llvm.loop.unroll.disable"])
        properties = builder.module.add_metadata([f"loop {len(builder.module.metadata)}"])
        properties.operands = (properties, no_unrolling)  # LLVM wants a loop's node to name itself first
        builder.branch(test).set_metadata("llvm.loop", properties)
        builder.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)

    def call(self, function: Value, result: ir.Type, *arguments: Value) -> Value:
        """Call native code at an address."""
        pointer = self.pointer(function, ir.FunctionType(result, [a.raw.type for a in arguments]))
        return Value(self.builder, self.builder.call(pointer, [a.raw for a in arguments]))

    # Memory

    def align_stack(self) -> None:
        """LLVM does so only for a variable. Without one, the vectors that it spills straddle cache lines."""
        builder = self.builder
        if self.isa.vector_bytes > 16 and not builder.function.scope.is_used("aligned"):
            with builder.goto_entry_block():
                variable = builder.alloca(I8, name="aligned")
                variable.align = self.isa.vector_bytes
                builder.asm(ir.FunctionType(ir.VoidType(), [variable.type]), "", "r", [variable], side_effect=True)

    def pointer(self, address: Value, kind: ir.Type) -> ir.Value:
        byte = self.builder.gep(self.builder.inttoptr(address.base, I8.as_pointer()), [I64(address.displacement)])
        return self.builder.bitcast(byte, kind.as_pointer())

    def scalar(self, kind: ir.Type, address: Value) -> Value:
        return Value(self.builder, self.builder.load(self.pointer(address, kind), align=1))

    def load(self, kind: ir.Type, address: Value, count: int = 0) -> Value:
        return self.scalar(ir.VectorType(kind, count or self.isa.vector_bytes // size_of(kind)), address)

    def broadcast(self, kind: ir.Type, address: Value) -> Value:
        return self.scalar(kind, address).spread(self.isa.vector_bytes // size_of(kind))

    def store(self, address: Value, value: Value, count: int = 0) -> None:
        if 0 < count < value.lanes:
            value = value.shuffle(range(count))
        self.builder.store(value.raw, self.pointer(address, value.raw.type), align=1)

    def clear(self, address: Value, size: Value | int) -> None:
        """So many bytes, which are whole vectors."""
        for index in self.range(size // self.isa.vector_bytes):
            self.store(address + index * self.isa.vector_bytes, self.full(I32, 0))

    def load_floats(self, format: str, address: Value, count: int = 0) -> Value:
        """A vector of float32 from F32, F16 or BF16 data. Lanes past `count` are zero, and are not read."""
        lanes = self.isa.lanes
        count = min(count or lanes, lanes)
        stored = self.load(F32 if format == "F32" else I16, address, count)
        if count < lanes:
            zeros = self.constant(stored.kind, 0).spread(count)
            stored = stored.shuffle([min(lane, count) for lane in range(lanes)], zeros)
        if format == "F32":
            return stored
        return self._from_half(stored) if format == "F16" else (stored.to(I32) << 16).view(F32)

    def prefetch(self, address: Value, size: int = _LINE, level: int = 1) -> None:
        """Into the cache of that level; 0 is for data that will be read only once."""
        for offset in range(0, size, _LINE):
            pointer = Value(self.builder, self.pointer(address + offset, I8))
            hints = (self.constant(I32, hint) for hint in (0, (0, 3, 2)[level], 1))
            self._intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, *hints)

    @property
    def read_once(self) -> int:
        """The level for prefetching weights that one token will read."""
        return 0 if self.isa.read_once_hint else 1

    def atomic_load(self, address: Value) -> Value:
        return Value(self.builder, self.builder.load_atomic(self.pointer(address, I64), "seq_cst", 8))

    def atomic_add(self, address: Value, amount: Value) -> Value:
        """Returns the value before."""
        return Value(self.builder, self.builder.atomic_rmw("add", self.pointer(address, I64), amount.raw, "seq_cst"))

    def pause(self) -> None:
        triple = self.builder.module.triple
        if triple.startswith("x86"):
            self._intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        elif triple.startswith(("aarch64", "arm64")):
            self._intrinsic("llvm.aarch64.isb", ir.VoidType(), self.constant(I32, 15))

    # Floats

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        if not self._has("fma", "neon"):
            return left * right + addend
        operands = (value.spread(addend.lanes) for value in (left, right, addend))
        return self._intrinsic(f"llvm.fma.v{addend.lanes}f32", addend.raw.type, *operands)

    def sqrt(self, scalar: Value) -> Value:
        return self._intrinsic("llvm.sqrt.f32", F32, scalar)

    def round(self, value: Value) -> Value:
        """To int32, halves to even, for magnitudes below 2**22."""
        return (value + _ROUNDER).view(I32) - 0x4B400000

    def exp2(self, value: Value) -> Value:
        return self._exp2(value.at_least(-126.0).at_most(126.0), _EXP2_SERIES)

    def rough_exp2(self, value: Value) -> Value:
        """To five digits, for magnitudes up to 126."""
        return self._exp2(value, _EXP2_FIT)

    def _exp2(self, value: Value, polynomial: Sequence[float]) -> Value:
        whole = self.round(value)
        fraction = value - whole.to(F32)
        terms = [self.full(F32, coefficient) for coefficient in polynomial]
        total = terms.pop()
        for term in reversed(terms):
            total = self.fma(total, fraction, term)
        return total * ((whole + 127) << 23).view(F32)

    def _from_half(self, half: Value) -> Value:
        if self._has("f16c", "neon"):
            return half.view(F16).to(F32)
        bits = half.to(I32)
        rest = bits & 0x7FFF
        normal = (rest << 13) + (rest >= 0x7C00).choose(self.full(I32, 224 << 23), 112 << 23)
        size = (rest < 0x400).choose((rest.to(F32) * 2.0**-24).view(I32), normal)
        return (size | ((bits >> 15) << 31)).view(F32)

    # Bytes and tables

    def shift_bytes(self, packed: Value, shift: int) -> Value:
        """To the right. Mask the result: x86 cannot shift bytes, so a neighbour's bits come in."""
        return packed >> shift if self._has("neon") else (packed.view(I16) >> shift).view(I8)

    def bit_field(self, packed: Value, shift: int, width: int) -> Value:
        """Some bits of each byte."""
        return packed if width == 8 else self.shift_bytes(packed, shift) & self.held_bytes(2**width - 1)

    def look_up_bytes(self, table: Sequence[int], index: Value) -> Value:
        """With NEON, in at most 32 entries. With VBMI in 64, and only the low six bits of an index count."""
        entries = [*table, *[0] * (64 - len(table))]
        if self._has("neon"):
            low, high = self.vector(I8, entries[:16]), self.vector(I8, entries[16:32])
            return self._intrinsic("llvm.aarch64.neon.tbl2.v16i8", index.raw.type, low, high, index)
        return self._intrinsic("llvm.x86.avx512.permvar.qi.512", index.raw.type, self.held_bytes(entries), index)

    def look_up_words(self, table: Value, index: Value) -> Value:
        """Only the low five bits of an index count."""
        return self._intrinsic("llvm.x86.avx512.permvar.hi.512", table.raw.type, table, index)

    # AVX2 only. Each half of a vector is on its own.

    def shuffle_bytes(self, table: Value, index: Value) -> Value:
        return self._intrinsic("llvm.x86.avx2.pshuf.b", table.raw.type, table, index)

    def with_sign(self, value: Value, sign: Value) -> Value:
        """Times -1, 0 or 1."""
        return self._intrinsic(f"llvm.x86.avx2.psign.{'b' if value.kind == I8 else 'w'}", value.raw.type, value, sign)

    def rounded_quotient(self, words: Value, divisor: int) -> Value:
        """For an odd divisor and magnitudes in the hundreds."""
        return self._intrinsic(
            "llvm.x86.avx2.pmul.hr.sw", words.raw.type, words, self.full(I16, round(2**15 / divisor))
        )

    def narrow_halves(self, front: Value, back: Value) -> Value:
        """As bytes: a half of `front`, then that half of `back`."""
        return self._intrinsic("llvm.x86.avx2.packsswb", ir.VectorType(I8, 32), front, back)

    def join_bytes(self, low: Value, high: Value, radix: int) -> list[Value]:
        """low + radix * high as int16, for the first eight bytes of each half and for the last eight."""
        pairs = self.interleave([low, high], within_16_bytes=True)
        return [self.pair_products(self.vector(I8, [1, radix] * 16), pair) for pair in pairs]

    def pair_products(self, unsigned: Value, signed: Value) -> Value:
        """Also with AVX-512."""
        name = "llvm.x86.avx512.pmaddubs.w.512" if unsigned.lanes == 64 else "llvm.x86.avx2.pmadd.ub.sw"
        return self._intrinsic(name, ir.VectorType(I16, unsigned.lanes // 2), unsigned, signed)

    # Any instruction set

    def interleave(self, vectors: list[Value], within_16_bytes: bool = False) -> list[Value]:
        """Lane 0 of each vector, then lane 1 of each, and so on. As many vectors as lanes are transposed."""
        lanes, half = vectors[0].lanes, len(vectors) // 2
        orders = _interleaving(lanes, 16 // size_of(vectors[0].kind) if within_16_bytes else lanes)
        for _ in range(half.bit_length()):
            vectors = [vectors[i].shuffle(order, vectors[i + half]) for i in range(half) for order in orders]
        return vectors

    def add_word_products(self, total: Value, left: Value, right: Value) -> Value:
        """Each int32 lane gains the two products of its int16."""
        if self.isa.unsigned_dot:
            name = f"llvm.x86.avx512.vpdpwssd.{8 * self.isa.vector_bytes}"
            return self._intrinsic(name, total.raw.type, total, left.view(I32), right.view(I32))
        if self._has("avx2"):
            return self.pinned(total + self._intrinsic("llvm.x86.avx2.pmadd.wd", total.raw.type, left, right))
        for lanes in (range(start, left.lanes, 2) for start in range(2)):
            total = self.pinned(total + left.shuffle(lanes).to(I32) * right.shuffle(lanes).to(I32))
        return total

    def bit_count(self, scalar: Value) -> Value:
        return Value(self.builder, self.builder.ctpop(scalar.raw))

    def wanted_lanes(self, wanted: Value) -> tuple[Value, Value]:
        """The numbers of the lanes in which a condition holds, at the front of an int32 vector, and how many."""
        lanes, builder = wanted.lanes, self.builder
        mask = Value(builder, builder.zext(builder.bitcast(wanted.raw, ir.IntType(lanes)), I64))
        count = self.bit_count(mask)
        if self._has("avx512f"):
            every, name = self.vector(I32, range(lanes)), "llvm.experimental.vector.compress.v16i32"
            return self._intrinsic(name, every.raw.type, every, wanted, self.full(I32, 0)), count
        orders = [sorted(range(lanes), key=lambda lane: not bits >> lane & 1) for bits in range(2**lanes)]
        table = self._constant_bytes("lane_orders", [*order for order in orders])
        return self.load(I8, table + mask * lanes, lanes).to(I32), count

    def _constant_bytes(self, name: str, values: Sequence[int]) -> Value:
        """Their address."""
        module, kind = self.builder.module, ir.ArrayType(I8, len(values))
        if name not in module.globals:
            table = ir.GlobalVariable(module, kind, name)
            table.initializer, table.global_constant, table.linkage = kind(bytearray(values)), True, "internal"
        return Value(self.builder, self.builder.ptrtoint(module.globals[name], I64))

    def scaled_byte(self, packed: Value, index: int, scale: int) -> Value:
        """One byte of a 64-bit scalar times a power of two, in two instructions that leave `packed` alone."""
        turn = self.constant(I64, (8 * index - scale.bit_length() + 1) % 64)
        return self.pinned(self._intrinsic("llvm.fshr.i64", I64, packed, packed, turn)) & (255 * scale)

    def pinned(self, value: Value, in_order: bool = False) -> Value:
        """The same value, which LLVM may no longer regroup with the arithmetic around it, or even move."""
        vector = "v" if self._has("avx2") else "w" if self._has("neon") else ""
        register = vector if value.lanes else "r"
        if not register:
            return value
        kind = ir.FunctionType(value.raw.type, [value.raw.type])
        return Value(self.builder, self.builder.asm(kind, "", f"={register},0", [value.raw], side_effect=in_order))

    def split_words(self, words: Value) -> tuple[Value, Value]:
        """The even and the odd int16 lanes, as int32."""
        pairs = words.view(I32)
        return (pairs << 16).signed_shift(16), pairs.signed_shift(16)

    def _has(self, *features: str) -> bool:
        return any(feature in self.isa.features for feature in features)

    def _intrinsic(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        function = self.builder.module.globals.get(name) or ir.Function(self.builder.module, signature, name)
        return Value(self.builder, self.builder.call(function, [argument.raw for argument in arguments]))


def _interleaving(lanes: int, run: int) -> list[list[int]]:
    """Two shuffles that take lanes from two vectors in turn: from the front of each run of lanes, and from its back."""
    return [[n // run * run + start + n % run // 2 + n % 2 * lanes for n in range(lanes)] for start in (0, run // 2)]


class ByteSum:
    """Exact int32 sums of four byte products a lane: weight codes times activations within ±127.

    Without a dot-product instruction, products gather in int16 and are widened before they could overflow. That
    counts emitted additions, so a machine-code loop must call `widen` at least every `capacity` additions.
    """

    def __init__(self, e: Emitter, levels: int, in_order: bool = False) -> None:
        self._e, self._signed, self._in_order = e, levels > 128, in_order
        self._wide, self._narrow = Variable(e.full(I32, 0)), Variable(e.full(I16, 0))
        self._running = self._wide if e.isa.has_dot else self._narrow
        self._capacity, self._pending = self.capacity(levels), 0

    @staticmethod
    def capacity(levels: int) -> int:
        return 32767 // (2 * 127 * min(levels - 1, 128))

    def start(self, initial: Value) -> None:
        self._wide.value = initial

    @classmethod
    def resumed(cls, e: Emitter, levels: int, address: Value) -> ByteSum:
        """From what `suspend` stored, or from zeros. The caller keeps count of the additions."""
        total = cls(e, levels)
        total._running.value, total._pending = e.load(total._running.value.kind, address), int(not e.isa.has_dot)
        return total

    def suspend(self, address: Value) -> None:
        self._e.store(address, self._running.value)

    def add(self, codes: Value, activations: Value) -> None:
        e, wide = self._e, self._wide
        if e.isa.has_dot:
            x86 = f"llvm.x86.avx512.vpdpbusd.{8 * e.isa.vector_bytes}"
            name = x86 if e.isa.unsigned_dot else "llvm.aarch64.neon.sdot.v4i32.v16i8"
            wide.value = e._intrinsic(name, wide.value.raw.type, wide.value, codes, activations)
            return
        self._narrow.value = e.pinned(self._narrow.value + self._pair_products(codes, activations), self._in_order)
        self._pending += 1
        if self._pending == self._capacity:
            self.widen()

    def widen(self) -> None:
        if not self._pending:
            return
        e, narrow = self._e, self._narrow.value
        if e._has("avx2"):
            self._wide.value += e._intrinsic("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), narrow, e.full(I16, 1))
        elif e._has("neon"):
            self._wide.value += e._intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", ir.VectorType(I32, 4), narrow)
        else:
            even, odd = e.split_words(narrow)
            self._wide.value += even + odd
        if self._in_order:
            self._wide.value = e.pinned(self._wide.value, in_order=True)
        self._narrow.value, self._pending = e.full(I16, 0), 0

    def total(self) -> Value:
        self.widen()
        return self._wide.value

    def _pair_products(self, codes: Value, activations: Value) -> Value:
        e = self._e
        if e._has("avx2"):
            if self._signed:
                activations = e.with_sign(activations, codes)
                codes = (codes < 0).choose(0 - codes, codes)
            return e.pair_products(codes, activations)
        left, right = codes.view(I16), activations.view(I16)
        even = (left << 8).signed_shift(8) * (right << 8).signed_shift(8)
        return even + left.signed_shift(8) * right.signed_shift(8)

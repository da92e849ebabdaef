"""LLVM values with Python's operators, so that code which emits arithmetic reads like arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


def size_of(kind: ir.Type) -> int:
    return kind.width // 8 if isinstance(kind, ir.IntType) else 2 if kind == F16 else 4


def _operator(integer: str, real: str = "", swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = self.with_operand(other)[:: -1 if swapped else 1]
        return Value(self.builder, getattr(self.builder, real if self.kind == F32 else integer)(left, right))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        compare = self.builder.fcmp_ordered if self.kind == F32 else self.builder.icmp_signed
        return Value(self.builder, compare(symbol, *self.with_operand(other)))

    return apply


class Value:
    """A scalar or a vector. Python numbers and scalars broadcast; `>>` fills with zeros."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value, displacement: int = 0) -> None:
        # An address keeps its constant part apart, so that loads from one base share one register.
        self.builder, self.base, self.displacement = builder, raw, displacement
        is_vector = isinstance(raw.type, ir.VectorType)
        self.kind: ir.Type = raw.type.element if is_vector else raw.type
        self.lanes: int = raw.type.count if is_vector else 0

    _plus, _times = _operator("add", "fadd"), _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    # Python would answer these while the kernel is compiled, and so put a constant in it.
    def __bool__(self) -> NoReturn:
        raise TypeError("a Value is known only when the kernel runs: use Emitter.when or Value.choose")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a Value is known only when the kernel runs: use Value.equals")

    @property
    def raw(self) -> ir.Value:
        return self.builder.add(self.base, I64(self.displacement)) if self.displacement else self.base

    def __add__(self, other: Any) -> Value:
        if self.base.type != I64:
            return self._plus(other)
        if isinstance(other, int):
            return Value(self.builder, self.base, self.displacement + other)
        return Value(self.builder, self.builder.add(self.base, other.base), self.displacement + other.displacement)

    def __mul__(self, other: Any) -> Value:
        if self.base.type == I64 and isinstance(other, int):
            return Value(self.builder, self.builder.mul(self.base, I64(other)), self.displacement * other)
        return self._times(other)

    __radd__, __rmul__ = __add__, __mul__

    def with_operand(self, other: Any) -> tuple[ir.Value, ir.Value]:
        if not isinstance(other, Value):
            other = Value(self.builder, self.kind(other))
        lanes = max(self.lanes, other.lanes)
        return self.spread(lanes).raw, other.spread(lanes).raw

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        vector = ir.VectorType(self.kind, lanes)
        if isinstance(self.raw, ir.Constant):
            return Value(self.builder, vector([self.raw] * lanes))
        first = Value(self.builder, self.builder.insert_element(vector(ir.Undefined), self.raw, I32(0)))
        return first.shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], second: Value | None = None) -> Value:
        mask = ir.VectorType(I32, len(order))(list(order))
        return Value(
            self.builder, self.builder.shuffle_vector(self.raw, (self if second is None else second).raw, mask)
        )

    def lane(self, index: int) -> Value:
        return Value(self.builder, self.builder.extract_element(self.raw, I32(index)))

    def view(self, kind: ir.Type) -> Value:
        """The same bits."""
        target = ir.VectorType(kind, self.lanes * size_of(self.kind) // size_of(kind)) if self.lanes else kind
        return Value(self.builder, self.builder.bitcast(self.raw, target))

    def to(self, kind: ir.Type) -> Value:
        """The same numbers; integers are signed."""
        wider = size_of(kind) > size_of(self.kind)
        if isinstance(self.kind, ir.IntType):
            name = "sitofp" if kind == F32 else "sext" if wider else "trunc"
        else:
            name = "fpext" if wider else "fptrunc"
        target = ir.VectorType(kind, self.lanes) if self.lanes else kind
        return Value(self.builder, getattr(self.builder, name)(self.raw, target))

    def choose(self, if_true: Any, if_false: Any) -> Value:
        """Lane by lane, on a condition."""
        if isinstance(if_true, Value):
            first, second = if_true.with_operand(if_false)
        else:
            second, first = if_false.with_operand(if_true)
        return Value(self.builder, self.builder.select(self.raw, first, second))

    def at_least(self, floor: Any) -> Value:
        """A NaN in this value survives."""
        return (self < floor).choose(floor, self)

    def at_most(self, ceiling: Any) -> Value:
        return (self > ceiling).choose(ceiling, self)

    def unsigned_min(self, other: Value) -> Value:
        return Value(self.builder, self.builder.icmp_unsigned("<", self.raw, other.raw)).choose(self, other)

    def magnitude(self) -> Value:
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def reduce(self, combine: Callable[[Value, Value], Value] = __add__) -> Value:
        """All lanes into one scalar, always in the same order."""
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value.lane(0)


class Variable:
    """A value that changes inside loops. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)

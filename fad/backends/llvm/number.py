"""LLVM values with Python's operators, and loops as `for` statements, so that emitters read as plain code."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

from fad.backends import llvm


@dataclass(frozen=True)
class Number:
    """A float, an unsigned integer or a truth value in each lane. Comparisons are false on NaN."""

    builder: ir.IRBuilder
    value: ir.Value

    @property
    def is_float(self) -> bool:
        return not isinstance(llvm.element(self.value.type), ir.IntType)

    @property
    def width(self) -> int:
        kind = llvm.element(self.value.type)
        return (32 if kind == llvm.F32 else 64) if self.is_float else kind.width

    @property
    def fraction_bits(self) -> int:
        return 23 if self.width == 32 else 52

    @property
    def bias(self) -> int:
        return 127 if self.width == 32 else 1023

    def like(self, other: Number | float) -> Number:
        """`other`, as a constant of this type if it is a Python number."""
        if isinstance(other, Number):
            return other
        return Number(self.builder, llvm.constant(self.value.type, float(other) if self.is_float else other))

    def _apply(self, instruction: str, other: Number | float) -> Number:
        if (instruction, other) in (("add", 0), ("sub", 0), ("mul", 1), ("udiv", 1)):
            return self
        return Number(self.builder, getattr(self.builder, instruction)(self.value, self.like(other).value))

    def _compare(self, relation: str, other: Number | float) -> Number:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_unsigned
        return Number(self.builder, compare(relation, self.value, self.like(other).value))

    def _convert(self, instruction: str, kind: ir.Type) -> Number:
        kind = llvm.widened(kind, llvm.lanes(self.value))
        return Number(self.builder, getattr(self.builder, instruction)(self.value, kind))

    def __add__(self, other: Number | float) -> Number:
        return self._apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Number | float) -> Number:
        return self._apply("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> Number:
        return self.like(other) - self

    def __mul__(self, other: Number | float) -> Number:
        return self._apply("fmul" if self.is_float else "mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Number | int) -> Number:
        return self._apply("udiv", other)

    def __mod__(self, other: Number | int) -> Number:
        return self._apply("urem", other)

    def __truediv__(self, other: Number | float) -> Number:
        return self._apply("fdiv", other)

    def __neg__(self) -> Number:
        return Number(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> Number:
        return self.intrinsic("fabs")

    def __and__(self, other: Number | int) -> Number:
        return self._apply("and_", other)

    def __or__(self, other: Number | int) -> Number:
        return self._apply("or_", other)

    def __xor__(self, other: Number | int) -> Number:
        return self._apply("xor", other)

    def __invert__(self) -> Number:
        return self ^ -1

    def __lshift__(self, count: int) -> Number:
        return self._apply("shl", count)

    def __rshift__(self, count: int) -> Number:
        return self._apply("lshr", count)

    def __lt__(self, other: Number | float) -> Number:
        return self._compare("<", other)

    def __gt__(self, other: Number | float) -> Number:
        return self._compare(">", other)

    def equals(self, other: Number | float) -> Number:
        return self._compare("==", other)

    def intrinsic(self, name: str, *others: Number | float) -> Number:
        values = [self.like(other).value for other in others]
        return Number(self.builder, llvm.intrinsic(self.builder, name, self.value, *values))

    def bits(self) -> Number:
        return self._convert("bitcast", ir.IntType(self.width))

    def as_float(self) -> Number:
        return self._convert("bitcast", llvm.F32 if self.width == 32 else llvm.F64)

    def to_double(self) -> Number:
        return self._convert("fpext", llvm.F64)

    def to_single(self) -> Number:
        return self._convert("fptrunc", llvm.F32)

    def sign_bit(self) -> Number:
        return self.bits() & (1 << self.width - 1)

    def at_most(self, limit: float) -> Number:
        """Keeps NaN, as does `at_least`."""
        return rarely(self > limit, self.like(limit), self)

    def at_least(self, limit: float) -> Number:
        return rarely(self < limit, self.like(limit), self)


def where(condition: Number, yes: Number, no: Number | float) -> Number:
    return Number(yes.builder, yes.builder.select(condition.value, yes.value, yes.like(no).value))


def rarely(condition: Number, yes: Number, no: Number | float) -> Number:
    """As `where`. For a scalar LLVM then takes a branch, which keeps the test off the critical path."""
    result = where(condition, yes, no)
    if not llvm.lanes(result.value):
        odds = ["branch_weights", llvm.I32(1), llvm.I32(2000)]
        result.value.set_metadata("prof", result.builder.module.add_metadata(odds))
    return result


Index: TypeAlias = Number | int


def value_of(number: Index) -> ir.Value:
    return number.value if isinstance(number, Number) else llvm.i64(number)


def least(b: ir.IRBuilder, x: Index, y: Index) -> Index:
    if isinstance(x, int) and isinstance(y, int):
        return min(x, y)
    return Number(b, llvm.intrinsic(b, "smin", value_of(x), value_of(y)))


def span(b: ir.IRBuilder, start: Index, stop: Index, step: int = 1, unroll: int = 1) -> Iterator[Index]:
    """The body of a `for` over this is emitted once, or for each pass if there are known to be at most `unroll`."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step * unroll:
        yield from range(start, stop, step)
    else:
        with llvm.counted(b, value_of(start), value_of(stop), step) as position:
            yield Number(b, position)


def tiles(
    b: ir.IRBuilder, size: Index, step: int, used: Index | None = None
) -> Iterator[tuple[Index, Index]]:
    """The start of each tile of exactly `step`, and how much of it the previous tile has covered.

    Moving the last tile back to fit repeats a little work, but needs no code for a smaller tile.
    The tiles may end early, once they cover what is `used`.
    """
    for position in span(b, 0, size if used is None else used, step):
        fits = isinstance(size, int) and size % step == 0
        start = position if fits else least(b, position, size - step)
        yield start, 0 if fits else position - start


def strips(b: ir.IRBuilder, size: Index, step: int, total: int) -> Iterator[tuple[Index, int]]:
    """The start and length of each. `size` is a multiple of `step`, or else leaves the same rest as `total`."""
    whole = size - size % step
    for start in span(b, 0, whole, step) if total >= step else ():
        yield start, step
    for start in span(b, whole, size, step) if total % step else ():
        yield start, total % step

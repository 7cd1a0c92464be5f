"""Evaluates expressions and performs stores, one element at a time."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Mapping

import numpy as np
from llvmlite import ir

from fad.backends.llvm import I8, arithmetic, constant, i64, lanes, widened
from fad.backends.llvm.arithmetic import number, operate
from fad.loops.exprs import Apply, Buffer, Expr, Inside, Literal, Load, Position, load
from fad.loops.index import Axis, Computed, Index, Quotient, Term
from fad.loops.statements import Store
from fad.tape import BOOL, INDEX

Axes = Mapping[Axis, ir.Value]


class Scalars:
    """For one stretch of straight-line code, in which each expression is computed once."""

    def __init__(self, b: ir.IRBuilder, address: Callable[[Buffer], ir.Value], axes: Axes) -> None:
        self.b, self.address, self.axes = b, address, axes
        self._known: dict[Expr, ir.Value] = {}
        self._readers: dict[Buffer, list[Expr]] = collections.defaultdict(list)

    def forget(self, buffer: Buffer) -> None:
        for expr in self._readers.pop(buffer, ()):
            self._known.pop(expr, None)

    def remember(self, expr: Expr, value: ir.Value) -> ir.Value:
        self._known[expr] = value
        for buffer in expr.buffers:
            self._readers[buffer].append(expr)
        return value

    def value(self, expr: Expr) -> ir.Value:
        known = self._known.get(expr)
        return self.remember(expr, self._compute(expr)) if known is None else known

    def _compute(self, expr: Expr) -> ir.Value:
        match expr:
            case Literal(dtype, value):
                return number(value, dtype)
            case Apply(dtype, "cast", (operand,)):
                return arithmetic.cast(self.b, self.value(operand), operand.dtype, dtype)
            case Apply(_, name, operands):
                return self.apply(name, operands[-1].dtype, *map(self.value, operands))
            case Load(_, buffer, index, guarded):
                return self.read(buffer, index, guarded)
            case Position(_, index):
                return self.index(index)
            case Inside(_, index, extent):
                return self.inside(index, extent)
        raise TypeError(expr)

    def apply(self, name: str, dtype: np.dtype, *x: ir.Value) -> ir.Value:
        """`dtype` is that of the last operand."""
        return self.maths(name, *x) if arithmetic.is_maths(name, dtype) else operate(self.b, name, dtype, *x)

    def maths(self, name: str, *operands: ir.Value) -> ir.Value:
        raise NotImplementedError(name)

    def index(self, index: Index, axes: Axes | None = None) -> ir.Value:
        """A vector, if any of its terms is."""
        total = None
        for term, coefficient in index.terms:
            part = self._term(term, axes or self.axes)
            part = part if coefficient == 1 else self.b.mul(part, constant(part.type, coefficient))
            total = part if total is None else operate(self.b, "add", INDEX, total, part)
        if total is None:
            return i64(index.offset)
        return self.b.add(total, constant(total.type, index.offset)) if index.offset else total

    def _term(self, term: Term, axes: Axes) -> ir.Value:
        if isinstance(term, Axis):
            return axes[term]
        if isinstance(term, Computed):
            return self.value(term.expr)
        b, x = self.b, self.index(term.index, axes)
        divisor = constant(x.type, term.divisor)
        if term.index.bounds[0] >= 0:
            return b.udiv(x, divisor) if isinstance(term, Quotient) else b.urem(x, divisor)
        sign = b.ashr(x, constant(x.type, 63))  # for a negative x, x // d is ~(~x // d)
        quotient = b.xor(b.udiv(b.xor(x, sign), divisor), sign)
        return quotient if isinstance(term, Quotient) else b.sub(x, b.mul(quotient, divisor))

    def inside(self, index: Index, extent: int) -> ir.Value:
        position = self.index(index)
        return self.b.icmp_unsigned("<", position, constant(position.type, extent))

    def from_memory(self, buffer: Buffer, value: ir.Value) -> ir.Value:
        return self.b.icmp_unsigned("!=", value, constant(value.type, 0)) if buffer.dtype == bool else value

    def to_memory(self, buffer: Buffer, value: ir.Value) -> ir.Value:
        return self.b.zext(value, widened(I8, lanes(value))) if buffer.dtype == bool else value

    def place(self, buffer: Buffer, index: Index) -> ir.Value:
        start = self.address(buffer)
        return self.b.gep(start, [self.index(index)]) if index.terms or index.offset else start

    def read(self, buffer: Buffer, index: Index, guarded: bool) -> ir.Value:
        position = self.index(index)
        if guarded:
            position = self.b.select(self.inside(index, buffer.size), position, i64(0))
        return self.from_memory(buffer, self.fetch(buffer, self.b.gep(self.address(buffer), [position])))

    def fetch(self, buffer: Buffer, place: ir.Value) -> ir.Value:
        return self.b.load(place)

    def store(self, store: Store) -> None:
        self.write(store, self.value(store.value), store.when and self.value(store.when))

    def write(self, store: Store, value: ir.Value, when: ir.Value | None) -> None:
        b, buffer = self.b, store.buffer
        place = self.place(buffer, store.index)
        if store.guarded:
            when = self.both(when, self.inside(store.index, buffer.size))
        value = arithmetic.cast(b, value, store.value.dtype, buffer.dtype)
        with contextlib.nullcontext() if when is None else b.if_then(when, likely=True):
            stored = self.put(store, place, value, when)
        self.forget(buffer)
        if when is None and stored is not None and not store.index.exprs:
            self.remember(load(buffer, store.index, trusted=True), stored)

    def put(self, store: Store, place: ir.Value, value: ir.Value, when: ir.Value | None) -> ir.Value | None:
        """Stores or accumulates, inside the branch on `when`. Gives what the element then holds, if that is known."""
        buffer = store.buffer
        if store.combine:
            old = self._known.get(load(buffer, store.index, trusted=True))
            old = self.from_memory(buffer, self.b.load(place)) if old is None else old
            value = operate(self.b, store.combine, buffer.dtype, old, value)
        self.b.store(self.to_memory(buffer, value), place)
        return value

    def both(self, first: ir.Value | None, second: ir.Value | None) -> ir.Value | None:
        """The conjunction of two conditions, either of which may be absent."""
        if first is None or second is None:
            return second if first is None else first
        return operate(self.b, "bitwise_and", BOOL, first, second)

"""Arithmetic on traced Python complex numbers, which raises where Python's does."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any

from fad import ops
from fad.errors import DivisionError, DTypeError, RangeError
from fad.ops import table
from fad.ops.complex.parts import from_parts, imag, parts, partwise, real
from fad.tape import FLOAT, Atom
from fad.tape.dtypes import COMPLEX
from fad.trace.trace import require

_SUPPORTED = {
    operator.add: table.add,
    operator.sub: table.subtract,
    operator.mul: table.multiply,
    operator.truediv: table.divide,
    operator.pow: table.power,
    operator.eq: table.equal,
    operator.ne: table.not_equal,
    operator.neg: table.negative,
    operator.pos: lambda z: z,
    operator.abs: table.absolute,
}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


def _mixed(operation: Any, a: Atom, b: Atom) -> Atom:
    """From Python 3.14 on, a real operand has no imaginary part, not even a zero."""
    if operation in (operator.add, operator.sub):
        other = imag(a) if a.is_complex else imag(b) if operation is operator.add else -imag(b)
        return from_parts(operation(real(a), real(b)), other)
    if a.is_complex or operation is operator.mul:
        z, x = (a, b) if a.is_complex else (b, a)
        return partwise(lambda part: operation(part, x), z)
    return partwise(lambda part: a * part, ops.complex_table.reciprocal(b))


def operate(operation: Any, operands: Sequence[Atom]) -> Atom:
    if operation not in _SUPPORTED:
        raise DTypeError(f"Python's complex numbers do not support the operator {operation.__name__}.")
    given = [x if x.is_complex else ops.cast(x, FLOAT) for x in operands]
    values = [ops.cast(x, COMPLEX) for x in given]
    if operation is operator.truediv:
        require(table.not_equal(values[1], 0), lambda _: DivisionError("complex division by zero."))
    if operation is operator.pow:
        p, q = parts(values[1])
        require(
            table.not_equal(values[0], 0) | ~((p < 0) | table.not_equal(q, 0)),
            lambda _: DivisionError("zero cannot be raised to a negative or complex power."),
        )
    if sys.version_info >= (3, 14) and operation in _ARITHMETIC and given[0].dtype != given[1].dtype:
        return _mixed(operation, *given)
    result = _SUPPORTED[operation](*values)
    if operation in (operator.pow, operator.abs):
        is_finite = table.isfinite(values[0]) & table.isfinite(values[-1])
        require(
            table.isfinite(result) | ~is_finite, lambda _: RangeError("the result is too large for a float.")
        )
    return result

"""`complex()` and the cmath module on tracers. Results are Python's numbers, and where Python raises, a check does."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fad import ops
from fad.capture.calls.stdlib.maths import MATHS, converted, domain_error, range_error, real
from fad.numpy.protocol.numbers import number
from fad.ops import table
from fad.ops.complex.parts import from_parts, parts
from fad.tape import Atom
from fad.tape.dtypes import COMPLEX
from fad.trace.lifting import lift, wrap
from fad.trace.trace import require
from fad.trace.tracer import Tracer


def _value(x: Any) -> Atom:
    return converted(x, COMPLEX)


def make_complex(real: Any = 0.0, imag: Any = None) -> Tracer:
    if imag is None:
        return number(_value(real))
    (a, b), (c, d) = parts(_value(real)), parts(_value(imag))
    is_complex = [lift(x).atom.is_complex for x in (real, imag)]
    return number(from_parts(a - d if is_complex[1] else a, c + b if is_complex[0] else c))


def _elementary(function: np.ufunc, invalid: Callable[[Atom], Atom] | None, overflows: bool) -> Any:
    def traced(x: Any) -> Tracer:
        z = _value(x)
        if invalid:
            require(~invalid(z), domain_error)
        result = function(wrap(z)).atom
        if overflows:
            require(table.isfinite(result) | ~table.isfinite(z), range_error)
        return number(result)

    return traced


def _spins(angle: int, but_at: float | None = None) -> Callable[[Atom], Atom]:
    """Where the part that is the angle is infinite, and the other part does not make up for that."""

    def invalid(z: Atom) -> Atom:
        turn, size = parts(z)[angle], parts(z)[1 - angle]
        matters = table.isfinite(size) if but_at == math.inf else ~table.isnan(size)
        matters = matters & table.not_equal(size, but_at) if but_at == -math.inf else matters
        return table.equal(table.absolute(turn), math.inf) & matters

    return invalid


def _at(*poles: complex) -> Callable[[Atom], Atom]:
    return lambda z: table.equal(z, poles[0]) | table.equal(z, poles[-1])


for _name, _function, _invalid in (
    ("sqrt", np.sqrt, None),
    ("exp", np.exp, _spins(1, -math.inf)),
    ("log", np.log, _at(0)),
    ("log10", np.log10, _at(0)),
    ("sin", np.sin, _spins(0)),
    ("cos", np.cos, _spins(0)),
    ("tan", np.tan, _spins(0, math.inf)),
    ("sinh", np.sinh, _spins(1)),
    ("cosh", np.cosh, _spins(1)),
    ("tanh", np.tanh, _spins(1, math.inf)),
    ("asin", np.arcsin, None),
    ("acos", np.arccos, None),
    ("atan", np.arctan, _at(1j, -1j)),
    ("asinh", np.arcsinh, None),
    ("acosh", np.arccosh, None),
    ("atanh", np.arctanh, _at(1, -1)),
    ("isnan", np.isnan, None),
    ("isinf", np.isinf, None),
    ("isfinite", np.isfinite, None),
):
    MATHS[getattr(cmath, _name)] = _elementary(
        _function, _invalid, _name in ("exp", "sin", "cos", "sinh", "cosh")
    )

_log = MATHS[cmath.log]


def _phase(x: Any) -> Tracer:
    return number(table.arctan2(*parts(_value(x))[::-1]))


def _rect(r: Any, phi: Any) -> Tracer:
    size, angle = real(r), real(phi)
    require(
        table.isfinite(angle) | table.isnan(angle) | table.isnan(size) | table.equal(size, 0), domain_error
    )
    along, across = size * table.cos(angle), size * table.sin(angle)
    is_void = table.equal(size, 0) & ~table.isfinite(angle)
    is_flat = table.equal(angle, 0) & ~table.isfinite(size)
    return number(ops.where(is_void, 0, from_parts(along, ops.where(is_flat, angle, across))))


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Tracer:
    x, y = (wrap(_value(z)) for z in (a, b))
    near = abs(np.subtract(x, y)) <= np.maximum(rel_tol * np.maximum(abs(x), abs(y)), abs_tol)
    return number(((x == y) | (near & np.isfinite(x) & np.isfinite(y))).atom)


MATHS.update(
    {
        cmath.log: lambda x, *base: _log(x) / _log(*base) if base else _log(x),
        cmath.phase: _phase,
        cmath.polar: lambda x: (abs(number(_value(x))), _phase(x)),
        cmath.rect: _rect,
        cmath.isclose: _isclose,
    }
)

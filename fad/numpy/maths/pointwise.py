"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import DTypeError, UnsupportedError
from fad.numpy.protocol.core import (
    as_array,
    as_dtype,
    as_floats,
    as_inexact,
    note_widening,
    promotion_type,
    result_type,
)
from fad.numpy.protocol.registry import implements
from fad.ops import special, table
from fad.ops.complex.parts import partwise
from fad.ops.formula import polynomial
from fad.tape import BOOL, Atom
from fad.tape.dtypes import float_limits
from fad.trace.lifting import Array, atom, convert, is_weak, lift, wrap
from fad.trace.tracer import REWRITE, Kind, Tracer

_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]


@implements(np.sinc)
def sinc(x: Array) -> Atom:
    """Near 0 by its series: the derivatives of the quotient would cancel there."""
    angle = as_inexact(x).atom * math.pi
    is_small = table.absolute(angle) < 1
    near, far = ops.where(is_small, angle, 0), ops.where(is_small, 1, angle)
    return ops.where(is_small, polynomial(near * near, _SINC_SERIES), table.sin(far) / far)


@implements(np.i0)
def i0(x: Array) -> Atom:
    return special.bessel(0, False)(as_floats(x).atom)


def _within(bound: Any, dtype: np.dtype, limit: np.ufunc) -> Any:
    """A Python int that clips nothing need not fit the dtype."""
    pick, end = (max, np.iinfo(dtype).min) if limit is np.maximum else (min, np.iinfo(dtype).max)
    if type(bound) is int:
        return pick(bound, end)
    return wrap(limit(bound, min(end, 2**63 - 1)).atom, Kind.NUMBER)


@implements(np.clip, method=True)
def clip(
    a: Array, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, dtype: Any = None
) -> Tracer:
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    operands = [wrap(atom(a)), *(bound for bound in bounds if bound is not None)]
    common = as_dtype(dtype, result_type(*operands))
    if dtype is None:
        note_widening(operands, common)
    result: Any = wrap(ops.cast(atom(a), common))
    for bound, limit in zip(bounds, (np.maximum, np.minimum), strict=True):
        if bound is not None and result.dtype.kind in "iu" and promotion_type(bound) is int:
            bound = _within(bound, result.dtype, limit)
        result = result if bound is None else limit(result, bound, dtype=dtype)
    return result


@implements(np.round, np.around, method=True, takes_half=True)
def round(a: Array, decimals: int = 0) -> Atom:
    x, decimals = atom(a), int(decimals)
    if x.is_complex:
        return partwise(lambda part: atom(round(wrap(part), decimals)), x)
    if x.dtype == BOOL or abs(decimals) > 308:
        raise UnsupportedError(f"fad cannot trace rounding {x.dtype} to {decimals} decimals.", REWRITE)
    if not x.is_float and decimals >= 0:
        return x
    real, scale = x if x.is_float else ops.cast(x, np.dtype(float)), 10.0 ** abs(decimals)
    return ops.cast(
        table.rint(real * scale) / scale if decimals >= 0 else table.rint(real / scale) * scale, x.dtype
    )


@implements(np.fix)
def fix(x: Array) -> Array:
    return np.trunc(as_array(x))


@implements(np.nan_to_num, view=True, takes_half=True)
def nan_to_num(
    x: Array, copy: bool = True, nan: Array = 0.0, posinf: Array = None, neginf: Array = None
) -> Array:
    array = as_array(x)
    result = value = array.atom
    if value.is_complex:
        result = partwise(lambda part: atom(nan_to_num(wrap(part), True, nan, posinf, neginf)), value)
    if value.dtype.kind == "f":  # NumPy leaves bfloat16 as it is
        largest = float_limits(value.dtype).max
        for is_special, replacement in (
            (table.isnan(value), nan),
            (table.equal(value, np.inf), largest if posinf is None else posinf),
            (table.equal(value, -np.inf), -largest if neginf is None else neginf),
        ):
            result = ops.where(is_special, convert(replacement, value.dtype), result)
    if not copy:
        array.write(result)
    return wrap(result) if copy or not array.shape else array


def _signed(x: Array) -> Array:
    if atom(x).is_complex:
        raise DTypeError("a complex infinity has no sign.")
    return as_array(x)


implements(np.isposinf)(lambda x: _signed(x) == np.inf)
implements(np.isneginf)(lambda x: _signed(x) == -np.inf)

# ---- Comparisons


@implements(np.isclose, takes_half=True)
def isclose(a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    x, y = lift(a), lift(b) * 1.0 if is_weak(b) else as_inexact(b)  # type: ignore[operator]
    close = np.less_equal(np.abs(np.subtract(x, y)), atol + rtol * abs(y)) & np.isfinite(y) | np.equal(x, y)
    return close | np.isnan(x) & np.isnan(y) if equal_nan else close


@implements(np.allclose, view=True, takes_half=True)
def allclose(a: Array, b: Array, *tolerances: Any, **options: Any) -> Tracer:
    return wrap(np.all(isclose(a, b, *tolerances, **options)).atom, Kind.NUMBER)  # type: ignore[attr-defined]


@implements(np.array_equal, view=True)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Any:
    x, y = as_array(a1), as_array(a2)
    if x.shape != y.shape:
        return False
    return wrap(atom(np.all((x == y) | (x != x) & (y != y) if equal_nan else x == y)), Kind.NUMBER)


@implements(np.array_equiv, view=True)
def array_equiv(a1: Array, a2: Array) -> Any:
    x, y = as_array(a1), as_array(a2)
    fits = all(n == m or 1 in (n, m) for n, m in zip(x.shape[::-1], y.shape[::-1], strict=False))
    return fits and wrap(atom(np.all(x == y)), Kind.NUMBER)

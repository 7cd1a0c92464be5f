"""NumPy's order of complex numbers: by the real part, and then by the imaginary part."""

from __future__ import annotations

from collections.abc import Callable

from fad import ops
from fad.ops import table
from fad.ops.complex.parts import parts
from fad.tape import BOOL, INDEX, Atom, Type, full


def less(a: Atom, b: Atom, or_equal: bool = False) -> Atom:
    compare = table.less_equal if or_equal else table.less
    if not a.is_complex:
        return compare(a, b)
    (p, q), (r, s) = parts(a), parts(b)
    return ((p < r) & ~table.isnan(q) & ~table.isnan(s)) | (table.equal(p, r) & compare(q, s))


def _pick(row: Callable[[Atom, Atom], Atom], way: int) -> Callable[[Atom, Atom], Atom]:
    def extreme(a: Atom, b: Atom) -> Atom:
        if not a.is_complex:
            return row(a, b)
        low, high = (a, b)[::way]
        return ops.where(less(low, high, or_equal=True) | table.isnan(a), a, b)

    return extreme


EXTREMES = {"minimum": _pick(table.minimum, 1), "maximum": _pick(table.maximum, -1)}


def winners(kind: str, z: Atom, spread_extreme: Callable[[Atom], Atom]) -> Atom:
    """Which elements are the maximum or the minimum. `spread_extreme` takes that of real numbers, keeping axes."""
    is_nan, (x, y) = table.isnan(z), parts(z)
    leads = table.equal(x, spread_extreme(x))
    best = spread_extreme(ops.where(leads, y, float("-inf" if kind == "maximum" else "inf")))
    nans = spread_extreme(ops.cast(is_nan, INDEX) * (1 if kind == "maximum" else -1))
    return is_nan | (leads & table.equal(y, best) & table.equal(nans, 0))


def sort_keys(z: Atom) -> list[Atom]:
    """From the least significant. Numbers with a NaN come last, first those whose real part is none."""
    x, y = parts(z)
    return [y, x, ops.cast(table.isnan(x), INDEX) * 2 + ops.cast(table.isnan(y), INDEX)]


def precedes(a: Atom, b: Atom) -> Atom:
    """Whether `a` is sorted before `b`."""
    result: Atom = full(Type(a.shape, BOOL), False)
    for p, q in zip(sort_keys(a), sort_keys(b), strict=True):
        result = (p < q) | (result & ~(q < p))
    return result

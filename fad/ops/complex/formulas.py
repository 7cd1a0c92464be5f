"""The elementary functions of x + iy in real arithmetic, without branches.

They have C's branch cuts, on which the sign of a zero picks the side. The inverse functions are Kahan's
(Branch cuts for complex elementary functions, 1987). Nothing here is ever differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fad.ops import table
from fad.ops.elementwise import strong_multiply, where
from fad.ops.table import absolute, arctan2, copysign, equal, hypot, isfinite, isnan
from fad.tape import Atom, full

Pair = tuple[Atom, Atom]


def _is_infinite(x: Atom) -> Atom:
    return equal(absolute(x), math.inf)


def _largest(x: Atom) -> float:
    return float(np.finfo(x.dtype).max)


def _either(test: Atom, yes: tuple[Atom | float, Atom | float], no: Pair) -> Pair:
    return where(test, yes[0], no[0]), where(test, yes[1], no[1])


# ---- Arithmetic


def multiply(a: Atom, b: Atom, c: Atom, d: Atom) -> Pair:
    return a * c - b * d, a * d + b * c


def zero_wins(a: Atom, b: Atom, c: Atom, d: Atom) -> Pair:
    ac, bd, ad, bc = (strong_multiply(*factors) for factors in ((a, c), (b, d), (a, d), (b, c)))
    return ac - bd, bc if ad.fill == 0 else ad if bc.fill == 0 else ad + bc


def _ratio(c: Atom, d: Atom) -> tuple[Atom, Atom, Atom]:
    """Whether the real part is the larger; the smaller over the larger; and the squared modulus over the larger."""
    is_flat = absolute(c) >= absolute(d)
    large, small = _either(is_flat, (c, d), (d, c))
    return is_flat, small / large, large + small * (small / large)


def divide(a: Atom, b: Atom, c: Atom, d: Atom) -> Pair:
    """By Smith's method, which forms no squares that could overflow."""
    is_flat, ratio, size = _ratio(c, d)
    x, y = _either(is_flat, (a + b * ratio, b - a * ratio), (a * ratio + b, b * ratio - a))
    return _either(equal(c, 0) & equal(d, 0), (a * math.inf, b * math.inf), (x * (1 / size), y * (1 / size)))


def reciprocal(c: Atom, d: Atom) -> Pair:
    is_flat, ratio, size = _ratio(c, d)
    return where(is_flat, 1, ratio) / size, -where(is_flat, ratio, 1) / size


def sqrt(x: Atom, y: Atom) -> Pair:
    size, least = table.maximum(absolute(x), absolute(y)), float(np.finfo(x.dtype).tiny)
    is_huge, is_tiny = size > _largest(x) / 4, size < least * 4
    scale, back = (where(is_huge, 2.0**-k, where(is_tiny, 2.0 ** (30 * k), full(x.type, 1))) for k in (2, -1))
    large = table.sqrt((absolute(x * scale) + hypot(x * scale, y * scale)) * 0.5) * back
    small = where(equal(y, 0) & ~isnan(x), y, y / (2 * large))
    root = _either(x >= 0, (large, small), (absolute(small), copysign(large, y)))
    return _either(_is_infinite(y), (math.inf, y), root)


# ---- Exponentials and logarithms


def _turned(size: Atom, wave: Atom, factor: Atom) -> Atom:
    """size * wave * factor, where a zero wins and keeps its sign."""
    is_zero = equal(size, 0) | equal(wave, 0)
    return where(is_zero, copysign(0, size) * copysign(1, wave), size * wave * factor)


def _in_halves(function: Callable[[Atom], Atom], x: Atom, other: float) -> Pair:
    """Two factors of a function that grows like exp, so that a small sine can still bring it into range."""
    is_large = (x if function is table.exp else absolute(x)) > math.log(_largest(x)) - 1
    size = function(where(is_large, x * 0.5, x))
    return size, where(is_large, absolute(size) * other, 1)


def exp(x: Atom, y: Atom) -> Pair:
    size, factor = _in_halves(table.exp, x, 1)
    is_lost = ~isfinite(y) & isfinite(x)  # even if the size has underflowed
    along, across = (
        _turned(where(is_lost, math.nan, size), wave(y), factor) for wave in (table.cos, table.sin)
    )
    return where(equal(x, math.inf) & ~isfinite(y), x, along), across


def expm1(x: Atom, y: Atom) -> Pair:
    half = table.sin(y * 0.5)
    return table.expm1(x) * table.cos(y) - 2 * half * half, table.exp(x) * table.sin(y)


def _log_modulus(x: Atom, y: Atom) -> Atom:
    """Near the unit circle, a Newton step makes up for the rounding of the modulus."""
    a, b = absolute(x), absolute(y)
    large, small = table.maximum(a, b), table.minimum(a, b)
    is_huge = large > _largest(x) / 2
    size = hypot(*_either(is_huge, (a * 0.5, b * 0.5), (a, b)))
    excess = ((large - 1) * (large + 1) - (size - 1) * (size + 1) + small * small) * 0.5
    correction = where(is_huge, math.log(2), where(absolute(size - 1) < 2.0**-3, excess, 0))
    return table.log(size) + correction


def log(x: Atom, y: Atom) -> Pair:
    return _log_modulus(x, y), arctan2(y, x)


def power(x: Atom, y: Atom, p: Atom, q: Atom) -> Pair:
    general = exp(*multiply(p, q, *log(x, y)))
    at_zero = where(p > 0, 0, full(x.type, math.nan))
    return _either(
        equal(p, 0) & equal(q, 0), (1, 0), _either(equal(x, 0) & equal(y, 0), (at_zero,) * 2, general)
    )


# ---- Hyperbolic functions and their inverses


def _hyperbolic(first: Callable[[Atom], Atom], second: Callable[[Atom], Atom], x: Atom, y: Atom) -> Pair:
    (along, factor), (across, _) = _in_halves(first, x, 2), _in_halves(second, x, 2)
    real = where(_is_infinite(x) & ~isfinite(y), math.inf, _turned(along, table.cos(y), factor))
    return real, _turned(across, table.sin(y), factor)


def sinh(x: Atom, y: Atom) -> Pair:
    return _hyperbolic(table.sinh, table.cosh, x, y)


def cosh(x: Atom, y: Atom) -> Pair:
    return _hyperbolic(table.cosh, table.sinh, x, y)


def tanh(x: Atom, y: Atom) -> Pair:
    sine, cosine, rise = table.sin(y), table.cos(y), table.sinh(x)
    size = rise * rise + cosine * cosine
    near = where(equal(x, 0), x, rise * table.cosh(x) / size), where(equal(y, 0), y, sine * cosine / size)
    rest = where(_is_infinite(x) & ~isfinite(y), 0, 4 * sine * cosine * table.exp(-2 * absolute(x)))
    return _either(_is_infinite(x) | ((absolute(x) > 20) & isfinite(y)), (copysign(1, x), rest), near)


def _is_far(x: Atom, y: Atom) -> Atom:
    """Where 1 is lost beside the square of the number."""
    bound = 1 / float(np.finfo(x.dtype).eps)
    return (absolute(x) > bound) | (absolute(y) > bound)


def _far_log(x: Atom, y: Atom) -> Atom:
    return table.log(hypot(x * 0.5, y * 0.5)) + math.log(4)


def arcsin(x: Atom, y: Atom) -> Pair:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    near = where(equal(x, 0), x, arctan2(x, a * c - b * d)), table.arcsinh(a * d - b * c)
    return _either(
        _is_far(x, y), (where(equal(x, 0), x, arctan2(x, absolute(y))), copysign(_far_log(x, y), y)), near
    )


def arccos(x: Atom, y: Atom) -> Pair:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    near = where(equal(x, 0), math.pi / 2, 2 * arctan2(a, c)), table.arcsinh(c * b - d * a)
    return _either(_is_far(x, y), (arctan2(absolute(y), x), copysign(_far_log(x, y), -y)), near)


def arccosh(x: Atom, y: Atom) -> Pair:
    angle, size = arccos(x, y)
    return absolute(size), copysign(angle, y)


def arctanh(x: Atom, y: Atom) -> Pair:
    a, size = absolute(x), hypot(x, y)
    gap = hypot(1 - a, y)
    is_at_pole = gap < float(np.finfo(x.dtype).eps)  # where its square may underflow
    along = where(is_at_pole, (math.log(2) - table.log(gap)) * 0.5, table.log1p(4 * a / (gap * gap)) * 0.25)
    near = where(equal(x, 0), x, copysign(along, x)), arctan2(2 * y, (1 - a) * (1 + a) - y * y) * 0.5
    far = (
        where(_is_infinite(size), copysign(0, x), x / size / size),
        where(isnan(y), y, copysign(math.pi / 2, y)),
    )
    return _either(_is_far(x, y), far, near)


def mirrored(odd: Callable[[Atom, Atom], Pair]) -> Callable[[Atom, Atom], Pair]:
    """-i f(iz) for an odd function f that is real on the real axis: sin from sinh, and the like."""

    def formula(x: Atom, y: Atom) -> Pair:
        first, second = odd(y, x)
        return second, first

    return formula

"""Angles and lengths from coordinates: atan, atan2, asin, acos and hypot."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fad.backends.cpu.vector_math import coefficients
from fad.backends.cpu.vector_math.parts import multiply_add, polynomial
from fad.backends.llvm.number import Number, rarely, where

# pi / 4 in two parts. The first is short enough that its multiples up to 4 are exact.
_QUARTER_PI = {
    32: (0.7853982448577881, -8.146034247147327e-08),
    64: (0.7853981633974483, 3.061616997868383e-17),
}


def _angle(octants: Number, t: Number, z: Number, terms: Sequence[float]) -> Number:
    """octants * pi / 4 + t + t z P(z), which is correctly rounded where t is 0."""
    high, low = _QUARTER_PI[t.width]
    return multiply_add(octants, high, t) + multiply_add(t * z, polynomial(z, terms), octants * low)


def _ordered_sizes(x: Number, y: Number) -> tuple[Number, Number, Number]:
    """Whether |y| exceeds |x|, the smaller of the two, and the larger. A NaN stays in one of them."""
    x, y = abs(x), abs(y)
    steep = y > x
    return steep, where(steep, x, y), where(steep, y, x)


def hypot(x: Number, y: Number) -> Number:
    _, small, large = _ordered_sizes(x, y)
    # A power of two near `large` whose inverse is normal too. In this unit the squares are in range.
    limited = large.at_least(2.0 ** (1 - x.bias)).at_most(2.0 ** (x.bias - 1))
    unit = limited.bits() & -(1 << x.fraction_bits)
    inverse = ((2 * x.bias << x.fraction_bits) - unit).as_float()
    a, b = large * inverse, small * inverse
    length = multiply_add(a, a, b * b).intrinsic("sqrt") * unit.as_float()
    return rarely(small.equals(math.inf) | large.equals(math.inf), x.like(math.inf), length)


def atan(x: Number) -> Number:
    """From the nearest of the directions 0, pi / 4 and pi / 2, so that the tangent is at most 1 / 2."""
    size, one = abs(x), x.like(1)
    middle, steep = size > 0.5, size > 2
    rise = where(steep, -one, where(middle, size - 1, size))
    t = rise / where(steep, size, where(middle, size + 1, 1))
    octants = where(steep, x.like(2), where(middle, one, 0))
    return _angle(octants, t, t * t, coefficients.ATAN[x.width]).intrinsic("copysign", x)


def atan2(y: Number, x: Number) -> Number:
    """As `atan` in the first octant, then mirrored in the diagonal and in the y axis."""
    steep, small, large = _ordered_sizes(x, y)
    middle = (small + small > large) | small.equals(math.inf)
    factor = where(large > 1, x.like(0.5), 1)  # keeps the sum finite, and the subnormals whole
    a, b = small * factor, large * factor
    t = where(middle, a - b, small) / where(middle, a + b, large)
    t = rarely(small.equals(large), x.like(0), t)  # two zeros or two infinities
    octants = where(middle, x.like(1), 0)
    for mirrored, total in ((steep, 2), (x.sign_bit() > 0, 4)):
        octants, t = where(mirrored, total - octants, octants), where(mirrored, -t, t)
    return _angle(octants, t, t * t, coefficients.ATAN[x.width]).intrinsic("copysign", y)


def _reduced_sine(x: Number) -> tuple[Number, Number, Number]:
    """Whether |x| > 1 / 2, and t and z for the series: of acos |x| = 2 asin(sqrt z) if so, else of asin |x|."""
    size = abs(x)
    far = size > 0.5
    z = where(far, multiply_add(size, -0.5, 0.5), x * x)
    return far, where(far, z.intrinsic("sqrt") * 2, size), z


def asin(x: Number) -> Number:
    far, t, z = _reduced_sine(x)
    angle = _angle(where(far, x.like(2), 0), where(far, -t, t), z, coefficients.ASIN[x.width])
    return angle.intrinsic("copysign", x)


def acos(x: Number) -> Number:
    far, t, z = _reduced_sine(x)
    t = t.intrinsic("copysign", x)
    octants = where(far, where(x < 0, x.like(4), 0), 2)
    return _angle(octants, where(far, t, -t), z, coefficients.ASIN[x.width])

"""sin, cos and tan."""

from __future__ import annotations

import math

from fad.backends import llvm
from fad.backends.cpu import jit
from fad.backends.cpu.vector_math import coefficients
from fad.backends.cpu.vector_math.exponential import nearest_integer
from fad.backends.cpu.vector_math.parts import from_libm, multiply_add, polynomial
from fad.backends.llvm.number import Number, where

# pi / 2 as a sum: each part is what the earlier ones leave, rounded.
_HALF_PI = {
    32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
# Without a fused multiply-add, parts of 33 bits make the products with n < 2^20 exact.
_HALF_PI_SHORT = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)


def _largest_reducible(x: Number) -> float:
    if x.width == 32:
        return 2.0**17
    return 2.0**40 if jit.target().fused_multiply_add else 2.0**20


def _subtract_quadrants(size: Number, n: Number) -> Number:
    """size - n pi / 2, to full precision even where nearly all of it cancels."""
    fused = jit.target().fused_multiply_add
    if not fused and size.width == 32:
        return _subtract_quadrants(size.to_double(), n.to_double()).to_single()
    for part in _HALF_PI[size.width] if fused else _HALF_PI_SHORT:
        size = multiply_add(n, -part, size)
    return size


def _shifted_sine(size: Number, quadrants: int) -> Number:
    """sin(size + quadrants * pi / 2). The sine and cosine of one argument share all but the last steps."""
    n, quadrant = nearest_integer(size, 2 / math.pi)
    r = _subtract_quadrants(size, n)
    z = r * r
    sine = multiply_add(r * z, polynomial(z, coefficients.SIN[size.width]), r)
    first, *rest = coefficients.COS[size.width]
    cosine = multiply_add(z, multiply_add(z, polynomial(z, rest), first), 1)
    quadrant = quadrant + quadrants
    result = where((quadrant & 1).equals(0), sine, cosine)
    return (result.bits() ^ ((quadrant & 2) << size.width - 2)).as_float()


def _with_huge_arguments(name: str, x: Number, result: Number) -> Number:
    """Takes from the C library the lanes that are too large to reduce here, and only those."""
    b = x.builder
    huge = abs(x) > _largest_reducible(x)
    mended = lambda: [where(huge, from_libm(name, x), result).value]
    return Number(b, *llvm.replaced_if(b, llvm.any_lane(b, huge.value), [result.value], mended))


def sin(x: Number) -> Number:
    return _with_huge_arguments("sin", x, (_shifted_sine(abs(x), 0).bits() ^ x.sign_bit()).as_float())


def cos(x: Number) -> Number:
    return _with_huge_arguments("cos", x, _shifted_sine(abs(x), 1))


def tan(x: Number) -> Number:
    size = abs(x)
    n, quadrant = nearest_integer(size, 2 / math.pi)
    r = _subtract_quadrants(size, n)
    z = r * r
    first, *rest = coefficients.TAN[x.width]
    tangent = multiply_add(r * z, multiply_add(z, polynomial(z, rest), first), r)
    result = where((quadrant & 1).equals(0), tangent, x.like(-1) / tangent)
    return _with_huge_arguments("tan", x, (result.bits() ^ x.sign_bit()).as_float())

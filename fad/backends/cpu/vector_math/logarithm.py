"""The logarithms and the functions built on them: asinh, acosh, atanh and power."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fad.backends.cpu import jit
from fad.backends.cpu.vector_math import coefficients
from fad.backends.cpu.vector_math.exponential import LN2, nearest_integer, power_of_two, scale
from fad.backends.cpu.vector_math.parts import from_libm, multiply_add, polynomial
from fad.backends.llvm.number import Number, rarely, where

_ROOT_HALF_BITS = {32: 0x3F3504F3, 64: 0x3FE6A09E667F3BCD}
_TWO_THIRDS = (2 / 3, 2.0**-53 / 3)  # rounded, and what the rounding lost
# Each in two parts. The first part of log10(2) is short enough that its product with any exponent is exact.
_LOG2_E = {32: (1.4426950216293335, 1.925963033500011e-08), 64: (1.4426950408889634, 2.0355273740931033e-17)}
_LOG10_E = {
    32: (0.4342944920063019, -1.0103049952192578e-08),
    64: (0.4342944819032518, 1.098319650216765e-17),
}
_LOG10_2 = {
    32: (0.30103302001953125, -3.024355464731343e-06),
    64: (0.30102999566395283, 2.8363394551044964e-14),
}


def _exponent(x: Number) -> tuple[Number, Number]:
    """k as a float and k in the exponent field's place, where x / 2^k is between sqrt(1/2) and sqrt(2)."""
    places = x.fraction_bits
    moved = x.bits() - _ROOT_HALF_BITS[x.width]
    # Planting the field in a float's fraction converts it; AVX2 cannot convert from int64.
    planted = ((moved + (x.bias << places)) >> places) | ((x.bias + places) << places)
    return planted.as_float() - (2**places + x.bias), moved & -(1 << places)


def _split_normal(x: Number) -> tuple[Number, Number]:
    """k and m, where x = 2^k m and m is between sqrt(1/2) and sqrt(2)."""
    k, field = _exponent(x)
    return k, (x.bits() - field).as_float()


def _split(x: Number) -> tuple[Number, Number]:
    subnormal = x < 2.0 ** (1 - x.bias)
    k, m = _split_normal(rarely(subnormal, x * 2.0**x.fraction_bits, x))
    return rarely(subnormal, k - x.fraction_bits, k), m


def _log_of_parts(k: Number, f: Number, terms: Sequence[float]) -> Number:
    """log(2^k (1 + f)). With s = f / (2 + f), log(1 + f) is 2 atanh(s), and 2 s is f - s f."""
    high, low = LN2[f.width]
    s = f / (f + 2)
    z = s * s
    correction = multiply_add(s, multiply_add(z, polynomial(z, terms), -f), k * low)
    return multiply_add(k, high, f + correction)


def _with_special_values(x: Number, logarithm: Number) -> Number:
    """`logarithm` where x is positive and finite, and log(x) elsewhere."""
    special = where(x.equals(0), x.like(-math.inf), where(x < 0, x.like(math.nan), x))
    # Zero wraps round, so one unsigned comparison finds all four kinds of special value.
    return rarely(x.bits() - 1 > x.like(math.inf).bits() - 2, special, logarithm)


def log(x: Number) -> Number:
    k, m = _split(x)
    return _with_special_values(x, _log_of_parts(k, m - 1, coefficients.LOG[x.width]))


def _scaled_log(m: Number, factor: tuple[float, float], addend: Number | float) -> Number:
    """log(m) * factor + addend, for m from `_split`, a factor in two parts and a small addend."""
    high, low = factor
    f = m - 1
    s = f / (f + 2)
    z = s * s
    correction = s * multiply_add(z, polynomial(z, coefficients.LOG[m.width]), -f)
    return multiply_add(f, high, multiply_add(correction, high, multiply_add(f, low, addend)))


def log2(x: Number) -> Number:
    k, m = _split(x)
    return _with_special_values(x, k + _scaled_log(m, _LOG2_E[x.width], 0))


def log10(x: Number) -> Number:
    k, m = _split(x)
    high, low = _LOG10_2[x.width]
    return _with_special_values(x, multiply_add(k, high, _scaled_log(m, _LOG10_E[x.width], k * low)))


def log1p(x: Number, doubled: Number | None = None) -> Number:
    """log(1 + x), or log(2 (1 + x)) in the lanes where `doubled` is true."""
    rounded = x + 1
    k, field = _exponent(rounded)
    # f = x / 2^k + (1 / 2^k - 1) keeps the bits that 1 + x lost. 4 / 2^k is normal for every k.
    four_scaled = (x.like(4).bits() - field).as_float()
    f = (x.bits() - field).as_float() + multiply_add(four_scaled, 0.25, -1)
    if doubled is not None:
        k = rarely(doubled, k + 1, k)
    logarithm = _log_of_parts(k, f, coefficients.LOG[x.width])
    return _with_special_values(rounded, logarithm.intrinsic("copysign", x))


def _log_of_sum_with_root(size: Number, excess: Number) -> Number:
    """log(1 + excess), where that is log(size + sqrt(size^2 +- 1)). Huge sizes need no square."""
    huge = size > 2.0 ** (size.fraction_bits + 4)
    return log1p(rarely(huge, size, excess), doubled=huge)


def asinh(x: Number) -> Number:
    size, z = abs(x), x * x
    excess = size + z / ((z + 1).intrinsic("sqrt") + 1)
    return _log_of_sum_with_root(size, excess).intrinsic("copysign", x)


def acosh(x: Number) -> Number:
    t = x - 1
    excess = t + multiply_add(t, t, t + t).intrinsic("sqrt")
    return rarely(x < 1, x.like(math.nan), _log_of_sum_with_root(x, excess))


def atanh(x: Number) -> Number:
    size = abs(x)
    ratio = size + x * x / (1 - size)  # size / (1 - size), with the roundings in the smaller term
    return rarely(size > 1, x.like(math.nan), (log1p(ratio + ratio) * 0.5).intrinsic("copysign", x))


def _single_power(size: Number, y: Number) -> Number:
    """In float64, since the exponential multiplies the logarithm's error by up to 100."""
    size, y = size.to_double(), y.to_double()
    k, m = _split_normal(size)
    logarithm = _with_special_values(size, _log_of_parts(k, m - 1, coefficients.LOG_FOR_SINGLE_POWER[64]))
    exponent = (y * logarithm).at_least(-110).at_most(110)
    n, biased = nearest_integer(exponent, 1 / math.log(2), y.bias)
    r = multiply_add(n, -math.log(2), exponent)
    return (
        multiply_add(r * r, polynomial(r, coefficients.EXP[32]), r + 1) * power_of_two(biased)
    ).to_single()


def _exact_product(x: Number, y: Number) -> tuple[Number, Number]:
    product = x * y
    return product, multiply_add(x, y, -product)


def _exact_sum(larger: Number, smaller: Number) -> tuple[Number, Number]:
    total = larger + smaller
    return total, smaller - (total - larger)


def _extended_log(x: Number) -> tuple[Number, Number]:
    """log(x) to about 65 bits, as a sum of two floats. A name ending in _low is such a second part."""
    k, m = _split(x)
    f = m - 1
    divisor, divisor_low = _exact_sum(x.like(2), f)
    inverse = x.like(1) / divisor
    s = f * inverse
    s_low = multiply_add(-s, divisor_low, multiply_add(-s, divisor, f)) * inverse

    z, z_low = _exact_product(s, s)
    cube, cube_low = _exact_product(z, s)
    rest = polynomial(z, coefficients.LOG_FOR_DOUBLE_POWER[64])
    factor = multiply_add(z, rest, _TWO_THIRDS[0])
    factor_low = multiply_add(z, rest, _TWO_THIRDS[0] - factor) + _TWO_THIRDS[1]
    tail, tail_low = _exact_product(cube, factor)
    tail_low = multiply_add(
        multiply_add(z_low, s, cube_low), factor, multiply_add(cube, factor_low, tail_low)
    )

    head, head_low = _exact_sum(k * LN2[64][0], s + s)
    total, total_low = _exact_sum(head, tail)
    slope = multiply_add(z, z, z) + 1  # of atanh at s
    low = multiply_add(s_low + s_low, slope, multiply_add(k, LN2[64][1], head_low))
    return total, low + (tail_low + total_low)


def _double_power(size: Number, y: Number) -> Number:
    """Within half an ulp before the last rounding, so that a result that can be exact is."""
    logarithm, logarithm_low = _extended_log(size)
    exponent, exponent_low = _exact_product(y, _with_special_values(size, logarithm))
    exponent_low = where(abs(exponent) < 750, multiply_add(y, logarithm_low, exponent_low), 0)
    exponent = exponent.at_least(-750).at_most(750)

    n, twice_biased = nearest_integer(exponent, 1 / math.log(2), 2 * y.bias)
    r_high, r_low = multiply_add(n, -LN2[64][0], exponent), multiply_add(n, -LN2[64][1], exponent_low)
    r = r_high + r_low
    head, head_low = _exact_sum(y.like(1), r_high)
    return scale(
        head + multiply_add(r * r, polynomial(r, coefficients.EXP[64]), head_low + r_low), twice_biased
    )


def power(x: Number, y: Number) -> Number:
    if x.width == 64 and not jit.target().fused_multiply_add:
        return from_libm("pow", x, y)  # exact products would cost more than the call
    size = abs(x)
    result = (_single_power if x.width == 32 else _double_power)(size, y)
    result = rarely(size.equals(1) | y.equals(0), x.like(1), result)
    whole, half = y.intrinsic("trunc").equals(y), y * 0.5
    odd = whole & ~half.intrinsic("trunc").equals(half)
    result = where(odd, result.intrinsic("copysign", x), result)
    return rarely((x < 0) & (x > -math.inf) & ~whole, x.like(math.nan), result)

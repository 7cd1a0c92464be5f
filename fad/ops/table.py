"""The table of elementwise operations: one row each, with its derivatives.

In a derivative, `y` is the result. Rules are written to keep their relative accuracy in the tails,
and use `times` wherever a factor may be 0 while another is infinite.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fad.ops.elementwise import cast, row, times, where
from fad.tape import INDEX, Atom, Type, full

LIBRARY = 60  # the weight of a C library call, made lane by lane


def _is_neutral_zero(x: Atom, sign: float) -> bool:
    """Adding +0.0 is not quite nothing: it turns -0.0 into +0.0."""
    return x.fill == 0 and (
        not x.is_inexact
        or all(math.copysign(1, part) == sign for part in (x.fill.real, x.fill.imag)[: 1 + x.is_complex])
    )


def _add_shortcut(a: Atom, b: Atom) -> Atom | None:
    if b.op is negative:
        return a - b.operands[0]
    return a if _is_neutral_zero(b, -1) else b if _is_neutral_zero(a, -1) else None


def _multiply_shortcut(a: Atom, b: Atom) -> Atom | None:
    for x, other in ((a, b), (b, a)):
        if x.fill in (1, -1):
            return other if x.fill == 1 else -other
    return _without_root(a) if a is b else None


def _without_root(x: Atom) -> Atom | None:
    """The square of a norm or a modulus, which is smooth at 0."""
    if x.op is modulus:
        return square(x.operands[0]) + square(x.operands[1])
    return x.operands[0] if x.op is length else None


def _divide_shortcut(a: Atom, b: Atom) -> Atom | None:
    exponent = b.operands[1].fill if b.op is power else None
    # With a numerator below 1, the negative power could overflow where the quotient does not.
    if exponent and exponent > 2 and a.fill and 1 <= abs(a.fill) < 2.0**20:
        return a * b.operands[0] ** -exponent  # all such powers, and their derivatives, share one division
    exact = b.fill and abs(math.frexp(b.fill)[0]) == 0.5 and 2.0**-100 < abs(b.fill) < 2.0**100
    return a * (1 / b.fill) if exact else None


def _logical_shortcut(neutral: bool) -> Any:
    def shortcut(a: Atom, b: Atom) -> Atom | None:
        for x, other in ((a, b), (b, a)):
            if isinstance(x.fill, bool):
                return other if x.fill == neutral else x
        return a if a is b else None

    return shortcut


# ---- Arithmetic

add = row("add", lambda y, a, b: 1, lambda y, a, b: 1, shortcut=_add_shortcut, takes_complex=True)
subtract = row(
    "subtract",
    lambda y, a, b: 1,
    lambda y, a, b: -1,
    shortcut=lambda a, b: a if _is_neutral_zero(b, 1) else None,
    takes_complex=True,
)
multiply = row("multiply", lambda y, a, b: b, lambda y, a, b: a, shortcut=_multiply_shortcut)
divide = row(
    "divide", lambda y, a, b: 1 / b, lambda y, a, b: -times(y, 1 / b), weight=6, shortcut=_divide_shortcut
)
negative: Any = row(
    "negative",
    lambda y, x: -1,
    shortcut=lambda x: x.operands[0] if x.op is negative else None,
    takes_complex=True,
)
square = row(
    "square",
    lambda y, x: 2 * x,
    expansion=lambda x: x * x,
    shortcut=_without_root,
)
# The square root of a sum of squares, with slope 0 at 0.
length: Any = row(
    "length", lambda y, x: where(equal(y, 0), 0, 0.5 / y), function=np.sqrt, native="sqrt", weight=8
)
sqrt = row("sqrt", lambda y, x: 0.5 / y, weight=8)
absolute: Any = row(
    "absolute",
    lambda y, x: sign(x),
    shortcut=lambda x: absolute(x.operands[0]) if x.op is negative and x.dtype.kind != "u" else None,
)
copysign: Any = row("copysign", lambda y, a, b: sign(a) * copysign(1, b), None)


def _sign(x: Atom) -> Atom:
    steps = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return where(isnan(x), x, steps) if x.is_float else steps


def _share(a: Atom, b: Atom) -> Atom:
    """1 where a is the greater. Ties share equally."""
    return where(a > b, 1, where(equal(a, b), full(a.type, 0.5), 0))


sign: Any = row("sign", weight=4, expansion=_sign)
maximum = row("maximum", lambda y, a, b: _share(a, b), lambda y, a, b: _share(b, a), weight=2)
minimum = row("minimum", lambda y, a, b: _share(b, a), lambda y, a, b: _share(a, b), weight=2)

# ---- Comparisons and bits

less = row("less", is_test=True)
less_equal = row("less_equal", is_test=True)
equal: Any = row("equal", is_test=True)
not_equal = row("not_equal", is_test=True)
isnan = row("isnan", is_test=True, expansion=lambda x: not_equal(x, x))
isfinite = row(
    "isfinite", is_test=True, expansion=lambda x: absolute(x) < math.inf if x.is_float else equal(x, x)
)
signbit = row("signbit", is_test=True, expansion=lambda x: copysign(1, x) < 0)
bitwise_and = row("bitwise_and", shortcut=_logical_shortcut(True))
bitwise_or = row("bitwise_or", shortcut=_logical_shortcut(False))
bitwise_xor = row("bitwise_xor")
invert: Any = row("invert", shortcut=lambda x: x.operands[0] if x.op is invert else None)
left_shift = row("left_shift")
right_shift = row("right_shift")

# ---- Rounding and remainders

floor = row("floor")
ceil = row("ceil")
trunc = row("trunc")
rint = row("rint")
nextafter = row("nextafter", lambda y, a, b: 1, None, weight=LIBRARY)


def _rounds_the_other_way(a: Atom, b: Atom) -> Atom:
    """Where rounding a / b down differs from rounding it towards zero."""
    rest = fmod(a, b)
    return not_equal(rest, 0) & not_equal(rest < 0, b < 0)


def _is_index_arithmetic(a: Atom, b: Atom) -> bool:
    return a.type == Type((), INDEX) and b.fill is not None and 0 < b.fill < 2**31


def _remainder(a: Atom, b: Atom) -> Atom:
    if _is_index_arithmetic(a, b):
        return _index_remainder(a, b)
    rest = where(_rounds_the_other_way(a, b), fmod(a, b) + b, fmod(a, b))
    return copysign(rest, b) if a.is_float else rest


def _floor_divide(a: Atom, b: Atom) -> Atom:
    if _is_index_arithmetic(a, b):
        return _index_quotient(a, b)
    correction = cast(_rounds_the_other_way(a, b), a.dtype)
    if not a.is_float:
        return _exact_quotient(a - fmod(a, b), b) - correction
    whole = rint((a - fmod(a, b)) / b - correction)
    return where(equal(b, 0), a / b, where(equal(whole, 0), copysign(0, a / b), whole))


_exact_quotient = row("exact_quotient", function=np.floor_divide, native="divide", weight=20)
# These two become terms of an index, whose range may do away with them.
_index_remainder = row("index_remainder", function=np.remainder, weight=4)
_index_quotient = row("index_quotient", function=np.floor_divide, weight=4)
fmod = row("fmod", lambda y, a, b: 1, lambda y, a, b: -rint((a - y) / b), weight=LIBRARY)
floor_divide = row("floor_divide", weight=LIBRARY, expansion=_floor_divide)
remainder = row(
    "remainder", lambda y, a, b: 1, lambda y, a, b: -floor_divide(a, b), weight=LIBRARY, expansion=_remainder
)

# ---- Powers, exponentials and logarithms


def repeated_product(x: Atom, exponent: int) -> Atom:
    if exponent <= 1:
        return x if exponent else full(x.type, 1)
    half = repeated_product(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _integer_power(x: Atom, exponent: Atom) -> Atom:
    result: Atom = full(x.type, 1)
    for bit in range(8 * x.dtype.itemsize):
        result = where(not_equal(right_shift(exponent, bit) & 1, 0), result * x, result)
        x = x * x
    return result


def _power(x: Atom, exponent: Atom) -> Atom | None:
    """Small whole and half powers as products, which are many times faster than `pow`."""
    known = exponent.fill
    if not x.is_float:
        return _integer_power(x, exponent) if known is None else repeated_product(x, known)
    if known is None or not abs(known) <= 16 or 2 * known != round(2 * known):
        return None
    if known < 0 and known == int(known):
        return repeated_product(1 / x, int(-known))
    if known == 0.5:  # NumPy takes the square root too, which differs from pow at -0 and -inf
        return sqrt(x)
    result = repeated_product(x, int(abs(known)))
    if known != int(known):  # pow gives +0 and +inf at -0 and -inf, where the square root would not
        result = where(equal(x, -math.inf), math.inf, absolute(result * sqrt(x)))
    return 1 / result if known < 0 else result


def _power_shortcut(x: Atom, exponent: Atom) -> Atom | None:
    match exponent.fill:
        case 0:
            return full(x.type, 1)
        case 1:
            return x
        case 2:
            return square(x)
    return None


def _safe_power(x: Any, exponent: Any) -> Any:
    """NumPy refuses a negative integer exponent. A check before this equation reports that."""
    return np.power(x, exponent if x.dtype.kind == "f" else np.maximum(exponent, 0))


power: Any = row(
    "power",
    lambda y, x, n: times(x ** (n - 1), n),
    lambda y, x, n: times(y, log(x)),
    function=_safe_power,
    weight=50,
    expansion=_power,
    shortcut=_power_shortcut,
)
exp = row("exp", lambda y, x: y, weight=16)
expm1 = row("expm1", lambda y, x: exp(x), weight=20)
exp2 = row("exp2", lambda y, x: y * math.log(2), weight=50, expansion=lambda x: power(2, x))
log: Any = row("log", lambda y, x: 1 / x, weight=24)
log1p = row("log1p", lambda y, x: 1 / (1 + x), weight=28)
log2 = row("log2", lambda y, x: (1 / math.log(2)) / x, weight=26)
log10 = row("log10", lambda y, x: (1 / math.log(10)) / x, weight=26)
cbrt = row("cbrt", lambda y, x: 1 / (3 * y * y), weight=LIBRARY)


def _cosine(side: Atom, length: Atom) -> Atom:
    """side / length for a vector of that length: 0 at the origin, and the limit for an infinite side."""
    return where(equal(absolute(side), math.inf), sign(side), side / where(equal(length, 0), 1, length))


hypot = row("hypot", lambda y, a, b: _cosine(a, y), lambda y, a, b: _cosine(b, y), weight=20)
modulus: Any = row(
    "modulus", *hypot.partials, function=np.hypot, native="hypot", weight=20
)  # of complex parts


def _sigmoid_values(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, x.dtype.type(1)) * (1 / (1 + small))


def _sigmoid(x: Atom) -> Atom:
    small = exp(-absolute(x))
    return where(x < 0, small, 1) * (1 / (1 + small))


def _bell(x: Atom) -> Atom:
    small = exp(-absolute(x))  # shared with the sigmoid, as is the reciprocal
    return small * square(1 / (1 + small))


def _gap(a: Atom, b: Atom) -> Atom:
    """a - b, and 0 for equal infinities."""
    return where(equal(a, b) & ~isfinite(a), 0, a - b)


# The sigmoid's slope. As a product of two sigmoids, its own slope would cancel near 0.
bell = row(
    "bell",
    lambda y, x: -y * tanh(x / 2),
    function=lambda x: _sigmoid_values(x) * _sigmoid_values(-x),
    weight=24,
    expansion=_bell,
)
sigmoid: Any = row("sigmoid", lambda y, x: bell(x), function=_sigmoid_values, weight=24, expansion=_sigmoid)
logaddexp = row(
    "logaddexp",
    lambda y, a, b: sigmoid(_gap(a, b)),
    lambda y, a, b: sigmoid(-_gap(a, b)),
    weight=48,
    expansion=lambda a, b: maximum(a, b) + log1p(exp(-absolute(_gap(a, b)))),
)
logaddexp2 = row(
    "logaddexp2",
    lambda y, a, b: sigmoid(_gap(a, b) * math.log(2)),
    lambda y, a, b: sigmoid(-(_gap(a, b) * math.log(2))),
    weight=80,
    expansion=lambda a, b: maximum(a, b) + log1p(exp2(-absolute(_gap(a, b)))) / math.log(2),
)

# ---- Trigonometric and hyperbolic functions

sin: Any = row("sin", lambda y, x: cos(x), weight=24)
cos: Any = row("cos", lambda y, x: -sin(x), weight=24)
tan = row("tan", lambda y, x: 1 + y * y, weight=32)
arcsin = row("arcsin", lambda y, x: 1 / sqrt((1 - x) * (1 + x)), native="asin", weight=28)
arccos = row("arccos", lambda y, x: -1 / sqrt((1 - x) * (1 + x)), native="acos", weight=28)
arctan = row("arctan", lambda y, x: 1 / (1 + x * x), native="atan", weight=28)
arctan2 = row(
    "arctan2",
    lambda y, a, b: times(_cosine(b, hypot(a, b)), 1 / hypot(a, b)),
    lambda y, a, b: -times(_cosine(a, hypot(a, b)), 1 / hypot(a, b)),
    native="atan2",
    weight=36,
)
sinh: Any = row("sinh", lambda y, x: cosh(x), weight=28)
cosh: Any = row("cosh", lambda y, x: sinh(x), weight=24)
tanh: Any = row("tanh", lambda y, x: 4 * bell(2 * x), weight=28)
arcsinh = row("arcsinh", lambda y, x: 1 / hypot(x, 1), native="asinh", weight=44)
arccosh = row("arccosh", lambda y, x: 1 / (sqrt(x - 1) * sqrt(x + 1)), native="acosh", weight=40)
arctanh = row("arctanh", lambda y, x: 1 / ((1 - x) * (1 + x)), native="atanh", weight=36)

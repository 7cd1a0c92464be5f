"""The rows of the elementwise table for special functions, with values and derivatives accurate in the tails.

Most are expansions without branches, so they run in vector lanes. The interpreter takes its values
from SciPy wherever SciPy has the function. A family, such as `polygamma`, makes each row on first use.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from fad.ops.elementwise import Elementwise, Partial, cast, row, times, where
from fad.ops.formula import in_double, interpret, polynomial
from fad.ops.table import (
    LIBRARY,
    absolute,
    copysign,
    cos,
    equal,
    exp,
    floor,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    rint,
    sign,
    sin,
    sqrt,
)
from fad.tape import FLOAT, Atom

ROOT_PI, ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...


def _scipy(name: str, *first: Any) -> Callable[..., Any]:
    """A function of scipy.special, which is imported only if the interpreter calls it."""
    return lambda *arrays: getattr(importlib.import_module("scipy.special"), name)(*first, *arrays)


def _expanded(
    name: str, formula: Callable[..., Atom], weight: int, *partials: Partial, function: Any = None
) -> Elementwise:
    expansion = in_double(formula)
    function = function or functools.partial(interpret, expansion)
    return row(name, *partials, function=function, weight=weight, expansion=expansion)


def parity(whole: Atom) -> Atom:
    """(-1) to that power."""
    return 1 - 2 * (whole - 2 * floor(whole / 2))


def sin_pi(x: Atom) -> Atom:
    """sin(pi x), with its zeros where they belong."""
    whole = rint(x)
    return parity(whole) * sin(math.pi * (x - whole))


# ---- The error function and the normal distribution

# (1 + x) erfcx(x) for x >= 0, in powers of (x - 4) / (x + 4): mpmath's chebyfit, with an error of 2e-17.
_ERFCX = (
    0.6849972881253069, -0.19934458280036707, 0.11704966551043729, -0.04808038122131105,
    0.00396205568153792, 0.01531250967943715, -0.017515654651132945, 0.012161784750626176,
    -0.006068735175763967, 0.002116421605924273, -0.000389767731290987, -6.013689379154756e-05,
    6.403359481986838e-05, -1.3150711099423698e-05, -4.140437603595678e-06, 2.6493155589614795e-06,
    7.222630554402397e-09, -3.628211027924178e-07, 4.7980427641007433e-08, 4.574072511361118e-08,
    -9.191098965074384e-09, -5.273176261318702e-09, 8.456083865470406e-10, 4.0245461384551774e-10,
)  # fmt: skip


def _scaled_tail(x: Atom) -> Atom:
    """erfcx(|x|)."""
    size = absolute(x)
    return polynomial(1 - 8 / (size + 4), _ERFCX) / (size + 1)


def _exp_square(x: Atom, factor: float) -> Atom:
    """exp(factor * x * x), without the error that rounding the square would bring."""
    size = minimum(absolute(x), 40)
    head = cast(cast(size, np.dtype(np.float32)), FLOAT)  # its square is exact
    rest = factor * ((size - head) * (size + head))
    return exp(factor * (head * head)) * polynomial(rest, (1, 1, 1 / 2, 1 / 6))


def _erfc(x: Atom) -> Atom:
    tail = _scaled_tail(x) * _exp_square(x, -1)
    return where(x < 0, 2 - tail, tail)


def _erfcx(x: Atom) -> Atom:
    return where(x < 0, 2 * _exp_square(x, 1) - _scaled_tail(x), _scaled_tail(x))


def _erfcx_derivative(order: int, x: Atom) -> Atom:
    """By a recurrence, and by the asymptotic series where that would cancel."""
    before: Any = -1 / ROOT_PI
    near = erfcx(x)
    for n in range(order):
        before, near = near, 2 * x * near + 2 * max(n, 1) * before
    terms = [
        (-1) ** (k + order) * math.factorial(2 * k + order) / (math.factorial(k) * 4**k * ROOT_PI)
        for k in range(20)
    ]
    inverse = 1 / x
    return where(x > 8, polynomial(inverse * inverse, terms) * inverse ** (order + 1), near)


@functools.cache
def _erfcx_slope(order: int) -> Elementwise:
    formula = functools.partial(_erfcx_derivative, order)
    return _expanded(f"erfcx{order}", formula, 130, lambda y, x: _erfcx_slope(order + 1)(x))


def _normal_tail(x: Atom) -> Atom:
    """ndtr(-|x|)."""
    return 0.5 * _scaled_tail(x * (1 / ROOT_2)) * _exp_square(x, -0.5)


def _log_ndtr(x: Atom) -> Atom:
    return where(x < 0, log(0.5 * _scaled_tail(x * (1 / ROOT_2))) - 0.5 * x * x, log1p(-_normal_tail(x)))


def _hazard(x: Atom) -> Atom:
    """The normal density over ndtr: the derivative of log_ndtr."""
    above = _exp_square(x, -0.5) * (1 / (ROOT_2 * ROOT_PI))
    below = where(x < 0, 0.5 * _scaled_tail(x * (1 / ROOT_2)), 1 - _normal_tail(x))
    return where(x < 0, 1 / (ROOT_2 * ROOT_PI), above) / below


def _hazard_slope(y: Atom, x: Atom) -> Atom:
    z = where(x < 0, x * (-1 / ROOT_2), 0)
    return times(y, where(x < 0, _erfcx_slope(1)(z) / (ROOT_2 * erfcx(z)), -(x + y)))


def _inverse_error(y: Atom, rest: Atom) -> Atom:
    """The x >= 0 with erf(x) = y and erfc(x) = rest: Winitzki's estimate, then Newton's method."""
    level = log(rest * (1 + y))
    middle = 2 / (math.pi * 0.147) + level / 2
    x = sqrt(maximum(sqrt(middle * middle - level / 0.147) - middle, 0))
    x = where(y < 0.01, y * (ROOT_PI / 2), x)
    for _ in range(3):
        scaled = _scaled_tail(x)
        outer = (log(scaled) - x * x - log(rest)) * scaled
        x = x + (ROOT_PI / 2) * where(y < 0.5, (y - erf(x)) * exp(x * x), outer)
    return where(equal(rest, 0), math.inf, x)


def _erfinv(y: Atom) -> Atom:
    return copysign(_inverse_error(absolute(y), 1 - absolute(y)), y)


def _erfcinv(y: Atom) -> Atom:
    return copysign(_inverse_error(absolute(1 - y), minimum(y, 2 - y)), 1 - y)


def _bell(x: Atom) -> Atom:
    return (2 / ROOT_PI) * exp(-(x * x))


erf = row("erf", lambda y, x: _bell(x), function=_scipy("erf"), weight=40)
erfc = _expanded("erfc", _erfc, 90, lambda y, x: -_bell(x), function=_scipy("erfc"))
erfcx: Any = _expanded("erfcx", _erfcx, 90, lambda y, x: _erfcx_slope(1)(x), function=_scipy("erfcx"))
erfinv = _expanded("erfinv", _erfinv, 500, lambda y, x: 1 / _bell(y), function=_scipy("erfinv"))
erfcinv = _expanded("erfcinv", _erfcinv, 500, lambda y, x: -1 / _bell(y), function=_scipy("erfcinv"))
ndtr = _expanded(
    "ndtr",
    lambda x: where(x < 0, _normal_tail(x), 1 - _normal_tail(x)),
    90,
    lambda y, x: exp(-0.5 * (x * x)) * (1 / (ROOT_2 * ROOT_PI)),
    function=_scipy("ndtr"),
)
hazard = _expanded("normal_hazard", _hazard, 100, _hazard_slope)
log_ndtr = _expanded("log_ndtr", _log_ndtr, 140, lambda y, x: hazard(x), function=_scipy("log_ndtr"))

# ---- The gamma function


def _polygamma_of_positive(order: int, x: Atom) -> Atom:
    """The asymptotic series, after steps of the recurrence that bring a small x into its range."""
    count = 10 + 2 * order
    is_small = x < count
    z = where(is_small, x + count, x)
    inverse = 1 / z
    terms = [
        b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)
    ]
    series = inverse * (math.factorial(order) / 2 + inverse * polynomial(inverse * inverse, terms))
    steps: Any = 0
    if order == 0:
        for k in reversed(range(count // 2)):  # in pairs, which halves the divisions
            steps = steps + 1 / ((x + k if k else x) * (x + (count - 1 - k)))  # x + 0 would lose -0.0
        return log(z) - series - where(is_small, steps * (2 * x + (count - 1)), 0)
    for k in reversed(range(count)):
        steps = steps + (x + k) ** -(order + 1)
    far = (math.factorial(order - 1) + series) * inverse**order
    return (-1) ** (order + 1) * (far + where(is_small, math.factorial(order) * steps, 0))


def _polygamma(order: int, x: Atom) -> Atom:
    positive = _polygamma_of_positive(order, where(x < 0, 1 - x, x))
    angle = math.pi * (x - rint(x))
    mirror: Any = Polynomial([0, math.pi])  # the derivatives of pi cot(pi x) are polynomials in the cotangent
    for _ in range(order):
        mirror = mirror.deriv() * Polynomial([-math.pi, 0, -math.pi])
    reflected = (-1) ** order * positive - polynomial(cos(angle) / sin(angle), mirror.coef.tolist())
    pole = (-1) ** (order + 1) * math.inf if order else math.nan
    return where(x < 0, where(equal(x, floor(x)), pole, reflected), positive)


@functools.cache
def polygamma(order: int) -> Elementwise:
    return _expanded(
        f"polygamma{order}",
        functools.partial(_polygamma, order),
        150,
        lambda y, x: polygamma(order + 1)(x),
        function=_scipy("polygamma", order) if order else _scipy("digamma"),
    )


digamma = polygamma(0)
gamma = row("gamma", lambda y, x: y * digamma(x), function=_scipy("gamma"), native="tgamma", weight=LIBRARY)
gammaln = row("gammaln", lambda y, x: digamma(x), function=_scipy("gammaln"), native="lgamma", weight=LIBRARY)

# ---- Logarithms


def _logit(p: Atom) -> Atom:
    is_central = absolute(p - 0.5) < 0.25
    return where(is_central, log1p((2 * p - 1) / (1 - p)), log(p / (1 - p)))


def _times_logarithm(name: str, logarithm: Elementwise, offset: int) -> Elementwise:
    """x * logarithm(y), which is 0 wherever x is."""
    return row(
        name,
        lambda out, x, y: logarithm(y),
        lambda out, x, y: times(x, 1 / (y + offset if offset else y)),
        function=_scipy(name),
        weight=30,
        expansion=lambda x, y: where(equal(x, 0) & ~isnan(y), 0, x * logarithm(y)),
    )


logit = _expanded("logit", _logit, 70, lambda y, p: 1 / (p * (1 - p)), function=_scipy("logit"))
xlogy = _times_logarithm("xlogy", log, 0)
xlog1py = _times_logarithm("xlog1py", log1p, 1)

# ---- Modified Bessel functions of the first kind and of whole order


def _bessel(order: int, is_scaled: bool, x: Atom) -> Atom:
    """The power series up to 20 and the asymptotic one beyond; `is_scaled` divides by exp(|x|)."""
    size = absolute(x)
    rising = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    near = polynomial(size * size / 4, rising) * (size / 2) ** order
    falling = [1.0]
    for k in range(1, 28):
        falling.append(falling[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = polynomial(1 / size, falling) / sqrt(2 * math.pi * size)
    near, far = (near * exp(-size), far) if is_scaled else (near, exp(size) * far)
    value = where(size < 20, near, far)
    return copysign(value, x) if order % 2 else value


@functools.cache
def bessel(order: int, is_scaled: bool) -> Elementwise:
    def slope(y: Atom, x: Atom) -> Atom:
        mean = (bessel(abs(order - 1), is_scaled)(x) + bessel(order + 1, is_scaled)(x)) / 2
        return mean - sign(x) * y if is_scaled else mean

    name = f"i{order}e" if is_scaled else f"i{order}"
    formula = functools.partial(_bessel, order, is_scaled)
    return _expanded(f"bessel_{name}", formula, 160, slope, function=_scipy(name) if order < 2 else None)


# ---- Composites that keep their accuracy where a difference of gammaln would not


def stirling_rest(x: Atom) -> Atom:
    """gammaln(x) - (x - 1/2) log(x) + x - log(2 pi) / 2, for x >= 10."""
    inverse = 1 / x
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    return inverse * polynomial(inverse * inverse, terms)


def log_rising(x: Atom, m: Atom) -> Atom:
    """gammaln(x + m) - gammaln(x)."""
    is_large = (x >= 10) & (x + m >= 10) & (x < math.inf)
    big, step = where(is_large, x, 10), where(is_large, m, 0)
    leading = (big - 0.5) * log1p(step / big) - step + step * log(big + step)
    large = leading + (stirling_rest(big + step) - stirling_rest(big))
    return where(is_large, large, gammaln(x + m) - gammaln(x))


def betaln(a: Atom, b: Atom) -> Atom:
    # Sorted with `where`: maximum and minimum would lose second derivatives at a == b.
    small, large = where(a < b, a, b), where(a < b, b, a)
    value = where(equal(large, math.inf), -small * large, gammaln(small) - log_rising(large, small))
    return where(equal(a, 0) | equal(b, 0), math.inf, value)

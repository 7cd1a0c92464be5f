"""The error, gamma and logarithmic functions of scipy.special, and its normalised exponentials."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from fad import ops
from fad.errors import ArgumentError, UnsupportedError
from fad.numpy.protocol.core import as_floats, axis_numbers, common_shape, doubles, kept_shape, promoted
from fad.numpy.protocol.registry import implements
from fad.numpy.scipy.special.holomorphic import complex_loggamma
from fad.numpy.scipy.special.registry import define_ufunc, traced_call
from fad.ops import softmax as normalised
from fad.ops import special, table, where
from fad.ops.elementwise import strong_multiply
from fad.ops.formula import in_double, polynomial
from fad.ops.movement import StopGradient
from fad.ops.special import betaln, gamma, gammaln, log_rising, parity, sin_pi
from fad.ops.table import equal, exp, isnan, log
from fad.tape import FLOAT, Atom, full
from fad.trace.lifting import Array
from fad.trace.trace import require
from fad.trace.tracer import REWRITE


def _real(x: Atom) -> Atom:
    return x if x.is_float else ops.cast(x, FLOAT)


def _is_pole(x: Atom) -> Atom:
    return (x <= 0) & equal(x, table.floor(x))


def _gamma_sign(x: Atom) -> Atom:
    is_odd = equal(table.floor(x / 2) * 2 + 1, table.floor(x))
    sign = where(((x < 0) & is_odd) | (equal(x, 0) & table.signbit(x)), -1, full(x.type, 1))
    return where(isnan(x) | (_is_pole(x) & (x < 0)), math.nan, sign)


def _rgamma(x: Atom) -> Atom:
    """Reflected on the left, so that it has its slope at its zeros."""
    left, right = where(x < 0.5, x, 0), where(x < 0.5, 1, x)
    reflected = where(equal(x, -math.inf), 0, strong_multiply(sin_pi(left), gamma(1 - left)) / math.pi)
    return where(x < 0.5, reflected, 1 / gamma(right))


def _log_beta_and_sign(a: Atom, b: Atom) -> tuple[Atom, Atom]:
    """At a pole, SciPy takes the limit with the other argument fixed: B(a, n) = (-1)^n B(1 - a - n, n) for whole n."""
    pole, n = where(_is_pole(a), a, b), where(_is_pole(a), b, a)
    is_reflected = _is_pole(pole) & equal(n, table.floor(n)) & (pole + n < 1) & table.isfinite(pole + n)
    # A step in n leaves that limit for the pole itself, so the slope by n is not finite.
    steep = table.sqrt(where(is_reflected, n - StopGradient()(n), 0))
    size = betaln(where(is_reflected, 1 - pole - n, a), where(is_reflected, n, b)) + steep
    is_infinite = where(is_reflected, n <= 0, _is_pole(pole))
    sign = _gamma_sign(a) * _gamma_sign(b) * _gamma_sign(a + b)
    sign = where(is_reflected, parity(n), where(isnan(sign) | is_infinite, 1, sign))
    return where(is_infinite, math.inf, size), sign


def _beta(a: Atom, b: Atom) -> Atom:
    size, sign = _log_beta_and_sign(a, b)
    return sign * exp(size)


def _beta_through_zeros(a: Atom, b: Atom) -> Atom:
    """Where only a + b is a pole, the reflection formula gives the zero its slope."""
    is_zero = _is_pole(a + b) & ~_is_pole(a) & ~_is_pole(b) & table.isfinite(a + b)
    x, y = where(is_zero, a, -0.5), where(is_zero, b, -0.5)
    size = _gamma_sign(x) * _gamma_sign(y) * exp(gammaln(x) + gammaln(y) + gammaln(1 - x - y))
    return where(is_zero, strong_multiply(sin_pi(x + y), size) / math.pi, _beta(a, b))


def _binom(n: Atom, k: Atom) -> Atom:
    """Exact for whole numbers while the result allows it."""
    is_inside = (k > -1) & (n - k > -1)
    inner_n, inner_k = where(is_inside, n, 0), where(is_inside, k, 0)
    fewer = where(inner_k < inner_n - inner_k, inner_k, inner_n - inner_k)
    inside = _gamma_sign(inner_n + 1) * exp(log_rising(inner_n - fewer + 1, fewer) - gammaln(fewer + 1))
    is_whole = equal(n, table.floor(n)) & equal(k, table.floor(k)) & (inside < 2.0**53)
    inside = inside + StopGradient()(where(is_whole, table.rint(inside) - inside, 0))
    # Outside, the reflection formula turns the factorial of the negative argument into a sine.
    low, high = where(k < n - k, k, n - k), where(k < n - k, n - k, k)
    low, high = where(is_inside, -1, low), where(is_inside, 1, high)
    sine = -sin_pi(low)
    outside = where(_is_pole(high + 1), 0, sine / math.pi * _beta(high + low + 1, -low))
    value = where(is_inside, inside, outside)
    value = where(equal(n, math.inf) & (k >= 0) & (k < n), where(equal(k, 0), 1, n), value)
    return where(_is_pole(n + 1) | isnan(n) | isnan(k), math.nan, where(equal(k, -math.inf), 0, value))


def _entr(x: Atom) -> Atom:
    return where(x < 0, -math.inf, -special.xlogy(x, x))


def _rel_entr(x: Atom, y: Atom) -> Atom:
    ratio = x / y
    is_near, is_extreme = (ratio > 0.5) & (ratio < 2), (ratio < 1e-300) | (ratio > 1e300)
    logarithm = where(is_near, table.log1p((x - y) / y), where(is_extreme, log(x) - log(y), log(ratio)))
    edge = where(isnan(x) | isnan(y), math.nan, where(equal(x, 0) & (y >= 0), 0, full(x.type, math.inf)))
    return where((x > 0) & (y > 0), x * logarithm, edge)


def _kl_div(x: Atom, y: Atom) -> Atom:
    return _rel_entr(x, y) + where(((x > 0) & (y > 0)) | (equal(x, 0) & (y >= 0)), y - x, 0)


def _exprel(x: Atom) -> Atom:
    is_small = table.absolute(x) < 0.5
    series = polynomial(where(is_small, x, 0), [1 / math.factorial(k + 1) for k in range(18)])
    far = where(is_small, 1, x)
    return where(is_small, series, where(equal(x, math.inf), x, table.expm1(far) / far))


def _boxcox(x: Atom, logarithm: Atom, power: Atom) -> Atom:
    at_edge = where(equal(power, 0) | isnan(logarithm), logarithm, ((x + 0.0) ** power - 1) / power)
    return where(table.isfinite(logarithm), logarithm * _exprel(power * logarithm), at_edge)


def _huber(delta: Atom, r: Atom) -> Atom:
    size = table.absolute(r)
    return where(delta < 0, math.inf, where(size <= delta, 0.5 * r * r, delta * (size - 0.5 * delta)))


def _pseudo_huber(delta: Atom, r: Atom) -> Atom:
    value = where(table.isfinite(r), r * (r / (table.hypot(r / delta, 1) + 1)), table.absolute(r) + delta)
    at_zero = where(equal(delta, 0) & table.isfinite(r), delta * (table.hypot(r, delta) - delta), 0)
    return where(delta < 0, math.inf, where(equal(delta, 0) | (isnan(delta) & equal(r, 0)), at_zero, value))


_UFUNCS: dict[str, Callable[..., Atom]] = {
    "expit": table.sigmoid,
    "log_expit": lambda x: -table.logaddexp(-x, 0),
    "logit": special.logit,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfcx": special.erfcx,
    "erfinv": special.erfinv,
    "erfcinv": special.erfcinv,
    "ndtr": special.ndtr,
    "log_ndtr": special.log_ndtr,
    "ndtri": lambda p: 0 - special.ROOT_2 * special.erfcinv(2 * p),
    "gamma": gamma,
    "gammaln": lambda x: where(equal(x, -math.inf), x, gammaln(x)),  # C's lgamma gives +inf
    "loggamma": lambda x: complex_loggamma(x) if x.is_complex else where(x < 0, math.nan, gammaln(x)),
    "gammasgn": _gamma_sign,
    "rgamma": in_double(_rgamma),
    "digamma": special.digamma,
    "beta": in_double(_beta_through_zeros),
    "betaln": in_double(lambda a, b: _log_beta_and_sign(a, b)[0]),
    "binom": in_double(_binom),
    "xlogy": special.xlogy,
    "xlog1py": special.xlog1py,
    "entr": _entr,
    "rel_entr": in_double(_rel_entr),
    "kl_div": in_double(_kl_div),
    "huber": _huber,
    "pseudo_huber": _pseudo_huber,
    "log1p": table.log1p,
    "expm1": table.expm1,
    "exp2": table.exp2,
    "exp10": lambda x: table.power(10, x),
    "cbrt": table.cbrt,
    "exprel": _exprel,
    "boxcox": lambda x, power: _boxcox(x, log(x), power),
    "boxcox1p": lambda x, power: _boxcox(1 + x, table.log1p(x), power),
    "i0": special.bessel(0, False),
    "i1": special.bessel(1, False),
    "i0e": special.bessel(0, True),
    "i1e": special.bessel(1, True),
}


for _name, _rule in _UFUNCS.items():
    define_ufunc(_name, _rule)


@implements(scipy.special.softplus)
def softplus(x: Array) -> Atom:
    return table.logaddexp(as_floats(x).atom, 0)


@implements(scipy.special.polygamma)
def polygamma(n: Any, x: Array) -> Atom:
    if np.ndim(n) or not 0 <= n <= 20 or n != int(n):
        raise UnsupportedError("fad traces polygamma for one whole order from 0 to 20.", REWRITE)
    return special.polygamma(int(n))(doubles(x))


def _inexact(name: str, exact: bool) -> None:
    if exact:
        raise UnsupportedError(f"fad cannot trace scipy.special.{name} with exact=True.", "Use exact=False.")


@implements(scipy.special.factorial)
def factorial(n: Array, exact: bool = False) -> Atom:
    _inexact("factorial", exact)
    x = doubles(n)
    return where(x < 0, 0, gamma(x + 1))


@implements(scipy.special.comb)
def comb(N: Array, k: Array, *, exact: bool = False, repetition: bool = False) -> Atom:
    _inexact("comb", exact)

    def rule(n: Atom, picks: Atom) -> Atom:
        pool = n + picks - 1 if repetition else n
        count = where((picks <= pool) & (pool >= 0) & (picks >= 0), _binom(pool, picks), 0)
        return where(equal(picks, 0) & (n >= 0), 1, count) if repetition else count

    return traced_call(functools.partial(scipy.special.comb, repetition=repetition), rule, N, k)


@implements(scipy.special.multigammaln)
def multigammaln(a: Array, d: int) -> Atom:
    x, d = doubles(a), operator.index(d)
    require(~(x <= (d - 1) / 2), lambda _: ArgumentError("multigammaln needs a > (d - 1) / 2."))
    steps = ops.cast(ops.iota((d,)), FLOAT) / 2
    terms = gammaln(ops.reshape(x, (*x.shape, 1)) - steps)
    return ops.reduce("add", terms, [x.ndim]) + d * (d - 1) / 4 * math.log(math.pi)


# ---- Normalised exponentials


def _fold(kind: str, x: Atom, axes: tuple[int, ...]) -> Atom:
    return ops.reshape(ops.reduce(kind, x, axes), kept_shape(x.shape, axes))


def _shift(x: Atom, axes: tuple[int, ...]) -> Atom:
    """The greatest element, or 0 if that is not finite. No result depends on it."""
    top = _fold("maximum", StopGradient()(x), axes)
    return where(table.isfinite(top), top, 0)


@implements(scipy.special.logsumexp)
def logsumexp(
    a: Array, axis: Any = None, b: Array = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    x, *weights = map(_real, promoted(a) if b is None else promoted(a, b))
    x = ops.broadcast(x, common_shape((1,), x.shape, *(w.shape for w in weights)))
    axes = axis_numbers(axis, x.ndim)
    if weights:
        shift = _shift(where(equal(weights[0], 0), -math.inf, x), axes)
        total = _fold("add", strong_multiply(exp(x - shift), weights[0]), axes)
        result, sign = log(table.absolute(total) if return_sign else total) + shift, table.sign(total)
    else:
        shift = _shift(x, axes)
        result = normalised.log_total(x - shift, axes) + shift
        sign = where(isnan(result), result, ops.cast(result > -math.inf, x.dtype))
    shape = result.shape if keepdims else [n for d, n in enumerate(x.shape) if d not in axes]
    result, sign = ops.reshape(result, shape), ops.reshape(sign, shape)
    return (result, sign) if return_sign else result


@implements(scipy.special.softmax)
def softmax(x: Array, axis: Any = None) -> Atom:
    scores = as_floats(x).atom
    axes = axis_numbers(axis, scores.ndim)
    return normalised.softmax(scores - _fold("maximum", StopGradient()(scores), axes), axes)


@implements(scipy.special.log_softmax)
def log_softmax(x: Array, axis: Any = None) -> Atom:
    scores = as_floats(x).atom
    axes = axis_numbers(axis, scores.ndim)
    return normalised.log_softmax(scores - _shift(scores, axes), axes)

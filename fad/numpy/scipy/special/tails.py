"""Formulas for the densities and tails of the gamma, beta, t and F distributions, to be differentiated.

All take the shapes and then the variate. A tail is whichever of the two is at most about a half, or else is a
sum that is smooth in a small shape, so its derivatives do not cancel.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fad.numpy.scipy.special.quadrature import flank, gauss_rule
from fad.ops import where
from fad.ops.elementwise import strong_multiply
from fad.ops.special import betaln, gammaln, log_rising, stirling_rest, xlog1py, xlogy
from fad.ops.table import absolute, equal, exp, expm1, log, log1p, sqrt
from fad.tape import Atom, full

_RULE = gauss_rule(32, 2.0)
_LARGE = 10  # from here on, a shape's terms in a log density are cancelled by hand, with Stirling's series


class Tail(NamedTuple):
    """A probability of exp(level) * factor."""

    is_lower: Atom
    level: Atom
    factor: Atom


def _deviance(count: Atom, mean: Atom, excess: Atom) -> Atom:
    """count * log(count / mean) + excess, where the excess is mean - count."""
    ratio = excess / count
    return count * (ratio - where(ratio > -0.5, log1p(ratio), log(mean / count)))


# ---- Gamma


def gamma_log_density(a: Atom, x: Atom) -> Atom:
    large = 0.5 * log(a / (2 * math.pi)) - stirling_rest(a) - _deviance(a, x, x - a) - log(x)
    return where((a >= _LARGE) & (x > 0), large, xlogy(a - 1, x) - x - gammaln(a))


def gamma_density(a: Atom, x: Atom) -> Atom:
    """At 0 it is written as a power, which has the right slope there."""
    return where(equal(x, 0), x ** (a - 1) * exp(-x - gammaln(a)), exp(gamma_log_density(a, x)))


def gamma_tail(a: Atom, x: Atom) -> Tail:
    """An integral over log(t / x). The lower one is taken at a + 1, where it falls fast however small a is."""
    is_lower = (x < a) | (x < 1)
    shape = where(is_lower, a + 1, a)
    width = 1 / (absolute(x - shape) + sqrt(x))
    mass = flank(_RULE, lambda v, a, x: a * v - x * expm1(v), (shape, x), where(is_lower, -width, width))
    return Tail(is_lower, gamma_log_density(a + 1, x), where(is_lower, 1 + x * mass, a * mass))


# ---- Beta. `y` is 1 - x, which t and F know more exactly than a subtraction would.


def beta_log_density(a: Atom, b: Atom, x: Atom, y: Atom) -> Atom:
    n, excess = a + b, b * x - a * y
    constant = 0.5 * log(a / n * b / (2 * math.pi)) + stirling_rest(n) - stirling_rest(a) - stirling_rest(b)
    large = constant - _deviance(a, n * x, excess) - _deviance(b, n * y, -excess) - log(x * y)
    first, second = where(x < 0.5, a, b), where(x < 0.5, b, a)
    nearest = where(x < 0.5, x, y)
    small = xlogy(first - 1, nearest) + xlog1py(second - 1, -nearest) - betaln(a, b)
    return where((a >= _LARGE) & (b >= _LARGE) & (nearest > 0), large, small)


def beta_density(a: Atom, b: Atom, x: Atom, y: Atom) -> Atom:
    at_end = strong_multiply(x ** (a - 1) * y ** (b - 1), exp(-betaln(a, b)))  # the latter may overflow
    return where(equal(x, 0) | equal(y, 0), at_end, exp(beta_log_density(a, b, x, y)))


def beta_tail(a: Atom, b: Atom, x: Atom, y: Atom) -> Tail:
    """An integral over the logit, taken at a + 1 as gamma's is. The upper tail is the lower one of the mirror image."""
    is_lower = x * (b + 1) < y * (a + 1)
    level = beta_log_density(a + 1, b + 1, x, y)
    a, b, x, y = (where(is_lower, own, other) for own, other in ((a, b), (b, a), (x, y), (y, x)))
    n, shape, nearest = a + b + 1, where(x < 0.5, a + 1, b), where(x < 0.5, x, y)
    width = 1 / (absolute(shape - n * nearest) + sqrt(n * x * y))
    exponent = lambda v, shape, n, nearest: shape * v - n * log1p(nearest * expm1(v))
    mass = flank(_RULE, exponent, (shape, n, nearest), where(x < 0.5, -width, width))
    return Tail(is_lower, level, b / n * (1 / (a + b) + x * mass))


# ---- Student's t and Fisher's F


def t_log_density(df: Atom, t: Atom) -> Atom:
    finite = where(equal(df, math.inf), 1, df)
    constant = log_rising(finite / 2, full(df.type, 0.5)) - 0.5 * (log(finite) + math.log(math.pi))
    normal = -0.5 * t**2 - math.log(2 * math.pi) / 2
    return where(equal(df, math.inf), normal, constant - (finite + 1) / 2 * log1p(t**2 / finite))


def _shares(first: Atom, second: Atom) -> tuple[Atom, Atom]:
    """Of their sum. The larger is written by the smaller, so that its derivative does not cancel."""
    small = where(first < second, first, second) / (first + second)
    return where(first < second, small, 1 - small), where(first < second, 1 - small, small)


def t_tail(df: Atom, t: Atom) -> Tail:
    df = where(equal(df, math.inf), 1e30, df)
    is_outer, level, factor = beta_tail(df / 2, full(df.type, 0.5), *_shares(df, t * t))
    return Tail(t < 0, where(is_outer, level, 0), where(is_outer, factor, 1 - exp(level) * factor) / 2)


def f_log_density(dfn: Atom, dfd: Atom, f: Atom) -> Atom:
    x, y = _shares(dfn * f, dfd)
    return beta_log_density(dfn / 2, dfd / 2, x, y) + 2 * log(y) + log(dfn / dfd)


def f_density(dfn: Atom, dfd: Atom, f: Atom) -> Atom:
    x, y = _shares(dfn * f, dfd)
    return beta_density(dfn / 2, dfd / 2, x, y) * y * y * (dfn / dfd)


def f_tail(dfn: Atom, dfd: Atom, f: Atom) -> Tail:
    return beta_tail(dfn / 2, dfd / 2, *_shares(dfn * f, dfd))

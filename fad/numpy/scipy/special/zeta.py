"""Riemann's and Hurwitz's zeta functions. The formula that gives their derivatives gives their values too."""

from __future__ import annotations

import functools
import math
from typing import Any

import scipy.special

from fad import ops
from fad.numpy.protocol.registry import implements
from fad.numpy.scipy.special.registry import define_ufuncs, traced_call
from fad.ops import where
from fad.ops.elementwise import strong_multiply
from fad.ops.special import BERNOULLI, gammaln, sin_pi
from fad.ops.table import equal, exp, floor, power
from fad.ops.window import along
from fad.tape import FLOAT, Atom, full
from fad.trace.lifting import Array
from fad.transforms.smooth import Smooth

_TERMS = 16


def _summed(s: Atom, q: Atom) -> Atom:
    """The first terms, and Euler and Maclaurin's formula for the rest."""
    bases = ops.reshape(q, (*q.shape, 1)) + ops.cast(ops.iota((_TERMS,)), FLOAT)
    head = ops.reduce("add", bases ** -ops.reshape(s, (*s.shape, 1)), [q.ndim])
    edge = q + _TERMS
    series: Any = 0
    for k, b in reversed(list(enumerate(BERNOULLI, 1))):
        series = b / math.factorial(2 * k) + series * ((s + (2 * k - 1)) / edge * ((s + 2 * k) / edge))
    return head + strong_multiply(edge ** (1 - s), 1 / (s - 1) + (0.5 + series * s / edge) / edge)


def _riemann(first: int, s: Atom) -> Atom:
    """The sum from the term `first` on, which is 1 or 2. On the left it is reflected."""
    is_left = s < -0.25
    right = _summed(where(is_left, 1 - s, s), where(is_left, 1, full(s.type, first)))
    size = 2 * exp(gammaln(1 - s) + (s - 1) * math.log(2 * math.pi)) * right
    return where(is_left, strong_multiply(sin_pi(s / 2), size) - (first - 1), right)


def _hurwitz(s: Atom, q: Atom) -> Atom:
    """Negative terms, which need a whole s, are the difference of two more sums."""
    is_pole = equal(s, 1) | (~(s < 1) & (q <= 0) & equal(q, floor(q)))
    first = where(q < 0, q - floor(q), q)
    starts = ops.concatenate([ops.reshape(x, (1, *q.shape)) for x in (first, 1 - first, 1 - q)])
    sums = _summed(s, starts)
    positive, near, far = (
        ops.reshape(ops.window(sums, along(sums.shape, 0, range(k, k + 1))), q.shape) for k in range(3)
    )
    value = positive + where(q < 0, power(-1, s) * (near - far), 0)
    return where(is_pole, math.inf, where(s < 1, math.nan, value))


_RIEMANN, _HURWITZ = Smooth("zeta", functools.partial(_riemann, 1)), Smooth("hurwitz_zeta", _hurwitz)

define_ufuncs(zetac=Smooth("zetac", functools.partial(_riemann, 2)))


@implements(scipy.special.zeta)
def zeta(x: Array, q: Array = None) -> Atom:
    if q is None:
        return traced_call(scipy.special.zeta, _RIEMANN, x)
    return traced_call(scipy.special.zeta, _HURWITZ, x, q)

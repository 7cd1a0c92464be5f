"""The exponential, trigonometric and Fresnel integrals, and the inverses of w exp(w) and w + log(w)."""

from __future__ import annotations

import math
from typing import Any

import scipy.special

from fad.numpy.protocol.registry import implements
from fad.numpy.scipy.special.bessel import spherical_in, spherical_jn
from fad.numpy.scipy.special.registry import define_ufuncs, traced_call
from fad.ops import where
from fad.ops.complex.parts import as_complex, from_parts, parts, real
from fad.ops.elementwise import Partial, times
from fad.ops.library import expanded_row, library_row
from fad.ops.table import (
    absolute,
    arctan2,
    cos,
    cosh,
    equal,
    exp,
    isfinite,
    log,
    maximum,
    signbit,
    sin,
    trunc,
)
from fad.tape import Atom, full
from fad.trace.lifting import Array


def _expn_slope(y: Atom, n: Atom, x: Atom) -> Atom:
    return where(equal(n, 0), -times(y, 1 + 1 / x), -expn(maximum(n - 1, 0), x))


def _pair(name: str, *slopes: Partial) -> Any:
    rows = [library_row(name, slope, result=k, complex_kinds="D") for k, slope in enumerate(slopes)]
    return lambda x: [row(x) for row in rows]


expn = library_row("expn", None, _expn_slope)
wrightomega = library_row("wrightomega", lambda w, x: w / (1 + w), complex_kinds="D")

define_ufuncs(
    expi=library_row("expi", lambda y, x: exp(x) / x, complex_kinds="D"),
    exp1=library_row("exp1", lambda y, x: -exp(-x) / x, complex_kinds="D"),
    expn=lambda n, x: expn(trunc(n), x),
    sici=_pair("sici", lambda y, x: spherical_jn(0, x), lambda y, x: cos(x) / x),
    shichi=_pair("shichi", lambda y, x: spherical_in(0, x), lambda y, x: cosh(x) / x),
    fresnel=_pair(
        "fresnel", lambda y, x: sin(math.pi / 2 * (x * x)), lambda y, x: cos(math.pi / 2 * (x * x))
    ),
    wrightomega=wrightomega,
)


def _lambert(z: Atom, branch: Atom) -> Atom:
    """Wright's omega of log(z) + 2 pi i k, and a step of Newton's method to undo the logarithm's rounding.

    The lower half plane is the mirror image of the upper one. There the angle is lowered by a few ulp, since omega
    has its cuts at pi and -pi.
    """
    (x, y), k = parts(z), real(branch)
    is_real = equal(y, 0) & (x >= -1 / math.e) & (equal(k, 0) | (equal(k, -1) & (x < 0)))
    is_mirrored = signbit(y) & ~is_real
    upper, k = from_parts(x, absolute(y)), where(is_mirrored, -k, k)
    angle = arctan2(absolute(y), x) + 2 * math.pi * k
    w = wrightomega(from_parts(log(absolute(z)), angle - where(x < 0, 2e-15, full(x.type, 0))))
    step = (w - upper * exp(-w)) / (1 + w)
    u, v = parts(where(isfinite(step) & (absolute(1 + w) > 1e-4), w - step, w))
    v = where(is_real, 0, where(equal(absolute(z), math.inf), angle, v))
    at_zero = from_parts(where(equal(k, 0), x, -math.inf), where(equal(k, 0), y, 0))
    return where(equal(z, 0), at_zero, from_parts(u, where(is_mirrored, -v, v)))


_lambertw = expanded_row("lambertw", _lambert, lambda w, z, k: exp(-w) / (1 + w), None, takes_complex=True)


@implements(scipy.special.lambertw, takes_complex=True)
def lambertw(z: Array, k: Array = 0, tol: float = 1e-8) -> Atom:
    """The result is accurate to rounding, whatever `tol` allows."""
    return traced_call(scipy.special.lambertw, lambda z, k: _lambertw(as_complex(z), trunc(k)), z, k)

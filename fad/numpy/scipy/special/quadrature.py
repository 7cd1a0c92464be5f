"""Integrals of a peak's flank by one fixed rule, for derivatives that have no closed form.

The nodes carry no derivative, so differentiating the sum gives the same rule for the differentiated integrand.
Unlike a series or a continued fraction it costs the same for all parameters, and runs in vector lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fad import ops
from fad.ops import where
from fad.ops.movement import StopGradient
from fad.ops.table import absolute, exp, maximum
from fad.tape import Atom, constant

_DEPTH = 44  # the integrand is left out where it has fallen by this much, on a logarithmic scale
_SEARCH = [2.0**2.0**k for k in range(2, -4, -1)]  # factors that bisect the range from 1 to 256


def gauss_rule(count: int, crowding: float) -> tuple[Atom, Atom]:
    """Gauss and Legendre's on [0, 1], with the nodes drawn towards 0, where a long flank has its features."""
    points, weights = np.polynomial.legendre.leggauss(count)
    stretched, scale = crowding * (points + 1) / 2, 1 / math.expm1(crowding)
    return constant(scale * np.expm1(stretched)), constant(scale * crowding / 2 * np.exp(stretched) * weights)


def flank(
    rule: tuple[Atom, Atom],
    exponent: Callable[..., Atom],
    parameters: Sequence[Atom],
    width: Atom,
    least: Atom | None = None,
    factor: Callable[..., Atom] | None = None,
) -> Atom:
    """The integral of exp(exponent(v, *parameters)) over v > 0, or over least < v < 0 if `width` is negative.

    The exponent is near 0 at 0, falls by about 1 within `width`, and by `_DEPTH` within 700 widths.
    `factor` multiplies the integrand, and is of the order of 1.
    """
    fixed = [StopGradient()(x) for x in parameters]
    reach = 3 * StopGradient()(width)
    for ratio in _SEARCH:
        reach = where(exponent(reach * ratio, *fixed) > -_DEPTH, reach * ratio, reach)
    reach = reach * _SEARCH[-1]
    if least is not None:
        reach = maximum(reach, least)
    columns = [ops.reshape(x, (*x.shape, 1)) for x in (reach, *parameters)]
    nodes, weights = rule
    arguments = columns[0] * nodes, *columns[1:]
    terms = weights * exp(exponent(*arguments)) * (factor(*arguments) if factor else 1)
    return ops.reduce("add", terms, [reach.ndim]) * absolute(reach)

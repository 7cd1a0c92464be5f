"""The incomplete gamma and beta functions, their inverses, and the distribution functions that rest on them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fad.numpy.scipy.special import tails
from fad.numpy.scipy.special.registry import define_ufuncs
from fad.ops import where
from fad.ops.library import call, expanded_row
from fad.ops.table import absolute, equal, exp, floor, log, log1p
from fad.tape import Atom
from fad.transforms.smooth import Smooth

Formula = Callable[..., Atom]  # of the shapes, then the variate


@dataclass(frozen=True)
class Side:
    """The probability below a point, or above it."""

    probability: Smooth
    logarithm: Smooth
    inverse: Formula


@dataclass(frozen=True)
class Law:
    """A distribution, as the formulas that have its derivatives."""

    name: str
    shapes: int
    support: tuple[float, float]
    log_density: Formula
    density: Formula
    tail: Callable[..., tails.Tail]

    def _density(self, sign: int, *inputs: Atom) -> Atom:
        return where(equal(absolute(inputs[-1]), math.inf), 0, sign * self.density(*inputs))

    def _probability(self, sign: int, *inputs: Atom) -> Atom:
        """Up to a constant. The sign is 1 for the lower side and -1 for the upper."""
        is_lower, level, factor = self.tail(*inputs)
        tail = where(equal(absolute(inputs[-1]), math.inf), 0, sign * (exp(level) * factor))
        return where(is_lower, tail, -tail)

    def _logarithm(self, sign: int, *inputs: Atom) -> Atom:
        is_lower, level, factor = self.tail(*inputs)
        return where(is_lower if sign > 0 else ~is_lower, level + log(factor), log1p(-exp(level) * factor))

    def side(self, sign: int, own: Formula, other: Formula, inverse: Formula) -> Side:
        """`own` and `other` give the values of the two sides' probabilities, and `inverse` those of the inverse."""
        name, bound = f"{self.name}_{'cdf' if sign > 0 else 'sf'}", lambda f: functools.partial(f, sign)
        density = Smooth(f"{name}_slope", bound(self._density))

        def hazard(*inputs: Atom) -> Atom:
            level = logarithm(*inputs)
            return where(
                level > -1, density(*inputs) * exp(-level), sign * exp(self.log_density(*inputs) - level)
            )

        def rounded_logarithm(*inputs: Atom) -> Atom:
            """As SciPy's, it is -inf where the probability underflows. Its derivatives stay finite."""
            return where(own(*inputs) < 0.5, log(own(*inputs)), log1p(-other(*inputs)))

        def by_shape(i: int, x: Atom, *inputs: Atom) -> Atom:
            slope = lambda k: logarithm.derivative([k], *inputs[:-1], x)
            return where((x <= self.support[0]) | (x >= self.support[1]), 0, -slope(i) / slope(self.shapes))

        logarithm = Smooth(
            f"log_{name}", bound(self._logarithm), {self.shapes: Smooth(f"{name}_hazard", hazard)}
        )
        partials = [functools.partial(by_shape, i) for i in range(self.shapes)]
        return Side(
            Smooth(name, bound(self._probability), {self.shapes: density}, own),
            dataclasses.replace(logarithm, name=f"rounded_log_{name}", value=rounded_logarithm),
            expanded_row(
                f"inverse_{name}", inverse, *partials, lambda x, *inputs: 1 / density(*inputs[:-1], x)
            ),
        )

    def sides(self, cdf: str | Formula, sf: str | Formula, ppf: str | Formula, isf: str | Formula) -> Sides:
        """A string names a function of scipy.special."""
        below, above, from_below, from_above = (
            functools.partial(call, f) if isinstance(f, str) else f for f in (cdf, sf, ppf, isf)
        )
        return Sides(self.side(1, below, above, from_below), self.side(-1, above, below, from_above))


class Sides(NamedTuple):
    lower: Side
    upper: Side


def _with_complement(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, x: formula(a, b, x, 1 - x)


GAMMA = Law("gamma", 1, (0, math.inf), tails.gamma_log_density, tails.gamma_density, tails.gamma_tail).sides(
    "gammainc", "gammaincc", "gammaincinv", "gammainccinv"
)
BETA = Law(
    "beta", 2, (0, 1), *map(_with_complement, (tails.beta_log_density, tails.beta_density, tails.beta_tail))
).sides("betainc", "betaincc", "betaincinv", "betainccinv")
STUDENT = Law(
    "t", 1, (-math.inf, math.inf), tails.t_log_density, lambda *x: exp(tails.t_log_density(*x)), tails.t_tail
).sides("stdtr", lambda df, t: call("stdtr", df, -t), "stdtrit", lambda df, q: -call("stdtrit", df, q))
FISHER = Law("f", 2, (0, math.inf), tails.f_log_density, tails.f_density, tails.f_tail).sides(
    "fdtr", "fdtrc", "fdtri", lambda dfn, dfd, q: 1 / call("fdtri", dfd, dfn, q)
)


define_ufuncs(
    gammainc=GAMMA.lower.probability,
    gammaincc=GAMMA.upper.probability,
    gammaincinv=GAMMA.lower.inverse,
    gammainccinv=GAMMA.upper.inverse,
    betainc=BETA.lower.probability,
    betaincc=BETA.upper.probability,
    betaincinv=BETA.lower.inverse,
    betainccinv=BETA.upper.inverse,
    stdtr=STUDENT.lower.probability,
    stdtrit=STUDENT.lower.inverse,
    fdtr=FISHER.lower.probability,
    fdtrc=FISHER.upper.probability,
    fdtri=FISHER.lower.inverse,
    chdtr=lambda df, x: GAMMA.lower.probability(df / 2, x / 2),
    chdtrc=lambda df, x: GAMMA.upper.probability(df / 2, x / 2),
    chdtri=lambda df, q: 2 * GAMMA.upper.inverse(df / 2, q),
    pdtr=lambda k, mean: where(k < 0, math.nan, GAMMA.upper.probability(floor(k) + 1, mean)),
    pdtrc=lambda k, mean: where(k < 0, math.nan, GAMMA.lower.probability(floor(k) + 1, mean)),
)

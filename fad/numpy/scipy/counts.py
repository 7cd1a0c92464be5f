"""The quantiles of Poisson's and the binomial distribution. They are whole numbers, so their derivatives are 0."""

from __future__ import annotations

from collections.abc import Callable

from fad import ops
from fad.ops import where
from fad.ops.library import call, expanded_row
from fad.ops.table import floor, minimum, sqrt
from fad.tape import Atom, full
from fad.transforms.control.loop import loop
from fad.transforms.control.trips import Trips


def _least(suffices: Callable[[Atom], Atom], most: Atom) -> Atom:
    """The least count that suffices, or else `most`, by bisection."""
    middle = lambda low, high: floor(low / 2 + high / 2)

    def state(low: Atom, high: Atom) -> list[Atom]:
        is_open = (low < middle(low, high)) & (middle(low, high) < high)
        return [ops.reduce("maximum", is_open, range(is_open.ndim)), is_open, low, high]

    def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        _, is_open, low, high = carry
        k = middle(low, high)
        is_enough = suffices(k)
        return state(where(is_open & ~is_enough, k, low), where(is_open & is_enough, k, high)), []

    return loop(step, state(full(most.type, -1), most), [], Trips.WHILE)[0][-1]


def _quantiles(
    name: str, cdf: Callable[..., Atom], sf: Callable[..., Atom], most: Callable[..., Atom]
) -> dict[str, Callable[..., Atom]]:
    ppf = lambda q, *shapes: _least(lambda k: cdf(k, *shapes) >= q, most(*shapes))
    isf = lambda q, *shapes: _least(lambda k: sf(k, *shapes) <= q, most(*shapes))
    return {"ppf": expanded_row(f"{name}_ppf", ppf), "isf": expanded_row(f"{name}_isf", isf)}


def _binomial_cdf(k: Atom, n: Atom, p: Atom) -> Atom:
    """At 0 SciPy has another formula, which rounds differently. The quantile of either value has to be 0."""
    value = call("betaincc", k + 1, n - k, p)
    return where(k < 1, value + 1e-13 * minimum(value, 1 - value), value)


POISSON = _quantiles(
    "poisson",
    lambda k, mu: call("gammaincc", k + 1, mu),
    lambda k, mu: call("gammainc", k + 1, mu),
    lambda mu: floor(mu + 40 * sqrt(mu) + 750),  # what lies beyond is less than the least float
)
BINOMIAL = _quantiles(
    "binom",
    _binomial_cdf,
    lambda k, n, p: call("betainc", k + 1, n - k, p),
    lambda n, p: n,
)

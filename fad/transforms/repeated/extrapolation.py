"""Emits a search for the limit of some arrays as a step goes to 0 from both sides, or for proof that there is none.

The mean of the two sides is off by the step's square, and by rounding over the step. Steps shrink by a fixed ratio
until two of them agree, and Richardson's rule then removes the square. A pole or a jump never lets them agree.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fad import ops
from fad.ops import table
from fad.ops.window import along
from fad.tape import BOOL, FLOAT, Atom, Type, full
from fad.transforms.control.loop import Trips, loop
from fad.transforms.control.nested import split

_DISTURBANCE = 1e-3
_EARLY = 3  # up to this level, rounding is too small to hide a jump
_MARGIN = 100  # on the estimate of rounding


@dataclass(frozen=True)
class Precision:
    """The errors are shares of the largest result."""

    rounding: float
    trial: float  # the step that may confirm the ordinary result
    first: float
    ratio: int
    levels: int
    goal: float  # the error at which the search ends
    agreement: float  # the difference between two levels that still counts as a limit


DOUBLE = Precision(2.0**-52, 2.0**-17, 2.0**-7, 8, 13, 1e-8, 1e-4)
SINGLE = Precision(2.0**-23, 2.0**-10, 2.0**-4, 4, 12, 1e-4, 1e-2)


def by_lane(x: Atom, like: Atom) -> Atom:
    return ops.reshape(x, x.shape + (1,) * (like.ndim - x.ndim))


def norm(arrays: Iterable[Atom], lanes: int) -> Atom:
    sizes = (ops.reduce("maximum", table.absolute(x), range(lanes, x.ndim)) for x in arrays)
    return functools.reduce(table.maximum, sizes)


def _three(evaluate: Callable[[Atom, Atom], Sequence[Atom]], step: Atom, third: Atom) -> list[list[Atom]]:
    """The arrays at the step, at its negative, and disturbed at `third`. A loop keeps them to one copy of the code."""

    def one(_: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        k = slices[0]
        at = ops.where(k < 1, step, ops.where(k < 2, -step, third))
        return [], [ops.cast(x, FLOAT) for x in evaluate(at, ops.cast(k > 1, FLOAT) * _DISTURBANCE)]

    stacked = loop(one, [], [ops.iota((3,))], 3)[1]
    row = lambda x, k: ops.reshape(ops.window(x, along(x.shape, 0, range(k, k + 1))), x.shape[1:])
    return [[row(x, k) for x in stacked] for k in range(3)]


def limit(
    evaluate: Callable[[Atom, Atom, Atom], Sequence[Atom]],
    ordinary: Sequence[Atom],
    is_close: Atom,
    is_repeated: Atom,
    precision: Precision,
) -> tuple[list[Atom], Atom]:
    """The limit of `evaluate(step, disturbance, is_retry)` in float64, and whether there is one.

    If the levels run out, they are all tried once more with `is_retry`.
    `ordinary` is its value at 0. That competes with the limit unless `is_repeated`, and stands unless `is_close`.
    The axes of these two lead all arrays, and each lane along them is judged alone.
    """
    p, count, ordinary = precision, len(ordinary), [ops.cast(x, FLOAT) for x in ordinary]
    largest = lambda arrays: norm(arrays, is_close.ndim)
    minus = lambda a, b, factor=1.0: [x - y * factor for x, y in zip(a, b, strict=True)]
    choose = lambda test, a, b: [ops.where(by_lane(test, x), x, y) for x, y in zip(a, b, strict=True)]

    def advance(carry: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        (_go, turn, size, least), best, last_even, last_odd = split(carry, 4, count, count)
        is_trial, is_retry = turn < 1, turn > p.levels
        level = ops.where(is_retry, turn - p.levels, turn)
        step = ops.where(is_trial, p.trial, table.power(p.ratio, 1 - level) * p.first)
        up, down, disturbed = _three(
            lambda at, by: evaluate(at, by, is_retry), step, ops.where(is_trial, 0, step)
        )
        even, odd = ([x * 0.5 for x in minus(up, down, sign)] for sign in (-1.0, 1.0))
        noise = largest(minus(disturbed, choose(is_trial, best, up))) * (p.rounding / _DISTURBANCE)
        drift, reach = largest(minus(even, last_even)), largest(up)
        size = table.maximum(
            ops.where(level > 1, size, 0), ops.where(table.isfinite(reach) & ~is_trial, reach, 0)
        )

        # Level 0 tries the ordinary result, which is right if nothing depends on the close values' vectors.
        own = largest(best)
        is_confirmed = (drift <= own * p.goal) & (largest(odd) <= own * math.sqrt(p.agreement))
        is_sound = ~is_repeated & (noise <= own * p.goal)
        is_kept = ~is_close | (table.isfinite(own) & (is_confirmed | is_sound))
        first = ops.where(is_kept, 0, ops.where(~is_repeated & table.isfinite(noise), noise, math.inf))

        change = drift + largest(minus(odd, last_odd, 1 / p.ratio))
        slack = size * p.agreement + ops.where(level <= _EARLY, noise * _MARGIN, 0)
        weight = 1 / (p.ratio**2 - 1)
        error = change * weight + noise
        is_better = (level > 1) & (change <= slack) & (error < least)
        best = choose(is_better, minus(even, minus(last_even, even), weight), best)
        least = ops.where(is_trial, first, ops.where(is_better, error, least))
        is_done = (least <= size * p.goal) | ((level > 1) & (noise > least))
        is_done = is_done | ((turn >= p.levels) & ~is_retry & (table.isfinite(least) | ~is_repeated))
        go = ops.reduce("maximum", ~is_done) & (turn < 2 * p.levels)
        return [go, turn + 1, size, least, *best, *even, *odd], []

    lanes = Type(is_close.shape, FLOAT)
    start: list[Atom] = [full(Type((), BOOL), True), full(Type((), FLOAT), 0), full(lanes, 0), full(lanes, 0)]
    last = loop(advance, start + ordinary * 3, [], Trips.WHILE)[0]
    return last[4 : 4 + count], table.isfinite(last[3]) | ~is_repeated

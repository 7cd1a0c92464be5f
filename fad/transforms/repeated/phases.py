"""Emits the trials that tell whether a derivative depends on phases that were held still: see `ops.linalg.phases`.

Most functions do not, and one trial shows that.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from fad import ops
from fad.ops.linalg.phases import DISTURBANCE, Trial
from fad.tape import BOOL, FLOAT, INDEX, Atom, Type, full
from fad.transforms.control.loop import Trips, loop
from fad.transforms.control.nested import split
from fad.transforms.repeated.extrapolation import Precision, by_lane, norm

_MARGIN = 1e3  # on rounding


def with_phases(
    evaluate: Callable[[Atom], Sequence[Atom]], ordinary: Sequence[Atom], lanes: int, precision: Precision
) -> tuple[list[Atom], Atom, list[Atom]]:
    """`evaluate(trial)` gives the real arrays `ordinary` again. Their first axes are `lanes`, each judged alone.

    Gives the arrays with LAPACK's phases, whether those matter, and for each array whether it needs a lost one.
    """
    count, ordinary = len(ordinary), [ops.cast(x, FLOAT) for x in ordinary]
    gaps = lambda a, b: [norm([x - y], lanes) for x, y in zip(a, b, strict=True)]
    rounding = precision.rounding * _MARGIN

    def advance(carry: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        (_go, trial), *before = split(carry, 2, *[count] * (len(Trial) - 1))
        found = [ops.cast(x, FLOAT) for x in evaluate(trial)]
        size = norm(found, lanes)
        agrees = functools.reduce(operator.and_, (gap <= size * rounding for gap in gaps(found, ordinary)))
        go = ops.where(trial > 0, trial < len(Trial) - 1, ~ops.reduce("minimum", agrees))
        # A trial stands for all later ones, so that they show no difference if they are left out.
        after = [
            ops.where(trial <= k, x, old)
            for k, row in enumerate(before)
            for x, old in zip(found, row, strict=True)
        ]
        return [go, trial + 1, *after], []

    start: list[Atom] = [full(Type((), BOOL), True), full(Type((), INDEX), 0)]
    last = loop(advance, start + ordinary * len(Trial), [], Trips.WHILE)[0]
    turned, held, disturbed, lost, followed = split(last[2:], *[count] * (len(Trial) - 1))
    terms = functools.reduce(ops.table.maximum, gaps(disturbed, held)) / DISTURBANCE + norm(held, lanes)
    matters = functools.reduce(operator.or_, (gap > terms * rounding for gap in gaps(turned, held)))
    needs_lost = [gap > terms * max(rounding, precision.goal) for gap in gaps(lost, held)]
    chosen = [ops.where(by_lane(matters, x), x, y) for x, y in zip(followed, ordinary, strict=True)]
    return chosen, matters, needs_lost

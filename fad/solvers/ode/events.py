"""Finds where functions of the solution cross zero. Such a time is a root, and is differentiated as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fad import ops
from fad.ops.elementwise import where
from fad.ops.table import equal
from fad.solvers import roots
from fad.solvers.base import EPS, argmax, branch, flat, for_each, row, scan, select, solved, zeros
from fad.solvers.functions import Function
from fad.solvers.implicit import root
from fad.solvers.ode.flow import flow
from fad.solvers.ode.march import FINISHED, STEP_TOO_SMALL, Equation, Problem, march
from fad.solvers.ode.method import Segment
from fad.tape import INDEX, Atom, constant

TERMINATED = 1


class Events(NamedTuple):
    values: Function  # of t and the state: a vector
    params: Sequence[Atom]
    directions: Atom  # of the crossings that count: 1 for up, -1 for down, 0 for both
    limits: np.ndarray  # at which of its crossings each ends the integration


class Crossings(NamedTuple):
    times: Atom  # a row for each event: those of its first crossings
    latest: Atom
    counts: Any
    status: Any
    end: Atom  # of the integration
    terminal: Any  # the event that ended it


def locate(equation: Equation, problem: Problem, events: Events, capacity: int) -> Crossings:
    """The results have no derivatives."""
    (size,), direction = events.values.result.shape, problem.direction

    def search() -> Crossings:
        values, tolerance = (
            events.values.bound(events.params),
            roots.Tolerance(*map(constant, (4 * EPS, 4 * EPS, 100))),
        )

        def record(found: Crossings, segment: Segment, crossed: Atom, before: Atom, after: Atom) -> Crossings:
            def time_of(_: None, given: tuple[Atom, ...]) -> tuple[None, Atom]:
                j, has_crossed, first, last = given
                f = lambda t: row(values(t, segment.at(t)), j)
                return None, branch(
                    has_crossed,
                    lambda: roots.brent(f, segment.start, segment.end, first, last, tolerance).x,
                    lambda: segment.end,
                )

            times = scan(time_of, None, (ops.iota((size,)), crossed, before, after), size)[1]
            is_last = crossed & (found.counts + 1 >= constant(events.limits))
            ends = where(is_last, times * direction, np.inf)
            end, has_ended = ops.reduce("minimum", ends), ops.reduce("maximum", is_last)
            counted, column = crossed & (times * direction <= end), lambda x: ops.reshape(x, (size, 1))
            is_place = column(counted) & equal(ops.iota((capacity,)), column(found.counts))
            return Crossings(
                where(is_place, column(times), found.times),
                where(counted, times, found.latest),
                found.counts + ops.cast(counted, INDEX),
                select(has_ended, TERMINATED, FINISHED),
                where(has_ended, end * direction, found.end),
                argmax(-ends),
            )

        def observe(
            seen: tuple[Atom, Crossings], segment: Segment, is_accepted: Atom
        ) -> tuple[Atom, Crossings]:
            before, found = seen
            after = branch(
                is_accepted, lambda: values(segment.end, segment.at_fraction(constant(1.0))), lambda: before
            )
            up, down = (before <= 0) & (after >= 0), (before >= 0) & (after <= 0)
            crossed = is_accepted & ((up & (events.directions >= 0)) | (down & (events.directions <= 0)))
            return after, branch(
                ops.reduce("maximum", crossed),
                lambda: record(found, segment, crossed, before, after),
                lambda: found,
            )

        first = Crossings(
            zeros(size, capacity) + problem.t0,
            zeros(size) + problem.t0,
            np.zeros(size, INDEX),
            FINISHED,
            problem.t1,
            0,
        )
        has_ended = lambda seen: equal(seen[1].status, TERMINATED)
        walk, (_, found), _ = march(
            equation, problem, observe, (values(problem.t0, problem.y0), first), has_ended
        )
        return select(walk.has_failed, found._replace(status=STEP_TOO_SMALL, end=walk.t), found)

    return solved(search)


def timed(
    equation: Equation, problem: Problem, events: Events, which: Atom, times: Atom, is_event: Atom
) -> Atom:
    """The `times` of crossings of one event, with their derivatives. Unless `is_event`, they are the end of the span."""
    params, rebuild = flat((problem, events.params, which, is_event))

    def residuals(given: Sequence[Atom], t: Atom) -> Atom:
        own, of_events, j, holds = rebuild(given)
        ys = flow(equation, own._replace(times=t)).ys
        return where(holds, for_each(lambda t, y: row(events.values(of_events, t, y), j), t, ys), t - own.t1)

    return root(equation.label, residuals, params, times, constant(True), are_separate=True)

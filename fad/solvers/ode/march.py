"""Walks along the solution of an initial value problem, and shows each step to an observer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fad import ops
from fad.ops.elementwise import where
from fad.ops.table import absolute, equal, isfinite, maximum, minimum, nextafter, sqrt
from fad.solvers.base import (
    count,
    largest,
    repeat,
    row,
    rows,
    scan,
    scan_while,
    select,
    solved,
    with_row,
    zeros,
)
from fad.solvers.functions import Function
from fad.solvers.ode.matrices import Matrices
from fad.solvers.ode.method import Counts, Method, Segment, System, change_at
from fad.tape import INDEX, Atom, constant

_T = TypeVar("_T")

FINISHED, STEP_TOO_SMALL, TOO_MANY_STEPS = 0, -1, -2


class Controls(NamedTuple):
    """The tolerances have the state's shape."""

    rtol: Atom
    atol: Atom
    first_step: Atom | None  # None to have it estimated
    min_step: Atom
    max_step: Atom
    most_attempts: Atom  # between two outputs
    stops: Atom | None  # the times that no step may cross
    marks: Atom | None  # in order, the ends of the steps of an earlier solve. No step passes more than one
    is_sound: Atom  # false if the caller knows that the solution fails further on


class Problem(NamedTuple):
    params: Sequence[Atom]
    y0: Atom
    t0: Atom
    times: Atom  # of the outputs, in order from t0 towards t1
    t1: Atom
    controls: Controls

    @property
    def direction(self) -> Atom:
        return select(self.t1 < self.t0, -1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Equation:
    """A right-hand side with its method. `base` is that of the state's first block, and takes the first parameters."""

    label: str
    method: Method
    slope: Function  # of t and the state
    base: Function  # of t and a vector
    matrices: Matrices
    made: dict[Any, Any] = field(default_factory=dict)  # derived from it, so that equal work is shared

    def jacobian(self, params: Sequence[Atom]) -> Callable[[Atom, Atom], Atom]:
        """It only steers Newton's method, so a rough one gives the same solution."""

        def at(t: Atom, state: Atom) -> Atom:
            own, y = params[: self.base.count], rows(state, 0, self.matrices.size)

            def along(v: Atom) -> Atom:
                if not self.base.is_opaque:
                    return self.base.tangent([*own, t, y], [*[None] * (len(own) + 1), v])
                step = 1.5e-8 * maximum(largest(y * v), 1e-5)
                return (self.base(own, t, y + step * v) - self.base(own, t, y)) / step

            found = self.matrices.jacobian(along)
            return where(isfinite(found), found, 0)

        return at

    def system(self, problem: Problem) -> System:
        slope, controls = self.slope.bound(problem.params), problem.controls
        return System(
            lambda t, y: (slope(t, y), None),
            self.jacobian(problem.params),
            self.matrices,
            controls.rtol,
            controls.atol,
        )


def _first_step(system: System, problem: Problem, order: int) -> Atom:
    """From the sizes of the state and of its first two derivatives, by the rule of Hairer, Norsett and Wanner."""
    t, y, length = problem.t0, problem.y0, absolute(problem.t1 - problem.t0)
    size = lambda x: sqrt(system.square(x / system.scale(y, y)))

    def probe(last: tuple[Atom, Atom], _: None) -> tuple[tuple[Atom, Atom], tuple[Atom, Atom]]:
        h = last[0] * problem.direction
        slope = system.slope(t + h, y + h * last[1])[0]
        guess = where((size(y) < 1e-5) | (size(slope) < 1e-5), 1e-6, 0.01 * size(y) / size(slope))
        return (minimum(guess, length), slope), (last[0], size(slope - last[1]))

    steps, changes = scan(probe, (zeros(), zeros(*y.shape)), None, 2)[1]
    trial = row(steps, 1)
    rate = maximum(row(changes, 0), row(changes, 1) / trial)
    estimate = where(rate <= 1e-15, maximum(trial * 1e-3, 1e-6), (0.01 / rate) ** (1 / (order + 1)))
    return minimum(minimum(100 * trial, where(rate >= 0, estimate, trial)), length)


class Walk(NamedTuple):
    t: Atom
    y: Atom
    h: Atom  # the length of the next attempt
    has_failed: Any
    attempts: Any
    steps: Any
    passed: Any  # how many marks
    counts: Counts
    memory: Any


def march(
    equation: Equation,
    problem: Problem,
    observe: Callable[[_T, Segment, Atom], _T],
    seen: Any,
    is_enough: Callable[[_T], Atom],
) -> tuple[Walk, _T, Segment]:
    """Also gives the segments of all attempts. One that was rejected has no length, and `observe` is told so."""
    system, controls, direction = equation.system(problem), problem.controls, problem.direction
    spacing = lambda t: maximum(10 * absolute(nextafter(t, direction * np.inf) - t), controls.min_step)

    def attempt(state: tuple[Walk, _T]) -> tuple[tuple[Walk, _T], Segment]:
        (t, y, length, _, attempts, steps, passed, counts, memory), seen = state
        bound = problem.t1 * direction
        if controls.stops is not None:
            ahead = controls.stops * direction
            bound = minimum(bound, ops.reduce("minimum", where(ahead > t * direction, ahead, np.inf)))
        if (marks := controls.marks) is not None:
            is_passed = lambda k: (k < marks.size) & ((row(marks, k) - t) * direction <= 0)
            passed = repeat(is_passed, lambda k: k + 1, passed)
            bound = where(passed + 1 < marks.size, minimum(bound, row(marks, passed + 1) * direction), bound)
        end = minimum(t * direction + minimum(length, controls.max_step), bound) * direction
        found = equation.method.attempt(system, t, y, None, end - t, absolute(problem.t1 - t), memory)
        segment = Segment(t, where(found.is_accepted, end, t), y, found.dense)
        length, least = absolute(end - t) * found.factor, spacing(segment.end)
        walk = Walk(
            segment.end,
            where(found.is_accepted, found.y, y),
            maximum(length, least),
            ~(found.is_accepted | (length >= least)),
            attempts + 1,
            steps + ops.cast(found.is_accepted, INDEX),
            passed,
            Counts(*(total + more for total, more in zip(counts, found.counts, strict=True))),
            found.memory,
        )
        return (walk, observe(seen, segment, found.is_accepted)), segment

    def goes_on(state: tuple[Walk, _T]) -> Atom:
        return ~(state[0].has_failed | is_enough(state[1])) & ((problem.t1 - state[0].t) * direction > 0)

    length = controls.first_step or _first_step(system, problem, equation.method.order)
    counts = Counts(1 if controls.first_step else 2)
    length, memory = (
        maximum(length, spacing(problem.t0)),
        equation.method.memory(problem.y0, equation.matrices),
    )
    first = Walk(problem.t0, problem.y0, length, False, 0, 0, 0, counts, memory)
    (last, seen), segments = scan_while(goes_on, attempt, (first, seen))
    return last, seen, segments


class Solution(NamedTuple):
    ys: Atom  # NaN where the solver did not get
    status: Atom
    reached: Atom  # the time
    attempts: Atom
    steps: Atom
    counts: Counts
    segments: Segment


def ends_of_steps(found: Solution, size: int, stride: Atom | int, filler: Atom) -> Atom:
    """From position 1 on, the end of every `stride`-th step. The other positions may hold the `filler`."""

    def note(carry: tuple[Atom, Atom], segment: Segment) -> tuple[tuple[Atom, Atom], None]:
        times, steps = carry
        steps += ops.cast(~equal(segment.start, segment.end), INDEX)
        place = minimum(ops.table.floor_divide(steps + stride - 1, stride), size - 1)
        return (with_row(times, place, segment.end), steps), None

    first = ops.broadcast(filler, (size,)), constant(0)
    return solved(lambda: scan(note, first, found.segments, found.attempts)[0][0])


def interpolated_slopes(problem: Problem, found: Solution, otherwise: Atom) -> tuple[Atom, Atom]:
    """Those of the interpolants at the outputs, and the length of the step that each lies in, or 0."""
    times, size = problem.times, problem.times.size

    def observe(seen: tuple[Atom, Atom, Atom], segment: Segment) -> tuple[tuple[Atom, Atom, Atom], None]:
        h = segment.end - segment.start

        def written(s: tuple[Atom, Atom, Atom]) -> tuple[Atom, Atom, Atom]:
            x = (row(times, s[2]) - segment.start) / h
            slope = (change_at(segment.dense, x + 1e-5) - change_at(segment.dense, x - 1e-5)) / (2e-5 * h)
            return with_row(s[0], s[2], slope), with_row(s[1], s[2], absolute(h)), s[2] + 1

        is_due = lambda s: (s[2] < size) & ((row(times, s[2]) - segment.end) * problem.direction <= 0)
        return repeat(is_due, written, seen), None

    first = otherwise, zeros(size), count(equal(times, problem.t0))
    return solved(lambda: scan(observe, first, found.segments, found.attempts)[0][:2])


def solve(equation: Equation, problem: Problem) -> Solution:
    """The outputs come from the interpolants, so they do not change the steps."""
    times, direction, size = problem.times, problem.direction, problem.times.size

    def observe(seen: tuple[Atom, Atom, Atom], segment: Segment, _: Atom) -> tuple[Atom, Atom, Atom]:
        is_due = lambda s: (s[1] < size) & ((row(times, s[1]) - segment.end) * direction <= 0)
        written = lambda s: (with_row(s[0], s[1], segment.at(row(times, s[1]))), s[1] + 1)
        ys, done = repeat(is_due, written, seen[:2])
        return ys, done, where(done > seen[1], 0, seen[2] + 1)

    is_spent = lambda seen: seen[2] >= problem.controls.most_attempts
    at_start = equal(times, problem.t0)
    first = where(ops.reshape(at_start, (size, 1)), problem.y0, np.nan), count(at_start), constant(0)
    walk, seen, segments = march(
        equation, problem, observe, first, lambda seen: (seen[1] >= size) | is_spent(seen)
    )
    status = where(seen[1] >= size, FINISHED, select(is_spent(seen), TOO_MANY_STEPS, STEP_TOO_SMALL))
    return Solution(seen[0], status, walk.t, walk.attempts, walk.steps, walk.counts, segments)

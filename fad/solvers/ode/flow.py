"""The solution of an initial value problem as a primitive, with its derivatives.

Tangents are further blocks of the state, so their errors are controlled like its own. A reverse sweep takes such
tangents too, for every parameter, if there are few. For many it solves the adjoint equations.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import ops
from fad.ops.elementwise import times, where
from fad.ops.linalg.matrices import identity
from fad.ops.movement import or_zeros, plus
from fad.ops.notice import Concern, Notice
from fad.ops.table import absolute, equal, maximum
from fad.solvers import jumps
from fad.solvers.base import (
    Solver,
    flat,
    for_each,
    ravel,
    row,
    rows,
    scan,
    solved,
    unless_failed,
    unravel,
    zeros,
)
from fad.solvers.functions import Function
from fad.solvers.implicit import moving_like
from fad.solvers.ode.adjoint import pull_back
from fad.solvers.ode.explicit import Explicit
from fad.solvers.ode.march import (
    FINISHED,
    Equation,
    Problem,
    Solution,
    ends_of_steps,
    interpolated_slopes,
    solve,
)
from fad.solvers.ode.method import Segment
from fad.tape import Atom, Duals, Maybe, Sweep, Type, constant, current, emit, subtape
from fad.transforms import vjp
from fad.transforms.control.nested import chosen, present, split, spread

# The most directions for which tangents beat the adjoint. A stiff adjoint has a transient after every output.
_FEW, _FEW_IF_STIFF = 8, 32
_MARKS = 512
_MOST_TANGENTS = 2**22  # elements, at all outputs together


def _primitive(
    key: Any, equation: Equation, given: Any, algorithm: Callable[[Any], Any], make: Callable[..., Any]
) -> Any:
    """Emits `make(the tape of the algorithm)`, which is the same primitive for all inputs of the same types."""
    inputs, as_given = flat(given)
    key = key, *(x.type for x in inputs), repr(as_given([None] * len(inputs)))
    if key not in equation.made:
        makers = []

        def body(*atoms: Atom) -> list[Atom]:
            outputs, rebuild = flat(algorithm(as_given(atoms)))
            makers.append(rebuild)
            return outputs

        equation.made[key] = make(subtape(body, [x.type for x in inputs])[0], equation, as_given), makers[0]
    op, as_result = equation.made[key]
    return as_result(emit(op, *inputs))


def flow(equation: Equation, problem: Problem) -> Solution:
    return _primitive(Flow, equation, problem, lambda given: solve(equation, given), Flow)


def _with_tangents(
    equation: Equation, params: Sequence[Atom], tangents: Sequence[Maybe], size: int, by_time: bool
) -> Equation:
    """The equation for the state, and after it `size` tangents. The parameters' tangents are further parameters."""
    moving = tuple(t is not None for t in tangents)
    if (moving, size, by_time) not in equation.made:
        time, n = equation.slope.tape.inputs[-2].type, equation.slope.result.size

        def slope(given: Sequence[Atom], t: Atom, state: Atom) -> Atom:
            own, directions = split(given, len(moving))
            at = [*own, t, rows(state, 0, n)]
            along = lambda dy, *dp: equation.slope.tangent(
                at, [*spread(dp, moving), constant(1.0) if by_time else None, dy]
            )
            slopes = for_each(along, ops.reshape(rows(state, n, state.size), (size, n)), *directions)
            return ravel(equation.slope(own, *at[-2:]), slopes)

        whole = Function.of(slope, [*params, *present(tangents)], time, Type((n + size * n,), time.dtype))
        equation.made[moving, size, by_time] = dataclasses.replace(equation, slope=whole, made={})
    return equation.made[moving, size, by_time]


def _sensitivities(
    equation: Equation,
    problem: Problem,
    known: Solution,
    of_params: Sequence[Maybe],
    of_y0: Atom,
    by_time: bool = False,
) -> tuple[Atom, Atom]:
    """The outputs' tangents, for the directions along the first axis of those given, and whether they were found.

    The steps keep near those of the `known` solution, so as not to leap over a pulse that it has met.
    """
    (size, n), controls = of_y0.shape, problem.controls
    stride = ops.table.floor_divide(known.steps, _MARKS - 1) + 1
    reach = zeros(size)
    for value, tangent in zip([*problem.params, problem.y0], [*of_params, of_y0], strict=True):
        if tangent is not None and tangent.size:
            relative = ops.cast(absolute(tangent) / maximum(absolute(value), 1), reach.dtype)
            reach = maximum(reach, ops.reduce("maximum", relative, range(1, relative.ndim)))
    span = absolute(row(problem.times, -1) - problem.t0)
    reach = ops.broadcast(where(span > 0, 1 / span, 1), (size,)) if by_time else reach
    extended = lambda own, more: ravel(own, ops.broadcast(more, (size, n)))
    atol = where(controls.atol > 0, controls.atol, 1e-6 * controls.rtol)
    controls = controls._replace(
        rtol=extended(controls.rtol, controls.rtol),
        atol=extended(controls.atol, ops.reshape(where(reach > 0, reach, 1), (size, 1)) * atol),
        first_step=controls.first_step or 1e-6 * span,
        marks=rows(ends_of_steps(known, _MARKS, stride, problem.direction * np.inf), 1, _MARKS),
        most_attempts=ops.table.minimum(controls.most_attempts, 2**50) * 100,
    )
    larger = problem._replace(
        params=[*problem.params, *present(of_params)], y0=extended(problem.y0, of_y0), controls=controls
    )
    found = flow(_with_tangents(equation, problem.params, of_params, size, by_time), larger)
    tangents = ops.window(found.ys, [range(problem.times.size), range(n, n + size * n)])
    return ops.reshape(tangents, (problem.times.size, size, n)), equal(found.status, FINISHED)


def _slopes(equation: Equation, problem: Problem, found: Solution) -> Atom:
    """At the outputs. A stiff right-hand side multiplies the error of the state, so they come from the interpolants.

    Their own derivatives are those of a solve for the slopes, which is dead code unless these are wanted.
    """
    f, params, controls, (n,) = equation.slope, problem.params, problem.controls, problem.y0.shape
    direct = for_each(lambda t, y: f(params, t, y), problem.times, found.ys)
    if isinstance(equation.method, Explicit):
        return direct
    (local, steps), is_stiff = interpolated_slopes(problem, found, direct), found.counts.jacobians > 0
    unit = (controls.atol + controls.rtol * absolute(found.ys)) / ops.reshape(steps, (steps.size, 1))
    is_trusted: Atom = constant(False)
    slopes = direct
    if not f.is_opaque:
        first = ops.reshape(f(params, problem.t0, problem.y0), (1, n))
        slopes, is_trusted = _sensitivities(equation, problem, found, [None] * f.count, first, by_time=True)
        slopes = ops.reshape(slopes, direct.shape)
    if jumps.may_jump(f.tape, [*[False] * f.count, True, True]):  # which that solve would miss
        is_close = ops.reduce("minimum", absolute(slopes - local) <= 20 * unit, [1])
        is_trusted &= ops.reshape(is_close, (steps.size, 1))
    concern = Concern(
        f"the equations given to {equation.label} jump or are opaque, "
        "so a second derivative by a time is unreliable if they are stiff.",
        "End the integration at each jump, and start another.",
        current().source,
    )
    emit(Notice(concern, False, any), is_stiff & ~is_trusted, direct)
    best = where(is_stiff & (absolute(direct - local) > unit), local, direct)
    return moving_like(where(is_stiff & is_trusted, slopes, direct), best)


def _warn_of_jumps(equation: Equation, problem: Problem, found: Solution, moving: Sequence[bool]) -> None:
    f, active = equation.slope, [*moving, False, True]
    if not jumps.may_jump(f.tape, active):
        return

    def look(has_jumped: Atom, segment: Segment) -> tuple[Atom, None]:
        length = segment.end - segment.start
        path = lambda x: (
            segment.start + x * length,
            where(equal(length, 0), segment.y, segment.at_fraction(x)),
        )
        slack = (
            1e-6 * (problem.controls.atol + problem.controls.rtol * absolute(segment.y)) / absolute(length)
        )
        return has_jumped | jumps.jumps_along(f, problem.params, active, path, slack), None

    jumps.warn_of_jump(
        f"the right-hand side given to {equation.label}",
        "End the integration there, with a terminal event or with the span, and start another. Or smooth the jump.",
        solved(lambda: scan(look, constant(False), found.segments, found.attempts)[0]),
    )


@dataclass(frozen=True)
class Flow(Solver):
    """Takes a `Problem` and gives a `Solution`, of which the outputs have derivatives."""

    equation: Equation = field(repr=False)
    problem: Callable[[Sequence[Any]], Problem] = field(repr=False)  # from a list of the inputs

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        params, *others = self.problem(active)[:4]
        return [any(params) or any(others), *[False] * (len(outputs) - 1)]  # type: ignore[arg-type]

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        problem, given, equation = self.problem(inputs), self.problem(tangents), self.equation
        found = flow(equation, problem)
        is_sound, of_y0, slopes = equal(found.status, FINISHED) & problem.controls.is_sound, given.y0, None
        if given.t0 is not None:
            of_y0 = plus(of_y0, times(-equation.slope(problem.params, problem.t0, problem.y0), given.t0))  # type: ignore[assignment]
        if of_y0 is not None or any(given.params):
            one = lambda x: x and ops.reshape(x, (1, *x.shape))
            slopes, is_found = _sensitivities(
                equation, problem, found, [*map(one, given.params)], one(or_zeros(of_y0, problem.y0.type))
            )
            slopes, is_sound = ops.reshape(slopes, found.ys.shape), is_sound & is_found
            _warn_of_jumps(equation, problem, found, [t is not None for t in given.params])
        if given.times is not None:
            slopes = plus(
                slopes,
                times(_slopes(equation, problem, found), ops.reshape(given.times, (problem.times.size, 1))),
            )
        outputs = flat(found)[0]
        return outputs, [
            *unless_failed(is_sound, equation.label, tangents, [slopes]),
            *[None] * (len(outputs) - 1),
        ]

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        problem, active = self.problem(sweep.inputs), self.problem(sweep.active)
        equation, cotangent = self.equation, cotangents[0]
        assert cotangent is not None
        # In the reverse of a loop this solves again, so that no step has to save a path.
        found = flow(equation, problem)
        wanted = [bool(flag and p.size) for flag, p in zip(active.params, problem.params, strict=True)]
        is_sound = equal(found.status, FINISHED) & problem.controls.is_sound
        to_params: list[Maybe] = [None] * len(wanted)
        to_y0 = to_t0 = to_times = None
        if any(wanted) or active.y0 or active.t0:
            problem = problem._replace(controls=problem.controls._replace(is_sound=is_sound))
            to_y0, shares, is_found = self._pulled_back(
                problem, found, wanted, bool(active.y0 or active.t0), cotangent
            )
            to_params, is_sound = spread(shares, wanted), is_sound & is_found
            _warn_of_jumps(equation, problem, found, wanted)
        if active.t0 and to_y0:
            to_t0 = -ops.reduce("add", times(to_y0, equation.slope(problem.params, problem.t0, problem.y0)))
        if active.times:
            to_times = ops.reduce("add", times(cotangent, _slopes(equation, problem, found)), [1])
        shares = unless_failed(
            is_sound, equation.label, [cotangent], [*to_params, to_y0 if active.y0 else None, to_t0, to_times]
        )
        return [*map(plus, totals, shares), *totals[len(shares) :]]

    def _pulled_back(
        self, problem: Problem, found: Solution, wanted: Sequence[bool], wants_y0: bool, cotangent: Atom
    ) -> tuple[Maybe, list[Any], Atom]:
        equation, moving = self.equation, [*chosen(problem.params, wanted), *[problem.y0] * wants_y0]
        size = sum(x.size for x in moving)
        few = _FEW if isinstance(equation.method, Explicit) else _FEW_IF_STIFF
        if size > few or size * cotangent.size > _MOST_TANGENTS:
            given = problem, cotangent, found.attempts, found.segments
            make = functools.partial(Pullback, wanted=tuple(wanted))
            return _primitive(
                (Pullback, *wanted),
                equation,
                given,
                lambda x: pull_back(equation, x[0], wanted, *x[1:]),
                make,
            )
        units = unravel(identity((size, size)), moving)
        of_y0 = units[-1] if wants_y0 else zeros(size, *problem.y0.shape)
        tangents, is_found = _sensitivities(equation, problem, found, spread(units, wanted), of_y0)
        weights = ops.reshape(cotangent, (cotangent.shape[0], 1, *cotangent.shape[1:]))
        shares = unravel(ops.reduce("add", times(tangents, weights), [0, 2]), moving)
        return shares.pop() if wants_y0 else None, shares, is_found


@dataclass(frozen=True)
class Pullback(Solver):
    """Takes a problem, cotangents c and the path. Gives the gradient of c . ys by y0 and the `wanted` parameters.

    A Hessian is symmetric, so both of its own derivatives are gradients of a tangent of ys.
    """

    equation: Equation = field(repr=False)
    given: Callable[[Sequence[Any]], Any] = field(repr=False)
    wanted: tuple[bool, ...]

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return [*[any(active)] * (len(outputs) - 1), False]

    def _gradient(
        self, inputs: Sequence[Atom], directions: Sequence[Maybe], of_ys: Maybe, by: Sequence[bool]
    ) -> tuple[Maybe, list[Maybe]]:
        """The tangent dy of the outputs, and the gradient of c . dy + of_ys . ys, `by` some of the problem's atoms."""
        problem, cotangent, *_ = self.given(inputs)
        atoms, as_problem = flat(problem)

        def both(*own: Atom) -> list[Atom]:
            ys = flow(self.equation, as_problem(own)).ys
            assert ys.op is not None
            tangent = ys.op.jvp(own, directions)[1][0] if any(directions[: len(self.wanted) + 3]) else None
            return [ys, or_zeros(tangent, ys.type)]

        tape, free = subtape(both, [x.type for x in atoms])
        run = vjp.forward(tape, [*free, *atoms], [*[False] * len(free), *by])
        return run.outputs[1], run.reverse([of_ys, cotangent])[len(free) :]

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        size, count = len(flat(self.given(inputs)[0])[0]), len(self.wanted)
        by = [*self.wanted, True, *[False] * (size - count - 1)]
        shares = self._gradient(inputs, tangents[:size], tangents[size], by)[1]
        return emit(self, *inputs), [shares[count], *chosen(shares, self.wanted), None]

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        size, count = len(flat(self.given(sweep.inputs)[0])[0]), len(self.wanted)
        directions = [*spread(cotangents[1:], self.wanted), cotangents[0], *[None] * (size - count - 1)]
        tangent, shares = self._gradient(sweep.inputs, directions, None, sweep.active[:size])
        return [*map(plus, totals, [*shares, tangent]), *totals[size + 1 :]]

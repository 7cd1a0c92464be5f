"""Integrates the adjoint equations backwards along a stored solution, with steps and error control of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fad import ops
from fad.ops.elementwise import where
from fad.ops.table import absolute, ceil, equal, maximum, minimum
from fad.solvers.base import clip, largest, ravel, repeat, row, scan, select, unravel, zeros
from fad.solvers.functions import Function
from fad.solvers.ode.march import Equation, Problem
from fad.solvers.ode.method import Segment, System
from fad.tape import Atom, Maybe, constant
from fad.transforms.control.nested import chosen, present

_MOST_ATTEMPTS = 10**6  # within one step of the solution


class _Sweep(NamedTuple):
    t: Atom
    output: Atom  # the latest whose cotangent has not been added
    adjoint: Atom
    gradient: Maybe  # by all parameters, as one vector
    h: Atom
    is_sound: Atom
    memory: Any


def pull_back(
    equation: Equation,
    problem: Problem,
    wanted: Sequence[bool],
    cotangents: Atom,
    attempts: Atom,
    segments: Segment,
) -> tuple[Atom, list[Atom], Atom]:
    """The cotangents of y0 and of the `wanted` parameters, and whether all went well."""
    params, times, direction, controls = problem.params, problem.times, problem.direction, problem.controls
    moving, state = chosen(params, wanted), problem.y0.type

    def both_slopes(params: Sequence[Atom], t: Atom, y: Atom, adjoint: Atom) -> Atom:
        *shares, to_y = present(equation.slope.cotangents([*params, t, y], [*wanted, False, True], adjoint))
        return ravel(to_y, *shares)

    slopes = Function.of(both_slopes, params, problem.t0.type, state, state).bound(params)
    jacobian = equation.jacobian(params)
    # The equations are linear, so their tolerances go with the size of the cotangents.
    size, rtol = where(largest(cotangents) > 0, largest(cotangents), 1), ops.reduce("minimum", controls.rtol)
    atol = ops.reduce("minimum", where(controls.atol > 0, controls.atol, 1e-6 * rtol))
    q_atol = (
        size * maximum(atol, 1e-15 * largest(problem.y0)) / maximum(absolute(ravel(*moving)), 1)
        if moving
        else None
    )
    atol = size * maximum(clip(atol, 1e-6 * rtol, 1e-2 * rtol), 1e-15)

    def with_outputs(sweep: _Sweep) -> _Sweep:
        is_due = lambda s: (s[0] >= 0) & ((row(times, s[0]) - sweep.t) * direction >= 0)
        output, adjoint = repeat(is_due, lambda s: (s[0] - 1, s[1] + row(cotangents, s[0])), sweep[1:3])
        return sweep._replace(output=output, adjoint=adjoint)

    def stretch(sweep: _Sweep, segment: Segment) -> _Sweep:
        """As far as the segment's start or the next output. Time counts from here, so that a transient can be resolved."""
        sweep, anchor = with_outputs(sweep), sweep.t
        output = row(times, sweep.output)
        stop = where((sweep.output >= 0) & ((output - segment.start) * direction > 0), output, segment.start)
        length, span = absolute(anchor - stop), absolute(segment.end - segment.start)
        point = lambda u: (
            anchor - direction * u,
            segment.at_fraction((absolute(anchor - segment.start) - u) / span),
        )

        def slope(u: Atom, adjoint: Atom) -> tuple[Atom, Maybe]:
            models = [adjoint, *([sweep.gradient] if sweep.gradient else [])]
            found = unravel(slopes(*point(u), adjoint * direction), models)
            return found[0], found[1] if moving else None

        system = System(
            slope,
            lambda u, _: equation.matrices.transposed(jacobian(*point(u))) * direction,
            equation.matrices,
            controls.rtol,
            atol,
            q_atol,
            interpolates=False,
        )

        def attempt(state: tuple[Atom, Atom, _Sweep]) -> tuple[Atom, Atom, _Sweep]:
            u, tries, sweep = state
            pieces = ceil((length - u) / (1.1 * sweep.h))
            h, remaining = (length - u) / pieces, absolute(anchor - problem.t0) - u
            found = equation.method.attempt(
                system, u, sweep.adjoint, sweep.gradient, h, remaining, sweep.memory
            )
            end = where(equal(pieces, 1), length, u + h)
            u, adjoint, gradient = select(found.is_accepted, (end, found.y, found.q), (u, *sweep[2:4]))
            # A step that was cut short says little against a longer one.
            is_short = found.is_accepted & (found.factor >= 1)
            h = where(
                is_short,
                maximum(h * found.factor, sweep.h),
                h * where(found.is_accepted, found.factor, minimum(found.factor, 0.85)),
            )
            is_sound = (found.is_accepted | (h > 1e-15 * u + 1e-30 * span)) & (tries < _MOST_ATTEMPTS)
            return u, tries + 1, _Sweep(anchor, sweep.output, adjoint, gradient, h, is_sound, found.memory)

        goes_on = lambda s: (s[0] < length) & s[2].is_sound
        return repeat(goes_on, attempt, (zeros(), constant(0), sweep))[2]._replace(t=stop)

    def across(sweep: _Sweep, segment: Segment) -> tuple[_Sweep, None]:
        goes_on = lambda s: ((s.t - segment.start) * direction > 0) & s.is_sound
        return repeat(goes_on, lambda s: stretch(s, segment), sweep), None

    end, gradient = row(times, -1), zeros(sum(p.size for p in moving)) if moving else None
    memory = equation.method.memory(problem.y0, equation.matrices)
    first = _Sweep(
        end,
        constant(times.size - 1),
        zeros(*state.shape),
        gradient,
        absolute(end - problem.t0),
        controls.is_sound,
        memory,
    )
    last = with_outputs(scan(across, first, segments, attempts, reverse=True)[0])
    return last.adjoint, unravel(last.gradient, moving) if last.gradient else [], last.is_sound

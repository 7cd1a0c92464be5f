"""Right-hand sides that write into their state, to pin a boundary or to clamp it.

SciPy's solvers keep what is written at the start. Those of solve_ivp keep it after each step too, which no
differential equation describes.
"""

from __future__ import annotations

from collections.abc import Callable

from fad import ops
from fad.errors import UnsupportedError
from fad.ops.table import absolute, equal
from fad.solvers.base import expect, scan, solved
from fad.solvers.ode.flow import flow
from fad.solvers.ode.march import Equation, Problem
from fad.solvers.ode.method import Segment
from fad.tape import Atom, constant


def expect_idle(equation: Equation, problem: Problem, written: Callable[[Atom, Atom], Atom]) -> None:
    """Makes the program fail if the state that is `written` after some step is not the state, within the tolerance."""
    controls, found = problem.controls, flow(equation, problem)

    def look(is_idle: Atom, segment: Segment) -> tuple[Atom, None]:
        change = absolute(written(segment.start, segment.y) - segment.y)
        is_large = change > 10 * (controls.atol + controls.rtol * absolute(segment.y))
        return is_idle & (equal(segment.start, segment.end) | ~ops.reduce("maximum", is_large)), None

    error = lambda _: UnsupportedError(
        f"the function given to {equation.label} changes its state in place, and so moves the solution.",
        "Let it work on a copy, as in y = np.maximum(y, 0), and give the change as a slope or with an event.",
    )
    solved(lambda: expect(scan(look, constant(True), found.segments, found.attempts)[0], error))

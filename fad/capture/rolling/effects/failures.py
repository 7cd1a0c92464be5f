"""Finds the step in which a rolled loop fails on this call, so that Python itself can run that one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fad.ops.check import Failed
from fad.tape import INDEX, Atom, Type, constant
from fad.tape.builder import subtape
from fad.trace.demand import evaluate
from fad.trace.trace import Trace
from fad.transforms.control.loop import Trips, loop

_INTERPRETED = 100  # steps, at most

# From the number of a step and the carry, to whether another step follows and the next carry.
Step = Callable[[Atom, list[Atom]], tuple[Atom, list[Atom]]]


class FailsAt(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


def find(trace: Trace, step: Step, starts: Atom, init: list[Atom]) -> None:
    """Raises FailsAt if a step fails. Each run goes on from the last that passed, so all take about three loops' time."""

    def stretch(stop: Atom, more: Atom, counter: Atom, *carry: Atom) -> list[Atom]:
        def body(state: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            more, carry = step(state[2], state[3:])
            return [more & (state[2] + 1 < stop), more, state[2] + 1, *carry], []

        return loop(body, [more & (counter < stop), more, counter, *carry], (), Trips.WHILE)[0][1:]

    first = [starts, constant(0), *init]
    tape, free = subtape(stretch, [Type((), INDEX), *(x.type for x in first)])
    fixed, state = [trace.peek(x) for x in free], [trace.peek(x) for x in first]
    width, has_failed = 1, False
    while state[0]:
        inputs, compiled = [*fixed, np.asarray(state[1] + width), *state], trace.values.compiled
        try:
            is_long = compiled and state[1] > _INTERPRETED
            state = list(compiled(tape, inputs) if is_long else evaluate(tape, inputs, compiled))  # type: ignore[misc]
        except Failed:
            if width == 1:
                raise FailsAt(int(state[1])) from None
            has_failed = True
        width = max(width // 2, 1) if has_failed else 2 * width

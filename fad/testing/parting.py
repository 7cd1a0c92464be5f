"""Finds the line at which a derivative and finite differences part."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fad import ops
from fad.api.gradients import jit
from fad.errors import FadError, Source
from fad.ops.check import Check
from fad.ops.movement import or_zeros
from fad.ops.window import along, window
from fad.runtime.recording import record
from fad.tape import Atom, Equation, Maybe, Tape, Var, emit
from fad.tape.builder import replay
from fad.trace.flat import traced
from fad.trace.trace import this_trace
from fad.transforms.control.checkpoint import Checkpoint
from fad.transforms.control.cond import Cond
from fad.transforms.control.loop import Scan, Trips
from fad.transforms.jvp import jvp

MAX_STEPS = 200  # of a compiled loop that are looked into. Beyond them the loop's own line is named

# Takes a tangent and the values at the stencil's points.
Agrees = Callable[[np.ndarray, list[np.ndarray]], bool]


class _Value(NamedTuple):
    """A variable at the point, and at the stencil's points. `parted` is where its error comes from, if it has one."""

    atom: Atom
    tangent: Maybe
    around: Sequence[Atom]
    parted: Equation | None = None

    def row(self, t: int) -> _Value:
        take = lambda x: ops.reshape(window(x, along(x.shape, 0, range(t, t + 1))), x.shape[1:])
        return _Value(
            take(self.atom), self.tangent and take(self.tangent), [*map(take, self.around)], self.parted
        )


class _Found(Exception):
    """Leaves the trace, which is not to be compiled."""

    def __init__(self, source: Source | None) -> None:
        self.source = source


class _Follower:
    """Runs a tape in step at all points. A difference that the function discards, as by np.where, is no error."""

    def __init__(self, agrees: Agrees, points: int) -> None:
        self._agrees, self._points, self._peek = agrees, points, this_trace().peek
        self.branch: Equation | None = None  # the first that Python would not take at all points

    def follow(self, tape: Tape, inputs: Sequence[_Value]) -> list[_Value]:
        values: dict[Atom, _Value] = dict(zip(tape.inputs, inputs, strict=True))
        read = lambda atoms: [values.get(x) or _Value(x, None, [x] * self._points) for x in atoms]
        for equation in replay(tape):
            given = read(equation.inputs)
            if equation.outputs:
                values.update(zip(equation.outputs, self._step(equation, given), strict=True))
            elif isinstance(equation.op, Check) and equation.op.decided and self._differs(given[0]):
                self.branch = self.branch or equation
        return read(tape.outputs)

    def _differs(self, value: _Value) -> bool:
        return not all(np.array_equal(self._peek(value.atom), self._peek(x)) for x in value.around)

    def _is_wrong(self, value: _Value) -> bool:
        if not value.atom.is_inexact:
            return self._differs(value)
        tangent = or_zeros(value.tangent, value.atom.type)
        return not self._agrees(self._peek(tangent), [*map(self._peek, value.around)])

    def _step(self, equation: Equation, given: list[_Value]) -> list[_Value]:
        names = [Var(x.type, 0) for x in equation.inputs]
        alone = Tape(tuple(names), (dataclasses.replace(equation, inputs=tuple(names)),), equation.outputs)
        atoms, tangents = jvp(alone, [x.atom for x in given], [x.tangent for x in given])
        around = [emit(equation.op, *point) for point in zip(*(x.around for x in given), strict=True)]
        found = [
            _Value(atom, tangent, [point[k] for point in around] or [atom] * self._points)
            for k, (atom, tangent) in enumerate(zip(atoms, tangents, strict=True))
        ]
        wrong = [*map(self._is_wrong, found)]
        if not any(wrong):
            return found
        causes = [x.parted for x in given if x.parted]
        cause = next(itertools.chain(causes, self._causes_inside(equation, given)), equation)
        return [x._replace(parted=cause) if is_wrong else x for x, is_wrong in zip(found, wrong, strict=True)]

    def _causes_inside(self, equation: Equation, given: list[_Value]) -> Iterator[Equation]:
        op = equation.op
        if isinstance(op, Cond):
            outputs = self.follow(op.yes if self._peek(given[0].atom) else op.no, given[1:])
        elif isinstance(op, Checkpoint):
            outputs = self.follow(op.body, given)
        elif isinstance(op, Scan):
            consts, outputs, xs = op.parts(given)
            count = int(self._peek(consts[0].atom)) if op.length is Trips.COUNTED else op.length
            steps = range(MAX_STEPS) if isinstance(count, Trips) else range(count)[:: -1 if op.reverse else 1]
            for t in steps[:MAX_STEPS]:
                if op.length is Trips.WHILE and not self._peek(outputs[0].atom):
                    break
                outputs = self.follow(op.body, consts + outputs[: op.carries] + [x.row(t) for x in xs])
                yield from (x.parted for x in outputs if x.parted)
        else:
            return
        yield from (x.parted for x in outputs if x.parted)


def parting_line(
    function: Callable[[list[Any]], list[Any]],
    x: list[Any],
    direction: list[Any],
    around: Sequence[list[Any]],
    agrees: Agrees,
) -> Source | None:
    """The first line from which an error in the derivative along `direction` reaches the result."""

    def search(x: list[Any], direction: list[Any], around: Sequence[list[Any]]) -> None:
        recording = record(function, (x,), {}, 0)
        follower = _Follower(agrees, len(around))
        fixed = [_Value(var, None, [var] * len(around)) for var in recording.outer]
        leaves = (
            [traced(leaf).atom for leaf in column] for column in zip(x, direction, *around, strict=True)
        )
        outputs = []
        with contextlib.suppress(FadError):  # a point of the stencil may be outside this path's domain
            outputs = follower.follow(recording.tape, fixed + [_Value(a, t, rest) for a, t, *rest in leaves])
        cause = next((y.parted for y in outputs if y.parted), follower.branch)
        raise _Found(cause.source if cause else None)

    try:
        jit(search, backend="numpy")(x, direction, around)
    except _Found as found:
        return found.source
    return None

"""The function that a solver is given, as a tape with its parameters apart, and its derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.capture.control.reach import Reach
from fad.ops.complex.parts import apart, together
from fad.ops.gather import Gather
from fad.ops.linalg.matrices import identity
from fad.ops.movement import or_zeros
from fad.ops.window import Window
from fad.runtime.compiled import Compiled
from fad.solvers.base import for_each, row, scan, stack
from fad.tape import (
    Atom,
    Builder,
    Const,
    Equation,
    Maybe,
    Tape,
    Type,
    Var,
    building,
    current,
    emit,
    inline,
    subtape,
)
from fad.tape.builder import Names, close, keeping_source, replay, state
from fad.tape.caching import cached_property
from fad.trace.lifting import atom, wrap
from fad.trace.trace import suspended, this_trace
from fad.trace.views import Cell, Region
from fad.transforms import vjp
from fad.transforms.control.callback import Callback
from fad.transforms.repeated import limit

_LARGE = 32  # elements


@dataclass(frozen=True)
class Function:
    """A tape of one result. Its first `count` inputs are parameters, and the others its arguments."""

    tape: Tape
    count: int

    @staticmethod
    def of(body: Callable[..., Atom], params: Sequence[Atom], *types: Type) -> Function:
        """`body(parameters, *arguments)`, which reads nothing else."""
        count = len(params)
        tape, free = subtape(lambda *xs: [body(xs[:count], *xs[count:])], [*(p.type for p in params), *types])
        assert not free
        return Function(tape, count)

    @property
    def result(self) -> Type:
        return self.tape.outputs[0].type

    @property
    def is_opaque(self) -> bool:
        return any(isinstance(e.op, Callback) for tape in self.tape.walk() for e in tape.equations)

    @cached_property
    def program(self) -> Compiled:
        """Of the parameters and the arguments, as arrays. It is compiled when it is first called."""
        return Compiled(_Inlined(self.tape), name="a solver's function")

    def __call__(self, params: Sequence[Atom], *arguments: Atom) -> Atom:
        return inline(self.tape, [*params, *arguments])[0]

    def bound(self, params: Sequence[Atom]) -> Callable[..., Atom]:
        """The function of its arguments alone. What depends only on the parameters is emitted now, once."""
        rest, values = self.hoisted(params, lambda e: not any(var.type.is_dynamic for var in e.outputs))
        return functools.partial(rest, values)

    def hoisted(
        self, params: Sequence[Atom], is_wanted: Callable[[Equation], bool]
    ) -> tuple[Function, list[Atom]]:
        """Emits the wanted equations that depend only on the parameters. Gives the rest, and its parameters."""
        names, rest = Names(zip(self.tape.inputs[: self.count], params, strict=True)), []
        for equation in replay(self.tape):
            if all(x in names or isinstance(x, Const) for x in equation.inputs) and is_wanted(equation):
                names.bind(equation.outputs, emit(equation.op, *names.read(equation.inputs)))
            else:
                rest.append(equation)
        tape, free = close(self.tape.inputs[self.count :], rest, self.tape.outputs)
        return Function(tape, len(free)), names.read(free)

    def tangent(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Atom:
        """`inputs` are the parameters and the arguments."""
        return or_zeros(limit.jvp(self.tape, inputs, tangents)[1][0], self.result)

    def cotangents(self, inputs: Sequence[Atom], active: Sequence[bool], cotangent: Atom) -> list[Maybe]:
        """None for just those inputs that are not `active`."""
        found = limit.reverse(vjp.forward(self.tape, inputs, active), inputs, [cotangent], ())
        return [or_zeros(x, own.type) if a else None for x, own, a in zip(found, inputs, active, strict=True)]

    def transposed_jacobian(self, inputs: Sequence[Atom]) -> Atom:
        """By the last argument, a vector: row i is the derivative by its element i."""
        (n,) = inputs[-1].shape
        return for_each(
            lambda unit: self.tangent(inputs, [*[None] * (len(inputs) - 1), unit]), identity((n, n))
        )


class _Inlined:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __call__(self, *arrays: Any) -> Any:
        return wrap(inline(self._tape, [atom(x) for x in arrays])[0])


def compiled(f: Function, params: Sequence[Any]) -> Callable[..., Any]:
    """A plain function of real arguments, for real parameters."""
    program, given, models = f.program, [np.asarray(p, order="C") for p in params], f.tape.inputs[f.count :]

    def call(*arguments: Any) -> Any:
        arrays = [
            np.asarray(x, model.dtype, order="C").reshape(model.shape)
            for x, model in zip(arguments, models, strict=True)
        ]
        if state.builder is None:
            return program(*given, *arrays)
        with suspended():  # Python has asked for a solver's result while it traces
            return program(*given, *arrays)

    return call


def _picks_a_part(equation: Equation) -> bool:
    """Of a large array, whose other elements then need no derivative. Or it is work on indices."""
    if not any(x.is_inexact for x in (*equation.inputs, *equation.outputs)):
        return not equation.op.subtapes
    is_pick = isinstance(equation.op, Window | Gather) and equation.inputs[0].size > _LARGE
    return is_pick and 4 * equation.outputs[0].size <= equation.inputs[0].size


class _Evaluation(Region):
    """Of a solver's function that may fill work arrays."""

    def __init__(self, parent: Builder) -> None:
        super().__init__(parent)
        self.unchecked: dict[Cell, None] = {}


def defers_check(cell: Cell) -> bool:
    """In such a function a cell's `on_read` waits, since it does not apply if the function fills the array."""
    builder: Builder | None = current()
    while builder and builder is not cell.scope:
        if isinstance(builder, _Evaluation):
            builder.unchecked[cell] = None
            return True
        builder = builder.parent
    return False


def _with_writes(
    written: list[Cell], body: Callable[..., Sequence[Atom]], types: Sequence[Type]
) -> tuple[Tape, list[Var]]:
    """`subtape`, for a body that may write into arrays from outside it. Those are put back, and listed."""
    region = _Evaluation(current())
    try:
        with building(region):
            found = region.finish(body(*map(region.new_input, types)))
    finally:
        region.is_open, written[:] = False, region.journal
        region.swap()
    for cell in region.unchecked:
        if cell.on_read and cell not in region.journal:
            cell.on_read(cell.value)
    return found


def record(
    body: Callable[..., Atom],
    starts: Sequence[Atom],
    used: Any,
    label: str,
    written: list[Cell] | None = None,
) -> tuple[Function, list[Atom]]:
    """Traces `body`, which calls the user's functions and objects in `used`. Also gives its parameters.

    `starts` are typical arguments. If there is a list `written`, it gets the outer arrays that the body writes into.
    """
    reach, as_tape = Reach(used), subtape if written is None else functools.partial(_with_writes, written)

    def whole(*arguments: Atom) -> list[Atom]:
        this_trace().starts.update(zip(arguments, starts, strict=True))
        try:
            result = body(*arguments)
            reach.check_unchanged(
                f"the function given to {label}, whose Python runs only once", "Keep it pure."
            )
        finally:
            reach.undo_changes()  # the solver may yet be called in another way
        return [result]

    with keeping_source() as builder:
        builder.source = None  # its equations belong to its own lines
        tape, free = as_tape(whole, [x.type for x in starts])
        sizes = this_trace().sizes
        if lengths := [x for x in free if x in sizes.symbols and x.depth <= 0]:
            # A rule reads whole parameters and their cotangents, so those must have no slack.
            for length in lengths:
                int(sizes.of(length))
            tape, free = as_tape(whole, [x.type for x in starts])
    return _with_real_parameters(*Function(tape, len(free)).hoisted(free, _picks_a_part))


def _with_real_parameters(f: Function, params: list[Atom]) -> tuple[Function, list[Atom]]:
    """The rules of the solvers take one direction for each element of a parameter, and a complex one has two."""
    if not any(p.is_complex for p in params):
        return f, params
    parts, types = apart(params), [x.type for x in f.tape.inputs[f.count :]]
    return Function.of(lambda given, *arguments: f(together(given, params), *arguments), parts, *types), parts


def each_in_turn(function: Callable[..., Atom], *points: Atom) -> list[Atom]:
    """The function at a few points, from one copy of its code."""
    values = scan(lambda _, x: (None, function(x)), None, stack(points), len(points))[1]
    return [row(values, k) for k in range(len(points))]

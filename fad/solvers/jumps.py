"""Finds a jump of a function at a place that moves with a differentiated value.

An integral over such a jump has a derivative that no integral of the function's own derivative contains.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from fad import ops
from fad.ops import table
from fad.ops.elementwise import Cast
from fad.ops.movement import StopGradient
from fad.ops.notice import warn
from fad.ops.sort import Argsort, Extremes
from fad.ops.table import absolute, equal, not_equal
from fad.solvers.base import branch, row, scan, select, stack, zeros
from fad.solvers.functions import Function, each_in_turn
from fad.tape import FLOAT, Atom, Equation, Primitive, Tape, constant, emit
from fad.tape.builder import Names, replay
from fad.transforms.control.cond import Cond
from fad.transforms.control.loop import Scan
from fad.transforms.control.nested import chosen, least_flags, split

_ROUNDINGS = (table.floor, table.ceil, table.trunc, table.rint, table.floor_divide)
_SAWS = (table.remainder, table.fmod)
_STEPS = (table.less, table.less_equal, table.sign, table.signbit, table.copysign, *_ROUNDINGS, *_SAWS)
_HALVINGS = 50


def _is_step(equation: Equation) -> bool:
    op, results = equation.op, equation.outputs
    is_index = isinstance(op, Cast | Argsort | Extremes) and equation.inputs[0].is_float
    is_index = is_index and results[0].dtype.kind in "iu"
    is_choice = op is equal and all(x.is_float and x.fill is None for x in equation.inputs)  # of the largest
    return (op in _STEPS or is_index or is_choice) and not results[0].type.is_dynamic


def _inside(op: Cond | Scan, moving: Sequence[bool]) -> list[bool]:
    """Which inputs of the arms, or of some step, move."""
    if isinstance(op, Cond):
        return list(moving[1:])
    consts, carry, xs = op.parts(moving)
    return consts + least_flags(carry, lambda now: _outputs(op.body, consts + now + xs)) + xs


def _outputs(tape: Tape, inputs: Sequence[bool]) -> list[bool]:
    found = _moving(tape, inputs)
    return [x in found for x in tape.outputs]


def _moving(tape: Tape, inputs: Sequence[bool]) -> set[Atom]:
    """What depends on these inputs, be it only through an index or a comparison."""
    found: set[Atom] = set(chosen(tape.inputs, inputs))
    for equation in tape.equations:
        op, flags = equation.op, [x in found for x in equation.inputs]
        if isinstance(op, Cond | Scan) and any(flags):
            for inner in op.subtapes:
                found.update(chosen(equation.outputs, _outputs(inner, _inside(op, flags))))
        elif any(flags) and not isinstance(op, StopGradient):
            found.update(equation.outputs)
    return found


def may_jump(tape: Tape, active: Sequence[bool]) -> bool:
    moving = _moving(tape, active)
    for equation in tape.equations:
        op, flags = equation.op, [x in moving for x in equation.inputs]
        if any(flags) and _is_step(equation):
            return True
        if any(flags) and isinstance(op, Cond | Scan):
            inner = _inside(op, flags)
            if any(may_jump(body, inner) for body in op.subtapes):
                return True
    return False


def _side(op: Primitive, result: Atom, *operands: Atom) -> Atom:
    """What stays the same between two steps of an operation."""
    if op in _SAWS and result.is_float:
        return table.rint((operands[0] - result) / operands[1])
    return table.signbit(operands[1]) if op is table.copysign else result


def _with_region(
    active: Sequence[bool], tape: Tape, inputs: Sequence[Atom], before: Sequence[Atom]
) -> list[Atom]:
    """The outputs, and two sums that change with the outcome of any comparison: of the others, and of moving values."""
    moving, names, sums = _moving(tape, active), Names(zip(tape.inputs, inputs, strict=True)), list(before)
    for k, equation in enumerate(replay(tape)):
        op, operands, flags = equation.op, names.read(equation.inputs), [x in moving for x in equation.inputs]
        if isinstance(op, Cond | Scan):
            found = op.carrying(operands, sums, functools.partial(_with_region, _inside(op, flags)))
            outputs, sums = split(found, len(equation.outputs))
        else:
            outputs = list(emit(op, *operands))
        names.bind(equation.outputs, outputs)
        if _is_step(equation) and outputs[0].size:
            outcomes = ops.cast(ops.reshape(_side(op, outputs[0], *operands), (outputs[0].size,)), FLOAT)
            weights = ops.cast(ops.iota(outcomes.shape), FLOAT) + math.sqrt(k + 2.5)
            sums[any(flags)] += ops.reduce("add", outcomes * weights)
    return [*names.read(tape.outputs), *sums]


def jumps_along(
    f: Function,
    params: Sequence[Atom],
    active: Sequence[bool],
    path: Callable[[Atom], Sequence[Atom]],
    slack: Atom,
) -> Atom:
    """Whether `f` so jumps, by more than `slack`, between its arguments `path(0)` and `path(1)`."""
    region = lambda s: stack(_with_region(active, f.tape, [*params, *path(s)], [zeros(), zeros()])[1:])
    ends = constant(0.0), constant(1.0)
    first, last = each_in_turn(region, *ends)

    def halve(bracket: tuple[Atom, ...], _: None) -> tuple[tuple[Atom, ...], None]:
        low, high, below, above = bracket
        found = region(middle := (low + high) * 0.5)
        return select(
            equal(row(found, 1), row(first, 1)), (middle, high, found, above), (low, middle, below, found)
        ), None

    def search() -> Atom:
        low, high, below, above = scan(halve, (*ends, first, last), None, _HALVINGS)[0]
        values = each_in_turn(lambda s: f(params, *path(s)), low, high, *ends)
        size = sum(map(absolute, values[1:]), absolute(values[0]))
        is_large = absolute(values[1] - values[0]) > 1e-6 * size + slack
        return ops.reduce("maximum", is_large) & equal(row(below, 0), row(above, 0))

    return branch(not_equal(row(first, 1), row(last, 1)), search, lambda: constant(False))


def warn_of_jump(what: str, advice: str, where: Atom) -> None:
    warn(
        f"{what} jumps at a place that depends on a differentiated value. The derivative misses how that place moves.",
        advice,
        where=where,
    )

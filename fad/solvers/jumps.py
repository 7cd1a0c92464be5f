"""Finds a jump of a function at a place that moves with a differentiated value.

An integral over such a jump has a derivative that no integral of the function's own derivative contains.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fad import ops
from fad.ops import table
from fad.ops.notice import warn
from fad.ops.table import absolute, equal, not_equal
from fad.solvers.base import branch, row, scan, select, stack, zeros
from fad.solvers.functions import Function, each_in_turn
from fad.tape import FLOAT, Atom, Primitive, Tape, constant, emit
from fad.tape.builder import Names, replay
from fad.transforms.control.cond import Cond
from fad.transforms.jvp import active_variables

_ROUNDINGS = (table.floor, table.ceil, table.trunc, table.rint, table.floor_divide)
_SAWS = (table.remainder, table.fmod)
_STEPS = (table.less, table.less_equal, table.sign, table.signbit, table.copysign, *_ROUNDINGS, *_SAWS)
_HALVINGS = 50


def may_jump(tape: Tape, active: Sequence[bool]) -> bool:
    moving = active_variables(tape, active)
    for equation in tape.equations:
        flags = [x in moving for x in equation.inputs]
        inner = equation.op.subtapes if isinstance(equation.op, Cond) else ()
        if any(flags) and (equation.op in _STEPS or any(may_jump(arm, flags[1:]) for arm in inner)):
            return True
    return False


def _side(op: Primitive, result: Atom, *operands: Atom) -> Atom:
    """What stays the same between two steps of an operation."""
    if op in _SAWS and result.is_float:
        return table.rint((operands[0] - result) / operands[1])
    return table.signbit(operands[1]) if op is table.copysign else result


def _region(tape: Tape, inputs: Sequence[Atom], active: Sequence[bool]) -> Atom:
    """Two numbers that change with the outcome of any comparison: of the others, and of those on `active` values."""
    moving, names = active_variables(tape, active), Names(zip(tape.inputs, inputs, strict=True))
    sums = [zeros(), zeros()]
    for k, equation in enumerate(replay(tape)):
        op, operands, flags = equation.op, names.read(equation.inputs), [x in moving for x in equation.inputs]
        names.bind(equation.outputs, outputs := emit(op, *operands))
        if op in _STEPS and outputs[0].size:
            outcomes = ops.cast(ops.reshape(_side(op, outputs[0], *operands), (outputs[0].size,)), FLOAT)
            weights = ops.cast(ops.iota(outcomes.shape), FLOAT) + math.sqrt(k + 2.5)
            sums[any(flags)] += ops.reduce("add", outcomes * weights)
        elif isinstance(op, Cond):
            yes, no = (lambda arm=arm: _region(arm, operands[1:], flags[1:]) for arm in op.subtapes)  # noqa: B023
            inner = branch(operands[0], yes, no)
            sums = [total + row(inner, j) for j, total in enumerate(sums)]
    return stack(sums)


def jumps_along(
    f: Function,
    params: Sequence[Atom],
    active: Sequence[bool],
    path: Callable[[Atom], Sequence[Atom]],
    slack: Atom,
) -> Atom:
    """Whether `f` so jumps, by more than `slack`, between its arguments `path(0)` and `path(1)`."""
    region = lambda s: _region(f.tape, [*params, *path(s)], active)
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

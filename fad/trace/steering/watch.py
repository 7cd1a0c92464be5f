"""Notices for fad.cond and fad.while_loop, whose decisions only the running program knows.

They are emitted unarmed, since a trace cannot tell yet what will be differentiated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fad import ops
from fad.errors import Source, user_source
from fad.ops import table
from fad.ops.elementwise import Cast, where
from fad.ops.movement import Reshape, Transpose
from fad.ops.notice import Concern, Notice
from fad.ops.reduce import Reduce
from fad.tape import Atom, Equation, Tape, Var, emit, full
from fad.trace.steering.causes import EQUALITY, ONLY_COMPARED
from fad.trace.steering.flow import is_equality
from fad.trace.steering.probe import comparisons_in
from fad.trace.trace import this_trace
from fad.transforms.control.checkpoint import Checkpoint
from fad.transforms.control.cond import Cond
from fad.transforms.control.loop import Scan
from fad.transforms.control.nested import recompute

TOLERANCE = 1e-2  # a positive bound up to this, on a size, is taken for a tolerance


def _may_be_flat(atom: Atom, steps: int = 6) -> bool:
    """Whether the last few operations could hold a value constant over a region, as a mask or a ramp does."""
    op = atom.op
    if op in (table.maximum, table.minimum, where) or (type(op) is Cast and not atom.operands[0].is_inexact):
        return True
    if isinstance(op, Reduce) and op.kind in ("maximum", "minimum"):  # it equals one of its operands
        return atom.operands[0].op is not table.absolute
    return steps > 0 and any(x.is_inexact and _may_be_flat(x, steps - 1) for x in atom.operands)


def _if_unequal(test: Atom, comparison: Equation) -> Atom:
    (result,) = comparison.outputs
    apart: dict[Atom, Atom] = {result: full(result.type, comparison.op is not table.equal)}

    def may_change(atom: Atom) -> bool:
        return (
            isinstance(atom, Var)
            and atom.op is not None
            and not atom.is_inexact
            and atom.serial > result.serial
        )

    return recompute([test], apart, may_change)[0]


def watch_branch(test: Atom, source: Source | None = None) -> None:
    """Notices a test that would come out the other way if no differentiated value equalled anything."""
    for comparison in comparisons_in(test):
        sides = comparison.inputs
        if is_equality(comparison) and _may_be_active(sides) and not any(map(_may_be_flat, sides)):
            notice = Notice(Concern(*EQUALITY, source or user_source()), False, any)
            emit(notice, table.not_equal(test, _if_unequal(test, comparison)), *sides)


def _starts_without_derivative(active: Sequence[bool]) -> bool:
    size, *carry = active
    return size and not all(carry)


def watch_start(test: Atom, carry: Sequence[Atom], source: Source | None = None) -> None:
    """Notices a loop that takes no step, because a differentiated size is within a tolerance from the start."""
    for comparison in comparisons_in(test):
        if comparison.op in (table.less, table.less_equal):
            for size, bound in (comparison.inputs, comparison.inputs[::-1]):
                is_bound = bound.fill is None or 0 < bound.fill <= TOLERANCE
                if is_bound and _is_size(size) and _may_be_active([size]):
                    is_within = ops.reduce("minimum", (size <= bound) & (bound <= TOLERANCE))
                    notice = Notice(
                        Concern(*ONLY_COMPARED, source or user_source()), False, _starts_without_derivative
                    )
                    emit(notice, ~test & is_within, size, *(x for x in carry if x.is_inexact))


def _is_size(atom: Atom, steps: int = 4) -> bool:
    """Whether this comes from an absolute value, a norm or a sum of squares."""
    op, operands = atom.op, atom.operands
    if op in (table.absolute, table.length, table.sqrt, table.square, table.hypot, table.modulus):
        return True
    is_square = len(operands) >= 2 and _origin(operands[-1]) is _origin(operands[-2])
    return is_square or (
        steps > 0 and op is not table.subtract and any(_is_size(x, steps - 1) for x in operands)
    )


def _origin(atom: Atom) -> Atom:
    while isinstance(atom.op, Reshape | Transpose):
        atom = atom.operands[0]
    return atom


def _may_be_active(atoms: Sequence[Atom]) -> bool:
    return any(map(this_trace().carries_derivative, atoms))


def armed(tape: Tape, notices: set[Equation]) -> Tape:
    """The tape with these notices armed, however deep they lie."""

    def rewritten(equation: Equation) -> Equation:
        op = equation.op
        if isinstance(op, Notice) and equation in notices:
            return Equation(Notice(op.concern, True), equation.inputs[:1], (), equation.source)
        if isinstance(op, Scan | Checkpoint):
            op = dataclasses.replace(op, body=armed(op.body, notices))
        elif isinstance(op, Cond):
            op = dataclasses.replace(op, yes=armed(op.yes, notices), no=armed(op.no, notices))
        return dataclasses.replace(equation, op=op)

    if not notices or all(notices.isdisjoint(inner.equations) for inner in tape.walk()):
        return tape
    return dataclasses.replace(tape, equations=tuple(map(rewritten, tape.equations)))

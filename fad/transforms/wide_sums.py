"""Makes the reverse sweep's long sums of float16 and bfloat16 cotangents in float32.

A cotangent has its variable's dtype, and a sum in bfloat16 stops growing after 256 equal terms. So an array that
is read many times, by a lookup or by the steps of a loop, is read through a float32 copy. No value changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fad.ops.elementwise import Cast, cast
from fad.ops.gather import Gather
from fad.ops.movement import Broadcast, Mark, Reshape, Transpose
from fad.ops.ragged import Take
from fad.ops.window import Window
from fad.tape import Atom, Builder, Tape, emit
from fad.tape.builder import Names, building, replay
from fad.tape.dtypes import HALVES, working
from fad.transforms.control.checkpoint import Checkpoint, checkpoint
from fad.transforms.control.cond import Cond, cond
from fad.transforms.control.loop import Scan, loop
from fad.transforms.control.nested import split
from fad.transforms.jvp import active_variables


def with_wide_sums(tape: Tape, active: Sequence[bool]) -> Tape:
    equations = (equation for part in tape.walk() for equation in part.equations)
    if not any(
        isinstance(e.op, Gather | Take | Scan) and any(x.dtype in HALVES for x in e.inputs) for e in equations
    ):
        return tape
    builder = Builder()
    with building(builder):
        return builder.finish(_inline(tape, [builder.new_input(x.type) for x in tape.inputs], active, False))[
            0
        ]


def _wide(x: Atom, is_active: bool) -> Atom:
    return cast(x, working(x.dtype)) if is_active and not x.type.is_dynamic else x


def _as_declared(values: Sequence[Atom], variables: Sequence[Atom]) -> list[Atom]:
    return [cast(x, variable.dtype) for x, variable in zip(values, variables, strict=True)]


def _inline(tape: Tape, inputs: Sequence[Atom], active: Sequence[bool], is_in_loop: bool) -> list[Atom]:
    """An input may be wider than the tape's. So is then whatever only moves its elements."""
    found, names = active_variables(tape, active), Names(zip(tape.inputs, inputs, strict=True))
    for equation in replay(tape):
        operands, flags = names.read(equation.inputs), [x in found for x in equation.inputs]
        results: Sequence[Atom]
        match op := equation.op:
            case Scan():
                results = _loop(op, operands, equation.inputs, flags)
            case Cond():
                yes, no = (partial(_inline, arm, operands[1:], flags[1:], is_in_loop) for arm in op.subtapes)
                results = cond(operands[0], yes, no)
            case Checkpoint():
                results = checkpoint(partial(_inline, op.body, operands, flags, is_in_loop))
            case Cast():
                results = [cast(operands[0], op.dtype)]
            # A step that reads little of its carry must not pay for all of it.
            case Gather() | Take() if not is_in_loop or equation.outputs[0].size >= operands[0].size:
                results = emit(op, _wide(operands[0], flags[0]), *operands[1:])
            case Gather() | Window() | Take() | Broadcast() | Reshape() | Transpose() | Mark():
                results = emit(op, *operands)
            case _:
                results = emit(op, *_as_declared(operands, equation.inputs))
        names.bind(equation.outputs, results)
    return _as_declared(names.read(tape.outputs), tape.outputs)


def _loop(
    op: Scan, operands: Sequence[Atom], variables: Sequence[Atom], active: Sequence[bool]
) -> list[Atom]:
    consts = list(map(_wide, operands[: op.consts], active))
    init, xs = split(_as_declared(operands[op.consts :], variables[op.consts :]), op.carries)

    def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        carry, ys = split(_inline(op.body, consts + carry + slices, op.moving(active)[0], True), op.carries)
        return carry, ys

    carry, ys = loop(step, init, xs, op.length_of(operands), op.reverse)
    return carry + ys

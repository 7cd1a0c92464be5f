"""Turns the armed notices of a finished tape, however deep in its loops and branches, into results."""

from __future__ import annotations

from collections.abc import Sequence

from fad import ops
from fad.ops.notice import Concern, Notice
from fad.tape import BOOL, Atom, Primitive, Tape, Type, emit, full, subtape
from fad.tape.builder import Names, replay
from fad.transforms.control.cond import Cond
from fad.transforms.control.loop import Scan
from fad.transforms.control.nested import split


def concerns_of(*tapes: Tape) -> list[Concern]:
    every = (e.op for tape in tapes for inner in tape.walk() for e in inner.equations)
    return list(dict.fromkeys(op.concern for op in every if type(op) is Notice and op.is_armed))


def with_flags(tape: Tape, concerns: Sequence[Concern]) -> Tape:
    """The tape with a further output for each concern, which says whether it arose."""

    def body(*inputs: Atom) -> list[Atom]:
        return _inline(tape, inputs, dict.fromkeys(concerns, full(Type((), BOOL), False)))

    return subtape(body, [var.type for var in tape.inputs])[0]


def _inline(tape: Tape, inputs: Sequence[Atom], before: dict[Concern, Atom]) -> list[Atom]:
    """Emits the tape. Gives its outputs, and then the flags as they are after it."""
    names, flags = Names(zip(tape.inputs, inputs, strict=True)), dict(before)
    for equation in replay(tape):
        op, operands = equation.op, names.read(equation.inputs)
        if type(op) is Notice:
            if op.is_armed and operands[0].size:
                flags[op.concern] = flags[op.concern] | ops.reduce("maximum", operands[0])
        elif op.subtapes and (inside := concerns_of(*op.subtapes)):
            results = _nested(op, operands, {concern: flags[concern] for concern in inside})
            outputs, after = split(results, len(equation.outputs))
            names.bind(equation.outputs, outputs)
            flags.update(zip(inside, after, strict=True))
        else:
            names.bind(equation.outputs, emit(op, *operands))
    return [*names.read(tape.outputs), *flags.values()]


def _nested(op: Primitive, inputs: Sequence[Atom], flags: dict[Concern, Atom]) -> list[Atom]:
    """Likewise for one equation that contains tapes."""
    if not isinstance(op, Cond | Scan):  # it differs from its one tape only in how it is differentiated
        return _inline(op.subtapes[0], inputs, flags)
    inside = lambda tape, given, state: _inline(tape, given, dict(zip(flags, state, strict=True)))
    return op.carrying(inputs, [*flags.values()], inside)

"""Batching: a tape over a new leading axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fad.ops.movement import with_batch
from fad.tape import Atom, Tape, Type, current, emit, subtape
from fad.tape.builder import Names, replay


def batch(
    tape: Tape, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]
) -> tuple[list[Atom], list[bool]]:
    """Emits the tape for inputs of which the `mapped` have a batch axis. Says which outputs have one."""
    names = Names(zip(tape.inputs, inputs, strict=True))
    lanes: dict[Atom, bool] = dict(zip(tape.inputs, mapped, strict=True))
    for equation in replay(tape):
        operands = names.read(equation.inputs)
        incoming = [lanes.get(atom, False) for atom in equation.inputs]
        if any(incoming):
            outputs, outgoing = equation.op.batch(size, incoming, operands)
            lanes.update(zip(equation.outputs, outgoing, strict=True))
        else:
            outputs = emit(equation.op, *operands)
        names.bind(equation.outputs, outputs)
    return names.read(tape.outputs), [lanes.get(atom, False) for atom in tape.outputs]


def mapped_outputs(tape: Tape, size: int, mapped: Sequence[bool]) -> list[bool]:
    """Which outputs batching gives a batch axis."""
    found: list[bool] = []

    def trial(*inputs: Atom) -> list[Atom]:
        found.extend(batch(tape, size, mapped, inputs)[1])
        return []

    subtape(
        trial, [Type((size,) * m + var.shape, var.dtype) for var, m in zip(tape.inputs, mapped, strict=True)]
    )
    return found


def with_lanes(size: int, has: Sequence[bool], wanted: Sequence[bool], atoms: Sequence[Atom]) -> list[Atom]:
    """Gives a batch axis to those atoms that should have one and do not."""
    return with_batch(size, [h or not w for h, w in zip(has, wanted, strict=False)], atoms)


def over_lanes(
    size: int, function: Callable[..., Sequence[Atom]], inputs: Sequence[Atom]
) -> tuple[list[Atom], list[bool]]:
    """Emits `function` for each slice of `inputs` along their first axis. Says which results got that axis."""

    def lane(*slices: Atom) -> Sequence[Atom]:
        current().root.starts.update(zip(slices, inputs, strict=True))
        return function(*slices)

    tape, free = subtape(lane, [Type(x.shape[1:], x.dtype) for x in inputs])
    return batch(tape, size, [False] * len(free) + [True] * len(inputs), [*free, *inputs])

"""What the primitives that contain tapes have in common."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fad.ops.check import Check
from fad.ops.elementwise import where
from fad.ops.gather import Gather, Scatter
from fad.ops.notice import Notice
from fad.tape import (
    DYNAMIC,
    Atom,
    Const,
    Primitive,
    Tape,
    Type,
    Var,
    emit,
    inline,
    interpreter,
)
from fad.tape.builder import Names, close, keeping_source, replay

_T = TypeVar("_T")


def chosen(items: Iterable[_T], flags: Iterable[Any]) -> list[_T]:
    return list(itertools.compress(items, flags))


def present(items: Iterable[_T | None]) -> list[_T]:
    return [item for item in items if item is not None]


def spread(items: Iterable[_T], flags: Iterable[Any]) -> list[_T | None]:
    """The inverse of `chosen`, with None in the other places."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def split(items: Sequence[_T], *lengths: int) -> list[list[_T]]:
    """Pieces of these lengths, and the rest."""
    ends = [0, *itertools.accumulate(lengths), len(items)]
    return [list(items[start:stop]) for start, stop in itertools.pairwise(ends)]


def is_dynamic(atom: Atom) -> bool:
    return DYNAMIC in atom.shape


def narrowed(tape: Tape, outputs: Sequence[bool]) -> tuple[Tape, list[bool]]:
    """The tape for some of its outputs, and which of its inputs it still reads."""
    smaller, free = close((), tape.equations, chosen(tape.outputs, outputs))
    used = set(free)
    return smaller, [var in used for var in tape.inputs]


def with_inputs(tape: Tape, inputs: Sequence[Var]) -> Tape:
    return Tape(tuple(inputs), tape.equations, tape.outputs)


def recompute(
    wanted: Sequence[Atom], given: Mapping[Atom, Atom], is_local: Callable[[Atom], bool]
) -> list[Atom]:
    """Emits the definitions of `wanted` again, back to the variables that are `given` or not local."""
    names = dict(given)
    is_missing = lambda atom: atom not in names and not isinstance(atom, Const) and is_local(atom)
    pending = list(wanted)[::-1]
    with keeping_source() as builder:
        while pending:
            var = pending[-1]
            if not is_missing(var):
                pending.pop()
                continue
            assert isinstance(var, Var) and var.equation is not None
            equation = var.equation
            missing = [atom for atom in equation.inputs if is_missing(atom)]
            pending += missing[::-1]
            if not missing:
                builder.source = equation.source
                results = emit(equation.op, *(names.get(atom, atom) for atom in equation.inputs))
                for output, result in zip(equation.outputs, results, strict=True):
                    names.setdefault(output, result)
    return [names.get(atom, atom) for atom in wanted]


class Nesting(Primitive):
    """A primitive that contains tapes."""

    foldable = False

    def only_if(self, active: Atom, inputs: Sequence[Atom]) -> Sequence[Atom]:
        """Emits the equation so that it neither fails nor runs for ever unless the scalar `active` holds."""
        raise NotImplementedError(self)


def only_if(tape: Tape, active: Atom, inputs: Sequence[Atom]) -> list[Atom]:
    """Inlines a tape that a batch runs in all lanes, though only the `active` ones would have reached it."""
    names = Names(zip(tape.inputs, inputs, strict=True))
    for equation in replay(tape):
        op, operands = equation.op, names.read(equation.inputs)
        if isinstance(op, Check):
            operands[0] = operands[0] | ~active
        elif isinstance(op, Notice):
            operands[0] = operands[0] & active
        elif isinstance(op, Gather | Scatter):  # an unchecked index could reach into another lane's array
            first = len(operands) - len(op.axes)
            operands[first:] = [i if i.depth < 0 else where(active, i, 0) for i in operands[first:]]
        names.bind(
            equation.outputs, op.only_if(active, operands) if isinstance(op, Nesting) else emit(op, *operands)
        )
    return names.read(tape.outputs)


@dataclass(frozen=True)
class Wrapper(Nesting):
    body: Tape

    @property
    def subtapes(self) -> tuple[Tape, ...]:
        return (self.body,)

    def infer(self, *inputs: Type) -> Sequence[Type]:
        assert list(inputs) == [var.type for var in self.body.inputs]
        return [atom.type for atom in self.body.outputs]

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return interpreter.run(self.body, inputs)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return inline(self.body, inputs)

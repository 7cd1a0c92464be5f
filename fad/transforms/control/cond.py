"""The branch primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fad import ops
from fad.loops.arrays import Array, Lowering, is_tiny
from fad.loops.statements import If
from fad.ops.movement import or_zeros
from fad.tape import (
    BOOL,
    Atom,
    Maybe,
    Primitive,
    Sweep,
    Tape,
    Type,
    Var,
    current,
    emit,
    inline,
    interpreter,
    subtape,
)
from fad.tape.builder import Builder, building
from fad.transforms.batch import batch, mapped_outputs, with_lanes
from fad.transforms.control.loop_reverse import Linearised, linearise
from fad.transforms.control.nested import Nesting, chosen, narrowed, only_if, split, spread, with_inputs
from fad.transforms.jvp import active_outputs, jvp

Branch = Callable[[], Sequence[Maybe]]


def cond(test: Atom, yes: Branch, no: Branch, final: bool = False) -> list[Any]:
    """Emits a choice between two functions. A result that only one of them has is zero in the other."""
    if test.fill is not None:
        return list((yes if test.fill else no)())
    builders = [current().child(), current().child()]
    results = []
    for builder, branch in zip(builders, (yes, no), strict=True):
        try:
            with building(builder):
                results.append(branch())
        finally:
            builder.is_open = False
    return join(test, builders, results, final)


def join(
    test: Atom, builders: Sequence[Builder], results: Sequence[Sequence[Maybe]], final: bool = False
) -> list[Any]:
    """Emits the choice between two branches that are already built."""
    pairs = list(zip(*results, strict=True))
    differs = [a is not b for a, b in pairs]
    types = [(a or b).type for a, b in chosen(pairs, differs)]
    closed = [
        builder.finish([or_zeros(x, type) for x, type in zip(chosen(own, differs), types, strict=True)])
        for builder, own in zip(builders, results, strict=True)
    ]
    operands: list[Var] = list(dict.fromkeys(closed[0][1] + closed[1][1]))
    yes, no = (with_inputs(tape, operands) for tape, _ in closed)
    outputs = emit(Cond(yes, no, final), test, *operands)
    return [new or same for new, (same, _) in zip(spread(outputs, differs), pairs, strict=True)]


@dataclass(frozen=True)
class Cond(Nesting):
    """Takes a bool scalar and the inputs of both tapes."""

    yes: Tape
    no: Tape
    final: bool = field(default=False, repr=False)  # already expanded

    @property
    def subtapes(self) -> tuple[Tape, ...]:
        return self.yes, self.no

    def _each(self, test: Atom, rule: Callable[[Tape], Sequence[Maybe]], final: bool = False) -> list[Any]:
        return cond(test, lambda: rule(self.yes), lambda: rule(self.no), final)

    def infer(self, *inputs: Type) -> Sequence[Type]:
        types = [atom.type for atom in self.yes.outputs]
        assert inputs[0] == Type((), BOOL) and types == [atom.type for atom in self.no.outputs]
        assert all(list(inputs[1:]) == [var.type for var in tape.inputs] for tape in self.subtapes)
        return types

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return interpreter.run(self.yes if inputs[0] else self.no, inputs[1:])

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return list(map(any, zip(*(active_outputs(tape, active[1:]) for tape in self.subtapes), strict=True)))

    def jvp(
        self, inputs: Sequence[Atom], tangents: Sequence[Maybe]
    ) -> tuple[Sequence[Atom], Sequence[Maybe]]:
        def both(tape: Tape) -> list[Maybe]:
            outputs, slopes = jvp(tape, inputs[1:], tangents[1:])
            return [*outputs, *slopes]

        outputs, slopes = split(self._each(inputs[0], both), len(self.yes.outputs))
        return outputs, slopes

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        """Each branch also gives what its reverse sweep needs, and zeros for what the other's does."""
        test, *operands = inputs
        yes, no = (linearise(tape, (), len(operands), active[1:]) for tape in self.subtapes)
        count = len(self.yes.outputs)

        def run(own: Linearised) -> list[Maybe]:
            outputs, _, saved = split(own.run(operands), count, len(operands))
            gaps = [None] * (len((no if own is yes else yes).saved) - len(operands))
            return [*outputs, *saved, *gaps] if own is yes else [*outputs, *gaps, *saved]

        results = cond(test, lambda: run(yes), lambda: run(no))
        outputs, for_yes, for_no = split(results, count, len(yes.saved) - len(operands))
        return Sweep(inputs, active, outputs, ((yes, for_yes), (no, for_no)))

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        test, *operands = sweep.inputs

        def back(own: Linearised, saved: list[Atom]) -> list[Maybe]:
            return own.step_back(dict(zip(own.saved, operands + saved, strict=True)), cotangents, totals[1:])

        yes, no = sweep.saved
        return [None, *cond(test, lambda: back(*yes), lambda: back(*no))]

    def batch(
        self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]
    ) -> tuple[Sequence[Atom], Sequence[bool]]:
        if mapped[0]:  # each lane runs both branches, and keeps one

            def select(test: Atom, *operands: Atom) -> list[Atom]:
                results = only_if(self.yes, test, operands), only_if(self.no, ~test, operands)
                return [ops.where(test, a, b) for a, b in zip(*results, strict=True)]

            types = [Type((), BOOL), *(var.type for var in self.yes.inputs)]
            return batch(subtape(select, types)[0], size, mapped, inputs)
        lanes = list(
            map(any, zip(*(mapped_outputs(tape, size, mapped[1:]) for tape in self.subtapes), strict=True))
        )

        def rule(tape: Tape) -> list[Atom]:
            outputs, has_lanes = batch(tape, size, mapped[1:], inputs[1:])
            return with_lanes(size, has_lanes, lanes, outputs)

        return self._each(inputs[0], rule), lanes

    def only_if(self, active: Atom, inputs: Sequence[Atom]) -> Sequence[Atom]:
        return self._each(inputs[0], lambda tape: only_if(tape, active, inputs[1:]))

    def prune(self, needed: Sequence[bool]) -> tuple[Primitive, Sequence[bool], Sequence[bool]] | None:
        if all(needed):
            return None
        (yes, by_yes), (no, by_no) = (narrowed(tape, needed) for tape in self.subtapes)
        used = [a or b for a, b in zip(by_yes, by_no, strict=True)]
        yes, no = (
            with_inputs(yes, chosen(self.yes.inputs, used)),
            with_inputs(no, chosen(self.no.inputs, used)),
        )
        return Cond(yes, no, self.final), [True, *used], needed

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return (
            None if self.final else self._each(inputs[0], lambda tape: inline(tape, inputs[1:]), final=True)
        )

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        test, *operands = inputs
        test = lowering.copy(test, "the test of a branch")
        targets: list[Array] = []
        for j, atom in enumerate(self.yes.outputs):
            # A result that a branch passes on or updates stays in its operand's memory.
            origins = (operands[i] for tape in self.subtapes if (i := _origin(tape, j)) is not None)
            kept = next((x for x in origins if not is_tiny(x.shape) and lowering.is_writable(x)), None)
            reason = "the result of a branch"
            targets.append(
                lowering.writable(kept, reason, *targets, result=j)
                if kept
                else lowering.allocate(atom.type, reason, j)
            )
        lowering.add(If(test.expr, *(lowering.block(tape, operands, targets) for tape in self.subtapes)))
        return targets


def _origin(tape: Tape, j: int) -> int | None:
    """The input that output j is, or is an in-place update of."""
    atom = tape.outputs[j]
    for equation in reversed(tape.equations):
        source = equation.op.overwrites
        if atom in equation.outputs and source is not None and source < len(equation.inputs):
            atom = equation.inputs[source]
    return next((i for i, var in enumerate(tape.inputs) if var is atom), None)

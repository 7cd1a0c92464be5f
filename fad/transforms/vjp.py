"""Reverse mode. Each rule adds its share into its inputs' accumulators."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from fad.ops.movement import Mark, Reshape, Transpose, plus
from fad.tape import Atom, Equation, Maybe, Sweep, Tape, emit
from fad.tape.builder import Names, keeping_source, replay
from fad.transforms.jvp import active_variables
from fad.transforms.shifts import is_idle_shift


@dataclass(frozen=True)
class Forward:
    """A tape's forward sweep, already emitted. The reverse sweep may be emitted any number of times."""

    tape: Tape
    active: set[Atom]
    names: Names
    outputs: list[Atom]
    sweeps: list[tuple[Equation, Sweep]]

    def reverse(self, cotangents: Sequence[Maybe], totals: Sequence[Maybe] | None = None) -> list[Maybe]:
        """Emits the reverse sweep, and returns the inputs' accumulators, which start as `totals`.

        An input on which no output depends gets back the very accumulator that it came with.
        """
        sums = _Accumulators(self.tape)
        for var, total in zip(self.tape.inputs, totals or (), strict=False):
            sums.add(var, total)
        for atom, cotangent in zip(self.tape.outputs, cotangents, strict=True):
            if atom in self.active:
                sums.add(atom, cotangent)
        with keeping_source() as builder:
            for equation, sweep in reversed(self.sweeps):
                incoming = [sums.totals.pop(var, None) for var in equation.outputs]
                if all(cotangent is None for cotangent in incoming):
                    continue
                builder.source = equation.source
                pairs = list(zip(equation.inputs, sweep.active, strict=True))
                taken = [sums.take(atom) if active else None for atom, active in pairs]
                updated = equation.op.vjp(sweep, incoming, taken)
                for (atom, active), total in zip(pairs, updated, strict=True):
                    if active:
                        sums.add(atom, total)
        return [sums.totals.get(var) for var in self.tape.inputs]


class _Accumulators:
    """An array and its rearranged views share one accumulator, so `x @ w.T` adds in place too."""

    def __init__(self, tape: Tape) -> None:
        self.totals: dict[Atom, Maybe] = {}
        self._views: dict[Atom, Equation] = {
            e.outputs[0]: e for e in tape.equations if type(e.op) in (Reshape, Transpose, Mark)
        }

    def add(self, atom: Atom, term: Maybe) -> None:
        while term is not None and atom in self._views:
            view = self._views[atom]
            term, atom = view.op.adjoint(0, None, term, atom, *view.inputs), view.inputs[0]
        if term is not None:
            self.totals[atom] = plus(self.totals.get(atom), term)

    def take(self, atom: Atom) -> Maybe:
        """Removes an accumulator, and gives it in this atom's shape."""
        path = []
        while atom in self._views:
            path.append(self._views[atom].op)
            atom = self._views[atom].inputs[0]
        total = self.totals.pop(atom, None)
        for op in reversed(path):
            total = total if total is None or isinstance(op, Mark) else op(total)
        return total


def forward(
    tape: Tape, inputs: Sequence[Atom], active: Sequence[bool], undone: Container[Equation] = ()
) -> Forward:
    """Emits the tape, with whatever a reverse sweep towards the `active` inputs will need.

    The equations in `undone` get a sweep even if they have no derivative.
    """
    found = active_variables(tape, active)
    names = Names(zip(tape.inputs, inputs, strict=True))
    sweeps = []
    for equation in replay(tape):
        operands = names.read(equation.inputs)
        if (found.isdisjoint(equation.outputs) and equation not in undone) or is_idle_shift(tape, equation):
            names.bind(equation.outputs, emit(equation.op, *operands))
        else:
            sweep = equation.op.forward(operands, [atom in found for atom in equation.inputs])
            names.bind(equation.outputs, sweep.outputs)
            sweeps.append((equation, sweep))
    return Forward(tape, found, names, names.read(tape.outputs), sweeps)

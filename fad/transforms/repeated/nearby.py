"""Runs a derivative's tape a step away from repeated values, with the decisions that it takes at them.

Every variable has two values: here, and nearby. Comparisons are made here, so that the step crosses no threshold
of the function's, such as a cutoff for small eigenvalues. A kink that lies right here, as in `maximum(w, 0)`, needs
them made nearby instead. Even then the step changes no branch and no loop's length.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fad.ops.elementwise import Cast, Elementwise, where
from fad.ops.linalg.phases import Tried
from fad.ops.linalg.repeated import Factors, Poles
from fad.tape import Atom, Primitive, Tape, emit
from fad.tape.builder import Names, replay
from fad.tape.dtypes import dtype_kind
from fad.transforms.control.cond import Cond, cond
from fad.transforms.control.loop import Scan, loop
from fad.transforms.control.nested import split

Pair = tuple[list[Atom], list[Atom]]


class Mending(Primitive):
    """Gives its leading inputs, which need no mending where nothing is in doubt, and two flags of failure."""


def _halves(both: Sequence[Atom]) -> Pair:
    here, there = split(both, len(both) // 2)
    return here, there


def _decides(op: Primitive) -> bool:
    return (
        op.is_test
        if isinstance(op, Elementwise)
        else isinstance(op, Cast) and dtype_kind(op.dtype) not in "fc"
    )


@dataclass(frozen=True)
class Nearby:
    step: Atom  # as a share of each matrix's norm
    disturbance: Atom  # see `Poles.disturbed`
    decides_anew: Atom
    trial: Atom  # see `Trial`
    is_nested: bool

    def run(self, tape: Tape, here: Sequence[Atom], there: Sequence[Atom]) -> Pair:
        at, near = (Names(zip(tape.inputs, given, strict=True)) for given in (here, there))
        for equation in replay(tape):
            if equation.outputs:  # the ordinary derivative has made the checks
                results = self._equation(equation.op, at.read(equation.inputs), near.read(equation.inputs))
                at.bind(equation.outputs, results[0])
                near.bind(equation.outputs, results[1])
        return at.read(tape.outputs), near.read(tape.outputs)

    def _equation(self, op: Primitive, here: list[Atom], there: list[Atom]) -> Pair:
        if isinstance(op, Scan):
            return self._loop(op, here, there)
        if isinstance(op, Cond):
            branch = lambda tape: lambda: [x for side in self.run(tape, here[1:], there[1:]) for x in side]
            return _halves(cond(here[0], branch(op.yes), branch(op.no)))
        if op.subtapes:  # it differs from its one tape only in how it is differentiated
            return self.run(op.subtapes[0], here, there)
        results = list(emit(op, *here))
        if _decides(op):
            return results, [where(self.decides_anew, op(*there), results[0])]
        if isinstance(op, Mending):
            return results, [*there[: len(results) - 2], *results[-2:]]
        if isinstance(op, Factors):
            return results, list(op.nearby(there[0], results, self.step, self.is_nested))
        if isinstance(op, Tried):
            return results, op.during(self.trial, *there)
        if isinstance(op, Poles):
            return results, [op.disturbed(there[0], self.disturbance)]
        return results, list(emit(op, *there))

    def _loop(self, op: Scan, here: list[Atom], there: list[Atom]) -> Pair:
        (consts, init, xs), (near_consts, near_init, near_xs) = op.parts(here), op.parts(there)

        def step(carry: list[Atom], slices: list[Atom]) -> Pair:
            (carry, near_carry), (slices, near_slices) = _halves(carry), _halves(slices)
            at, near = self.run(op.body, consts + carry + slices, near_consts + near_carry + near_slices)
            return at[: op.carries] + near[: op.carries], at[op.carries :] + near[op.carries :]

        last, ys = map(_halves, loop(step, init + near_init, xs + near_xs, op.length_of(here), op.reverse))
        return last[0] + ys[0], last[1] + ys[1]

"""The reverse of a loop is a loop. This decides what each step saves for it, and builds its body.

The forward loop stacks every value that would be costly to get back. The reverse body reads those
that it needs, and the others are pruned like any unused result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fad.ops.movement import or_zeros, plus
from fad.tape import Atom, Builder, Maybe, Tape, building, current, inline, subtape
from fad.transforms import vjp
from fad.transforms.control.nested import chosen, is_dynamic, present, recompute, split, spread


def _worth_saving(builder: Builder, carries: int) -> list[Atom]:
    """A cheap operation is repeated, unless that would mean saving something larger in its place.

    So a step that reads one element of a large carry saves that element, and never the carry.
    """
    saved: list[Atom] = list(builder.inputs[:carries])
    varying: set[Atom] = set(builder.inputs)
    costly = set(saved)  # saved, or recomputed from what is
    for equation in builder.equations:
        if varying.isdisjoint(equation.inputs):
            continue
        varying.update(equation.outputs)
        sources = [atom for atom in equation.inputs if atom in costly]
        for var in equation.outputs:
            is_repeated = equation.op.cheap and all(atom.size <= var.size for atom in sources)
            if not (is_repeated or is_dynamic(var)):
                saved.append(var)
            if sources or not is_repeated:
                costly.add(var)
    return saved


@dataclass(frozen=True)
class Linearised:
    """The forward sweep of one step, or of a branch, on variables of its own for the carry and the slices."""

    forward: vjp.Forward
    builder: Builder
    consts: int
    carries: int
    active: Sequence[bool]
    saved: list[Atom]

    def run(self, inputs: Sequence[Atom]) -> list[Atom]:
        """Emits the step. Gives its outputs, and then the values to save."""
        tape, free = self.builder.finish([*self.forward.outputs, *self.saved])
        return inline(tape, [*free, *inputs])

    def step_back(
        self, known: dict[Atom, Atom], cotangents: Sequence[Maybe], totals: Sequence[Maybe]
    ) -> list[Maybe]:
        """Emits one reverse step, given stand-ins for the saved values and the slices."""
        incoming = [*cotangents, *totals]
        results: list[Maybe] = []

        def sweep(*given: Atom) -> list[Atom]:
            results.extend(self.forward.reverse(*split(spread(given, incoming), len(cotangents))))
            return present(results)

        tape, free = subtape(sweep, [atom.type for atom in present(incoming)])
        local = {var for equation in self.builder.equations for var in equation.outputs}
        return spread(inline(tape, recompute(free, known, local.__contains__) + present(incoming)), results)

    def reverse(
        self,
        backwards: Callable[..., Any],
        inputs: Sequence[Atom],
        saved: Sequence[Atom],
        cotangents: Sequence[Maybe],
        totals: Sequence[Maybe],
    ) -> list[Maybe]:
        """Emits the reverse loop. It carries the constants' accumulators and the carry's cotangent."""
        parts = lambda items: split(items, self.consts, self.carries)
        (consts, init, xs), (to_consts, to_init, to_xs) = parts(inputs), parts(totals)
        of_carry, of_ys = split(cotangents, self.carries)
        moving = self.active[: self.consts + self.carries]
        start = chosen(
            (or_zeros(t, x.type) for t, x in zip(to_consts + of_carry, consts + init, strict=True)), moving
        )
        changed: list[bool] = []

        def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            sums, flowing = split(spread(carry, moving), self.consts)
            values, rest = split(slices, len(saved) + len(xs))
            row_cotangents, row_totals = split(spread(rest, of_ys + to_xs), len(of_ys))
            known = dict(zip([*self.saved, *self.builder.inputs[self.carries :]], values, strict=True))
            updated = self.step_back(
                known, flowing + row_cotangents, [*sums, *[None] * self.carries, *row_totals]
            )
            following, rows = split(updated, len(moving))
            changed[:] = [new is not old for new, old in zip(rows, row_totals, strict=True)]
            filled = (
                or_zeros(new, old.type) for new, old in zip(chosen(following, moving), carry, strict=True)
            )
            return list(filled), present(chosen(rows, changed))

        last, stacked = backwards(step, start, [*saved, *xs, *present(of_ys + to_xs)])
        sums, flowed = split(
            spread(
                [None if new is old and old.fill == 0 else new for new, old in zip(last, start, strict=True)],
                moving,
            ),
            self.consts,
        )
        return [
            *(total if new is None else new for total, new in zip(to_consts, sums, strict=True)),
            *map(plus, to_init, flowed),
            *(
                total if new is None else new
                for total, new in zip(to_xs, spread(stacked, changed), strict=True)
            ),
        ]


def linearise(body: Tape, consts: Sequence[Atom], carries: int, active: Sequence[bool]) -> Linearised:
    builder = current().child()
    with building(builder):
        own = [builder.new_input(var.type) for var in body.inputs[len(consts) :]]
        forward = vjp.forward(body, [*consts, *own], active)
    builder.is_open = False
    return Linearised(forward, builder, len(consts), carries, active, _worth_saving(builder, carries))

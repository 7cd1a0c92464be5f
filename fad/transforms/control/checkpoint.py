"""The primitive whose reverse sweep computes its tape again, rather than keep what that made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fad.ops.movement import Barrier
from fad.tape import Atom, Batched, Duals, Maybe, Sweep, emit, subtape
from fad.transforms import vjp
from fad.transforms.batch import batch
from fad.transforms.control.nested import Wrapper, only_if, present, split, spread
from fad.transforms.jvp import active_outputs, jvp


def checkpoint(body: Callable[[], Sequence[Atom]]) -> Sequence[Atom]:
    tape, free = subtape(body, ())
    return emit(Checkpoint(tape), *free)


@dataclass(frozen=True)
class Checkpoint(Wrapper):
    """The reverse sweep runs the body again, so only its inputs are kept until then."""

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return active_outputs(self.body, active)

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        slopes: list[Maybe] = []

        def both() -> list[Atom]:
            outputs, slopes[:] = jvp(self.body, inputs, tangents)
            return outputs + present(slopes)

        outputs, found = split(checkpoint(both), len(self.body.outputs))
        return outputs, spread(found, slopes)

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        again = Barrier(object())
        return vjp.forward(self.body, [*map(again, sweep.inputs)], sweep.active).reverse(cotangents, totals)

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        lanes: list[bool] = []

        def body() -> list[Atom]:
            outputs, lanes[:] = batch(self.body, size, mapped, inputs)
            return outputs

        return checkpoint(body), lanes

    def only_if(self, active: Atom, inputs: Sequence[Atom]) -> Sequence[Atom]:
        return checkpoint(lambda: only_if(self.body, active, inputs))

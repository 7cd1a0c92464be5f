"""Batching for work that cannot be done for many lanes at once: each lane takes its turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fad.tape import BOOL, Atom, Batched, Type, emit, full, subtape
from fad.transforms.control.cond import cond
from fad.transforms.control.loop import loop
from fad.transforms.control.nested import Nesting, Wrapper, chosen


class LaneByLane(Nesting):
    """A batch of it is a loop, which skips the lanes that would not have reached it."""

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        def step(_: list[Atom], slices: list[Atom]) -> tuple[list[Atom], Sequence[Atom]]:
            rest = iter(slices)
            return [], self._in_lane([next(rest) if m else x for x, m in zip(inputs, mapped, strict=True)])

        outputs = loop(step, [], chosen(inputs, mapped), size)[1]
        return outputs, [True] * len(outputs)

    def _in_lane(self, inputs: Sequence[Atom]) -> Sequence[Atom]:
        return emit(self, *inputs)

    def only_if(self, active: Atom, inputs: Sequence[Atom]) -> Sequence[Atom]:
        types = [x.type for x in inputs]

        def body(test: Atom, *operands: Atom) -> list[Atom]:
            skipped = [None if type.is_dynamic else full(type, 0) for type in self.infer(*types)]
            return cond(test, lambda: emit(self, *operands), lambda: skipped)

        return emit(_Skippable(subtape(body, [Type((), BOOL), *types])[0]), active, *inputs)


@dataclass(frozen=True)
class _Skippable(Wrapper, LaneByLane):
    """A branch on its first input. It lasts only until it is batched, when a plain one would run in every lane."""

    def _in_lane(self, inputs: Sequence[Atom]) -> Sequence[Atom]:
        return self.expand(*inputs) or ()

    def only_if(self, active: Atom, inputs: Sequence[Atom]) -> Sequence[Atom]:
        return emit(self, inputs[0] & active, *inputs[1:])

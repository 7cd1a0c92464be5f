"""The primitives behind all sorting and selection. They give positions, so derivatives pass through a gather."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import Array, Lowering
from fad.loops.statements import Routine
from fad.ops.movement import Rowwise
from fad.tape import INDEX, Atom, Type, full


@dataclass(frozen=True)
class Argsort(Rowwise, Routine):
    """The positions that sort the last axis. Equal elements keep their order, and NaNs come last."""

    label = "argsort"

    def result(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape, INDEX)

    def compute(self, *inputs: Any) -> Any:
        return np.argsort(inputs[0], axis=-1, kind="stable")

    def simplify(self, *inputs: Atom) -> Atom | None:
        return full(self.result(inputs[0].type), 0) if inputs[0].shape[-1] == 1 else None

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        x = lowering.store(inputs[0], "to be sorted")
        *front, n = x.shape
        order = lowering.allocate(self.result(x.type), "the positions that sort an array")
        # Each row has its own, so that rows can be sorted on several threads.
        workspace = lowering.allocate(Type((*front, 3 * n), INDEX), "a sort's workspace", None)
        lowering.call(self, (x,), (order, workspace), 8 * n * n.bit_length(), len(front))
        return order


@dataclass(frozen=True)
class Extremes(Rowwise, Routine):
    """The first `count` of the positions that `Argsort` gives, or the last."""

    count: int
    from_end: bool
    label = "extremes"

    def result(self, *inputs: Type) -> Type:
        return Type((*inputs[0].shape[:-1], self.count), INDEX)

    def compute(self, *inputs: Any) -> Any:
        order = Argsort().compute(*inputs)
        return order[..., -self.count :] if self.from_end else order[..., : self.count]

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        x = lowering.store(inputs[0], "to be selected from")
        *front, n = x.shape
        order = lowering.allocate(self.result(x.type), "the positions of an array's extremes")
        heap = lowering.allocate(Type((*front, 2 * self.count), INDEX), "a selection's workspace", None)
        lowering.call(self, (x,), (order, heap), 4 * n + 64 * self.count * n.bit_length(), len(front))
        return order

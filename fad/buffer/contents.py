"""What a gradient buffer holds, leaf by leaf and free of its packing: the form in which it is saved or sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import tree
from fad.buffer.layout import Layout, Mode, Slot, make_layout
from fad.buffer.ledger import EMPTY, Ledger
from fad.buffer.rows import NUMBER, Rows
from fad.buffer.values import zeros
from fad.tape import Type


@dataclass(frozen=True)
class Leaf:
    type: Type
    mode: Mode
    total: np.ndarray | None  # None if the leaf is absent, or has always been frozen
    weight: float  # in the buffer's unit, as `total` is
    seen: float  # NOTHING, SKIPPED or TAKEN
    is_present: bool
    held: float = EMPTY  # or FRESH or CARRIED. The defaults here serve pickles that lack the field
    rows: np.ndarray | None = None  # of a sparse leaf, those that `total` holds

    def stored(self) -> Any:
        if self.rows is None:
            return zeros(self.type, absent=True) if self.total is None else self.total
        return Rows.empty(self.type) if self.total is None else Rows.holding(self.type, self.rows, self.total)


@dataclass(frozen=True)
class Contents:
    leaves: Any  # the parameters' tree, with a Leaf for each numeric leaf and None for the others
    reduction: str
    weight: float
    count: int
    skipped: int
    unit: float = 1.0

    @staticmethod
    def of(layout: Layout, sums: Sequence[Any], ledger: Ledger) -> Contents:
        rows = zip(layout.slots, sums, ledger.weights, ledger.seen, ledger.present, ledger.held, strict=True)
        leaves = [
            Leaf(
                slot.type,
                slot.mode,
                (total.terms().values if isinstance(total, Rows) else total) if present else None,
                float(weight),
                float(seen),
                bool(present),
                float(held),
                total.terms().rows
                if isinstance(total, Rows)
                else np.zeros(0, NUMBER)
                if slot.is_sparse
                else None,
            )
            for slot, total, weight, seen, present, held in rows
        ]
        reports = float(ledger.weight), int(ledger.count), int(ledger.skipped), float(ledger.unit)
        return Contents(layout.tree_of(leaves), layout.reduction, *reports)

    def parts(self) -> tuple[Layout, list[Any], Ledger]:
        """The reverse of `of`."""
        found, structure = tree.flatten(self.leaves, lambda node: isinstance(node, Leaf))
        by_place = {place: leaf for place, leaf in enumerate(found) if leaf is not None}
        slots = [
            Slot(
                place,
                leaf.type,
                leaf.mode,
                leaf.mode is not Mode.FROZEN or leaf.total is not None,
                leaf.rows is not None,
            )
            for place, leaf in by_place.items()
        ]
        leaves = by_place.values()
        sums = [leaf.stored() if slot.is_stored else None for leaf, slot in zip(leaves, slots, strict=True)]
        columns = np.array([(leaf.weight, leaf.seen, leaf.is_present, leaf.held) for leaf in leaves], float).T
        ledger = Ledger(*columns, *np.array([self.weight, self.count, self.skipped, self.unit, 0], float))
        return make_layout(structure, slots, self.reduction), sums, ledger

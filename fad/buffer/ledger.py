"""A buffer's run-time state: one small float64 array, so that it adds next to nothing to a call.

It has a column for each float leaf and then one for the whole buffer. Everything here is plain
NumPy without updates in place, so it means the same on arrays and on tracers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# What a leaf has seen since its last zero.
NOTHING, SKIPPED, TAKEN = 0.0, 1.0, 2.0


class Ledger(NamedTuple):
    weights: Any  # by leaf
    seen: Any
    present: Any  # 0 while a leaf is absent
    weight: Any
    count: Any
    skipped: Any

    @staticmethod
    def empty(leaves: int) -> Ledger:
        return Ledger(np.zeros(leaves), np.zeros(leaves), np.ones(leaves), *np.zeros(3))

    @staticmethod
    def unpack(packed: Any) -> Ledger:
        return Ledger(*(packed[row, :-1] for row in range(3)), *(packed[row, -1] for row in range(3)))

    def pack(self) -> Any:
        rows = [np.concatenate([self[row], np.reshape(self[row + 3], 1)]) for row in range(3)]
        return np.stack(rows)

    def after_gradient(
        self,
        weight: Any,
        taken: Any,
        adds: Sequence[bool],
        replaces: Sequence[bool],
        has_entry: Sequence[bool],
    ) -> Ledger:
        """`taken` is false if the gradient was skipped. A leaf that neither adds nor replaces is frozen."""
        adding, replacing = np.array(adds), np.array(replaces)
        share = np.where(taken, weight, 0.0)
        return Ledger(
            np.where(replacing & taken, share, self.weights + share * adding),
            np.maximum(self.seen, np.where(taken, TAKEN, SKIPPED) * (adding | replacing)),
            np.maximum(self.present, np.array(has_entry) & taken),
            self.weight + share,
            self.count + np.where(taken, 1.0, 0.0),
            self.skipped + np.where(taken, 0.0, 1.0),
        )

    def zeroed(self, picked: Sequence[bool], set_to_none: bool) -> Ledger:
        chosen = np.array(picked)
        leaves = (
            np.where(chosen, new, old)
            for new, old in zip((0.0, NOTHING, 1.0 - set_to_none), self, strict=False)
        )
        return Ledger(*leaves, *(np.zeros(3) if all(picked) else self[3:]))

    def followed_by(self, later: Ledger, replaces: Sequence[bool]) -> Ledger:
        is_replaced = np.array(replaces) & (later.seen == TAKEN)
        return Ledger(
            np.where(is_replaced, later.weights, self.weights + later.weights),
            np.maximum(self.seen, later.seen),
            np.maximum(self.present, later.present),
            *(a + b for a, b in zip(self[3:], later[3:], strict=True)),
        )

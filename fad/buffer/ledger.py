"""A buffer's run-time state: one small float64 vector, so that it adds next to nothing to a call.

It has four numbers for each numeric leaf and then five for the whole buffer. Everything here is plain
NumPy without updates in place, so it means the same on arrays and on tracers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# What a leaf has seen since its last zero.
NOTHING, SKIPPED, TAKEN = 0.0, 1.0, 2.0
# What it holds: no gradient, one for the next step, or one that a step for other leaves has left behind.
EMPTY, FRESH, CARRIED = 0.0, 1.0, 2.0

_ROWS, _TOTALS = 4, 5
_SPAN = 2.0**40  # weights within this factor of the unit leave a float32 sum room for its gradient


class Ledger(NamedTuple):
    weights: Any  # by leaf, in multiples of `unit`
    seen: Any
    present: Any  # 0 while a leaf is absent
    held: Any
    weight: Any
    count: Any
    skipped: Any
    unit: Any  # 1, unless a mean's weights are too small or too large to multiply its gradients by
    leaked: Any  # 0, or the number from 1 of a leaf that was added to while CARRIED, until that is reported

    @staticmethod
    def empty(leaves: int) -> Ledger:
        none = np.zeros(leaves)
        return Ledger(none, none, np.ones(leaves), none, *np.array([0.0, 0.0, 0.0, 1.0, 0.0]))

    @staticmethod
    def unpack(packed: Any) -> Ledger:
        n = (len(packed) - _TOTALS) // _ROWS
        rows = (packed[row * n : (row + 1) * n] for row in range(_ROWS))
        return Ledger(*rows, *(packed[_ROWS * n + k] for k in range(_TOTALS)))

    def pack(self) -> Any:
        return np.concatenate([*self[:_ROWS], *(np.reshape(total, 1) for total in self[_ROWS:])])

    def _leaked(self, leaks: Any) -> Any:
        return np.maximum(self.leaked, np.max(np.where(leaks, np.arange(1.0, len(leaks) + 1), 0.0)))

    def _in_unit(self, unit: Any, stays: Any) -> tuple[Ledger, Any]:
        factor = np.where(stays, self.unit / unit, 1.0)
        return self._replace(weights=self.weights * factor, unit=unit), factor

    def _heaviest(self, is_replaced: Any) -> Any:
        return np.max(np.where(is_replaced, 0.0, self.weights))

    def with_room_for(self, weight: Any, taken: Any, replaces: Sequence[bool]) -> tuple[Ledger, Any]:
        """The ledger in a unit that suits one more gradient, and the factor that brings the sums into it."""
        share, old = np.where(taken, weight, 0.0), self._heaviest(np.array(replaces) & taken)
        first = np.where((share > _SPAN) | ((share < 1 / _SPAN) & (share > 0)), share, 1.0)
        raised = np.minimum(np.maximum(old * self.unit, share), np.finfo(float).max)
        later = np.where((old > _SPAN) | (share > _SPAN * self.unit), raised, self.unit)
        return self._in_unit(np.where(old > 0, later, first), old > 0)

    def after_gradient(
        self,
        weight: Any,
        taken: Any,
        adds: Sequence[bool],
        replaces: Sequence[bool],
        has_entry: Sequence[bool],
        is_nonzero: Sequence[bool],
        is_mean: bool,
    ) -> Ledger:
        """`taken` is false if the gradient was skipped. A leaf that neither adds nor replaces is frozen."""
        adding, replacing = np.array(adds), np.array(replaces)
        share = np.where(taken, weight, 0.0)
        relative = share / self.unit if is_mean else share
        changes = np.array(is_nonzero) & (share > 0)
        # A mean is changed by a weight alone, which the leaf's next gradient would have to share.
        held = np.maximum(self.held, FRESH * (adding & (share > 0))) if is_mean else self.held
        return Ledger(
            np.where(replacing & taken, relative, self.weights + relative * adding),
            np.maximum(self.seen, np.where(taken, TAKEN, SKIPPED) * (adding | replacing)),
            np.maximum(self.present, np.array(has_entry) & taken),
            np.where(changes, FRESH, np.where(replacing & taken, EMPTY, held)),
            self.weight + share,
            self.count + np.where(taken, 1.0, 0.0),
            self.skipped + np.where(taken, 0.0, 1.0),
            self.unit,
            self._leaked(changes & adding & (self.held == CARRIED)),
        )

    def zeroed(self, picked: Sequence[bool], set_to_none: bool, carries: bool) -> Ledger:
        """With `carries`, the gradients that stay are not meant to be added to."""
        chosen = np.array(picked)
        held = np.where(self.held > EMPTY, CARRIED, EMPTY) if carries else self.held
        rows = zip((0.0, NOTHING, 1.0 - set_to_none, EMPTY), (*self[:3], held), strict=True)
        totals = (Ledger.empty(0) if all(picked) else self)[_ROWS:-1]
        return Ledger._make([*(np.where(chosen, new, old) for new, old in rows), *totals, self.leaked])

    def followed_by(self, later: Ledger, replaces: Sequence[bool]) -> Ledger:
        """For two ledgers in the same unit."""
        is_replaced = np.array(replaces) & (later.seen == TAKEN)
        held = np.maximum(self.held, later.held)
        leaks = (held == CARRIED) & (np.minimum(self.held, later.held) > EMPTY) & ~np.array(replaces)
        return Ledger(
            np.where(is_replaced, later.weights, self.weights + later.weights),
            np.maximum(self.seen, later.seen),
            np.maximum(self.present, later.present),
            np.where(is_replaced, later.held, np.where(leaks, FRESH, held)),
            self.weight + later.weight,
            self.count + later.count,
            self.skipped + later.skipped,
            self.unit,
            np.maximum(self._leaked(leaks), later.leaked),
        )


def in_one_unit(ledgers: Sequence[Ledger], replaces: Sequence[bool]) -> list[tuple[Ledger, Any]]:
    """Ledgers that are to follow one another, each with the factor that brings its sums into their common unit."""
    is_replaced = np.array(replaces) & (ledgers[-1].seen == TAKEN)
    weighs = [each._heaviest(is_replaced) > 0 for each in ledgers[:-1]] + [ledgers[-1]._heaviest(False) > 0]
    largest = np.max(np.stack([np.where(w, each.unit, 0.0) for w, each in zip(weighs, ledgers, strict=True)]))
    unit = np.where(largest > 0, largest, 1.0)
    return [each._in_unit(unit, w) for w, each in zip(weighs, ledgers, strict=True)]

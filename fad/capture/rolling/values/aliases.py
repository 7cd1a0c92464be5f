"""Checks that giving each array variable of a loop memory of its own changes nothing that Python could see."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fad.capture.rolling.state import Mismatch
from fad.capture.rolling.trials import Trial
from fad.errors import Source
from fad.trace.views import Cell, UncertainAlias


@dataclass(eq=False)
class Carried:
    """The memory of one array that a variable holds: before the loop, when a step begins, and when it ends."""

    first: Cell | None
    start: Cell | None  # None if no step reads it
    end: Cell | None
    result: Cell | None = None


def _family(cell: Cell | None) -> list[Cell]:
    return [] if cell is None else [cell, *cell.twins]


class Aliases:
    def __init__(
        self, trial: Trial, arrays: Sequence[Carried], written: set[Cell], source: Source | None
    ) -> None:
        """`written` has the cells that a step updates or outdates."""
        self.trial, self.arrays, self.source = trial, arrays, source
        self._by_start: dict[Cell | None, Carried] = {array.start: array for array in arrays if array.start}
        self._ends = {array: _family(array.end) for array in arrays}
        outer = lambda cells: {cell for cell in cells if trial.is_outer(cell)}
        self._first = {array: outer(_family(array.first)) for array in arrays}
        # What each may be after a step: memory from outside the loop, or that of another variable.
        self.outside = {array: outer(self._ends[array]) for array in arrays}
        self.together: set[tuple[Carried, Carried]] = set()
        while self._spread():
            pass
        self.written = [array for array in arrays if array.start in written]
        self._check(written)

    def _held(self, array: Carried) -> set[Cell]:
        return self._first[array] | self.outside[array]

    def _sources(self, array: Carried) -> list[Carried]:
        return [self._by_start[cell] for cell in self._ends[array] if cell in self._by_start]

    def _may_meet(self, a: Carried, b: Carried) -> bool:
        """Whether the two may be one array when a step begins."""
        return (a, b) in self.together or b.first in _family(a.first)

    def _spread(self) -> bool:
        size = len(self.together) + sum(map(len, self.outside.values()))
        for array in self.arrays:
            self.outside[array].update(*map(self._held, self._sources(array)))
        for a, b in itertools.permutations(self.arrays, 2):
            if b.end in self._ends[a] or any(
                b.end in self._held(x) or any(x is not y and self._may_meet(x, y) for y in self._sources(b))
                for x in self._sources(a)
            ):
                self.together |= {(a, b), (b, a)}
        return size < len(self.together) + sum(map(len, self.outside.values()))

    def _check(self, written: set[Cell]) -> None:
        is_used = lambda cell: cell in written or cell.read_at > self.trial.scope.began
        pairs: list[Any] = [
            (array.start, cell) for array in self._by_start.values() for cell in self._held(array)
        ]
        both = itertools.combinations(self._by_start.values(), 2)
        pairs += [(a.start, b.start) for a, b in both if self._may_meet(a, b)]
        is_unsafe = any((a in written and is_used(b)) or (b in written and is_used(a)) for a, b in pairs)
        if is_unsafe or any(cell.outdated_by is None and is_used(cell) for cell in self._outdated()):
            raise Mismatch(UncertainAlias(None).error().what, "", self.source)

    def _outdated(self) -> list[Cell]:
        """The cells from outside that a step outdates, which the next must not read."""
        return [cell for cell, (_, _, cause) in self.trial.scope.journal.items() if cause]

    def permutation(self, steps: int) -> dict[Carried, Cell]:
        """For buffers that only trade names: which of them each name holds after this many steps."""
        whole = [
            x for x in self._by_start.values() if x.first and not x.first.twins and x.end in self._by_start
        ]
        source = {x: self._by_start[x.end] for x in whole}
        while closed := [x for x in source if source[x] not in source or x not in source.values()]:
            del source[closed[0]]
        others = [x for x in self.arrays if x not in source]
        is_apart = not any(self._may_meet(x, y) for x in source for y in self.arrays if x is not y)
        if not is_apart or any(x.first in self._held(y) for x in source for y in others):
            return {}
        found = {}
        for array in source:
            cycle = [array]
            while source[cycle[-1]] is not array:
                cycle.append(source[cycle[-1]])
            found[array] = cycle[steps % len(cycle)].first
        return found  # type: ignore[return-value]

    def outdated(self, exact: Sequence[Carried]) -> set[Cell]:
        """The memory from outside that the loop may have written under another name."""
        cells = {cell for array in self.written if array not in exact for cell in self._held(array)}
        if any(cell.is_input or cell.original is not None for cell in cells):
            raise Mismatch("it updates an argument in place under a name that it also gives to other arrays.")
        return cells | set(self._outdated())

    def pair_results(self, may_skip: bool) -> None:
        """`may_skip` says whether the loop may take no step."""
        arrays = [array for array in self.arrays if array.result]
        for array in arrays:
            for cell in self._held(array) if may_skip or array.end is None else self.outside[array]:
                array.result.pair_with(cell, self.source)  # type: ignore[union-attr]
        for a, b in itertools.combinations(arrays, 2):
            if (a, b) in self.together or (may_skip and self._may_meet(a, b)):
                a.result.pair_with(b.result, self.source)  # type: ignore[union-attr, arg-type]

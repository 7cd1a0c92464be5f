"""`itertools.pairwise`, `combinations`, `cycle` and their kin, as sequences that a rolled loop can go through."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from fad import ops
from fad.capture.rolling.iteration.sequences import ENDLESS, Sequence, Walk, of_collection, rest
from fad.capture.rolling.state import scope
from fad.capture.rolling.stepping import FEW, SHORT
from fad.capture.state.watcher import Watcher
from fad.errors import UnsupportedError
from fad.ops import table
from fad.tape import INDEX, Atom, constant
from fad.trace.tracer import Tracer

COMBINING = (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations)
_MOST_COMBINED = 2**22


class _Combined(Sequence):
    """`places` has a row for each tuple, with the positions of its items in the pool."""

    def __init__(self, pool: Sequence, size: int, places: np.ndarray) -> None:
        self.pool, self.size, self.places = pool, size, places
        self._columns = [constant(np.ascontiguousarray(column)) for column in places.T]

    @property
    def length(self) -> Atom:
        return constant(len(self.places))

    def item(self, watcher: Watcher, step: Atom) -> Any:
        if step.fill is not None:
            positions: list[Atom] = list(map(constant, self.places[step.fill].tolist()))
        else:
            positions = [ops.gather(column, [step], [0]) for column in self._columns]
            watcher.trace.ranges.update({at: (0, self.size - 1) for at in positions if at.fill is None})
        return tuple(self.pool.item(watcher, at) for at in positions)


def combined(watcher: Watcher, function: Any, items: Any, count: Any) -> Iterator[Any]:
    pool = items if type(items) is range else tuple(items)
    is_listable = type(count) is int and count > 0 and len(pool) ** min(count, 64) <= _MOST_COMBINED
    if is_listable and (sequence := of_collection(pool)):
        places = np.fromiter(itertools.chain.from_iterable(function(range(len(pool)), count)), INDEX)
        if len(places) > SHORT * count:
            return Walk(watcher, _Combined(sequence, len(pool), places.reshape(-1, count)))
    return function(pool, count)


class _Neighbours(Sequence):
    """Python reads each item once, and gives it twice. To read it again is right only while nothing writes to it."""

    def __init__(self, container: Any, whole: Sequence) -> None:
        self.container, self.whole, self.later = container, whole, rest(whole, 1)
        self._contents = self._now()
        self._latest: tuple[int, Any] = -1, None

    def _now(self) -> list[Any]:
        if type(self.container) is Tracer:
            return [self.container.cell.value]
        return list(self.container) if type(self.container) is list else []

    def _is_unchanged(self, watcher: Watcher) -> bool:
        now = self._now()
        is_same = len(now) == len(self._contents) and all(map(operator.is_, now, self._contents))
        return is_same and id(self.container) not in watcher.rolling.stacked

    @property
    def length(self) -> Atom:
        return self.later.length

    @property
    def lists(self) -> list[Any]:
        return self.whole.lists

    def item(self, watcher: Watcher, step: Atom) -> Any:
        if step.fill == 0 or self._is_unchanged(watcher):
            first = self.whole.item(watcher, step)
        elif not scope() and step.fill == self._latest[0]:
            first = self._latest[1]
        else:
            raise UnsupportedError("it changes what `itertools.pairwise` goes through.")
        second = self.later.item(watcher, step)
        if not scope() and step.fill is not None:
            self._latest = step.fill + 1, second
        return first, second


def paired(watcher: Watcher, items: Any) -> Iterator[Any] | None:
    whole = None if type(items) is Tracer and not items.shape else of_collection(items)
    is_long = whole is not None and whole.length.fill is not None and whole.length.fill > FEW + 1
    return Walk(watcher, _Neighbours(items, whole)) if whole and is_long else None


class _Cycled(Sequence):
    def __init__(self, pool: Sequence) -> None:
        self.pool = pool

    @property
    def length(self) -> Atom:
        return constant(ENDLESS)

    def item(self, watcher: Watcher, step: Atom) -> Any:
        size = self.pool.length.fill
        if (at := table.remainder(step, size)).fill is None:
            watcher.trace.ranges[at] = 0, size - 1
        return self.pool.item(watcher, at)


def cycled(watcher: Watcher, items: Any) -> Iterator[Any] | None:
    """`itertools.cycle`, of items that cannot change while it reads them."""
    pool = of_collection(items) if type(items) in (range, str, tuple) and items else None
    return Walk(watcher, _Cycled(pool)) if pool else None


class Counted:
    """Shows how far an iterator has come that would hide it, so that a trial notices when it is advanced."""

    __slots__ = ("iterator", "position")

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator, self.position = iterator, 0

    def __iter__(self) -> Counted:
        return self

    def __next__(self) -> Any:
        self.position += 1
        return next(self.iterator)

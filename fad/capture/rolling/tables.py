"""A list of lists of numbers, all of one length, which a rolled loop indexes twice. One flat list stands for it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fad.capture.rolling import forms, lists, sequences
from fad.capture.rolling.forms import Form, Number
from fad.capture.rolling.lists import Stacked, StandIn
from fad.capture.rolling.state import Outgrown
from fad.capture.state.watcher import Watcher
from fad.errors import Source
from fad.tape import Atom, constant
from fad.trace.lifting import wrap
from fad.trace.tracer import Kind, Tracer

_NARROW = 16  # a row of up to this many numbers is read as a whole


def is_table(watcher: Watcher, rows: Any) -> bool:
    if type(rows) is not list or set(map(type, rows)) != {list} or len(set(map(len, rows))) > 1:
        return False
    return bool(rows[0]) and isinstance(forms.generalised(watcher, rows[0][0]), Number)


def _flat(rows: Sequence[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(rows))


def picked(watcher: Watcher, items: Any, key: Tracer) -> Any:
    """`items[key]`, for an index that differs between steps."""
    if not is_table(watcher, items):
        return lists.picked(watcher, items, key)
    if len(items[0]) > _NARROW:
        return TableRow(watcher, items, None, lists.position(key, constant(len(items))))
    row = lists.picked(watcher, items, key)
    watcher.rolling.rows[id(row)] = row, items
    return row


def refuse_write(watcher: Watcher, row: list[Any], value: Any) -> None:
    """A row that a traced index has picked is a copy. To write into it, the loop needs a Table."""
    if found := watcher.rolling.rows.get(id(row)):
        raise Outgrown(found[1], forms.generalised(watcher, value), is_table=True)


class Table(Stacked):
    def __init__(
        self, watcher: Watcher, real: list[Any], form: Form, capacity: int, source: Source | None
    ) -> None:
        super().__init__(watcher, _flat(real), form, 0, source)
        self.real, self._items = real, self.real

    def _length(self) -> Atom:
        return constant(len(self._items))

    def size(self) -> int:
        return len(self.real)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            self._refuse()
        return TableRow(self._watcher, self.real, self, lists.position(key, constant(len(self.real))))

    __setitem__ = append = StandIn._refuse

    def finish(self, length: int) -> None:
        rows, self.real = self.real, self._items
        super().finish(len(self._items))
        for k, row in enumerate(rows):
            row[:] = self._items[k * len(row) : (k + 1) * len(row)]


class TableRow(StandIn):
    def __init__(self, watcher: Watcher, rows: list[Any], table: Table | None, at: Atom) -> None:
        self._watcher, self._rows, self._table, self._at = watcher, rows, table, at

    def size(self) -> int:
        return len(self._rows[0])

    __len__ = size

    def _place(self, key: Any) -> Tracer:
        if type(key) is slice:
            self._refuse()
        place = self._at * self.size() + lists.position(key, constant(self.size()))
        if place.fill is None:
            self._watcher.trace.ranges[place] = 0, len(self._rows) * self.size() - 1
        return wrap(place, Kind.NUMBER)

    def __getitem__(self, key: Any) -> Any:
        if self._table is None:
            return lists.picked(self._watcher, _flat(self._rows), self._place(key))
        return Stacked.__getitem__(self._table, self._place(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._table is None:
            raise Outgrown(self._rows, forms.generalised(self._watcher, value), is_table=True)
        Stacked.__setitem__(self._table, self._place(key), value)

    def __iter__(self) -> Any:
        return sequences.Walk(self._watcher, _Along(self))


@dataclass(eq=False)
class _Along(sequences.Sequence):
    row: TableRow

    @property
    def length(self) -> Atom:
        return constant(self.row.size())

    def item(self, watcher: Watcher, step: Atom) -> Any:
        return self.row[wrap(step, Kind.NUMBER)]

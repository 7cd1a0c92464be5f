"""A list that one step of a loop makes, and whose length depends on values. Arrays hold it for the rest of the step."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from fad.capture.rolling.heap import Snapshot
from fad.capture.rolling.iteration import sequences
from fad.capture.rolling.lists.stacked import Stacked
from fad.capture.rolling.lists.tables import Along
from fad.capture.rolling.paths import Paths
from fad.capture.rolling.state import Outgrown, scopes
from fad.capture.rolling.values import forms
from fad.errors import UnsupportedError
from fad.tape import Atom, current
from fad.trace.trace import require

if TYPE_CHECKING:
    from fad.capture.rolling.frames import Frame

_SPARE = 32  # items, for what later branches add
_MOST_BYTES = 2**24


def _overflow(_: float) -> Exception:
    return UnsupportedError("a list that a step of a compiled loop makes has outgrown its room.")


class Uneven(Stacked):
    def _advance(self, count: int) -> Atom:
        self._watcher.rolling.has_gaps = True
        require(self._length() + count <= self.capacity, _overflow)
        return super()._advance(count)

    def size(self) -> Any:
        size = super().size()
        self._watcher.trace.ranges[self._length()] = len(self.real), self.capacity
        return size

    def __iter__(self) -> Any:
        return sequences.Walk(self._watcher, Along(self, [self.real]))


def adopt(frame: Frame, paths: Paths, error: Exception) -> bool:
    """Puts arrays in the place of a list that is outgrown. No caller can hold one that this frame has made."""
    if not isinstance(error, Outgrown) or not any(around.counter is not None for around in scopes()):
        return False
    watcher, real, values = frame.watcher, error.real, paths.values
    if (
        frame.rolling.new_lists.get(id(real), (None,))[1:] != (frame, current())
        or error.is_table
        or error.shrinks
    ):
        return False
    capacity = len(real) + error.growth + _SPARE
    if not error.growth or not capacity * sum(x.nbytes for x in forms.types_of(error.form)) <= _MOST_BYTES:
        return False
    others = [x for x in (*values.values(), *frame.arguments) if x is not real]
    cells = [x for x in others if type(x) is types.CellType]
    places = [x for x in Snapshot(watcher, cells).places_of(real) if any(x.holder is c for c in cells)]
    uneven = Uneven(watcher, real, error.form, int(capacity), error.source)
    for place in places:
        place.put(uneven)
    if id(real) in Snapshot(watcher, others).seen:
        for place in places:
            place.put(real)
        return False
    values.update({slot: uneven for slot, value in values.items() if value is real})
    del frame.rolling.new_lists[id(real)]
    return True

"""`next` in a rolled loop, of an iterator from before it. The program counts the items, and the iterator stays put."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fad.capture.rolling.iteration import sequences
from fad.capture.rolling.state import REUSED, is_rolled_throughout, scopes
from fad.capture.state.watcher import Watcher
from fad.errors import Source, UnsupportedError
from fad.ops import table
from fad.tape import building, constant
from fad.trace.lifting import wrap
from fad.trace.tracer import Kind
from fad.trace.views import Cell


@dataclass(eq=False)
class Cursor:
    watcher: Watcher
    sequence: sequences.Sequence
    parts: list[Any]  # the iterator, and those inside it
    taken: Cell

    def has_more(self) -> Any:
        if any(id(items) in self.watcher.rolling.stacked for items in self.sequence.lists):
            raise UnsupportedError("it changes a list that it takes items from with `next`.")
        return wrap(self.taken.read(()) < self.sequence.length, Kind.NUMBER)

    def take(self) -> Any:
        count, last = self.taken.read(()), self.sequence.length.fill - 1
        self.taken.write((), count + 1)
        self.watcher.trace.ranges[at := table.minimum(count, last)] = 0, last
        return self.sequence.item(self.watcher, at)


def of(watcher: Watcher, iterator: Any) -> Cursor:
    rolling, parts = watcher.rolling, list[Any]()
    if id(iterator) in rolling.cursors:
        return rolling.cursors[id(iterator)]
    is_before_loop = is_rolled_throughout() and [*scopes()][-1].counter is not None
    is_before_loop &= id(iterator) in rolling.snapshots[0].fragile and not watcher.trace.volatile
    sequence = sequences.described(iterator, parts) if is_before_loop else None
    if sequence is None or not sequence.length.fill:
        raise UnsupportedError("it advances an iterator from outside.")
    taken = {id(part) for cursor in rolling.cursors.values() for part in cursor.parts}
    if any(id(part) in known for part in parts for known in (taken, watcher.captured, rolling.spent)):
        raise UnsupportedError(REUSED)
    with building(watcher.trace):
        return rolling.cursors.setdefault(id(iterator), Cursor(watcher, sequence, parts, Cell(constant(0))))


def end(watcher: Watcher, source: Source | None, is_rolled: bool) -> None:
    """After the outermost loop."""
    rolling = watcher.rolling
    ended, rolling.cursors = rolling.cursors.values(), {}
    for part in (part for cursor in ended if is_rolled for part in cursor.parts):
        rolling.leave_behind(part, sequences.stillness(part), source)

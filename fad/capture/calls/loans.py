"""The copy of a traced array that a real call gets. The library may write to it, and may keep it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.errors import UnsupportedError
from fad.tape import Atom
from fad.trace.tracer import Kind, Tracer
from fad.trace.views import Cell


def outdated() -> UnsupportedError:
    return UnsupportedError(
        "an array is updated in place while a library's object holds it, and that object is then used.",
        "Make the object after the update.",
    )


class Loan:
    """It lasts for as long as anything holds the copy, as `np.ma.array(a)` and `np.nditer(a)` do."""

    def __init__(self, tracer: Tracer, copy: np.ndarray) -> None:
        self.tracer = tracer
        self.copy: Callable[[], Any] = weakref.ref(copy)
        self._contents, self._version = copy.tobytes(), tracer.cell.version
        self._is_old = False  # within its own call, a loan of another view may have written to the cell

    def write_back(self, enter: Callable[[np.ndarray], Tracer]) -> bool:
        """Passes the library's writes on to the traced array, and says whether the loan goes on."""
        copy, cell = self.copy(), self.tracer.cell
        if copy is None or not cell.scope.is_open:
            return False
        if (contents := copy.tobytes()) != self._contents:
            if self.is_outdated and self._is_old:
                raise outdated()
            self.tracer.write(enter(copy.copy()).atom)
            self._contents, self._version = contents, cell.version
        self._is_old = True
        return True

    @property
    def is_outdated(self) -> bool:
        return self.tracer.cell.version != self._version

    def is_shown_by(self, array: np.ndarray) -> bool:
        return self.copy() is not None and np.may_share_memory(array, self.copy())

    def view(self, value: Tracer) -> Tracer:
        cell = self.tracer.cell
        return Tracer(cell, (_LibraryView(value.atom, cell, cell.version),), value.type, Kind.ARRAY, None)


@dataclass(frozen=True)
class _LibraryView:
    """A view that fad cannot follow. It may be read for as long as neither it nor its base is written."""

    value: Atom
    cell: Cell
    version: int

    def read(self, base: Atom) -> Atom:
        return self.value if self.cell.version == self.version else self.write(base, self.value)

    def write(self, base: Atom, view: Atom) -> Atom:
        raise UnsupportedError(
            "an array is updated in place while a view of it is in use, which a function made that fad cannot trace.",
            "Call .copy() on the view, or update the array by indexing it.",
        )

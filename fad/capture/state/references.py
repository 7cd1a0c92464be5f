"""How generated code refers to the user's objects without keeping them alive.

A trace holds only for the very objects that it saw, so it is of no use once one of them is gone.
"""

from __future__ import annotations

import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fad.capture.state.kinds import is_inert, reachable

# A weak reference costs each call time, so a captured function gets one only if it holds something that matters.
_SEARCHED = 200  # of the things that it holds
_LARGE = 2**16  # bytes of an array


class _Pin:
    """The one reference that all traces share to an object that takes no weak ones."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value

    def count(self) -> int:
        return sys.getrefcount(self.value)


_pins: weakref.WeakValueDictionary[int, _Pin] = weakref.WeakValueDictionary()
_ONLY_PINNED = _Pin(object()).count()

Reference = Callable[[], Any]


def is_abandoned(reference: Reference) -> bool:
    return reference.count() <= _ONLY_PINNED if type(reference) is _Pin else reference() is None


class References:
    """The objects of one trace that someone else holds whenever the trace applies."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self._code: dict[int, Any] = {}  # captured functions and the like
        self._cells: dict[int, tuple[Any, int]] = {}  # a cell takes no weak reference, but its function does

    def add(self, value: Any) -> None:
        self.objects[id(value)] = value
        if type(value) is types.FunctionType:
            self._cells.update({id(cell): (value, i) for i, cell in enumerate(value.__closure__ or ())})

    def add_captured(self, value: Any) -> None:
        if not is_inert(value):
            self.add(value)
        elif callable(value):
            self._code[id(value)] = value

    def close(self, arguments: Iterable[Any]) -> None:
        """Ends the collecting. `arguments` are the objects that the call itself is given."""
        for value in arguments:
            self.add(value)
        for value in self._code.values():
            if any(map(self._matters, itertools.islice(reachable(value, ()), _SEARCHED))):
                self.add(value)

    def _matters(self, item: Any) -> bool:
        return id(item) in self.objects or (type(item) is np.ndarray and item.nbytes >= _LARGE)

    @staticmethod
    def to(value: Any, on_death: Callable[[Any], None] | None = None) -> Reference:
        try:
            return weakref.ref(value, on_death)
        except TypeError:
            return _pins.setdefault(id(value), _Pin(value))

    def weaken(self, constants: dict[str, Any]) -> list[str]:
        """Takes the objects out of `constants`. The lines fetch them, or return MISS if one is gone."""
        lines: list[str] = []
        names: dict[int, str] = {}

        def fetched(value: Any) -> str:
            if id(value) not in names:
                name = names[id(value)] = f"o{len(names)}"
                constants[f"to_{name}"] = self.to(value)
                lines.append(f"if ({name} := to_{name}()) is None: return MISS")
            return names[id(value)]

        for name, value in list(constants.items()):
            if id(value) in self.objects:
                expression = fetched(value)
            elif id(value) in self._cells:
                function, index = self._cells[id(value)]
                expression = f"{fetched(function)}.__closure__[{index}]"
            elif type(value) is types.MethodType and id(value.__self__) in self.objects:
                constants.update({"bind": types.MethodType, f"of_{name}": value.__func__})
                expression = f"bind(of_{name}, {fetched(value.__self__)})"
            else:
                continue
            lines.append(f"{name} = {expression}")
            del constants[name]
        return lines

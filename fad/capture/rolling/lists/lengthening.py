"""Arrays that a rolled loop lengthens, as `y = np.append(y, v)` does. Each gets room for what all the steps can add."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from fad.capture.rolling.paths import TRUE, Slot, both
from fad.capture.rolling.state import SHORT
from fad.capture.rolling.values import forms
from fad.capture.rolling.values.forms import Array, Form, Same, Varying
from fad.capture.state.watcher import Watcher
from fad.errors import UnsupportedError
from fad.tape import Atom, Type, constant, current
from fad.tape.sizes import as_atom, capacities, capacity
from fad.trace.trace import require
from fad.trace.tracer import Kind, Tracer

_FIRST_GUESS = 2**10  # steps of a loop of unknown length, or as many as add `_GUESSED_BYTES`
_GUESSED_BYTES = 2**22
_MOST_BYTES = 2**30


def _as_array(form: Form) -> Array | Varying | None:
    if isinstance(form, Same) and type(form.value) is Tracer and form.value.kind is Kind.ARRAY:
        return Array(form.value.type, form.value.strides)
    return form if isinstance(form, Array | Varying) else None


def _growth(before: Form, after: Form) -> tuple[int, int] | None:
    """For two arrays, the one axis along which the second needs more room, and how much more."""
    a, b = _as_array(before), _as_array(after)
    if not (a and b and a.type.dtype == b.type.dtype and len(a.type.shape) == len(b.type.shape)):
        return None
    pairs = enumerate(zip(capacities(a.type.shape), capacities(b.type.shape), strict=True))
    changes = [(axis, n - m) for axis, (m, n) in pairs if m != n]
    return changes[0] if len(changes) == 1 and changes[0][1] > 0 else None


def _with_room(form: Any, axis: int, room: int) -> Varying:
    form = _as_array(form)
    varying = Varying.of(form, {*getattr(form, "axes", ()), axis})
    shape, dtype = varying.type
    return dataclasses.replace(varying, type=Type((*shape[:axis], room, *shape[axis + 1 :]), dtype))


def _room(form: Any, axis: int) -> int:
    return capacity(_as_array(form).type.shape[axis])  # type: ignore[union-attr]


def evened(first: Form, second: Form) -> tuple[Form, Form]:
    """For the arms of a branch. Where one lengthens an array that the other leaves, both get the same room."""
    for kept, longer in ((first, second), (second, first)):
        if isinstance(kept, Same) and not isinstance(longer, Same) and (found := _growth(kept, longer)):
            axis, room = found[0], _room(longer, found[0])
            return _with_room(first, axis, room), _with_room(second, axis, room)
    return first, second


@dataclass
class _Growing:
    axis: int
    most: int  # that a step adds
    room: int


def _overflow(_: float) -> Exception:
    return UnsupportedError("an array that a compiled loop lengthens has outgrown its room.")


class Lengthening:
    def __init__(self, watcher: Watcher, steps: float, is_allowed: bool) -> None:
        self.watcher, self.steps = watcher, steps
        self.is_allowed = is_allowed and steps > SHORT and not (math.isinf(steps) and current().depth)
        self.arrays: dict[Slot, _Growing] = {}

    def fitted(self, slot: Slot, before: Form, after: Form) -> tuple[Form, Form]:
        """The forms of a variable before and after a step, with the same room if the step lengthens it."""
        found = _growth(before, after) if self.is_allowed else None
        if found is None:
            return before, after
        axis, most = found
        if slot not in self.arrays:
            guess = min(_FIRST_GUESS, _GUESSED_BYTES // self._bytes(after, axis, most) + 2)
            room = _room(before, axis) + most * int(guess if math.isinf(self.steps) else self.steps)
            self.arrays[slot] = _Growing(axis, most, room)
        known = self.arrays[slot]
        if axis != known.axis or most > known.most or self._bytes(after, axis, known.room) > _MOST_BYTES:
            return before, after
        return _with_room(before, axis, known.room), _with_room(after, axis, known.room)

    @staticmethod
    def _bytes(form: Form, axis: int, room: int) -> int:
        return max(forms.types_of(_with_room(form, axis, room))[0].nbytes, 1)

    def have_room(self, ends: dict[Slot, Any]) -> Atom:
        """At the end of a step, whether another fits. It can only fail to if the number of steps was guessed."""
        test = TRUE
        for slot, known in self.arrays.items():
            length = as_atom(ends[slot].shape[known.axis])
            require(length <= known.room, _overflow)
            test = both(test, length <= known.room - known.most) if math.isinf(self.steps) else test
        return test

    def suffice(self, lengths: dict[Slot, Atom], start: int) -> bool:
        """Runs a loop whose steps were guessed. If an array has too little room, takes the loop back."""
        trace = self.watcher.trace
        tests = [
            lengths[slot] <= x.room - x.most for slot, x in self.arrays.items() if math.isinf(self.steps)
        ]
        if all(map(trace.peek, tests)):
            for test in tests:
                trace.assume(test)
            return True
        trace.forget_from(start)
        for known in self.arrays.values():
            known.room *= 4
        return False

    def known_length(self, slot: Slot, first: Any, given: Any, end: Any) -> Atom | None:
        """After a loop that takes all of its steps, if each adds the same."""
        axis = self.arrays[slot].axis
        total = first.shape[axis] + (end.shape[axis] - given.shape[axis]) * int(self.steps)
        return constant(total) if type(total) is int else None

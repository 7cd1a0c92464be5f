"""What the rules of the loop primitive know of it: its parts, and how it ends."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fad.tape import DYNAMIC, Atom, Tape
from fad.transforms.control.nested import Follow, Nesting, least_flags, split
from fad.transforms.jvp import active_outputs

Body = Callable[[list[Atom], list[Atom]], tuple[Sequence[Atom], Sequence[Atom]]]


class Trips(enum.Enum):
    """How a loop of unknown length ends."""

    COUNTED = "counted"  # its first constant says how many steps it takes
    WHILE = "while"  # it runs for as long as its first carry is true

    def __str__(self) -> str:
        return self.value


Length = int | Atom | Trips  # fixed, counted by an int64 scalar, or Trips.WHILE


@dataclass(frozen=True)
class Repeating(Nesting):
    """Takes constants, a carry and arrays to slice. Its body maps them to the next carry and values to stack."""

    body: Tape
    consts: int
    carries: int
    length: int | Trips
    reverse: bool
    _cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @staticmethod
    def loop(
        step: Body, init: Sequence[Atom], xs: Sequence[Atom], length: Length, reverse: bool = False
    ) -> tuple[list[Atom], list[Atom]]:
        """Emits another loop."""
        raise NotImplementedError

    @property
    def subtapes(self) -> tuple[Tape, ...]:
        return (self.body,)

    @property
    def steps(self) -> int:
        """The length of what it slices and stacks."""
        return self.length if isinstance(self.length, int) else DYNAMIC

    def parts(self, inputs: Sequence[Any]) -> list[list[Any]]:
        return split(inputs, self.consts, self.carries)

    def length_of(self, inputs: Sequence[Atom]) -> Length:
        return inputs[0] if self.length is Trips.COUNTED else self.length

    def moving(self, active: Sequence[bool]) -> tuple[list[bool], list[bool]]:
        """Which of the body's inputs and outputs have a derivative on some step."""
        key = ("active", *active)
        if key not in self._cache:
            consts, carry, xs = self.parts(active)
            carry = least_flags(carry, lambda now: active_outputs(self.body, consts + now + xs))
            inputs = consts + carry + xs
            self._cache[key] = inputs, carry + active_outputs(self.body, inputs)[self.carries :]
        return self._cache[key]

    def operand_for(self, j: int, follow: Follow) -> int | None:
        return self.consts + j if j < self.carries and follow(self.body, j) == self.consts + j else None

    def result_for(self, i: int, follow: Follow) -> int | None:
        k = i - self.consts
        return k if 0 <= k < self.carries and follow(self.body, i) == k else None

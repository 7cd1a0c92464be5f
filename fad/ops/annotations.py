"""Bases of the primitives that compute nothing, and only tell a later pass about a value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fad.tape import Atom, Batched, Primitive, Type, emit


class Annotated(Primitive):
    """Its first input."""

    cheap = True
    takes_complex = takes_half = True

    def result(self, *inputs: Type) -> Type:
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        return inputs[0]

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return inputs[:1]


class Annotation(Primitive):
    """It has no result, and counts as an effect so that it stays on the tape."""

    foldable = False
    takes_complex = takes_half = True

    @property
    def has_effect(self) -> bool:
        return True

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return ()

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return ()

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        return emit(self, *inputs), ()

"""Operations whose value is a formula in other primitives, but whose derivatives are their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad.ops.elementwise import cast
from fad.ops.movement import Rowwise
from fad.tape import FLOAT, Atom, Tape, Type, building, interpreter, subtape


@functools.lru_cache(maxsize=64)
def _tape_of(formula: Callable[..., Any], types: tuple[Type, ...], is_single: bool = True) -> Tape:
    with building(None):
        return subtape(lambda *inputs: [formula(*inputs)] if is_single else formula(*inputs), types)[0]


def interpret(formula: Callable[..., Atom], *arrays: np.ndarray) -> np.ndarray:
    """The value of a formula in atoms, for NumPy arrays."""
    return interpreter.run(_tape_of(formula, tuple(Type(x.shape, x.dtype) for x in arrays)), arrays)[0]


def interpret_all(formula: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
    """Likewise for one with several results."""
    return interpreter.run(_tape_of(formula, tuple(Type(x.shape, x.dtype) for x in arrays), False), arrays)


def in_double(formula: Callable[..., Atom]) -> Callable[..., Atom]:
    """`formula` computed in float64, and rounded to its first operand's dtype."""
    return lambda *operands: cast(formula(*(cast(x, FLOAT) for x in operands)), operands[0].dtype)


def polynomial(x: Atom, coefficients: Sequence[float]) -> Atom:
    """From the constant term upwards; there are at least two."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient if coefficient else total * x
    return total


class Formula(Rowwise):
    """Stays whole while tapes are differentiated, and is then replaced by its `formula`."""

    def formula(self, *inputs: Atom) -> Atom:
        raise NotImplementedError(self)

    def compute(self, *inputs: Any) -> Any:
        return interpret(self.formula, *inputs)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return (self.formula(*inputs),)

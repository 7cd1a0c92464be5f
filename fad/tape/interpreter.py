"""Runs a tape with NumPy. This is the meaning of a tape, which every back end must reproduce."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from fad.config import assigned
from fad.tape.types import Atom, Const, Equation, Tape, Var

# While set, this runs every tape instead, including those inside loops and branches.
stand_in: ContextVar[Callable[[Tape, Sequence[Any]], list[np.ndarray]] | None] = ContextVar(
    "stand_in", default=None
)


_FUEL = 10_000  # small equations, which take a tenth of the time that compiling does
_fuel: ContextVar[list[int] | None] = ContextVar("fuel", default=None)


class TooLong(Exception):
    """The loops under `limited` had better be compiled."""


def limited() -> contextlib.AbstractContextManager[None]:
    return assigned(_fuel, [_FUEL])


def take_step(body: Tape) -> None:
    """A loop calls this before each of its steps."""
    if (fuel := _fuel.get()) is not None:
        sizes = (var.size for var in body.producers if not var.type.is_dynamic)
        fuel[0] -= 1 + sum(1 + size // 4096 for size in sizes)
        if fuel[0] < 0:
            raise TooLong


class Values(dict[Atom, Any]):
    """The arrays of the variables computed so far."""

    def __missing__(self, atom: Atom) -> Any:
        if isinstance(atom, Const):
            return atom.value
        raise KeyError(atom)

    def step(self, equation: Equation) -> None:
        results = equation.op.evaluate(*[self[atom] for atom in equation.inputs])
        for var, result in zip(equation.outputs, results, strict=True):
            self[var] = np.asarray(result, var.dtype)


@functools.lru_cache(maxsize=32)
def _dying(tape: Tape) -> list[list[Atom]]:
    """For each equation, the variables that nothing after it reads."""
    seen: set[Atom] = set(tape.outputs)
    result: list[list[Atom]] = []
    for equation in reversed(tape.equations):
        last: list[Atom] = [a for a in dict.fromkeys(equation.inputs) if isinstance(a, Var) and a not in seen]
        seen.update(last)
        result.append(last)
    return result[::-1]


def run(
    tape: Tape, inputs: Sequence[Any], after: Callable[[Equation, Values], None] | None = None
) -> list[np.ndarray]:
    """The tape's outputs, which may be views of the inputs or of each other. `after` sees each equation."""
    if after is None and (other := stand_in.get()) is not None:
        return other(tape, inputs)
    values = Values(zip(tape.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for equation, dead in zip(tape.equations, _dying(tape), strict=True):
            values.step(equation)
            if after:
                after(equation, values)
            for var in dead:
                del values[var]
    return [values[atom] for atom in tape.outputs]

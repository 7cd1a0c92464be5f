"""What a method of integration takes and gives. A state is a vector of one or more blocks, which share one Jacobian."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fad import ops
from fad.ops.elementwise import where
from fad.ops.table import absolute, equal, maximum
from fad.solvers.base import row
from fad.solvers.ode.matrices import Matrices
from fad.tape import Atom, Maybe


class System(NamedTuple):
    """y' = f(t, y), perhaps with a vector q that is the integral of some function of t and y."""

    slope: Callable[[Atom, Atom], tuple[Atom, Maybe]]  # y' and q'
    jacobian: Callable[[Atom, Atom], Atom]
    matrices: Matrices
    rtol: Atom
    atol: Atom
    q_atol: Maybe = None
    interpolates: bool = True  # the solution is read between the ends of a step

    def scale(self, before: Atom, after: Atom) -> Atom:
        return self.atol + maximum(absolute(before), absolute(after)) * self.rtol

    def square(self, x: Atom) -> Atom:
        """The mean square of one block. For several it lies between their mean and their sum."""
        return ops.reduce("add", x * x) * (
            (self.matrices.size * self.rtol.size) ** -0.5 * self.rtol.size / x.size
        )

    def q_error(self, error: Atom, before: Atom, after: Atom) -> Atom:
        """The square of its size."""
        scale = self.q_atol + maximum(absolute(before), absolute(after)) * ops.reduce("minimum", self.rtol)
        return ops.reduce("add", (error / scale) ** 2) / error.size


class Counts(NamedTuple):
    slopes: Any = 0
    jacobians: Any = 0
    factorisations: Any = 0


class Attempt(NamedTuple):
    is_accepted: Atom
    y: Atom
    q: Maybe
    dense: Atom  # see `Segment`
    factor: Atom  # the next step over this one
    memory: Any
    counts: Counts


class Method(Protocol):
    @property
    def order(self) -> int:
        """Of its error estimate."""

    def memory(self, y: Atom, matrices: Matrices) -> Any:
        """What it hands from one attempt to the next, before the first."""

    def attempt(
        self, system: System, t: Atom, y: Atom, q: Maybe, h: Atom, remaining: Atom, memory: Any
    ) -> Attempt:
        """Tries a step of `h`, which has a sign. `remaining` is the length that is still to be covered."""


class Segment(NamedTuple):
    """One step. At the fraction x of it, the solution is y + x (d0 + (1 - x) (d1 + x (d2 + ...))).

    In that form the terms d are small, and both ends are exact.
    """

    start: Atom
    end: Atom
    y: Atom
    dense: Atom

    def at_fraction(self, x: Atom) -> Atom:
        return self.y + change_at(self.dense, x)

    def at(self, t: Atom) -> Atom:
        return self.at_fraction(where(equal(t, self.end), 1, (t - self.start) / (self.end - self.start)))


def change_at(dense: Atom, x: Atom) -> Atom:
    total = None
    for j in reversed(range(dense.shape[0])):
        total = ops.plus(total, row(dense, j)) * (1 - x if j % 2 else x)  # type: ignore[operator]
    assert total is not None
    return total


def nested_form(powers: np.ndarray) -> np.ndarray:
    """The terms of a `Segment`, from the coefficients of x, x**2, ... in the rows of `powers`."""
    size, basis, term = len(powers), [], np.polynomial.Polynomial([1.0])
    for j in range(size):
        term = term * np.polynomial.Polynomial([1, -1] if j % 2 else [0, 1])
        basis.append(np.pad(term.coef, (0, size - 1 - j))[1:])
    return np.linalg.solve(np.transpose(basis), powers)

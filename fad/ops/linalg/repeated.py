"""Marks that the rules of eigh and the SVD leave, from which `transforms.repeated` mends them at repeated values.

Each is the identity, and is gone once nothing more will be differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fad.ops.annotations import Annotated
from fad.ops.elementwise import cast, where
from fad.ops.linalg.matrices import as_column, as_row, offset
from fad.ops.movement import Rowwise, iota, plus, with_batch
from fad.ops.reduce import reduce
from fad.ops.table import absolute, equal, sin
from fad.ops.window import along, window
from fad.tape import BOOL, FLOAT, Atom, Duals, Maybe, Sweep, Type, emit, full


def _largest(values: Atom) -> Atom:
    return as_column(reduce("maximum", absolute(values), [values.ndim - 1]))


def _gaps(values: Atom) -> Atom:
    last, n = values.ndim - 1, values.shape[-1]
    before, after = (window(values, along(values.shape, last, range(k, n - 1 + k))) for k in (0, 1))
    return absolute(after - before)


def _closeness(is_single: bool, is_nested: bool) -> float:
    """The gap, over the largest value, below which dividing by it (twice, if nested) may cost too many digits."""
    return ((1e-8, 1e-5), (3e-5, 2e-3))[is_single][is_nested]


def splitting(values: Atom, tolerance: float, with_zero: bool = False) -> Atom:
    """A symmetric matrix that parts each run of close values among these sorted ones, and leaves the rest alone.

    Its block for a run is tridiagonal, so its eigenvalues are distinct, and positive. It is not diagonal, so that
    a function of the basis in which it is written cannot pass for one of the space.
    `with_zero` also moves a single value off 0.
    """
    scale, right = _largest(values), offset(values.shape[-1:] * 2)
    is_near = absolute(as_row(values) - as_column(values)) <= as_column(scale * tolerance)
    count = lambda mask: reduce("add", cast(mask, FLOAT), [values.ndim])
    members, place = count(is_near), count(is_near & (right <= 0))
    is_moved = (members > 1) | (absolute(values) <= scale * tolerance) if with_zero else members > 1
    unit = where(is_moved, where(scale > 0, scale, 1) / members, 0)
    coupling = where(is_near & equal(absolute(right), 1), (as_row(unit) + as_column(unit)) * 0.2, 0)
    return where(equal(right, 0), as_row(unit * place), coupling)


class Factorisation(Protocol):
    @property
    def is_single(self) -> bool: ...

    def nearby(self, a: Atom, factors: Sequence[Atom], step: Atom, tolerance: float) -> Sequence[Atom]:
        """The factors of `a`, after a `step` that parts the close values of `factors`, and with their signs."""


@dataclass(frozen=True)
class Factors(Rowwise):
    """Takes a matrix and its factors, and gives the factors. It marks a factorisation that is differentiated."""

    of: Factorisation
    takes_complex = True
    foldable = False

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return inputs[1:]

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return inputs[1:]

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return inputs[1:]

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return active[1:]

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        return emit(self, *inputs), tangents[1:]

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        return [totals[0], *map(plus, totals[1:], cotangents)]

    def nearby(self, a: Atom, factors: Sequence[Atom], step: Atom, is_nested: bool) -> Sequence[Atom]:
        return self.of.nearby(a, factors, step, _closeness(self.of.is_single, is_nested))


class Doubts(NamedTuple):
    """Why a derivative may need mending."""

    is_close: Atom  # some values are
    is_repeated: Atom  # some differ by no more than rounding
    is_faint: Atom  # the element that fixes some vector's phase is

    @staticmethod
    def none() -> Doubts:
        return Doubts(*[full(Type((), BOOL), False)] * 3)


class Suspect(Annotated):
    """Its first input, which cannot always be trusted. The other inputs tell when."""

    foldable = False

    def doubts(self, is_nested: bool, *about: Atom) -> Doubts:
        """As scalars."""
        raise NotImplementedError(self)

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return active[:1]

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[0]

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return total if i else plus(total, cotangent)

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return self(*with_batch(size, mapped, inputs))


@dataclass(frozen=True)
class Poles(Suspect):
    """Reciprocals of the differences of the second input's sorted values, or `at_zero`, of the values."""

    is_single: bool
    at_zero: bool = False

    def doubts(self, is_nested: bool, *about: Atom) -> Doubts:
        (values,) = about
        if not values.size or (values.shape[-1] == 1 and not self.at_zero):
            return Doubts.none()
        unit = 2 * np.finfo(np.float32).eps if self.is_single else 16 * np.finfo(FLOAT).eps
        bounds = _closeness(self.is_single, is_nested), float(unit) * math.sqrt(values.shape[-1])
        divisors = values if self.at_zero else _gaps(values)
        least = as_column(reduce("minimum", divisors, [values.ndim - 1]))
        is_close, is_repeated = (reduce("maximum", least <= _largest(values) * bound) for bound in bounds)
        return Doubts.none()._replace(is_close=is_close, is_repeated=is_repeated)

    @staticmethod
    def disturbed(reciprocals: Atom, share: Atom) -> Atom:
        """With errors of about that share, which lack the symmetry that makes the terms of a rule cancel."""
        rows, columns = (cast(iota(reciprocals.shape[-2:], axis), FLOAT) for axis in (0, 1))
        largest = as_column(reduce("maximum", absolute(reciprocals), [reciprocals.ndim - 1]))
        sizes = where(equal(rows, columns), largest, absolute(reciprocals))
        return where(share > 0, reciprocals + sizes * share * (sin(rows * 3 + columns * 7) + 2), reciprocals)

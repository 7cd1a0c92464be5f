"""The phases of complex eigenvectors and singular vectors.

Each such vector may be turned by any phase, and the rules of the factorisations pick whatever is simplest. LAPACK
makes one element real, so the derivative of that choice is added afterwards. It divides by the element, which would
cost every function its digits where that is faint. There the phase is held still and marked, and
`transforms.repeated.phases` finds out whether the function minds.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.ops.annotations import Annotated
from fad.ops.complex.parts import from_parts, parts, real
from fad.ops.elementwise import cast, where
from fad.ops.linalg.matrices import as_column, as_row
from fad.ops.linalg.repeated import Doubts, Suspect
from fad.ops.movement import Rowwise, StopGradient, iota, plus
from fad.ops.reduce import reduce
from fad.ops.table import absolute, arctan2, equal, exp, isfinite, not_equal, sin
from fad.tape import FLOAT, Atom, Maybe, Shape, Type, emit, full

_FAINT, _FAINT_IN_SINGLE = 1e-5, 3e-3
_LOST = 1e-10  # rounding leaves a smaller element too few digits to have a phase
DISTURBANCE = 1e-3


class Trial(enum.IntEnum):
    """What becomes of the faint vectors when a derivative is taken again. The numbers are the order of trying."""

    TURN = 0  # by arbitrary angles, which move with the matrix
    HOLD = 1
    DISTURB = 2  # each element of every vector a little, which shows what rounding can do
    TURN_LOST = 3
    FOLLOW = 4  # those that are not lost move as LAPACK's do


@dataclass(frozen=True)
class Tried(Rowwise):
    """Takes which vectors are faint and which lost. Gives which follow LAPACK, are moved, and are disturbed.

    None is, except `during` a trial.
    """

    foldable = False
    cheap = True

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return [inputs[0]] * 3

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return [np.zeros_like(inputs[0])] * 3

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return [full(inputs[0].type, False)] * 3

    @staticmethod
    def during(trial: Atom, is_faint: Atom, is_lost: Atom) -> list[Atom]:
        is_now = {kind: equal(trial, int(kind)) for kind in Trial}
        is_disturbed = is_now[Trial.DISTURB] | full(is_faint.type, False)
        is_moved = is_disturbed | (is_now[Trial.TURN] & is_faint) | (is_now[Trial.TURN_LOST] & is_lost)
        return [is_now[Trial.FOLLOW] & is_faint & ~is_lost, is_moved, is_disturbed]


@dataclass(frozen=True)
class _Held(Suspect):
    """A derivative for which some phases have been held still: those where the second input is true."""

    def doubts(self, is_nested: bool, *about: Atom) -> Doubts:
        return Doubts.none()._replace(is_faint=reduce("maximum", about[0]))


@dataclass(frozen=True)
class Phased(Annotated, Rowwise):
    """Vectors as columns, and a row that says which of them are faint. Its rules leave the mark."""

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[0] and _Held()(tangents[0], inputs[1])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        is_used = as_row(reduce("maximum", not_equal(cotangent, 0), [out.ndim - 2]))
        return plus(total, _Held()(cotangent, inputs[1] & is_used))


def turning(elements: Atom) -> Atom:
    """1, with the derivative of the factor that keeps the phase of these elements as it is."""
    angle = arctan2(*parts(elements)[::-1])
    return exp(from_parts(full(angle.type, 0), StopGradient()(angle) - angle))


def _arbitrary(shape: Shape) -> Atom:
    """A complex matrix with no pattern. Its parts lie between 0.3 and 1.3."""
    place = cast(iota(shape, 0), FLOAT) * 2.9 + cast(iota(shape, 1), FLOAT) * 7.3
    return from_parts(sin(place * place + 1) * 0.5 + 0.8, sin(place * place * 3 + 2) * 0.5 + 0.8)


def _moving_one(a: Atom) -> Atom:
    """1 for each matrix, with a derivative in every direction."""
    axes, finite = [a.ndim - 2, a.ndim - 1], where(isfinite(a), a, 0)
    size = StopGradient()(reduce("maximum", absolute(finite), axes))
    mean = reduce("add", real(finite * _arbitrary(a.shape[-2:])), axes) / where(size > 0, size, 1)
    return as_column(as_column(mean - StopGradient()(mean) + 1))


def phased(vectors: Atom, elements: Atom, a: Atom, is_single: bool = False) -> Atom:
    """Columns from a factorisation of `a`, which turn so as to keep that row of `elements` real."""
    size = absolute(elements)
    is_faint = size < (_FAINT_IN_SINGLE if is_single else _FAINT)
    is_followed, is_moved, is_disturbed = emit(Tried(), is_faint, size < _LOST)
    vectors = vectors * turning(where(is_faint, where(is_followed, elements, 1), elements))
    angles = real(_arbitrary((1, vectors.shape[-1])))
    exponents = where(
        is_disturbed, _arbitrary(vectors.shape[-2:]) * DISTURBANCE, from_parts(angles * 0, angles)
    )
    return Phased()(where(is_moved, vectors * exp(exponents * _moving_one(a)), vectors), is_faint)

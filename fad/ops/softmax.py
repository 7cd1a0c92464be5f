"""Normalised exponentials, whose values and derivatives keep their digits where one element has nearly all the weight.

Each takes scores from which the greatest has been subtracted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fad.loops.arrays import Array, Lowering
from fad.ops.annotations import Annotated
from fad.ops.elementwise import cast, times, where
from fad.ops.movement import Barrier, Mark, plus, reshape, with_batch
from fad.ops.reduce import reduce
from fad.ops.table import equal, exp, log1p
from fad.tape import Atom, Maybe

Axes = tuple[int, ...]

_LARGE = 2**16  # from this many scores on, memory counts for more than a second exponential of each
_LONG_ROW, _WIDEST_VECTOR = 256, 16  # elements


def _sum(x: Atom, axes: Axes) -> Atom:
    return reshape(reduce("add", x, axes), [1 if d in axes else n for d, n in enumerate(x.shape)])


@dataclass(frozen=True)
class _Known(Annotated):
    """Its first input, with a derivative of its own along some axes."""

    axes: Axes

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return type(self)(tuple(d + 1 for d in self.axes))(*with_batch(size, mapped, inputs))


@dataclass(frozen=True)
class Anchored(_Known):
    """Scores that are differentiated as their differences from the one that the second input picks, if any.

    No softmax depends on such a shift. But the picked score's derivative is then minus the sum of the others',
    rather than a difference of two numbers near 1.
    """

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        assert tangents[0] is not None
        return tangents[0] - _sum(where(inputs[1], tangents[0], 0), self.axes)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, where(inputs[1], cotangent - _sum(cotangent, self.axes), cotangent))


@dataclass(frozen=True)
class Sloped(_Known):
    """Takes a function of the scores along the axes, the scores, and its gradient's numerators and denominator.

    Its second derivative is then as accurate as the derivatives of the last two.
    """

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[1] and times(_sum(times(tangents[1], inputs[2]), self.axes), 1 / inputs[3])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, times(inputs[2], times(cotangent, 1 / inputs[3]))) if i == 1 else total


@dataclass(frozen=True)
class Recycled(Mark):
    """Scores whose memory their cotangent may take, if nothing else reads them by then."""

    opaque = False

    def simplify(self, *inputs: Atom) -> Atom | None:
        return inputs[0] if inputs[0].size < _LARGE else None

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return InPlace(None)(cotangent) if total is None else total + cotangent


@dataclass(frozen=True)
class InPlace(Barrier):
    """Its input, stored over a dead array from which it is computed element by element, if there is one."""

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        (x,) = inputs
        # The last vector of a row covers the start of the next, whose load would wait until that is stored.
        would_stall = x.shape[-1] < _LONG_ROW and x.shape[-1] % _WIDEST_VECTOR
        for load in x.expr.loads if x.region is None and not would_stall else ():
            target = Array(x.shape, load)
            is_alone = all(other is load for other in x.expr.loads if other.buffer is load.buffer)
            if target.dtype == x.dtype and is_alone and lowering.is_writable(target):
                target = lowering.writable(target, "the gradient of scores")
                lowering.assign(target, x)
                return target
        return x


def _excess(shifted: Atom, axes: Axes) -> Atom:
    """sum(exp(shifted)) - 1. The leading 1 is kept out of the sum, where it would swamp small terms."""
    is_top = cast(equal(shifted, 0), shifted.dtype)
    return _sum(exp(shifted) - is_top, axes) + (_sum(is_top, axes) - 1)


def _anchored(shifted: Atom, axes: Axes, dominates: Atom) -> Atom:
    return Anchored(axes)(shifted, equal(shifted, 0) & dominates)


def anchored(shifted: Atom, axes: Axes) -> Atom:
    """The scores, for a function of them and their `log_total` that no shift changes."""
    return _anchored(shifted, axes, _excess(shifted, axes) < 1)


def log_total(shifted: Atom, axes: Axes) -> Atom:
    """log(sum(exp(shifted))), with the axes kept."""
    scores = anchored(shifted, axes)
    excess = _excess(scores, axes)
    return Sloped(axes)(log1p(excess), shifted, exp(scores), excess + 1)


def surprise(shifted: Atom, is_label: Atom, axes: Axes) -> Atom:
    """Minus the `log_softmax` of one score, with the axes kept. Its gradient needs no pass to sum the others'."""
    scores = anchored(shifted, axes)
    own, others = _sum(where(is_label, scores, 0), axes), _sum(where(is_label, 0, exp(scores)), axes)
    value = log1p(others + (exp(own) - 1)) - own
    again = exp(Barrier("surprise")(scores) if shifted.size >= _LARGE else scores)
    return Sloped(axes)(value, shifted, where(is_label, -others, again), others + exp(own))


def softmax(shifted: Atom, axes: Axes) -> Atom:
    weights = exp(_anchored(shifted, axes, _sum(exp(shifted), axes) < 2))
    return weights / _sum(weights, axes)


def log_softmax(shifted: Atom, axes: Axes) -> Atom:
    scores = anchored(shifted, axes)
    return scores - log_total(scores, axes)

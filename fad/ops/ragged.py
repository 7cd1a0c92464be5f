"""Primitives on arrays of which a run uses only the first so many elements along some axes.

The rest is slack, and may hold anything; so may its tangent and its cotangent. The interpreter fills it with NaN.
Each primitive takes its lengths as its last inputs, one for each of its `ragged` axes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fad import config
from fad.loops.arrays import Array, Limits, Lowering, Point, placeholders
from fad.loops.exprs import Expr, Rewriter, apply, literal, position
from fad.loops.index import ZERO
from fad.ops.elementwise import where
from fad.ops.gather import Axes, Gather, Scatter, gather, picked_view, scatter, simpler_write
from fad.ops.movement import Linear, broadcast, iota, move_axis, or_zeros, plus, reshape, with_batch
from fad.ops.table import equal
from fad.ops.window import along, concatenate, window
from fad.tape import BOOL, INDEX, Atom, Maybe, Primitive, Shape, Type, full
from fad.tape.dtypes import dtype_kind

_T = TypeVar("_T")


def slack(type: Type) -> np.ndarray:
    """An array of values that would show in a result, unless NaNs are being followed to their source."""
    if config.current.get().debug_nans:
        return np.ones(type.shape, type.dtype)
    kind = dtype_kind(type.dtype)
    return np.full(type.shape, np.nan if kind in "fc" else True if kind == "b" else 101, type.dtype)


def in_use(ragged: Axes, lengths: Sequence[Any]) -> tuple[slice, ...]:
    """The key of the part that is no slack."""
    ends = dict(zip(ragged, lengths, strict=True))
    return tuple(slice(max(int(ends[d]), 0) if d in ends else None) for d in range(max(ragged) + 1))


def _is_in_use(shape: Shape, ragged: Axes, lengths: Sequence[Atom]) -> Atom:
    """For an array with a batch axis in front of `ragged`, and lengths that may have one too."""
    spread = lambda n: reshape(n, n.shape + (1,) * (len(shape) - 1)) if n.shape else n
    tests = (iota(shape, d + 1) < spread(n) for d, n in zip(ragged, lengths, strict=True))
    return functools.reduce(operator.and_, tests)


def _shifted(axes: Axes) -> Axes:
    return tuple(d + 1 for d in axes)


def limits_of(lowering: Lowering, ndim: int, ragged: Axes) -> Limits:
    """Those that the last inputs of the equation at hand give."""
    lengths = {d: lowering.length(k - len(ragged)) for k, d in enumerate(ragged)}
    return tuple(lengths.get(d) for d in range(ndim))


class Sized(Primitive):
    ragged: Axes

    cheap = True
    takes_complex = takes_half = True

    def parts(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        """The other inputs, and the lengths."""
        return inputs[: -len(self.ragged)], inputs[-len(self.ragged) :]


@dataclass(frozen=True)
class Trim(Sized):
    """The first input with `fill` in its slack, for an operation that would read that.

    Without a `fill` it changes nothing, but the cotangent is trimmed with zeros before anything sums it.
    """

    ragged: Axes
    fill: Any = None

    def result(self, *inputs: Type) -> Type:
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        x, *lengths = inputs
        result = slack(Type(x.shape, x.dtype)) if self.fill is None else np.full(x.shape, self.fill, x.dtype)
        result[in_use(self.ragged, lengths)] = x[in_use(self.ragged, lengths)]
        return result

    def simplify(self, *inputs: Atom) -> Atom | None:
        x, *lengths = inputs
        is_done = x.op == self and all(a is b for a, b in zip(x.operands[1:], lengths, strict=True))
        return x if is_done or (x.fill is not None and self.fill in (None, x.fill)) else None

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        assert tangents[0] is not None
        return Trim(self.ragged, None if self.fill is None else 0)(tangents[0], *inputs[1:])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, Trim(self.ragged, 0 if self.fill is None else None)(cotangent, *inputs[1:]))

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        (x,), lengths = with_batch(size, mapped[:1], inputs[:1]), inputs[1:]
        if not any(mapped[1:]):
            return Trim(_shifted(self.ragged), self.fill)(x, *lengths)
        return where(_is_in_use(x.shape, self.ragged, lengths), x, self.fill or 0)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        x, *lengths = inputs
        own, wanted = limits_of(lowering, len(x.shape), self.ragged), lowering.limits()
        read = [(d, n) for d, n in zip(self.ragged, lengths, strict=True) if wanted[d] != own[d]]

        def element(at: Point) -> Expr:
            test = literal(True, BOOL)
            for d, length in read:
                test = apply("bitwise_and", BOOL, test, apply("less", BOOL, position(at[d]), length.expr))
            return apply("where", x.dtype, test, x.expr, literal(self.fill, x.dtype))

        return Array(x.shape, x.expr) if self.fill is None else Array.of(x.shape, element)


@dataclass(frozen=True)
class Take(Sized, Linear):
    """A `Gather` by indices with slack."""

    axes: Axes
    ragged: Axes

    def result(self, *inputs: Type) -> Type:
        return Gather(self.axes).result(*self.parts(inputs)[0])

    def compute(self, *inputs: Any) -> Any:
        (x, *indices), lengths = self.parts(inputs)
        result, part = (
            slack(self.result(*(Type(a.shape, a.dtype) for a in inputs))),
            in_use(self.ragged, lengths),
        )
        result[part] = Gather(self.axes).compute(x, *(index[part] for index in indices))
        return result

    def simplify(self, *inputs: Atom) -> Atom | None:
        return Gather(self.axes).simplify(*self.parts(inputs)[0])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return Put(self.axes, self.ragged, "add")(or_zeros(total, inputs[0].type), cotangent, *inputs[1:])

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        ((x, *indices), lengths), (flags, in_lengths) = self.parts(inputs), self.parts(mapped)
        if not any(mapped[1:]):
            return move_axis(Take(_shifted(self.axes), self.ragged)(*inputs), indices[0].ndim, 0)
        indices, axes = with_batch(size, flags[1:], indices), self.axes
        if flags[0]:
            indices, axes = [iota(indices[0].shape), *indices], (0, *_shifted(axes))
        if not any(in_lengths):
            return Take(axes, _shifted(self.ragged))(x, *indices, *lengths)
        is_used = _is_in_use(indices[0].shape, self.ragged, lengths)
        picked = gather(x, [where(is_used, index, 0) for index in indices], axes)
        return where(_is_in_use(picked.shape, self.ragged, lengths), picked, 0)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        x, *indices = self.parts(inputs)[0]
        return picked_view(x, indices, self.axes)


@dataclass(frozen=True)
class Put(Sized):
    """A `Scatter` by indices with slack."""

    axes: Axes
    ragged: Axes
    combine: str | None
    unique: bool = False

    overwrites = 0

    @property
    def _whole(self) -> Scatter:
        return Scatter(self.axes, self.combine, self.unique)

    def result(self, *inputs: Type) -> Type:
        return self._whole.result(*self.parts(inputs)[0])

    def compute(self, *inputs: Any) -> Any:
        (base, *others), lengths = self.parts(inputs)
        used = [x[in_use(self.ragged, lengths)] for x in others]
        return self._whole.compute(base, *used) if used[0].size else base

    def simplify(self, *inputs: Atom) -> Atom | None:
        return simpler_write(self, Take(self.axes, self.ragged), inputs)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        if self.combine and tangents[1] is None:
            return tangents[0]
        return self(or_zeros(tangents[0], out.type), or_zeros(tangents[1], inputs[1].type), *inputs[2:])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        _, value, *places = inputs
        if i == 0:
            return plus(total, cotangent if self.combine else self(cotangent, full(value.type, 0), *places))
        share = Take(self.axes, self.ragged)(cotangent, *places)
        if not (self.combine or self.unique):
            share = where(self._survivors(out, value, places), share, 0)
        return plus(total, share)

    def _survivors(self, out: Atom, value: Atom, places: Sequence[Atom]) -> Atom:
        """Which writes no later one replaces."""
        shape, front = places[0].shape, tuple(range(len(self.axes)))
        turn = reshape(iota((math.prod(shape),)), shape)
        board = full(Type(tuple(out.shape[d] for d in self.axes), INDEX), 0)
        last = Take(front, self.ragged)(Put(front, self.ragged, None)(board, turn, *places), *places)
        return broadcast(reshape(equal(last, turn), shape + (1,) * (value.ndim - len(shape))), value.shape)

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        (operands, lengths), (flags, in_lengths) = self.parts(inputs), self.parts(mapped)
        if not any(mapped[2:]):
            base, value = with_batch(size, mapped[:2], inputs[:2])
            shared = Put(_shifted(self.axes), self.ragged, self.combine, self.unique)
            return shared(base, move_axis(value, 0, inputs[2].ndim), *inputs[2:])
        base, value, *indices = with_batch(size, flags, operands)
        lanes, axes = iota(indices[0].shape), (0, *_shifted(self.axes))
        if not any(in_lengths):
            own = Put(axes, _shifted(self.ragged), self.combine, self.unique)
            return own(base, value, lanes, *indices, *lengths)
        # The slack goes to a spare lane.
        is_used = _is_in_use(lanes.shape, self.ragged, lengths)
        places = [where(is_used, lanes, size), *(where(is_used, index, 0) for index in indices)]
        wider = concatenate([base, full(Type((1, *base.shape[1:]), base.dtype), 0)])
        return window(scatter(wider, value, places, axes, self.combine), along(base.shape, 0, range(size)))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        base, value, *indices = self.parts(inputs)[0]
        own = limits_of(lowering, len(value.shape), self.ragged)
        value = value.within(own)
        if value.expr.cost > 8 and any(index.expr.loads and index.expr.loads[-1].axes for index in indices):
            value = lowering.store(value, "computed in vector lanes before a serial loop")
        if lowering.is_writable(base):
            indices = [_apart_from(lowering, base, x.within(own[: len(x.shape)]), None) for x in indices]
            place = picked_view(base, indices, self.axes).expr if self.unique else None
            value, reading = _apart_from(lowering, base, value, place), []
        else:
            reading = [value, *indices]
        result = lowering.writable(base, "updated in a part whose length varies", *reading)
        in_order = 0 if self.combine or self.unique else len(indices[0].shape)
        lowering.assign(picked_view(result, indices, self.axes), value.within(own), self.combine, in_order)
        return result


def _apart_from(lowering: Lowering, base: Array, value: Array, place: Expr | None) -> Array:
    """`value`, with copies of what it reads of `base` but the `place` that it goes to. A row is copied only once."""
    copies: dict[Expr, Expr] = {}
    for load in value.expr.loads:
        if load.buffer in base.expr.buffers and load is not place:
            shape = tuple(axis.extent if axis in load.axes else 1 for axis in placeholders(value.shape))
            limits = tuple(n if m > 1 else None for n, m in zip(value.limits, shape, strict=True))
            copy = lowering.copy(Array(shape, load, limits), "read from the array that it is written into")
            spread = lambda at: [i if n > 1 else ZERO for i, n in zip(at, shape, strict=True)]  # noqa: B023
            copies[load] = copy.view(value.shape, spread).expr
    return Array(value.shape, Rewriter.replacing(copies).expr(value.expr), value.limits) if copies else value

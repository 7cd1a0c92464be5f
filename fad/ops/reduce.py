"""Primitives that fold an operation along axes: reductions, running reductions and recurrences."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import SHORT, TINY, Array, Lowering, Point
from fad.loops.exprs import apply, literal, neutral
from fad.loops.index import Index
from fad.ops.elementwise import ROWS, cast, times, where
from fad.ops.movement import (
    broadcast,
    inverse,
    iota,
    move_axis,
    or_zeros,
    plus,
    reshape,
    transpose,
    with_batch,
)
from fad.ops.ragged import Take, Trim
from fad.ops.table import equal, isnan
from fad.ops.window import along, concatenate, window
from fad.tape import FLOAT, Atom, Maybe, Primitive, Shape, Sweep, Type, full

# A longer float32 sum is carried in float64 between blocks, which keeps it as accurate as NumPy's.
_NARROW_SUM = 1024


@dataclass(frozen=True)
class Reduce(Primitive):
    """`kind` is add, multiply, maximum or minimum. The axes are dropped."""

    kind: str
    axes: tuple[int, ...]

    @property
    def takes_complex(self) -> bool:  # type: ignore[override]
        return self.kind in ("add", "multiply")

    def _kept(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(item for d, item in enumerate(items) if d not in self.axes)

    def _spread(self, reduced: Atom, shape: Shape) -> Atom:
        return broadcast(reshape(reduced, [1 if d in self.axes else n for d, n in enumerate(shape)]), shape)

    def result(self, *inputs: Type) -> Type:
        return Type(self._kept(inputs[0].shape), inputs[0].dtype)

    def compute(self, *inputs: Any) -> Any:
        (x,) = inputs
        return getattr(np, self.kind).reduce(x, self.axes, dtype=x.dtype)

    def simplify(self, *inputs: Atom) -> Atom | None:
        (x,) = inputs
        type = self.result(x.type)
        if x.size == 0:
            return full(type, neutral(self.kind, x.dtype))
        if x.fill is not None and self.kind in ("maximum", "minimum"):
            return full(type, x.fill)
        return reshape(x, type.shape) if type.size == x.size else None

    def _weighted(self, direction: Atom, out: Atom, x: Atom) -> Atom:
        """`direction`, in x's shape, times the derivative of the result by each element."""
        if self.kind == "add":
            return direction
        if self.kind == "multiply":
            return times(direction, self._product_of_others(x))
        winners = equal(x, self._spread(out, x.shape)) | isnan(x)
        ties = reduce("add", _trimmed_like(x, cast(winners, x.dtype)), self.axes)
        return where(winners, direction * self._spread(1 / ties, x.shape), 0)

    def _product_of_others(self, x: Atom) -> Atom:
        """Without dividing, so that it is right at zeros."""
        order = [*self._kept(range(x.ndim)), *self.axes]
        moved = transpose(x, order)
        rows = reshape(moved, (*self._kept(x.shape), math.prod(x.shape[d] for d in self.axes)))
        last = rows.ndim - 1
        before = shifted(Cumulate("multiply", last)(rows), last, 1)
        after = flip(shifted(Cumulate("multiply", last)(flip(rows, last)), last, 1), last)
        return transpose(reshape(times(before, after), moved.shape), inverse(order))

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        assert tangents[0] is not None
        terms = self._weighted(tangents[0], out, *inputs)
        return reduce("add", _trimmed_like(inputs[0], terms), self.axes)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, self._weighted(self._spread(cotangent, inputs[0].shape), out, *inputs))

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return reduce(self.kind, inputs[0], [d + 1 for d in self.axes])

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        (x,) = inputs
        shape, extents = self._kept(x.shape), [x.shape[d] for d in self.axes]
        if max(extents) <= SHORT and math.prod(extents) <= TINY:
            return Array.of(shape, lambda at: self._unrolled(x, at))
        wide = self.kind == "add" and x.dtype == np.float32 and math.prod(extents) > _NARROW_SUM
        dtype = FLOAT if wide else x.dtype
        is_apart = wide or (any(x.limits) and not shape)  # threads would each copy all of a loop's stack
        total = lowering.allocate(Type(shape, dtype), "the result of a reduction", None if is_apart else 0)
        lowering.assign(total, Array(shape, literal(neutral(self.kind, dtype), dtype), self._kept(x.limits)))
        lowering.assign(total.view(x.shape, self._kept), x, self.kind)
        return Array(shape, apply("cast", x.dtype, total.expr))

    def _unrolled(self, x: Array, at: Point) -> Any:
        kept = iter(at)
        choices = [map(Index, range(n)) if d in self.axes else [next(kept)] for d, n in enumerate(x.shape)]
        terms = (x.at(point) for point in itertools.product(*choices))
        return functools.reduce(lambda a, b: apply(self.kind, x.dtype, a, b), terms)


def _trimmed_like(x: Atom, terms: Atom) -> Atom:
    """With zeros in the slack that a reduction of `x` has left out, so that their sum stops there too."""
    is_filled = isinstance(x.op, Trim) and x.op.fill is not None
    return Trim(x.op.ragged, 0)(terms, *x.operands[1:]) if is_filled else terms  # type: ignore[union-attr]


def reduce(kind: str, x: Atom, axes: Iterable[int] | None = None) -> Atom:
    chosen = tuple(range(x.ndim) if axes is None else sorted(axes))
    return Reduce(kind, chosen)(x) if chosen else x


def flip(x: Atom, axis: int) -> Atom:
    return window(x, along(x.shape, axis, range(x.shape[axis])[::-1]))


def _flipped_part(x: Atom, axis: int, length: Atom) -> Atom:
    """Only the first `length` elements along the axis are read, and only as many are given."""
    source = Trim((axis,))(x, length)
    return move_axis(Take((axis,), (0,))(source, length - 1 - iota((x.shape[axis],)), length), 0, axis)


def shifted(x: Atom, axis: int, first: Any) -> Atom:
    """Each element's predecessor along `axis`, with `first` before them all."""
    edge = window(x, along(x.shape, axis, range(1)))
    return concatenate(
        [full(edge.type, first), window(x, along(x.shape, axis, range(x.shape[axis] - 1)))], axis
    )


def _run_along(lowering: Lowering, axis: int, start: Array, step: Any) -> Array:
    """The array whose first slab along `axis` is start's, and each later one `step(previous, its view)`."""
    result = lowering.allocate(start.type, "each element depends on the one before")
    others = [d for d in range(len(start.shape)) if d != axis]

    def slabs(x: Array, first: int, count: int) -> Array:
        shape = (count, *(start.shape[d] for d in others))
        return x.view(shape, lambda at: [*at[1 : axis + 1], at[0] + first, *at[axis + 1 :]])

    count = start.shape[axis] - 1
    limits = lowering.limits()
    across, length = [limits[d] for d in others], limits[axis]
    lowering.assign(slabs(result, 0, 1), slabs(start, 0, 1).within((None, *across)))
    if count:
        later = slabs(result, 1, count)
        value = step(slabs(result, 0, count).expr, lambda x: slabs(x, 1, count).expr)
        lowering.assign(later, Array(later.shape, value, (length and length - 1, *across)), in_order=1)
    return result


@dataclass(frozen=True)
class Cumulate(Primitive):
    """y[k] = kind(y[k - 1], x[k]) along an axis."""

    kind: str
    axis: int
    takes_half = True  # each step is rounded, as by NumPy

    @property
    def takes_complex(self) -> bool:  # type: ignore[override]
        return self.kind in ("add", "multiply")

    def result(self, *inputs: Type) -> Type:
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        return getattr(np, self.kind).accumulate(inputs[0], self.axis, dtype=inputs[0].dtype)

    def simplify(self, *inputs: Atom) -> Atom | None:
        return inputs[0] if inputs[0].shape[self.axis] == 1 else None

    def _partials(self, out: Atom, x: Atom) -> list[Any]:
        """The derivatives of y[k] by y[k - 1] and by x[k]."""
        previous = shifted(out, self.axis, neutral(self.kind, x.dtype))
        return [partial(out, previous, x) for partial in ROWS[self.kind].partials if partial]

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        assert tangents[0] is not None
        if self.kind == "add":
            return self(tangents[0])
        carried, own = self._partials(out, *inputs)
        return Recurrence(self.axis)(carried, times(tangents[0], own))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        if self.kind == "add" and cotangent.op == Trim((self.axis,), 0):
            backwards = functools.partial(_flipped_part, axis=self.axis, length=cotangent.operands[1])
            return plus(total, backwards(self(backwards(cotangent))))
        if self.kind == "add":
            return plus(total, flip(self(flip(cotangent, self.axis)), self.axis))
        carried, own = self._partials(out, *inputs)
        return plus(total, times(Recurrence(self.axis).transposed(carried, cotangent), own))

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return Cumulate(self.kind, self.axis + 1)(*inputs)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        (x,) = inputs
        if x.expr.cost > 8:
            x = lowering.store(x, "computed in vector lanes before a serial loop")
        return _run_along(lowering, self.axis, x, lambda last, now: apply(self.kind, x.dtype, last, now(x)))


@dataclass(frozen=True)
class Recurrence(Primitive):
    """y[0] = b[0] and y[k] = a[k] * y[k - 1] + b[k] along an axis: the derivative of any `Cumulate`."""

    axis: int
    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        assert inputs[0] == inputs[1]
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        a, y = np.moveaxis(inputs[0], self.axis, 0), np.array(np.moveaxis(inputs[1], self.axis, 0))
        for k in range(1, len(y)):
            y[k] += ROWS["strong_multiply"].function(a[k], y[k - 1])
        return np.moveaxis(y, 0, self.axis)

    def transposed(self, a: Atom, cotangent: Atom) -> Atom:
        """The cotangent of b: the same recurrence, run backwards."""
        following = shifted(flip(a, self.axis), self.axis, 0)
        return flip(self(following, flip(cotangent, self.axis)), self.axis)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        through_a = tangents[0] and times(tangents[0], shifted(out, self.axis, 0))
        return self(inputs[0], or_zeros(plus(through_a, tangents[1]), out.type))

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        assert cotangents[0] is not None
        to_b = self.transposed(sweep.inputs[0], cotangents[0])
        shares = times(to_b, shifted(sweep.outputs[0], self.axis, 0)), to_b
        return [plus(t, s) if a else None for t, s, a in zip(totals, shares, sweep.active, strict=True)]

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return Recurrence(self.axis + 1)(*with_batch(size, mapped, inputs))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        a, b = inputs

        def step(last: Any, now: Any) -> Any:
            return apply("add", b.dtype, apply("strong_multiply", b.dtype, now(a), last), now(b))

        return _run_along(lowering, self.axis, b, step)

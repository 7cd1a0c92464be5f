"""Primitives that read and write at positions given by data.

The indices are int64 arrays of one shape, one for each of `axes`. The elements that they pick have
that shape followed by the array's other axes. A check before the equation reports indices out of
range; here they only have to be harmless.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import Array, Lowering, Point, placeholders
from fad.loops.exprs import as_index
from fad.loops.index import Index
from fad.ops.elementwise import where
from fad.ops.movement import (
    Linear,
    Transpose,
    broadcast,
    iota,
    move_axis,
    or_zeros,
    plus,
    reshape,
    with_batch,
)
from fad.ops.table import add, equal, subtract
from fad.tape import BOOL, INDEX, Atom, Maybe, Primitive, Type, full
from fad.tape.sizes import capacity

Axes = tuple[int, ...]

_REREAD = 8  # times that each element is picked, which pay for a better layout


def _picked_type(x: Type, indices: Sequence[Type], axes: Axes) -> Type:
    assert len(indices) == len(axes) and all(index == Type(indices[0].shape, INDEX) for index in indices)
    return Type(indices[0].shape + tuple(n for d, n in enumerate(x.shape) if d not in axes), x.dtype)


def _in_front(x: np.ndarray, indices: Sequence[Any], axes: Axes) -> tuple[np.ndarray, tuple[Any, ...]]:
    clipped = tuple(np.clip(index, 0, x.shape[d] - 1) for index, d in zip(indices, axes, strict=True))
    return np.moveaxis(x, axes, range(len(axes))), clipped


def picked_view(x: Array, indices: Sequence[Array], axes: Axes) -> Array:
    rank = len(indices[0].shape)

    def source(at: Point) -> list[Index]:
        rest = iter(at[rank:])
        chosen = {d: as_index(index.at(at[:rank])) for d, index in zip(axes, indices, strict=True)}
        return [chosen[d] if d in chosen else next(rest) for d in range(len(x.shape))]

    return x.view(_picked_type(x.type, [index.type for index in indices], axes).shape, source)


def _batch_indices(
    size: int, mapped: Sequence[bool], indices: Sequence[Atom], axes: Axes
) -> tuple[list[Atom], Axes]:
    """Indices into an array with a batch axis, by which each lane picks from its own part."""
    lanes = with_batch(size, mapped, indices)
    return [iota(lanes[0].shape), *lanes], (0, *(d + 1 for d in axes))


@dataclass(frozen=True)
class Gather(Linear):
    axes: Axes

    def result(self, *inputs: Type) -> Type:
        return _picked_type(inputs[0], inputs[1:], self.axes)

    def compute(self, *inputs: Any) -> Any:
        x, indices = _in_front(inputs[0], inputs[1:], self.axes)
        return x[indices]

    def simplify(self, *inputs: Atom) -> Atom | None:
        x = inputs[0]
        known = 0 if x.size == 0 else x.fill
        return None if known is None else full(self.result(*(a.type for a in inputs)), known)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return scatter(or_zeros(total, inputs[0].type), cotangent, inputs[1:], self.axes, "add")

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        x, *indices = inputs
        if not mapped[0]:
            return gather(x, with_batch(size, mapped[1:], indices), self.axes)
        if not any(mapped[1:]):
            return move_axis(gather(x, indices, [d + 1 for d in self.axes]), indices[0].ndim, 0)
        return gather(x, *_batch_indices(size, mapped[1:], indices, self.axes))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        x, *indices = inputs
        order = [*self.axes, *(d for d in range(len(x.shape)) if d not in self.axes)]
        if order != sorted(order) and self.result(*(a.type for a in inputs)).size >= _REREAD * x.size:
            moved = Transpose(tuple(order)).lower(lowering, x)
            rows = lowering.copy(moved, "laid out in the rows that are picked again and again")
            return picked_view(rows, indices, tuple(range(len(self.axes))))
        if x.expr.cost and self.result(*(a.type for a in inputs)).size * 2 > x.size:
            x = lowering.store(x, "read at positions that the data gives")
        return picked_view(x, indices, self.axes)


def gather(x: Atom, indices: Sequence[Atom], axes: Sequence[int]) -> Atom:
    return Gather(tuple(axes))(x, *indices)


@dataclass(frozen=True)
class Scatter(Primitive):
    """The first input with the second added at the indices or, if `combine` is None, written there.

    Where indices repeat, the last write wins. `unique` promises that they do not.
    """

    axes: Axes
    combine: str | None
    unique: bool = False
    cheap = True
    overwrites = 0
    takes_half = True

    @property
    def takes_complex(self) -> bool:  # type: ignore[override]
        return self.combine in (None, "add")

    def result(self, *inputs: Type) -> Type:
        assert _picked_type(inputs[0], inputs[2:], self.axes) == inputs[1]
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        result = np.array(inputs[0])
        moved, indices = _in_front(result, inputs[2:], self.axes)
        if self.combine:
            getattr(np, self.combine).at(moved, indices, inputs[1])
        else:  # flat, because NumPy promises no order for an index of several axes
            rest = moved.shape[len(self.axes) :]
            moved[tuple(np.ravel(index) for index in indices)] = np.ascontiguousarray(inputs[1]).reshape(
                -1, *rest
            )
        return result

    def simplify(self, *inputs: Atom) -> Atom | None:
        return simpler_write(self, Gather(self.axes), inputs)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        assert self.combine in (None, "add")
        if self.combine and tangents[1] is None:
            return tangents[0]
        return self(or_zeros(tangents[0], out.type), or_zeros(tangents[1], inputs[1].type), *inputs[2:])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        assert self.combine in (None, "add")
        _, value, *indices = inputs
        if i == 0:
            return plus(total, cotangent if self.combine else self(cotangent, full(value.type, 0), *indices))
        share = gather(cotangent, indices, self.axes)
        if not (self.combine or self.unique):
            share = where(self._survivors(out, value, indices), share, 0)
        return plus(total, share)

    def _survivors(self, out: Atom, value: Atom, indices: Sequence[Atom]) -> Atom:
        """Which writes no later one replaces."""
        shape, front = indices[0].shape, range(len(self.axes))
        turn = reshape(iota((math.prod(shape),)), shape)
        board = full(Type(tuple(out.shape[d] for d in self.axes), INDEX), 0)
        last = equal(gather(scatter(board, turn, indices, front), indices, front), turn)
        return broadcast(reshape(last, shape + (1,) * (value.ndim - len(shape))), value.shape)

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        base, value = with_batch(size, mapped[:2], inputs[:2])
        indices = inputs[2:]
        if any(mapped[2:]):
            lanes, axes = _batch_indices(size, mapped[2:], indices, self.axes)
            return Scatter(axes, self.combine, self.unique)(base, value, *lanes)
        shared = Scatter(tuple(d + 1 for d in self.axes), self.combine, self.unique)
        return shared(base, move_axis(value, 0, indices[0].ndim), *indices)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        base, *others = inputs
        for k, other in enumerate(others):
            if lowering.is_writable(base) and not base.expr.buffers.isdisjoint(other.expr.buffers):
                others[k] = lowering.copy(other, "read from the array that it is written into")
        value, *indices = others
        if value.expr.cost > 8 and value.shape == indices[0].shape:
            value = lowering.store(value, "computed in vector lanes before a serial loop")
        result = lowering.writable(base, "updated at positions that the data gives", value, *indices)
        places = picked_view(result, indices, self.axes)
        is_slice = self.unique and all(
            x.index.stride(a) for x in places.expr.loads[-1:] for a in placeholders(indices[0].shape)
        )
        lowering.assign(places, value, self.combine, 0 if self.combine or is_slice else len(indices[0].shape))
        return result


def simpler_write(write: Any, read: Primitive, inputs: Sequence[Atom]) -> Atom | None:
    """`a[i] += v` adds in place, and Python's assignment of a view to itself then does nothing."""
    base, value, *places = inputs

    def is_old(x: Atom) -> bool:
        return x.op == read and all(a.key == b.key for a, b in zip(x.operands, (base, *places), strict=False))

    if value.size == 0 or (not write.combine and is_old(value)):
        return base
    if write.combine or not write.unique or value.op not in (add, subtract) or value.dtype == BOOL:
        return None
    first, second = value.operands
    if is_old(first):
        term = second if value.op is add else -second
    elif value.op is add and is_old(second):
        term = first
    else:
        return None
    return dataclasses.replace(write, combine="add")(base, term, *places)


def scatter(
    base: Atom,
    value: Atom,
    indices: Sequence[Atom],
    axes: Sequence[int],
    combine: str | None = None,
    unique: bool = False,
) -> Atom:
    return Scatter(tuple(axes), combine, unique or capacity(indices[0].size) == 1)(base, value, *indices)


def copy_elements(target: Atom, places: Atom, source: Atom, origins: Atom) -> Atom:
    """`target` with the elements at some flat positions taken from flat positions of `source`."""
    picked = gather(reshape(source, (source.size,)), [origins], [0])
    return reshape(scatter(reshape(target, (target.size,)), picked, [places], [0], unique=True), target.shape)

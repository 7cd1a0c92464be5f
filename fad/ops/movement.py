"""Primitives that only rearrange or number elements. They lower to index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad.loops.arrays import SHORT, Array, Lowering
from fad.loops.exprs import position
from fad.loops.index import ZERO, ravel, row_major, unravel
from fad.ops.annotations import Annotated
from fad.tape import INDEX, Atom, Const, Maybe, Primitive, Shape, Type, emit, full
from fad.tape.sizes import is_same_shape


def plus(total: Maybe, term: Maybe) -> Maybe:
    """The sum of two values that may be absent."""
    return term if total is None else total if term is None else total + term


def or_zeros(value: Maybe, type: Type) -> Atom:
    return full(type, 0) if value is None else value


class Linear(Primitive):
    """Linear in its first input, and not differentiable in any other."""

    cheap = True
    takes_complex = takes_half = True

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        assert tangents[0] is not None
        return self(tangents[0], *inputs[1:])


class Rowwise(Primitive):
    """Treats every position along its leading axes alike, so a batch axis is only one more of them."""

    def batch(
        self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]
    ) -> tuple[Sequence[Atom], Sequence[bool]]:
        outputs = emit(self, *with_batch(size, mapped, inputs))
        return outputs, [True] * len(outputs)


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, ..., length - 1."""

    length: int
    cheap = True
    foldable = False  # as an expression it keeps the indices that it feeds affine

    def result(self, *inputs: Type) -> Type:
        return Type((self.length,), INDEX)

    def compute(self, *inputs: Any) -> Any:
        return np.arange(self.length, dtype=INDEX)

    def simplify(self, *inputs: Atom) -> Atom | None:
        return full(self.result(), 0) if self.length <= 1 else None

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        return Array.of((self.length,), lambda at: position(at[0]))


def iota(shape: Shape, axis: int = 0) -> Atom:
    """Each element's position along `axis`."""
    line = reshape(Iota(shape[axis])(), (shape[axis],) + (1,) * (len(shape) - axis - 1))
    return broadcast(line, shape)


@dataclass(frozen=True)
class Broadcast(Linear):
    """By NumPy's rule: new axes in front, and axes of length 1 repeated."""

    shape: Shape

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        assert len(x.shape) <= len(self.shape)
        assert all(n in (1, m) for n, m in zip(x.shape[::-1], self.shape[::-1], strict=False))
        return Type(self.shape, x.dtype)

    def compute(self, *inputs: Any) -> Any:
        return np.broadcast_to(inputs[0], self.shape)

    def simplify(self, *inputs: Atom) -> Atom | None:
        (x,) = inputs
        if isinstance(x.op, Broadcast):
            return broadcast(x.operands[0], self.shape)
        return reshape(x, self.shape) if x.size == math.prod(self.shape) else uniform(x, self.shape)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        from fad.ops.reduce import reduce  # each is the other's adjoint

        (x,) = inputs
        padded = (1,) * (out.ndim - x.ndim) + x.shape
        repeated = [d for d, n in enumerate(self.shape) if n != padded[d]]
        return plus(total, reshape(reduce("add", cotangent, repeated), x.shape))

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        (x,) = inputs
        padded = (size,) + (1,) * (len(self.shape) + 1 - x.ndim) + x.shape[1:]
        return broadcast(reshape(x, padded), (size, *self.shape))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        (x,) = inputs
        if x.expr.cost > 1 and math.prod(self.shape) > SHORT * x.size:
            x = lowering.store(x, "broadcast, so each element is read many times")
        new = len(self.shape) - len(x.shape)
        return x.view(self.shape, lambda at: [ZERO if n == 1 else at[new + d] for d, n in enumerate(x.shape)])


def broadcast(x: Atom, shape: Shape) -> Atom:
    return x if is_same_shape(x.shape, shape) else Broadcast(shape)(x)


def uniform(x: Atom, shape: Shape) -> Atom | None:
    """`x` in another shape, if all its elements are known to be the same."""
    if isinstance(x, Const) and x.data.ndim == 0:
        return Const(x.data, shape)
    if isinstance(x.op, Broadcast) and x.operands[0].size == 1:
        return broadcast(reshape(x.operands[0], ()), shape)
    return None


def with_batch(size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> list[Atom]:
    """All of `inputs` with a leading batch axis."""
    return [x if m else broadcast(x, (size, *x.shape)) for x, m in zip(inputs, mapped, strict=True)]


@dataclass(frozen=True)
class Reshape(Linear):
    shape: Shape

    def result(self, *inputs: Type) -> Type:
        assert inputs[0].size == math.prod(self.shape)
        return Type(self.shape, inputs[0].dtype)

    def compute(self, *inputs: Any) -> Any:
        return inputs[0].reshape(self.shape)

    def simplify(self, *inputs: Atom) -> Atom | None:
        (x,) = inputs
        return reshape(x.operands[0], self.shape) if isinstance(x.op, Reshape) else uniform(x, self.shape)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, reshape(cotangent, inputs[0].shape))

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return reshape(inputs[0], (size, *self.shape))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        (x,) = inputs
        result = self._view(x)
        if result.is_irregular and not x.is_irregular:
            # Dividing out each element's position would cost more than one pass over the data.
            stored = lowering.allocate(x.type, "reshaped across axes that are not contiguous")
            lowering.assign(stored, x)
            return self._view(stored)
        return result

    def _view(self, x: Array) -> Array:
        return x.view(self.shape, lambda at: unravel(ravel(at, row_major(self.shape)), x.shape))


def reshape(x: Atom, shape: Sequence[int]) -> Atom:
    return x if is_same_shape(x.shape, shape) else Reshape(tuple(shape))(x)


@dataclass(frozen=True)
class Transpose(Linear):
    """Axis d of the result is axis order[d] of the input."""

    order: tuple[int, ...]

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        assert sorted(self.order) == list(range(len(x.shape)))
        return Type(tuple(x.shape[d] for d in self.order), x.dtype)

    def compute(self, *inputs: Any) -> Any:
        return inputs[0].transpose(self.order)

    def simplify(self, *inputs: Atom) -> Atom | None:
        (x,) = inputs
        if isinstance(x.op, Transpose):
            return transpose(x.operands[0], [x.op.order[d] for d in self.order])
        return uniform(x, self.result(x.type).shape)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, transpose(cotangent, inverse(self.order)))

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return transpose(inputs[0], [0, *(d + 1 for d in self.order)])

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        (x,) = inputs
        return x.view(self.result(x.type).shape, lambda at: [at[d] for d in inverse(self.order)])


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def transpose(x: Atom, order: Sequence[int]) -> Atom:
    return x if list(order) == list(range(x.ndim)) else Transpose(tuple(order))(x)


def move_axis(x: Atom, source: int, destination: int) -> Atom:
    order = [d for d in range(x.ndim) if d != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, order)


@dataclass(frozen=True)
class Mark(Annotated, Linear):
    """A new name for the same value, which simplification does not look through until the end.

    It keeps a differentiated argument apart from other uses of the same array. Marks are equal
    if their tags are.
    """

    tag: object
    opaque = True
    foldable = False
    carries_derivative = True

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, cotangent)

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return self(*inputs)


@dataclass(frozen=True)
class StopGradient(Mark):
    tag: object = None
    opaque = False
    foldable = True
    carries_derivative = False

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return [False]


@dataclass(frozen=True)
class Barrier(Mark):
    """A mark that stays, so that a checkpoint's second run is not merged with its first."""

    tag: object = field(repr=False)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return None

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        return inputs[0]

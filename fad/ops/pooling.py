"""Pooling over the last two axes, and the rectifier, which commutes with a maximum.

As a routine, each takes contiguous arrays of three axes: planes, rows
and columns. A winner is the int32 number i * columns.taps + j of a window's tap. Padding takes no part.

    MaxPool     x              -> each window's maximum, and its winner
    PoolSum     x[, winners]   -> each window's sum or, given winners, its winning element
    PoolSpread  y[, winners]   -> the transpose of that, in x's shape
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import Array, Lowering
from fad.loops.statements import Routine
from fad.ops.convolution import Slide, contiguous, padded_part
from fad.ops.elementwise import cast, row, where
from fad.ops.movement import Linear, Rowwise, plus
from fad.tape import Atom, Duals, Maybe, Sweep, Type, emit

WINNER = np.dtype(np.int32)

# The slope is 0 at 0, and 1 at NaN. It is read off the result, which the next layer keeps anyway.
relu = row(
    "relu",
    lambda y, x: cast(~(y <= 0), y.dtype),
    function=lambda x: np.where(x <= 0, x.dtype.type(0), x),
    weight=2,
    expansion=lambda x: where(x <= 0, 0, x),
)


@dataclass(frozen=True)
class Pool(Rowwise, Routine):
    rows: Slide
    columns: Slide
    label = "pooling"
    takes_half = False

    def _pooled(self, x: Type) -> Type:
        assert x.shape[-2:] == (self.rows.size, self.columns.size)
        return Type((*x.shape[:-2], self.rows.count, self.columns.count), x.dtype)

    def _taps(self) -> Iterator[tuple[int, tuple[int, int]]]:
        return enumerate(itertools.product(range(self.rows.taps), range(self.columns.taps)))

    def _met(self, x: np.ndarray, i: int, j: int) -> np.ndarray:
        return padded_part(x, self.rows.elements(i), self.columns.elements(j))

    def reads_memory(self, *inputs: Type) -> Sequence[int]:
        return range(len(inputs))

    def _call(self, lowering: Lowering, inputs: Sequence[Array]) -> list[Array]:
        def planes(x: Array) -> Array:
            assert x.region is not None
            return Array.stored(x.region.buffer, (math.prod(x.shape[:-2]), *x.shape[-2:]), x.region.start)

        operands = [planes(contiguous(lowering, x, "an operand of pooling")) for x in inputs]
        types = self.infer(*(x.type for x in inputs))
        results = [lowering.allocate(type, "the result of pooling", k) for k, type in enumerate(types)]
        taps = self.rows.count * self.rows.taps * self.columns.count * self.columns.taps
        lowering.call(self, operands, list(map(planes, results)), 4 * taps * operands[0].shape[0])
        return results


@dataclass(frozen=True)
class MaxPool(Pool):
    """Each window's maximum, and its winner: the last NaN, or else the first of the greatest."""

    def infer(self, *inputs: Type) -> Sequence[Type]:
        pooled = self._pooled(inputs[0])
        return pooled, Type(pooled.shape, WINNER)

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        (x,) = inputs
        shape = self._pooled(Type(x.shape, x.dtype)).shape
        best, winners = np.zeros(shape, x.dtype), np.full(shape, -1, WINNER)
        is_image = np.ones(x.shape[-2:], bool)
        for tap, (i, j) in self._taps():
            met = self._met(x, i, j)
            wins = self._met(is_image, i, j) & ((winners < 0) | (met > best) | np.isnan(met))
            best, winners = np.where(wins, met, best), np.where(wins, WINNER.type(tap), winners)
        return best, winners

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        best, winners = emit(self, *inputs)
        assert tangents[0] is not None
        return (best, winners), (PoolSum(self.rows, self.columns)(tangents[0], winners), None)

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        assert cotangents[0] is not None
        return [plus(totals[0], PoolSpread(self.rows, self.columns)(cotangents[0], sweep.outputs[1]))]

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        return self._call(lowering, inputs)


def max_pool(x: Atom, rows: Slide, columns: Slide) -> Atom:
    """Rectifying after pooling has the same values and derivatives, and spares two passes over x."""
    if x.op is relu:
        return relu(max_pool(x.operands[0], rows, columns))
    return MaxPool(rows, columns)(x)


@dataclass(frozen=True)
class PoolSum(Pool, Linear):
    """Each window's sum. With winners as a second input, only those count."""

    def result(self, *inputs: Type) -> Type:
        return self._pooled(inputs[0])

    def compute(self, *inputs: Any) -> Any:
        x, *winners = inputs
        result = np.zeros(self._pooled(Type(x.shape, x.dtype)).shape, x.dtype)
        for tap, (i, j) in self._taps():
            np.add(result, self._met(x, i, j), out=result, where=winners[0] == tap if winners else True)
        return result

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, PoolSpread(self.rows, self.columns)(cotangent, *inputs[1:]))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        return self._call(lowering, inputs)[0]


@dataclass(frozen=True)
class PoolSpread(Pool, Linear):
    """Adds each window's number to all of its elements or, with winners as a second input, to that one."""

    def result(self, *inputs: Type) -> Type:
        type = Type((*inputs[0].shape[:-2], self.rows.size, self.columns.size), inputs[0].dtype)
        assert self._pooled(type) == inputs[0]
        return type

    def compute(self, *inputs: Any) -> Any:
        y, *winners = inputs
        result = np.zeros((*y.shape[:-2], self.rows.size, self.columns.size), y.dtype)
        for tap, (i, j) in self._taps():
            (h, u), (w, v) = self.rows.windows(i), self.columns.windows(j)
            result[..., h, w] += padded_part(np.where(winners[0] == tap, y, 0) if winners else y, u, v)
        return result

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, PoolSum(self.rows, self.columns)(cotangent, *inputs[1:]))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        return self._call(lowering, inputs)[0]

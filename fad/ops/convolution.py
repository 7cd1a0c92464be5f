"""Two-dimensional convolution and its two transposes, which are each other's derivatives.

Three arrays are related, each with an axis g for the groups:

    x[n, g, c, h, w]    weight[g, o, c, i, j]    y[n, g, o, u, v]

Tap (i, j) of window (u, v) meets h = rows.start(i) + u * rows.stride, and w likewise. Each of the
three is computed from the other two, as the sum of their products over the indices that it lacks.
Outside its shape, x or y counts as 0.

As a routine, its inputs are the two arrays,
in the order above, and then perhaps a bias[g, o] for y. Its output is the third array, which it adds
to if `adds` is set. All are contiguous.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import Array, Lowering, placeholders
from fad.loops.index import ZERO
from fad.loops.statements import Routine
from fad.ops.contract import multiplied
from fad.ops.elementwise import zero_wins
from fad.ops.movement import move_axis, plus, reshape
from fad.tape import Atom, Maybe, Primitive, Shape, Type, full

_LEADING_AXES = {"x": "ngc", "weight": "goc", "y": "ngo"}


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of `size` elements, with padding before and after them."""

    size: int
    taps: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def count(self) -> int:
        """The number of windows."""
        return (self.size + self.after - 1 - self.start(self.taps - 1)) // self.stride + 1

    def start(self, tap: int) -> int:
        """The element that a tap meets in the first window."""
        return tap * self.dilation - self.before

    def elements(self, tap: int) -> range:
        """The element that a tap meets in each window."""
        return range(self.start(tap), self.start(tap) + self.count * self.stride, self.stride)

    def windows(self, tap: int) -> tuple[slice, range]:
        """The elements that a tap could meet, and the window in which it would meet each."""
        first, phase = -(self.start(tap) // self.stride), self.start(tap) % self.stride
        count = len(range(phase, self.size, self.stride))
        return slice(phase, None, self.stride), range(first, first + count)


def padded_part(x: np.ndarray, rows: range, columns: range, fill: Any = 0) -> np.ndarray:
    """x[..., rows, columns], with `fill` where those lie outside it."""
    places, sources = [], []
    for span, size in zip((rows, columns), x.shape[-2:], strict=True):
        skipped = len(range(span.start, 0, span.step))
        inside = range(span.start + skipped * span.step, max(min(span.stop, size), 0), span.step)
        places.append(slice(skipped, skipped + len(inside)))
        sources.append(slice(inside.start, inside.stop, inside.step))
    part = x[..., sources[0], sources[1]]
    if part.shape[-2:] == (len(rows), len(columns)):
        return part
    result = np.full((*x.shape[:-2], len(rows), len(columns)), fill, x.dtype)
    result[..., places[0], places[1]] = part
    return result


def contiguous(lowering: Lowering, x: Array, reason: str) -> Array:
    x = lowering.store(x, reason)
    return x if x.is_contiguous else lowering.copy(x, reason)


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:3], math.prod(images.shape[3:]))


@dataclass(frozen=True)
class Convolution(Primitive, Routine):
    """The array that `gives` names, from the other two. If it `adds`, a third input is added to that."""

    gives: str  # "x", "weight" or "y"
    rows: Slide
    columns: Slide
    adds: bool = False
    zero_wins: bool = False  # as in `Contract`
    density: float = 1.0  # of a routine that takes y: the share of it that is likely not to be zero
    overwrites = 2
    label = "convolution"

    @property
    def takes(self) -> list[str]:
        return [name for name in _LEADING_AXES if name != self.gives]

    def extents(self, a: Shape, b: Shape) -> dict[str, int]:
        """The lengths of the axes n, g, c and o, given the shapes of the two operands."""
        letters = "".join(_LEADING_AXES[name] for name in self.takes)
        return dict(zip(letters, a[:3] + b[:3], strict=True))

    def shape(self, name: str, extents: dict[str, int]) -> Shape:
        field = {"x": "size", "weight": "taps", "y": "count"}[name]
        plane = getattr(self.rows, field), getattr(self.columns, field)
        return (*(extents[letter] for letter in _LEADING_AXES[name]), *plane)

    def result(self, *inputs: Type) -> Type:
        a, b, *total = inputs
        extents = self.extents(a.shape, b.shape)
        assert [a, b] == [Type(self.shape(name, extents), a.dtype) for name in self.takes]
        type = Type(self.shape(self.gives, extents), a.dtype)
        assert total == [type] * self.adds
        return type

    def compute(self, *inputs: Any) -> Any:
        a, b, *total = inputs
        result = np.zeros(self.shape(self.gives, self.extents(a.shape, b.shape)), a.dtype)
        matmul = lambda left, right: multiplied(left, right, self.zero_wins)
        for i, j in itertools.product(range(self.rows.taps), range(self.columns.taps)):
            if self.gives == "x":
                (h, u), (w, v) = self.rows.windows(i), self.columns.windows(j)
                part = result[..., h, w]
                part += matmul(a[..., i, j].mT, _flat(padded_part(b, u, v))).reshape(part.shape)
                continue
            met = _flat(padded_part(a, self.rows.elements(i), self.columns.elements(j)))
            if self.gives == "y":
                result += matmul(np.ascontiguousarray(b[..., i, j]), met).reshape(result.shape)
            else:
                result[..., i, j] = np.sum(matmul(_flat(b), met.mT), axis=0)
        return total[0] + result if total else result

    def giving(self, name: str, a: Atom, b: Atom, total: Maybe = None) -> Atom:
        """Emits one of the three arrays, plus `total`."""
        op = dataclasses.replace(self, gives=name, adds=total is not None)
        return op(a, b) if total is None else op(a, b, total)

    @property
    def _chained(self) -> Convolution:
        return dataclasses.replace(self, zero_wins=zero_wins())

    def simplify(self, *inputs: Atom) -> Atom | None:
        a, b, *total = inputs
        if a.size == 0 or b.size == 0:
            return total[0] if total else full(self.result(a.type, b.type), 0)
        return self.giving(self.gives, a, b) if total and total[0].fill == 0 else None

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        a, b, *_ = inputs
        total = tangents[2] if self.adds else None
        if tangents[0] is not None:
            total = self._chained.giving(self.gives, tangents[0], b, total)
        return total if tangents[1] is None else self._chained.giving(self.gives, a, tangents[1], total)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        if i == 2:
            return plus(total, cotangent)
        known = {self.gives: cotangent, self.takes[1 - i]: inputs[1 - i]}
        a, b = (known[name] for name in _LEADING_AXES if name in known)
        return self._chained.giving(self.takes[i], a, b, total)

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        """The lanes join the axis that just the mapped operands share with the result."""
        a, b, *total = inputs
        if not any(mapped[:2]):
            return total[0] + self.giving(self.gives, a, b)
        own, operands = _LEADING_AXES[self.gives], [_LEADING_AXES[name] for name in self.takes]
        (letter,) = (k for k in own if [k in axes for axes in operands] == list(mapped[:2]))

        def joined(x: Atom, axes: str) -> Atom:
            if letter not in axes:
                return x
            d, shape = axes.index(letter), x.shape[1:]
            return reshape(move_axis(x, 0, d), (*shape[:d], size * shape[d], *shape[d + 1 :]))

        extents = self.extents(a.shape[-5:], b.shape[-5:])
        d, shape = own.index(letter), self.shape(self.gives, extents)
        result = self.giving(self.gives, joined(a, operands[0]), joined(b, operands[1]))
        result = move_axis(reshape(result, (*shape[:d], size, *shape[d:])), d, 0)
        return total[0] + result if total else result

    def reads_memory(self, *inputs: Type) -> Sequence[int]:
        return 0, 1

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        type, total = self.result(*(x.type for x in inputs)), inputs[2] if self.adds else None
        operands = [contiguous(lowering, x, "an operand of a convolution") for x in inputs[:2]]
        if total and self.gives == "y" and total.expr.axes <= set(placeholders(type.shape)[1:3]):
            bias = total.view(type.shape[1:3], lambda at: (ZERO, *at, ZERO, ZERO))
            operands.append(contiguous(lowering, bias, "the bias of a convolution"))
            total = None
        if total and total.is_contiguous:
            result = lowering.writable(total, "a sum of convolutions", *operands)
        else:
            result = lowering.allocate(type, "the result of a convolution")
            if total:
                lowering.assign(result, total)
        extents = self.extents(inputs[0].shape, inputs[1].shape)
        work = 2 * math.prod(self.shape("y", extents)) * math.prod(self.shape("weight", extents)[2:])
        density = 1.0 if self.gives == "y" else lowering.density(1)
        lowering.call(
            dataclasses.replace(self, adds=total is not None, density=density), operands, (result,), work
        )
        return result

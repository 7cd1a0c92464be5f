"""The sliding product of two sequences. Its derivatives are sliding products too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import Array, Lowering, Point
from fad.loops.exprs import Expr, all_of, apply, inside, literal
from fad.ops.elementwise import strong_multiply, zero_wins
from fad.ops.movement import Rowwise, plus
from fad.ops.reduce import Reduce, flip
from fad.ops.window import along, concatenate, window
from fad.tape import Atom, Maybe, Type

# Below this length, separate loops for the two ends cost more than they save.
_LONG = 256
_BLOCK = 1024  # terms


@dataclass(frozen=True)
class Correlate(Rowwise):
    """y[..., i] = the sum over j of x[..., start + i + j] * v[..., j], without the terms outside x."""

    start: int
    length: int
    zero_wins: bool = False  # as in `Contract`
    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        x, v = inputs
        assert x.dtype == v.dtype and x.shape[:-1] == v.shape[:-1]
        return Type((*x.shape[:-1], self.length), x.dtype)

    def compute(self, *inputs: Any) -> Any:
        x, v = inputs
        y = np.zeros((*x.shape[:-1], self.length), x.dtype)
        multiply = strong_multiply.function if self.zero_wins else np.multiply
        # Python loops over the shorter of i and j, and NumPy over the other.
        shorter, longer = sorted((self.length, v.shape[-1]))
        for k in range(shorter):
            offset = self.start + k
            low = max(-offset, 0)
            high = max(min(longer, x.shape[-1] - offset), low)
            piece = x[..., offset + low : offset + high] if high > low else x[..., :0]
            if shorter == self.length:
                y[..., k] = np.add.reduce(multiply(piece, v[..., low:high]), -1, x.dtype)
            else:
                y[..., low:high] += multiply(piece, v[..., k, None])
        return y

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        (x, v), (dx, dv) = inputs, tangents
        chained = Correlate(self.start, self.length, zero_wins())
        return plus(dx and chained(dx, v), dv and chained(x, dv))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        x, v = inputs
        if i == 1:
            return plus(total, Correlate(self.start, v.shape[-1], zero_wins())(x, cotangent))
        backwards = Correlate(1 - v.shape[-1] - self.start, x.shape[-1], zero_wins())
        return plus(total, backwards(cotangent, flip(v, v.ndim - 1)))

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        """Cuts the longer of i and j in three, so that most terms need no test of their position."""
        x, v = inputs
        shorter, longer = sorted((self.length, v.shape[-1]))
        inner = range(max(-self.start, 0), min(longer, x.shape[-1] - shorter + 1 - self.start))
        if longer < _LONG or not 0.75 * longer < len(inner) < longer:
            return None
        spans, last = [s for s in (range(inner.start), inner, range(inner.stop, longer)) if s], x.ndim - 1
        part = lambda span, length: Correlate(self.start + span.start, length, self.zero_wins)
        if longer == self.length:
            return (concatenate([part(s, len(s))(x, v) for s in spans], last),)
        parts = [part(s, shorter)(x, window(v, along(v.shape, last, s))) for s in spans]
        return (sum(parts[1:], parts[0]),)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        x, v = (lowering.store(a, "read many times by a convolution") for a in inputs)

        # Many results each go through all terms, so those are taken a block at a time, which stays in the cache.
        count = v.shape[-1]
        block = _BLOCK if count >= 4 * _BLOCK and 1 < self.length <= count else count

        def term(at: Point) -> Expr:
            *front, number, i, step = at
            j = number * block + step
            place = i + j + self.start
            product = apply(
                "strong_multiply" if self.zero_wins else "multiply",
                x.dtype,
                x.at((*front, place)),
                v.at((*front, j)),
            )
            is_term = all_of(inside(place, x.shape[-1]), inside(j, count))
            return apply("where", x.dtype, is_term, product, literal(0, x.dtype))

        terms = Array.of((*x.shape[:-1], -(-count // block), self.length, block), term)
        return Reduce("add", (len(x.shape) - 1, len(x.shape) + 1)).lower(lowering, terms)

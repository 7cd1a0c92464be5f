"""Real and complex matrices in the loop IR, so that one text serves both."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fad.errors import Source
from fad.loops.exprs import Expr, all_of, apply, literal
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Region, Store
from fad.schedule.gpu.nests import over
from fad.schedule.gpu.routines import aligned, element, place
from fad.tape import BOOL, FLOAT


def _float(name: str, *operands: Expr) -> Expr:
    return apply(name, FLOAT, *operands)


@dataclass(frozen=True)
class Number:
    """One part if it is real, and two if it is complex. Arithmetic is in float64."""

    parts: tuple[Expr, ...]

    @staticmethod
    def of(real: Expr) -> Number:
        return Number((real,))

    @property
    def real(self) -> Expr:
        return self.parts[0]

    @property
    def conj(self) -> Number:
        return Number((self.real, *(_float("negative", part) for part in self.parts[1:])))

    @property
    def size(self) -> Expr:
        """The sum of its parts' magnitudes, by which LAPACK chooses pivots."""
        sizes = (_float("absolute", part) for part in self.parts)
        return functools.reduce(lambda a, b: _float("add", a, b), sizes)

    @property
    def is_finite(self) -> Expr:
        infinity = literal(math.inf, FLOAT)
        return all_of(*(apply("less", BOOL, _float("absolute", part), infinity) for part in self.parts))

    @property
    def phase(self) -> Number:
        """Of a complex number. That of 0 is 1."""
        modulus, zero = _float("hypot", *self.parts), literal(0, FLOAT)
        one = Number((literal(1, FLOAT), zero))
        return (self / Number.of(modulus)).where(apply("less", BOOL, zero, modulus), one)

    def where(self, test: Expr, other: Number | None = None) -> Number:
        """Itself where `test` holds, and elsewhere `other` or 0."""
        others = other.parts if other else [literal(0, self.real.dtype)] * len(self.parts)
        return Number(
            tuple(apply("where", a.dtype, test, a, b) for a, b in zip(self.parts, others, strict=True))
        )

    def __sub__(self, other: Number) -> Number:
        return Number(tuple(_float("subtract", a, b) for a, b in zip(self.parts, other.parts, strict=True)))

    def __mul__(self, other: Number) -> Number:
        if len(other.parts) == 1:
            return Number(tuple(_float("multiply", part, other.real) for part in self.parts))
        (ac, bc), (ad, bd) = ((self * Number.of(part)).parts for part in other.parts)
        return Number((_float("subtract", ac, bd), _float("add", ad, bc)))

    def __truediv__(self, other: Number) -> Number:
        if len(other.parts) == 1:
            return Number(tuple(_float("divide", part, other.real) for part in self.parts))
        turn = (other / Number.of(other.size)).conj  # scaled, so that no square overflows
        return self * turn / Number.of((other * turn).real)


Entries = Callable[[Index, Index], Number]


@dataclass(frozen=True)
class Matrix:
    """Its region has three axes: the rows, the columns, and the parts of a number."""

    region: Region
    source: Source | None

    @staticmethod
    def of(region: Region, source: Source | None, is_complex: bool = False) -> Matrix:
        """A vector becomes a column, and a scalar a matrix of one element."""
        axes = list(zip(region.shape, region.strides, strict=True))
        parts = axes.pop() if is_complex else (1, 1)
        shape, strides = zip(*axes, *[(1, 0)] * (2 - len(axes)), parts, strict=True)
        return Matrix(Region(region.buffer, region.start, shape, strides), source)

    @property
    def shape(self) -> tuple[int, int]:
        return self.region.shape[0], self.region.shape[1]

    @property
    def parts(self) -> int:
        return self.region.shape[2]

    @property
    def transposed(self) -> Matrix:
        buffer, start, (rows, columns, parts), (down, across, step) = self.region
        return Matrix(Region(buffer, start, (columns, rows, parts), (across, down, step)), self.source)

    def fresh(
        self,
        batch: Sequence[Axis],
        shape: tuple[int, int] | None = None,
        dtype: np.dtype | None = None,
    ) -> Matrix:
        """New column-major memory for each point of `batch`: for numbers like its own, or real ones of `dtype`."""
        (rows, columns), parts = shape or self.shape, self.parts if dtype is None else 1
        buffer, start = aligned(batch, rows * columns * parts, dtype or self.region.buffer.dtype, self.source)
        return Matrix(Region(buffer, start, (rows, columns, parts), (parts, rows * parts, 1)), self.source)

    def at(self, i: Index = ZERO, j: Index = ZERO) -> Number:
        return Number(tuple(element(self.region, i, j, Index(part)) for part in range(self.parts)))

    def put(self, i: Index, j: Index, value: Number, when: Expr | None = None) -> Block:
        """The parts are written in turn, so the second must not read the first's place."""
        buffer = self.region.buffer
        parts = (*(apply("cast", buffer.dtype, part) for part in value.parts), literal(0, buffer.dtype))
        return tuple(
            Store(buffer, place(self.region, i, j, Index(k)), parts[k], source=self.source, when=when)
            for k in range(self.parts)
        )

    def filled(self, batch: Sequence[Axis], entries: Entries) -> Block:
        """Sets all its elements, in the order of its memory."""
        i, j = map(Axis.fresh, self.shape)
        axes = (j, i) if self.region.strides[0] < self.region.strides[1] else (i, j)
        at = Index.of(i), Index.of(j)
        return over([*batch, *(a for a in axes if a.extent > 1)], self.put(*at, entries(*at)))

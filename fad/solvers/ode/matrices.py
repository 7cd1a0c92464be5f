"""The linear algebra of a stiff method, for a dense Jacobian J and for one whose rows can be ordered into a band.

Newton's method for collocation needs the inverses of s / h - J, for a real s and for a complex one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fad import ops
from fad.ops.complex.parts import as_complex, from_parts, parts
from fad.ops.elementwise import where
from fad.ops.linalg.matrices import identity, swap
from fad.ops.linalg.square import factors, lu_solve
from fad.ops.table import absolute, equal
from fad.solvers.base import argmax, combined, for_each, row, rows, scan, stack, with_row, zeros
from fad.solvers.functions import Function
from fad.solvers.patterns import Pattern, jacobian_pattern
from fad.tape import FLOAT, Atom, Type, constant, full
from fad.trace.trace import this_trace
from fad.transforms.sparsity import colouring

MOST_DENSE, _MOST_IN_BAND = 2000, 2**22  # rows; elements on one side of the diagonal
_OWN_INVERSE = 48  # up to this many rows, calling LAPACK costs more than the work


class Spectrum(NamedTuple):
    """Of a real 3 x 3 matrix: its real eigenvalue and one of the complex pair, with their vectors."""

    real: float
    upper: complex
    right: np.ndarray  # as rows
    left: np.ndarray

    @staticmethod
    def of(matrix: np.ndarray) -> Spectrum:
        values, vectors = np.linalg.eig(matrix)
        both = [np.argmin(abs(values.imag)), np.argmax(values.imag)]
        return Spectrum(values[both[0]].real, values[both[1]], vectors.T[both], np.linalg.inv(vectors)[both])


class Matrices(Protocol):
    """A state has one or more blocks of `size` elements, which share the Jacobian."""

    @property
    def size(self) -> int: ...

    @property
    def is_dear(self) -> bool:
        """Whether factors cost more than a step."""

    def blank(self) -> tuple[Atom, Any]:
        """A Jacobian and its factors, for a loop to start from."""

    def jacobian(self, along: Callable[[Atom], Atom]) -> Atom:
        """From its products with vectors."""

    def transposed(self, jacobian: Atom) -> Atom: ...

    def bound(self, jacobian: Atom) -> Atom:
        """No eigenvalue is larger."""

    def factors(self, jacobian: Atom, spectrum: Spectrum, h: Atom) -> Any: ...

    def solve_real(self, factors: Any, state: Atom) -> Atom: ...

    def solve_stages(self, factors: Any, spectrum: Spectrum, states: Atom) -> Atom:
        """For the matrix of the spectrum over h, which mixes the three states, less J on each."""


def _inverse(a: Atom) -> Atom:
    n = a.shape[0]
    if n > _OWN_INVERSE:
        both, pivots = factors(a)
        return lu_solve(both, pivots, identity((n, n)), False)

    def eliminate(carry: tuple[Atom, Atom], j: Atom) -> tuple[tuple[Atom, Atom], Atom]:
        table, is_free = carry
        column = row(swap(table), j)
        pivot = argmax(where(is_free, absolute(column), -1))
        scaled = row(table, pivot) / row(column, pivot)
        table = with_row(table - ops.reshape(column, (n, 1)) * scaled, pivot, scaled)
        return (table, is_free & ~equal(ops.iota((n,)), pivot)), pivot

    first = ops.concatenate([a, identity((n, n))], 1), constant(np.ones(n, bool))
    (table, _), order = scan(eliminate, first, ops.iota((n,)), n)
    return ops.gather(ops.window(table, [range(n), range(n, 2 * n)]), [order], [0])


@dataclass(frozen=True)
class Dense:
    """Its matrices are transposed, so that a block multiplies them from the left. Its factors are inverses."""

    size: int

    @property
    def is_dear(self) -> bool:
        return self.size > _OWN_INVERSE

    def blank(self) -> tuple[Atom, Any]:
        return zeros(self.size, self.size), zeros(3, self.size, self.size)

    def jacobian(self, along: Callable[[Atom], Atom]) -> Atom:
        return for_each(along, identity((self.size, self.size)))

    def transposed(self, jacobian: Atom) -> Atom:
        return swap(jacobian)

    def bound(self, jacobian: Atom) -> Atom:
        return ops.reduce("maximum", ops.reduce("add", absolute(jacobian), [0]))

    def factors(self, jacobian: Atom, spectrum: Spectrum, h: Atom) -> Any:
        """The inverse of A + ib has the real part R = (A + b**2 X)**-1 and the imaginary part -b X R, where X = A**-1."""
        n, b = self.size, spectrum.upper.imag / h

        def invert(last: Atom, given: tuple[Atom, Atom]) -> tuple[Atom, Atom]:
            shift, adds_last = given
            found = _inverse(identity((n, n)) * (shift / h) - jacobian + where(adds_last, b * b * last, 0))
            return found, found

        table = np.array([spectrum.real, *[spectrum.upper.real] * 2]), np.array([False, False, True])
        found = scan(invert, zeros(n, n), table, 3)[1]
        return stack([row(found, 0), row(found, 2), -b * ops.contract(row(found, 1), row(found, 2))])

    def solve_real(self, factors: Any, state: Atom) -> Atom:
        blocks = ops.reshape(state, (state.size // self.size, self.size))
        return ops.reshape(ops.contract(blocks, row(factors, 0)), state.shape)

    def solve_stages(self, factors: Any, spectrum: Spectrum, states: Atom) -> Atom:
        blocks = ops.reshape(states, (states.size // self.size, self.size))
        products = ops.contract(ops.broadcast(blocks, (3, *blocks.shape)), factors)
        real, upper = map(np.outer, spectrum.right, spectrum.left)
        weights = np.hstack([real.real, 2 * upper.real, -2 * upper.imag])
        return combined(weights, ops.reshape(products, (9, states.shape[1])))


class _Triangles(NamedTuple):
    """A row for each unknown."""

    inverses: Atom  # of the pivots
    lower: Atom  # the multipliers below the pivot
    upper: Atom  # the entries to its right


def _column(x: Atom) -> Atom:
    return ops.reshape(x, (x.size, 1))


@dataclass(frozen=True, eq=False)
class Band:
    """Element [j, 0, d] of its Jacobian lies d places right of the diagonal, and [j, 1, d] as far below it.

    No rows are exchanged. If a pivot is small, Newton's method fails, and a shorter step makes the diagonal larger.
    """

    order: np.ndarray  # the element of the state that each row stands for
    width: int  # on either side of the diagonal
    pattern: Pattern

    @staticmethod
    def of(pattern: Pattern, size: int) -> Band:
        from scipy.sparse.csgraph import reverse_cuthill_mckee  # slow to import

        def within(order: np.ndarray) -> Band:
            places = np.argsort(order)
            return Band(
                order, int(abs(places[pattern.rows] - places[pattern.columns]).max(initial=1)), pattern
            )

        orders = np.arange(size), reverse_cuthill_mckee(pattern.matrix(size)).astype(np.int64)
        return min(map(within, orders), key=lambda band: band.width)

    @property
    def size(self) -> int:
        return self.order.size

    @property
    def is_dear(self) -> bool:
        return self.width > 8

    def blank(self) -> tuple[Atom, Any]:
        shapes = (self.size,), (self.size, self.width), (self.size, self.width)
        blanks = (
            _Triangles(*(full(Type(shape, np.dtype(kind)), 0) for shape in shapes))
            for kind in (float, complex)
        )
        return zeros(self.size, 2, self.width + 1), tuple(blanks)

    def jacobian(self, along: Callable[[Atom], Atom]) -> Atom:
        colours, places = colouring.by_columns(self.pattern.matrix(self.size)), np.argsort(self.order)
        seeds = equal(ops.iota((int(colours.max()) + 1, 1)), constant(colours))
        swept = for_each(along, ops.cast(seeds, FLOAT))
        sources = colours[self.pattern.columns] * self.size + self.pattern.rows
        entries = ops.gather(ops.reshape(swept, (swept.size,)), [constant(sources)], [0])
        i, j, band = places[self.pattern.rows], places[self.pattern.columns], self.blank()[0]
        targets = np.ravel_multi_index((np.minimum(i, j), i > j, abs(i - j)), band.shape)
        return ops.reshape(ops.scatter(zeros(band.size), entries, [constant(targets)], [0]), band.shape)

    def transposed(self, jacobian: Atom) -> Atom:
        turned = ops.gather(ops.move_axis(jacobian, 1, 0), [constant(np.array([1, 0]))], [0])
        return where(equal(ops.iota((self.width + 1,)), 0), jacobian, ops.move_axis(turned, 0, 1))

    def bound(self, jacobian: Atom) -> Atom:
        return ops.reduce("add", ops.reduce("maximum", absolute(jacobian), [0]))

    def factors(self, jacobian: Atom, spectrum: Spectrum, h: Atom) -> Any:
        shifts = spectrum.real / h, constant(spectrum.upper) * as_complex(1 / h)
        return tuple(self._triangles(jacobian, shift) for shift in shifts)

    def _triangles(self, jacobian: Atom, shift: Atom) -> _Triangles:
        b, blank = self.width, lambda *shape: full(Type(shape, shift.dtype), 0)

        def eliminate(front: Atom, entries: Atom) -> tuple[Atom, _Triangles]:
            """`front` is what the earlier steps take from the next rows and columns."""
            front = ops.concatenate([ops.concatenate([front, blank(b, 1)], 1), blank(1, b + 1)])
            right, below = (
                -(ops.cast(row(entries, k), shift.dtype) + row(x, 0))
                for k, x in enumerate((front, swap(front)))
            )
            inverse = 1 / (shift + row(right, 0))
            found = _Triangles(inverse, rows(below, 1, b + 1) * inverse, rows(right, 1, b + 1))
            return ops.window(front, [range(1, b + 1)] * 2) + _column(found.lower) * found.upper, found

        return scan(eliminate, blank(b, b), jacobian, self.size)[1]

    def _solve(self, triangles: _Triangles, state: Atom) -> Atom:
        n, b, k = self.size, self.width, state.size // self.size
        right, blank = swap(ops.reshape(state, (k, n))), full(Type((b, k), state.dtype), 0)

        def forward(taken: Atom, given: tuple[Atom, Atom]) -> tuple[Atom, Atom]:
            x = given[0] - row(taken, 0)
            return ops.concatenate([rows(taken, 1, b), rows(blank, 0, 1)]) + _column(given[1]) * x, x

        def backward(known: Atom, given: tuple[Atom, Atom, Atom]) -> tuple[Atom, Atom]:
            x = (given[0] - ops.reduce("add", _column(given[1]) * known, [0])) * given[2]
            return ops.concatenate([stack([x]), rows(known, 0, b - 1)]), x

        is_ordered = np.array_equal(self.order, np.arange(n))
        moved = lambda x, order: x if is_ordered else ops.gather(x, [constant(order)], [0])
        half = scan(forward, blank, (moved(right, self.order), triangles.lower), n)[1]
        whole = scan(backward, blank, (half, triangles.upper, triangles.inverses), n, reverse=True)[1]
        return ops.reshape(swap(moved(whole, np.argsort(self.order))), state.shape)

    def solve_real(self, factors: Any, state: Atom) -> Atom:
        return self._solve(factors[0], state)

    def solve_stages(self, factors: Any, spectrum: Spectrum, states: Atom) -> Atom:
        (to_real, to_upper), (real, upper) = spectrum.left, spectrum.right
        mixed = from_parts(combined(to_upper.real, states), combined(to_upper.imag, states))
        found = (
            self._solve(factors[0], combined(to_real.real, states)),
            *parts(self._solve(factors[1], mixed)),
        )
        return combined(np.transpose([real.real, 2 * upper.real, -2 * upper.imag]), stack(found))


def matrices_for(f: Function, params: Sequence[Atom]) -> Matrices | None:
    """The cheaper form for the Jacobian of a right-hand side, or None if both are too large.

    A Jacobian only steers Newton's method, so the present indices and matrices may shape it without a guard.
    """
    (n,) = f.result.shape
    if n > _OWN_INVERSE and not f.is_opaque:
        is_telling = lambda p: p.depth <= 0 and (not p.is_inexact or (p.ndim == 2 and p.size >= 16 * n))
        known = [this_trace().peek(p) if is_telling(p) else None for p in params]
        known = [x if x is not None and (x.dtype.kind != "f" or x.any()) else None for x in known]
        pattern = jacobian_pattern(f, known, 200 * n + 10**6)
        band = Band.of(pattern, n) if pattern and pattern.rows.size else None
        if band and 6 * band.width <= n and n * band.width <= _MOST_IN_BAND:
            return band
    return Dense(n) if n <= MOST_DENSE else None

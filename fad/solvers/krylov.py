"""Solves a linear system that is known only by its products, by restarted GMRES."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fad import ops
from fad.ops.linalg.matrices import identity
from fad.ops.linalg.triangular import UPPER
from fad.ops.table import absolute, equal, hypot, sqrt
from fad.solvers.base import combined, repeat, row, with_row, zeros
from fad.tape import Atom

_BASIS, _RESTARTS, _TOLERANCE = 100, 100, 1e-11


def _norm(v: Atom) -> Atom:
    return sqrt(ops.reduce("add", v * v))


class _Cycle(NamedTuple):
    size: Atom
    basis: Atom  # orthonormal rows
    columns: Atom  # of the triangular factor, as rows
    rotation: Atom  # all the rotations so far, as one matrix


def gmres(product: Callable[[Atom], Atom], b: Atom) -> tuple[Atom, Atom]:
    """The solution, and whether its residual has become small."""
    m, target = _BASIS + 1, _TOLERANCE * _norm(b)
    places = ops.iota((m,))

    def extend(cycle: _Cycle) -> _Cycle:
        j, basis, columns, rotation = cycle
        w, column = product(row(basis, j)), zeros(m)
        for _ in range(2):  # once is not enough in floating point
            overlaps = ops.reduce("add", basis * w, [1])
            w, column = w - combined(overlaps, basis), column + overlaps
        length = _norm(w)
        column = ops.reduce("add", rotation * column, [1])
        diagonal = hypot(row(column, j), length)
        cos, sin, upper, lower = (
            row(column, j) / diagonal,
            length / diagonal,
            row(rotation, j),
            row(rotation, j + 1),
        )
        return _Cycle(
            j + 1,
            with_row(basis, j + 1, ops.where(length > 0, w / length, 0)),
            with_row(columns, j, ops.where(equal(places, j), diagonal, ops.where(places < j, column, 0))),
            with_row(with_row(rotation, j, cos * upper + sin * lower), j + 1, cos * lower - sin * upper),
        )

    def restart(state: tuple[Atom, Atom, Atom]) -> tuple[Atom, Atom, Atom]:
        x, residual, restarts = state
        size, unit = _norm(residual), identity((m, m))
        first = _Cycle(restarts * 0, with_row(zeros(m, b.size), restarts * 0, residual / size), unit, unit)
        goes_on = lambda c: (c.size < _BASIS) & (size * absolute(row(row(c.rotation, c.size), 0)) > target)
        cycle = repeat(goes_on, extend, first)
        right = ops.where(places < cycle.size, size * row(ops.transpose(cycle.rotation, [1, 0]), 0), 0)
        weights = UPPER(ops.transpose(cycle.columns, [1, 0]), ops.reshape(right, (m, 1)))
        x = x + combined(ops.reshape(weights, (m,)), cycle.basis)
        return x, b - product(x), restarts + 1

    is_close = lambda residual: _norm(residual) <= 10 * target
    x, residual, _ = repeat(lambda s: ~is_close(s[1]) & (s[2] < _RESTARTS), restart, (zeros(b.size), b, 0))  # type: ignore[arg-type]
    return x, is_close(residual)

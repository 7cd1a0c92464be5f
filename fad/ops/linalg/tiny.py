"""Factorisations of tiny matrices as arithmetic on their elements, which fuses and stays in registers.

An element is a 1 x 1 block, with the stack's axes. Each function follows the LAPACK routine that it replaces.
"""

from __future__ import annotations

from collections.abc import Sequence

from fad.ops.complex.parts import conj, imag, partwise, real
from fad.ops.elementwise import cast, where
from fad.ops.linalg.matrices import INT, block, from_blocks
from fad.ops.movement import reshape
from fad.ops.table import absolute, equal, sqrt
from fad.tape import Atom, Type, full


def _rows(a: Atom) -> list[Atom]:
    return [block(a, slice(i, i + 1)) for i in range(a.shape[-2])]


def _entries(row: Atom) -> list[Atom]:
    return [block(row, columns=slice(j, j + 1)) for j in range(row.shape[-1])]


def elements(a: Atom) -> list[list[Atom]]:
    return [_entries(row) for row in _rows(a)]


def _over(z: Atom, divisor: Atom) -> Atom:
    return partwise(lambda x: x / divisor, z)


def cholesky(a: Atom) -> Sequence[Atom]:
    m, n = elements(a), a.shape[-1]
    info: Atom = full(Type(m[0][0].shape, INT), 0)
    for j in range(n):
        info = where((real(m[j][j]) <= 0) & equal(info, 0), j + 1, info)
        root = sqrt(real(m[j][j]))
        m[j][j] = cast(root, a.dtype)
        for i in range(j + 1, n):
            m[i][j], m[j][i] = _over(m[i][j], root), full(m[j][j].type, 0)
            for k in range(j + 1, i + 1):
                m[i][k] = m[i][k] - m[i][j] * conj(m[k][j])
    return from_blocks(m), reshape(info, a.shape[:-2])


def triangular_solve(a: Atom, b: Atom, lower: bool, unit: bool) -> Atom:
    m, x = elements(a), _rows(b)
    order = range(len(x))[:: 1 if lower else -1]
    for done, i in enumerate(order):
        for k in order[:done]:
            x[i] = x[i] - m[i][k] * x[k]
        if not unit:
            x[i] = x[i] / m[i][i]
    return from_blocks([[row] for row in x])


def _exchange(items: list[Atom], j: int, pivot: Atom) -> None:
    """Exchanges item j with item `pivot`, which does not come before it."""
    own = items[j]
    for i in range(j + 1, len(items)):
        items[j], items[i] = where(equal(pivot, i), items[i], items[j]), where(equal(pivot, i), own, items[i])


def _size(x: Atom) -> Atom:
    return absolute(real(x)) + absolute(imag(x)) if x.is_complex else absolute(x)


def lu(a: Atom) -> Sequence[Atom]:
    columns, n = [list(column) for column in zip(*elements(a), strict=True)], a.shape[-1]
    pivots = []
    for j, own in enumerate(columns):
        pivot: Atom = full(Type(own[j].shape, INT), j)
        largest = _size(own[j])
        for i in range(j + 1, n):
            wins = _size(own[i]) > largest
            pivot, largest = where(wins, i, pivot), where(wins, _size(own[i]), largest)
        pivots.append(pivot)
        for column in columns:
            _exchange(column, j, pivot)
        for i in range(j + 1, n):
            own[i] = own[i] / where(equal(own[j], 0), 1, own[j])
            for later in columns[j + 1 :]:
                later[i] = later[i] - own[i] * later[j]
    return from_blocks(list(zip(*columns, strict=True))), reshape(from_blocks([pivots]), a.shape[:-1])


def exchange_rows(b: Atom, pivots: Atom, undo: bool) -> Atom:
    rows = _rows(b)
    steps = _entries(reshape(pivots, (*pivots.shape[:-1], 1, len(rows))))
    for j in range(len(rows))[:: -1 if undo else 1]:
        _exchange(rows, j, steps[j])
    return from_blocks([[row] for row in rows])

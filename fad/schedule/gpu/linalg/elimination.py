"""LU, Cholesky and triangular systems as loop nests, in which a team of threads takes each matrix of a stack.

Each step eliminates one row or column, and the team shares the update of the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

from fad.loops.exprs import Buffer, Expr, all_of, apply, as_index, at_most, inside, literal, load, position
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Loop, Order, Statement, Store
from fad.schedule.gpu.linalg.matrices import Matrix, Number
from fad.schedule.gpu.nests import over
from fad.tape import BOOL, FLOAT, INDEX

Change = tuple[Index, Index, Number]  # a row, a column and the new element


def _each(
    axis: Axis, x: Matrix, *changes: Change, limit: Index | None = None, when: Expr | None = None
) -> Loop:
    """Each iteration computes all its new elements before it writes any."""
    held = [[Buffer(1, FLOAT, "a new element") for _ in value.parts] for *_, value in changes]
    reads: list[Statement] = []
    writes: list[Statement] = []
    for (i, j, value), buffers in zip(changes, held, strict=True):
        reads += [Store(b, ZERO, part, when=when) for b, part in zip(buffers, value.parts, strict=True)]
        writes += x.put(i, j, Number(tuple(load(b, ZERO) for b in buffers)), when)
    return Loop(axis, (*reads, *writes), limit=limit, private=tuple(b for buffers in held for b in buffers))


def _exchange(x: Matrix, first: Index, second: Index, axis: Axis, column: Index) -> Loop:
    return _each(axis, x, (first, column, x.at(second, column)), (second, column, x.at(first, column)))


def _trailing(a: Matrix, k: Index, is_hermitian: bool) -> Loop:
    """Takes the product of column k and row k from what lies beyond both."""
    (n, _), flat = a.shape, Axis.fresh(a.shape[0] * (a.shape[0] - 1))
    slow, fast = k + 1 + Index.of(flat) // n, Index.of(flat) % n
    i, j = (fast, slow) if a.region.strides[0] < a.region.strides[1] else (slow, fast)
    is_used = all_of(inside(fast - k - 1, n), inside(i - j, n) if is_hermitian else None)
    value = a.at(i, j) - a.at(i, k) * (a.at(j, k).conj if is_hermitian else a.at(k, j))
    return Loop(flat, a.put(i, j, value, is_used), limit=(Index(n - 1) - k) * n)


def _divided_below(a: Matrix, k: Index, divisor: Number, when: Expr | None = None) -> Loop:
    below = Axis.fresh(a.shape[0] - 1)
    i = k + 1 + Index.of(below)
    return _each(below, a, (i, k, a.at(i, k) / divisor), limit=Index(below.extent) - k, when=when)


def lu(batch: Sequence[Axis], a: Matrix, pivots: Matrix, first_row: int) -> Block:
    """With LAPACK's pivots, which count from `first_row`. A column of zeros stays as it is."""
    n = a.shape[0]
    step, column = Axis.fresh(n), Axis.fresh(n)
    k, zero = Index.of(step), literal(0, FLOAT)
    largest, pivot = Buffer(1, FLOAT, "the size of a pivot"), Buffer(1, INDEX, "the row of a pivot")
    best, row = load(largest, ZERO), load(pivot, ZERO)
    candidate = Axis.fresh(n)
    i = k + Index.of(candidate)
    size, last = a.at(i, k).size, literal(n - 1, INDEX)
    choice = apply("where", INDEX, apply("equal", BOOL, size, best), position(i), last)
    body = (
        Store(largest, ZERO, zero),
        Store(pivot, ZERO, last),
        Loop(candidate, (Store(largest, ZERO, size, "maximum"),), limit=Index(n) - k),
        Loop(candidate, (Store(pivot, ZERO, choice, "minimum"),), limit=Index(n) - k),
        *pivots.put(k, ZERO, Number.of(position(as_index(row) + first_row))),
        _exchange(a, k, as_index(row), column, Index.of(column)),
        _divided_below(a, k, a.at(k, k), apply("not_equal", BOOL, best, zero)),
        _trailing(a, k, is_hermitian=False),
    )
    return over(batch, (Loop(step, body, Order.SERIAL),), (largest, pivot))


def cholesky(batch: Sequence[Axis], a: Matrix, info: Matrix) -> Block:
    """Of the lower triangle. `info` gets the order of the first minor that is not positive, or 0."""
    step = Axis.fresh(a.shape[0])
    k, diagonal, order = Index.of(step), a.at(Index.of(step), Index.of(step)).real, info.at().real
    fails = all_of(
        apply("less_equal", BOOL, diagonal, literal(0, FLOAT)),
        apply("equal", BOOL, order, literal(0, order.dtype)),
    )
    body = (
        *info.put(ZERO, ZERO, Number.of(position(k + 1)), fails),
        *a.put(k, k, Number.of(apply("sqrt", FLOAT, diagonal))),
        _divided_below(a, k, Number.of(diagonal)),
        _trailing(a, k, is_hermitian=True),
    )
    return over(batch, (*info.put(ZERO, ZERO, Number.of(position(ZERO))), Loop(step, body, Order.SERIAL)))


def substitution(batch: Sequence[Axis], a: Matrix, x: Matrix, is_lower: bool, unit: bool) -> Block:
    """Solves in place. Each column of `x` has a team of its own."""
    n = a.shape[0]
    step, later, column = Axis.fresh(n), Axis.fresh(n - 1), Axis.fresh(x.shape[1])
    ahead, j = Index.of(step) + 1 + Index.of(later), Index.of(column)
    k, i = (Index.of(step), ahead) if is_lower else (Index(n - 1) - Index.of(step), Index(n - 1) - ahead)
    division = _each(Axis.fresh(1), x, (k, j, x.at(k, j) / a.at(k, k)))
    update = Loop(
        later, x.put(i, j, x.at(i, j) - a.at(i, k) * x.at(k, j)), limit=Index(n - 1) - Index.of(step)
    )
    return over([*batch, column], (Loop(step, (update,) if unit else (division, update), Order.SERIAL),))


def exchanges(batch: Sequence[Axis], x: Matrix, pivots: Matrix, undo: bool) -> Block:
    """Each thread takes a column through all of them."""
    step, column = map(Axis.fresh, x.shape)
    row = Index(step.extent - 1) - Index.of(step) if undo else Index.of(step)
    # The user may supply the pivots.
    other = apply("maximum", INDEX, apply("cast", INDEX, pivots.at(row).real), literal(0, INDEX))
    swap = _exchange(x, row, at_most(as_index(other), step.extent - 1), Axis.fresh(1), Index.of(column))
    return over([*batch, column], (Loop(step, (swap,), Order.SERIAL),))

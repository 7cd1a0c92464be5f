"""Factorisations on cuSOLVER and triangular systems on cuBLAS, with the nests that lay out their operands and results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fad.loops.exprs import apply, inside, literal, position
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Region, Store
from fad.schedule.gpu.linalg.matrices import Entries, Matrix, Number
from fad.schedule.gpu.nests import count, number, over
from fad.schedule.gpu.routines import is_aligned, with_batch_axis
from fad.schedule.gpu.statements import Factorisation, Substitution
from fad.tape import BOOL, FLOAT

_INT = np.dtype(np.int32)
_MOST_JACOBI_ROWS = 32  # the limit of cuSOLVER's routines that take a whole stack at once


def _stacks(batch: Sequence[Axis], *matrices: Matrix) -> tuple[Region, ...]:
    return tuple(filter(None, (with_batch_axis(matrix.region, batch) for matrix in matrices)))


def _call(batch: Sequence[Axis], routine: str, job: str = "N", **operands: Matrix) -> Factorisation:
    source = operands["A"].source
    return Factorisation((), _stacks(batch, *operands.values()), source, routine, tuple(operands), job)


def _staged(batch: Sequence[Axis], x: Matrix) -> tuple[Matrix, Block, Block]:
    """`x` as the libraries take it, with the copies there and back if it does not lie so already."""
    dense = x.fresh(batch)
    is_dense = x.region.start == dense.region.start and all(
        extent == 1 or own == wanted
        for extent, own, wanted in zip(x.region.shape, x.region.strides, dense.region.strides, strict=True)
    )
    if is_dense and is_aligned(x.region.buffer):
        return x, (), ()
    return dense, dense.filled(batch, x.at), x.filled(batch, dense.at)


def _info(batch: Sequence[Axis], like: Matrix) -> Matrix:
    return like.fresh(batch, (1, 1), _INT)


def _takes_jacobi(batch: Sequence[Axis], a: Matrix) -> bool:
    return count(batch) > 1 and max(a.shape) <= _MOST_JACOBI_ROWS


def _with_real_phases(vectors: Entries, of: Entries, row: int) -> Entries:
    """Turns each complex column so that `of`, turned likewise, is real in `row`. LAPACK's vectors are so."""

    def turned(i: Index, j: Index) -> Number:
        value = vectors(i, j)
        return value if len(value.parts) == 1 else value * of(Index(row), j).phase.conj

    return turned


def substitution(batch: Sequence[Axis], a: Matrix, x: Matrix, is_lower: bool, unit: bool) -> Block:
    (a, copy_a, _), (x, copy_x, copy_back) = _staged(batch, a), _staged(batch, x)
    solve = Substitution(_stacks(batch, a), _stacks(batch, x), x.source, is_lower, unit)
    return *copy_a, *copy_x, solve, *copy_back


def lu(batch: Sequence[Axis], a: Matrix, pivots: Matrix, first_row: int) -> Block:
    (a, copy, copy_back), rows = _staged(batch, a), pivots.fresh(batch, dtype=_INT)
    counted = lambda i, _: Number.of(apply("add", _INT, rows.at(i).real, literal(first_row - 1, _INT)))
    call = _call(batch, "getrf", A=a, ipiv=rows, info=_info(batch, a))
    return *copy, call, *copy_back, *pivots.filled(batch, counted)


def cholesky(batch: Sequence[Axis], a: Matrix, info: Matrix) -> Block:
    """cuSOLVER may use the other triangle as workspace."""
    dense, status = a.fresh(batch), _info(batch, a)
    return (
        *dense.filled(batch, a.at),
        _call(batch, "potrf", A=dense, info=status),
        *a.filled(batch, lambda i, j: dense.at(i, j).where(inside(i - j, a.shape[0]))),
        *info.filled(batch, status.at),
    )


def reflections(batch: Sequence[Axis], routine: str, a: Matrix, scales: Matrix) -> Block:
    """Either half of QR: geqrf finds the reflections and their scales, and orgqr multiplies them out."""
    (a, copy, copy_back), (scales, read, write) = _staged(batch, a), _staged(batch, scales)
    call = _call(batch, routine, A=a, tau=scales, info=_info(batch, a))
    return (*copy, call, *copy_back, *write) if routine == "geqrf" else (*copy, *read, call, *copy_back)


def eigh(
    batch: Sequence[Axis], a: Matrix, is_lower: bool, w: Matrix, v: Matrix | None, info: Matrix
) -> Block:
    """cuSOLVER is not defined on infinities and NaNs. It gets zeros in their place, and `info` a failure."""
    (n, _), dense, values, status = a.shape, a.fresh(batch), w.fresh(batch), _info(batch, a)

    def whole(i: Index, j: Index) -> Number:
        value = a.at(i, j).where(inside(i - j if is_lower else j - i, n), a.at(j, i).conj)
        return Number(
            (
                value.real,
                *(apply("where", FLOAT, inside(i - j, 1), literal(0, FLOAT), x) for x in value.parts[1:]),
            )
        )

    i, j, spoilt = Axis.fresh(n), Axis.fresh(n), _info(batch, a)
    is_spoilt = apply("invert", BOOL, whole(Index.of(i), Index.of(j)).is_finite)
    noted = Store(spoilt.region.buffer, number(batch), apply("cast", _INT, is_spoilt), "maximum")
    routine = "syevjBatched" if _takes_jacobi(batch, a) else "syevd"
    return (
        *spoilt.filled(batch, lambda *_: Number.of(position(ZERO))),
        *over([*batch, j, i], (noted,)),
        *dense.filled(batch, lambda i, j: whole(i, j).where(whole(i, j).is_finite)),
        _call(batch, routine, "V" if v else "N", A=dense, W=values, info=status),
        *info.filled(
            batch, lambda *_: Number.of(apply("bitwise_or", _INT, status.at().real, spoilt.at().real))
        ),
        *w.filled(batch, values.at),
        *(v.filled(batch, _with_real_phases(dense.at, dense.at, 0 if is_lower else n - 1)) if v else ()),
    )


def svd(batch: Sequence[Axis], a: Matrix, job: str, s: Matrix, u: Matrix, vt: Matrix, info: Matrix) -> Block:
    """cuSOLVER takes no wide matrix, so it gets the conjugate transpose of one, whose two sides are exchanged."""
    n, m = sorted(a.shape)
    is_wide, is_jacobi = a.shape[0] < m, _takes_jacobi(batch, a)
    dagger = lambda entries: lambda i, j: entries(j, i).conj
    tall, values, status = a.fresh(batch, (m, n)), s.fresh(batch), _info(batch, a)
    left = a.fresh(batch, (m, m if is_jacobi else {"A": m, "S": n, "N": 1}[job]))
    right = a.fresh(batch, (n, n))
    operands = {"A": tall, "S": values, "U": left, "V": right, "info": status}
    if not is_jacobi:
        operands["rwork"] = s.fresh(batch, (5 * n, 1))
    result = (
        *tall.filled(batch, dagger(a.at) if is_wide else a.at),
        _call(batch, "gesvdjBatched" if is_jacobi else "gesvd", job, **operands),
        *info.filled(batch, status.at),
        *s.filled(batch, values.at),
    )
    if job == "N":
        return result
    short: Entries = right.at if is_jacobi else dagger(right.at)
    # The columns that only complete a basis have no partner, and any phase will do for them.
    long = _with_real_phases(left.at, lambda i, j: short(i, j % n), 0)
    turned = _with_real_phases(short, short, 0)
    first, second = (turned, long) if is_wide else (long, turned)
    return *result, *u.filled(batch, first), *vt.filled(batch, dagger(second))

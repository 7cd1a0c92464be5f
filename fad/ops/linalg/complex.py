"""The factorisations of complex matrices, by the routines that NumPy and SciPy call for them."""

from __future__ import annotations

from collections.abc import Sequence

from fad.ops.linalg.lapack import BLOCK, INFO, as_matrix, call, matrix, vector, workspace
from fad.ops.linalg.matrices import INT, block, lower_part
from fad.ops.window import concatenate
from fad.tape import FLOAT, Atom, Type, full


def triangular_solve(a: Atom, b: Atom, is_lower: bool, unit: bool) -> Atom:
    n, k = b.shape[-2:]
    one = full(Type((*a.shape[:-2], 1, 1), a.dtype), 1)
    return call("ztrsm", "L", "L" if is_lower else "U", "N", "U" if unit else "N", n, k, one, a, n, b, n)[-1]


def cholesky(a: Atom) -> Sequence[Atom]:
    n = a.shape[-1]
    return call("zpotrf", "L", n, lower_part(a), n, INFO)


def lu(a: Atom) -> Sequence[Atom]:
    n = a.shape[-1]
    both, pivots, _ = call("zgetrf", n, n, a, n, vector(n, INT), INFO)
    return both, pivots - 1


def eigh(a: Atom, driver: str, is_lower: bool, vectors: bool) -> Sequence[Atom]:
    n, job, triangle = a.shape[-1], "V" if vectors else "N", "L" if is_lower else "U"
    room = (26 + BLOCK) * n + 2 * n * n * vectors
    last = *workspace(room), *workspace(room, FLOAT), *workspace(10 * n, INT), INFO
    if driver == "syevd":
        v, w, *_, info = call("zheevd", job, triangle, n, a, n, vector(n, FLOAT), *last)
    else:
        zero = full(Type((*a.shape[:-2], 1, 1), FLOAT), 0)
        subset = zero, zero, 1, n, zero, INFO  # bounds that "A" leaves unused, the tolerance, the count found
        results = vector(n, FLOAT), matrix(n, n), n, vector(2 * n, INT)
        *_, w, v, _, _, _, _, info = call("zheevr", job, "A", triangle, n, a, n, *subset, *results, *last)
    return (info, w, v)[: 2 + vectors]


def svd(a: Atom, job: str) -> Sequence[Atom]:
    m, n = a.shape[-2:]
    k = min(m, n)
    u, vt = {"N": [(1, 1), (1, 1)], "S": [(m, k), (k, n)], "A": [(m, m), (n, n)]}[job]
    room = 10 * k + BLOCK * (m + n) + (0 if job == "N" else 4 * k * k)
    real_room = 7 * k + (0 if job == "N" else k * max(5 * k, 2 * (m + n)))
    work = *workspace(room), vector(real_room, FLOAT), vector(8 * k, INT)
    _, s, *factors, _, _, _, info = call(
        "zgesdd", job, m, n, a, m, vector(k, FLOAT), matrix(*u), u[0], matrix(*vt), vt[0], *work, INFO
    )
    return (info, s) if job == "N" else (info, s, *factors)


def qr(a: Atom, complete: bool) -> Sequence[Atom]:
    *front, m, n = a.shape
    packed, scales, *_ = call("zgeqrf", m, n, a, m, vector(n), *workspace(BLOCK * n), INFO)
    columns = m if complete else n
    wide = concatenate([packed, full(Type((*front, m, columns - n), a.dtype), 0)], a.ndim - 1)
    q, *_ = call("zungqr", m, columns, n, wide, m, as_matrix(scales), *workspace(BLOCK * columns), INFO)
    return q, block(packed, slice(n))

"""numpy.linalg's factorisations and solvers on tracers. Like NumPy's, they compute in float64."""

from __future__ import annotations

import functools
import importlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, LinAlgError, ShapeError, UnsupportedError
from fad.numpy.linalg.products import dot, matmul
from fad.numpy.protocol.core import as_array, common_shape, doubles
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.complex.parts import from_parts, imag, partwise, real
from fad.ops.complex.table import squared_modulus
from fad.ops.elementwise import Cast
from fad.ops.linalg import orthogonal, square
from fad.ops.linalg.matrices import (
    as_column,
    as_row,
    block,
    dagger,
    diagonal,
    identity,
    mirrored,
    swap,
    upper_part,
)
from fad.ops.linalg.phases import phased
from fad.ops.linalg.triangular import Cholesky
from fad.ops.movement import StopGradient
from fad.tape import FLOAT, INDEX, Atom, Maybe, Primitive, Type, emit, full
from fad.tape.dtypes import COMPLEX, complex_of, real_of
from fad.tape.sizes import Extent, Size, agree, as_atom, capacity, ragged, reduced, varies
from fad.trace.lifting import Array, atom, is_ordered, wrap
from fad.trace.sizes.padding import fit, trimmed
from fad.trace.trace import assume, require, this_trace

NAMED = importlib.import_module("numpy.linalg._linalg")  # NumPy's named tuples
_NEGLIGIBLE = 1e-9  # a singular value below this share of the largest is a zero that rounding has moved


def result_dtype(*operands: Array) -> np.dtype:
    """That of a real result."""
    is_single = all(real_of(atom(x).dtype) == np.float32 for x in operands)
    return np.dtype(np.float32) if is_single else FLOAT


def rounded(x: Atom, *like: Array) -> Atom:
    return ops.cast(x, complex_of(result_dtype(*like)) if x.is_complex else result_dtype(*like))


def in_common(*operands: Atom) -> list[Atom]:
    """In float64, or in complex128 if any is complex."""
    dtype = COMPLEX if any(x.is_complex for x in operands) else FLOAT
    return [ops.cast(x, dtype) for x in operands]


def matrices(a: Array, is_square: bool = True) -> Atom:
    x = atom(a)
    if x.ndim < 2 or (is_square and not agree(x.shape[-1:], x.shape[-2:-1])):
        wanted = "a square matrix" if is_square else "a matrix"
        raise LinAlgError(f"{wanted} or a stack of them is needed, but this array has shape {x.shape}.")
    return in_common(x)[0]


def require_regular(triangle: Atom) -> None:
    require(
        table.not_equal(diagonal(triangle), 0),
        lambda _: LinAlgError("Singular matrix.", "Regularise it, or use np.linalg.lstsq or np.linalg.pinv."),
    )


def _require_converged(succeeded: Atom, what: str) -> None:
    require(
        succeeded, lambda _: LinAlgError(f"{what} did not converge.", "Look for inf or NaN in the matrix.")
    )


def apply_solver(solver: Primitive, system: Sequence[Atom], b: Array) -> Atom:
    """Broadcasts a system, which starts with its matrix, against a vector or matrices on the right."""
    a, right = in_common(system[0], atom(b))
    if a.dtype != system[0].dtype:  # a real matrix takes the two parts of a right-hand side in turn
        return partwise(lambda part: apply_solver(solver, system, wrap(part)), right)
    columns = as_column(right) if right.ndim == 1 else right
    if not agree(columns.shape[-2:-1], a.shape[-1:]):
        raise ShapeError(
            f"a matrix of shape {a.shape} does not fit a right-hand side of shape {right.shape}."
        )
    front = common_shape(a.shape[:-2], columns.shape[:-2])
    if (
        a.ndim == 2 and front and not varies(columns.shape)
    ):  # the primitive's own rule shares one matrix among many sides
        stack = ops.reshape(columns, (math.prod(front), *columns.shape[-2:]))
        x = solver.batch(stack.shape[0], [False] * len(system) + [True], [*system, stack])[0][0]
    else:
        spread = [ops.broadcast(part, front + part.shape[a.ndim - 2 :]) for part in system]
        x = solver(*spread, ops.broadcast(columns, front + columns.shape[-2:]))
    return ops.reshape(x, front + right.shape[-2:])


def solved(a: Atom, b: Array, transposed: bool = False) -> Atom:
    both, pivots = square.factors(a)
    require_regular(both)
    return apply_solver(square.Solve(transposed), (a, both, pivots), b)


def inverted(a: Atom) -> Atom:
    return solved(a, wrap(identity(a.shape)))


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Array:
    return rounded(solved(matrices(a), b), a, b)


@implements(np.linalg.inv)
def inv(a: Array) -> Array:
    return rounded(inverted(matrices(a)), a)


@implements(np.linalg.det)
def det(a: Array) -> Atom:
    x = matrices(a)
    return rounded(square.Determinant()(x, *square.factors(x)), a)


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> Any:
    x = matrices(a)
    parts = square.factors(x)
    sign, logarithm = square.determinant_sign(*parts), square.LogDeterminant()(x, *parts)
    if x.is_complex:
        sign = sign * table.exp(from_parts(full(real(logarithm).type, 0), imag(logarithm)))
    return NAMED.SlogdetResult(rounded(sign, a), rounded(real(logarithm), a))


def cholesky_factor(a: Atom) -> Atom:
    """The lower factor, from the lower triangle."""
    factor, info = emit(Cholesky(), a)
    require(
        table.equal(info, 0),
        lambda order: LinAlgError(
            f"Matrix is not positive definite: its leading minor of order {order:.0f} is not positive.",
            "If it should be, add a small multiple of the identity to make up for rounding.",
        ),
        info,
    )
    return factor


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Atom:
    x = matrices(a)
    return rounded(swap(cholesky_factor(swap(x))) if upper else cholesky_factor(x), a)


def _is_single(a: Atom) -> bool:
    """Whether this result of `matrices` has no more digits than a float32."""
    return isinstance(a.op, Cast) and real_of(a.operands[0].dtype) == np.float32


def eigensystem(a: Atom, is_lower: bool = True, driver: str = "syevd", like: Maybe = None) -> Sequence[Atom]:
    """The values and the vectors. Vectors that nothing uses are not computed. `a` is as precise as `like`."""
    is_single = _is_single(like or a)
    info, w, v = emit(orthogonal.Eigh(driver, is_lower, is_single=is_single), a)
    _require_converged(table.equal(info, 0), "Eigenvalues")
    if v.is_complex and v.size:
        v = phased(v, block(v, slice(1) if is_lower else slice(-1, None)), a, is_single)
    return w, v


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ArgumentError(f"UPLO must be 'L' or 'U', not {UPLO!r}.")
    return NAMED.EighResult(*(rounded(x, a) for x in eigensystem(matrices(a), UPLO.upper() == "L")))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Any:
    return eigh(a, UPLO)[0]


def _with_phases(a: Atom, u: Atom, vt: Atom) -> tuple[Atom, Atom]:
    """LAPACK keeps real the first elements of the shorter vectors."""
    (m, n), count = a.shape[-2:], min(a.shape[-2:])
    elements = block(dagger(vt) if m >= n else u, slice(1), slice(count))

    def turned(x: Atom) -> Atom:
        leading = phased(block(x, columns=slice(count)), elements, a, _is_single(a))
        return ops.concatenate([leading, block(x, columns=slice(count, None))], x.ndim - 1)

    return turned(u), dagger(turned(dagger(vt)))


def singular_system(a: Atom, complete: bool = False, with_phases: bool = True) -> Sequence[Atom]:
    """u, s and vt. Vectors that nothing uses are not computed. A product of the two sides needs no phases."""
    m, n = a.shape[-2:]
    is_finite = table.isfinite(a)  # LAPACK may never return from an inf
    _require_converged(is_finite, "SVD")
    factorise = orthogonal.SVD("A" if complete and m != n else "S", _is_single(a))
    info, s, u, vt = emit(factorise, ops.where(is_finite, a, 0))
    _require_converged(table.equal(info, 0), "SVD")
    if not a.size:
        return identity(*u.type), s, identity(*vt.type)
    if a.is_complex and with_phases:
        u, vt = _with_phases(a, u, vt)
    return orthogonal.completed(u, min(m, n)), s, orthogonal.completed(vt, min(m, n), in_rows=True)


def _hermitian_system(a: Atom) -> Sequence[Atom]:
    w, v = (as_array(wrap(x)) for x in eigensystem(a))
    order: Array = np.argsort(abs(w))[..., ::-1]
    values, u = atom(np.take_along_axis(w, order, -1)), atom(np.take_along_axis(v, order[..., None, :], -1))
    return u, table.absolute(values), dagger(u * as_row(table.copysign(1, values)))


@implements(np.linalg.svd, ordered=False)
def svd(a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    x = matrices(a, hermitian)
    u, s, vt = _hermitian_system(x) if hermitian else singular_system(x, full_matrices and compute_uv)
    return NAMED.SVDResult(rounded(u, a), rounded(s, a), rounded(vt, a)) if compute_uv else rounded(s, a)


@implements(np.linalg.svdvals)
def svdvals(x: Array) -> Any:
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(f"fad cannot trace qr in mode {mode!r}.", "Use 'reduced', 'complete' or 'r'.")
    x = matrices(a, False)
    *front, m, n = x.shape
    q, packed = emit(orthogonal.QR(mode == "complete" and m > n), block(x, columns=slice(m)))
    q, r = orthogonal.completed(q, min(m, n)) if x.size else identity(*q.type), upper_part(packed)
    if m < n:
        r = ops.concatenate([r, ops.contract(dagger(q), block(x, columns=slice(m, None)))], x.ndim - 1)
    elif mode == "complete":
        r = ops.concatenate([r, full(Type((*front, m - n, n), x.dtype), 0)], x.ndim - 2)
    return rounded(r, a) if mode == "r" else NAMED.QRResult(rounded(q, a), rounded(r, a))


# ---- Ranks and least squares


def _significant(s: Atom, relative: Array, absolute: Array = 0.0) -> Atom:
    largest = ops.window(s, (*map(range, s.shape[:-1]), range(min(s.shape[-1], 1))))
    bounds = [as_column(doubles(x)) for x in (relative, absolute)]
    return s > largest * bounds[0] + bounds[1]


def pseudo_inverse(
    a: Atom, relative: Array, absolute: Array = 0.0, rounding: float = 0.0
) -> tuple[Atom, Atom, Atom]:
    """With the rank and the singular values. `rounding` is the relative precision of `a`.

    The formula for a fixed rank holds only if the singular values that are cut off are zeros. If a caller's
    cutoff drops larger ones, the derivative has to pass through the singular vectors.
    """
    u, s, vt = singular_system(a, with_phases=False)
    is_kept = _significant(s, relative, absolute)
    value = ops.contract(dagger(vt) * as_row(ops.where(is_kept, 1 / s, 0)), dagger(u))
    rank = ops.reduce("add", ops.cast(is_kept, INDEX), [s.ndim - 1])
    inverse = orthogonal.PseudoInverse()(a, StopGradient()(value))
    noise, cutoff = max(_NEGLIGIBLE, rounding), atom(relative).fill
    if s.size and (cutoff is None or cutoff > noise or atom(absolute).fill != 0):
        is_truncated = ops.reduce("maximum", _significant(s, noise) & ~is_kept, [s.ndim - 1])
        inverse = ops.where(as_column(as_column(is_truncated)), value, inverse)
    return inverse, rank, s


def default_tolerance(a: Array) -> float:
    return float(max(atom(a).shape[-2:]) * np.finfo(result_dtype(a)).eps)


@implements(np.linalg.pinv)
def pinv(a: Array, rcond: Array = None, hermitian: bool = False, *, rtol: Array = 1e-15) -> Atom:
    x = matrices(a, hermitian)
    relative = rcond if rcond is not None else default_tolerance(a) if rtol is None else rtol
    return rounded(pseudo_inverse(mirrored(x) if hermitian else x, relative, 0.0, default_tolerance(a))[0], a)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Array, tol: Array = None, hermitian: bool = False, *, rtol: Array = None) -> Atom:
    if atom(A).ndim < 2:
        return ops.cast(atom(np.any(as_array(A))), INDEX)
    s = ops.cast(svd(A, compute_uv=False, hermitian=hermitian).atom, FLOAT)
    bounds = (default_tolerance(A) if rtol is None else rtol,) if tol is None else (0.0, tol)
    return ops.reduce("add", ops.cast(_significant(s, *bounds), INDEX), [s.ndim - 1])


def _with_spare_rows(x: Atom, rows: Extent) -> Atom:
    shape = rows, int(x.shape[1])
    return trimmed(fit(x, shape), shape, fill=0)


def least_squares(
    a: Array, b: Array, relative: Array, keeps_shape: bool = False
) -> tuple[Atom, Atom, Atom, Atom]:
    x, right = in_common(matrices(a, False), atom(b))
    if x.ndim != 2 or right.ndim not in (1, 2) or not agree(right.shape[:1], x.shape[:1]):
        raise LinAlgError(f"Incompatible dimensions for least squares: {x.shape} and {right.shape}.")
    m, n, columns = reduced(x.shape[0]), int(x.shape[1]), as_column(right) if right.ndim == 1 else right
    if type(m) is Size:  # rows of zeros change no solution
        x, columns = _with_spare_rows(x, m), _with_spare_rows(columns, m)
    inverse, rank, s = pseudo_inverse(x, relative, 0.0, max(x.shape) * float(np.finfo(result_dtype(a)).eps))
    solution = ops.contract(inverse, columns)
    squares = ops.reduce("add", squared_modulus(columns - ops.contract(x, solution)), [0])
    is_full = table.equal(rank, n)
    is_tall = capacity(m) > n if type(m) is Size and m.depth > 0 else m > n
    if not is_tall or (not keeps_shape and is_full.depth <= 0 and not assume(is_full, "the rank")):
        squares = full(Type((0,), FLOAT), 0)
    else:  # in a compiled loop the shape cannot follow the rank
        squares = ops.where(is_full & (as_atom(m) > n), squares, math.nan)
    if type(m) is Size:
        s = ragged(s, (this_trace().sizes.extreme(min, m, n),))
    solution = ops.reshape(solution, (n, *right.shape[1:]))
    return rounded(solution, a, b), rounded(squares, a, b), rank, rounded(s, a, b)


@implements(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: Any = None) -> tuple[Atom, Atom, Atom, Atom]:
    eps = np.finfo(FLOAT).eps
    if rcond is None:
        longest = functools.reduce(functools.partial(this_trace().sizes.extreme, max), atom(a).shape, 1)
        rcond = longest * float(np.finfo(result_dtype(a, b)).eps)
    bound = doubles(rcond)
    relative = ops.where((bound > 0) & (bound < 1), bound, eps / 2)  # as LAPACK reads it
    solution, squares, rank, s = least_squares(a, b, wrap(relative))
    return solution, squares, ops.cast(rank, np.dtype(np.int32)), s


# ---- Products


@implements(np.linalg.matrix_power, view=True)
def matrix_power(a: Array, n: int) -> Array:
    shape, n = matrices(a).shape, operator.index(n)
    if n == 0:
        return wrap(ops.cast(identity(shape), atom(a).dtype), ordered=is_ordered(a))
    if n < 0:
        return matrix_power(inv(a), -n)
    if n == 1:
        return as_array(a)
    half = matrix_power(a, n // 2)
    return matmul(matmul(half, half), a) if n % 2 else matmul(half, half)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Array]) -> Array:
    """In the order that takes the fewest multiplications."""
    chain = [as_array(x) for x in arrays]
    if len(chain) < 2:
        raise ArgumentError("multi_dot needs at least two arrays.")
    if len(chain) == 2:
        return dot(*chain)
    if any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise LinAlgError("multi_dot needs matrices; only the first and the last may be vectors.")
    sizes = [math.prod(chain[0].shape[:-1]), *(x.shape[0] for x in chain[1:]), math.prod(chain[-1].shape[1:])]
    best = {(i, i + 1): (0, i) for i in range(len(chain))}  # for chain[i:j], the cost and where to cut
    for length in range(2, len(chain) + 1):
        for i, j in enumerate(range(length, len(chain) + 1)):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k) for k in range(i + 1, j)
            )

    def multiply(i: int, j: int) -> Array:
        cut = best[i, j][1]
        return chain[i] if j == i + 1 else dot(multiply(i, cut), multiply(cut, j))

    return multiply(0, len(chain))


@implements(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Array:
    x = as_array(a)
    return np.reshape(inv(x.reshape(math.prod(x.shape[ind:]), -1)), x.shape[ind:] + x.shape[:ind])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Array, b: Array, axes: Sequence[int] = ()) -> Array:
    x, right = as_array(a), as_array(b)
    x = np.moveaxis(x, axes or (), range(-len(axes or ()), 0))
    return np.reshape(solve(x.reshape(right.size, -1), right.ravel()), x.shape[right.ndim :])

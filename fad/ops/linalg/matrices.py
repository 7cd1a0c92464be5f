"""What all linear algebra needs: small operations on stacks of matrices, and LAPACK's view of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from fad.loops.arrays import SHORT, Array, Lowering
from fad.ops.complex.parts import conj, conjugates, from_parts, imag, real
from fad.ops.contract import contract
from fad.ops.contract import swap as swap
from fad.ops.elementwise import cast, where
from fad.ops.formula import interpret_all
from fad.ops.gather import gather
from fad.ops.movement import Rowwise, broadcast, iota, move_axis, reshape
from fad.ops.reduce import reduce
from fad.ops.table import equal
from fad.ops.window import along, concatenate, whole, window
from fad.tape import FLOAT, Atom, Shape, Type, full
from fad.tape.sizes import Size

# The integer of the BLAS and LAPACK that SciPy exports to Cython. Before SciPy 1.18 it always has 32 bits.
_BLAS = scipy.show_config("dicts")["Build Dependencies"]["blas"]
INT = np.dtype(np.int64 if _BLAS.get("cython blas ilp64") else np.int32)


def product(*matrices: Atom) -> Atom:
    """From the left."""
    first, *rest = matrices
    for matrix in rest:
        first = contract(first, matrix)
    return first


def offset(shape: Shape) -> Atom:
    """How far each element of one matrix lies to the right of the diagonal."""
    return iota(shape[-2:], 1) - iota(shape[-2:], 0)


def identity(shape: Shape, dtype: np.dtype = FLOAT) -> Atom:
    return broadcast(cast(equal(offset(shape), 0), dtype), shape)


def dagger(x: Atom) -> Atom:
    """The conjugate transpose."""
    return conj(swap(x))


def real_diagonal(x: Atom) -> Atom:
    """`x` without the imaginary part of its diagonal."""
    return from_parts(real(x), where(equal(offset(x.shape), 0), 0, imag(x))) if x.is_complex else x


def on_gradients(vjp: Any) -> Any:
    """For a reverse rule that is written with conjugate transposes, and so maps the conjugates of cotangents."""
    return functools.wraps(vjp)(
        lambda op, sweep, cotangents, totals: conjugates(
            vjp(op, sweep, conjugates(cotangents), conjugates(totals))
        )
    )


def lower_part(x: Atom, strict: bool = False) -> Atom:
    return where(offset(x.shape) <= -int(strict), x, 0)


def upper_part(x: Atom, strict: bool = False) -> Atom:
    return where(offset(x.shape) >= int(strict), x, 0)


def mirrored(x: Atom) -> Atom:
    """The Hermitian matrix that has the lower triangle of `x`."""
    return real_diagonal(where(offset(x.shape) <= 0, x, dagger(x)))


def folded(x: Atom) -> Atom:
    """The adjoint of the linear map `mirrored`."""
    return real_diagonal(where(offset(x.shape) < 0, x + dagger(x), lower_part(x)))


def diagonal(x: Atom) -> Atom:
    """Of square matrices."""
    n = x.shape[-1]
    if type(n) is Size:
        return move_axis(gather(x, [iota((n,))] * 2, [x.ndim - 2, x.ndim - 1]), 0, -1)
    if n <= SHORT:
        return reduce("add", where(equal(offset(x.shape), 0), x, 0), [x.ndim - 1])
    flat = reshape(x, (*x.shape[:-2], n * n))
    return window(flat, along(flat.shape, flat.ndim - 1, range(0, n * n, n + 1)))


def as_row(v: Atom) -> Atom:
    return reshape(v, (*v.shape[:-1], 1, v.shape[-1]))


def as_column(v: Atom) -> Atom:
    return reshape(v, (*v.shape, 1))


def on_diagonal(v: Atom) -> Atom:
    return where(equal(offset(v.shape[-1:] * 2), 0), as_row(v), 0)


def block(x: Atom, rows: slice = slice(None), columns: slice = slice(None)) -> Atom:
    picks = zip(x.shape, [*[slice(None)] * (x.ndim - 2), rows, columns], strict=True)
    return window(x, [whole(n) if pick == slice(None) else range(n)[pick] for n, pick in picks])


def from_blocks(rows: Sequence[Sequence[Atom]]) -> Atom:
    ndim = rows[0][0].ndim
    return concatenate([concatenate(row, ndim - 1) for row in rows], ndim - 2)


def with_shared_matrix(solve: Callable[[Atom], Atom], b: Atom, axes: int = 1) -> Atom:
    """Solves once for all right-hand sides along b's first `axes`, as further columns."""
    for _ in range(axes):
        b = move_axis(b, 0, -2)
    columns = int(np.prod(b.shape[b.ndim - axes - 1 :]))
    x = reshape(solve(reshape(b, (*b.shape[: b.ndim - axes - 1], columns))), b.shape)
    for _ in range(axes):
        x = move_axis(x, -2, 0)
    return x


class Stacked(Rowwise):
    """Works on each matrix of a stack. All inputs and results share the stack's leading axes."""

    takes_complex = True

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        if inputs[0].dtype.kind == "c":
            return interpret_all(self.expand, *inputs)
        results = [np.zeros(*type) for type in self.infer(*(Type(x.shape, x.dtype) for x in inputs))]
        if all(x.size for x in inputs):
            for at in np.ndindex(inputs[0].shape[:-2]):
                for result, value in zip(results, self.one(*(x[at] for x in inputs)), strict=True):
                    result[at] = value
        return results

    def one(self, *inputs: np.ndarray) -> Sequence[Any]:
        """The results for one matrix."""
        raise NotImplementedError(self)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        if not all(x.size for x in inputs):  # LAPACK refuses empty matrices
            return [full(type, 0) for type in self.infer(*(x.type for x in inputs))]
        tiny = self.inline(*inputs) if inputs[0].shape[-2] <= SHORT else None
        return tiny or (self.of_complex(*inputs) if inputs[0].is_complex else None)

    def of_complex(self, *inputs: Atom) -> Sequence[Atom]:
        """The results for complex matrices, in other primitives."""
        raise NotImplementedError(self)

    def inline(self, *inputs: Atom) -> Sequence[Atom] | None:
        """The results for tiny matrices, as arithmetic on their elements."""
        return None


def lapack(routine: str) -> Callable[..., Any]:
    import scipy.linalg.lapack  # slow to import, and only the interpreter needs it

    return getattr(scipy.linalg.lapack, routine)


# ---- Lowering. LAPACK's matrices are column-major.


def swapped(x: Array) -> Array:
    return x.view((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda at: (*at[:-2], at[-1], at[-2]))


def is_dense(x: Array, axis: int) -> bool:
    """Whether the matrices are stored with unit steps along `axis`, which is -1 or -2, and do not overlap."""
    other = -3 - axis
    return x.region is not None and x.strides[axis] == 1 and x.strides[other] >= x.shape[axis]


def column_major(lowering: Lowering, shape: Shape, reason: str) -> Array:
    return swapped(lowering.allocate(Type((*shape[:-2], shape[-1], shape[-2]), FLOAT), reason, None))


def overwritable(lowering: Lowering, x: Array, reason: str) -> Array:
    """A column-major copy."""
    copy = column_major(lowering, x.shape, reason)
    lowering.assign(copy, x)
    return copy


def extra(lowering: Lowering, matrices: Array, shape: Shape, dtype: np.dtype = FLOAT) -> Array:
    """Memory for each matrix of the stack, since they may be worked on at the same time."""
    return lowering.allocate(Type(matrices.shape[:-2] + shape, dtype), "written by LAPACK", None)

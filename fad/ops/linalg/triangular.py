"""Triangular systems and the Cholesky factorisation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import SHORT, Array, Lowering
from fad.loops.exprs import apply, inside, literal
from fad.loops.statements import Routine
from fad.ops.complex.parts import conj
from fad.ops.contract import contract
from fad.ops.elementwise import where
from fad.ops.linalg import complex as complex_forms
from fad.ops.linalg import tiny
from fad.ops.linalg.matrices import (
    INT,
    Stacked,
    dagger,
    extra,
    folded,
    is_dense,
    lapack,
    lower_part,
    mirrored,
    offset,
    on_gradients,
    swap,
    upper_part,
    with_shared_matrix,
)
from fad.ops.movement import or_zeros, plus
from fad.tape import FLOAT, Atom, Batched, Duals, Maybe, Sweep, Type, emit
from fad.tape.dtypes import real_of


@dataclass(frozen=True)
class TriangularSolve(Stacked, Routine):
    """The x with a @ x = b. It reads one triangle of a, and takes the diagonal as 1 if `unit`."""

    is_lower: bool
    unit: bool = False
    label, library_threads_from = "trsm", 1024

    def result(self, *inputs: Type) -> Type:
        a, b = inputs
        assert a == Type(b.shape[:-1] + b.shape[-2:-1], b.dtype) and real_of(b.dtype) == FLOAT
        return b

    def one(self, *inputs: np.ndarray) -> Sequence[Any]:
        import scipy.linalg.blas  # LAPACK's own routine would leave b alone if a is singular

        return (scipy.linalg.blas.dtrsm(1.0, *inputs, lower=self.is_lower, diag=self.unit),)

    def inline(self, *inputs: Atom) -> Sequence[Atom] | None:
        a, b = inputs
        return (tiny.triangular_solve(a, b, self.is_lower, self.unit),)

    def of_complex(self, *inputs: Atom) -> Sequence[Atom]:
        a, b = inputs
        return (complex_forms.triangular_solve(a, b, self.is_lower, self.unit),)

    def _read(self, x: Atom) -> Atom:
        return (lower_part if self.is_lower else upper_part)(x, strict=self.unit)

    def transposed(self, a: Atom, b: Atom) -> Atom:
        """The x with a.T @ x = b."""
        return TriangularSolve(not self.is_lower, self.unit)(swap(a), b)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        through_a = tangents[0] and -contract(self._read(tangents[0]), out)
        return self(inputs[0], or_zeros(plus(tangents[1], through_a), out.type))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        to_b = self.transposed(inputs[0], cotangent)
        return plus(total, to_b if i else -self._read(contract(to_b, swap(out))))

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        a, b = inputs
        if mapped[0] or a.shape[-1] <= SHORT:
            return super().batch(size, mapped, inputs)
        return (with_shared_matrix(lambda columns: self(a, columns), b),), (True,)

    def reads_memory(self, *inputs: Type) -> Sequence[int]:
        return (0,)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        a, b = inputs
        if not (is_dense(a, -1) or is_dense(a, -2)):
            a = lowering.copy(a, "the matrix of a triangular system")
        reason = "the solution of a triangular system"
        if (is_dense(b, -1) or is_dense(b, -2)) and b.shape[-1] > 1:
            x = lowering.writable(b, reason, a, result=None)
        else:
            x = lowering.copy(b, reason)
        n, k = b.shape[-2:]
        lowering.call(self, (a,), (x,), n * n * k, len(b.shape) - 2)
        return x


LOWER, UPPER, UNIT_LOWER = TriangularSolve(True), TriangularSolve(False), TriangularSolve(True, unit=True)


def _half_lower(x: Atom) -> Atom:
    return where(offset(x.shape) < 0, x, lower_part(x * 0.5))


@dataclass(frozen=True)
class Cholesky(Stacked, Routine):
    """The lower factor, from the lower triangle; and the order of a minor that is not positive, or 0."""

    label, library_threads_from = "potrf", 128**2

    def infer(self, *inputs: Type) -> Sequence[Type]:
        (a,) = inputs
        assert real_of(a.dtype) == FLOAT and a.shape[-1] == a.shape[-2]
        return a, Type(a.shape[:-2], INT)

    def one(self, *inputs: np.ndarray) -> Sequence[Any]:
        return lapack("dpotrf")(inputs[0], lower=True)

    def inline(self, *inputs: Atom) -> Sequence[Atom] | None:
        return tiny.cholesky(inputs[0])

    def of_complex(self, *inputs: Atom) -> Sequence[Atom]:
        return complex_forms.cholesky(inputs[0])

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        assert tangents[0] is not None
        factor, _ = outputs = emit(self, *inputs)
        whitened = LOWER(factor, dagger(LOWER(factor, mirrored(tangents[0]))))
        return outputs, (contract(factor, _half_lower(whitened)), None)

    @on_gradients
    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        assert cotangents[0] is not None
        factor = conj(sweep.outputs[0])
        inner = _half_lower(contract(swap(factor), lower_part(cotangents[0])))
        return (plus(totals[0], folded(LOWER.transposed(factor, dagger(LOWER.transposed(factor, inner))))),)

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        (a,) = inputs
        n, zero = a.shape[-1], literal(0, FLOAT)
        triangle = Array.of(
            a.shape, lambda at: apply("where", FLOAT, inside(at[-2] - at[-1], n), a.expr, zero)
        )
        factor, info = lowering.copy(triangle, "a Cholesky factor"), extra(lowering, a, (), INT)
        lowering.call(self, (), (factor, info), n**3 // 3, len(a.shape) - 2)
        return factor, info

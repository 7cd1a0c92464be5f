"""Factorisations with orthogonal factors: eigh, SVD and QR, and the pseudo-inverse.

They call the routines that NumPy calls, on the same layout, so their vectors have NumPy's signs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from fad.errors import UnsupportedError
from fad.loops.arrays import Array, Lowering
from fad.loops.statements import Routine
from fad.ops.complex.parts import conj, real
from fad.ops.contract import contract
from fad.ops.elementwise import cast, times, where
from fad.ops.formula import Formula
from fad.ops.linalg import complex as complex_forms
from fad.ops.linalg.matrices import (
    INT,
    Stacked,
    as_column,
    as_row,
    block,
    column_major,
    dagger,
    extra,
    folded,
    lapack,
    lower_part,
    mirrored,
    offset,
    on_diagonal,
    on_gradients,
    overwritable,
    product,
    real_diagonal,
    swap,
    upper_part,
)
from fad.ops.linalg.repeated import Factors, Poles, splitting
from fad.ops.linalg.triangular import UPPER
from fad.ops.movement import StopGradient, or_zeros, plus
from fad.ops.reduce import reduce
from fad.ops.table import equal, isfinite, sign
from fad.ops.window import concatenate
from fad.tape import FLOAT, Atom, Duals, Maybe, Primitive, Sweep, Type, emit, full
from fad.tape.dtypes import real_of

_BLOCK = 64  # workspace for each row or column, which lets LAPACK use its blocked algorithms
Pruned = tuple[Primitive, Sequence[bool], Sequence[bool]] | None


def _off_diagonal_inverse(x: Atom, values: Atom, is_single: bool) -> Atom:
    """Of the sums or differences `x` of some values."""
    is_diagonal = equal(offset(x.shape), 0)
    return Poles(is_single)(where(is_diagonal, 0, 1 / where(is_diagonal, 1, x)), values)


def _column_products(a: Atom, b: Atom) -> Atom:
    """The diagonal of a.conj().T @ b."""
    return reduce("add", conj(a) * b, [a.ndim - 2])


def _signs(vectors: Atom, like: Atom) -> Atom:
    """For each column, the factor that turns it towards the same column of `like`."""
    overlap = _column_products(vectors, like)
    if overlap.is_complex:
        return where(equal(overlap, 0), 1, sign(overlap))
    return where(overlap < 0, -1, full(Type((), FLOAT), 1))


@dataclass(frozen=True)
class Eigh(Stacked, Routine):
    """LAPACK's info, the rising eigenvalues and, if `vectors`, the eigenvectors; from one triangle.

    NumPy's `driver` is syevd and SciPy's is syevr. Their vectors differ in sign.
    `is_single` says that the matrix has been rounded to float32.
    """

    driver: str = "syevd"
    is_lower: bool = True
    vectors: bool = True
    is_single: bool = False
    label, library_threads_from = "syev", 2500

    def infer(self, *inputs: Type) -> Sequence[Type]:
        (a,) = inputs
        assert real_of(a.dtype) == FLOAT and a.shape[-1] == a.shape[-2]
        return (Type(a.shape[:-2], INT), Type(a.shape[:-1], FLOAT), a)[: 2 + self.vectors]

    def one(self, *inputs: np.ndarray) -> Sequence[Any]:
        values, vectors, *_, info = lapack(f"d{self.driver}")(inputs[0], self.vectors, lower=self.is_lower)
        return (info, values, vectors)[: 2 + self.vectors]

    def of_complex(self, *inputs: Atom) -> Sequence[Atom]:
        return complex_forms.eigh(inputs[0], self.driver, self.is_lower, self.vectors)

    def prune(self, needed: Sequence[bool]) -> Pruned:
        if self.vectors and not needed[2]:
            return replace(self, vectors=False), (True,), (True, True, False)
        return None

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        op = replace(self, vectors=True)
        info, *factors = emit(op, *inputs)
        saved = emit(Factors(op), *inputs, *factors)
        return Sweep(inputs, active, (info, *saved)[: 2 + self.vectors], saved)

    def nearby(self, a: Atom, factors: Sequence[Atom], step: Atom, tolerance: float) -> Sequence[Atom]:
        w, v = factors
        _, values, vectors = emit(
            self, a + product(v, cast(splitting(w, tolerance), a.dtype), dagger(v)) * step
        )
        return values, vectors * as_row(_signs(vectors, v))

    def _turn(self, w: Atom, numerators: Atom) -> Atom:
        return times(numerators, _off_diagonal_inverse(as_row(w) - as_column(w), w, self.is_single))

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        assert tangents[0] is not None
        sweep = self.forward(inputs, [True])
        w, v = sweep.saved
        moved = contract(mirrored(tangents[0] if self.is_lower else dagger(tangents[0])), v)
        turn = self._turn(w, contract(dagger(v), moved))
        return sweep.outputs, (None, real(_column_products(v, moved)), contract(v, turn))[: 2 + self.vectors]

    @on_gradients
    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        w, v = sweep.saved
        left = cotangents[1] and v * as_row(cotangents[1])
        if self.vectors and cotangents[2] is not None:
            turn = self._turn(w, contract(dagger(v), cotangents[2]))
            left = contract(v, turn, left)
        assert left is not None
        share = folded(contract(left, dagger(v)))
        return (plus(totals[0], share if self.is_lower else dagger(share)),)

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        (a,) = inputs
        n = a.shape[-1]
        info, w = extra(lowering, a, (), INT), extra(lowering, a, (n,))
        v = overwritable(lowering, a, "overwritten by eigh")
        room = (26 + _BLOCK) * n + 2 * n * n * self.vectors
        outputs = [v, w, extra(lowering, a, (room,)), extra(lowering, a, (10 * n,), INT), info]
        if self.driver == "syevr":
            v = column_major(lowering, a.shape, "eigenvectors")
            outputs += [v, extra(lowering, a, (2 * n,), INT)]
        lowering.call(self, (), outputs, 9 * n**3, len(info.shape))
        return (info, w, v)[: 2 + self.vectors]


@dataclass(frozen=True)
class SVD(Stacked, Routine):
    """LAPACK's info, the falling singular values and, unless `job` is "N", u and vt.

    With job "A" these are square, and only their leading vectors have a derivative: see `completed`.
    """

    job: str = "S"
    is_single: bool = False  # as for `Eigh`
    label, library_threads_from = "gesdd", 1024

    @property
    def _count(self) -> int:
        return 2 if self.job == "N" else 4

    def infer(self, *inputs: Type) -> Sequence[Type]:
        *front, m, n = inputs[0].shape
        k = min(m, n)
        shapes = [(k,), (m, m), (n, n)] if self.job == "A" else [(k,), (m, k), (k, n)]
        dtypes = FLOAT, inputs[0].dtype, inputs[0].dtype
        factors = (Type((*front, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
        return (Type(tuple(front), INT), *factors)[: self._count]

    def one(self, *inputs: np.ndarray) -> Sequence[Any]:
        u, s, vt, info = lapack("dgesdd")(inputs[0], self.job != "N", self.job == "A")
        return (info, s, u, vt)[: self._count]

    def of_complex(self, *inputs: Atom) -> Sequence[Atom]:
        return complex_forms.svd(inputs[0], self.job)

    def prune(self, needed: Sequence[bool]) -> Pruned:
        if self.job != "N" and not any(needed[2:]):
            return replace(self, job="N"), (True,), (True, True, False, False)
        return None

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        op = replace(self, job="S") if self.job == "N" else self
        info, *factors = emit(op, *inputs)
        _, s, u, vt = outputs = info, *emit(Factors(op), *inputs, *factors)
        leading = slice(s.shape[-1])
        saved = s, block(u, columns=leading), dagger(block(vt, leading))
        return Sweep(inputs, active, outputs[: self._count], saved)

    def nearby(self, a: Atom, factors: Sequence[Atom], step: Atom, tolerance: float) -> Sequence[Atom]:
        s, u, vt = factors
        (m, n), leading = a.shape[-2:], slice(s.shape[-1])
        apart = cast(splitting(s, tolerance, m != n or a.is_complex), a.dtype)
        parting = product(block(u, columns=leading), apart, block(vt, leading))
        moved = a + parting * step
        _, values, left, right = emit(self, where(isfinite(moved), moved, 0))  # LAPACK may hang on an inf
        of_u, of_v = as_row(_signs(left, u)), as_row(_signs(dagger(right), dagger(vt)))
        # A pair turns together. It follows the shorter vector, which keeps its direction as its value passes 0.
        shared = block(of_v if m >= n else of_u, columns=leading)
        of_u, of_v = (
            concatenate([shared, block(x, columns=slice(s.shape[-1], None))], s.ndim) for x in (of_u, of_v)
        )
        return values, left * of_u, right * dagger(of_v)

    def _outside(self, basis: Atom, x: Atom, s: Atom) -> Maybe:
        """The part of x outside the span of `basis`, with its columns divided by s."""
        if basis.shape[-1] == basis.shape[-2]:
            return None
        reciprocals = Poles(self.is_single, at_zero=True)(as_row(1 / s), s)
        return times(x - contract(basis, contract(dagger(basis), x)), reciprocals)

    def _turns(self, s: Atom, first: Atom, second: Atom) -> tuple[Atom, Atom]:
        gaps = _off_diagonal_inverse(as_row(s) - as_column(s), s, self.is_single)
        sums = _off_diagonal_inverse(as_row(s) + as_column(s), s, self.is_single)
        if second.is_complex:  # the two vectors of a pair may also turn against each other
            sums = where(
                equal(offset(sums.shape), 0), Poles(self.is_single, at_zero=True)(as_row(0.5 / s), s), sums
            )
        return times(first, gaps * 0.5), times(second, sums * 0.5)

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        assert tangents[0] is not None
        sweep = self.forward(inputs, [True])
        s, u, v = sweep.saved
        moved = contract(tangents[0], v)
        slopes: list[Maybe] = [None, real(_column_products(u, moved))]
        if self.job != "N":
            p = contract(dagger(u), moved)
            together, apart = self._turns(s, p + dagger(p), p - dagger(p))
            du = plus(contract(u, together + apart), self._outside(u, moved, s))
            dv = plus(contract(v, together - apart), self._outside(v, contract(dagger(tangents[0]), u), s))
            slopes += [_widened(du, sweep.outputs[2]), dagger(_widened(dv, dagger(sweep.outputs[3])))]
        return sweep.outputs, slopes

    @on_gradients
    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        s, u, v = sweep.saved
        to_s, to_u, to_vt = (*cotangents[1:], None, None)[:3]
        if to_u is None and to_vt is None:
            assert to_s is not None
            return (contract(u * as_row(to_s), dagger(v), totals[0]),)
        leading = slice(s.shape[-1])
        to_u, to_v = to_u and block(to_u, columns=leading), to_vt and dagger(block(to_vt, leading))
        square = Type(s.shape + s.shape[-1:], u.dtype)
        p, q = (or_zeros(to and contract(dagger(x), to), square) for x, to in ((u, to_u), (v, to_v)))
        together, apart = self._turns(s, p + q, p - q)
        middle = plus(together + dagger(together) + (apart - dagger(apart)), to_s and on_diagonal(to_s))
        assert middle is not None
        total = contract(contract(u, middle, to_u and self._outside(u, to_u, s)), dagger(v), totals[0])
        right = to_v and self._outside(v, to_v, s)
        return (total if right is None else contract(u, dagger(right), total),)

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        (a,) = inputs
        m, n = a.shape[-2:]
        k = min(m, n)
        info, s = extra(lowering, a, (), INT), extra(lowering, a, (k,))
        shapes = [type.shape for type in self.infer(a.type)[2:]] or [(*info.shape, 1, 1)] * 2
        u, vt = (column_major(lowering, shape, "singular vectors") for shape in shapes)
        room = 10 * k + _BLOCK * (m + n) + (0 if self.job == "N" else 4 * k * k)
        work = extra(lowering, a, (room,)), extra(lowering, a, (8 * k,), INT)
        outputs = overwritable(lowering, a, "overwritten by the SVD"), s, u, vt, *work, info
        lowering.call(self, (), outputs, 20 * m * n * k, len(info.shape))
        return (info, s, u, vt)[: self._count]


def _widened(x: Maybe, like: Atom) -> Atom:
    """With as many columns as `like`; the new ones are 0."""
    assert x is not None
    return concatenate([x, or_zeros(None, block(like, columns=slice(x.shape[-1], None)).type)], x.ndim - 1)


@dataclass(frozen=True)
class Geqrf(Routine):
    label, library_threads_from = "geqrf", 4096


@dataclass(frozen=True)
class Orgqr(Routine):
    label = "orgqr"


@dataclass(frozen=True)
class QR(Stacked):
    """q, and r in the upper triangle of a square matrix, for a matrix that is not wide.

    If `complete`, q is square, and only its leading columns have a derivative: see `completed`.
    """

    complete: bool = False

    def infer(self, *inputs: Type) -> Sequence[Type]:
        *front, m, n = inputs[0].shape
        assert m >= n
        return tuple(
            Type((*front, *shape), inputs[0].dtype) for shape in ((m, m if self.complete else n), (n, n))
        )

    def one(self, *inputs: np.ndarray) -> Sequence[Any]:
        packed, scales, _, _ = lapack("dgeqrf")(inputs[0])
        m, n = packed.shape
        q, _, _ = lapack("dorgqr")(np.pad(packed, [(0, 0), (0, (m - n) * self.complete)]), scales)
        return q, packed[:n]

    def of_complex(self, *inputs: Atom) -> Sequence[Atom]:
        return complex_forms.qr(inputs[0], self.complete)

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        assert tangents[0] is not None
        whole, r = outputs = emit(self, *inputs)
        q = block(whole, columns=slice(r.shape[-1]))
        moved = swap(UPPER.transposed(r, swap(tangents[0])))
        inner = contract(dagger(q), moved)
        stretch = real_diagonal(upper_part(inner) + dagger(lower_part(inner, strict=True)))
        return outputs, (_widened(moved - contract(q, stretch), whole), contract(stretch, upper_part(r)))

    @on_gradients
    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        whole, r = sweep.outputs
        leading = slice(r.shape[-1])
        q, to_q = block(whole, columns=leading), cotangents[0] and block(cotangents[0], columns=leading)
        through_r = cotangents[1] and contract(upper_part(r), dagger(upper_part(cotangents[1])))
        inner = or_zeros(plus(through_r, to_q and -contract(dagger(to_q), q)), r.type)
        return (plus(totals[0], dagger(UPPER(r, dagger(contract(q, mirrored(inner), to_q))))),)

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        (a,) = inputs
        m, n = a.shape[-2:]
        q_type, r_type = self.infer(a.type)
        q, r = column_major(lowering, q_type.shape, "Q"), column_major(lowering, r_type.shape, "R")
        packed, batch = q.view(a.shape, lambda at: at), len(a.shape) - 2
        scales, work = extra(lowering, a, (n,)), extra(lowering, a, (_BLOCK * q.shape[-1],))
        lowering.assign(packed, a)
        lowering.call(Geqrf(), (), (packed, scales, work), 2 * m * n * n, batch)
        lowering.assign(r, q.view(r.shape, lambda at: at))
        lowering.call(Orgqr(), (scales,), (q, work), 2 * n * math.prod(q.shape[-2:]), batch)
        return q, r


@dataclass(frozen=True)
class Complement(Formula):
    """The second input, whose columns complete the orthonormal columns of the first to a basis."""

    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        return inputs[1]

    def formula(self, *inputs: Atom) -> Atom:
        return inputs[1]

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            "the vectors that complete a basis have no derivative, since any rotation of them would do.",
            "Call svd with full_matrices=False, or qr with mode='reduced'.",
        )

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        if out.shape[-1] > 1 or out.is_complex:
            self._refuse()
        return tangents[0] and -contract(inputs[0], contract(swap(tangents[0]), out))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        if out.shape[-1] > 1 or out.is_complex:
            self._refuse()
        return contract(-out, contract(swap(cotangent), inputs[0]), total)


def completed(basis: Atom, count: int, in_rows: bool = False) -> Atom:
    """A square basis from `SVD` or `QR`, with the derivative that its vectors from `count` on lack.

    It ends in a concatenation, so that a slice of the leading vectors does not depend on the others.
    """
    turn = swap if in_rows else lambda x: x
    leading, rest = (block(turn(basis), columns=part) for part in (slice(count), slice(count, None)))
    if not rest.size:
        return basis
    pieces = [turn(leading), turn(Complement()(leading, StopGradient()(rest)))]
    return concatenate(pieces, basis.ndim - (2 if in_rows else 1))


@dataclass(frozen=True)
class PseudoInverse(Formula):
    """The second input, which is the pseudo-inverse of the first, differentiated at a fixed rank.

    Unlike the derivatives of singular vectors, these are finite where singular values repeat.
    """

    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        return inputs[1]

    def formula(self, *inputs: Atom) -> Atom:
        return inputs[1]

    @staticmethod
    def _along(a: Atom, p: Atom, direction: Atom) -> Atom:
        if a.shape[-2] < a.shape[-1]:  # so that every square product has the shorter side
            return swap(PseudoInverse._along(swap(a), swap(p), swap(direction)))
        back = dagger(direction)
        left, right = back - product(back, a, p), product(back, dagger(p), p)
        return product(p, dagger(p), left) + (right - product(p, a, right)) - product(p, direction, p)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[0] and self._along(inputs[0], out, tangents[0])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, self._along(swap(inputs[0]), swap(out), cotangent))

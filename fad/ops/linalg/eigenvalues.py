"""The eigenvalues and eigenvectors of a general matrix, and the roots of a polynomial."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fad.ops.complex.parts import from_parts, real
from fad.ops.contract import contract, swap
from fad.ops.elementwise import cast, times, where
from fad.ops.formula import Formula, interpret_all
from fad.ops.linalg import square
from fad.ops.linalg.lapack import BLOCK, INFO, call, matrix, vector, workspace
from fad.ops.linalg.matrices import (
    INT,
    Stacked,
    as_column,
    as_row,
    block,
    diagonal,
    identity,
    offset,
    on_diagonal,
)
from fad.ops.movement import broadcast, or_zeros, plus
from fad.ops.notice import warn
from fad.ops.reduce import Cumulate, flip, reduce, shifted
from fad.ops.table import absolute, equal, not_equal
from fad.ops.window import concatenate
from fad.tape import FLOAT, Atom, Duals, Maybe, Primitive, Sweep, Type, emit, full
from fad.tape.dtypes import COMPLEX


def _paired(v: Atom, heights: Atom) -> Atom:
    """A conjugate pair of vectors comes as its real and its imaginary part, side by side."""
    last = v.ndim - 1
    following = concatenate([block(v, columns=slice(1, None)), block(v, columns=slice(1))], last)
    is_first, is_second = as_row(heights > 0), as_row(heights < 0)
    return from_parts(
        where(is_second, shifted(v, last, 0), v), where(is_first, following, where(is_second, -v, 0))
    )


@dataclass(frozen=True)
class Eig(Stacked):
    """LAPACK's info, the complex eigenvalues and, if `vectors`, the eigenvectors.

    The derivative of a vector is right up to a multiple of that vector, so the caller normalises it.
    """

    vectors: bool = True

    def infer(self, *inputs: Type) -> Sequence[Type]:
        shape = inputs[0].shape
        return (Type(shape[:-2], INT), Type(shape[:-1], COMPLEX), Type(shape, COMPLEX))[: 2 + self.vectors]

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return interpret_all(self.expand, *inputs)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        (a,) = inputs
        return super().expand(a) or self._of_real(a)

    def _arguments(self, a: Atom, *values: Type) -> list[Any]:
        n = a.shape[-1]
        side = n if self.vectors else 1
        vectors = matrix(1, 1, a.dtype), 1, matrix(side, side, a.dtype), side
        return [
            "N",
            "V" if self.vectors else "N",
            n,
            a,
            n,
            *values,
            *vectors,
            *workspace((4 + 2 * BLOCK) * n, a.dtype),
        ]

    def of_complex(self, *inputs: Atom) -> Sequence[Atom]:
        n = inputs[0].shape[-1]
        _, w, _, v, *_, info = call(
            "zgeev", *self._arguments(inputs[0], vector(n)), vector(2 * n, FLOAT), INFO
        )
        return (info, w, v)[: 2 + self.vectors]

    def _of_real(self, a: Atom) -> Sequence[Atom]:
        _, x, y, _, v, _, info = call("dgeev", *self._arguments(a, *[vector(a.shape[-1], FLOAT)] * 2), INFO)
        if not self.vectors:
            return info, from_parts(x, y)
        return info, from_parts(x, y), _paired(v, y)

    def prune(self, needed: Sequence[bool]) -> tuple[Primitive, Sequence[bool], Sequence[bool]] | None:
        return (
            (replace(self, vectors=False), (True,), (True, True, False))
            if self.vectors and not needed[2]
            else None
        )

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        _, w, v = outputs = emit(Eig(), *inputs)
        return Sweep(inputs, active, outputs[: 2 + self.vectors], _Basis(w, v))

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        assert tangents[0] is not None
        sweep = self.forward(inputs, [True])
        basis = sweep.saved
        inner = contract(basis.inverse, contract(cast(tangents[0], COMPLEX), basis.v))
        values = where(basis.is_defective, math.nan, diagonal(inner))
        vectors = where(as_row(basis.is_repeated), math.nan, contract(basis.v, times(inner, basis.gaps)))
        return sweep.outputs, (None, values, vectors)[: 2 + self.vectors]

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        basis, (to_w, to_v) = sweep.saved, (*cotangents[1:], None)[:2]
        fails = to_w and basis.is_defective & not_equal(to_w, 0)
        if to_v is not None:
            is_used = basis.is_repeated & reduce("maximum", not_equal(to_v, 0), [to_v.ndim - 2])
            fails = is_used if fails is None else fails | is_used
        assert fails is not None
        warn(
            "this derivative is NaN: it needs a defective eigenvalue, or the eigenvector of a repeated one.",
            "Use eigh for a Hermitian matrix, or a matrix function such as expm, logm or sqrtm.",
            where=fails,
        )
        inner = plus(to_w and on_diagonal(to_w), to_v and times(contract(swap(basis.v), to_v), basis.gaps))
        inner = where(as_row(fails), math.nan, or_zeros(inner, basis.v.type))
        share = contract(swap(basis.inverse), contract(inner, swap(basis.v)))
        return (plus(totals[0], share if sweep.inputs[0].is_complex else real(share)),)


@dataclass(frozen=True)
class GeneralisedEig(Stacked):
    """What `Eig` gives, for a pair of matrices. It has no derivative."""

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return Eig().infer(*inputs)

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return interpret_all(self.expand, *inputs)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        (a, b), n = inputs, inputs[0].shape[-1]
        before: tuple[Any, ...] = "N", "V", n, a, n, b, n, *[vector(n, a.dtype)] * (2 if a.is_complex else 3)
        after: tuple[Any, ...] = (
            matrix(1, 1, a.dtype),
            1,
            matrix(n, n, a.dtype),
            n,
            *workspace((8 + 2 * BLOCK) * n, a.dtype),
        )
        if a.is_complex:
            _, _, alpha, beta, _, v, *_, info = call("zggev", *before, *after, vector(8 * n, FLOAT), INFO)
            return info, alpha / beta, v
        _, _, x, y, beta, _, v, _, info = call("dggev", *before, *after, INFO)
        return info, from_parts(x / beta, y / beta), _paired(v, y)


@dataclass(frozen=True)
class GivenEig(Eig):
    """`Eig` of the first input, whose values and vectors are known: they are the other two."""

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return np.zeros(inputs[0].shape[:-2], INT), *inputs[1:]

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return full(Type(inputs[0].shape[:-2], INT), 0), *inputs[1:]

    def prune(self, needed: Sequence[bool]) -> None:
        return None

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        outputs = emit(self, *inputs)
        return Sweep(inputs, active, outputs, _Basis(*outputs[1:]))

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        return *super().vjp(sweep, cotangents, totals), *totals[1:]


class _Basis:
    """What both rules need of the eigenvectors."""

    def __init__(self, w: Atom, v: Atom) -> None:
        last, is_diagonal = v.ndim - 1, equal(offset(v.shape), 0)
        self.v, self.inverse = v, square.Solve()(v, *square.factors(v), identity(*v.type))
        differences = as_row(w) - as_column(w)
        self.gaps = where(is_diagonal | equal(differences, 0), 0, 1 / where(is_diagonal, 1, differences))
        nearest = reduce("minimum", where(is_diagonal, math.inf, absolute(differences)), [last])
        condition = reduce("maximum", absolute(self.inverse), [last])
        size = as_column(reduce("maximum", absolute(w), [last - 1]))
        # An eigenvalue is repeated if rounding could have moved it a noticeable part of the way to another.
        self.is_repeated = ~(nearest > size * condition * (1e5 * float(np.finfo(FLOAT).eps)))
        self.is_defective = self.is_repeated & ~(condition < 1e5)


@dataclass(frozen=True)
class Roots(Formula):
    """The second input, which holds simple roots of the polynomial with the first as its coefficients."""

    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        return inputs[1]

    def formula(self, *inputs: Atom) -> Atom:
        return inputs[1]

    @staticmethod
    def _slopes(p: Atom, roots: Atom) -> Atom:
        """Of each root by each coefficient."""
        last, count = roots.ndim, p.shape[-1]
        rising = shifted(
            Cumulate("multiply", last)(broadcast(as_column(roots), (*roots.shape, count))), last, 1
        )
        degrees = cast(offset((1, count)), FLOAT)
        derivative = reduce("add", shifted(rising, last, 0) * degrees * as_row(flip(p, last - 1)), [last])
        return -flip(rising, last) / as_column(derivative)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[0] and reduce(
            "add", times(as_row(tangents[0]), self._slopes(inputs[0], out)), [out.ndim]
        )

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(
            total, reduce("add", times(as_column(cotangent), self._slopes(inputs[0], out)), [out.ndim - 1])
        )

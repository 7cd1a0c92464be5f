"""Sylvester's equation, and the solutions that are differentiated through it: square roots and Riccati's.

None of the rules divides by a difference of eigenvalues, so all of them hold where those repeat.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fad.ops.complex.parts import as_complex, partwise, real
from fad.ops.contract import contract, swap
from fad.ops.elementwise import where
from fad.ops.formula import Formula
from fad.ops.linalg.lapack import BLOCK, INFO, call, matrix, vector, workspace
from fad.ops.linalg.matrices import (
    INT,
    as_column,
    as_row,
    block,
    dagger,
    diagonal,
    from_blocks,
    identity,
    product,
)
from fad.ops.linalg.square import Solve, factors
from fad.ops.movement import StopGradient, or_zeros, plus, reshape
from fad.ops.notice import warn
from fad.ops.reduce import reduce
from fad.ops.table import absolute, equal, isfinite, not_equal, sqrt
from fad.ops.window import along, concatenate, window
from fad.tape import FLOAT, Atom, Maybe, Type, full


def schur(a: Atom) -> tuple[Atom, Atom]:
    """The complex, upper triangular t and the unitary u of a = u @ t @ u.conj().T, without derivatives."""
    n, fixed = a.shape[-1], as_complex(StopGradient()(a))
    is_finite = as_column(as_column(reduce("minimum", isfinite(fixed), [a.ndim - 2, a.ndim - 1])))
    work = *workspace((2 + 2 * BLOCK) * n), vector(n, FLOAT), vector(n, INT)
    t, _, _, u, *_, info = call(
        "zgees", "V", "N", 0, n, where(is_finite, fixed, 0), n, INFO, vector(n), matrix(n, n), n, *work, INFO
    )
    return where(is_finite & as_column(as_column(equal(info, 0))), t, math.nan), u


def _triangular_sylvester(a: Atom, b: Atom, q: Atom) -> Atom:
    m, n = q.shape[-2:]
    *_, x, scale, _ = call("ztrsyl", "N", "N", 1, m, n, a, m, b, n, q, m, matrix(1, 1, FLOAT), INFO)
    return partwise(lambda part: part / scale, x)


@dataclass(frozen=True)
class Sylvester(Formula):
    """The x with a @ x + x @ b = q, from those three and the Schur factors of a and of b. All are complex."""

    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        return inputs[2]

    def formula(self, *inputs: Atom) -> Atom:
        _, _, q, s, u, t, v = inputs
        return product(u, _triangular_sylvester(s, t, product(dagger(u), q, v)), dagger(v))

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        da, db, dq = tangents[:3]
        right = plus(plus(dq, da and -contract(da, out)), db and -contract(out, db))
        return self(*inputs[:2], or_zeros(right, out.type), *inputs[3:])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        a, b, _, s, u, t, v = inputs
        y = swap(self(b, a, swap(cotangent), t, v, s, u))
        if i == 2:
            return plus(total, y)
        return contract(swap(out), -y, total) if i else contract(-y, swap(out), total)


def sylvester(a: Atom, b: Atom, q: Atom) -> Atom:
    """For operands of one dtype, with the same leading axes."""
    x = Sylvester()(*map(as_complex, (a, b, q)), *schur(a), *schur(b)) if q.size else q
    return x if q.is_complex else real(x)


def solved(a: Atom, b: Atom) -> Atom:
    """Unchecked."""
    return Solve()(a, *factors(a), b)


def stein(a: Atom, b: Atom, q: Atom) -> Atom:
    """The x with x - a @ x @ b = q, by Cayley's transform. Neither matrix may have the eigenvalue -1."""
    left, right = (solved(m + identity(*m.type), identity(*m.type)) for m in (a, b))
    return sylvester(left * 2 - identity(*a.type), right * 2 - identity(*b.type), product(left, q, right) * 2)


def triangular_root(t: Atom) -> Atom:
    """The principal square root of upper triangular matrices, by halves."""
    *front, n, _ = t.shape
    if n == 1:
        return sqrt(t)
    if n % 2:
        last, zeros = block(t, slice(n - 1, None), slice(n - 1, None)), full(Type((*front, n, 1), t.dtype), 0)
        return block(triangular_root(from_blocks([[t, zeros], [swap(zeros), last]])), slice(n), slice(n))
    first, second = slice(n // 2), slice(n // 2, None)
    roots = triangular_root(
        concatenate([reshape(block(t, k, k), (1, *front, n // 2, n // 2)) for k in (first, second)])
    )
    top, bottom = (
        reshape(window(roots, along(roots.shape, 0, range(k, k + 1))), roots.shape[1:]) for k in range(2)
    )
    corner = _triangular_sylvester(top, bottom, block(t, first, second))
    has_none = equal(as_column(diagonal(top)) + as_row(diagonal(bottom)), 0) & not_equal(corner, 0)
    return from_blocks([[top, where(has_none, math.nan, corner)], [full(top.type, 0), bottom]])


@dataclass(frozen=True)
class SquareRoot(Formula):
    """A square root of the first input, from the root's own Schur factors."""

    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        return inputs[0]

    def formula(self, *inputs: Atom) -> Atom:
        _, t, u = inputs
        return product(u, t, dagger(u))

    @staticmethod
    def _along(direction: Atom, root: Atom, t: Atom, u: Atom) -> Atom:
        sizes, last = absolute(diagonal(t)), t.ndim - 2
        warn(
            "this derivative cannot be trusted: the square root of a singular matrix has none in most directions.",
            "Add a small multiple of the identity to the matrix.",
            where=reduce("minimum", sizes, [last]) <= reduce("maximum", sizes, [last]) * 2e-8,
        )
        return Sylvester()(root, root, direction, t, u, t, u)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[0] and self._along(tangents[0], out, *inputs[1:])

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, swap(self._along(swap(cotangent), out, *inputs[1:])))


@dataclass(frozen=True)
class Riccati(Formula):
    """Takes h, a, g, q and x, and gives x, which solves one of these. In control theory h is a.conj().T.

    h @ x + x @ a - x @ g @ x + q = 0, or if `is_discrete`, h @ x @ inv(1 + g @ x) @ a + q = x.
    """

    is_discrete: bool
    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        return inputs[4]

    def formula(self, *inputs: Atom) -> Atom:
        return inputs[4]

    def _closed_loops(self, inputs: Sequence[Atom], x: Atom) -> tuple[Atom, Atom, Atom, Atom]:
        """Those of h and of a, and the factors that a change of g has on its left and on its right."""
        h, a, g = inputs[:3]
        if not self.is_discrete:
            return h - contract(x, g), a - contract(g, x), x, x
        one = identity(*x.type)
        left, right = swap(solved(swap(one + contract(x, g)), swap(h))), solved(one + contract(g, x), a)
        return left, right, contract(left, x), contract(x, right)

    def _response(self, left: Atom, right: Atom, change: Atom) -> Atom:
        """Of the solution, to a change of q."""
        return stein(left, right, change) if self.is_discrete else sylvester(left, right, -change)

    def improved(self, h: Atom, a: Atom, g: Atom, q: Atom, x: Atom) -> tuple[Atom, Atom]:
        """x after a step of Newton's method, and that step."""
        left, right, _, after = self._closed_loops((h, a, g), x)
        residual = contract(h, after, q) + (-x if self.is_discrete else contract(x, right))
        step = self._response(left, right, residual)
        return x + step, step

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        (dh, da, dg, dq, _), (left, right, before, after) = tangents, self._closed_loops(inputs, out)
        for term in (
            dh and contract(dh, after),
            da and contract(before, da),
            dg and -product(before, dg, after),
        ):
            dq = plus(dq, term)
        return dq and self._response(left, right, dq)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        left, right, before, after = map(swap, self._closed_loops(inputs, out))
        y = self._response(left, right, cotangent)
        return plus(total, (contract(y, after), contract(before, y), -product(before, y, after), y)[i])

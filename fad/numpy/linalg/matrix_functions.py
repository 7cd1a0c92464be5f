"""The square root and the logarithm of a matrix, and the stabilising solution of a Riccati equation."""

from __future__ import annotations

import numpy as np

from fad import ops
from fad.errors import LinAlgError
from fad.ops import table
from fad.ops.complex.parts import as_complex, from_parts, parts, scaled
from fad.ops.contract import contract
from fad.ops.linalg.equations import Riccati, SquareRoot, schur, solved, triangular_root
from fad.ops.linalg.matrices import block, dagger, diagonal, from_blocks, identity, offset
from fad.ops.linalg.orthogonal import QR
from fad.ops.linalg.triangular import UPPER
from fad.ops.movement import StopGradient
from fad.tape import FLOAT, Atom, Type, constant, emit, full
from fad.trace.trace import require
from fad.transforms.control.loop import Trips, loop

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_REACH = 0.3  # the distance from the identity up to which that rule gives the logarithm to rounding
_MOST_STEPS = 100


def _norm(a: Atom) -> Atom:
    """The 1-norm, with the matrices' axes kept."""
    sums = ops.reduce("add", table.absolute(a), [a.ndim - 2])
    return ops.reshape(ops.reduce("maximum", sums, [a.ndim - 2]), (*a.shape[:-2], 1, 1))


def schur_form(a: Atom, is_real: bool) -> tuple[Atom, Atom]:
    """A real matrix's real eigenvalues are made exactly real, which puts negative ones above the cut."""
    t, u = schur(a)
    if not is_real:
        return t, u
    x, y = parts(t)
    is_noise = table.absolute(y) <= table.minimum(
        _norm(t) * (a.shape[-1] * 2.0**-46), table.absolute(x) * 2.0**-10
    )
    return from_parts(x, ops.where(table.equal(offset(t.shape), 0) & is_noise, 0, y)), u


def square_root(a: Atom, is_real: bool) -> Atom:
    """The principal one, which is complex."""
    t, u = schur_form(a, is_real)
    return SquareRoot()(as_complex(a), triangular_root(t), u)


def logarithm(a: Atom) -> Atom:
    """By square roots until a Padé approximant holds (Kenney and Laub, 1989). It is complex."""
    one = identity(*as_complex(a).type)

    def is_far(x: Atom, count: Atom) -> Atom:
        return ops.reduce("maximum", _norm(x - one) > _REACH) & (count < _MOST_STEPS)

    def take_root(carry: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        root, count = square_root(carry[1], not a.is_complex), carry[2] + 1
        return [is_far(root, count), root, count], []

    def add_term(carry: list[Atom], rule: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        return [carry[0] + scaled(solved(one + scaled(x, rule[0]), x), rule[1])], []

    none = full(Type((), FLOAT), 0)
    (_, near, count), _ = loop(take_root, [is_far(as_complex(a), none), as_complex(a), none], [], Trips.WHILE)
    x = near - one
    rule = [constant((_NODES + 1) / 2), constant(_WEIGHTS / 2)]
    (total,), _ = loop(add_term, [full(x.type, 0)], rule, len(_NODES))
    return scaled(total, table.exp2(count))


def eigenvalues_of(a: Atom) -> Atom:
    """As the functions above see them."""
    return diagonal(schur_form(a, not a.is_complex)[0])


def _sign(h: Atom) -> Atom:
    """The matrix sign function, by Newton's method with scaling (Roberts, 1971)."""

    def step(carry: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        _go, z, count = carry
        inverse = solved(z, identity(*z.type))
        scale = table.sqrt(_norm(inverse) / _norm(z))
        new = scaled(z, scale * 0.5) + scaled(inverse, 0.5 / scale)
        moves = ops.reduce("maximum", _norm(new - z) > _norm(new) * 1e-9)
        return [moves & (count < _MOST_STEPS), new, count + 1], []

    return loop(step, [constant(True), h, full(Type((), FLOAT), 0)], [], Trips.WHILE)[0][1]


def riccati(a: Atom, g: Atom, q: Atom, is_discrete: bool) -> Atom:
    """The graph of the solution is the stable subspace of the Hamiltonian. Newton's method then polishes it."""
    op, operands = Riccati(is_discrete), (dagger(a), a, g, q)
    h, a, g, q = map(StopGradient(), operands)
    ratio = _norm(q) / _norm(g)
    scale = ops.where((ratio > 0) & table.isfinite(ratio), table.sqrt(ratio), 1)
    upper, lower, n = scaled(g, scale), scaled(q, 1 / scale), a.shape[-1]
    if is_discrete:  # Cayley's transform of the symplectic pencil
        one = identity(*a.type)
        plus, minus = (from_blocks([[a + one * s, upper * s], [-lower, one + h * s]]) for s in (1, -1))
        hamiltonian = solved(plus, minus)
    else:
        hamiltonian = from_blocks([[a, -upper], [-lower, -h]])
    projector = _sign(hamiltonian) + identity(*hamiltonian.type)
    basis, triangle = emit(QR(), block(projector, columns=slice(n, None)))
    x = scaled(UPPER(triangle, contract(dagger(basis), block(projector, columns=slice(n)))), -scale)
    x, step = op.improved(h, a, g, q, x)
    require(
        _norm(step) <= _norm(x) * 1e-4 + scale * 1e-12,
        lambda _: LinAlgError("Failed to find a finite, stabilising solution of the Riccati equation."),
    )
    x = op(*operands, x)
    return scaled(x + dagger(x), 0.5)

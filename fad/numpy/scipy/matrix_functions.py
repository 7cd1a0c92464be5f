"""scipy.linalg's eigenvalues of general matrices, matrix functions and matrix equations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from fad import ops
from fad.errors import ArgumentError, DTypeError, LinAlgError, ShapeError
from fad.numpy.linalg import solvers
from fad.numpy.linalg.eigenvalues import eigensystem, generalised_eigensystem, real_if_all_are
from fad.numpy.linalg.exponential import exponential
from fad.numpy.linalg.matrix_functions import eigenvalues_of, logarithm, riccati, square_root
from fad.numpy.linalg.solvers import in_common, matrices, rounded, solved
from fad.numpy.protocol.core import as_array, common_shape, doubles
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.complex.parts import conj, imag, real, scaled
from fad.ops.linalg.equations import stein, sylvester
from fad.ops.linalg.matrices import dagger, identity, product
from fad.tape import Atom
from fad.trace.lifting import Array, atom, wrap
from fad.trace.trace import assume, require


def _implements(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return implements(*functions, ordered=False, takes_complex=True)


def _finite(a: Array, is_square: bool = True) -> Atom:
    x = matrices(np.atleast_2d(as_array(a)), is_square)
    require(table.isfinite(x), lambda _: ArgumentError("array must not contain infs or NaNs."))
    return x


def _stacked(*operands: Atom) -> list[Atom]:
    """In one dtype, and with the same leading axes."""
    front = common_shape(*(x.shape[:-2] for x in operands))
    return [ops.broadcast(x, front + x.shape[-2:]) for x in in_common(*operands)]


@_implements(scipy.linalg.eig)
def eig(
    a: Array, b: Array = None, *, right: bool = True, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    x, *other = in_common(*((_finite if check_finite else matrices)(y) for y in (a, b) if y is not None))
    if other and (other[0].shape != x.shape or x.ndim > 2):
        raise ShapeError(f"a and b must be matrices of one shape, not {x.shape} and {other[0].shape}.")
    w, v = generalised_eigensystem(x, *other) if other and x.size else eigensystem(x)
    like = [a] if b is None else [a, b]
    if not right:
        return rounded(w, *like)
    return rounded(w, *like), rounded(v if x.is_complex else real_if_all_are(w, v)[0], *like)


@_implements(scipy.linalg.eigvals)
def eigvals(a: Array, b: Array = None, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return eig(a, b, right=False, check_finite=check_finite)


# ---- Functions. That of a real matrix is real unless an eigenvalue is negative.


def _as_real_as(a: Atom, result: Atom, keeps_pairs: bool = False) -> Atom:
    """SciPy's dtype, under a guard. Inside a compiled loop the result of a real matrix has to be real."""
    if a.is_complex:
        return result
    w = eigenvalues_of(a)
    is_negative = table.equal(imag(w), 0) & (real(w) < 0)
    if w.depth > 0:
        rounding = ops.reduce("maximum", table.absolute(w)) * (a.shape[-1] * 2.0**-50)
        advice = "Inside a compiled loop or fad.vmap, convert the matrix with .astype(complex) first."
        fault = lambda _: DTypeError(
            "this real matrix has a negative eigenvalue, so the result is complex.", advice
        )
        require(~(is_negative & (real(w) < -rounding)), fault)
        return real(result)
    is_complex = is_negative | table.not_equal(imag(w), 0) if keeps_pairs else is_negative
    return result if assume(ops.reduce("maximum", is_complex), "a dtype") else real(result)


def _regular_logarithm(a: Atom) -> Atom:
    fault = lambda _: LinAlgError(
        "a singular matrix has no logarithm, and fad takes no fractional power of one."
    )
    require(table.not_equal(eigenvalues_of(a), 0), fault)
    return logarithm(a)


@_implements(scipy.linalg.sqrtm)
def sqrtm(A: Array) -> Atom:
    a = matrices(np.atleast_2d(as_array(A)))
    return rounded(_as_real_as(a, square_root(a, not a.is_complex)) if a.size else a, A)


@_implements(scipy.linalg.logm)
def logm(A: Array) -> Atom:
    a = _finite(A)
    return _as_real_as(a, _regular_logarithm(a)) if a.size else a


@_implements(scipy.linalg.fractional_matrix_power)
def fractional_matrix_power(A: Array, t: Array) -> Array:
    a, exponent = _finite(A), doubles(t)
    if exponent.shape:
        raise ShapeError(f"the exponent must be one number, not an array of shape {exponent.shape}.")
    if atom(t).dtype.kind in "iu" or (exponent.fill is not None and exponent.fill.is_integer()) or not a.size:
        return solvers.matrix_power(A, int(t))
    if exponent.fill == 0.5:
        return _as_real_as(a, square_root(a, not a.is_complex), keeps_pairs=True)
    return _as_real_as(a, exponential(scaled(_regular_logarithm(a), exponent)), keeps_pairs=True)


@_implements(scipy.linalg.polar)
def polar(a: Array, side: str = "right") -> tuple[Atom, Atom]:
    if side not in ("right", "left"):
        raise ArgumentError(f"side must be 'right' or 'left', not {side!r}.")
    x = _finite(a, is_square=False)
    u, _, vt = solvers.singular_system(x, with_phases=False)
    unitary = product(u, vt)
    positive = product(dagger(unitary), x) if side == "right" else product(x, dagger(unitary))
    return rounded(unitary, a), rounded(scaled(positive + dagger(positive), 0.5), a)


# ---- Equations


def _check_fit(a: Atom, b: Atom, q: Atom) -> None:
    if q.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise ShapeError(
            f"matrices of shapes {a.shape} and {b.shape} do not fit a right-hand side of {q.shape}."
        )


@_implements(scipy.linalg.solve_sylvester)
def solve_sylvester(a: Array, b: Array, q: Array) -> Atom:
    operands = _stacked(_finite(a), _finite(b), matrices(q, False))
    _check_fit(*operands)
    return rounded(sylvester(*operands), a, b, q)


@_implements(scipy.linalg.solve_continuous_lyapunov)
def solve_continuous_lyapunov(a: Array, q: Array) -> Atom:
    x, right = _stacked(_finite(a), _finite(q))
    _check_fit(x, x, right)
    return rounded(sylvester(x, dagger(x), right), a, q)


@_implements(scipy.linalg.solve_discrete_lyapunov)
def solve_discrete_lyapunov(a: Array, q: Array, method: str | None = None) -> Atom:
    x, right = _stacked(_finite(a), _finite(q))
    _check_fit(x, x, right)
    *front, n, _ = x.shape
    method = method.lower() if method else "direct" if n < 10 else "bilinear"
    if method == "bilinear":
        solvers.inverted(x + identity(*x.type))  # for its check
        return stein(x, dagger(x), right)
    if method != "direct":
        raise ArgumentError(f"method must be 'direct' or 'bilinear', not {method!r}.")
    pairs = ops.reshape(x, (*front, n, 1, n, 1)) * ops.reshape(conj(x), (*front, 1, n, 1, n))
    system = ops.reshape(pairs, (*front, n * n, n * n))
    column = wrap(ops.reshape(right, (*front, n * n, 1)))
    return ops.reshape(solved(identity(*system.type) - system, column), right.shape)


def _require_hermitian(x: Atom, name: str) -> None:
    size = lambda y: ops.reduce("maximum", ops.reduce("add", table.absolute(y), [y.ndim - 2]), [y.ndim - 2])
    fault = lambda _: ArgumentError(f"Matrix {name} should be symmetric/hermitian.")
    require(size(x - dagger(x)) <= size(x) * (100 * 2.0**-52), fault)


def _riccati_solver(is_discrete: bool) -> Any:
    def solve(
        a: Array, b: Array, q: Array, r: Array, e: Array = None, s: Array = None, balanced: bool = True
    ) -> Atom:
        named = {"a": a, "b": b, "q": q, "r": r, "e": e, "s": s}
        given = {name: _finite(x, name not in "bs") for name, x in named.items() if x is not None}
        m = dict(zip(given, _stacked(*given.values()), strict=True))
        states, controls = m["b"].shape[-2:]
        for name, x in m.items():
            if x.shape[-2:] != (controls if name == "r" else states, controls if name in "brs" else states):
                raise ShapeError(f"{name} of shape {x.shape} does not fit b of shape {m['b'].shape}.")
            if name in "qr":
                _require_hermitian(x, name)
        if e is not None:
            m["a"], m["b"] = (solved(m["e"], wrap(m[name])) for name in "ab")
        if s is not None:
            coupling = solved(m["r"], wrap(dagger(m["s"])))
            m["a"], m["q"] = m["a"] - product(m["b"], coupling), m["q"] - product(m["s"], coupling)
        x = riccati(m["a"], product(m["b"], solved(m["r"], wrap(dagger(m["b"])))), m["q"], is_discrete)
        return x if e is None else solved(dagger(m["e"]), wrap(dagger(solved(dagger(m["e"]), wrap(x)))))

    return solve


_implements(scipy.linalg.solve_continuous_are)(_riccati_solver(is_discrete=False))
_implements(scipy.linalg.solve_discrete_are)(_riccati_solver(is_discrete=True))

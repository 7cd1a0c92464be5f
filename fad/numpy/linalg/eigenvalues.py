"""numpy.linalg's eig and eigvals, and np.roots. NumPy's results are real if they can be, so that gets a guard."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, LinAlgError, UnsupportedError
from fad.numpy.linalg.solvers import NAMED, in_common, matrices, rounded
from fad.numpy.protocol.core import as_inexact
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.complex.parts import as_complex, imag, real, scaled
from fad.ops.complex.table import squared_modulus
from fad.ops.linalg import square
from fad.ops.linalg.eigenvalues import Eig, GeneralisedEig, GivenEig, Roots
from fad.ops.linalg.matrices import as_row, diagonal
from fad.ops.linalg.phases import phased, turning
from fad.ops.movement import StopGradient
from fad.tape import Atom, emit
from fad.trace.lifting import Array, atom, wrap
from fad.trace.trace import assume, require


def eigensystem(a: Atom) -> tuple[Atom, Atom]:
    """Complex values and vectors. Each vector has length 1, and its largest element is real."""
    is_finite = table.isfinite(a)
    require(is_finite, lambda _: LinAlgError("Array must not contain infs or NaNs."))
    info, w, v = emit(Eig(), ops.where(is_finite, a, 0))
    require(table.equal(info, 0), lambda _: LinAlgError("Eigenvalues did not converge."))
    if not a.size:
        return w, v
    sizes = wrap(ops.where(table.equal(imag(v), 0), table.absolute(real(v)), 0))
    largest = atom(np.take_along_axis(wrap(v), np.argmax(sizes, -2, keepdims=True), -2))
    length = as_row(table.sqrt(ops.reduce("add", squared_modulus(v), [a.ndim - 2])))
    return w, scaled(v, StopGradient()(length) / length) * turning(largest)


def generalised_eigensystem(a: Atom, b: Atom) -> tuple[Atom, Atom]:
    """Of a @ v = w * b @ v, in LAPACK's order and with its signs. The derivatives are those of inv(b) @ a."""
    both, pivots = square.factors(b)
    fault = lambda _: UnsupportedError(
        "fad has no generalised eigenvalues for a singular second matrix, since some are infinite.",
        "Eliminate the unknowns that it does not act on.",
    )
    require(table.not_equal(diagonal(both), 0), fault)
    info, w, v = emit(GeneralisedEig(), *map(StopGradient(), (a, b)))
    require(table.equal(info, 0), lambda _: LinAlgError("Eigenvalues did not converge."))
    quotient = square.Solve()(b, both, pivots, a)
    w, v = emit(GivenEig(), quotient, w, v)[1:]
    length = as_row(table.sqrt(ops.reduce("add", squared_modulus(v), [a.ndim - 2])))
    # LAPACK keeps no element of a complex vector real, which is as if it kept a zero so.
    is_real = as_row(table.equal(imag(w), 0)) & (not a.is_complex)
    return w, phased(scaled(v, 1 / length), ops.cast(is_real, v.dtype), quotient)


def real_if_all_are(w: Atom, *results: Atom) -> Sequence[Atom]:
    """For a real matrix's eigenvalues. Inside a compiled loop a dtype cannot follow them, and stays complex."""
    are_real = ops.reduce("minimum", table.equal(imag(w), 0))
    return [*map(real, results)] if are_real.depth <= 0 and assume(are_real, "a dtype") else results


@functools.cache
def _may_be_real() -> bool:
    return np.linalg.eigvals(np.eye(1)).dtype.kind == "f"


@implements(np.linalg.eig)
def eig(a: Array) -> Any:
    w, v = eigensystem(matrices(a))
    results = real_if_all_are(w, w, v) if _may_be_real() and not atom(a).is_complex else (w, v)
    return NAMED.EigResult(*(rounded(x, a) for x in results))


@implements(np.linalg.eigvals)
def eigvals(a: Array) -> Any:
    return eig(a)[0]


@implements(np.roots)
def roots(p: Array) -> Atom:
    """The zeros at the ends count as NumPy counts them, but the roots have derivatives by those too."""
    given = as_inexact(np.atleast_1d(as_inexact(p)))
    if given.ndim != 1:
        raise ArgumentError(f"np.roots needs a vector of coefficients, not an array of shape {given.shape}.")
    (coefficients,) = in_common(given.atom)
    is_present = table.not_equal(coefficients, 0)
    present: Array = wrap(is_present)
    if is_present.depth > 0 and given.size:
        advice = "Inside a compiled loop or fad.vmap, the number of roots cannot change."
        require(atom(present[0]), lambda _: ArgumentError("the first coefficient is zero.", advice))
        first, last = 0, given.size
    elif given.size and assume(ops.reduce("maximum", is_present), "the number of roots"):
        first, after = (int(np.argmax(present[::way])) for way in (1, -1))
        last = given.size - after
    else:
        return atom(np.zeros(0))
    fixed: Array = wrap(StopGradient()(coefficients))
    core = fixed[first:last]
    n = len(core) - 1
    companion = np.concatenate([-core[None, 1:] / core[0], np.eye(n, k=-1)[1:]])[:n]
    w = ops.concatenate([eigensystem(atom(companion))[0], atom(np.zeros(given.size - last, complex))])
    found = Roots()(as_complex(coefficients), w)
    is_real = not coefficients.is_complex and (_may_be_real() or np.roots([1.0, 1.0]).dtype.kind == "f")
    return rounded(real_if_all_are(w, found)[0] if is_real else found, given)

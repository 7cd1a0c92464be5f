"""The phases of complex eigenvectors and singular vectors.

Each such vector may be turned by any phase, and the rules of the factorisations pick whatever is simplest. LAPACK
makes one element real, so the derivative of that choice is added afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fad.ops.annotations import Annotated
from fad.ops.complex.parts import from_parts, imag, parts
from fad.ops.elementwise import where
from fad.ops.linalg.matrices import as_column
from fad.ops.movement import Rowwise, StopGradient, plus
from fad.ops.notice import warn
from fad.ops.reduce import reduce
from fad.ops.table import absolute, arctan2, exp
from fad.tape import Atom, Maybe, full

_FAINT = 1e-5  # the phase of a smaller element would cost the derivative of any function too many digits


def turning(elements: Atom) -> Atom:
    """1, with the derivative of the factor that keeps the phase of these elements as it is."""
    angle = arctan2(*parts(elements)[::-1])
    return exp(from_parts(full(angle.type, 0), StopGradient()(angle) - angle))


@dataclass(frozen=True)
class _Loose(Annotated, Rowwise):
    """A factor of 1 for each vector. It stands for an unknown phase where the second input is true."""

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[0]

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        size = as_column(reduce("maximum", absolute(cotangent), [out.ndim - 1]))
        warn(
            "this derivative cannot be trusted: the function depends on the phase of an eigenvector or a singular "
            "vector, which LAPACK takes from an element that is zero or nearly so, or leaves to chance.",
            "Use only what does not depend on the phase, such as abs(v) or np.outer(v, v.conj()).",
            where=inputs[1] & (absolute(imag(cotangent)) > size * 1e-6 + 1e-12),
        )
        return plus(total, cotangent)


def kept_real(elements: Atom) -> Atom:
    """The factors for a stack of rows, which hold the element of each vector that LAPACK keeps real."""
    is_faint = absolute(elements) < _FAINT
    return _Loose()(turning(where(is_faint, 1, elements)), is_faint)

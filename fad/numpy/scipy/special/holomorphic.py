"""Faddeeva's function and its relatives, among them the error functions, and gamma, of complex numbers."""

from __future__ import annotations

import functools
import math
from typing import Any

from fad.numpy.scipy.special.registry import define_ufuncs, in_double_precision
from fad.ops import special, where
from fad.ops.complex.parts import as_complex, from_parts, imag, partwise, real
from fad.ops.elementwise import COMPLEX_FORMS, Elementwise, Partial, times
from fad.ops.formula import polynomial
from fad.ops.library import call, complex_form, expanded_row, library_row
from fad.ops.special import ROOT_2, ROOT_PI
from fad.ops.table import absolute, exp
from fad.tape import Atom


def _differentiated(order: int, z: Atom, w: Atom, source: complex) -> Atom:
    """A derivative of a solution of w' = source - 2 z w."""
    before, w = w, source - 2 * times(w, z)
    for n in range(1, order):
        before, w = w, -2 * (times(w, z) + n * before)
    return w


def _profile_derivative(order: int, place: Atom, width: Atom) -> Atom:
    """Of wofz(place / width) / width by the place. Far out, the recurrence would cancel, and a series takes over."""
    scale = real(width)
    z = partwise(lambda x: x / scale, place)
    scaled = lambda w: partwise(lambda x: x / scale ** (order + 1), w)
    near = scaled(_differentiated(order, z, call("wofz", z, kinds="D"), 2j / ROOT_PI))
    terms = [(-1) ** order * math.factorial(2 * k + order) / (math.factorial(k) * 4**k) for k in range(32)]
    inverse = 1 / place
    series = polynomial((scale * inverse) ** 2, terms) * inverse ** (order + 1) * (1j / ROOT_PI)
    # The series lacks a bell, which counts once along the real axis and twice below it.
    bell = scaled(_differentiated(order, z, exp(-(z * z)), 0))
    return where(
        absolute(z) < 6.5, near, series + where(imag(z) < 1, where(imag(z) > -1, bell, bell + bell), 0)
    )


@functools.cache
def _profile_slope(order: int) -> Elementwise:
    """The profile obeys the heat equation, which gives its derivative by the width."""
    return expanded_row(
        f"faddeeva{order}",
        functools.partial(_profile_derivative, order),
        lambda y, place, width: _profile_slope(order + 1)(place, width),
        lambda y, place, width: times(_profile_slope(order + 2)(place, width), width * 0.5),
        takes_complex=True,
    )


def _wofz_slope(z: Atom) -> Atom:
    return _profile_slope(1)(as_complex(z), 1)


def _voigt_slope(order: int, x: Atom, sigma: Atom, gamma: Atom) -> Atom:
    return partwise(lambda part: part / ROOT_PI, _profile_slope(order)(from_parts(x, gamma), sigma * ROOT_2))


define_ufuncs(
    wofz=complex_form("wofz", "D", [lambda y, z: _wofz_slope(z)]),
    voigt_profile=library_row(
        "voigt_profile",
        lambda y, *x: real(_voigt_slope(1, *x)),
        lambda y, *x: times(real(_voigt_slope(2, *x)), x[1]),
        lambda y, *x: -imag(_voigt_slope(1, *x)),
    ),
    dawsn=library_row(
        "dawsn",
        lambda y, x: 1 - 2 * (x * y) if x.is_complex else ROOT_PI / 2 * imag(_wofz_slope(x)),
        complex_kinds="D",
    ),
    erfi=library_row("erfi", lambda y, x: 2 / ROOT_PI * exp(x * x), complex_kinds="D"),
)


def _extend(real_row: Elementwise, name: str, slope: Partial | None = None) -> None:
    """Gives a complex form to a row that has both precisions."""
    form = complex_form(name, "D", [slope] if slope else real_row.partials)
    COMPLEX_FORMS[real_row.label] = in_double_precision(form)


_extend(special.erf, "erf")
_extend(special.erfc, "erfc")
_extend(special.erfcx, "erfcx", lambda y, z: 1j * _wofz_slope(1j * z))
_extend(special.gamma, "gamma")
_extend(special.digamma, "psi")
complex_loggamma: Any = in_double_precision(complex_form("loggamma", "D", [lambda y, z: special.digamma(z)]))

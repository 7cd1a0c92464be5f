"""Elliptic integrals and Jacobi's functions. Their derivatives are Carlson's R_D, which does not cancel at m = 0."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from fad.numpy.scipy.special.registry import define_ufuncs
from fad.ops import where
from fad.ops.elementwise import times
from fad.ops.library import library_row
from fad.ops.table import cos, rint, sin, sqrt
from fad.tape import Atom, full
from fad.transforms.control.loop import loop
from fad.transforms.smooth import Smooth

# ---- Carlson's symmetric integrals

_DUPLICATIONS = 18  # 9 bring any arguments within a small factor, and each further one gains 6 bits


def _duplicated(term: Callable[..., Atom], *arguments: Atom) -> Atom:
    """R_J(x, y, z, p) by the duplication theorem, or R_D(x, y, z), in which z stands for p."""

    def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        total, weight, *values = carry
        x, y, z, *_ = roots = [sqrt(value) for value in values]
        shift = x * (y + z) + y * z
        total = total + weight * term(values[-1] + shift, *roots)
        return [total, weight / 4, *((value + shift) / 4 for value in values)], []

    start = [full(arguments[0].type, 0), full(arguments[0].type._replace(shape=()), 1), *arguments]
    total, weight, *values = loop(step, start, [], _DUPLICATIONS)[0]
    return total + weight * ((values[0] + values[1] + values[2] + 2 * values[-1]) / 5) ** -1.5


def _third_kind_term(shifted: Atom, x: Atom, y: Atom, z: Atom, p: Atom) -> Atom:
    product = (p + x) * (p + y) * (p + z)
    return 6 * elliprc(1, 2 * p * shifted / product) / product


_RD = Smooth("elliprd", functools.partial(_duplicated, lambda shifted, x, y, z: 3 / (z * shifted)))
_RJ = Smooth("elliprj", functools.partial(_duplicated, _third_kind_term))


def _symmetric(name: str, by_last: Callable[[Atom, Atom, Atom], Atom]) -> Any:
    return library_row(
        name,
        lambda out, x, y, z: by_last(y, z, x),
        lambda out, x, y, z: by_last(z, x, y),
        lambda out, x, y, z: by_last(x, y, z),
    )


elliprd = library_row("elliprd", *map(_RD.partial, range(3)))
elliprf = _symmetric("elliprf", lambda x, y, z: elliprd(x, y, z) / -6)
elliprg = _symmetric("elliprg", lambda x, y, z: elliprf(x, y, z) / 4 - times(elliprd(x, y, z), z) / 12)
elliprc = library_row(  # for y < 0 it is a principal value
    "elliprc",
    lambda out, x, y: where(y > 0, elliprd(y, y, x) / -6, (out - 1 / sqrt(x)) / (2 * (y - x))),
    lambda out, x, y: where(y > 0, elliprd(x, y, y) / -3, (sqrt(x) / y - out) / (2 * (y - x))),
)

# ---- Legendre's integrals


def _first_kind_slope(sine: Any, cosine_squared: Any, delta_squared: Atom) -> Atom:
    """By m, for an amplitude of at most pi / 2."""
    return sine**3 / 6 * elliprd(cosine_squared, 1, delta_squared)


def _second_kind_slope(sine: Any, cosine_squared: Any, delta_squared: Atom) -> Atom:
    return sine**3 / -6 * elliprd(cosine_squared, delta_squared, 1)


def _delta_squared(phi: Atom, m: Atom) -> Atom:
    return where(m < 0.5, 1 - m * sin(phi) ** 2, cos(phi) ** 2 + (1 - m) * sin(phi) ** 2)


def _incomplete(name: str, power: float, slope: Callable[..., Atom]) -> Smooth:
    def by_parameter(phi: Atom, m: Atom) -> Atom:
        turns = rint(phi / math.pi)
        rest = phi - math.pi * turns
        return slope(sin(rest), cos(rest) ** 2, _delta_squared(rest, m)) + times(
            2 * turns, slope(1, 0, 1 - m)
        )

    # The amplitude goes first, since `by_parameter` has a removable singularity in it at pi / 2.
    by_amplitude = Smooth(f"{name}_by_phi", lambda phi, m: _delta_squared(phi, m) ** power)
    return Smooth(name, slopes={0: by_amplitude, 1: Smooth(f"{name}_by_m", by_parameter)})


_F, _E = _incomplete("ellipkinc", -0.5, _first_kind_slope), _incomplete("ellipeinc", 0.5, _second_kind_slope)

# ---- Jacobi's functions


def _jacobi(k: int, by_u: Callable[..., Atom], by_m: Callable[..., Atom]) -> Any:
    """The rules get sn, cn, dn and m. `by_m` also gets the amplitude's derivative by m."""

    def by_parameter(out: Atom, u: Atom, m: Atom) -> Atom:
        sn, cn, dn, amplitude = ellipj(u, m)
        return by_m(sn, cn, dn, m, -dn * _F.derivative([1], amplitude, m))

    return library_row("ellipj", lambda out, u, m: by_u(*ellipj(u, m)[:3], m), by_parameter, result=k)


_JACOBI = [
    _jacobi(0, lambda sn, cn, dn, m: cn * dn, lambda sn, cn, dn, m, turn: cn * turn),
    _jacobi(1, lambda sn, cn, dn, m: -sn * dn, lambda sn, cn, dn, m, turn: -sn * turn),
    _jacobi(
        2, lambda sn, cn, dn, m: -m * sn * cn, lambda sn, cn, dn, m, turn: -sn * (sn / 2 + m * cn * turn) / dn
    ),
    _jacobi(3, lambda sn, cn, dn, m: dn, lambda sn, cn, dn, m, turn: turn),
]


def ellipj(u: Atom, m: Atom) -> list[Atom]:
    return [row(u, m) for row in _JACOBI]


define_ufuncs(
    ellipk=library_row("ellipk", lambda y, m: _first_kind_slope(1, 0, 1 - m)),
    ellipkm1=library_row("ellipkm1", lambda y, p: -_first_kind_slope(1, 0, p)),
    ellipe=library_row("ellipe", lambda y, m: _second_kind_slope(1, 0, 1 - m)),
    ellipkinc=library_row("ellipkinc", _F.partial(0), _F.partial(1)),
    ellipeinc=library_row("ellipeinc", _E.partial(0), _E.partial(1)),
    ellipj=ellipj,
    elliprc=elliprc,
    elliprd=elliprd,
    elliprf=elliprf,
    elliprg=elliprg,
    elliprj=library_row("elliprj", *map(_RJ.partial, range(4))),
)

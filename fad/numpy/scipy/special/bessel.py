"""Bessel functions: derivatives by the argument from the neighbouring orders, and by the order from integrals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import scipy.special

from fad import ops
from fad.numpy.protocol.registry import implements
from fad.numpy.scipy.special.quadrature import flank, gauss_rule
from fad.numpy.scipy.special.registry import define_ufuncs, traced_call
from fad.ops import where
from fad.ops.complex.parts import imag, real
from fad.ops.elementwise import COMPLEX_FORMS, ROWS, Partial, times
from fad.ops.formula import polynomial
from fad.ops.library import call, complex_form, expanded_row, library_row, no_rule
from fad.ops.movement import StopGradient
from fad.ops.special import gammaln, parity, sin_pi
from fad.ops.table import (
    absolute,
    arcsinh,
    equal,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    maximum,
    sign,
    sinh,
    sqrt,
    trunc,
)
from fad.tape import Atom, full
from fad.trace.lifting import Array
from fad.transforms.control.cond import cond
from fad.transforms.smooth import Smooth

# ---- Formulas that hold for every order, and so have the derivatives by it

_K_RULE, _I_RULE = gauss_rule(48, 3.0), gauss_rule(64, 3.0)


def _k_exponent(step: Atom, v: Atom, x: Atom, start: Atom) -> Atom:
    """Of exp(v t - x cosh(t)), at t = start + step and relative to t = start."""
    step = maximum(step, -start)
    return v * step - (x / 2 * exp(start)) * expm1(step) - (x / 2 * exp(-start)) * expm1(-step)


def _k_formula(is_scaled: bool, v: Atom, x: Atom) -> Atom:
    """DLMF 10.32.9, from either side of the place where the integrand starts to fall steeply."""
    v = where(v < 0, -v, v)
    start, width = StopGradient()(arcsinh((v + 1) / x)), 1 / sqrt(hypot(x, v + 1))
    rest_of_cosh = lambda step, v, x, start: 1 + exp(-2 * v * (start + step))
    side = functools.partial(flank, _K_RULE, _k_exponent, (v, x, start), factor=rest_of_cosh)
    total = side(width) + side(-width, least=-start)
    level = v * start - 2 * (x * sinh(start / 2)) * sinh(start / 2) + log(total / 2)
    return where(equal(x, math.inf), 0, exp(level if is_scaled else level - x))


def _i_exponent(step: Atom, m: Atom, x: Atom, p: Atom) -> Atom:
    growth = p * expm1(step)
    return m * (step - 2 * log1p(growth)) - 2 * x * (1 - p) * (growth / (1 + growth))


def _i_formula(is_scaled: bool, v: Atom, x: Atom) -> Atom:
    """DLMF 10.32.2 over the logit of (1 - t) / 2, from its peak at p. A negative order is reflected."""
    size = where(v < 0, -v, v)
    m = size + 0.5
    p = StopGradient()(m / (m + x + hypot(m, x)))
    side = functools.partial(flank, _I_RULE, _i_exponent, (m, x, p))
    total = side(1 / sqrt(m)) + side(-1 / sqrt(m))
    level = (
        size * log(2 * x * p * (1 - p)) - gammaln(m) - 2 * x * p + log(total * sqrt(p * (1 - p) / math.pi))
    )

    def reflection() -> list[Atom]:
        second_kind = _K[False](size, x) * exp(-x) if is_scaled else _K[False](size, x)
        return [where(v < 0, 2 / math.pi * sin_pi(size) * second_kind, 0)]

    (rest,) = cond(ops.reduce("maximum", v < 0, range(v.ndim)), reflection, lambda: [full(v.type, 0)])
    value = exp(level if is_scaled else level + x) + rest
    return where(equal(x, math.inf), 0, value) if is_scaled else value


_K = [Smooth("kve" if s else "kv", functools.partial(_k_formula, s)) for s in (False, True)]
_I = [Smooth("ive" if s else "iv", functools.partial(_i_formula, s)) for s in (False, True)]

# ---- Any order


def _mean_of_neighbours(
    function: Callable[[Atom, Atom], Atom], below: int, above: int, v: Atom, x: Atom
) -> Atom:
    """At order 0 the two are equal, or opposite. Leaving out order -1 then keeps to what a GPU has."""
    if v.fill == 0:
        return above * function(v + 1, x)
    return (below * function(v - 1, x) + above * function(v + 1, x)) * 0.5


def _cylinder(name: str, below: int, above: int, rate: complex = 0, by_order: Smooth | None = None) -> Any:
    """`rate` is that of the exponential by which the function is scaled."""

    def slope(y: Atom, v: Atom, x: Atom) -> Atom:
        mean = _mean_of_neighbours(ROWS[name], below, above, v, x)
        return mean + rate * y if rate else mean

    complex_form(name, "dD", [no_rule(name, "its order, at complex arguments"), slope])
    return library_row(name, by_order.partial(0) if by_order else no_rule(name, "its order"), slope)


def _scaled_by_a_part(
    name: str, above: int, part: Callable[[Atom], Atom], by_order: Smooth | None = None
) -> Any:
    """A function that is divided by exp(|part(z)|), which is not holomorphic.

    Its complex row is differentiated as if that divisor were constant, and a factor of 1 then supplies the rest.
    """

    def with_divisor(v: Atom, z: Atom) -> Atom:
        size = absolute(part(z))
        return frozen(v, z) * exp(where(size < math.inf, StopGradient()(size) - size, 0))

    def slope(y: Atom, v: Atom, x: Atom) -> Atom:
        mean = _mean_of_neighbours(ROWS[name], 1, above, v, x)
        return mean - sign(x) * y if part is real else mean

    frozen_slope = lambda y, v, z: _mean_of_neighbours(frozen, 1, above, v, z)
    frozen: Any = complex_form(name, "dD", [no_rule(name, "its order, at complex arguments"), frozen_slope])
    COMPLEX_FORMS[name] = with_divisor
    return library_row(name, by_order.partial(0) if by_order else no_rule(name, "its order"), slope)


def _hankel(name: str, rate: complex = 0) -> Callable[[Atom, Atom], Atom]:
    slope = lambda y, v, z: _mean_of_neighbours(form, 1, -1, v, z) + times(y, rate)
    form: Any = complex_form(name, "dD", [no_rule(name, "its order"), slope])
    return form


jv, yv = _cylinder("jv", 1, -1), _cylinder("yv", 1, -1)
iv = _cylinder("iv", 1, 1, by_order=_I[False])
kv = _cylinder("kv", -1, -1, by_order=_K[False])
kve = _cylinder("kve", -1, -1, rate=1, by_order=_K[True])

# ---- Whole orders, for which SciPy has faster routines


def _j2(x: Atom) -> Atom:
    terms = [(-1) ** k / (math.factorial(k) * math.factorial(k + 2)) for k in range(12)]
    quarter = x * x / 4
    return where(quarter < 1, quarter * polynomial(quarter, terms), 2 * j1(x) / x - j0(x))


j0 = library_row("j0", lambda y, x: -j1(x))
j1: Any = library_row("j1", lambda y, x: (j0(x) - j2(x)) / 2)
j2: Any = expanded_row("j2", _j2, lambda y, x: (j1(x) - jv(3, x)) / 2)
y0 = library_row("y0", lambda y, x: -y1(x))
y1: Any = library_row("y1", lambda y, x: where(equal(x, 0), math.inf, y0(x) - y / x))
k0 = library_row("k0", lambda y, x: -k1(x))
k1: Any = library_row("k1", lambda y, x: -k0(x) - y / x)
k0e = library_row("k0e", lambda y, x: y - k1e(x))
k1e: Any = library_row("k1e", lambda y, x: y - k0e(x) - y / x)
yn: Any = library_row("yn", None, lambda y, n, x: _mean_of_neighbours(yn, 1, -1, n, x))
kn: Any = library_row("kn", None, lambda y, n, x: _mean_of_neighbours(kn, -1, -1, n, x))

define_ufuncs(
    j0=j0,
    j1=j1,
    y0=y0,
    y1=y1,
    k0=k0,
    k1=k1,
    k0e=k0e,
    k1e=k1e,
    yn=lambda n, x: yn(trunc(n), x),
    kn=lambda n, x: kn(trunc(n), x),
    jv=jv,
    yv=yv,
    iv=iv,
    kv=kv,
    kve=kve,
    jve=_scaled_by_a_part("jve", -1, imag),
    yve=_scaled_by_a_part("yve", -1, imag),
    ive=_scaled_by_a_part("ive", 1, real, _I[True]),
    hankel1=_hankel("hankel1"),
    hankel2=_hankel("hankel2"),
    hankel1e=_hankel("hankel1e", -1j),
    hankel2e=_hankel("hankel2e", 1j),
)

# ---- Spherical


def _spherical(name: str, below: int, above: int, reflected: Callable[[Atom, Atom, Atom], Atom]) -> Any:
    """`reflected` gives the value at -x from n, x and the value at x. SciPy's compiled routines take only x >= 0."""

    def value(n: Atom, x: Atom) -> Atom:
        right = call(name, n, absolute(x), kinds="ld")
        return where(x < 0, reflected(n, -x, right), right)

    def slope(n: Atom, x: Atom) -> Atom:
        lower = times(own(where(equal(n, 0), 0, n - 1), x), below * n)
        return (lower + above * (n + 1) * own(n + 1, x)) / (2 * n + 1)

    partials: list[Partial | None] = [None, lambda y, n, x: slope(n, x)]
    complex_form(name, "lD", partials)
    own, function = expanded_row(name, value, *partials), getattr(scipy.special, name)

    @implements(function, takes_complex=True)
    def traced(n: Array, z: Array, derivative: bool = False) -> Atom:
        return traced_call(function, lambda n, z: (slope if derivative else own)(trunc(n), z), n, z)

    return own


spherical_jn = _spherical("spherical_jn", 1, -1, lambda n, x, y: parity(n) * y)
spherical_in = _spherical("spherical_in", 1, 1, lambda n, x, y: parity(n) * y)
_spherical("spherical_yn", 1, -1, lambda n, x, y: -parity(n) * y)
_spherical("spherical_kn", -1, -1, lambda n, x, y: -math.pi * spherical_in(n, x) - parity(n) * y)

"""What the elementwise operations are for complex operands. Those that are missing here refuse them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.ops import table
from fad.ops.complex import formulas
from fad.ops.complex.parts import from_parts, parts, partwise
from fad.ops.elementwise import COMPLEX_FORMS, ROWS, Elementwise, Partial, row, times, where
from fad.ops.table import cos, cosh, equal, sin, sinh
from fad.tape import Atom, full


def _holomorphic(
    name: str,
    formula: Callable[..., formulas.Pair],
    *partials: Partial,
    function: Callable[..., Any] | None = None,
    shortcut: Callable[..., Atom | None] | None = None,
) -> Elementwise:
    """The complex form of a row, which has that row's derivatives unless it is given others."""
    own = ROWS.get(name)
    COMPLEX_FORMS[name] = form = row(
        f"complex_{name}",
        *(partials or ROWS[name].partials),
        function=function or getattr(np, name),
        weight=3 * own.weight if own else 18,
        expansion=lambda *operands: from_parts(*formula(*(x for z in operands for x in parts(z)))),
        shortcut=shortcut,
        takes_complex=True,
    )
    return form


def _known_factor(a: Atom, b: Atom) -> Atom | None:
    """Only for derivatives. In a value, even a factor of 1 may change a zero's sign, and so a side of a cut."""
    for x, other in ((a, b), (b, a)):
        if x.fill in (0, 1, -1):
            return x if x.fill == 0 else other if x.fill == 1 else -other
    return None


def _whole_power(z: Atom, exponent: Atom) -> Atom | None:
    n = exponent.fill
    if n is None or n.imag or not abs(n) < 100 or n.real != int(n.real):
        return None
    if n == 0:
        return full(z.type, 1)
    product = table.repeated_product(z, abs(int(n.real)))
    return product if n.real > 0 else 1 / product


def _scaled(pair: formulas.Pair, factor: float) -> formulas.Pair:
    return pair[0] * factor, pair[1] * factor


_holomorphic("multiply", formulas.multiply)
_holomorphic(
    "strong_multiply", formulas.zero_wins, function=ROWS["strong_multiply"].function, shortcut=_known_factor
)
_holomorphic("divide", formulas.divide)
reciprocal: Any = _holomorphic("reciprocal", formulas.reciprocal, lambda y, z: -times(y, y))
_holomorphic("square", lambda x, y: formulas.multiply(x, y, x, y))
_holomorphic("sqrt", formulas.sqrt)
_holomorphic("power", formulas.power, shortcut=_whole_power)
_holomorphic("exp", formulas.exp)
_holomorphic("exp2", lambda *z: formulas.exp(*_scaled(z, math.log(2))))
_holomorphic("expm1", formulas.expm1)
_holomorphic("log", formulas.log)
_holomorphic("log1p", lambda x, y: formulas.log(x + 1, y))
_holomorphic("log2", lambda x, y: _scaled(formulas.log(x, y), 1 / math.log(2)))
_holomorphic("log10", lambda x, y: _scaled(formulas.log(x, y), 1 / math.log(10)))
_holomorphic("sinh", formulas.sinh)
_holomorphic("cosh", formulas.cosh)
_holomorphic("sin", formulas.mirrored(formulas.sinh))
_holomorphic("cos", lambda x, y: formulas.cosh(-y, x))


def _inverse_square(wave: Atom) -> Atom:
    return where(table.isfinite(wave) | table.isnan(wave), table.square(1 / wave), 0)


_holomorphic("tanh", formulas.tanh, lambda y, z: _inverse_square(cosh(z)))
_holomorphic("tan", formulas.mirrored(formulas.tanh), lambda y, z: _inverse_square(cos(z)))
# On a cut, only the result tells which side the derivative belongs to.
_holomorphic("arcsin", formulas.arcsin, lambda y, z: 1 / cos(y))
_holomorphic("arccos", formulas.arccos, lambda y, z: -1 / sin(y))
_holomorphic("arcsinh", formulas.mirrored(formulas.arcsin), lambda y, z: 1 / cosh(y))
_holomorphic("arccosh", formulas.arccosh, lambda y, z: 1 / sinh(y))
_holomorphic("arctanh", formulas.arctanh)
_holomorphic("arctan", formulas.mirrored(formulas.arctanh))

# ---- Functions of the two parts


def squared_modulus(z: Atom) -> Atom:
    x, y = parts(z)
    return table.square(x) + table.square(y) if z.is_complex else table.square(z)


def _sign(z: Atom) -> Atom:
    (x, y), size = parts(z), table.absolute(z)
    is_far = [equal(table.absolute(part), math.inf) for part in (x, y)]
    unit = partwise(lambda part: where(equal(size, 0), 0, part / where(equal(size, 0), 1, size)), z)
    limit = from_parts(*(where(far, table.sign(part), 0) for far, part in zip(is_far, (x, y), strict=True)))
    return where(
        is_far[0] & is_far[1], complex(math.nan, math.nan), where(is_far[0] | is_far[1], limit, unit)
    )


def _of_parts(test: Callable[..., Atom], join: Callable[[Atom, Atom], Atom]) -> Callable[..., Atom]:
    return lambda *operands: join(*map(test, *map(parts, operands)))


COMPLEX_FORMS.update(
    absolute=lambda z: table.modulus(*parts(z)),
    sign=_sign,
    rint=lambda z: partwise(table.rint, z),
    equal=_of_parts(table.equal, table.bitwise_and),
    not_equal=_of_parts(table.not_equal, table.bitwise_or),
    isnan=_of_parts(table.isnan, table.bitwise_or),
    isfinite=_of_parts(table.isfinite, table.bitwise_and),
)

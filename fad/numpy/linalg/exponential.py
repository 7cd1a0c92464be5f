"""The matrix exponential, by scaling and squaring around a Padé approximant (Higham, 2005)."""

from __future__ import annotations

import math

from fad import ops
from fad.ops import table
from fad.ops.complex.parts import partwise, scaled
from fad.ops.contract import contract
from fad.ops.linalg import square
from fad.ops.linalg.matrices import identity
from fad.tape import INDEX, Atom
from fad.transforms.control.loop import loop

_DEGREE = 13
_REACH = 5.37  # the 1-norm up to which that degree is exact to rounding
_PADE = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]


def _approximant(a: Atom) -> Atom:
    second = contract(a, a)
    fourth = contract(second, second)
    sixth = contract(fourth, second)

    def in_even_powers(c: list[float]) -> Atom:
        low = (
            scaled(identity(*a.type), c[0])
            + scaled(second, c[1])
            + scaled(fourth, c[2])
            + scaled(sixth, c[3])
        )
        return contract(sixth, scaled(second, c[4]) + scaled(fourth, c[5]) + scaled(sixth, c[6]), low)

    even, odd = in_even_powers(_PADE[::2]), contract(a, in_even_powers(_PADE[1::2]))
    return square.Solve()(even - odd, *square.factors(even - odd), even + odd)


def exponential(a: Atom) -> Atom:
    if not a.size:
        return a
    sums = ops.reduce("add", table.absolute(a), [a.ndim - 2])
    size = ops.reshape(ops.reduce("maximum", sums, [a.ndim - 2]), (*a.shape[:-2], 1, 1))
    is_large = (size > _REACH) & table.isfinite(size)
    halvings = ops.where(is_large, table.ceil(table.log2(size / _REACH)), 0)

    def square_once(carry: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        power, left = carry
        return [ops.where(left > 0, contract(power, power), power), left - 1], []

    start = [_approximant(partwise(lambda part: part * table.exp2(-halvings), a)), halvings]
    (result, _), _ = loop(square_once, start, [], ops.cast(ops.reduce("maximum", halvings), INDEX))
    return result

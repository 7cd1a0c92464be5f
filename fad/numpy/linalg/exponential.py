"""The matrix exponential, by scaling and squaring around a Padé approximant (Higham, 2005) or a series."""

from __future__ import annotations

import math
from collections.abc import Callable

from fad import ops
from fad.loops.arrays import SHORT
from fad.ops import table
from fad.ops.complex.parts import from_parts, parts, partwise, scaled
from fad.ops.contract import contract
from fad.ops.linalg import square
from fad.ops.linalg.matrices import block, from_blocks, identity
from fad.tape import INDEX, Atom
from fad.transforms.control.loop import loop

_DEGREE = 13
_REACH = 5.37  # the 1-norm up to which that degree is exact to rounding
_SERIES_REACH = 0.78  # likewise for the series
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


def _series(a: Atom) -> Atom:
    """Taylor's, to degree 16, by Paterson and Stockmeyer's rule. It takes as many products, and no solve."""
    powers = [identity(*a.type), a, contract(a, a)]
    powers, fourth = [*powers, contract(powers[2], a)], contract(powers[2], powers[2])
    terms = [scaled(powers[k % 4], 1 / math.factorial(k)) for k in range(16)]
    total = sum(terms[12:], scaled(fourth, 1 / math.factorial(16)))
    for k in (8, 4, 0):
        total = contract(fourth, total, sum(terms[k + 1 : k + 4], terms[k]))
    return total


def exponential(a: Atom) -> Atom:
    if not a.size:
        return a
    n = a.shape[-1]
    if not a.is_complex or n > SHORT:
        return _scaled_and_squared(_approximant, _REACH, a)
    if 2 * n <= SHORT:
        return _scaled_and_squared(_series, _SERIES_REACH, a)
    # Unrolled, these products would be long scalar code. Those of the real form run in vector tiles.
    x, y = parts(a)
    whole = _scaled_and_squared(_series, _SERIES_REACH, from_blocks([[x, -y], [y, x]]))
    return from_parts(block(whole, slice(n), slice(n)), block(whole, slice(n, None), slice(n)))


def _scaled_and_squared(approximant: Callable[[Atom], Atom], reach: float, a: Atom) -> Atom:
    sums = ops.reduce("add", table.absolute(a), [a.ndim - 2])
    size = ops.reshape(ops.reduce("maximum", sums, [a.ndim - 2]), (*a.shape[:-2], 1, 1))
    is_large = (size > reach) & table.isfinite(size)
    halvings = ops.where(is_large, table.ceil(table.log2(size / reach)), 0)

    def square_once(carry: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        power, left = carry
        return [ops.where(left > 0, contract(power, power), power), left - 1], []

    start = [approximant(partwise(lambda part: part * table.exp2(-halvings), a)), halvings]
    (result, _), _ = loop(square_once, start, [], ops.cast(ops.reduce("maximum", halvings), INDEX))
    return result

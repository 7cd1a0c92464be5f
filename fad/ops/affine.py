"""An integer on the tape as an `Index`: a constant plus multiples of the values that it is made from."""

from __future__ import annotations

from fad.loops.index import Computed, Index
from fad.ops.table import add, multiply, negative, subtract
from fad.tape import INDEX, Atom

_DEEPEST = 8  # operations looked through, which keeps a long chain of additions linear in time


def as_affine(x: Atom, depth: int = _DEEPEST) -> Index:
    """For an integer scalar."""
    if x.fill is not None:
        return Index(int(x.fill))
    if depth and x.dtype == INDEX and x.op in (add, subtract, multiply, negative):
        first, *others = (as_affine(operand, depth - 1) for operand in x.operands)
        if x.op is negative:
            return first * -1
        if x.op is not multiply:
            return first + others[0] * (1 if x.op is add else -1)
        if not (first.terms and others[0].terms):
            return first * others[0].offset if first.terms else others[0] * first.offset
    return Index.of(Computed(x))

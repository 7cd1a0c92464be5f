"""Sums of products in which a zero factor wins over inf and NaN, at the cost of plain ones while all is finite."""

from __future__ import annotations

import functools
from collections.abc import Callable

from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu import jit

Tile = list[list[ir.Value]]
MultiplyAdd = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]


def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    if jit.target().fused_multiply_add:
        return llvm.intrinsic(b, "fma", x, y, total)
    return b.fadd(b.fmul(x, y), total)


def strong_multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    zero = ir.Constant(x.type, None)
    has_x, has_y = (b.fcmp_unordered("!=", factor, zero) for factor in (x, y))
    if jit.target().vector_bytes == 64:  # one masked instruction
        return b.select(b.and_(has_x, has_y), multiply_add(b, x, y, total), total)
    return multiply_add(b, b.select(has_y, x, zero), b.select(has_x, y, zero), total)


def has_non_finite(b: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return llvm.any_nan(b, b.fsub(vector, vector))


def resized(b: ir.IRBuilder, vector: ir.Value, lanes: int) -> ir.Value:
    """Its first lanes, or all of them again and again."""
    own = llvm.lanes(vector)
    return vector if own == lanes else llvm.shuffle(b, vector, None, [lane % own for lane in range(lanes)])


def summed(
    b: ir.IRBuilder,
    sums: Callable[[MultiplyAdd], Tile],
    zero_wins: bool,
    ways: tuple[MultiplyAdd, MultiplyAdd] = (multiply_add, strong_multiply_add),
) -> Tile:
    """A register tile, each of whose terms is a factor for its row times a factor for its column.

    A factor that is not finite spoils a whole row or column, so the first of each tell whether to sum again.
    The last column may have fewer lanes.
    """
    tile = sums(ways[0])
    if not zero_wins:
        return tile
    *wide, last = tile[0]
    telling = [*wide, resized(b, last, llvm.lanes(tile[0][0])), *(row[0] for row in tile[1:])]
    spoilt = has_non_finite(b, functools.reduce(b.fadd, telling))
    flat = lambda tile: [value for row in tile for value in row]
    merged = iter(llvm.replaced_if(b, spoilt, flat(tile), lambda: flat(sums(ways[1]))))
    return [[next(merged) for _ in row] for row in tile]

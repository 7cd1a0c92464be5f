"""Chooses how to tile a matrix product, by estimating the cycles of each way."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fad.backends.cpu import jit
from fad.schedule.cpu.invariants import is_spread
from fad.schedule.sizes import FIRST_CACHE_BYTES, ceil_div, even_block

_PACKED_BYTES = 256 * 1024
_BAND_BYTES = 192  # of each column of a transposed a: a few whole cache lines
# Sums of at most this many terms a lane are added to c, which also bounds the rounding error.
_DEPTH = 256
# Two multiply-adds a cycle, each taking four cycles, need this many independent sums.
SUMS_IN_FLIGHT = 8

_MOST_ACROSS = 12  # vectors in a row of a sparse plan's panel
_SPARSE_ROWS = 256
_SPARSE_STACK_BYTES = 384 * 1024  # for those rows' sums, and for their terms if a is transposed
_MOST_DENSITY = 0.7
_WORTH_SKIPPING = 0.85  # of the dense tiles' cycles


@dataclass(frozen=True)
class Product:
    """c = a @ b, or c += a @ b, where a is m x k and b is k x n. Strides count elements.

    c is dense along one of its axes.
    """

    m: int
    n: int
    k: int
    dtype: np.dtype
    a_strides: tuple[int, int]
    b_strides: tuple[int, int]
    c_strides: tuple[int, int]
    accumulate: bool
    zero_wins: bool = False
    ragged: tuple[bool, ...] = (False,) * 3  # whether a call says how much of m, k and n it uses
    is_paired: bool = False  # see `pairs`
    is_masked: tuple[bool, ...] = (False, False)  # whether a and b are likely to be largely zeros

    def transposed(self) -> Product:
        """c.T = b.T @ a.T, whose first operand is b."""
        strides = self.b_strides[::-1], self.a_strides[::-1], self.c_strides[::-1]
        return Product(
            self.n,
            self.m,
            self.k,
            self.dtype,
            *strides,
            self.accumulate,
            self.zero_wins,
            self.ragged[::-1],
            self.is_paired,
            self.is_masked[::-1],
        )

    @property
    def b_rows_are_dense(self) -> bool:
        return self.n == 1 or self.b_strides[1] == 1

    @property
    def c_rows_are_dense(self) -> bool:
        return self.n == 1 or self.c_strides[1] == 1

    def is_far(self, shape: tuple[int, int], strides: tuple[int, int]) -> bool:
        """Whether a matrix is likely to come from beyond the second-level cache, in runs that can be prefetched."""
        extent = max(n * abs(stride) for n, stride in zip(shape, strides, strict=True))
        return 1 in strides and extent * self.dtype.itemsize > _PACKED_BYTES


@dataclass(frozen=True)
class OuterPlan:
    """Vectors run along n. A tile of c stays in registers and gains one outer product for each k."""

    product: Product
    lanes: int
    rows: int  # of a tile
    columns: int  # of a tile: whole vectors
    depth: int  # of a block of b, along k
    width: int  # of a block of b, along n: whole tiles
    packs: bool  # whether each block of b is first copied to the stack

    @property
    def across(self) -> int:
        """Tiles side by side in a block."""
        return ceil_div(min(self.width, self.product.n), self.columns)

    def lanes_of(self, columns: int) -> int:
        """Of the vector for a tile's last `columns`. Some processors take half of 64 bytes in half the time."""
        is_widest = self.lanes * self.product.dtype.itemsize == 64
        return self.lanes // 2 if is_widest and 2 * columns <= self.lanes else self.lanes

    @property
    def band(self) -> int:
        """How many rows of a are copied to the stack at a time, or 0.

        A tile of a transposed a uses a little of each of many cache lines, which may all compete for a few sets.
        """
        p = self.product
        spread = self.depth * abs(p.a_strides[1]) * p.dtype.itemsize
        if p.a_strides[0] != 1 or spread <= _PACKED_BYTES // 2 or self.across < 4:
            return 0
        return min(_BAND_BYTES // p.dtype.itemsize // self.rows, ceil_div(p.m, self.rows)) * self.rows


@dataclass(frozen=True)
class InnerPlan:
    """Vectors run along k, and each element of a tile is the sum of one vector's lanes."""

    product: Product
    lanes: int
    rows: int
    columns: int  # a power of two
    depth: int


@dataclass(frozen=True)
class SparsePlan:
    """Vectors run along n. One row of c stays in registers, and skips the terms where a is zero."""

    product: Product
    lanes: int
    rows: int  # of a block of a
    columns: int  # of a panel of b: whole vectors
    depth: int  # of a block of a
    step: int  # rows of a panel
    most_density: float  # of a, at which this is still the faster way


def _lanes(size: int, dtype: np.dtype) -> int:
    """Of the narrowest register that holds `size` elements, or else of the widest."""
    wanted = dtype.itemsize << (size - 1).bit_length()
    return min(max(wanted, 16), jit.target().vector_bytes) // dtype.itemsize


def _depth(p: Product) -> int:
    return min(even_block(p.k, _DEPTH, 4), p.k)


def _step_cycles(sums: int, loads: int) -> float:
    """For one step along k. The small terms stand for the loop's overhead and for cache traffic."""
    return max(sums, loads, SUMS_IN_FLIGHT) / 2 + loads / 12 + 0.25


def _outer_plans(p: Product) -> Iterator[tuple[float, OuterPlan]]:
    target, lanes = jit.target(), _lanes(p.n, p.dtype)
    vectors = ceil_div(p.n, lanes)
    depth = _depth(p)
    is_gathered = is_spread(depth, abs(p.b_strides[0]) * p.dtype.itemsize)
    spare = 1 if target.fused_multiply_add else 2
    for across in range(1, min(vectors, 8) + 1):
        columns = across * lanes
        width = even_block(p.n, _PACKED_BYTES // (depth * p.dtype.itemsize), columns)
        # More than 12 rows run out of address registers.
        for rows in range(1, min(p.m, 12, (target.vector_registers - across - spare) // across) + 1):
            tiles_down = ceil_div(p.m, rows)
            packs = not p.b_rows_are_dense or (tiles_down > 3 and is_gathered)
            full, rest = divmod(vectors, across)
            step = full * _step_cycles(rows * across, rows + 2 * across)
            step += _step_cycles(rows * rest, rows + 2 * rest) if rest else 0
            turning = 0 if p.c_rows_are_dense else p.n * (1 + rows * p.dtype.itemsize / 12)
            stores = rows * vectors + 8 * ceil_div(vectors, across) + turning
            cycles = tiles_down * (p.k * step + ceil_div(p.k, depth) * stores)
            if p.is_far((p.m, p.k), p.a_strides):  # each block of columns fetches it again
                cycles += (ceil_div(p.n, width) - 1) * p.m * p.k * p.dtype.itemsize / 8
            if not p.b_rows_are_dense:
                cycles += p.k * p.n * (p.dtype.itemsize / 16 if p.b_strides[0] == 1 else 1)
            cycles *= (
                1 + p.ragged[0] * rows / p.m + p.ragged[2] * columns / p.n
            )  # the last tile is part slack
            yield cycles, OuterPlan(p, lanes, rows, columns, depth, width, packs)


def _inner_plans(p: Product) -> Iterator[tuple[float, InnerPlan]]:
    if p.a_strides[1] != 1 or p.b_strides[0] != 1 or not p.c_rows_are_dense or p.ragged[1]:
        return
    lanes = _lanes(p.k, p.dtype)
    depth = even_block(p.k, _DEPTH * lanes, lanes)
    for columns in (size for size in (1, 2, 4, 8) if size <= min(p.n, lanes)):
        for rows in range(1, min(p.m, 8) + 1):
            sums = rows * columns
            if sums + min(rows, columns) + 2 <= jit.target().vector_registers:
                tile = ceil_div(p.k, lanes) * _step_cycles(sums, 2 * (rows + columns))
                tile += ceil_div(p.k, depth) * (1.5 * sums + 4 * rows + 8)
                cycles = ceil_div(p.m, rows) * ceil_div(p.n, columns) * tile
                yield cycles, InnerPlan(p, lanes, rows, columns, depth)


def _sparse_plans(p: Product, dense_cycles: float) -> Iterator[tuple[float, SparsePlan]]:
    """Each with its cycles where half of a is zeros."""
    if not p.is_masked[0] or any(1 not in strides for strides in (p.a_strides, p.b_strides, p.c_strides)):
        return
    vector_bytes = jit.target().vector_bytes
    lanes, depth = vector_bytes // p.dtype.itemsize, _depth(p)
    vectors, blocks = ceil_div(p.n, lanes), ceil_div(p.k, depth)
    turning = lambda strides, size: size * (p.dtype.itemsize / 16 if strides[1] != 1 else 0)
    for across in range(1, min(vectors, _MOST_ACROSS) + 1):
        row_bytes = across * vector_bytes + (p.a_strides[1] != 1) * ceil_div(depth, lanes) * vector_bytes
        rows = min(even_block(p.m, min(_SPARSE_ROWS, _SPARSE_STACK_BYTES // row_bytes), lanes), p.m)
        copying = ceil_div(p.m, rows) * (3 * p.k * vectors + turning(p.b_strides, p.k * p.n))
        copying += turning(p.a_strides, p.m * p.k) + turning(p.c_strides, blocks * p.m * p.n)
        step = even_block(depth, min(FIRST_CACHE_BYTES // (across * vector_bytes), 64))
        widths = [min(across, vectors - first) for first in range(0, vectors, across)]
        terms = p.m * p.k * sum(max(width + 1.5, SUMS_IN_FLIGHT) / 2 for width in widths)
        # A row's pass over a panel moves its sums twice, and ends in a branch that cannot be predicted.
        fixed = copying + p.m * blocks * ceil_div(depth, step) * (2 * vectors + 12 * len(widths))
        most_density = min(max((dense_cycles - fixed) / terms, 0.5), _MOST_DENSITY)
        yield fixed + terms / 2, SparsePlan(p, lanes, rows, across * lanes, depth, step, most_density)


def sparse_plan(product: Product) -> tuple[SparsePlan, bool] | None:
    """One that pays where half of an operand is zeros, and whether it is for the transposed product."""
    dense_cycles, dense, _ = fastest_plan(product)
    if not isinstance(dense, OuterPlan) or product.is_paired or any(product.ragged):
        return None
    paying = [
        (cycles, plan, transposed)
        for p, transposed in ((product, False), (product.transposed(), True))
        for cycles, plan in _sparse_plans(p, dense_cycles)
        if cycles < _WORTH_SKIPPING * dense_cycles
    ]
    return min(paying, key=lambda choice: choice[0])[1:] if paying else None


@functools.lru_cache(maxsize=1024)
def fastest_plan(product: Product) -> tuple[float, OuterPlan | InnerPlan, bool]:
    """Its cycles, the plan, and whether that is one for the transposed product."""
    choices: list[tuple[float, OuterPlan | InnerPlan, bool]] = []
    for p, transposed in ((product, False), (product.transposed(), True)):
        choices += [(cycles, plan, transposed) for cycles, plan in _outer_plans(p)]
        choices += [(cycles, plan, transposed) for cycles, plan in _inner_plans(p)]
    return min(choices, key=lambda choice: choice[0])

"""Large matrix products: on cuBLAS where their layout allows, and else in tiles through shared memory."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fad.errors import Source
from fad.loops.exprs import Buffer, Expr, Rewriter, all_of, apply, at_most, inside, literal, load
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Call, If, Loop, Order, Region, Statement, Store, rewrite
from fad.ops.contract import Matmul
from fad.schedule.gpu.limits import below
from fad.schedule.gpu.nests import at_number, count, number, only_if, over
from fad.schedule.gpu.routines import aligned, element, place, with_batch_axis
from fad.schedule.gpu.statements import BLOCK, Barrier, Kernel, Product
from fad.schedule.sizes import ceil_div
from fad.tape import BOOL

_SIDE = 16  # threads along each side of a block, and the depth of a tile
_MOST_EACH = 4  # results along each side that one thread holds
_ENOUGH_BLOCKS = 256
_LEAST_DEPTH = 256  # of each part, when a long sum is cut up to give more blocks


def leading(region: Region) -> tuple[bool, int] | None:
    """Whether a batch of matrices is row-major, and the distance between rows or columns. None if it is neither."""
    (rows, columns), (down, across) = region.shape[1:], region.strides[1:]
    if across == 1 and down >= columns:
        return True, down
    return (False, across) if down == 1 and across >= rows else None


def _used(x: Region, row: Index, column: Index, limits: Sequence[Index | None]) -> Expr:
    """An element of an operand, or 0 beyond its lengths at run time, where its memory may hold anything."""
    value = element(x, row, column)
    for index, limit in zip((row, column), limits, strict=False):
        if limit:
            value = apply("where", value.dtype, below(index, limit), value, literal(0, value.dtype))
    return value


def library_product(product: Matmul, call: Call, batch: Sequence[Axis]) -> Block | None:
    """None unless cuBLAS can take the operands where they lie, and the host knows where that is."""
    operands, copies = list(call.inputs), []
    for n, x in enumerate(call.inputs) if call.limits and call.limits[1] else ():  # it sums all terms
        (rows, columns), i, j = x.shape, *map(Axis.fresh, x.shape)
        is_by_rows = abs(x.strides[1]) <= abs(x.strides[0])
        buffer, start = aligned(batch, rows * columns, x.buffer.dtype, call.source)
        operands[n] = Region(buffer, start, x.shape, (columns, 1) if is_by_rows else (1, rows))
        value = _used(x, Index.of(i), Index.of(j), call.limits[n:])
        copy = Store(buffer, place(operands[n], i, j), value, source=call.source)
        copies.append(over([*batch, *((i, j) if is_by_rows else (j, i))], (copy,)))
    regions = []
    for operand in (*operands, *call.outputs):
        region = with_batch_axis(operand, batch)
        if region is None or region.start.exprs or leading(region) is None or region.strides[0] < 0:
            return None
        if max(*region.shape, *region.strides[1:]) >= 2**31:
            return None
        regions.append(region)
    return *itertools.chain(*copies), Product(tuple(regions[:2]), (regions[2],), call.source, product.adds)


@dataclass(frozen=True)
class Contraction:
    """For each point of `batch`, result(i, j) is the sum over k of left(i, k) * right(k, j).

    The operands are asked only for elements inside them.
    """

    batch: Sequence[Axis]
    shape: tuple[int, int, int]  # the extents of i, j and k
    dtype: np.dtype
    left: Callable[[Index, Index], Expr]
    right: Callable[[Index, Index], Expr]
    result: Callable[[Index, Index, Expr], Store]
    along_k: tuple[bool, bool]  # for each operand, whether neighbours in memory differ in k
    source: Source | None
    zero_wins: bool = False  # as in `Contract`
    is_term: Callable[[Index, Index], Expr] | None = (
        None  # false where right(k, j) is a zero that only fills a gap
    )
    limits: Sequence[Index | None] = ()  # of i, k and j. Tiles beyond them are skipped.


def contraction_of(product: Matmul, call: Call, batch: Sequence[Axis]) -> Contraction:
    (a, b), (c,) = call.inputs, call.outputs
    combine = "add" if product.adds else None
    return Contraction(
        batch,
        (c.shape[0], c.shape[1], a.shape[1]),
        c.buffer.dtype,
        lambda i, k: _used(a, i, k, call.limits),
        lambda k, j: _used(b, k, j, call.limits[1:]),
        lambda i, j, total: Store(c.buffer, place(c, i, j), total, combine, source=call.source),
        (abs(a.strides[1]) <= abs(a.strides[0]), abs(b.strides[0]) < abs(b.strides[1])),
        call.source,
        product.zero_wins,
        limits=call.limits,
    )


def _tiling(extent: int) -> tuple[int, Axis]:
    """How many results each thread holds along a side, and the axis of the tiles."""
    each = min(_MOST_EACH, ceil_div(extent, _SIDE))
    return each, Axis.fresh(ceil_div(extent, each * _SIDE))


def tiled(product: Contraction) -> Block:
    """A kernel and, if the result has too few tiles to fill a GPU, a nest that adds up its partial sums."""
    m, n, k = product.shape
    tiles = count([*product.batch, _tiling(m)[1], _tiling(n)[1]])
    parts = min(_ENOUGH_BLOCKS // tiles, k // _LEAST_DEPTH)
    if parts < 2:
        return (_kernel(product, Axis.fresh(1), k),)
    depth = ceil_div(k, parts * _SIDE) * _SIDE
    part, i, j = Axis.fresh(ceil_div(k, depth)), Axis.fresh(m), Axis.fresh(n)
    points = [*product.batch, part, i, j]
    partial = Buffer(count(points), product.dtype, "partial sums of a matrix product", product.source)
    slab = number([*product.batch, part]) * (m * n)
    posting = dataclasses.replace(
        product, result=lambda i, j, total: Store(partial, slab + i * n + j, total, source=product.source)
    )
    total = Buffer(1, product.dtype, "a sum of partial sums")
    adding = (
        Store(total, ZERO, literal(0, product.dtype)),
        Loop(part, (Store(total, ZERO, load(partial, number(points)), "add"),), Order.SERIAL),
        product.result(Index.of(i), Index.of(j), load(total, ZERO)),
    )
    return _kernel(posting, part, depth), *over([*product.batch, i, j], adding, (total,))


def _kernel(product: Contraction, part: Axis, depth: int) -> Kernel:
    (m, n, k), dtype = product.shape, product.dtype
    (tall, tile_row), (wide, tile_column) = _tiling(m), _tiling(n)
    grid = [*product.batch, part, tile_row, tile_column]
    block, thread = Axis.fresh(count(grid)), Axis.fresh(BLOCK)
    high, low = Index.of(thread) // _SIDE, Index.of(thread) % _SIDE
    top, left = Index.of(tile_row) * (tall * _SIDE), Index.of(tile_column) * (wide * _SIDE)
    stage, inner = Axis.fresh(ceil_div(depth, _SIDE)), Axis.fresh(_SIDE)
    front = Index.of(part) * depth + Index.of(stage) * _SIDE
    zero = literal(0, dtype)

    def staged(
        operand: Callable[[Index, Index], Expr], start: Index, extent: int, each: int, along_k: bool
    ) -> tuple[Buffer, int, list[Statement]]:
        """Copies a tile to shared memory, with zeros beyond the operand's edges."""
        pitch = each * _SIDE + 1  # odd, so that a column's elements lie in different banks
        tile = Buffer(_SIDE * pitch, dtype, "a tile of a matrix product")
        (across, deep), copies = (high, low) if along_k else (low, high), []
        for offset in range(0, each * _SIDE, _SIDE):
            side, along = start + across + offset, front + deep
            exists = all_of(inside(side, extent), inside(along, k))
            at = deep * pitch + across + offset
            copies += [Store(tile, at, zero), Store(tile, at, operand(side, along), when=exists)]
        return tile, pitch, list(copies)

    a, a_pitch, a_copies = staged(product.left, top, m, tall, product.along_k[0])
    b, b_pitch, b_copies = staged(lambda j, k: product.right(k, j), left, n, wide, product.along_k[1])
    sums, steps = [], []
    ends: list[Statement] = []
    for row, column in itertools.product(range(0, tall * _SIDE, _SIDE), range(0, wide * _SIDE, _SIDE)):
        sums.append(Buffer(1, dtype, "an element of a matrix product"))
        total, i, j = load(sums[-1], ZERO), high + row, low + column
        factors = load(a, Index.of(inner) * a_pitch + i), load(b, Index.of(inner) * b_pitch + j)
        steps.append(Store(sums[-1], ZERO, apply("fma", dtype, *factors, total)))
        exists = all_of(inside(top + i, m), inside(left + j, n))
        ends.append(dataclasses.replace(product.result(top + i, left + j, total), when=exists))

    in_block = Rewriter(at_number(grid, Index.of(block)))
    copying = rewrite(a_copies + b_copies, in_block)
    used_rows, terms, used_columns = product.limits or [None] * 3
    stop = terms and in_block.index((terms - Index.of(part) * depth + (_SIDE - 1)) // _SIDE)
    tests = [
        in_block.expr(below(at, limit)) for at, limit in ((top, used_rows), (left, used_columns)) if limit
    ]
    stages = Loop(
        stage, (*copying, Barrier(), Loop(inner, tuple(steps), Order.SERIAL), Barrier()), Order.SERIAL, stop
    )
    if product.zero_wins or product.is_term:
        again, corner = Buffer(1, dtype, "an element that is summed again"), (top + high, left + low)
        ends.insert(0, _summed_again(product, sums, again, corner, wide, Index.of(part) * depth, depth))
        sums.append(again)
    body = (*(Store(total, ZERO, zero) for total in sums), stages, *rewrite(ends, in_block))
    return Kernel(only_if(tests, body), block, thread, BLOCK, tuple(sums), (a, b))


def _summed_again(
    product: Contraction,
    sums: Sequence[Buffer],
    total: Buffer,
    corner: tuple[Index, Index],
    wide: int,
    front: Index,
    depth: int,
) -> If:
    """The tiles multiply plainly. A thread with a NaN among its results sums them again by the definition.

    It takes them one at a time, since the registers that this rare path needs are denied to all threads.
    """
    (m, n, k), dtype = product.shape, product.dtype
    result, term = Axis.fresh(len(sums)), Axis.fresh(depth)
    i = at_most(corner[0] + Index.of(result) // wide * _SIDE, m - 1)
    j = at_most(corner[1] + Index.of(result) % wide * _SIDE, n - 1)
    along, name = front + Index.of(term), "strong_multiply" if product.zero_wins else "multiply"
    value = apply(name, dtype, product.left(i, along), product.right(along, j))
    if product.is_term:
        value = apply("where", dtype, product.is_term(along, j), value, literal(0, dtype))
    again = load(total, ZERO)
    one = (
        Store(total, ZERO, literal(0, dtype)),
        Loop(term, (Store(total, ZERO, apply("add", dtype, again, value)),), Order.SERIAL, Index(k) - front),
        *(Store(own, ZERO, again, when=inside(Index.of(result) - e, 1)) for e, own in enumerate(sums)),
    )
    whole = functools.reduce(lambda a, b: apply("add", dtype, a, b), (load(own, ZERO) for own in sums))
    return If(apply("not_equal", BOOL, whole, whole), (Loop(result, one, Order.SERIAL),))

"""Small matrix products and sorting, as loop nests for a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from fad.errors import Source
from fad.loops.exprs import Buffer, Expr, Role, all_of, apply, as_index, inside, literal, load, position
from fad.loops.index import ZERO, Axis, Index, ravel
from fad.loops.statements import Block, Call, Loop, Order, Region, Statement, Store
from fad.ops.contract import Matmul
from fad.ops.sort import Extremes
from fad.schedule.gpu.limits import below
from fad.schedule.gpu.nests import count, for_every_point, number, over
from fad.schedule.sizes import LINE_BYTES
from fad.tape import BOOL, INDEX

_RUN = 32  # elements that are sorted by comparing all pairs, before runs are merged


def place(region: Region, *at: Index | Axis) -> Index:
    return region.start + ravel([Index.of(i) for i in at], region.strides)


def element(region: Region, *at: Index | Axis, trusted: bool = True) -> Expr:
    return load(region.buffer, place(region, *at), trusted)


def is_aligned(buffer: Buffer) -> bool:
    """Whether it starts where NVIDIA's libraries can take complex numbers. Small buffers are packed more tightly."""
    return buffer.role is Role.SCRATCH and buffer.nbytes > LINE_BYTES


def aligned(
    points: Sequence[Axis], size: int, dtype: np.dtype, source: Source | None
) -> tuple[Buffer, Index]:
    """Such a buffer with `size` elements for each point, and where those of a point start."""
    least = LINE_BYTES // dtype.itemsize + 1
    return Buffer(max(count(points) * size, least), dtype, "laid out for a library", source), number(
        points
    ) * size


def batched_call(statement: Statement) -> tuple[Call, list[Axis]] | None:
    """The call that a statement makes, and the axis of its batch if it has one."""
    match statement:
        case Call():
            return statement, []
        case Loop(axis, (Call(),), Order.ANY, limit):
            (call,) = for_every_point(statement.body, statement.private, [axis])
            assert isinstance(call, Call)
            if limit and isinstance(call.routine, Matmul):  # a product beyond the batch's end has no rows
                rows, *others = call.limits or [None] * 3
                length = position(rows or Index(call.outputs[0].shape[0]))
                used = as_index(apply("where", INDEX, below(axis, limit), length, position(ZERO)))
                call = dataclasses.replace(call, limits=(used, *others))
            return call, [axis]
    return None


def product_nests(product: Matmul, call: Call, batch: Sequence[Axis]) -> Block:
    """For products that are too small or too thin for tiles."""
    (a, b), (c,) = call.inputs, call.outputs
    i, j, k = Axis.fresh(c.shape[0]), Axis.fresh(c.shape[1]), Axis.fresh(a.shape[1])
    dtype, at = c.buffer.dtype, place(c, i, j)
    zero = Store(c.buffer, at, literal(0, dtype), source=call.source)
    term = apply(
        "strong_multiply" if product.zero_wins else "multiply", dtype, element(a, i, k), element(b, k, j)
    )
    adding = Store(c.buffer, at, term, "add", source=call.source)
    order = [i, j, k] if b.strides[0] == 1 and k.extent > j.extent else [i, k, j]
    limits = dict(zip((i, k, j), call.limits, strict=False))

    def nest(axes: Sequence[Axis], store: Store) -> Block:
        body: Block = (store,)
        for axis in reversed(axes):
            body = (Loop(axis, body, limit=limits.get(axis)),)
        return over(batch, body)

    return *(() if product.adds else nest([i, j], zero)), *nest(order, adding)


def _comes_before(a: Expr, i: Expr, b: Expr, j: Expr) -> Expr:
    """Whether the element a from position i precedes b from j, in a stable sort that puts NaNs last."""

    def less(x: Expr, y: Expr) -> Expr:
        only_y_is_nan = all_of(apply("equal", BOOL, x, x), apply("not_equal", BOOL, y, y))
        return apply("bitwise_or", BOOL, apply("less", BOOL, x, y), only_y_is_nan)

    is_tie_won = all_of(apply("invert", BOOL, less(b, a)), apply("less", BOOL, i, j))
    return apply("bitwise_or", BOOL, less(a, b), is_tie_won)


def argsort(call: Call, batch: Sequence[Axis]) -> Block:
    """A merge sort in which every element finds its own place, by bisecting the run that it is merged with."""
    (row,), (order, workspace) = call.inputs, call.outputs
    (n,) = row.shape
    widths = [_RUN << k for k in range(n.bit_length()) if _RUN << k < n]
    target, source = (workspace, order) if len(widths) % 2 else (order, workspace)
    p, rank = Axis.fresh(n), Buffer(1, INDEX, "an element's rank")
    here, ahead = Index.of(p), as_index(load(rank, ZERO))
    value = lambda origin: element(row, as_index(origin), trusted=False)

    def placing(into: Region, run: int, origin: Expr, offset: Index, counting: Loop) -> Block:
        at = place(into, here // run * run + offset + ahead)
        body = (
            Store(rank, ZERO, literal(0, INDEX)),
            counting,
            Store(into.buffer, at, origin, source=call.source),
        )
        return over([*batch, p], body, (rank,))

    def count_if(candidate: Index, other: Expr, own: Expr, amount: Expr, *tests: Expr) -> Store:
        holds = all_of(_comes_before(value(other), other, value(own), own), inside(candidate, n), *tests)
        return Store(rank, ZERO, apply("add", INDEX, load(rank, ZERO), amount), when=holds)

    q = Axis.fresh(min(n, _RUN))
    candidate = here // _RUN * _RUN + Index.of(q)
    pairs = count_if(candidate, position(candidate), position(here), literal(1, INDEX))
    passes = placing(target, _RUN, position(here), ZERO, Loop(q, (pairs,), Order.SERIAL))
    for run in widths:
        target, source = source, target
        bit = Axis.fresh(run.bit_length())
        leap = apply("right_shift", INDEX, literal(run, INDEX), position(Index.of(bit)))
        within = ahead + as_index(leap) - 1
        candidate = here // (2 * run) * (2 * run) + (here // run + 1) % 2 * run + within
        own, other = element(source, p), element(source, candidate, trusted=False)
        bisection = Loop(bit, (count_if(candidate, other, own, leap, inside(within, run)),), Order.SERIAL)
        passes += placing(target, 2 * run, own, here % run, bisection)
    return passes


def extremes(op: Extremes, call: Call, batch: Sequence[Axis]) -> Block:
    """One end of a whole sort, in which all threads have work."""
    (n,), chosen, k = call.inputs[0].shape, call.outputs[0], Axis.fresh(op.count)
    size, start = (batch[0].extent * n, Index.of(batch[0]) * n) if batch else (n, ZERO)
    order, spare = (
        Region(Buffer(size, INDEX, "a sort's workspace", call.source), start, (n,), (1,)) for _ in range(2)
    )
    end = element(order, Index.of(k) + (n - op.count) * op.from_end)
    copy = over([*batch, k], (Store(chosen.buffer, place(chosen, k), end, source=call.source),))
    return (*argsort(dataclasses.replace(call, outputs=(order, spare)), batch), *copy)


def with_batch_axis(region: Region, batch: Sequence[Axis]) -> Region | None:
    """The regions of all calls of a batch as one, if they are evenly spaced."""
    axis = batch[0] if batch else Axis.fresh(1)
    stride = region.start.stride(axis)
    if stride is None:
        return None
    start = region.start - Index.of(axis) * stride
    return Region(region.buffer, start, (axis.extent, *region.shape), (stride, *region.strides))

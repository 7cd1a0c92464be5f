"""Convolutions as tiled products that read their windows in place, and pooling as a thread for each result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fad.loops.exprs import Buffer, Expr, all_of, apply, inside, literal, load, position
from fad.loops.index import ZERO, Axis, Index, unravel
from fad.loops.statements import Block, Call, Loop, Order, Region, Store
from fad.ops.convolution import Convolution, Slide
from fad.ops.pooling import MaxPool, Pool, PoolSpread
from fad.schedule.gpu.nests import number, over
from fad.schedule.gpu.products import Contraction
from fad.schedule.gpu.routines import element, place
from fad.tape import BOOL


def _met(slide: Slide, window: Index, tap: Index) -> tuple[Index, Expr]:
    """The element that a tap meets in a window, and whether it exists."""
    at = window * slide.stride + tap * slide.dilation - slide.before
    return at, inside(at, slide.size)


def _meeting(slide: Slide, at: Index, tap: Index) -> tuple[Index, Expr]:
    """The window in which a tap meets an element, and whether it exists."""
    distance = at + slide.before - tap * slide.dilation
    window = distance // slide.stride
    return window, all_of(inside(distance % slide.stride, 1), inside(window, slide.count))


def _or_zero(
    region: Region, front: Sequence[Index], row: tuple[Index, Expr], column: tuple[Index, Expr]
) -> Expr:
    value = element(region, *front, row[0], column[0], trusted=False)
    return apply("where", value.dtype, all_of(row[1], column[1]), value, literal(0, value.dtype))


def convolution(op: Convolution, call: Call) -> Contraction:
    """The rows of the product are the result's channels, and each group is a product of its own."""
    (result,) = call.outputs
    regions = dict(zip([*op.takes, op.gives], [*call.inputs[:2], result], strict=True))
    x, weight, y = (regions[name] for name in ("x", "weight", "y"))
    group = Axis.fresh(x.shape[1])
    g, dtype = Index.of(group), result.buffer.dtype
    taps, windows = weight.shape[2:], (y.shape[0], *y.shape[3:])
    pixels, backwards = (x.shape[0], *x.shape[3:]), (weight.shape[1], *weight.shape[3:])

    def in_window(tap: Index, window: Index) -> Expr:
        (c, i, j), (n, u, v) = unravel(tap, taps), unravel(window, windows)
        return _or_zero(x, (n, g, c), _met(op.rows, u, i), _met(op.columns, v, j))

    def over_pixel(tap: Index, pixel: Index) -> Expr:
        (o, i, j), (n, h, w) = unravel(tap, backwards), unravel(pixel, pixels)
        return _or_zero(y, (n, g, o), _meeting(op.rows, h, i), _meeting(op.columns, w, j))

    def meets_pixel(tap: Index, pixel: Index) -> Expr:
        (_, i, j), (_, h, w) = unravel(tap, backwards), unravel(pixel, pixels)
        return all_of(_meeting(op.rows, h, i)[1], _meeting(op.columns, w, j)[1])

    def in_image(channel: Index, flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
        n, *plane = unravel(flat, shape)
        return n, g, channel, *plane

    def backward_weight(c: Index, tap: Index) -> Expr:
        o, i, j = unravel(tap, backwards)
        return element(weight, g, o, c, i, j)

    def stored(row: Index, column: Index, total: Expr) -> Store:
        for bias in call.inputs[2:]:
            total = apply("add", dtype, total, element(bias, g, row))
        if op.gives == "weight":
            at = (g, row, *unravel(column, taps))
        else:
            at = in_image(row, column, windows if op.gives == "y" else pixels)
        return Store(result.buffer, place(result, *at), total, "add" if op.adds else None, source=call.source)

    rows, columns, depth, left, right = {
        "y": (
            y.shape[2],
            windows,
            taps,
            lambda o, tap: element(weight, g, o, *unravel(tap, taps)),
            in_window,
        ),
        "x": (x.shape[2], pixels, backwards, backward_weight, over_pixel),
        "weight": (
            y.shape[2],
            taps,
            windows,
            lambda o, window: element(y, *in_image(o, window, windows)),
            lambda window, tap: in_window(tap, window),
        ),
    }[op.gives]
    shape = rows, math.prod(columns), math.prod(depth)
    along_k, is_term = (True, op.gives == "weight"), meets_pixel if op.gives == "x" else None
    return Contraction(
        [group], shape, dtype, left, right, stored, along_k, call.source, op.zero_wins, is_term
    )


def pooling(op: Pool, call: Call) -> Block:
    source, result = call.inputs[0], call.outputs[0]
    axes, taps = (
        [Axis.fresh(n) for n in result.shape],
        [Axis.fresh(op.rows.taps), Axis.fresh(op.columns.taps)],
    )
    plane, row, column = point = [Index.of(axis) for axis in axes]
    find = _meeting if isinstance(op, PoolSpread) else _met
    (h, has_row), (w, has_column) = (
        find(op.rows, row, Index.of(taps[0])),
        find(op.columns, column, Index.of(taps[1])),
    )
    value, exists = element(source, plane, h, w, trusted=False), all_of(has_row, has_column)
    own = [Buffer(1, region.buffer.dtype, "a window's result") for region in call.outputs]
    total = load(own[0], ZERO)
    if isinstance(op, MaxPool):
        winner, tap = load(own[1], ZERO), apply("cast", own[1].dtype, position(number(taps)))
        wins = apply("less", BOOL, winner, literal(0, winner.dtype))
        for test in (apply("less", BOOL, total, value), apply("not_equal", BOOL, value, value)):
            wins = apply("bitwise_or", BOOL, wins, test)
        flag = Buffer(1, BOOL, "whether a tap wins")
        updates = (
            Store(buffer, ZERO, new, when=load(flag, ZERO))
            for buffer, new in zip(own, (value, tap), strict=True)
        )
        step: Block = (Store(flag, ZERO, all_of(exists, wins)), *updates)
        private = (*own, flag)
    else:
        for winners in call.inputs[1:]:
            winner = element(winners, *((plane, h, w) if find is _meeting else point), trusted=False)
            exists = all_of(
                exists, apply("equal", BOOL, winner, apply("cast", winner.dtype, position(number(taps))))
            )
        step, private = (
            (Store(own[0], ZERO, apply("add", total.dtype, total, value), when=exists),),
            (own[0],),
        )
    for axis in reversed(taps):
        step = (Loop(axis, step, Order.SERIAL),)
    starts = [
        Store(buffer, ZERO, literal(start, buffer.dtype)) for buffer, start in zip(own, (0, -1), strict=False)
    ]
    ends = [
        Store(region.buffer, place(region, *point), load(buffer, ZERO), source=call.source)
        for region, buffer in zip(call.outputs, own, strict=True)
    ]
    return over(axes, (*starts, *step, *ends), private)

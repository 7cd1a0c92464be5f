"""Convolution and pooling of images laid out as (batch, channels, height, width)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, ShapeError
from fad.nn.layers import linear
from fad.numpy.protocol.operands import Array, floats, pair, whole
from fad.ops.convolution import Convolution, Slide
from fad.ops.pooling import MaxPool, PoolSum, max_pool
from fad.trace.lifting import wrap
from fad.trace.tracer import Tracer

Pair = int | Sequence[int]
_LARGEST = 2**30  # routines number the places of a row, and the taps of a window, in 32 bits


def _check_images(x: Array, function: str) -> None:
    if x.ndim not in (3, 4):
        raise ShapeError(
            f"{function} takes images of shape (batch, channels, height, width) or (channels, height, width), "
            f"not {x.shape}.",
            "Add the missing axes with x[:, None], or reshape x."
            if x.ndim < 3
            else "Reshape x, or use fad.vmap.",
        )
    if 0 in x.shape[-2:]:
        raise ShapeError(f"{function} cannot take images without rows or columns, as in shape {x.shape}.")


def _check_fit(rows: Slide, columns: Slide, function: str) -> None:
    padded = [s.before + s.size + s.after for s in (rows, columns)]
    spans = [(s.taps - 1) * s.dilation + 1 for s in (rows, columns)]
    if rows.count < 1 or columns.count < 1:
        raise ShapeError(
            f"{function}'s window spans {spans[0]}x{spans[1]}, "
            f"but the image is only {padded[0]}x{padded[1]} with its padding.",
            "Use a smaller window or more padding, and check that x is (batch, channels, height, width).",
        )
    if max(*padded, rows.taps * columns.taps) > _LARGEST:
        raise ShapeError(f"{function} takes padded sides and windows of at most {_LARGEST:,} elements.")


def _slide(size: int, taps: int, stride: int, before: int, after: int, dilation: int = 1) -> Slide:
    """A stride past the end and a dilation of one tap mean nothing, so they are made small."""
    return Slide(size, taps, min(stride, before + size + after), before, after, dilation if taps > 1 else 1)


def _paddings(padding: Any, spans: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(side, side) for side in pair(padding, "padding", 0)]
    if padding not in ("valid", "same"):
        raise ArgumentError(f"padding must be 'valid', 'same', an int or a pair of ints, not {padding!r}.")
    if padding == "same" and max(strides) > 1:
        raise ArgumentError("padding='same' needs a stride of 1.", "Give the padding as numbers.")
    return [(span // 2, span - span // 2) if padding == "same" else (0, 0) for span in spans]


def _check_filters(x: Array, w: Array, b: Array, groups: int) -> None:
    if w.ndim != 4 or 0 in w.shape[2:]:
        raise ShapeError(
            "conv2d takes weights of shape (output channels, input channels / groups, height, width), "
            f"not {w.shape}."
        )
    if x.shape[-3] != groups * w.shape[1]:
        raise ShapeError(
            f"weights of shape {w.shape} with groups={groups} need {groups * w.shape[1]} input channels, "
            f"but x of shape {x.shape} has {x.shape[-3]}.",
            "Channels come before height and width: np.moveaxis(x, -1, -3) moves them there from the end.",
        )
    if w.shape[0] % groups:
        raise ShapeError(f"{w.shape[0]} output channels cannot be split into {groups} groups.")
    if b is not None and b.shape != w.shape[:1]:
        raise ShapeError(f"weights of shape {w.shape} need a bias of shape {w.shape[:1]}, not {b.shape}.")


def conv2d(
    x: Array,
    w: Array,
    b: Array = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates images with filters `w` of shape (output channels, input channels / groups, height, width).

    `padding` adds zeros on both sides, and may also be "valid" or "same".
    """
    x, w, b = floats({"x": x, "w": w}, b=b)
    groups = whole(groups, "groups", 1)
    _check_images(x, "conv2d")
    _check_filters(x, w, b, groups)
    strides, dilations = pair(stride, "stride", 1), pair(dilation, "dilation", 1)
    sides = _paddings(padding, [(w.shape[2 + d] - 1) * dilations[d] for d in (0, 1)], strides)
    rows, columns = (
        _slide(x.shape[d - 2], w.shape[2 + d], strides[d], *sides[d], dilations[d]) for d in (0, 1)
    )
    _check_fit(rows, columns, "conv2d")

    if (
        groups == 1
        and x.size
        and all(slide.taps == slide.size and not slide.after for slide in (rows, columns))
    ):
        flat = linear(x.reshape(*x.shape[:-3], -1), w.reshape(len(w), math.prod(w.shape[1:])), b)
        return flat[..., None, None]  # one window covers the image, which is a dense layer

    op = Convolution("y", rows, columns, adds=b is not None)
    extents = {"n": x.shape[0] if x.ndim == 4 else 1, "g": groups, "c": w.shape[1], "o": w.shape[0] // groups}
    operands = [x.reshape(op.shape("x", extents)), w.reshape(op.shape("weight", extents))]
    if b is not None:
        operands.append(np.broadcast_to(b.reshape(groups, extents["o"], 1, 1), op.shape("y", extents)))
    shape = (*x.shape[:-3], w.shape[0], rows.count, columns.count)
    if isinstance(x, Tracer):
        return wrap(ops.reshape(op(*(operand.atom for operand in operands)), shape))
    with np.errstate(all="ignore"):
        return op.compute(*operands).reshape(shape)


def _windows(x: Array, size: Pair, stride: Pair | None, padding: Pair, function: str) -> tuple[Slide, Slide]:
    _check_images(x, function)
    sizes, sides = pair(size, "size", 1), pair(padding, "padding", 0)
    strides = sizes if stride is None else pair(stride, "stride", 1)
    if any(2 * side > taps for side, taps in zip(sides, sizes, strict=True)):
        raise ArgumentError(f"padding may be at most half of the window, but it is {sides} for {sizes}.")
    rows, columns = (_slide(x.shape[d - 2], sizes[d], strides[d], sides[d], sides[d]) for d in (0, 1))
    _check_fit(rows, columns, function)
    return rows, columns


def max_pool2d(x: Array, size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Array:
    """Each window's maximum. The first of equal elements gets the whole gradient, and NaN propagates."""
    (x,) = floats({"x": x})
    rows, columns = _windows(x, size, stride, padding, "max_pool2d")
    if isinstance(x, Tracer):
        return wrap(max_pool(x.atom, rows, columns))
    return MaxPool(rows, columns).evaluate(x)[0]


def avg_pool2d(
    x: Array, size: Pair, stride: Pair | None = None, padding: Pair = 0, *, count_include_pad: bool = True
) -> Array:
    """Each window's mean. Padding counts as zeros, unless `count_include_pad` is false."""
    (x,) = floats({"x": x})
    rows, columns = _windows(x, size, stride, padding, "avg_pool2d")
    if all(slide.taps == slide.size and not slide.before for slide in (rows, columns)):
        return np.mean(x, axis=(-2, -1), keepdims=True)
    op = PoolSum(rows, columns)
    sums: Array = wrap(op(x.atom)) if isinstance(x, Tracer) else op.compute(x)
    return sums / (
        rows.taps * columns.taps if count_include_pad else op.compute(np.ones(x.shape[-2:], x.dtype))
    )

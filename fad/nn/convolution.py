"""Convolutions of sequences, images and volumes, and their transposes. All run as those of images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, ShapeError
from fad.nn.layers import linear
from fad.nn.windows import AXES, STILL, Sizes, check_fit, check_input, for_each_axis, slide
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import Array, floats, whole
from fad.ops.convolution import Convolution, Slide
from fad.tape import Shape
from fad.trace.lifting import wrap
from fad.trace.tracer import Tracer


def _paddings(padding: Any, spans: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(side, side) for side in for_each_axis(padding, "padding", 0, len(spans))]
    if padding not in ("valid", "same"):
        raise ArgumentError(f"padding must be 'valid', 'same', an int or one for each axis, not {padding!r}.")
    if padding == "same" and max(strides) > 1:
        raise ArgumentError("padding='same' needs a stride of 1.", "Give the padding as numbers.")
    return [(span // 2, span - span // 2) if padding == "same" else (0, 0) for span in spans]


def _check_filters(x: Array, w: Array, b: Array, groups: int, function: str, rank: int) -> None:
    is_transposed = "transpose" in function
    first, second = ("input", "output") if is_transposed else ("output", "input")
    if w.ndim != rank + 2 or 0 in w.shape[2:]:
        raise ShapeError(
            f"{function} takes weights of shape ({first} channels, {second} channels / groups, {AXES[rank]}), "
            f"not {w.shape}."
        )
    inputs, outputs = (len(w), groups * w.shape[1]) if is_transposed else (groups * w.shape[1], len(w))
    if x.shape[-rank - 1] != inputs:
        raise ShapeError(
            f"weights of shape {w.shape} with groups={groups} need {inputs} input channels, "
            f"but x of shape {x.shape} has {x.shape[-rank - 1]}.",
            f"Channels come before {AXES[rank].replace(', w', ' and w')}: "
            f"np.moveaxis(x, -1, {-rank - 1}) moves them there from the end.",
        )
    if len(w) % groups:
        raise ShapeError(f"{len(w)} {first} channels cannot be split into {groups} groups.")
    if b is not None and b.shape != (outputs,):
        raise ShapeError(f"weights of shape {w.shape} need a bias of shape {(outputs,)}, not {b.shape}.")


def _applied(op: Convolution, operands: Sequence[Array], shape: Shape) -> Array:
    if isinstance(operands[0], Tracer):
        return wrap(ops.reshape(op(*(operand.atom for operand in operands)), shape))
    with np.errstate(all="ignore"):
        return op.compute(*operands).reshape(shape)


def _planar(x: Array, w: Array, b: Array, groups: int, rows: Slide, columns: Slide) -> Array:
    """For operands of four axes."""
    if (
        groups == 1
        and x.size
        and all(s.taps == s.size and s.dilation == 1 and not s.after for s in (rows, columns))
    ):
        flat = linear(x.reshape(x.shape[0], -1), w.reshape(len(w), math.prod(w.shape[1:])), b)
        return flat[..., None, None]  # one window covers the image, which is a dense layer
    op = Convolution("y", rows, columns, adds=b is not None)
    extents = {"n": x.shape[0], "g": groups, "c": w.shape[1], "o": len(w) // groups}
    operands = [x.reshape(op.shape("x", extents)), w.reshape(op.shape("weight", extents))]
    if b is not None:
        operands.append(np.broadcast_to(b.reshape(groups, extents["o"], 1, 1), op.shape("y", extents)))
    return _applied(op, operands, (x.shape[0], len(w), rows.count, columns.count))


def _solid(x: Array, w: Array, b: Array, groups: int, depth: Slide, rows: Slide, columns: Slide) -> Array:
    """Each window along the depth is an image, with a channel for each tap of each of its own."""
    padded = np.pad(x, [(0, 0), (0, 0), (depth.before, depth.after), (0, 0), (0, 0)])
    taps = [padded[:, :, t * depth.dilation :: depth.stride][:, :, : depth.count] for t in range(depth.taps)]
    images = np.stack([np.moveaxis(tap, 2, 1) for tap in taps], axis=3)
    images = images.reshape(len(x) * depth.count, x.shape[1] * depth.taps, *x.shape[3:])
    y = _planar(images, w.reshape(len(w), w.shape[1] * depth.taps, *w.shape[3:]), b, groups, rows, columns)
    return np.moveaxis(y.reshape(len(x), depth.count, *y.shape[1:]), 1, 2).copy()


def _convolved(
    rank: int, operands: Sequence[Array], stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    (x, w, b), function, groups = operands, f"conv{rank}d", whole(groups, "groups", 1)
    check_input(x, function, rank)
    _check_filters(x, w, b, groups, function, rank)
    strides, dilations = (
        for_each_axis(stride, "stride", 1, rank),
        for_each_axis(dilation, "dilation", 1, rank),
    )
    sides = _paddings(padding, [(w.shape[2 + d] - 1) * dilations[d] for d in range(rank)], strides)
    slides = [
        slide(x.shape[d - rank], w.shape[2 + d], strides[d], *sides[d], dilations[d]) for d in range(rank)
    ]
    check_fit(slides, function)
    batch = x if x.ndim == rank + 2 else x[None]
    if rank == 1:
        y = _planar(batch[:, :, None], w[:, :, None], b, groups, STILL, slides[0])[:, :, 0]
    else:
        y = _planar(batch, w, b, groups, *slides) if rank == 2 else _solid(batch, w, b, groups, *slides)
    return y if x.ndim == rank + 2 else y[0]


@in_single
def conv2d(
    x: Array,
    w: Array,
    b: Array = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates images with filters `w` of shape (output channels, input channels / groups, height, width).

    `padding` adds zeros on both sides, and may also be "valid" or "same".
    """
    return _convolved(2, floats({"x": x, "w": w}, b=b), stride, padding, dilation, groups)


@in_single
def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` for sequences of shape (batch, channels, length)."""
    operands = floats({"input": input, "weight": weight}, bias=bias)
    return _convolved(1, operands, stride, padding, dilation, groups)


@in_single
def conv3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` for volumes of shape (batch, channels, depth, height, width)."""
    operands = floats({"input": input, "weight": weight}, bias=bias)
    return _convolved(3, operands, stride, padding, dilation, groups)


def _undone(count: int, taps: int, stride: int, side: int, extra: int, dilation: int) -> Slide:
    """The slide that has `count` windows, over an axis with `extra` elements more than it needs."""
    if extra >= max(stride, dilation):
        raise ArgumentError(f"output_padding must be less than the stride or the dilation, not {extra}.")
    size = (count - 1) * stride - 2 * side + dilation * (taps - 1) + extra + 1
    if size < 1:
        raise ShapeError(f"a padding of {side} leaves nothing of a result of {size + 2 * side} elements.")
    return slide(size, taps, stride, side, side, dilation)


def _transposed(
    rank: int, operands: Sequence[Array], stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Array:
    (y, w, b), function, groups = operands, f"conv_transpose{rank}d", whole(groups, "groups", 1)
    check_input(y, function, rank)
    _check_filters(y, w, b, groups, function, rank)
    settings = (
        (stride, "stride", 1),
        (padding, "padding", 0),
        (extra, "output_padding", 0),
        (dilation, "dilation", 1),
    )
    slides = list(map(_undone, y.shape[-rank:], w.shape[2:], *(for_each_axis(*s, rank) for s in settings)))
    check_fit(slides, function)
    front = y.shape[: -rank - 1]
    # An output_padding of a whole stride makes room for windows that the input does not have.
    y = np.pad(
        y,
        [(0, 0)] * (y.ndim - rank) + [(0, s.count - n) for s, n in zip(slides, y.shape[-rank:], strict=True)],
    )
    op = Convolution("x", slides[0] if rank == 2 else STILL, slides[-1])
    extents = {"n": math.prod(front), "g": groups, "c": w.shape[1], "o": len(w) // groups}
    shape = (*front, groups * w.shape[1], *(s.size for s in slides))
    x = _applied(op, [w.reshape(op.shape("weight", extents)), y.reshape(op.shape("y", extents))], shape)
    return x if b is None else x + b.reshape(len(b), *[1] * rank)


@in_single
def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The transpose of `conv1d`. `weight` has shape (input channels, output channels / groups, length)."""
    operands = floats({"input": input, "weight": weight}, bias=bias)
    return _transposed(1, operands, stride, padding, output_padding, groups, dilation)


@in_single
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The transpose of `conv2d`. `weight` has shape (input channels, output channels / groups, height, width)."""
    operands = floats({"input": input, "weight": weight}, bias=bias)
    return _transposed(2, operands, stride, padding, output_padding, groups, dilation)

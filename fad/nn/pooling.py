"""The maximum or the mean of each window of a sequence or an image."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad.errors import ArgumentError
from fad.nn.windows import STILL, Sizes, check_fit, check_input, for_each_axis, slide
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import Array, converted, floats
from fad.ops.convolution import Slide
from fad.ops.pooling import MaxPool, PoolSum, max_pool
from fad.tape import INDEX, emit
from fad.trace.lifting import wrap
from fad.trace.tracer import Tracer


def _rounded_up(s: Slide) -> Slide:
    """With one more window, if that covers elements which are left over and starts before the padding does."""
    spare = (s.before + s.size + s.after - (s.taps - 1) * s.dilation - 1) % s.stride
    is_added = spare and s.count * s.stride < s.before + s.size
    return dataclasses.replace(s, after=s.after + s.stride - spare) if is_added else s


def _windows(
    x: Array,
    function: str,
    rank: int,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    dilation: Any = 1,
) -> list[Slide]:
    check_input(x, function, rank)
    sizes = for_each_axis(size, "size" if rank == 2 else "kernel_size", 1, rank)
    sides, dilations = (
        for_each_axis(padding, "padding", 0, rank),
        for_each_axis(dilation, "dilation", 1, rank),
    )
    strides = sizes if stride is None else for_each_axis(stride, "stride", 1, rank)
    if any(2 * side > taps for side, taps in zip(sides, sizes, strict=True)):
        raise ArgumentError(f"padding may be at most half of the window, but it is {sides} for {sizes}.")
    slides = list(map(Slide, x.shape[-rank:], sizes, strides, sides, sides, dilations))
    slides = [slide(*dataclasses.astuple(_rounded_up(s) if ceil_mode else s)) for s in slides]
    check_fit(slides, function)
    return slides


def _maxima(x: Array, rows: Slide, columns: Slide) -> Array:
    return (
        wrap(max_pool(x.atom, rows, columns))
        if isinstance(x, Tracer)
        else MaxPool(rows, columns).evaluate(x)[0]
    )


@in_single
def max_pool2d(
    x: Array, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, *, ceil_mode: bool = False
) -> Array:
    """Each window's maximum. The first of equal elements gets the whole gradient, and NaN propagates."""
    (x,) = floats({"x": x})
    return _maxima(x, *_windows(x, "max_pool2d", 2, size, stride, padding, ceil_mode))


@in_single
def max_pool1d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """`max_pool2d` for sequences of shape (batch, channels, length). With `return_indices`, (maxima, their places)."""
    (x,) = floats({"input": input})
    (s,) = _windows(x, "max_pool1d", 1, kernel_size, stride, padding, ceil_mode, dilation)
    images, rows, columns = x[..., None, :], STILL, s
    if s.dilation > 1:  # a row for each tap
        padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(s.before, s.after)], constant_values=-np.inf)
        images = np.stack(
            [padded[..., t * s.dilation :: s.stride][..., : s.count] for t in range(s.taps)], axis=-2
        )
        rows, columns = Slide(s.taps, s.taps), Slide(s.count, 1)
    maxima = _maxima(images, rows, columns)[..., 0, :]
    if not return_indices:
        return maxima
    op = MaxPool(rows, columns)
    winners: Array = wrap(emit(op, images.atom)[1]) if isinstance(x, Tracer) else op.evaluate(images)[1]
    places = converted(winners[..., 0, :], INDEX) * s.dilation + np.array(s.elements(0))
    return maxima, np.where(
        places < 0, places % s.dilation, places
    )  # padding may tie with an element of -inf


def _counts(s: Slide, least: int, most: int) -> np.ndarray:
    """How many taps of each window fall from `least` to `most`."""
    starts = np.array(s.elements(0))
    return np.minimum(starts + s.taps, most) - np.maximum(starts, least)


def _means(x: Array, slides: Sequence[Slide], count_include_pad: bool) -> Array:
    if all(s.taps == s.size and not s.after for s in slides):
        return np.mean(x, axis=(-2, -1), keepdims=True)
    op = PoolSum(*slides)
    sums: Array = wrap(op(x.atom)) if isinstance(x, Tracer) else op.compute(x)
    margins = [s.before if count_include_pad else 0 for s in slides]
    counts = np.outer(*(_counts(s, -m, s.size + m) for s, m in zip(slides, margins, strict=True)))
    return sums / (int(counts[0, 0]) if np.all(counts == counts[0, 0]) else counts.astype(x.dtype))


@in_single
def avg_pool2d(
    x: Array,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    *,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> Array:
    """Each window's mean. Padding counts as zeros, unless `count_include_pad` is false."""
    (x,) = floats({"x": x})
    return _means(x, _windows(x, "avg_pool2d", 2, size, stride, padding, ceil_mode), count_include_pad)


@in_single
def avg_pool1d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """`avg_pool2d` for sequences of shape (batch, channels, length)."""
    (x,) = floats({"input": input})
    slides = _windows(x, "avg_pool1d", 1, kernel_size, stride, padding, ceil_mode)
    return _means(x[..., None, :], [STILL, *slides], count_include_pad)[..., 0, :]

"""Dense layers, embeddings, normalisation and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fad import random
from fad.api.rules import stop_gradient
from fad.errors import ArgumentError, IndexingError, ShapeError
from fad.numpy.protocol.core import axis_number, guarded
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import (
    Array,
    check,
    converted,
    floats,
    integers,
    number,
    setting,
    sizes,
    whole,
)
from fad.tape import INDEX, Shape
from fad.tape.dtypes import working
from fad.trace.lifting import lift
from fad.trace.tracer import Tracer


def check_shapes(shape: Shape, reason: str, **operands: Array) -> None:
    for name, x in operands.items():
        if x is not None and x.shape != shape:
            raise ShapeError(f"{name} must have shape {shape} {reason}, not {x.shape}.")


@in_single
def linear(x: Array, w: Array, b: Array = None) -> Array:
    """x @ w.T + b, for `w` of shape (outputs, inputs)."""
    x, w, b = floats({"x": x, "w": w}, b=b)
    if w.ndim not in (1, 2) or x.shape[-1:] != w.shape[-1:]:
        raise ShapeError(
            f"weights of shape {w.shape} do not fit x of shape {x.shape}.",
            "The weights have shape (outputs, inputs), and the inputs are the last axis of x.",
        )
    if b is None:
        return x @ w.T
    if b.shape:
        check_shapes(w.shape[:-1], f"for weights of shape {w.shape}", b=b)
    return x @ w.T + b


def embedding(indices: Array, weight: Array, padding_idx: int | None = None) -> Array:
    """The rows of `weight` at `indices`. The gradient touches only those rows, and never row `padding_idx`."""
    indices, (weight,) = integers(indices, "indices"), floats({"weight": weight})
    if weight.ndim != 2:
        raise ShapeError(f"an embedding's weight has shape (rows, features), not {weight.shape}.")
    rows, places = len(weight), converted(indices, INDEX)
    fault = lambda bad: IndexingError(f"index {bad:.0f} is out of range for an embedding of {rows} rows.")
    check((places >= 0) & (places < rows), indices, fault)
    picked = np.take(lift(weight) if isinstance(places, Tracer) else weight, places, axis=0)
    if padding_idx is None:
        return picked
    padding_idx = whole(padding_idx, "padding_idx")
    if not -rows <= padding_idx < rows:
        raise IndexingError(f"padding_idx {padding_idx} is out of range for an embedding of {rows} rows.")
    return np.where((places == padding_idx % rows)[..., None], stop_gradient(picked), picked)


def one_hot(tensor: Array, num_classes: int = -1) -> Array:
    """int64 with a new last axis, which is 1 at each class number. By default the greatest number is the last class."""
    labels, classes = (
        converted(integers(tensor, "the class numbers"), INDEX),
        whole(num_classes, "num_classes", -1),
    )
    if classes < 0:
        if not labels.size:
            raise ArgumentError(
                "one_hot cannot tell the number of classes from an empty array.", "Pass num_classes."
            )
        classes = whole(np.max(labels) + 1, "num_classes")
    fault = lambda bad: IndexingError(f"label {bad:.0f} is out of range for {classes} classes.")
    check((labels >= 0) & (labels < classes), labels, fault)
    return converted(labels[..., None] == np.arange(classes), INDEX)


def _moments(x: Array, axes: tuple[int, ...], count: int) -> tuple[Array, Array]:
    """The mean, and the variance about it: the mean of the squares would cancel."""
    mean = np.sum(x, axis=axes, keepdims=True) / count
    return mean, np.sum(np.square(x - mean), axis=axes, keepdims=True) / count


def _normalised(x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float) -> Array:
    y = (x - mean) * (1 / np.sqrt(var + converted(setting(eps, "eps"), x.dtype)))
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _last_axes(
    x: Array, normalized_shape: int | Sequence[int], **affine: Array
) -> tuple[tuple[int, ...], int]:
    """The axes that have `normalized_shape`, and the number of their elements."""
    shape = sizes(normalized_shape, "normalized_shape")
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"normalized_shape must be the last axes of x's shape {x.shape}, not {shape}.")
    check_shapes(shape, "like normalized_shape", **affine)
    return tuple(range(x.ndim - len(shape), x.ndim)), math.prod(shape)


@in_single
def layer_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
) -> Array:
    """Gives mean 0 and variance 1 over the last axes, which have `normalized_shape`, then scales and shifts."""
    x, weight, bias = floats({"x": x}, weight=weight, bias=bias)
    axes, count = _last_axes(x, normalized_shape, weight=weight, bias=bias)
    with np.errstate(all="ignore"):
        return _normalised(x, *_moments(x, axes, count), weight, bias, eps)


@in_single
def rms_norm(
    input: Array, normalized_shape: int | Sequence[int], weight: Array = None, eps: float | None = None
) -> Array:
    """Gives a root mean square of 1 over the last axes, then scales. By default `eps` is the dtype's epsilon."""
    x, weight = floats({"input": input}, weight=weight)
    axes, count = _last_axes(x, normalized_shape, weight=weight)
    with np.errstate(all="ignore"):
        square = np.sum(np.square(x), axis=axes, keepdims=True) / count
        return _normalised(x, 0, square, weight, None, float(np.finfo(x.dtype).eps) if eps is None else eps)


@in_single
def group_norm(
    input: Array, num_groups: int, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    """Normalises each sample within each group of its channels (axis 1), then scales and shifts each channel."""
    x, weight, bias = floats({"input": input}, weight=weight, bias=bias)
    groups = whole(num_groups, "num_groups", 1)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(
            f"group_norm takes shape (batch, channels, ...) with channels in {groups} equal groups, not {x.shape}."
        )
    check_shapes(x.shape[1:2], f"for an input of shape {x.shape}", weight=weight, bias=bias)
    shape = len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:])
    weight, bias = (None if v is None else v.reshape(*shape[1:3], 1) for v in (weight, bias))
    grouped = x.reshape(shape)
    with np.errstate(all="ignore"):
        moments = _moments(grouped, (2, 3), shape[2] * shape[3])
        return _normalised(grouped, *moments, weight, bias, eps).reshape(x.shape)


@in_single
def normalize(input: Array, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Array:
    """`input` over its p-norm along `dim`, or over `eps` where that is greater."""
    (x,), order = floats({"input": input}), float(guarded(number(p, "p"), "the order of a norm"))
    axes = tuple(
        axis_number(whole(d, "dim"), x.ndim) for d in (dim if isinstance(dim, tuple | list) else [dim])
    )
    least = converted(setting(eps, "eps"), x.dtype)
    with np.errstate(all="ignore"):
        norm = np.linalg.vector_norm(x, axis=axes, keepdims=True, ord=order)
        return x / np.where(norm < least, least, norm)


def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, tuple[Array, Array]]:
    """Normalises each channel (axis 1), and gives `(y, (mean, var))`.

    In training it uses the batch's own statistics, and moves the running ones towards them. Those
    keep their dtype, carry no derivative, and may both be None.
    """
    x, weight, bias = floats({"x": x}, weight=weight, bias=bias)
    dtype, x = x.dtype, converted(x, working(x.dtype))
    if x.ndim < 2:
        raise ShapeError(f"batch_norm takes x of shape (batch, channels, ...), not {x.shape}.")
    if (mean is None) != (var is None) or (mean is None and not training):
        raise ArgumentError("batch_norm needs both the running mean and var, or in training neither.")
    if mean is not None:
        mean, var = stop_gradient((*floats({"mean": mean}), *floats({"var": var})))
    check_shapes(x.shape[1:2], f"for x of shape {x.shape}", mean=mean, var=var, weight=weight, bias=bias)

    def by_channel(values: Array) -> Array:
        return (
            None if values is None else converted(values, x.dtype).reshape(x.shape[1:2] + (1,) * (x.ndim - 2))
        )

    axes = (0, *range(2, x.ndim))
    count = math.prod(x.shape[d] for d in axes)
    if training and count < 2:
        raise ShapeError(
            f"batch_norm needs several values for each channel in training, but x has shape {x.shape}."
        )
    with np.errstate(all="ignore"):
        used = _moments(x, axes, count) if training else (by_channel(mean), by_channel(var))
        y = _normalised(x, *used, by_channel(weight), by_channel(bias), eps)
        if training and mean is not None:
            rate, (own_mean, own_var) = setting(momentum, "momentum", 1), stop_gradient(used)
            moved = lambda old, new: converted(
                (1 - rate) * converted(old, working(old.dtype)) + rate * new.reshape(old.shape), old.dtype
            )
            mean, var = moved(mean, own_mean), moved(var, own_var * (count / (count - 1)))
    return converted(y, dtype), (mean, var)


@in_single
def dropout(x: Array, p: float = 0.5, training: bool = True, *, key: Array) -> Array:
    """In training, zeroes each element with probability `p` and scales the others by 1 / (1 - p)."""
    (x,), keep = floats({"x": x}), 1 - setting(p, "p", 1)
    if not training:
        return x.copy()[()]
    # The mask is drawn in float32 whatever x is, so that it does not depend on the precision.
    is_kept = random.bernoulli(key, converted(keep, np.float32), x.shape)
    with np.errstate(all="ignore"):
        return x * np.where(is_kept, converted(1 / keep, x.dtype), 0)

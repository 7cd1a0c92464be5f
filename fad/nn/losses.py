"""Losses."""

from __future__ import annotations

import math

import numpy as np

from fad.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from fad.nn.activations import below_maximum, log_parts, surprise
from fad.nn.layers import check_shapes
from fad.numpy.protocol.core import axis_number, common_shape
from fad.numpy.protocol.half import in_single, in_single_but
from fad.numpy.protocol.operands import (
    Array,
    array,
    check,
    choice,
    converted,
    floats,
    integers,
    setting,
    whole,
)
from fad.ops.softmax import Recycled
from fad.tape import INDEX
from fad.tape.dtypes import dtype_kind
from fad.trace.lifting import has_tracer, lift, wrap

_REDUCTIONS = "mean", "sum", "none"


def reduced(losses: Array, reduction: str, count: Array) -> Array:
    if choice(reduction, "reduction", _REDUCTIONS) == "none":
        return losses[()]
    return np.sum(losses) if reduction == "sum" else np.sum(losses) / count


def _compared(x: Array, target: Array) -> tuple[Array, Array]:
    x, target = floats({"x": x, "target": target})
    if math.prod(common_shape(x.shape, target.shape)) > max(x.size, target.size):
        raise ShapeError(
            f"x of shape {x.shape} cannot be compared with a target of shape {target.shape}.",
            "Give them the same shape. A column against a row would compare every pair.",
        )
    return x, target


@in_single
def mse_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The squared differences. One of the two may be repeated by broadcasting, but not both."""
    with np.errstate(all="ignore"):
        losses = np.square(np.subtract(*_compared(x, target)))
        return reduced(losses, reduction, losses.size)


@in_single
def l1_loss(input: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The absolute differences."""
    with np.errstate(all="ignore"):
        losses = np.abs(np.subtract(*_compared(input, target)))
        return reduced(losses, reduction, losses.size)


@in_single
def smooth_l1_loss(input: Array, target: Array, *, reduction: str = "mean", beta: float = 1.0) -> Array:
    """d ** 2 / (2 * beta) for differences d within `beta`, and abs(d) - beta / 2 for the others."""
    with np.errstate(all="ignore"):
        gap = np.subtract(*_compared(input, target))
        width = converted(setting(beta, "beta"), gap.dtype)
        losses = np.where(np.abs(gap) < width, 0.5 * gap * gap / width, np.abs(gap) - 0.5 * width)
        return reduced(losses, reduction, losses.size)


@in_single
def kl_div(input: Array, target: Array, *, reduction: str = "mean", log_target: bool = False) -> Array:
    """target * (log(target) - input), where `input` holds log-probabilities.

    The reduction "batchmean" gives the mean Kullback-Leibler divergence of a batch, and "mean" that of each element.
    """
    x, target = _compared(input, target)
    with np.errstate(all="ignore"):
        if log_target:
            losses = np.exp(target) * (target - x)
        else:
            losses = target * np.log(np.where(target == 0, 1, target)) - target * x
        if choice(reduction, "reduction", (*_REDUCTIONS, "batchmean")) == "batchmean":
            return np.sum(losses) / (len(x) if x.ndim else 1)
        return reduced(losses, reduction, losses.size)


@in_single_but("target", "weight", "pos_weight")
def binary_cross_entropy_with_logits(
    input: Array, target: Array, weight: Array = None, *, reduction: str = "mean", pos_weight: Array = None
) -> Array:
    """The cross-entropy of probabilities `target` under sigmoid(input). `pos_weight` multiplies the positive part."""
    (x,) = floats({"input": input})
    given = {"target": target, "weight": weight, "pos_weight": pos_weight}
    target, weight, pos_weight = (
        None if value is None and name != "target" else converted(array(value, name), x.dtype)
        for name, value in given.items()
    )
    check_shapes(x.shape, "like the input", target=target)
    for name, factor in (("weight", weight), ("pos_weight", pos_weight)):
        if factor is not None and common_shape(factor.shape, x.shape) != x.shape:
            raise ShapeError(f"{name} of shape {factor.shape} cannot be broadcast to the input's {x.shape}.")
    with np.errstate(all="ignore"):
        positive = target if pos_weight is None else target * pos_weight
        losses = positive * np.logaddexp(-x, 0) + (1 - target) * np.logaddexp(x, 0)
        return reduced(losses if weight is None else losses * weight, reduction, losses.size)


def _counted_labels(labels: Array, logits: Array, axis: int, ignore_index: int) -> tuple[Array, Array]:
    """The labels as int64, and which of them count."""
    shape, classes = logits.shape[:axis] + logits.shape[axis + 1 :], logits.shape[axis]
    wanted = f"integer labels of shape {shape}, or float probabilities of shape {logits.shape}"
    if labels.shape != shape:
        raise ShapeError(
            f"logits of shape {logits.shape} with their classes on axis {axis} need {wanted}, "
            f"but the labels are {labels.dtype} of shape {labels.shape}.",
            "If the classes are on another axis, pass it as `axis`.",
        )
    if labels.dtype.kind not in "iu":
        raise DTypeError(f"the labels are {labels.dtype}.", f"Pass {wanted}.")
    numbers = converted(labels, INDEX)
    counts = numbers != ignore_index
    fault = lambda bad: IndexingError(
        f"label {bad:.0f} is out of range for {classes} classes.",
        f"Labels run from 0 to {classes - 1}, and ignore_index={ignore_index} leaves a sample out.",
    )
    check(~counts | ((numbers >= 0) & (numbers < classes)), labels, fault)
    return numbers, counts


def _class_weights(weight: Array, scores: Array, axis: int) -> Array:
    classes = scores.shape[axis]
    if not classes:
        raise ShapeError(f"logits of shape {scores.shape} have no classes on axis {axis}.")
    if weight is None:
        return None
    weight = converted(array(weight, "weight"), scores.dtype)
    if weight.shape != (classes,):
        raise ShapeError(f"weight must have shape {(classes,)}, one for each class, not {weight.shape}.")
    return weight


def _picked(values: Array, numbers: Array, axis: int) -> Array:
    places = np.expand_dims(numbers, axis)
    return np.squeeze(np.take_along_axis(lift(values) if has_tracer(places) else values, places, axis), axis)


@in_single_but("weight")
def nll_loss(
    input: Array, target: Array, weight: Array = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Array:
    """Minus the log-probabilities of the classes `target`, which `input` holds along axis 1."""
    (x,), labels = floats({"input": input}), integers(target, "target")
    axis = axis_number(0 if x.ndim == 1 else 1, x.ndim)
    weight = _class_weights(weight, x, axis)
    numbers, counts = _counted_labels(labels, x, axis, whole(ignore_index, "ignore_index"))
    numbers, shares = np.where(counts, numbers, 0), converted(counts, x.dtype)
    if weight is not None:
        shares = shares * _picked(weight.reshape(*[1] * numbers.ndim, -1), numbers, numbers.ndim)
    with np.errstate(all="ignore"):
        return reduced(np.where(counts, -_picked(x, numbers, axis) * shares, 0), reduction, np.sum(shares))


def _mean_surprise(shifted: Array, is_label: Array, own: Array, weight: Array, axis: int) -> Array:
    """The mean over all classes, from the label's `own` surprise, which spares another pass of exponentials."""
    level = np.sum(np.where(is_label & (shifted > -np.inf), shifted, 0), axis=axis)
    if weight is None:
        return own + level - np.mean(shifted, axis=axis)
    return (own + level) * np.mean(weight) - np.mean(shifted * weight, axis=axis)


@in_single_but("labels", "weight")
def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    axis: int = 1,
    reduction: str = "mean",
    ignore_index: int = -100,
    weight: Array = None,
    label_smoothing: float = 0.0,
) -> Array:
    """The negative log-likelihood of `labels` under the softmax of `logits` along `axis`.

    Labels are class numbers, or probabilities of the logits' shape. `weight` has one number for each
    class, and `label_smoothing` moves that share of each label evenly onto all classes.
    """
    (logits,), labels = floats({"logits": logits}), array(labels, "labels")
    axis, ignore_index = whole(axis, "axis"), whole(ignore_index, "ignore_index")
    axis = 0 if logits.ndim == 1 and axis == 1 else axis_number(axis, logits.ndim)
    classes, dtype = logits.shape[axis], logits.dtype
    by_class = (classes,) + (1,) * (logits.ndim - axis - 1)
    weight = _class_weights(weight, logits, axis)
    weight = None if weight is None else weight.reshape(by_class)
    smoothing = converted(setting(label_smoothing, "label_smoothing", 1), dtype)
    is_smoothed = not (isinstance(smoothing, np.ndarray) and smoothing == 0)

    with np.errstate(all="ignore"):
        shifted = below_maximum(wrap(Recycled(None)(logits.atom)) if has_tracer(logits) else logits, axis)
        if dtype_kind(labels.dtype) == "f" and labels.shape == logits.shape:
            if ignore_index >= 0:
                raise ArgumentError("ignore_index applies only to integer labels, not to probabilities.")
            scores, normaliser = log_parts(shifted, (axis,))
            surprises = normaliser - scores if weight is None else (normaliser - scores) * weight
            losses = np.sum(converted(labels, dtype) * surprises, axis=axis)
            spread: Array = np.mean(surprises, axis=axis) if is_smoothed else None
            counts, count = None, losses.size
        else:
            numbers, counts = _counted_labels(labels, logits, axis, ignore_index)
            # A comparison fuses with the softmax in both sweeps, where a gather and its scatter would not.
            is_label = np.expand_dims(numbers, axis) == np.arange(classes).reshape(by_class)
            losses = surprise(shifted, is_label, axis)
            spread = _mean_surprise(shifted, is_label, losses, weight, axis) if is_smoothed else None
            shares = counts
            if weight is not None:
                shares = np.sum(np.where(is_label, weight, 0), axis=axis) * counts
                losses = losses * shares
            count = converted(np.sum(shares), dtype)
        if is_smoothed:  # a class masked with -inf must not count while the smoothing is 0
            losses = (1 - smoothing) * losses + smoothing * np.where(smoothing > 0, spread, 0)
        return reduced(losses if counts is None else np.where(counts, losses, 0), reduction, count)

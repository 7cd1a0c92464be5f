"""Losses."""

from __future__ import annotations

import math

import numpy as np

from fad.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from fad.nn.activations import below_maximum, log_parts, surprise
from fad.numpy.protocol.core import axis_number, common_shape
from fad.numpy.protocol.operands import Array, array, check, choice, converted, floats, setting, whole
from fad.tape import INDEX

_REDUCTIONS = "mean", "sum", "none"


def _reduced(losses: Array, reduction: str, count: Array) -> Array:
    if choice(reduction, "reduction", _REDUCTIONS) == "none":
        return losses[()]
    return np.sum(losses) if reduction == "sum" else np.sum(losses) / count


def mse_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The squared differences. One of the two may be repeated by broadcasting, but not both."""
    x, target = floats({"x": x, "target": target})
    if math.prod(common_shape(x.shape, target.shape)) > max(x.size, target.size):
        raise ShapeError(
            f"x of shape {x.shape} cannot be compared with a target of shape {target.shape}.",
            "Give them the same shape. A column against a row would compare every pair.",
        )
    with np.errstate(all="ignore"):
        losses = np.square(x - target)
        return _reduced(losses, reduction, losses.size)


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
    if not classes:
        raise ShapeError(f"logits of shape {logits.shape} have no classes on axis {axis}.")
    by_class = (classes,) + (1,) * (logits.ndim - axis - 1)
    if weight is not None:
        weight = converted(array(weight, "weight"), dtype)
        if weight.shape != (classes,):
            raise ShapeError(f"weight must have shape {(classes,)}, one for each class, not {weight.shape}.")
        weight = weight.reshape(by_class)
    smoothing = converted(setting(label_smoothing, "label_smoothing", 1), dtype)
    is_smoothed = not (isinstance(smoothing, np.ndarray) and smoothing == 0)

    with np.errstate(all="ignore"):
        shifted = below_maximum(logits, axis)
        scores, normaliser = log_parts(shifted, (axis,))
        surprises = normaliser - scores
        surprises = surprises if weight is None else surprises * weight
        if labels.dtype.kind == "f" and labels.shape == logits.shape:
            if ignore_index >= 0:
                raise ArgumentError("ignore_index applies only to integer labels, not to probabilities.")
            losses = np.sum(converted(labels, dtype) * surprises, axis=axis)
            counts, count = None, losses.size
        else:
            numbers, counts = _counted_labels(labels, logits, axis, ignore_index)
            # A comparison fuses with the softmax in both sweeps, where a gather and its scatter would not.
            is_label = np.expand_dims(numbers, axis) == np.arange(classes).reshape(by_class)
            losses = surprise(shifted, is_label, axis)
            shares = counts
            if weight is not None:
                shares = np.sum(np.where(is_label, weight, 0), axis=axis) * counts
                losses = losses * shares
            count = converted(np.sum(shares), dtype)
        if is_smoothed:  # a class masked with -inf must not count while the smoothing is 0
            spread = np.where(smoothing > 0, np.mean(surprises, axis=axis), 0)
            losses = (1 - smoothing) * losses + smoothing * spread
        return _reduced(losses if counts is None else np.where(counts, losses, 0), reduction, count)

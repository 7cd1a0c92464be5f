"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from fad.api.rules import stop_gradient
from fad.numpy.protocol.core import axis_number
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import Array, choice, converted, floats, number, whole
from fad.ops import pooling, special, table
from fad.ops import softmax as normalised
from fad.ops.elementwise import Elementwise
from fad.trace.lifting import atom, wrap
from fad.trace.tracer import Tracer


def _applied(row: Elementwise, x: Array) -> Array:
    return wrap(row(x.atom)) if isinstance(x, Tracer) else np.asarray(row.compute(x), x.dtype)[()]


@in_single
def relu(x: Array) -> Array:
    """max(x, 0), with slope 0 at 0."""
    return _applied(pooling.relu, *floats({"x": x}))


@in_single
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), without overflow."""
    return _applied(table.sigmoid, *floats({"x": x}))


@in_single
def gelu(x: Array, approximate: str = "none") -> Array:
    """x times the standard normal distribution function of x, or of its approximation by "tanh"."""
    (x,) = floats({"x": x})
    with np.errstate(all="ignore"):
        if choice(approximate, "approximate", ("none", "tanh")) == "none":
            return x * _applied(special.ndtr, x)
        # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel in the tail.
        return x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


@in_single
def silu(input: Array) -> Array:
    """x * sigmoid(x)."""
    (x,) = floats({"input": input})
    with np.errstate(all="ignore"):
        return x * sigmoid(x)


@in_single
def leaky_relu(input: Array, negative_slope: float = 0.01) -> Array:
    """x above 0, and `negative_slope` times x elsewhere."""
    (x,) = floats({"input": input})
    with np.errstate(all="ignore"):
        return np.where(x > 0, x, x * converted(number(negative_slope, "negative_slope"), x.dtype))[()]


@in_single
def elu(input: Array, alpha: float = 1.0) -> Array:
    """x above 0, and alpha * (exp(x) - 1) elsewhere."""
    (x,) = floats({"input": input})
    with np.errstate(all="ignore"):
        return np.where(x > 0, x, np.expm1(x) * converted(number(alpha, "alpha"), x.dtype))[()]


@in_single
def softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """log(1 + exp(beta * x)) / beta, or x where beta * x is above the threshold."""
    (x,) = floats({"input": input})
    sharpness, limit = (
        converted(number(*given), x.dtype) for given in ((beta, "beta"), (threshold, "threshold"))
    )
    with np.errstate(all="ignore"):
        return np.where(x * sharpness > limit, x, np.logaddexp(x * sharpness, 0) / sharpness)[()]


def below_maximum(x: Array, axis: int) -> Array:
    """`x` shifted so that `exp` cannot overflow. No softmax depends on the shift, so it needs no derivative."""
    return x - stop_gradient(np.max(x, axis=axis, keepdims=True)) if x.size else x


def log_parts(shifted: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Scores from `below_maximum` and the logarithm of their exponentials' sum, whose difference is `log_softmax`."""
    if isinstance(shifted, Tracer):
        scores = normalised.anchored(shifted.atom, axes)
        return wrap(scores), wrap(normalised.log_total(scores, axes))
    is_top = np.asarray(shifted == 0, shifted.dtype)  # its 1 would swamp the small terms
    rest, tops = (np.sum(x, axis=axes, keepdims=True) for x in (np.exp(shifted) - is_top, is_top))
    return shifted, np.log1p(rest + (tops - 1))


def normalised_exp(shifted: Array, axes: tuple[int, ...]) -> Array:
    """The softmax of scores from `below_maximum`."""
    if isinstance(shifted, Tracer):
        return wrap(normalised.softmax(shifted.atom, axes))
    powers = np.exp(shifted)
    return powers / np.sum(powers, axis=axes, keepdims=True)


def surprise(shifted: Array, is_label: Array, axis: int) -> Array:
    """Minus the `log_softmax` of the one score along `axis` that `is_label` picks."""
    if isinstance(shifted, Tracer):
        return np.squeeze(wrap(normalised.surprise(shifted.atom, atom(is_label), (axis,))), axis)
    return np.squeeze(log_parts(shifted, (axis,))[1], axis) - np.sum(
        np.where(is_label, shifted, 0), axis=axis
    )


def _shifted(x: Array, axis: int, dim: int | None) -> tuple[Array, tuple[int, ...]]:
    (x,) = floats({"x": x})
    axis = axis_number(whole(axis if dim is None else dim, "axis"), max(x.ndim, 1))
    return (below_maximum(x, axis), (axis,)) if x.ndim else (x - stop_gradient(x), ())


@in_single
def softmax(x: Array, axis: int = -1, *, dim: int | None = None) -> Array:
    """exp(x), scaled to sum to 1 along `axis`, for which `dim` is torch's name."""
    with np.errstate(all="ignore"):
        return normalised_exp(*_shifted(x, axis, dim))


@in_single
def log_softmax(x: Array, axis: int = -1, *, dim: int | None = None) -> Array:
    """The logarithm of `softmax`, accurate also where that underflows."""
    with np.errstate(all="ignore"):
        scores, normaliser = log_parts(*_shifted(x, axis, dim))
        return scores - normaliser

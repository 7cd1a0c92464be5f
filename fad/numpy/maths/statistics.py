"""Variances, averages and correlations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DivisionError, DTypeError, ShapeError, UnsupportedError
from fad.numpy.protocol.core import as_array, as_dtype, as_inexact, axis_numbers, kept_shape
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.complex.parts import partwise
from fad.tape import FLOAT
from fad.tape.dtypes import real_of
from fad.trace.lifting import Array, atom, wrap
from fad.trace.trace import require


def element_count(x: Array, axis: Any, keepdims: bool, where: Any) -> Any:
    """How many elements each result is taken over."""
    if where is True:
        return math.prod(x.shape[d] for d in axis_numbers(axis, x.ndim))
    return np.sum(np.broadcast_to(as_array(where), x.shape), axis, real_of(x.dtype), keepdims=keepdims)


@implements(np.var, method=True)
def var(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    x = as_inexact(a)
    wanted = as_dtype(dtype, x.dtype)
    if wanted.kind not in (x.dtype.kind, "c"):
        raise UnsupportedError(f"fad cannot trace a variance in {wanted}.", "Leave out `dtype`.")
    x = x.astype(wanted)
    centre = np.mean(x, axis, keepdims=True, where=where) if mean is None else mean
    deviations = x - centre
    squares = np.square(abs(deviations) if deviations.dtype.kind == "c" else deviations)
    total = np.sum(
        squares if dtype is None else squares.astype(x.dtype, copy=False),
        axis,
        keepdims=keepdims,
        where=where,
    )
    freedom = as_array(element_count(x, axis, keepdims, where) - (ddof if correction is None else correction))
    return total / np.maximum(freedom, 0).astype(total.dtype)


@implements(np.std, method=True)
def std(a: Array, axis: Any = None, dtype: Any = None, **options: Any) -> Array:
    return np.sqrt(var(a, axis, dtype, **options))


def _weights_along(weights: Array, x: Array, axis: Any) -> Array:
    if weights.shape == x.shape:
        return weights
    if axis is None:
        raise DTypeError(f"weights of shape {weights.shape} for an array of shape {x.shape} need an `axis`.")
    axes = axis_numbers(axis, x.ndim)
    if weights.shape != tuple(x.shape[d] for d in axes):
        raise ShapeError(f"weights of shape {weights.shape} do not fit axis {axis} of shape {x.shape}.")
    others = [d for d in range(x.ndim) if d not in axes]
    return weights.transpose(np.argsort(axes)).reshape(kept_shape(x.shape, others))


@implements(np.average)
def average(
    a: Array, axis: Any = None, weights: Array = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x = as_inexact(a)
    if weights is None:
        result = np.mean(x, axis, keepdims=keepdims)
        total = wrap(ops.cast(atom(element_count(x, axis, keepdims, True)), x.dtype))
    else:
        w = _weights_along(as_array(weights), x, axis).astype(np.result_type(x.dtype, atom(weights).dtype))
        total = np.sum(w, axis, keepdims=keepdims)
        require(table.not_equal(total.atom, 0), lambda _: DivisionError("the weights sum to zero."))
        result = np.sum(x * w, axis, keepdims=keepdims) / total
    return (result, ops.broadcast(total.atom, result.shape)) if returned else result


def _variables(a: Array, transposed: bool) -> Array:
    """One row for each variable."""
    x = as_array(a)
    if x.ndim > 2:
        raise ShapeError(f"a covariance needs an array of at most two axes, not of shape {x.shape}.")
    return x.T if transposed and x.ndim == 2 else np.atleast_2d(x)


def _observation_weights(weights: Array, count: int) -> Array:
    w = as_array(weights).astype(FLOAT)
    if w.shape != (count,):
        raise ShapeError(f"weights of shape {w.shape} do not fit {count} observations.")
    require(~(w.atom < 0), lambda _: ArgumentError("the weights of a covariance cannot be negative."))
    return w


@implements(np.cov)
def cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Array:
    rows = [_variables(m, not rowvar)]
    if y is not None:
        rows.append(_variables(y, not rowvar and len(np.atleast_2d(as_array(y))) != 1))
    x = np.concatenate(rows)
    x = x.astype(as_dtype(dtype, np.result_type(x.dtype, FLOAT)))
    ddof = int(not bias) if ddof is None else ddof
    given = [_observation_weights(w, x.shape[1]) for w in (fweights, aweights) if w is not None]
    if fweights is not None:
        require(atom(given[0] == np.rint(given[0])), lambda _: DTypeError("fweights must be whole numbers."))
    w: Array = math.prod(given) if given else None
    centre, total = average(x, 1, w, returned=True, keepdims=True)
    total, x = total[:1].real, x - centre.astype(x.dtype)
    freedom = total - (ddof if aweights is None else ddof * np.sum(w * given[-1]) / total)
    return np.squeeze((x @ (x if w is None else x * w).T.conj()) / np.maximum(freedom, 0))


@implements(np.corrcoef)
def corrcoef(x: Array, y: Array = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.shape:
        return c / c
    spread = np.sqrt(np.diagonal(c).real)
    return partwise(lambda part: atom(np.clip(wrap(part), -1, 1)), atom(c / spread[:, None] / spread))

"""Diagonals, triangles and the matrices that are built from them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ShapeError, UnsupportedError
from fad.numpy.arrays.selection import cycled
from fad.numpy.protocol import steps
from fad.numpy.protocol.casting import stored
from fad.numpy.protocol.core import as_array, as_dtype, as_order, as_shape, axis_numbers
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.reduce import Cumulate, flip, shifted
from fad.tape import INDEX, Atom, Type, full
from fad.tape.sizes import capacity
from fad.trace.lifting import Array, atom, convert, lift, writable
from fad.trace.trace import this_trace
from fad.trace.tracer import REWRITE, Tracer


def _diagonal_numbers(rows: Any, columns: Any = None) -> Atom:
    """For each place in a matrix, the number of its diagonal."""
    shape = as_shape([rows, rows if columns is None else columns])
    if any(n < 0 for n in shape):
        raise ShapeError(f"negative dimensions are not allowed: {shape}.")
    return ops.iota(shape, 1) - ops.iota(shape, 0)


@implements(np.eye, view=True)
def eye(N: int, M: Any = None, k: Any = 0, dtype: Any = None, order: str = "C") -> Tracer:
    ones = ops.cast(table.equal(_diagonal_numbers(N, M), convert(k, INDEX)), as_dtype(dtype))
    return steps.laid_out(ones, as_order(order, "C", "CF"))


@implements(np.identity)
def identity(n: int, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


@implements(np.tri)
def tri(N: int, M: Any = None, k: Any = 0, dtype: Any = None) -> Atom:
    return ops.cast(_diagonal_numbers(N, M) <= convert(k, INDEX), as_dtype(dtype))


def _triangle(is_lower: bool) -> Any:
    def triangle(m: Array, k: Any = 0) -> Atom:
        x, limit = atom(m), convert(k, INDEX)
        if not x.shape:
            raise ShapeError("an array without axes has no triangle.")
        numbers = _diagonal_numbers(*x.shape[-2:])
        return ops.where(numbers <= limit if is_lower else numbers >= limit, x, 0)

    return triangle


implements(np.tril)(_triangle(is_lower=True))
implements(np.triu)(_triangle(is_lower=False))


@implements(np.diagonal, method=True, view=True)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    x, offset = as_array(a), operator.index(offset)
    axes, starts = axis_numbers((axis1, axis2), x.ndim), (max(-offset, 0), max(offset, 0))
    ends, extreme = (
        [x.shape[d] - start for d, start in zip(axes, starts, strict=True)],
        this_trace().sizes.extreme,
    )
    length = extreme(max, extreme(min, *ends), 0)
    view = steps.picked(x, [ops.iota((length,)) + start for start in starts], axes, unique=True)
    view = steps.permuted(view, [*range(1, view.ndim), 0])
    return steps.broadcast(view, view.shape)  # which makes it read-only, as NumPy's is


@implements(np.trace, method=True)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return np.sum(as_array(diagonal(a, offset, axis1, axis2)), -1, dtype)


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Atom:
    x, k = as_array(v).ravel().atom, operator.index(k)
    spare = full(Type((abs(k),), x.dtype), 0)
    by_column = ops.concatenate([spare, x] if k > 0 else [x, spare])
    return ops.where(table.equal(_diagonal_numbers(by_column.size), k), by_column, 0)


@implements(np.diag, view=True)
def diag(v: Array, k: int = 0) -> Array:
    if lift(v).ndim not in (1, 2):
        raise ShapeError(f"np.diag takes a vector or a matrix, not an array of shape {lift(v).shape}.")
    return diagflat(v, k) if lift(v).ndim == 1 else diagonal(v, k)


@implements(np.fill_diagonal)
def fill_diagonal(a: Array, val: Array, wrap: bool = False) -> None:
    x, values = writable(a).atom, stored(val, a.dtype)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ShapeError(f"an array of shape {x.shape} has no main diagonal.")
    if wrap and x.shape[0] > x.shape[1] + 1:
        raise UnsupportedError("fad cannot trace np.fill_diagonal with wrap=True.", REWRITE)
    if values.size == 1 and x.ndim == 2:  # a choice fuses with what computes the matrix
        a.write(ops.where(table.equal(_diagonal_numbers(*x.shape), 0), ops.reshape(values, ()), x))
    elif values.size:
        line = ops.iota((min(x.shape),))
        a.write(ops.scatter(x, cycled(values, line.size), [line] * x.ndim, range(x.ndim), unique=True))


def _by_shape(function: Any) -> Any:
    """For functions that give indices into an array, and read only its shape."""

    def indices(arr: Array, *rest: Any, **options: Any) -> tuple[Tracer, ...]:
        return tuple(map(lift, function(np.broadcast_to(0, lift(arr).shape), *rest, **options)))

    return indices


for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    implements(_function)(_by_shape(_function))


@implements(np.vander)
def vander(x: Array, N: Any = None, increasing: bool = False) -> Atom:
    values = as_array(x)
    if values.ndim != 1:
        raise ShapeError(f"np.vander takes a vector, not an array of shape {values.shape}.")
    shape = as_shape([values.size, values.size if N is None else N])
    factors = ops.broadcast(convert(values[:, None], np.promote_types(values.dtype, int)), shape)
    if not capacity(factors.size):
        return factors
    powers = Cumulate("multiply", 1)(shifted(factors, 1, 1))
    return powers if increasing else flip(powers, 1)

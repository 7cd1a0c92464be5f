"""Conversions of arrays and numbers that work alike inside and outside a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fad import tree
from fad.buffer.layout import leaf_type
from fad.errors import ArgumentError, DTypeError, ShapeError
from fad.numpy.protocol.operands import check
from fad.runtime.compiled import Compiled
from fad.tape import FLOAT, Type, full
from fad.tape.dtypes import working
from fad.trace.leaves import as_host, is_on_gpu
from fad.trace.lifting import lift, wrap
from fad.trace.trace import active_trace
from fad.trace.tracer import Kind, Tracer

_F = TypeVar("_F", bound=Callable[..., Any])


def quietly(function: _F) -> _F:
    """Gradients may hold inf and NaN, and compiled code would not warn of them either."""

    @functools.wraps(function)
    def quiet(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return quiet  # type: ignore[return-value]


def where_it_lies(method: _F) -> _F:
    """For a buffer on a GPU, compiles the method and runs it there."""
    compiled = functools.cache(lambda: Compiled(method))

    @functools.wraps(method)
    def placed(buffer: Any, *args: Any, **kwargs: Any) -> Any:
        return (compiled() if is_on_gpu(buffer._arrays[-1]) else method)(buffer, *args, **kwargs)

    return placed  # type: ignore[return-value]


def zeros(type: Type, absent: bool = False) -> Any:
    """The zeros of an absent leaf are a read-only view of one number."""
    if active_trace():
        return wrap(full(type, 0), Kind.ARRAY)
    return np.broadcast_to(np.zeros((), type.dtype), type.shape) if absent else np.zeros(*type)


def _is_absent(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size > 1 and not any(value.strides)


def as_stored(value: Any) -> Any:
    """A sum as a buffer keeps it: a dense array even if it has no axes, so that it can be donated."""
    if active_trace():
        return wrap(lift(value).atom, Kind.ARRAY)
    return value if _is_absent(value) else np.asarray(value, order="C")


def unshared(total: Any) -> Any:
    """A sum that can be donated without harm to the given one."""
    return total if _is_absent(total) else total.copy()


def as_dtype(value: Any, dtype: np.dtype) -> Any:
    return value.astype(dtype) if isinstance(value, Tracer) else np.asarray(value, dtype)


def all_finite(arrays: Sequence[Any]) -> Any:
    finite = (np.all(np.isfinite(array)) for array in arrays if array is not None)
    return functools.reduce(np.logical_and, finite, np.True_)


def may_be_nonzero(entry: Any) -> bool:
    if isinstance(entry, Tracer):
        return entry.atom.fill != 0
    return entry is not None and entry.size > 0 and bool(entry.flat[0] or entry.any())


def narrowed(value: Any, dtype: np.dtype) -> Any:
    """Back from the dtype that a half's arithmetic is done in."""
    return value if value.dtype == dtype else value.astype(dtype)


def scaled(value: Any, factor: Any) -> Any:
    """The factor need not fit a half."""
    return narrowed(value * as_dtype(factor, working(value.dtype)), value.dtype)


def rescaled(total: Any, factor: Any) -> Any:
    """`total * factor` in the sum's dtype, or the sum itself if the factor is known to be 1."""
    if total is None or (not isinstance(factor, Tracer) and factor == 1):
        return total
    return scaled(total, factor)


def scalar(value: Any, what: str) -> Any:
    """One number as a float64."""
    if isinstance(value, bool):
        return np.float64(value)
    if not tree.is_numeric(value) or leaf_type(value, what).size != 1:
        raise ShapeError(f"the {what} must be one number, not {tree.describe(value)}.")
    if leaf_type(value, what).dtype.kind == "c":
        raise DTypeError(f"the {what} must be real, not {tree.describe(value)}.")
    return as_dtype(value if isinstance(value, Tracer) else as_host(value), FLOAT).reshape(())[()]


def non_negative(value: Any, what: str) -> Any:
    """One finite number of 0 or more as a float64. A traced one is checked on every call."""
    number = scalar(value, what)
    fault = lambda found: ArgumentError(f"the {what} must be a finite number of 0 or more, not {found}.")
    check((number >= 0) & (number < np.inf), number, fault)
    return number

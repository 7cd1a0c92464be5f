"""Evenly spaced numbers and coordinate grids, whose ends may be traced."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError
from fad.numpy.protocol.core import (
    as_array,
    as_dtype,
    as_extent,
    common_shape,
    guarded,
    is_fixed,
    result_type,
)
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.tape import FLOAT, Atom, Type, full
from fad.tape.sizes import Size
from fad.trace.lifting import Array, convert, lift, wrap
from fad.trace.trace import require


def _ends(start: Array, stop: Array, dtype: np.dtype) -> tuple[Atom, Atom]:
    first, last = convert(start, dtype), convert(stop, dtype)
    shape = common_shape(first.shape, last.shape)
    return ops.broadcast(first, shape), ops.broadcast(last, shape)


def _placed(values: Atom, axis: int, dtype: Any) -> Array:
    return np.moveaxis(as_array(wrap(ops.cast(values, as_dtype(dtype, values.dtype)))), 0, axis)


@implements(np.linspace)
def linspace(
    start: Array,
    stop: Array,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    count = as_extent(num)
    if count < 0:
        raise ArgumentError(f"the number of samples cannot be negative, as {count} is.")
    if (
        is_fixed([start, stop]) and not retstep and type(count) is not Size
    ):  # a constant, so that what is computed from it is one too
        return lift(np.linspace(*guarded([start, stop], "a range"), count, endpoint, False, dtype, axis))  # type: ignore[call-overload]
    first, last = _ends(start, stop, result_type(start, stop, 1.0))
    intervals = count - 1 if endpoint else count
    number = ops.iota((count, *first.shape))
    step = (last - first) / max(intervals, 1)
    values = ops.cast(number, first.dtype) * step + first
    if endpoint and count > 1:
        values = ops.where(table.equal(number, intervals), last, values)
    result = _placed(table.floor(values) if as_dtype(dtype).kind in "iu" else values, axis, dtype)
    return (result, step if intervals > 0 else full(Type((), FLOAT), np.nan)) if retstep else result


@implements(np.logspace)
def logspace(
    start: Array,
    stop: Array,
    num: Any = 50,
    endpoint: bool = True,
    base: Array = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    shape = common_shape(*[lift(x).shape for x in (start, stop, base)])
    exponents = linspace(np.broadcast_to(as_array(start), shape) if shape else start, stop, num, endpoint)
    return _placed(np.power(base, exponents).atom, axis, dtype)


@implements(np.geomspace)
def geomspace(
    start: Array, stop: Array, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Array:
    first, last = _ends(start, stop, result_type(start, stop, np.float64(0), np.zeros((), as_dtype(dtype))))
    is_valid = table.not_equal(first, 0) & table.not_equal(last, 0)
    require(is_valid, lambda _: ArgumentError("a geometric sequence cannot include zero."))
    sign = table.sign(first)
    low, high = (wrap(table.log10(end / sign if sign.is_complex else end * sign)) for end in (first, last))
    values = sign * logspace(low, high, num, endpoint).atom
    number = ops.iota(values.shape)
    if endpoint:
        values = ops.where(table.equal(number, values.shape[0] - 1), last, values)
    return _placed(ops.where(table.equal(number, 0), first, values), axis, dtype)


@implements(np.meshgrid, view=True)
def meshgrid(*xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = zip(map(as_array, xi), axes, strict=True)
    grids = [x.reshape([x.size if d == axis else 1 for d in range(len(xi))]) for x, axis in lines]
    return tuple(x.copy() if copy else x for x in (grids if sparse else np.broadcast_arrays(*grids)))

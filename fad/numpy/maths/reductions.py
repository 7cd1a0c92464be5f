"""Reductions and running reductions along axes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import AxisError, ShapeError
from fad.loops.exprs import neutral
from fad.numpy.maths.ordering import EXTREMES, winners
from fad.numpy.protocol.casting import stored_item
from fad.numpy.protocol.core import along_one_axis, as_dtype, axis_number, axis_numbers, fitted, kept_shape
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.elementwise import ROWS
from fad.ops.reduce import Cumulate
from fad.tape import BOOL, FLOAT, INDEX, Atom, Type, dtypes, full
from fad.tape.sizes import as_atom, capacity, least
from fad.trace.lifting import Array, atom, convert, wrap
from fad.trace.trace import require, this_trace


def _complex_extreme(kind: str, z: Atom, axes: tuple[int, ...]) -> Atom:
    kept = [d for d in range(z.ndim) if d not in axes]
    shape = [z.shape[d] for d in kept]
    rows = ops.reshape(ops.transpose(z, [*kept, *axes]), (*shape, math.prod(z.shape[d] for d in axes)))
    first = _first_extreme(kind, wrap(rows), -1, keepdims=True)
    return ops.reduce(
        "add",
        ops.where(table.equal(ops.iota(rows.shape, len(kept)), first), rows, complex(-0.0, -0.0)),
        [len(kept)],
    )


def reduction(
    kind: str, x: Atom, axis: Any, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Atom:
    axes = () if not x.shape and axis in (0, -1) else axis_numbers(axis, x.ndim)
    if initial is None and kind in ("maximum", "minimum"):
        fault = lambda _: ShapeError(f"the {kind} of no elements, or with `where`, needs an `initial` value.")
        if where is not True or any(capacity(x.shape[d]) == 0 for d in axes):
            raise fault(0)
        for extent in (x.shape[d] for d in axes if least(x.shape[d]) < 1):
            require(as_atom(extent) > 0, fault)
    is_ordered = x.is_complex and kind in EXTREMES
    if where is not True:
        nothing = stored_item(initial, x.dtype) if is_ordered else neutral(kind, x.dtype)
        x = ops.where(fitted(convert(where, BOOL), x.shape), x, nothing)
    result = _complex_extreme(kind, x, axes) if is_ordered else ops.reduce(kind, x, axes)
    if initial is not None:
        result = EXTREMES.get(kind, ROWS[kind])(stored_item(initial, x.dtype), result)
    return ops.reshape(result, kept_shape(x.shape, axes)) if keepdims else result


def _arithmetic(kind: str) -> Any:
    def fold(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Atom:
        x = atom(a)
        return reduction(
            kind, ops.cast(x, as_dtype(dtype, dtypes.TABLE[x.dtype].total)), axis, keepdims, initial, where
        )

    return fold


def _extreme(kind: str) -> Any:
    def fold(
        a: Array,
        axis: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Atom:
        return reduction(kind, atom(a), axis, keepdims, initial, where)

    return fold


def _logical(kind: str, empty: bool) -> Any:
    def fold(a: Array, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Atom:
        return reduction(kind, convert(a, BOOL), axis, keepdims, empty, where)

    return fold


sum = implements(np.sum, method=True)(_arithmetic("add"))
prod = implements(np.prod, method=True)(_arithmetic("multiply"))
amax = implements(np.max, np.amax, method=True)(_extreme("maximum"))
amin = implements(np.min, np.amin, method=True)(_extreme("minimum"))
some = implements(np.any, method=True)(_logical("maximum", False))
every = implements(np.all, method=True)(_logical("minimum", True))


@implements(np.mean, method=True)
def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Atom:
    x = atom(a)
    wanted = as_dtype(dtype, x.dtype if x.is_inexact else FLOAT)
    x = ops.cast(ops.cast(x, wanted), dtypes.working(wanted))
    total = reduction("add", x, axis, keepdims, where=where)
    real = total if total.is_inexact else ops.cast(total, FLOAT)
    if where is True:
        return ops.cast(real / math.prod(x.shape[d] for d in axis_numbers(axis, x.ndim)), wanted)
    count = reduction("add", ops.cast(fitted(convert(where, BOOL), x.shape), real.dtype), axis, keepdims)
    return ops.cast(real / count, wanted)


def _first_extreme(kind: str, a: Array, axis: Any = None, *, keepdims: bool = False) -> Atom:
    x, along = along_one_axis(a, axis)
    extreme = lambda values: reduction(kind, values, along, keepdims=True)
    wins = winners(kind, x, extreme) if x.is_complex else table.equal(x, extreme(x)) | table.isnan(x)
    first = ops.reduce("minimum", ops.where(wins, ops.iota(x.shape, along), x.shape[along]), [along])
    this_trace().ranges[first] = 0, capacity(x.shape[along]) - 1  # so that indexing by it needs no check
    shape = atom(a).shape
    return ops.reshape(first, kept_shape(shape, axis_numbers(axis, len(shape)))) if keepdims else first


def running(kind: str, a: Array, axis: Any = None, dtype: Any = None) -> Atom:
    x, along = along_one_axis(a, axis)
    default = dtypes.TABLE[x.dtype].total if kind in ("add", "multiply") else x.dtype
    return Cumulate(kind, along)(ops.cast(x, as_dtype(dtype, default)))


argmax = implements(np.argmax, method=True)(functools.partial(_first_extreme, "maximum"))
argmin = implements(np.argmin, method=True)(functools.partial(_first_extreme, "minimum"))
cumsum = implements(np.cumsum, method=True)(functools.partial(running, "add"))
cumprod = implements(np.cumprod, method=True)(functools.partial(running, "multiply"))


def _running_from_start(kind: str) -> Any:
    def run(x: Array, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Atom:
        if axis is None and atom(x).ndim > 1:
            raise AxisError("an array with several axes needs the `axis` argument.")
        result = running(kind, x, axis, dtype)
        if not include_initial:
            return result
        along = axis_number(axis or 0, result.ndim)
        start = full(Type(kept_shape(result.shape, [along]), result.dtype), neutral(kind, result.dtype))
        return ops.concatenate([start, result], along)

    return run


implements(np.cumulative_sum)(_running_from_start("add"))
implements(np.cumulative_prod)(_running_from_start("multiply"))


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Atom:
    return reduction("add", ops.cast(convert(a, BOOL), INDEX), axis, keepdims)


@implements(np.ptp)
def ptp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return amax(a, axis, keepdims=keepdims) - amin(a, axis, keepdims=keepdims)

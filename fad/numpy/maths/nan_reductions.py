"""The reductions that skip NaNs."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError
from fad.numpy.maths import reductions
from fad.numpy.maths.statistics import element_count, var
from fad.numpy.protocol.core import as_array
from fad.numpy.protocol.registry import implements
from fad.tape.dtypes import dtype_kind
from fad.trace.lifting import Array
from fad.trace.trace import require


def _nans_as(number: float, a: Array) -> Array:
    x = as_array(a)
    return np.where(np.isnan(x), number, x) if dtype_kind(x.dtype) in "fc" else x


def _present(x: Array, where: Any) -> Any:
    return ~np.isnan(x) & where if dtype_kind(x.dtype) in "fc" else where


def _with_nans_as(number: float, function: Any) -> Any:
    return lambda a, axis=None, dtype=None, **options: function(_nans_as(number, a), axis, dtype, **options)


implements(np.nansum)(_with_nans_as(0, reductions.sum))
implements(np.nanprod)(_with_nans_as(1, reductions.prod))
implements(np.nancumsum)(_with_nans_as(0, reductions.cumsum))
implements(np.nancumprod)(_with_nans_as(1, reductions.cumprod))


def _extreme(function: Any, loser: float) -> Any:
    def fold(
        a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Array:
        x = as_array(a)
        if dtype_kind(x.dtype) not in "fc":
            return function(x, axis, keepdims=keepdims, initial=initial, where=where)
        start = None if initial is None else _nans_as(loser, initial)
        result = function(_nans_as(loser, x), axis, keepdims=keepdims, initial=start, where=where)
        is_empty = np.all(np.isnan(x), axis, keepdims=keepdims, where=where)
        is_empty = is_empty if initial is None else is_empty & np.isnan(initial)
        return ops.where(is_empty.atom, np.nan, result.atom)

    return fold


def _first_extreme(function: Any, loser: float) -> Any:
    def fold(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        x = as_array(a)
        if dtype_kind(x.dtype) in "fc" and x.size:
            require(np.any(~np.isnan(x), axis).atom, lambda _: ArgumentError("All-NaN slice encountered."))
        return function(_nans_as(loser, x), axis, keepdims=keepdims)

    return fold


nanmax = implements(np.nanmax)(_extreme(reductions.amax, -np.inf))
nanmin = implements(np.nanmin)(_extreme(reductions.amin, np.inf))
implements(np.nanargmax)(_first_extreme(reductions.argmax, -np.inf))
implements(np.nanargmin)(_first_extreme(reductions.argmin, np.inf))


@implements(np.nanmean)
def nanmean(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Array:
    x = as_array(a)
    return reductions.mean(x, axis, dtype, keepdims=keepdims, where=_present(x, where))


@implements(np.nanvar)
def nanvar(a: Array, axis: Any = None, dtype: Any = None, *, where: Any = True, **options: Any) -> Array:
    x = as_array(a)
    result = var(x, axis, dtype, where=_present(x, where), **options).atom
    if dtype_kind(x.dtype) not in "fc":
        return result
    count = element_count(x, axis, options.get("keepdims", False), _present(x, where))
    return ops.where((count > options.get("correction", options.get("ddof", 0))).atom, result, np.nan)


@implements(np.nanstd)
def nanstd(a: Array, axis: Any = None, dtype: Any = None, **options: Any) -> Array:
    return np.sqrt(nanvar(a, axis, dtype, **options))

"""Medians and quantiles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, IndexingError, UnsupportedError
from fad.numpy.arrays.sorting import sorting_order
from fad.numpy.protocol.core import as_floats, as_inexact, axis_numbers, doubles, kept_shape
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.tape import BOOL, FLOAT, INDEX, Atom, Type, full
from fad.tape.sizes import as_atom
from fad.trace.lifting import Array, atom, is_weak
from fad.trace.trace import require

# Hyndman and Fan's continuous quantiles, by their alpha and beta.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS = {"lower": table.floor, "higher": table.ceil, "nearest": table.rint}


class _Ranked:
    """The elements along some axes of an array, by rank."""

    def __init__(self, x: Atom, axis: Any, skips_nans: bool) -> None:
        axes = axis_numbers(axis, x.ndim)
        kept = [d for d in range(x.ndim) if d not in axes]
        self.shape, self.kept_shape = tuple(x.shape[d] for d in kept), kept_shape(x.shape, axes)
        length = math.prod(x.shape[d] for d in axes)
        rows = ops.reshape(ops.transpose(x, [*kept, *axes]), (*self.shape, length))
        self.rows = (
            rows if length else full(Type((*self.shape, 1), x.dtype if x.is_complex else FLOAT), np.nan)
        )
        self.order = sorting_order(self.rows, len(kept))
        self.count: Atom = ops.broadcast(as_atom(length), self.shape)
        self.is_spoilt: Atom = full(Type(self.shape, BOOL), False)
        if x.is_inexact and skips_nans:
            self.count = ops.reduce("add", ops.cast(~table.isnan(rows), INDEX), [len(kept)])
        elif x.is_inexact:
            self.is_spoilt = table.isnan(self.at(self.count - 1))

    def at(self, rank: Atom) -> Atom:
        """`rank` may have axes in front of the rows' own. One beyond either end gives that end."""
        rank = table.maximum(table.minimum(ops.cast(rank, INDEX), self.count - 1), 0)
        row = [ops.iota(rank.shape, d) for d in range(rank.ndim - len(self.shape), rank.ndim)]
        axes = range(self.rows.ndim)
        return ops.gather(self.rows, [*row, ops.gather(self.order, [*row, rank], axes)], axes)

    def finished(self, result: Atom, keepdims: bool) -> Atom:
        result = ops.where(self.is_spoilt, np.nan, result) if result.is_inexact else result
        front = result.shape[: result.ndim - len(self.shape)]
        return ops.reshape(result, front + self.kept_shape) if keepdims else result


def _median(skips_nans: bool) -> Any:
    def median(a: Array, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Atom:
        ranked = _Ranked(as_inexact(a).atom, axis, skips_nans)
        lower, upper = table.right_shift(ranked.count - 1, 1), table.right_shift(ranked.count, 1)
        mean = (ranked.at(lower) + ranked.at(upper)) / 2
        return ranked.finished(ops.where(table.equal(lower, upper), ranked.at(lower), mean), keepdims)

    return median


def _place(q: Atom, count: Atom, method: str) -> Atom:
    """The rank of a quantile, which may lie between two elements."""
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        return count * q + (alpha + q * (1 - alpha - beta)) - 1
    if method == "inverted_cdf":
        return table.ceil(count * q - 1)
    if method == "averaged_inverted_cdf":
        return (table.ceil(count * q - 1) + table.floor(count * q)) / 2
    place = (count - 1) * q
    if method == "midpoint":
        return (table.floor(place) + table.ceil(place)) / 2
    if method != "linear" and method not in _ROUNDINGS:
        raise UnsupportedError(f"fad cannot trace a quantile by the method {method!r}.", "Use 'linear'.")
    return _ROUNDINGS[method](place) if method in _ROUNDINGS else place


def _quantile(whole: int, skips_nans: bool) -> Any:
    def quantile(
        a: Array,
        q: Array,
        axis: Any = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Atom:
        if atom(a).is_complex:
            raise DTypeError("a quantile needs real numbers.")
        ranked, share = _Ranked(atom(a), axis, skips_nans), doubles(q)
        fault = lambda q: ArgumentError(f"a quantile must lie between 0 and {whole}, not at {q}.")
        require((share >= 0) & (share <= whole), fault, share)
        share = ops.reshape(share / whole, share.shape + (1,) * len(ranked.shape))
        place = _place(share, ops.cast(ranked.count, FLOAT), method)
        if ranked.count.fill == 0 and not skips_nans:
            raise IndexingError("there is no quantile of no elements.")
        is_an_end = method == "linear" and whole == 1 and not atom(q).is_float
        if method in _ROUNDINGS or method == "inverted_cdf" or is_an_end:
            return ranked.finished(ranked.at(place), keepdims)
        if ranked.rows.dtype == BOOL:
            raise DTypeError("a quantile cannot interpolate between bools.")
        dtype = np.result_type(as_floats(a).dtype, *([] if is_weak(q) else [as_floats(q).dtype]))
        below = table.floor(place)
        low, high, t = (ops.cast(x, dtype) for x in (ranked.at(below), ranked.at(below + 1), place - below))
        between = ops.where(t < 0.5, low + (high - low) * t, high - (high - low) * (1 - t))
        return ranked.finished(between, keepdims)

    return quantile


implements(np.median)(_median(skips_nans=False))
implements(np.nanmedian)(_median(skips_nans=True))
implements(np.quantile)(_quantile(1, skips_nans=False))
implements(np.nanquantile)(_quantile(1, skips_nans=True))
implements(np.percentile)(_quantile(100, skips_nans=False))
implements(np.nanpercentile)(_quantile(100, skips_nans=True))

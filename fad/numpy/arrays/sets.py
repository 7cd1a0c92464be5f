"""Arrays as sets. The number of distinct elements is a size at run time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import UnsupportedError
from fad.numpy.arrays.sorting import argsort, lexsort, searchsorted
from fad.numpy.protocol.core import as_array, numpy_errors
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.tape.dtypes import dtype_kind
from fad.trace.lifting import Array, atom, wrap
from fad.trace.tracer import REWRITE


def _ranked_slabs(x: Array) -> tuple[Array, Array]:
    """The order that sorts the slabs along the first axis, and whether each then differs from the one before."""
    rows = x.reshape(x.shape[0], math.prod(x.shape[1:]))
    if not rows.shape[1]:
        raise UnsupportedError("fad cannot trace np.unique of slabs without elements.", REWRITE)
    order: Array = lexsort(rows.T[::-1])
    return order, np.any(rows[order[1:]] != rows[order[:-1]], axis=1)


@implements(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = as_array(ar).ravel() if axis is None else np.moveaxis(as_array(ar), axis, 0)
    order: Array
    if x.ndim > 1:
        order, differs = _ranked_slabs(x)
        rising = x[order]
    else:
        order = argsort(x)
        rising = x[order]
        differs = rising[1:] != rising[:-1]
        if equal_nan and dtype_kind(x.dtype) in "fc":
            differs &= ~np.isnan(rising[:-1])
    is_first = np.concatenate([np.ones(min(x.shape[0], 1), bool), differs])
    starts = np.flatnonzero(is_first)
    results = [rising[starts] if axis is None else np.moveaxis(rising[starts], 0, axis)]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        inverse = ops.scatter(order.atom, atom(np.cumsum(is_first) - 1), [order.atom], [0], unique=True)
        results.append(wrap(inverse).reshape(atom(ar).shape if axis is None else order.shape))
    if return_counts:
        results.append(np.diff(starts, append=x.shape[0]))
    return tuple(results) if len(results) > 1 else results[0]


@implements(np.isin)
def isin(
    element: Array,
    test_elements: Array,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Array:
    x, members = as_array(element), np.sort(as_array(test_elements), axis=None)
    with numpy_errors():
        np.isin(np.zeros(1, x.dtype), np.zeros(1, members.dtype), kind=kind)
    if not members.size:
        return np.full_like(x, invert, bool)
    nearest = ops.gather(
        atom(members), [table.minimum(atom(searchsorted(members, x)), members.size - 1)], [0]
    )
    return (np.not_equal if invert else np.equal)(wrap(nearest), x)


@implements(np.union1d)
def union1d(ar1: Array, ar2: Array) -> Array:
    return unique(np.concatenate([ar1, ar2], axis=None))


@implements(np.intersect1d)
def intersect1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    x = unique(ar1)
    return x[isin(x, ar2)].astype(np.result_type(x.dtype, atom(ar2).dtype))


@implements(np.setdiff1d)
def setdiff1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    x = as_array(ar1).ravel() if assume_unique else unique(ar1)
    return x[isin(x, ar2, invert=True)]

"""Sorting, and searching sorted arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, AxisError, ShapeError
from fad.numpy.arrays.selection import gather_along
from fad.numpy.maths.ordering import precedes, sort_keys
from fad.numpy.protocol.core import along_one_axis, as_array, as_shape, guarded, numpy_errors, promoted
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.sort import Argsort
from fad.tape import INDEX, Atom, Type, full
from fad.trace.lifting import Array, atom, writable
from fad.trace.trace import require

# ---- Sorting. Every sort is stable, which is one of the orders that each of NumPy's kinds may give.


def sorting_order(x: Atom, axis: int, descending: Any = False) -> Atom:
    if x.is_complex:
        order = ops.iota(x.shape, axis)
        for key in sort_keys(-x if descending else x):
            order = gather_along(order, sorting_order(gather_along(key, order, axis), axis), axis)
        return order
    if descending:  # NaNs stay last, and ties keep their order
        x = -x if x.is_float else ~x
    return ops.move_axis(Argsort()(ops.move_axis(x, axis, -1)), -1, axis)


def _check_kind(kind: Any, stable: Any, descending: Any) -> None:
    """The installed NumPy says which of these it has, and which go together."""
    direction: dict[str, Any] = {} if descending is None else {"descending": bool(descending)}
    with numpy_errors():
        np.sort(np.zeros(1), kind=kind, stable=guarded(stable, "the kind of a sort"), **direction)


@implements(np.argsort, method=True)
def argsort(
    a: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: Any = None
) -> Atom:
    _check_kind(kind, stable, descending)
    return sorting_order(*along_one_axis(a, axis), descending)


@implements(np.sort)
def sort(a: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: Any = None) -> Atom:
    _check_kind(kind, stable, descending)
    if axis is not None and not atom(a).shape:
        raise AxisError("an array without axes cannot be sorted along one.")
    x, along = along_one_axis(a, axis)
    return gather_along(x, sorting_order(x, along, descending), along)


def _check_ranks(a: Array, kth: Any, axis: Any, kind: Any) -> None:
    with numpy_errors():
        np.partition(np.zeros(1), 0, kind=kind)
    x, along = along_one_axis(a, axis)
    if x.size and not all(-x.shape[along] <= k < x.shape[along] for k in as_shape(kth)):
        raise ArgumentError(f"kth={as_shape(kth)} is out of bounds for an axis of size {x.shape[along]}.")


@implements(np.partition)
def partition(a: Array, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    _check_ranks(a, kth, axis, kind)
    return sort(a, axis)


@implements(np.argpartition, method=True)
def argpartition(a: Array, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    _check_ranks(a, kth, axis, kind)
    return argsort(a, axis)


def _in_place(function: Any) -> Any:
    return lambda a, *arguments, **options: writable(a).write(function(a, *arguments, **options).atom)


implements(method="sort")(_in_place(sort))
implements(method="partition")(_in_place(partition))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Atom:
    columns = [along_one_axis(key, axis) for key in keys]
    if len({key.shape for key, _ in columns}) != 1:
        raise ShapeError("np.lexsort needs one or more keys of one shape.")
    order = sorting_order(*columns[0])
    for key, along in columns[1:]:
        order = gather_along(order, sorting_order(gather_along(key, order, along), along), along)
    return order


# ---- Searching


def count_before(ladder: Atom, v: Atom, inclusive: bool) -> Atom:
    """How many elements of a sorted vector come before each of `v`, by a binary search without branches."""

    def is_before(position: Atom) -> Atom:
        rung = ops.gather(ladder, [position], [0])
        if v.is_complex:
            return ~precedes(v, rung) if inclusive else precedes(rung, v)
        if not v.is_float:
            return rung <= v if inclusive else rung < v
        return (rung <= v) | table.isnan(v) if inclusive else ~((v <= rung) | table.isnan(rung))

    low: Atom = full(Type(v.shape, INDEX), 0)
    remaining = ladder.size
    while remaining > 1:
        middle = low + remaining // 2
        low, remaining = ops.where(is_before(middle), middle, low), remaining - remaining // 2
    return low + ops.cast(is_before(low), INDEX) if remaining else low


@implements(np.searchsorted, method=True)
def searchsorted(a: Array, v: Array, side: str = "left", sorter: Array = None) -> Atom:
    if side not in ("left", "right"):
        raise ArgumentError(f"side must be 'left' or 'right', not {side!r}.")
    ladder = as_array(a) if sorter is None else as_array(a)[sorter]
    if ladder.ndim != 1:
        raise ShapeError(f"only a vector can be searched, not an array of shape {ladder.shape}.")
    rungs, values = promoted(ladder, as_array(v))
    return count_before(rungs, values, side == "right")


@implements(np.digitize)
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    edges, side = as_array(bins), "left" if right else "right"
    is_rising = ~np.any(edges[1:] < edges[:-1])
    is_monotonic = is_rising | ~np.any(edges[1:] > edges[:-1])
    require(atom(is_monotonic), lambda _: ArgumentError("bins must be increasing or decreasing."))
    count: Array = searchsorted(np.where(is_rising, edges, edges[::-1]), x, side)
    return ops.where(atom(is_rising), count.atom, (len(edges) - count).atom)

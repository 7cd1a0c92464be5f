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
from fad.ops.sort import Argsort, Extremes
from fad.tape import INDEX, Atom, Type, full
from fad.tape.sizes import as_atom, capacity, least, varies
from fad.trace.lifting import Array, atom, wrap, writable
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


def _others(chosen: Atom, n: int) -> Atom:
    """The positions below n that each row of `chosen` lacks, in order."""
    *front, count = chosen.shape
    last = len(front)
    # Where the chosen ones would stand among the others, each of which they move up by one.
    gaps = gather_along(chosen, Argsort()(chosen), last) - ops.iota(chosen.shape, last)
    rows = [ops.iota(chosen.shape, d) for d in range(last)]
    none, ones = full(Type((*front, n - count + 1), INDEX), 0), full(chosen.type, 1)
    passed = np.cumsum(wrap(ops.scatter(none, ones, [*rows, gaps], range(last + 1), "add")), axis=-1)[
        ..., :-1
    ]
    return atom(passed) + ops.iota(passed.shape, last)


def _partition_order(a: Array, kth: Any, axis: Any, kind: Any) -> tuple[Atom, int, list[Atom]]:
    """The array, its axis, and its order in pieces. A program that reads just the short end computes no more."""
    with numpy_errors():
        np.partition(np.zeros(1), 0, kind=kind)
    x, along = along_one_axis(a, axis)
    n, ranks = x.shape[along], as_shape(kth)
    if varies(x.shape):
        for k in map(as_atom, ranks):
            fault = lambda k: ArgumentError(f"kth={k:.0f} is out of bounds for its axis.")
            require(((k >= -n) & (k < n)) | table.equal(as_atom(x.size), 0), fault, k)
        return x, along, [sorting_order(x, along)]
    if x.size and not all(-n <= k < n for k in ranks):
        raise ArgumentError(f"kth={ranks} is out of bounds for an axis of size {n}.")
    if x.size and ranks and not x.is_complex:
        count, from_end = min((max(k % n for k in ranks) + 1, False), (n - min(k % n for k in ranks), True))
        if 2 * count * count.bit_length() <= n:  # beyond that, a heap is slower than a radix sort
            chosen = Extremes(count, from_end)(ops.move_axis(x, along, -1))
            pieces = [ops.move_axis(piece, -1, along) for piece in (chosen, _others(chosen, n))]
            return x, along, pieces[::-1] if from_end else pieces
    return x, along, [sorting_order(x, along)]


@implements(np.partition)
def partition(a: Array, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Atom:
    if axis is not None and not atom(a).shape:
        raise AxisError("an array without axes cannot be sorted along one.")
    x, along, pieces = _partition_order(a, kth, axis, kind)
    return ops.concatenate([gather_along(x, piece, along) for piece in pieces], along)


@implements(np.argpartition, method=True)
def argpartition(a: Array, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Atom:
    _, along, pieces = _partition_order(a, kth, axis, kind)
    return ops.concatenate(pieces, along)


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
    if not (most := capacity(ladder.size)):
        return low
    remaining = length = as_atom(ladder.size)
    for _ in range((most - 1).bit_length()):
        half = table.floor_divide(remaining, 2)
        low, remaining = ops.where(is_before(low + half), low + half, low), remaining - half
    count = low + ops.cast(is_before(low), INDEX)
    return count if least(ladder.size) > 0 else table.minimum(count, length)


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

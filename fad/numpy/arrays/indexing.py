"""Indexing and assignment, in all of NumPy's forms."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, IndexingError
from fad.loops.index import row_major
from fad.numpy.arrays import slices
from fad.numpy.protocol import steps
from fad.numpy.protocol.casting import stored, stored_item
from fad.numpy.protocol.core import common_shape, fitted
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.affine import as_affine
from fad.ops.movement import Iota
from fad.ops.reduce import Cumulate
from fad.tape import BOOL, INDEX, Atom, Type, constant, current, full
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import Size, agree, capacity, is_same, least, padded, ragged, varies
from fad.trace.lifting import Array, atom, lift, wrap
from fad.trace.sizes.padding import trimmed
from fad.trace.sizes.selection import note_selection
from fad.trace.trace import assume, require, this_trace
from fad.trace.tracer import FUNCTIONS, Kind, Tracer


def checked_index(index: Atom, extent: int, axis: int) -> Atom:
    """An index as a non-negative int64, with a check that it is in range."""
    known = this_trace().range_of(index)
    if index.dtype == np.uint64:
        index = table.minimum(index, 2**62)
    index = ops.cast(index, INDEX)
    if isinstance(index.op, Iota):
        known = 0, index.size - 1
    if known and known[0] >= 0 and known[1] < least(extent):
        return index
    if not (known and known[0] >= -least(extent) and known[1] < least(extent)):
        fault = lambda i: IndexingError(f"index {i:.0f} is out of bounds for axis {axis} with size {extent}.")
        require((index >= -extent) & (index < extent), fault, index)
    return index if known and known[0] >= 0 else ops.where(index < 0, index + extent, index)


def _true_positions(mask: Atom) -> list[Atom]:
    """np.nonzero. The number of true elements is a size at run time, or else it gets a guard."""
    if this_trace().is_static(mask):
        return [constant(index) for index in np.nonzero(this_trace().peek(mask))]
    mask = trimmed(padded(mask), mask.shape, fill=False)
    flat = ops.reshape(mask, (mask.size,))
    ones = ops.cast(flat, INDEX)
    total, sizes = ops.reduce("add", ones), this_trace().sizes
    if total.depth > 0 or sizes.policy.masks:
        count = sizes.symbol(total, 0, flat.size)
    else:
        count = int(assume(total, "the number of elements that a mask selects"))
    slots = ops.where(flat, Cumulate("add", 0)(ones) - 1, capacity(count))
    packed = ops.scatter(full(Type((capacity(count) + 1,), INDEX), 0), ops.iota(flat.shape), [slots], [0])
    found = ragged(packed, (count,))
    if mask.ndim == 1:
        return [found]
    rest, places = ops.cast(found, np.dtype(np.uint64)), []  # dividing is cheaper without a sign
    for extent in mask.shape[:0:-1]:
        places.append(table.remainder(rest, max(extent, 1)))
        rest = table.floor_divide(rest, max(extent, 1))
    return [ops.cast(place, INDEX) for place in (rest, *places[::-1])]


@implements(np.nonzero, method=True)
def nonzero(a: Array) -> tuple[Atom, ...]:
    if not lift(a).ndim:
        raise ArgumentError("nonzero needs an array with at least one axis.")
    return tuple(_true_positions(ops.cast(atom(a), BOOL)))


def _entry(item: Any) -> Any:
    """One entry of a key: None, Ellipsis, a slice, an int, or a tracer of integers or bools."""
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if isinstance(item, list | tuple) and not item:
        return lift(np.zeros(0, INDEX))
    if not isinstance(item, Tracer | Size | np.ndarray | np.bool_ | bool) and hasattr(item, "__index__"):
        return operator.index(item)
    entry = None if isinstance(item, str) else lift(item)
    if entry is None or dtype_kind(entry.dtype) in "fc":
        raise IndexingError(
            "only integers, slices, Ellipsis, None and arrays of integers or bools are valid indices, "
            f"not {'a string' if entry is None else entry.type}."
        )
    known = entry.atom.fill
    return known if entry.kind is not Kind.ARRAY and type(known) is int else entry


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tracer) and entry.dtype == BOOL


def _width(entry: Any) -> int:
    """How many of the array's axes an entry uses."""
    return 0 if entry is None or entry is Ellipsis else entry.ndim if _is_mask(entry) else 1


def _entries(x: Tracer, key: Any) -> list[Any]:
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    if sum(entry is Ellipsis for entry in entries) > 1:
        raise IndexingError("an index can only have a single ellipsis.")
    used = sum(map(_width, entries))
    if used > x.ndim:
        raise IndexingError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed."
        )
    return entries


def _moving_slice(item: slice, extent: int) -> Atom | None:
    """The positions of a slice such as i:i + 3, if its length is the same for every traced i."""
    ends = item.start, item.stop
    if (
        type(extent) is Size
        or item.step is not None
        or not all(isinstance(end, Tracer) and end.type == Type((), INDEX) for end in ends)
    ):
        return None
    start, stop = (end.atom for end in ends)
    form = as_affine(stop) - as_affine(start)
    length = form.offset
    if form.terms or not 0 < length <= extent or start.depth < 0:
        return None
    fits = (start >= 0) & (start <= extent - length)
    known = this_trace().range_of(start)
    if start.depth == 0 or current() is this_trace():
        if not assume(fits, "whether a slice lies inside its array"):
            return None
    elif not (known and known[0] >= 0 and known[1] <= extent - length):
        return None
    return ops.iota((length,)) + start


def _has_traced_bound(entry: Any) -> bool:
    return type(entry) is slice and any(isinstance(end, Tracer | Size) for end in (entry.start, entry.stop))


def _with_varying_slices(x: Tracer, entries: list[Any], spare: int) -> tuple[Tracer, list[Any]]:
    """Applies the slices that move, or all if the length of one varies. Gives the view, and what is left of the key."""
    if not (varies(x.shape) or any(map(_has_traced_bound, entries))):
        return x, entries
    axes = list(itertools.accumulate((spare if e is Ellipsis else _width(e) for e in entries), initial=0))
    found = {axis: entry for axis, entry in zip(axes, entries, strict=False) if type(entry) is slice}
    lines = {d: line for d, s in found.items() if (line := _moving_slice(s, x.shape[d]))}
    if any(d not in lines and slices.may_vary(s, x.shape[d]) for d, s in found.items()):
        lines = {d: slices.positions(s, x.shape[d]) for d, s in found.items() if not slices.is_whole(s)}
    elif not lines:
        return x, entries
    left = [
        slice(None) if type(e) is slice and d in lines else e for d, e in zip(axes, entries, strict=False)
    ]
    return slices.picked(x, lines), left


def _picked_first(x: Tracer, entries: list[Any], spare: int) -> tuple[Tracer, bool]:
    """Applies the integers of a key before its slices, so that `u[t, 1:-1] = row` touches one row of `u`."""
    picks, rest, axis = {}, [], 0
    for entry in entries:
        if type(entry) is int or isinstance(entry, Tracer):
            picks[axis] = checked_index(atom(entry), x.shape[axis], axis)
        else:
            rest.append(entry)
        axis += spare if entry is Ellipsis else _width(entry)
    return select(steps.picked(x, list(picks.values()), list(picks), unique=True), tuple(rest))


def select(x: Tracer, key: Any) -> tuple[Tracer, bool]:
    """The view through which `x[key]` reads and writes, and whether NumPy's `x[key]` is a view too."""
    entries = _entries(x, key)
    has_ellipsis = any(entry is Ellipsis for entry in entries)
    is_advanced = any(isinstance(e, Tracer) and (e.kind is Kind.ARRAY or e.dtype == BOOL) for e in entries)
    spare = x.ndim - sum(map(_width, entries))
    ints_pick = steps.is_row(x) or varies(x.shape) or any(map(_has_traced_bound, entries))
    is_picking = any(isinstance(e, Tracer) or (type(e) is int and ints_pick) for e in entries)
    if is_picking and not is_advanced:
        return _picked_first(x, entries, spare)
    x, entries = _with_varying_slices(x, entries, spare)
    spans: list[Any] = []
    shape: list[int] = []  # after slicing and adding axes, before any picking
    picks: dict[int, Atom] = {}  # by axis of `shape`
    picking_entries: list[int] = []

    def keep(extent: int, part: slice = slice(None)) -> None:
        is_ragged = type(extent) is Size and slices.is_whole(part)
        spans.append(extent if is_ragged else range(extent)[part])
        shape.append(extent if is_ragged else len(spans[-1]))

    for number, entry in enumerate(entries if has_ellipsis else [*entries, Ellipsis]):
        axis, picked_before = len(spans), len(picks)
        if entry is None:
            shape.append(1)
        elif entry is Ellipsis:
            for extent in x.shape[axis : axis + spare]:
                keep(extent)
        elif isinstance(entry, slice):
            keep(x.shape[axis], entry)
        elif _is_mask(entry):
            if not agree(entry.shape, x.shape[axis : axis + entry.ndim]):
                raise IndexingError(
                    f"a mask of shape {entry.shape} does not match axis {axis} on of shape {x.shape}."
                )
            for d, index in enumerate(_true_positions(ops.reshape(entry.atom, entry.shape or (1,)))):
                picks[len(shape)] = index
                keep(x.shape[axis + d]) if entry.shape else shape.append(1)
        elif type(entry) is int and not is_advanced:
            if not -x.shape[axis] <= entry < x.shape[axis]:
                raise IndexingError(
                    f"index {entry} is out of bounds for axis {axis} with size {x.shape[axis]}."
                )
            spans.append(range(x.shape[axis])[entry:][:1])
        else:
            picks[len(shape)] = checked_index(atom(entry), x.shape[axis], axis)
            keep(x.shape[axis])
        if len(picks) > picked_before:
            picking_entries.append(number)

    view = steps.reshaped(steps.sliced(x, spans), tuple(shape))
    if picks:
        indices = _together(list(picks.values()))
        unique = all(_is_mask(entries[n]) for n in picking_entries) and len(picking_entries) == 1
        view = steps.picked(view, indices, list(picks), unique)
        if picking_entries[-1] - picking_entries[0] < len(picking_entries):  # side by side in the key
            view = _in_place_of(view, indices[0].ndim, min(picks))
    return view, not is_advanced and (has_ellipsis or bool(view.shape))


def _together(indices: Sequence[Atom]) -> list[Atom]:
    try:
        shape = common_shape(*[index.shape for index in indices])
    except ValueError:
        shown = " and ".join(str(index.shape) for index in indices)
        raise IndexingError(f"index arrays could not be broadcast together with shapes {shown}.") from None
    return [ops.broadcast(index, shape) for index in indices]


def _in_place_of(view: Tracer, count: int, axis: int) -> Tracer:
    """Moves the first `count` axes to where the indexed axes stood."""
    if not count or not axis:
        return view
    return steps.permuted(view, [*range(count, count + axis), *range(count), *range(count + axis, view.ndim)])


def getitem(x: Array, key: Any) -> Tracer:
    x = lift(x)
    if x.kind is Kind.NUMBER:
        raise DTypeError("a Python number cannot be indexed.")
    view, is_view = select(x, key)
    in_front = not isinstance(key, tuple)  # otherwise NumPy may lay the copy out in another order
    if is_view:
        return view
    result = wrap(view.atom, ordered=in_front and x.strides == row_major(x.shape))
    if _is_mask(key) and key.ndim:
        note_selection(result.atom, x.atom, key.atom)
    return result


def setitem(x: Tracer, key: Any, value: Array) -> None:
    if x.kind is not Kind.ARRAY:
        raise DTypeError(f"{x.kind.value} does not support item assignment.")
    mask: Any = _entry(key) if isinstance(key, Tracer | np.ndarray) else None
    if _is_mask(mask) and agree(mask.shape, x.shape[: mask.ndim]):
        new = stored(value, x.dtype)
        if new.ndim <= x.ndim - mask.ndim or is_same(new.size, 1):
            # Every selected place gets the same value, so their number does not matter.
            row = fitted(new, x.shape[mask.ndim :])
            chosen = ops.where(ops.reshape(mask.atom, mask.shape + (1,) * row.ndim), row, x.atom)
            x.write(ops.broadcast(chosen, x.shape))
            return
    view, is_view = select(x, key)
    view.write(fitted((stored_item if is_view or not view.shape else stored)(value, x.dtype), view.shape))


def _delitem(x: Tracer, key: Any) -> None:
    raise ArgumentError("cannot delete array elements.", "Use np.delete.")


FUNCTIONS[operator.getitem] = getitem
FUNCTIONS[operator.setitem] = setitem
FUNCTIONS[operator.delitem] = _delitem

"""Functions that repeat, drop, insert or rotate slabs of an array."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, IndexingError, ShapeError
from fad.numpy.arrays.selection import checked_index, cycled, gather_along
from fad.numpy.arrays.sorting import count_before
from fad.numpy.protocol.casting import stored
from fad.numpy.protocol.core import (
    along_one_axis,
    as_shape,
    axis_number,
    fitted,
    flattened,
    guarded,
    is_fixed,
    numpy_errors,
)
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.reduce import Cumulate
from fad.ops.window import along
from fad.tape import INDEX, Atom, constant
from fad.tape.sizes import Size, agree, varies
from fad.trace.lifting import Array, atom
from fad.trace.trace import require, this_trace
from fad.trace.tracer import FUNCTIONS, Tracer

# An index with more evenly spaced runs than this is cheaper as one gather than as a window for each.
_FEW_RUNS = 6


def _runs(positions: np.ndarray) -> list[np.ndarray] | None:
    """`positions` cut into stretches that rise by 1, fall by 1 or stay, if there are only a few."""
    runs: list[np.ndarray] = []
    while positions.size and len(runs) < _FEW_RUNS:
        steps = np.diff(positions)
        is_even = (steps == steps[:1]) & (np.abs(steps) <= 1)
        length = 1 + int(np.argmin(np.append(is_even, False)))
        runs.append(positions[:length])
        positions = positions[length:]
    return None if positions.size else runs


def _gathered(x: Atom, positions: Atom, axis: int) -> Atom:
    return ops.move_axis(ops.gather(x, [positions], [axis]), 0, axis)


def _is_one_place(obj: Any) -> bool:
    is_number = isinstance(obj, int | np.integer | Tracer) and not atom(obj).shape
    return is_number and atom(obj).dtype.kind == "i"


def taken(x: Atom, positions: np.ndarray, axis: int) -> Atom:
    """The slabs of `x` at known positions along an axis."""
    runs = _runs(positions)
    if not runs:
        return _gathered(x, constant(positions.astype(INDEX)), axis)
    pieces = []
    for run in runs:
        first, last = int(run[0]), int(run[-1])
        step = -1 if last < first else 1
        slabs = ops.window(x, along(x.shape, axis, range(first, last + step, step)))
        pieces.append(ops.broadcast(slabs, (*x.shape[:axis], len(run), *x.shape[axis + 1 :])))
    return ops.concatenate(pieces, axis)


@implements(np.delete, ordered=False)
def delete(arr: Array, obj: Any, axis: Any = None) -> Atom:
    x, axis = along_one_axis(arr, axis)
    if _is_one_place(obj) and (varies(x.shape[axis : axis + 1]) or atom(obj).depth > 0):
        gone = checked_index(atom(obj), x.shape[axis], axis)
        line = ops.iota((this_trace().sizes.extreme(max, x.shape[axis] - 1, 0),))
        return _gathered(x, line + ops.cast(line >= gone, INDEX), axis)
    with numpy_errors():
        kept = np.delete(np.arange(x.shape[axis]), guarded(obj, "what np.delete removes"))
    return taken(x, kept, axis)


def _inserted(x: Atom, place: Atom, new: Atom, axis: int) -> Atom:
    """At one place, which only a run knows."""
    n = x.shape[axis]
    fault = lambda i: IndexingError(f"index {i:.0f} is out of bounds for axis {axis}.")
    require((place >= -n) & (place <= n), fault, place)
    new = ops.move_axis(ops.reshape(new, (1,) * (x.ndim - new.ndim) + new.shape), 0, axis)
    count, place = new.shape[axis], ops.where(place < 0, place + n, place)
    slabs, line = fitted(new, (*x.shape[:axis], count, *x.shape[axis + 1 :])), ops.iota((n + count,))
    beyond = ops.where(line < place + count, line - place + n, line - count)
    return _gathered(ops.concatenate([x, slabs], axis), ops.where(line < place, line, beyond), axis)


@implements(np.insert, ordered=False)
def insert(arr: Array, obj: Any, values: Array, axis: Any = None) -> Atom:
    x, axis = along_one_axis(arr, axis)
    n, new = x.shape[axis], stored(values, x.dtype)
    if _is_one_place(obj) and (varies([n]) or atom(obj).depth > 0):
        return _inserted(x, ops.cast(atom(obj), INDEX), new, axis)
    places = guarded(obj, "where np.insert inserts")
    with numpy_errors():
        count = int(np.sum(np.insert(np.zeros(n, bool), places, True)))
        if count == 1:  # any number of slabs may go to a single place
            new = ops.reshape(new, (1,) * (x.ndim - new.ndim) + new.shape)
            new = ops.move_axis(new, 0, axis) if not (isinstance(places, slice) or np.ndim(places)) else new
            count = new.shape[axis]
        positions = np.insert(np.arange(n), places, n + np.arange(count))
    slabs = fitted(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return taken(ops.concatenate([x, slabs], axis), positions, axis)


@implements(np.repeat, method=True)
def repeat(a: Array, repeats: Any, axis: Any = None) -> Atom:
    x, axis = along_one_axis(a, axis)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if (
        type(repeats) is Tracer
        and repeats.ndim == 1
        and repeats.dtype.kind == "i"
        and repeats.atom.depth <= 0
    ):
        sizes, each = this_trace().sizes, ops.cast(repeats.atom, INDEX)
        if (varies([n]) or sizes.may_vary_with(each)) and agree(each.shape, [n]):
            require(each >= 0, lambda _: ArgumentError("repeats may not contain negative values."))
            line = ops.iota((sizes.bounded(sizes.of(table.maximum(ops.reduce("add", each), 0))),))
            return _gathered(x, count_before(Cumulate("add", 0)(each), line, inclusive=True), axis)
    counts = guarded(repeats, "the number of repeats")
    if type(counts) is int and counts > 0 and varies([n]):
        spread = ops.broadcast(ops.reshape(x, (*before, n, 1, *after)), (*before, n, counts, *after))
        return ops.reshape(spread, (*before, n * counts, *after))
    with numpy_errors():
        positions = np.repeat(np.arange(n), counts)
    if np.size(counts) != 1 or not n:
        return taken(x, positions, axis)
    spread = ops.broadcast(ops.reshape(x, (*before, n, 1, *after)), (*before, n, positions.size // n, *after))
    return ops.reshape(spread, (*before, positions.size, *after))


@implements(np.tile)
def tile(A: Array, reps: Any) -> Atom:
    x, counts = atom(A), as_shape(reps)
    if min(counts, default=0) < 0:
        raise ShapeError(f"an array cannot be tiled {counts} times.")
    ndim = max(x.ndim, len(counts))
    pairs = list(zip(*((1,) * (ndim - len(sizes)) + sizes for sizes in (counts, x.shape)), strict=True))
    once = ops.reshape(x, [k for _, n in pairs for k in (1, n)])
    return ops.reshape(ops.broadcast(once, tuple(itertools.chain(*pairs))), [count * n for count, n in pairs])


@implements(np.resize)
def resize(a: Array, new_shape: Any) -> Atom:
    x = atom(a)
    zeros = FUNCTIONS[np.zeros](new_shape, x.dtype).atom
    return ops.reshape(cycled(x, zeros.size), zeros.shape) if x.size else zeros


def _rolled(x: Atom, shift: Array, axis: int) -> Atom:
    n = x.shape[axis]
    if not x.size:
        return x
    if is_fixed(shift) and type(n) is not Size:
        return taken(x, np.roll(np.arange(n), int(shift)), axis)
    line = ops.iota(tuple(n if d == axis else 1 for d in range(x.ndim)), axis)
    behind = line - table.remainder(ops.cast(atom(shift), INDEX), n)
    return gather_along(x, ops.where(behind < 0, behind + n, behind), axis)


@implements(np.roll)
def roll(a: Array, shift: Any, axis: Any = None) -> Atom:
    x = flattened(atom(a)) if axis is None else atom(a)
    shifts, axes = list(shift) if np.iterable(shift) else [shift], as_shape(0 if axis is None else axis)
    count = max(len(shifts), len(axes))
    if not {len(shifts), len(axes)} <= {1, count}:
        raise ShapeError(f"np.roll cannot pair {len(shifts)} shifts with {len(axes)} axes.")
    for k in range(count):
        x = _rolled(x, shifts[k % len(shifts)], axis_number(axes[k % len(axes)], x.ndim))
    return ops.reshape(x, atom(a).shape)

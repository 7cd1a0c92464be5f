"""np.pad, in its modes."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, UnsupportedError
from fad.numpy.arrays.rearranging import taken
from fad.numpy.protocol.casting import stored_item
from fad.numpy.protocol.core import as_array, axis_number, fitted, guarded, numpy_errors
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.window import along
from fad.tape import BOOL, Atom
from fad.tape.sizes import as_atom, varies
from fad.trace.lifting import Array, atom, convert, wrap
from fad.trace.trace import require
from fad.trace.tracer import FUNCTIONS, REWRITE

_STATISTICS = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}


def _pairs(values: Array, ndim: int) -> Array:
    """A (before, after) pair for each axis."""
    return np.broadcast_to(as_array(values), (ndim, 2))


def _lengths(stat_length: Any, ndim: int) -> np.ndarray:
    """Likewise of plain ints, or of None for the whole axis."""
    if stat_length is None:
        return np.full((ndim, 2), None)
    with numpy_errors():
        lengths = np.broadcast_to(np.round(guarded(stat_length, "a `stat_length`")).astype(int), (ndim, 2))
    if np.any(lengths < 1):
        raise UnsupportedError("fad cannot trace np.pad with a `stat_length` below 1.", REWRITE)
    return lengths.astype(object)


def _margin(x: Atom, axis: int, width: int, is_after: bool, mode: str, value: Array) -> Atom:
    """The padding on one side, in the modes that do not copy the array's elements.

    `value` is the side's constant, the end of its ramp, or the length that its statistic is taken over.
    """
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode in ("constant", "empty"):
        return fitted(stored_item(value, x.dtype), shape)
    if mode == "linear_ramp":
        edge = np.take(as_array(wrap(x)), -1 if is_after else 0, axis)
        ramp = FUNCTIONS[np.linspace](value, edge, width, endpoint=False, dtype=x.dtype, axis=axis)
        return atom(np.flip(ramp, axis) if is_after else ramp)
    if value is not None:
        x = ops.window(
            x, along(x.shape, axis, range(x.shape[axis])[slice(-value, None) if is_after else slice(value)])
        )
    level = _STATISTICS[mode](wrap(x), axis, keepdims=True)  # type: ignore[operator]
    return ops.broadcast(convert(np.round(level) if x.dtype.kind in "iu" else level, x.dtype), shape)


def _continued(x: Atom, axis: int, before: int, after: int, mode: str) -> Atom:
    """In the modes that copy elements, along an axis whose length varies."""
    n = as_atom(x.shape[axis])
    require(n > 0, lambda _: ArgumentError(f"an empty axis cannot be padded in mode {mode!r}."))
    places = ops.iota((before + x.shape[axis] + after,)) - before
    if mode == "edge":
        places = table.minimum(table.maximum(places, 0), n - 1)
    else:
        period = table.maximum({"wrap": n, "symmetric": 2 * n, "reflect": 2 * n - 2}[mode], 1)
        places = table.remainder(places, period)
        places = ops.where(places < n, places, period - places - int(mode == "symmetric"))
    return ops.move_axis(ops.gather(x, [places], [axis]), 0, axis)


def _odd(x: Atom, axis: int, before: int, after: int, mode: str) -> Atom:
    """Reflected through the point at each end, at most one length of the array at a time."""
    reach = max(x.shape[axis] - (mode == "reflect"), 1)
    while before or after:
        widths, places = (min(before, reach), min(after, reach)), np.arange(x.shape[axis])
        with numpy_errors():
            mirrored, ends = (np.pad(places, widths, way) for way in (mode, "edge"))  # type: ignore[call-overload]
        first, last = (
            taken(x, ends[side], axis) * 2 - taken(x, mirrored[side], axis)
            for side in (slice(widths[0]), slice(widths[0] + len(places), None))
        )
        x, before, after = ops.concatenate([first, x, last], axis), before - widths[0], after - widths[1]
    return x


@implements(np.pad)
def pad(
    array: Array,
    pad_width: Any,
    mode: str = "constant",
    **options: Any,
) -> Atom:
    x, is_odd = atom(array), options.get("reflect_type") == "odd"
    if callable(mode) or (is_odd and x.dtype == BOOL):
        raise UnsupportedError(
            "fad cannot trace np.pad with a function, or an odd reflection of bools.", REWRITE
        )
    with numpy_errors():  # each mode has its own keywords
        np.pad(np.zeros(1), 0, mode, **dict.fromkeys(options, 1))  # type: ignore[call-overload]
    if isinstance(pad_width, dict):
        by_axis = {axis_number(d, x.ndim): width for d, width in pad_width.items()}
        pad_width = [np.broadcast_to(guarded(by_axis.get(d, 0), "a padding"), 2) for d in range(x.ndim)]
    with numpy_errors():
        widths = np.broadcast_to(guarded(pad_width, "the width of a padding"), (x.ndim, 2))
    if widths.dtype.kind not in "iu" or np.any(widths < 0):
        raise ArgumentError(f"pad_width must hold whole numbers of 0 or more, not {widths.tolist()}.")
    if mode in _STATISTICS:
        values = _lengths(options.get("stat_length"), x.ndim)
    else:
        values = _pairs(options.get("end_values", options.get("constant_values", 0)), x.ndim)
    for axis, pair in enumerate(widths.tolist()):
        copies = mode in ("edge", "wrap", "reflect", "symmetric")
        if is_odd:
            x = _odd(x, axis, pair[0], pair[1], mode)
        elif copies and varies(x.shape[axis : axis + 1]):
            x = _continued(x, axis, pair[0], pair[1], mode) if any(pair) else x
        elif copies:
            with numpy_errors():
                x = taken(x, np.pad(np.arange(x.shape[axis]), pair, mode), axis)  # type: ignore[call-overload]
        else:
            before, after = (_margin(x, axis, pair[k], k == 1, mode, values[axis, k]) for k in (0, 1))
            x = ops.concatenate([before, x, after], axis)
    return x

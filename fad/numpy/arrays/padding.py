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
from fad.tape import Atom
from fad.tape.sizes import as_atom, varies
from fad.trace.lifting import Array, atom, convert, wrap
from fad.trace.trace import require
from fad.trace.tracer import FUNCTIONS, REWRITE

_STATISTICS = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}


def _pairs(values: Array, ndim: int) -> Array:
    """A (before, after) pair for each axis."""
    return np.broadcast_to(as_array(values), (ndim, 2))


def _margin(x: Atom, axis: int, width: int, is_after: bool, mode: str, value: Array) -> Atom:
    """The padding on one side, in the modes that do not copy the array's elements."""
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode in ("constant", "empty"):
        return fitted(stored_item(value, x.dtype), shape)
    if mode == "linear_ramp":
        edge = np.take(as_array(wrap(x)), -1 if is_after else 0, axis)
        ramp = FUNCTIONS[np.linspace](value, edge, width, endpoint=False, dtype=x.dtype, axis=axis)
        return atom(np.flip(ramp, axis) if is_after else ramp)
    level = _STATISTICS[mode](wrap(x), axis, keepdims=True)  # type: ignore[operator]
    return ops.broadcast(convert(level if x.is_inexact else np.round(level), x.dtype), shape)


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


@implements(np.pad)
def pad(
    array: Array,
    pad_width: Any,
    mode: str = "constant",
    **options: Any,
) -> Atom:
    x, reflect_type = atom(array), options.get("reflect_type", "even")
    if callable(mode) or options.get("stat_length") is not None:
        raise UnsupportedError("fad cannot trace np.pad with a function or a `stat_length`.", REWRITE)
    with numpy_errors():  # each mode has its own keywords
        np.pad(np.zeros(1), 0, mode, **dict.fromkeys(options, 1))  # type: ignore[call-overload]
    if isinstance(pad_width, dict):
        by_axis = {axis_number(d, x.ndim): width for d, width in pad_width.items()}
        pad_width = [np.broadcast_to(guarded(by_axis.get(d, 0), "a padding"), 2) for d in range(x.ndim)]
    with numpy_errors():
        widths = np.broadcast_to(guarded(pad_width, "the width of a padding"), (x.ndim, 2))
    if widths.dtype.kind not in "iu" or np.any(widths < 0):
        raise ArgumentError(f"pad_width must hold whole numbers of 0 or more, not {widths.tolist()}.")
    values = _pairs(options.get("end_values", options.get("constant_values", 0)), x.ndim)
    for axis, pair in enumerate(widths.tolist()):
        copies = mode in ("edge", "wrap", "reflect", "symmetric") and reflect_type == "even"
        if copies and varies(x.shape[axis : axis + 1]):
            x = _continued(x, axis, pair[0], pair[1], mode) if any(pair) else x
        elif copies:
            with numpy_errors():
                x = taken(x, np.pad(np.arange(x.shape[axis]), pair, mode), axis)  # type: ignore[call-overload]
        elif mode in ("constant", "empty", "linear_ramp", *_STATISTICS):
            before, after = (_margin(x, axis, pair[k], k == 1, mode, values[axis, k]) for k in (0, 1))
            x = ops.concatenate([before, x, after], axis)
        else:
            raise UnsupportedError(f"fad cannot trace np.pad in mode {mode!r}, {reflect_type}.", REWRITE)
    return x

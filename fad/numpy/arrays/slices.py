"""Slices whose bounds are traced, or whose axis has a size at run time. They are clipped as NumPy clips."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from fad import ops
from fad.errors import ArgumentError
from fad.numpy.protocol import steps
from fad.tape import INDEX, Atom, Type
from fad.tape.sizes import Extent, Size, as_atom, bounds, capacity, reduced
from fad.trace.lifting import lift
from fad.trace.trace import this_trace
from fad.trace.tracer import Kind, Tracer


def is_whole(item: slice) -> bool:
    return item.stop is None and all(
        end is None or (type(end) is int and end == usual) for end, usual in ((item.start, 0), (item.step, 1))
    )


def _traced_bound(end: Any) -> Atom | None:
    end = lift(end) if type(end) is Size else end
    if not isinstance(end, Tracer) or end.undecided or end.ndim or end.dtype.kind not in "iu":
        return None
    return ops.cast(ops.table.minimum(end.atom, 2**62) if end.dtype == "uint64" else end.atom, INDEX)


def may_vary(item: slice, extent: Extent) -> bool:
    """Whether a slice is to be found when the program runs. If not, Python's `range` puts guards on its bounds."""
    if is_whole(item):
        return False
    atoms = [atom for end in (item.start, item.stop) if (atom := _traced_bound(end)) is not None]
    return type(reduced(extent)) is Size or bool(atoms and this_trace().sizes.may_vary(atoms))


def _clipped(end: Extent, extent: Extent, lowest: int) -> Extent:
    sizes, (low, high) = this_trace().sizes, bounds(end)
    if high < 0:
        end += extent
    elif low < 0:
        atom = as_atom(end)
        end = sizes.symbol(ops.where(atom < 0, atom + extent, atom), low, max(high, capacity(extent)))
    return sizes.extreme(min, sizes.extreme(max, end, lowest), extent + lowest)


def positions(item: slice, extent: Extent) -> Atom:
    """Those that a slice takes."""
    sizes, step = this_trace().sizes, 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ArgumentError("slice step cannot be zero.")
    given = [
        None if end is None else sizes.of(atom) if (atom := _traced_bound(end)) else operator.index(end)
        for end in (item.start, item.stop)
    ]
    sign = 1 if step > 0 else -1
    start, stop = (
        whole if end is None else _clipped(end, extent, min(sign, 0))
        for end, whole in zip(given, (0, extent) if step > 0 else (extent - 1, -1), strict=True)
    )
    counted = lambda first, last: ((last - first) * sign + (abs(step) - 1)) // abs(step)
    length = counted(start, stop)
    usual = counted(*given) if not any(end is None for end in given) else None
    if type(length) is Size and type(usual) is int and usual > 0 and any(type(end) is Size for end in given):
        length = sizes.symbol(ops.table.maximum(as_atom(length), 0), 0, min(usual, capacity(length)), usual)
    elif type(length) is Size and step > 0 and type(given[0]) is int and given[0] < 0:  # a few from the end
        length = sizes.extreme(min, length, counted(given[0], 0))
    return ops.iota((sizes.extreme(max, length, 0),)) * step + start


def picked(x: Tracer, lines: Mapping[int, Atom]) -> Tracer:
    """The view that has these positions of some axes. With the integers that picked `x`, they are one step."""
    shape = tuple(line.shape[0] for line in lines.values())
    picks = {
        d: ops.broadcast(ops.reshape(line, line.shape + (1,) * (len(shape) - k - 1)), shape)
        for k, (d, line) in enumerate(lines.items())
    }
    path, rest = x.steps, [d for d in range(x.ndim) if d not in lines]
    if steps.is_row(x):
        path, row = path[:-1], path[-1]
        assert isinstance(row, steps.Picked)
        left = [d for d in range(x.ndim + len(row.axes)) if d not in row.axes]
        picks = {left[d]: index for d, index in picks.items()}
        picks |= {d: ops.broadcast(index, shape) for d, index in zip(row.axes, row.indices, strict=True)}
    step = steps.Picked(tuple(picks[d] for d in sorted(picks)), tuple(sorted(picks)), True)
    type = Type(shape + tuple(x.shape[d] for d in rest), x.dtype)
    view, order = Tracer(x.cell, (*path, step), type, Kind.ARRAY, None), [*lines, *rest]
    return steps.permuted(view, [order.index(d) for d in range(x.ndim)])

"""The methods of ufuncs that fold or pair elements: reduce, accumulate, reduceat, at and outer."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import IndexingError, UnsupportedError
from fad.loops.exprs import neutral
from fad.numpy.arrays import indexing
from fad.numpy.arrays.sorting import count_before
from fad.numpy.maths import nan_reductions, reductions
from fad.numpy.protocol import steps
from fad.numpy.protocol.casting import stored_item
from fad.numpy.protocol.core import (
    as_array,
    axis_number,
    axis_numbers,
    fitted,
    flattened,
    guarded,
    kept_shape,
    result_type,
)
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.movement import StopGradient
from fad.tape import BOOL, INDEX, Atom, Type, constant, full
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import as_atom, capacity, varies
from fad.trace.lifting import Array, atom, convert, wrap, writable
from fad.trace.trace import assume, this_trace
from fad.trace.tracer import REWRITE, UFUNC_METHODS, Kind, Tracer, qualified_name

_ABSENT = np._NoValue  # type: ignore[attr-defined]

# These may be grouped in any way, so that a fold takes a logarithmic number of passes.
_ASSOCIATIVE = (
    np.fmax,
    np.fmin,
    np.hypot,
    np.gcd,
    np.logaddexp,
    np.logaddexp2,
    np.logical_xor,
    np.bitwise_and,
    np.bitwise_or,
    np.bitwise_xor,
)


def _operand(ufunc: np.ufunc, a: Array, dtype: Any = None) -> Array:
    """`a` in the dtype that the ufunc gives for it."""
    x = as_array(a)
    return x.astype(ufunc(x, x).dtype if dtype is None else dtype)


@implements()
def _log_sum_exp(
    a: Array, axis: Any, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    x = _operand(np.logaddexp, a).atom
    x = ops.where(fitted(convert(where, BOOL), x.shape), x, -np.inf) if where is not True else x
    top = StopGradient()(reductions.reduction("maximum", x, axis, keepdims=True, initial=-np.inf))
    shift = ops.where(table.isfinite(top), top, 0)
    total = reductions.reduction("add", table.exp(x - shift), axis, keepdims)
    result = wrap(table.log(total) + ops.reshape(shift, total.shape))
    return result if initial is None else np.logaddexp(result, wrap(stored_item(initial, x.dtype)))


_REDUCERS: dict[Any, Any] = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.maximum: reductions.amax,
    np.minimum: reductions.amin,
    np.fmax: nan_reductions.nanmax,
    np.fmin: nan_reductions.nanmin,
    np.logical_or: reductions.some,
    np.logical_and: reductions.every,
    np.logaddexp: _log_sum_exp,
}


@implements()
def _fold(
    ufunc: np.ufunc, a: Array, axis: Any, *, keepdims: bool = False, initial: Any = _ABSENT, where: Any = True
) -> Array:
    """It starts from `initial`, which is by default the ufunc's identity. With None it starts from the first element."""
    x = _operand(ufunc, a)
    axes = () if not x.shape and axis in (0, -1) else axis_numbers(axis, x.ndim)
    identity = None if ufunc.identity is None else np.array(ufunc.identity).astype(x.dtype)
    start = identity if initial is _ABSENT else initial
    kept = [d for d in range(x.ndim) if d not in axes]
    shape, count = tuple(x.shape[d] for d in kept), math.prod(x.shape[d] for d in axes)
    if (
        (start is None and (count == 0 or where is not True))
        or (where is not True and ufunc not in _ASSOCIATIVE)
        or (len(axes) > 1 and ufunc not in _ASSOCIATIVE)
    ):
        raise UnsupportedError(
            f"fad cannot trace {qualified_name(ufunc)}.reduce with these arguments.", REWRITE
        )
    if where is not True:
        x = wrap(ops.where(fitted(convert(where, BOOL), x.shape), x.atom, atom(identity)), Kind.ARRAY)
    rows = x.transpose([*axes, *kept]).reshape(count, *shape)
    while ufunc in _ASSOCIATIVE and len(rows) > 1:
        half = len(rows) // 2
        rows = np.concatenate([ufunc(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    first = [] if start is None else [wrap(ops.broadcast(stored_item(start, x.dtype), shape))]
    result = functools.reduce(ufunc, [*first, *rows]).atom
    return ops.reshape(result, kept_shape(x.shape, axes)) if keepdims else result


def _reduce(
    ufunc: np.ufunc,
    array: Array,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = _ABSENT,
    where: Any = True,
) -> Any:
    options = {"out": out, "keepdims": keepdims, "where": where}
    if ufunc in (np.add, np.multiply):
        options["dtype"] = dtype
    elif dtype is not None:
        array = as_array(array).astype(dtype)
    if ufunc not in _REDUCERS:
        return _fold(ufunc, array, axis, initial=initial, **options)
    return _REDUCERS[ufunc](array, axis, initial=_ABSENT if initial is None else initial, **options)


@implements()
def _accumulate(ufunc: np.ufunc, a: Array, axis: Any = 0, dtype: Any = None) -> Any:
    is_extreme = ufunc in (np.maximum, np.minimum)
    if ufunc in (np.add, np.multiply) or (is_extreme and not atom(a).is_complex):
        return reductions.running(ufunc.__name__, a, axis, dtype)
    if ufunc in (np.logical_or, np.logical_and):
        return reductions.running("maximum" if ufunc is np.logical_or else "minimum", a, axis, BOOL)
    x = np.moveaxis(_operand(ufunc, a, dtype), axis, 0)
    if ufunc in _ASSOCIATIVE or is_extreme:
        reach = 1
        while reach < len(x):
            x, reach = np.concatenate([x[:reach], ufunc(x[:-reach], x[reach:])]), 2 * reach
    elif len(x):
        x = np.stack(list(itertools.accumulate(x, ufunc)))
    return np.moveaxis(x, 0, axis)


def _segment_sums(x: Atom, spans: list[range]) -> Atom:
    picked = ops.gather(x, [constant(np.concatenate([np.arange(s.start, s.stop) for s in spans]))], [0])
    owners = constant(np.repeat(np.arange(len(spans)), [len(span) for span in spans]))
    return ops.scatter(full(Type((len(spans), *x.shape[1:]), x.dtype), 0), picked, [owners], [0], "add")


def _in_rising_segments(ufunc: np.ufunc, x: Atom, indices: Array) -> Atom | None:
    """reduceat where only a run knows the segments. None if they are better fixed, or have to be."""
    starts = atom(indices)
    if ufunc not in (np.add, np.maximum, np.minimum) or not x.is_float or x.dtype.itemsize < 4:
        return None
    if starts.ndim != 1 or starts.dtype.kind != "i" or not capacity(starts.size) or starts.depth > 0:
        return None
    starts, n, count = ops.cast(starts, INDEX), x.shape[0], starts.shape[0]
    if not (varies([n, count]) or this_trace().sizes.may_vary_with(starts)):
        return None
    ends = ops.concatenate([as_array(wrap(starts))[1:].atom, ops.reshape(as_atom(n), (1,))])
    if not count or not assume(
        ops.reduce("minimum", (starts >= 0) & (starts <= ends) & (starts < n)), "an order"
    ):
        return None
    slots = count_before(starts, ops.iota((n,)), inclusive=True)  # 0 for what comes before them all
    totals = full(Type((count + 1, *x.shape[1:]), x.dtype), neutral(ufunc.__name__, x.dtype))
    if ufunc is np.add:
        totals = ops.scatter(totals, x, [slots], [0], "add")
    else:
        totals = _extreme_at(ufunc.__name__, totals, x, slots)
    is_empty = ops.reshape(table.equal(starts, ends), (count, *[1] * (x.ndim - 1)))
    return ops.where(is_empty, ops.gather(x, [starts], [0]), as_array(wrap(totals))[1:].atom)


@implements()
def _reduceat(ufunc: np.ufunc, a: Array, indices: Array, axis: int = 0, dtype: Any = None) -> Array:
    along = axis_number(axis, atom(a).ndim)
    x = np.moveaxis(as_array(a), along, 0)
    if dtype is None and (found := _in_rising_segments(ufunc, x.atom, indices)) is not None:
        return np.moveaxis(as_array(wrap(found)), 0, along)
    starts = np.asarray(guarded(indices, "the segments of reduceat"), int)
    if starts.ndim != 1 or not starts.size:
        raise UnsupportedError("fad traces reduceat for a vector of at least one index.", REWRITE)
    if starts.min() < 0 or starts.max() >= len(x):
        raise IndexingError(f"an index of reduceat is out of bounds for an axis of size {len(x)}.")
    spans = [range(start, max(stop, start + 1)) for start, stop in itertools.pairwise([*starts, len(x)])]
    if ufunc is np.add:
        result: Array = wrap(_segment_sums(ops.cast(x.atom, np.sum(x[:1], dtype=dtype).dtype), spans))
    else:
        result = np.stack(
            [_reduce(ufunc, x[span.start : span.stop], dtype=dtype, initial=None) for span in spans]
        )
    return np.moveaxis(result, 0, along)


def _extreme_at(kind: str, base: Atom, values: Atom, places: Atom) -> Atom:
    """A scatter finds the extremes. Their derivative is that of the mean of the elements that tie for them."""
    fixed = StopGradient()
    best = ops.scatter(fixed(base), fixed(values), [places], [0], kind)
    if not best.is_float:
        return best
    stays, wins = table.equal(base, best), table.equal(values, ops.gather(best, [places], [0]))
    ties = ops.scatter(ops.cast(stays, best.dtype), ops.cast(wins, best.dtype), [places], [0], "add")
    own, others = (ops.where(chosen, fixed(x) - x, 0) for chosen, x in ((stays, base), (wins, values)))
    zeros = ops.scatter(own, others, [places], [0], "add")
    return ops.where(table.isfinite(best), best - zeros / ties, best)


def _add_at(a: Tracer, key: Any, values: Atom) -> None:
    """Unlike `a[key] += values`, it counts repeated indices."""
    view = indexing.select(a, key)[0]
    terms = fitted(values, view.shape)
    last = max((n for n, step in enumerate(view.steps) if isinstance(step, steps.Picked)), default=-1)
    pick: Any = view.steps[last] if last >= len(a.steps) else None
    if pick is None or pick.unique:
        view.write(view.atom + terms)
        return
    for step in reversed(view.steps[last + 1 :]):
        terms = step.write(terms, terms)
    before = view.steps[:last]
    a.cell.write(before, ops.scatter(a.cell.read(before), terms, pick.indices, pick.axes, "add"))


def _grouped_at(ufunc: np.ufunc, base: Array, values: Array, places: Array) -> Atom:
    """Sorts the values by place, and folds each group in a logarithmic number of passes."""
    order = np.argsort(places, stable=True)
    places, values, reach = places[order], values[order], 1
    while reach < len(places):
        folded = (np.multiply if ufunc is np.divide else ufunc)(values[:-reach], values[reach:])
        later = np.where(places[:-reach] == places[reach:], folded, values[reach:])
        values, reach = np.concatenate([values[:reach], later]), 2 * reach
    # The last write to a place wins, and is that of its whole group.
    return ops.scatter(base.atom, atom(ufunc(base[places], values)), [places.atom], [0])


def _at(ufunc: np.ufunc, a: Any, key: Any, b: Any = None) -> None:
    is_sum, is_extreme, dtype = (
        ufunc in (np.add, np.subtract),
        ufunc in (np.maximum, np.minimum),
        writable(a).dtype,
    )
    is_grouped = ufunc in (*_ASSOCIATIVE, np.multiply, np.divide, np.logical_and, np.logical_or)
    if not (is_sum or is_extreme or (is_grouped and ufunc(a, a).dtype == dtype)):
        raise UnsupportedError(
            f"fad cannot trace {qualified_name(ufunc)}.at on an array of {dtype}.", REWRITE
        )
    common, values = result_type(a, b), convert(b, dtype)
    # NumPy takes each step in the common dtype and then casts, where fad casts the values first.
    if dtype_kind(dtype) in "fc" or common == dtype:
        is_same = ufunc is not np.subtract or dtype != BOOL
    else:
        fits = ops.reduce("minimum", table.equal(ops.cast(values, common), convert(b, common)))
        is_same = dtype_kind(common) != "f" and dtype != BOOL and (is_sum or bool(wrap(fits)))
    if not is_same:
        raise UnsupportedError(
            f"fad cannot trace {qualified_name(ufunc)}.at of {common} values on an array of {dtype}.",
            "Convert the values with astype.",
        )
    if is_sum:
        _add_at(a, key, values if ufunc is np.add else -values)
        return
    base = flattened(a.atom)
    places = indexing.getitem(wrap(ops.reshape(ops.iota(base.shape), a.shape), Kind.ARRAY), key).atom
    values = fitted(values, places.shape)
    if is_extreme:
        result = _extreme_at(ufunc.__name__, base, values, places)
    else:
        result = _grouped_at(ufunc, *(wrap(flattened(x)) for x in (base, values, places)))
    a.write(ops.reshape(result, a.shape))


def _outer(ufunc: np.ufunc, a: Array, b: Array, **options: Any) -> Any:
    x, y = atom(a), atom(b)
    return ufunc(wrap(ops.reshape(x, x.shape + (1,) * y.ndim)), wrap(y), **options)


UFUNC_METHODS.update(reduce=_reduce, accumulate=_accumulate, reduceat=_reduceat, at=_at, outer=_outer)

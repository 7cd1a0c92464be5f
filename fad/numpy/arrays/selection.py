"""Functions that read or write elements chosen by indices or conditions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, IndexingError, ShapeError, UnsupportedError
from fad.loops.index import row_major
from fad.numpy.arrays.indexing import checked_index, getitem, nonzero
from fad.numpy.protocol.casting import stored
from fad.numpy.protocol.core import (
    along_one_axis,
    as_array,
    as_order,
    as_shape,
    common_shape,
    fitted,
    flattened,
    kept_shape,
    numpy_errors,
    promoted,
    result_type,
)
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.reduce import Cumulate
from fad.tape import BOOL, INDEX, Atom
from fad.trace.lifting import Array, atom, convert, is_ordered, is_weak, wrap, writable
from fad.trace.trace import require
from fad.trace.tracer import REWRITE, Kind, Tracer


def _integers(indices: Array) -> Atom:
    value = atom(indices)
    if value.is_float and value.size:
        raise DTypeError(f"indices must be integers, not {value.dtype}.")
    return ops.cast(table.minimum(value, 2**62) if value.dtype == np.uint64 else value, INDEX)


def _by_mode(index: Atom, extent: int, mode: str) -> Atom:
    """An index that is in range, by one of NumPy's three ways to treat one that is not."""
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode == "raise" or not extent:
        return checked_index(index, extent, 0)
    if mode == "wrap":
        return table.remainder(index, extent)
    return table.minimum(table.maximum(index, 0), extent - 1)


def _require_between(index: Atom, extent: int) -> None:
    fault = lambda i: ArgumentError(f"{i:.0f} is not one of the positions 0 to {extent - 1}.")
    require((index >= 0) & (index < extent), fault, index)


# ---- Along an axis


@implements(np.take, method=True)
def take(a: Array, indices: Array, axis: Any = None, *, mode: str = "raise") -> Tracer:
    x, along = along_one_axis(a, axis)
    index = _integers(indices) if mode == "raise" else _by_mode(_integers(indices), x.shape[along], mode)
    return getitem(wrap(x), (slice(None),) * along + (wrap(index),))


def _points(x: Atom, index: Atom, axis: int) -> list[Atom]:
    """An index for every axis of `x`: `index` for one of them, and each element's own place for the rest."""
    shape = common_shape(kept_shape(x.shape, [axis]), index.shape)
    own = lambda d: ops.iota(kept_shape(x.shape, set(range(x.ndim)) - {d}), d)
    return [ops.broadcast(index if d == axis else own(d), shape) for d in range(x.ndim)]


def gather_along(x: Atom, index: Atom, axis: int) -> Atom:
    return ops.gather(x, _points(x, index, axis), range(x.ndim))


def _checked_along(x: Atom, indices: Array, axis: int) -> Atom:
    index = atom(indices)
    if index.dtype.kind not in "iu":
        raise IndexingError(f"indices must be integers, not {index.dtype}.")
    if index.ndim != x.ndim:
        raise ShapeError(f"indices of shape {index.shape} need as many axes as an array of shape {x.shape}.")
    return checked_index(index, x.shape[axis], axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: Any = -1) -> Atom:
    x, along = along_one_axis(arr, axis)
    return gather_along(x, _checked_along(x, indices, along), along)


@implements(np.put_along_axis)
def put_along_axis(arr: Array, indices: Array, values: Array, axis: Any) -> None:
    x, along = along_one_axis(writable(arr), axis)
    points = _points(x, _checked_along(x, indices, along), along)
    updated = ops.scatter(x, fitted(stored(values, x.dtype), points[0].shape), points, range(x.ndim))
    arr.write(ops.reshape(updated, arr.shape))


# ---- Writing in place


def cycled(values: Atom, count: int) -> Atom:
    """The first `count` elements of `values` repeated without end."""
    copies = -(-count // values.size)
    return ops.window(flattened(ops.broadcast(flattened(values), (copies, values.size))), [range(count)])


@implements(np.put, method=True)
def put(a: Array, ind: Array, v: Array, mode: str = "raise") -> None:
    x, values = flattened(writable(a).atom), stored(v, a.dtype)
    index = _by_mode(flattened(_integers(ind)), x.size, mode)
    if values.size:
        a.write(ops.reshape(ops.scatter(x, cycled(values, index.size), [index], [0]), a.shape))


def _mask_for(a: Tracer, mask: Array) -> Atom:
    chosen = convert(mask, BOOL)
    if chosen.size != a.size:
        raise ShapeError(f"a mask of shape {chosen.shape} does not fit an array of shape {a.shape}.")
    return flattened(chosen)


@implements(np.putmask)
def putmask(a: Array, mask: Array, values: Array) -> None:
    chosen, new = _mask_for(writable(a), mask), stored(values, a.dtype)
    if new.size:
        a.write(ops.reshape(ops.where(chosen, cycled(new, a.size), flattened(a.atom)), a.shape))


@implements(np.place)
def place(arr: Array, mask: Array, vals: Array) -> None:
    chosen, new = _mask_for(writable(arr), mask), flattened(stored(vals, arr.dtype))
    if not new.size:
        require(~chosen, lambda _: ArgumentError("cannot insert from an empty array."))
        return
    turn = table.remainder(Cumulate("add", 0)(ops.cast(chosen, INDEX)) - 1, new.size)
    arr.write(ops.reshape(ops.where(chosen, ops.gather(new, [turn], [0]), flattened(arr.atom)), arr.shape))


@implements(np.copyto)
def copyto(dst: Array, src: Array, casting: Any = "same_kind", where: Any = True) -> None:
    target = writable(dst)
    source = result_type(src, target) if is_weak(src) else atom(src).dtype
    if not np.can_cast(source, target.dtype, casting):
        raise DTypeError(f"cannot cast from {source} to {target.dtype} by the rule {casting!r}.")
    new, chosen = (fitted(x, target.shape) for x in (convert(src, target.dtype), convert(where, BOOL)))
    target.write(ops.where(chosen, new, target.unchecked()))


# ---- Choosing by conditions


@implements(np.where, view=True)
def where(condition: Array, *choices: Array) -> Any:
    if not choices:
        return nonzero(condition)
    if len(choices) != 2:
        raise ArgumentError("np.where takes either both or neither of x and y.")
    operands = [convert(condition, BOOL), *promoted(*choices)]
    common_shape(*[x.shape for x in operands])
    return wrap(ops.where(*operands), Kind.ARRAY, is_ordered([condition, *choices]))


@implements(np.select, view=True)
def select(condlist: Sequence[Array], choicelist: Sequence[Array], default: Array = 0) -> Tracer:
    conditions = [atom(condition) for condition in condlist]
    if not conditions or len(conditions) != len(choicelist):
        raise ArgumentError("np.select needs as many choices as conditions, and at least one.")
    if any(condition.dtype != BOOL for condition in conditions):
        raise DTypeError("the conditions of np.select must be arrays of bools.")
    *choices, result = promoted(*choicelist, default)
    shape = common_shape(*[x.shape for x in (*conditions, *choices, result)])
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = ops.where(condition, choice, result)
    return wrap(ops.broadcast(result, shape), Kind.ARRAY)


@implements(np.choose, method=True)
def choose(a: Array, choices: Any, *, mode: str = "raise") -> Atom:
    index, options = _integers(a), promoted(*choices)
    shape = common_shape(index.shape, *[option.shape for option in options])
    if mode == "raise":
        _require_between(index, len(options))
    else:
        index = _by_mode(index, len(options), mode)
    result = options[0]
    for number, option in enumerate(options[1:], 1):
        result = ops.where(table.equal(index, number), option, result)
    return ops.broadcast(result, shape)


@implements(np.flatnonzero)
def flatnonzero(a: Array) -> Array:
    return nonzero(as_array(a).ravel())[0]


@implements(np.argwhere, ordered=False)
def argwhere(a: Array) -> Array:
    x = as_array(a)
    found: Array = nonzero(np.atleast_1d(x))
    return np.stack(found, axis=1)[:, : x.ndim]


@implements(np.compress)
def compress(condition: Array, a: Array, axis: Any = None) -> Array:
    if atom(condition).ndim != 1:
        raise ShapeError("the condition of np.compress must have one axis.")
    return np.take(as_array(a), flatnonzero(condition), axis)


@implements(method="compress")
def _compress_method(a: Array, condition: Array, axis: Any = None) -> Array:
    return compress(condition, a, axis)


@implements(np.extract)
def extract(condition: Array, arr: Array) -> Array:
    return np.take(as_array(arr), flatnonzero(condition))


@implements(np.trim_zeros, view=True)
def trim_zeros(filt: Array, trim: str = "fb") -> Array:
    x = as_array(filt)
    if x.ndim != 1:
        raise UnsupportedError(f"fad traces trim_zeros of a vector, not of shape {x.shape}.", REWRITE)
    with numpy_errors():
        np.trim_zeros(np.ones(1), trim)  # type: ignore[arg-type]
    if not np.any(x):
        return x[:0]
    start = int(np.argmax(x != 0)) if "f" in trim.lower() else 0
    return x[start : len(x) - int(np.argmax(x[::-1] != 0)) if "b" in trim.lower() else None]


# ---- Arithmetic on indices


def _strides(shape: Sequence[int], order: str) -> Sequence[int]:
    return row_major(shape[::-1])[::-1] if as_order(order, "C", "CF") == "F" else row_major(shape)


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: Any, order: str = "C") -> tuple[Atom, ...]:
    index, sizes = _integers(indices), as_shape(shape)
    _require_between(index, math.prod(sizes))
    pairs = zip(_strides(sizes, order), sizes, strict=True)
    return tuple(table.remainder(table.floor_divide(index, stride), size) for stride, size in pairs)


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Atom:
    indices, sizes = [_integers(index) for index in multi_index], as_shape(dims)
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    if not len(indices) == len(modes) == len(sizes):
        raise ArgumentError(f"np.ravel_multi_index needs an index for each of the {len(sizes)} axes.")
    common_shape(*[index.shape for index in indices])
    total = atom(0)
    for index, size, stride, how in zip(indices, sizes, _strides(sizes, order), modes, strict=True):
        if how == "raise":
            _require_between(index, size)
        total = total + (index if how == "raise" else _by_mode(index, size, how)) * stride
    return total


@implements(np.ix_, view=True)
def ix_(*args: Array) -> tuple[Tracer, ...]:
    if any(atom(x).ndim != 1 for x in args):
        raise ShapeError("each index of np.ix_ must have one axis.")
    is_empty_list = lambda x: isinstance(x, list | tuple) and not x
    vectors = [flatnonzero(x) if atom(x).dtype == BOOL or is_empty_list(x) else as_array(x) for x in args]
    axes = range(len(args))
    return tuple(x.reshape([x.size if d == k else 1 for d in axes]) for k, x in enumerate(vectors))

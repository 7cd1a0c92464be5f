"""Functions that build an array from pieces, or split one into pieces."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from fad.numpy.protocol.core import (
    as_array,
    as_dtype,
    axis_number,
    flattened,
    guarded,
    is_fixed,
    promotion_type,
    result_type,
)
from fad.numpy.protocol.registry import implements
from fad.tape import Atom
from fad.tape.sizes import agree, capacity
from fad.trace.lifting import Array, atom, convert, lift, wrap
from fad.trace.trace import this_trace
from fad.trace.tracer import FUNCTIONS, REWRITE, Tracer

_MOST_CUTS = 64  # of np.split that are left to run time. Each piece then has code of its own

# ---- Joining


def _joinable(arrays: Sequence[Array], dtype: Any, casting: Any) -> list[Atom]:
    pieces = [atom(piece) for piece in arrays]
    if not pieces:
        raise ShapeError("need at least one array to join.")
    dtypes = {piece.dtype for piece in pieces}
    dtype = as_dtype(dtype, np.result_type(*dtypes))
    for source in dtypes:
        if not np.can_cast(source, dtype, casting):
            raise DTypeError(f"cannot cast from {source} to {dtype} by the rule {casting!r}.")
    return [ops.cast(piece, dtype) for piece in pieces]


def _shapes(pieces: Sequence[Atom]) -> str:
    return ", ".join(dict.fromkeys(str(piece.shape) for piece in pieces))


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    if axis is None and dtype is None:  # only here can a Python number be a piece, and it is weakly typed
        is_number = lambda x: isinstance(promotion_type(x), type)
        arrays = [wrap(convert(x, result_type(*arrays))) if is_number(x) else x for x in arrays]
    pieces = _joinable(arrays, dtype, casting)
    if axis is None:
        pieces, axis = [flattened(piece) for piece in pieces], 0
    if not pieces[0].shape:
        raise ShapeError("zero-dimensional arrays cannot be concatenated.", "Use np.stack or np.array.")
    axis = axis_number(axis, pieces[0].ndim)
    others = lambda x: (x.ndim, *x.shape[:axis], *x.shape[axis + 1 :])
    if not all(agree(others(piece), others(pieces[0])) for piece in pieces):
        raise ShapeError(
            f"arrays joined along axis {axis} must match on all others, but have shapes {_shapes(pieces)}."
        )
    return ops.concatenate(pieces, axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Atom:
    pieces = _joinable(arrays, dtype, casting)
    shape = pieces[0].shape
    if not all(agree(piece.shape, shape) for piece in pieces):
        raise ShapeError(f"all arrays to stack must have the same shape, but have {_shapes(pieces)}.")
    axis = axis_number(axis, len(shape) + 1)
    return ops.concatenate(
        [ops.reshape(piece, (*piece.shape[:axis], 1, *piece.shape[axis:])) for piece in pieces], axis
    )


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> Array:
    pieces = [np.atleast_1d(lift(piece)) for piece in tup]
    return concatenate(pieces, int(bool(pieces) and pieces[0].ndim > 1), **options)


@implements(np.vstack)
def vstack(tup: Any, **options: Any) -> Array:
    return concatenate([np.atleast_2d(lift(piece)) for piece in tup], 0, **options)


@implements(np.dstack)
def dstack(tup: Any) -> Array:
    return concatenate([np.atleast_3d(lift(piece)) for piece in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Array:
    return concatenate([x if x.ndim > 1 else x.reshape(x.size, 1) for x in map(as_array, tup)], 1)


@implements(np.block)
def block(arrays: Any) -> Array:
    def leaves(item: Any, depth: int) -> list[tuple[int, int]]:
        """The depth and the number of axes of each."""
        if isinstance(item, tuple) or (isinstance(item, list) and not item):
            raise ArgumentError("np.block takes non-empty lists of blocks, and no tuples.")
        if isinstance(item, list):
            return [leaf for inner in item for leaf in leaves(inner, depth + 1)]
        return [(depth, lift(item).ndim)]

    depths, ranks = zip(*leaves(arrays, 0), strict=True)
    if len(set(depths)) > 1:
        raise ShapeError("the blocks of np.block must all be nested equally deep.")

    def joined(item: Any, axis: int) -> Array:
        if axis:
            return concatenate([joined(inner, axis + 1) for inner in item], axis)
        return FUNCTIONS[np.array](item, ndmin=max(*depths, *ranks))

    return joined(arrays, -depths[0])


@implements(np.append)
def append(arr: Array, values: Array, axis: Any = None) -> Array:
    return concatenate([as_array(arr), as_array(values)], axis)


def _slice_values(item: slice) -> Array:
    start = 0 if item.start is None else item.start
    if isinstance(item.step, complex):
        return FUNCTIONS[np.linspace](start, item.stop, int(abs(item.step)))
    return FUNCTIONS[np.arange](start, item.stop, 1 if item.step is None else item.step)


def _joined_by_index(joiner: Any, key: Any) -> Array:
    """np.r_[key] and np.c_[key]."""
    items = list(key) if isinstance(key, tuple) else [key]
    axis, ndmin, place = joiner.axis, joiner.ndmin, joiner.trans1d
    if items and isinstance(items[0], str):
        if items[0] in "rc":
            raise UnsupportedError("fad cannot trace np.matrix, which this directive asks for.", REWRITE)
        given = [int(number) for number in items.pop(0).split(",")]
        axis, ndmin, place = given + [axis, ndmin, place][len(given) :]
    items = [_slice_values(item) if isinstance(item, slice) else item for item in items]
    pieces = []
    for item in items:
        shape = lift(item).shape
        added = max(ndmin - len(shape), 0)
        before = place if place >= 0 else place + added + 1
        padded = ((1,) * before + shape + (1,) * (added - before)) if added else shape
        pieces.append(wrap(ops.reshape(convert(item, result_type(*items)), padded)))
    return concatenate(pieces, axis)


FUNCTIONS[type(np.r_).__getitem__] = _joined_by_index

# ---- Splitting


@implements(np.array_split, view=True)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    x = as_array(ary)
    axis, cuts, sizes = axis_number(axis, x.ndim), indices_or_sections, this_trace().sizes
    is_vector = type(cuts) is Tracer and cuts.ndim == 1 and cuts.dtype.kind == "i"
    is_few = type(cuts) in (list, tuple) or (is_vector and capacity(cuts.size) <= _MOST_CUTS)
    cuts = list(cuts) if is_few and not is_fixed(cuts) else guarded(cuts, "where an array is split")
    if not np.iterable(cuts):
        if cuts < 1:
            raise ArgumentError(f"an array cannot be split into {cuts} sections.")
        size, longer = divmod(x.shape[axis], int(cuts))
        cuts = [k * size + sizes.extreme(min, k, longer) for k in range(1, int(cuts))]
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([0, *cuts, None])]


@implements(np.split, view=True)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    pieces = array_split(ary, indices_or_sections, axis)
    if not np.iterable(indices_or_sections) and not agree(pieces[0].shape, pieces[-1].shape):
        raise ShapeError(f"axis {axis} of shape {lift(ary).shape} has no {len(pieces)} equal sections.")
    return pieces


@implements(np.hsplit, view=True)
def hsplit(ary: Array, indices_or_sections: Any) -> list[Tracer]:
    return split(ary, indices_or_sections, int(lift(ary).ndim > 1))


@implements(np.vsplit, view=True)
def vsplit(ary: Array, indices_or_sections: Any) -> list[Tracer]:
    if lift(ary).ndim < 2:
        raise ShapeError("np.vsplit needs an array with at least two axes.")
    return split(ary, indices_or_sections, 0)


@implements(np.dsplit, view=True)
def dsplit(ary: Array, indices_or_sections: Any) -> list[Tracer]:
    return split(ary, indices_or_sections, 2)


@implements(np.unstack, view=True)
def unstack(x: Array, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(np.moveaxis(as_array(x), axis, 0))

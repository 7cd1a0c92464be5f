"""Functions that call one of the user's. Most unroll, as the Python loops inside NumPy's own would."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, ShapeError
from fad.numpy.protocol.core import as_array, as_dtype, as_shape, axis_number, common_shape, fitted
from fad.numpy.protocol.registry import implements
from fad.numpy.protocol.undecided import decided
from fad.tape import BOOL, Shape
from fad.trace.lifting import Array, atom, convert, lift, wrap
from fad.trace.tracer import FUNCTIONS, Kind

_SHORT = 8  # elements, which np.vectorize unrolls
ROLLED: list[
    Callable[..., Any]
] = []  # `capture` adds its way to call a function on each element of some columns


def _gathered(results: Sequence[Array], shape: tuple[int, ...], dtype: Any = None) -> Array:
    """The results of the calls for each position in `shape`. The first decides their dtype and shape."""
    if not results:
        raise ShapeError("a function cannot be applied over an axis of no elements.")
    first = lift(results[0])
    dtype = as_dtype(dtype, first.dtype)
    rows = [ops.reshape(fitted(convert(x, dtype), first.shape), (1, *first.shape)) for x in results]
    return wrap(ops.reshape(ops.concatenate(rows), shape + first.shape), Kind.ARRAY)


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Array, *args: Any, **kwargs: Any) -> Array:
    axis = axis_number(axis, lift(arr).ndim)
    rows = np.moveaxis(as_array(arr), axis, -1)
    outer = rows.shape[:-1]
    results: list[Array] = []
    for at in np.ndindex(outer):
        result = func1d(rows[(*at, ...)], *args, **kwargs)
        results.append(wrap(atom(result if results else decided(result))))
    stacked = _gathered(results, outer)
    inner = range(len(outer), stacked.ndim)
    return stacked.transpose([*range(axis), *inner, *range(axis, len(outer))])


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Array, axes: Any) -> Array:
    x = as_array(a)
    for axis in [axis_number(d, x.ndim) for d in as_shape(axes)]:
        result = as_array(func(x, axis))
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ShapeError(f"the function turned shape {x.shape} into {result.shape}.")
        x = result if result.ndim == x.ndim else np.expand_dims(result, axis)
    return x


@implements(np.piecewise)
def piecewise(x: Array, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """As in NumPy, each function gets only its own elements. Their number is a size, and has a guard."""
    points = as_array(x)
    masks = np.atleast_1d(as_array(condlist)).astype(BOOL)
    if masks.ndim == 1 and points.shape:
        masks = masks[None]
    if len(funclist) == len(masks) + 1:
        masks = np.concatenate([masks, ~np.any(masks, axis=0, keepdims=True)])
    if len(funclist) != len(masks):
        raise ArgumentError(
            f"{len(masks)} conditions need as many functions or one more, not {len(funclist)}."
        )
    result = np.zeros_like(points)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (chosen := points[mask]).size:
            result[mask] = piece(chosen, *args, **kw)
    return result


@implements(np.fromfunction, view=True)
def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: Any = float, **kwargs: Any) -> Array:
    sizes = as_shape(shape)
    grids = [ops.cast(ops.iota(sizes, d), as_dtype(dtype)) for d in range(len(sizes))]
    return function(*map(wrap, grids), **kwargs)


def _over_cores(function: Callable[..., Any], arrays: Sequence[Array], signature: str, otypes: Any) -> Any:
    """Calls it on the last axes of the arrays, which a signature such as "(m,n),(n)->(m)" names."""
    inputs, outputs = (
        [re.findall(r"\w+", names) for names in re.findall(r"\((.*?)\)", side)]
        for side in signature.split("->")
    )
    sizes: dict[str, int] = {}

    def split(values: Sequence[Array], cores: list[list[str]]) -> list[tuple[Shape, Shape]]:
        """The shape that each is looped over, and that of its core."""
        if len(values) != len(cores):
            raise DTypeError(
                f"the signature {signature} has {len(cores)} arrays where {len(values)} were found."
            )
        parts = []
        for x, names in zip(values, cores, strict=True):
            core = x.shape[max(x.ndim - len(names), 0) :]
            if len(core) < len(names) or any(
                sizes.setdefault(k, n) != n for k, n in zip(names, core, strict=True)
            ):
                raise ShapeError(f"an array of shape {x.shape} does not fit the signature {signature}.")
            parts.append((x.shape[: x.ndim - len(names)], core))
        return parts

    parts = split(arrays, inputs)
    shape = common_shape(*[outer for outer, _ in parts])
    arrays = [np.broadcast_to(x, shape + core) for x, (_, core) in zip(arrays, parts, strict=True)]
    results = []
    for at in np.ndindex(shape):
        given = function(*(x[at] for x in arrays))
        results.append([wrap(atom(decided(x))) for x in (given if isinstance(given, tuple) else [given])])
        if any(outer for outer, _ in split(results[-1], outputs)):
            raise ShapeError(f"the function's result has more axes than the signature {signature} gives it.")
    stacks = [_gathered([x[k] for x in results], shape, otypes and otypes[k]) for k in range(len(outputs))]
    return tuple(stacks) if len(stacks) > 1 else stacks[0]


def _call_vectorized(vectorized: Any, /, *args: Any, **kwargs: Any) -> Any:
    if vectorized.pyfunc is np._NoValue:  # type: ignore[attr-defined]
        return vectorized(*args, **kwargs)  # as a decorator with arguments
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    arrays = {key: as_array(x) for key, x in given.items() if key not in vectorized.excluded}

    def apply(*pieces: Array) -> Any:
        values = given | dict(zip(arrays, pieces, strict=True))
        return vectorized.pyfunc(*(values[k] for k in range(len(args))), **{k: values[k] for k in kwargs})

    if vectorized.signature is not None:
        return _over_cores(apply, list(arrays.values()), vectorized.signature, vectorized.otypes)
    shape = common_shape(*[x.shape for x in arrays.values()])
    columns = {key: np.broadcast_to(x, shape).ravel() for key, x in arrays.items()}
    call = lambda element: apply(*map(element, columns.values()))
    # NumPy learns the dtypes from a call on NumPy scalars, and then passes Python numbers.
    results, dtypes = [], vectorized.otypes
    if dtypes is None:
        first = call(lambda column: column[0])
        dtypes = [lift(decided(x)).dtype for x in (first if isinstance(first, tuple) else [first])]
        results = [first] if vectorized.cache else []
    if 0 in shape:
        empties = [FUNCTIONS[np.zeros](shape, dtype) for dtype in dtypes]
        return tuple(empties) if len(empties) > 1 else empties[0]
    is_plain = len(dtypes) == 1 and 0 < len(columns) == len(args) and not (kwargs or results)
    for rolled in ROLLED if is_plain and np.prod(shape) > _SHORT else ():
        if (found := rolled(vectorized.pyfunc, list(columns.values()), as_dtype(dtypes[0]))) is not None:
            return found.reshape(shape + found.shape[1:])
    for i in range(len(results), int(np.prod(shape))):
        results.append(call(operator.methodcaller("item", i)))
    if len(dtypes) == 1:
        return _gathered(results, shape, dtypes[0])
    return tuple(_gathered([x[k] for x in results], shape, dtype) for k, dtype in enumerate(dtypes))


FUNCTIONS[np.vectorize.__call__] = _call_vectorized

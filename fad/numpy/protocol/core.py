"""What every traced NumPy function needs: conversion to tracers, type promotion, axes and shapes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import (
    ArgumentError,
    AxisError,
    DTypeError,
    FadError,
    IndexingError,
    RangeError,
    ShapeError,
    user_source,
)
from fad.tape import BOOL, FLOAT, Atom, Shape
from fad.tape.dtypes import TABLE, checked_dtype, dtype_kind, promote
from fad.tape.sizes import Size, agree, agreed, broadcast_shapes, capacity, is_same, is_same_shape
from fad.trace.lifting import (
    Array,
    atom,
    convert,
    lift,
    wrap,
    writable,
)
from fad.trace.trace import assume, this_trace
from fad.trace.tracer import Kind, Tracer


def as_array(x: Array) -> Array:
    """What `np.asarray` gives: a traced array is itself, and a Python number takes a dtype."""
    x = lift(x)
    return x if x.kind is Kind.ARRAY else wrap(x.atom, Kind.ARRAY)


def as_floats(x: Array) -> Array:
    """An array of floats. Integers and bools become float64."""
    x = as_array(x)
    return x if dtype_kind(x.dtype) == "f" else wrap(ops.cast(x.atom, FLOAT), Kind.ARRAY)


def as_inexact(x: Array) -> Array:
    """Likewise, but complex numbers stay as they are."""
    x = as_array(x)
    return x if x.dtype.kind == "c" else as_floats(x)


def doubles(x: Array) -> Atom:
    return ops.cast(atom(x), FLOAT)


def flattened(x: Atom) -> Atom:
    return ops.reshape(x, (x.size,))


def along_one_axis(a: Array, axis: Any) -> tuple[Atom, int]:
    """An array and one of its axes, where None stands for the array flattened."""
    x = atom(a)
    return (flattened(x), 0) if axis is None or not x.shape else (x, axis_number(axis, x.ndim))


def is_fixed(x: Any) -> bool:
    """Whether every traced value in `x` is the same on every call."""
    if isinstance(x, list | tuple):
        return all(map(is_fixed, x))
    return not isinstance(x, Tracer) or x.atom.depth < 0


def guarded(x: Any, purpose: str) -> Any:
    """`x` with plain values in place of traced ones, under guards. For sizes and the like: no derivative passes."""
    if isinstance(x, Tracer):
        return x.as_plain(assume(x.atom, purpose))
    if isinstance(x, slice):
        return slice(*guarded([x.start, x.stop, x.step], purpose))
    return type(x)(guarded(item, purpose) for item in x) if type(x) in (list, tuple) else x


@contextlib.contextmanager
def numpy_errors() -> Iterator[None]:
    """For a block in which NumPy itself works on plain values. Its complaints get the user's line."""
    try:
        yield
    except FadError:
        raise
    except IndexError as error:
        raise IndexingError(str(error)) from None
    except OverflowError as error:
        raise RangeError(str(error)) from None
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    except TypeError as error:
        raise DTypeError(str(error)) from None


def promotion_type(x: Array) -> Any:
    """A dtype, or `int` or `float` for a Python number."""
    if type(x) in (int, float):
        return type(x)
    x = lift(x)
    return TABLE[x.dtype].number if x.kind is Kind.NUMBER and x.dtype != BOOL else x.dtype


def result_type(*operands: Array) -> np.dtype:
    return promote(map(promotion_type, operands))


def note_widening(operands: Sequence[Array], dtype: np.dtype) -> None:
    """Records the user's line if nothing but a scalar makes float32 arrays compute in float64."""
    tracers = [x for x in operands if isinstance(x, Tracer)] if dtype == FLOAT else []
    arrays = [x for x in tracers if capacity(x.size) > 1]
    if arrays and np.result_type(*[x.dtype for x in arrays]) == np.float32:
        trace = this_trace()
        is_active = lambda group: any(trace.carries_derivative(x.atom) for x in group)
        if (is_active(arrays) or not is_active(tracers)) and (source := user_source()):
            trace.widenings.add(source)  # not where float32 data meet a float64 parameter


def promoted(*operands: Array) -> list[Atom]:
    """The operands in their common dtype."""
    operands = tuple(x if type(x) in (int, float) else lift(x) for x in operands)
    dtype = result_type(*operands)
    note_widening(operands, dtype)
    return [convert(x, dtype) for x in operands]


def common_shape(*shapes: Shape) -> Shape:
    if shapes and all(is_same_shape(shape, shapes[0]) for shape in shapes):
        return shapes[0]
    try:
        return broadcast_shapes(*shapes)
    except ValueError:
        shown = " and ".join(map(str, shapes))
        raise ShapeError(f"operands could not be broadcast together with shapes {shown}.") from None


def fitted(value: Atom, shape: Shape) -> Atom:
    """`value` broadcast as an assignment does it, which also drops leading axes of length 1."""
    extra = max(value.ndim - len(shape), 0)
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    fits = lambda n, m: is_same(n, 1) or agreed(n, m) is not None or int(n) == 1
    if any(n != 1 for n in value.shape[:extra]) or not all(fits(n, m) for n, m in pairs):
        raise ShapeError(f"could not broadcast input array from shape {value.shape} into shape {shape}.")
    return ops.broadcast(ops.reshape(value, value.shape[extra:]), shape)


def axis_number(axis: Any, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of bounds for array of dimension {ndim}.")
    return axis % ndim


def axis_numbers(axis: Any, ndim: int) -> tuple[int, ...]:
    """None stands for all axes."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(axis_number(a, ndim) for a in (axis if np.iterable(axis) else [axis]))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"an axis is repeated in {axis}.")
    return axes


def as_extent(n: Any) -> Any:
    if type(n) is Tracer and not (n.undecided or n.ndim) and n.dtype.kind == "i":
        return this_trace().sizes.extent(n.atom)
    return n if type(n) is Size else operator.index(n)


def as_shape(shape: Any) -> Shape:
    """A size or sizes as Python ints, or as sizes at run time. Other traced ones get a guard."""
    return tuple(as_extent(n) for n in (shape if np.iterable(shape) else [shape]))


def as_dtype(dtype: Any, default: Any = np.float64) -> np.dtype:
    return checked_dtype(default if dtype is None else dtype, "the result")


def as_order(order: Any, default: str, allowed: str = "CFAK") -> str:
    """An `order` argument as a capital letter."""
    letter = default if order is None else str(order).upper()
    if letter not in tuple(allowed):
        raise ArgumentError(f"order must be one of {', '.join(map(repr, allowed))}, not {order!r}.")
    return letter


def write_out(out: Any, result: Tracer, casting: Any = "same_kind", where: Any = True) -> Tracer:
    """Serves an `out=` argument or an operator such as `+=`."""
    target = writable(out[0] if isinstance(out, tuple) else out)
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise DTypeError(
            f"cannot store a {result.dtype} result in a {target.dtype} array by the rule {casting!r}."
        )
    if not agree(common_shape(result.shape, target.shape), target.shape):
        raise ShapeError(f"a result of shape {result.shape} does not fit an output of shape {target.shape}.")
    value = ops.broadcast(ops.cast(result.atom, target.dtype), target.shape)
    if where is not True:
        value = ops.where(fitted(convert(where, np.dtype(bool)), target.shape), value, target.atom)
    target.write(value)
    return target


def kept_shape(shape: Sequence[int], axes: Iterable[int]) -> Shape:
    """The shape that `keepdims` gives."""
    reduced = set(axes)
    return tuple(1 if d in reduced else n for d, n in enumerate(shape))

"""What every traced NumPy function needs: conversion to tracers, type promotion, axes and shapes."""

from __future__ import annotations

import contextlib
import operator
from collections import deque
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
    UnsupportedError,
    user_source,
)
from fad.loops.index import row_major
from fad.tape import FLOAT, Atom, Shape, constant
from fad.trace.leaves import as_host, checked_dtype, kind_of
from fad.trace.trace import assume, require, this_trace
from fad.trace.tracer import Kind, Tracer
from fad.trace.views import Cell

Array = Any  # a tracer, or anything that NumPy would turn into an array


def wrap(atom: Atom, kind: Kind | None = None, ordered: bool = True) -> Tracer:
    """A new array with memory of its own. Without axes it is a NumPy scalar, unless `kind` says otherwise."""
    kind = kind or (Kind.ARRAY if atom.shape else Kind.SCALAR)
    return Tracer(
        Cell(atom), (), atom.type, kind, row_major(atom.shape) if ordered or atom.ndim < 2 else None
    )


def is_ordered(x: Any) -> bool:
    """Whether NumPy would lay out a result computed from `x` in row-major order."""
    if isinstance(x, list | tuple):
        return all(map(is_ordered, x))
    if not isinstance(x, Tracer | np.ndarray) or x.ndim < 2:
        return True
    if x.strides is None:
        return sum(n > 1 for n in x.shape) < 2
    steps = [abs(stride) for stride, n in zip(x.strides, x.shape, strict=True) if stride and n > 1]
    return steps == sorted(steps, reverse=True)


def has_tracer(x: Any) -> bool:
    return isinstance(x, Tracer) or (isinstance(x, list | tuple | deque) and any(map(has_tracer, x)))


def joined(items: Sequence[Atom]) -> Atom:
    """The array that a list of these makes. They have one dtype."""
    if len({item.shape for item in items}) > 1:
        shapes = ", ".join(dict.fromkeys(str(item.shape) for item in items))
        raise ShapeError(f"an array cannot be made of items with different shapes: {shapes}.")
    return ops.concatenate([ops.reshape(item, (1, *item.shape)) for item in items])


def lift(x: Array) -> Tracer:
    """`x` as a tracer. Python numbers stay weakly typed."""
    if isinstance(x, Tracer):
        return x
    if has_tracer(x):
        items = [lift(item) for item in x]
        dtype = np.result_type(*{item.dtype for item in items})
        return wrap(joined([ops.cast(item.atom, dtype) for item in items]))
    if type(x) is int and 2**63 <= x < 2**64:
        return wrap(constant(np.uint64(x)), Kind.NUMBER)
    tracer = taken_over(
        x if type(x) in (bool, int, float) or isinstance(x, np.ndarray | np.generic) else _plain(x)
    )
    if isinstance(x, np.ndarray):
        tracer.cell.on_write = writable  # which refuses, since the write would not reach `x`
    return tracer


def taken_over(x: Any) -> Tracer:
    """A tracer in place of a plain number, or of an array that nothing else holds."""
    x = x if type(x) is bool else as_host(x, "an operand")
    return wrap(constant(x), kind_of(x), is_ordered(x))


def _plain(x: Any) -> np.ndarray:
    array = np.asarray(x)
    if array.dtype == object or hasattr(x, "iloc"):  # pandas aligns by label, which an array would not
        raise UnsupportedError(
            f"fad cannot trace arithmetic with a {type(x).__name__}.",
            "Make it a NumPy array of numbers first.",
        )
    return array


def atom(x: Array) -> Atom:
    return lift(x).atom


def as_array(x: Array) -> Array:
    """What `np.asarray` gives: a traced array is itself, and a Python number takes a dtype."""
    x = lift(x)
    return x if x.kind is Kind.ARRAY else wrap(x.atom, Kind.ARRAY)


def as_floats(x: Array) -> Array:
    """An array of floats. Integers and bools become float64."""
    x = as_array(x)
    return x if x.dtype.kind == "f" else wrap(ops.cast(x.atom, FLOAT), Kind.ARRAY)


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


def is_weak(x: Array) -> bool:
    return type(x) in (int, float, bool) or (isinstance(x, Tracer) and x.kind is Kind.NUMBER)


def promotion_type(x: Array) -> Any:
    """A dtype, or `int` or `float` for a Python number."""
    if type(x) in (int, float):
        return type(x)
    x = lift(x)
    return {"f": float, "i": int, "u": int}.get(x.dtype.kind, x.dtype) if x.kind is Kind.NUMBER else x.dtype


def result_type(*operands: Array) -> np.dtype:
    kinds = [promotion_type(x) for x in operands]
    return np.result_type(*[kind() if kind is int or kind is float else kind for kind in kinds])


def convert(x: Array, dtype: np.dtype) -> Atom:
    """`x` in another dtype. As in NumPy, a Python int has to fit."""
    if type(x) is int and dtype.kind == "f":
        x = float(x)
    value = atom(x)
    if is_weak(x) and value.dtype.kind in "iu" and dtype.kind in "iu" and dtype != value.dtype:
        own, limits = np.iinfo(value.dtype), np.iinfo(dtype)
        fits = (value >= max(limits.min, own.min)) & (value <= min(limits.max, own.max))
        require(fits, lambda n: RangeError(f"Python integer {n:.0f} out of bounds for {dtype}."), value)
    return ops.cast(value, dtype)


def note_widening(operands: Sequence[Array], dtype: np.dtype) -> None:
    """Records the user's line if nothing but a scalar makes float32 arrays compute in float64."""
    tracers = [x for x in operands if isinstance(x, Tracer)] if dtype == FLOAT else []
    arrays = [x for x in tracers if x.size > 1]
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
    if shapes and all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = " and ".join(map(str, shapes))
        raise ShapeError(f"operands could not be broadcast together with shapes {shown}.") from None


def fitted(value: Atom, shape: Shape) -> Atom:
    """`value` broadcast as an assignment does it, which also drops leading axes of length 1."""
    extra = max(value.ndim - len(shape), 0)
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if any(n != 1 for n in value.shape[:extra]) or any(n not in (1, m) for n, m in pairs):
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


def as_shape(shape: Any) -> Shape:
    """A size or sizes as Python ints. Traced ones get a guard."""
    return tuple(operator.index(n) for n in (shape if np.iterable(shape) else [shape]))


def as_dtype(dtype: Any, default: Any = np.float64) -> np.dtype:
    return checked_dtype(default if dtype is None else dtype, "the result")


def as_order(order: Any, default: str, allowed: str = "CFAK") -> str:
    """An `order` argument as a capital letter."""
    letter = default if order is None else str(order).upper()
    if letter not in tuple(allowed):
        raise ArgumentError(f"order must be one of {', '.join(map(repr, allowed))}, not {order!r}.")
    return letter


def writable(target: Any) -> Array:
    """The destination of an update in place."""
    if not isinstance(target, Tracer):
        raise UnsupportedError(
            "a traced value is written into an array that fad does not track.",
            "Create the array inside the function, or pass it as an argument.",
        )
    if target.kind is not Kind.ARRAY:
        raise DTypeError(f"the destination must be an array, not {target.kind.value}.")
    return target


def write_out(out: Any, result: Tracer, casting: Any = "same_kind", where: Any = True) -> Tracer:
    """Serves an `out=` argument or an operator such as `+=`."""
    target = writable(out[0] if isinstance(out, tuple) else out)
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise DTypeError(
            f"cannot store a {result.dtype} result in a {target.dtype} array by the rule {casting!r}."
        )
    if common_shape(result.shape, target.shape) != target.shape:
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

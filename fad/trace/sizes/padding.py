"""Emits a primitive on ragged arrays as primitives on padded ones.

Two rules keep slack out of every result and every derivative. What would read the slack gets a `Trim` with a
neutral fill before it. What spreads other values into the slack gets a `Trim` without a fill after it.
A primitive that has no rule here gets arrays of this call's lengths, under guards.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fad import ops
from fad.loops.exprs import neutral
from fad.loops.index import row_major
from fad.ops import table
from fad.ops.check import Check
from fad.ops.contract import Contract
from fad.ops.convolution import Convolution
from fad.ops.correlate import Correlate
from fad.ops.elementwise import Pointwise
from fad.ops.fourier import Fourier
from fad.ops.gather import Gather, Scatter
from fad.ops.movement import Broadcast, Iota, Mark, Reshape, Transpose
from fad.ops.notice import Notice
from fad.ops.pooling import Pool
from fad.ops.ragged import Put, Take, Trim
from fad.ops.reduce import Cumulate, Reduce
from fad.ops.softmax import Anchored, Sloped
from fad.ops.sort import Argsort
from fad.ops.threefry import Threefry
from fad.ops.window import Concatenate
from fad.tape import Atom, Primitive, Shape, Type, emit, full
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import (
    Extent,
    Ragged,
    Size,
    agreed,
    as_atom,
    capacities,
    capacity,
    exact,
    is_same,
    padded,
    ragged,
    reduced,
    settled,
    sizes_in,
    varies,
)
from fad.trace.sizes.selection import with_in_place

Rule = Callable[..., Atom | Sequence[Atom] | None]  # None where it does not apply
RULES: dict[type, Rule] = {}


def rule(*kinds: type) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def _with_sizes(op: Any, change: Callable[[Size], Extent]) -> Any:
    """`op` itself if none of its parameters holds a size."""

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(changed, value))
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        return change(value) if type(value) is Size else value

    old = {} if isinstance(op, Pointwise) else getattr(op, "__dict__", {})
    new = {name: item for name, value in old.items() if (item := changed(value)) is not value}
    return dataclasses.replace(op, **new) if new else op


def emit_padded(op: Primitive, inputs: Sequence[Atom]) -> tuple[Atom, ...] | None:
    """None if the equation involves no size."""
    own = _with_sizes(op, reduced)
    if own is op and Ragged not in map(type, inputs):
        return None
    inputs = list(map(settled, inputs))
    found = next((RULES[kind] for kind in type(op).__mro__ if kind in RULES), None)
    is_sized = Ragged in map(type, inputs) or _with_sizes(own, reduced) is not own
    results = found(own, *inputs) if found and is_sized else None
    if results is None:
        return emit(_with_sizes(own, int), *map(exact, inputs))
    results = (results,) if isinstance(results, Atom) else tuple(results)
    return (with_in_place(own, inputs, results[0]),) if len(results) == 1 else results


# ---- What the rules share


def common(*shapes: Sequence[Extent]) -> Shape:
    """Of arrays that are known to match, though perhaps only by a guard or a check."""
    shape = tuple(functools.reduce(agreed, extents) for extents in zip(*shapes, strict=True))
    assert not any(n is None for n in shape), shapes
    return tuple(map(reduced, shape))


def fit(x: Atom, shape: Shape) -> Atom:
    """`x`, which has that shape, padded to its capacities."""
    data, room = padded(x), capacities(shape)
    if data.shape == room:
        return data
    kept = [range(min(m, n)) for m, n in zip(data.shape, room, strict=True)]
    data = ops.window(data, kept)
    return data if data.shape == room else ops.update(full(Type(room, x.dtype), 0), data, kept)


def _ragged_axes(shape: Shape, among: Iterable[int] | None = None) -> tuple[tuple[int, ...], list[Atom]]:
    axes = range(len(shape)) if among is None else sorted(among)
    found = tuple(d for d in axes if type(reduced(shape[d])) is Size)
    return found, [as_atom(shape[d]) for d in found]


def trimmed(data: Atom, shape: Shape, among: Iterable[int] | None = None, fill: Any = None) -> Atom:
    axes, lengths = _ragged_axes(shape, among)
    return Trim(axes, fill)(data, *lengths) if axes else data


def _make_room(shape: Shape, *operands: Atom) -> None:
    """For a result that may be far larger than its operands."""
    for size in sizes_in(shape)[:1]:
        size.judge.narrow(shape, max(padded(x).size for x in operands))


# ---- The rules


@rule(Pointwise, Mark, Threefry)
def _pointwise(op: Primitive, *inputs: Atom) -> list[Atom]:
    shape = common(*(x.shape for x in inputs))
    return [ragged(result, shape) for result in emit(op, *(fit(x, shape) for x in inputs))]


@rule(Check)
def _check(op: Check, holds: Atom, *details: Atom) -> Sequence[Atom]:
    shape = common(holds.shape, *(x.shape for x in details))
    return emit(op, trimmed(fit(holds, shape), shape, fill=True), *(fit(x, shape) for x in details))


@rule(Notice)
def _notice(op: Notice, test: Atom, *subjects: Atom) -> Sequence[Atom]:
    return emit(op, trimmed(padded(test), test.shape, fill=False), *map(padded, subjects))


@rule(Iota)
def _iota(op: Iota) -> Atom:
    return ragged(ops.iota(capacities((op.length,))), (op.length,))


@rule(Transpose)
def _transpose(op: Transpose, x: Atom) -> Atom:
    return ragged(op(padded(x)), [x.shape[d] for d in op.order])


@rule(Broadcast)
def _broadcast(op: Broadcast, x: Atom) -> Atom:
    new = len(op.shape) - x.ndim
    own = [
        n if is_same(n, 1) or agreed(n, m) is None else m
        for n, m in zip(x.shape, op.shape[new:], strict=True)
    ]
    _make_room(op.shape, x)
    repeated = [d for d, n in enumerate(op.shape) if d < new or not is_same(own[d - new], n)]
    data = ops.broadcast(fit(x, tuple(own)), capacities(op.shape))
    return ragged(
        trimmed(data, op.shape, repeated) if data.depth >= 0 and dtype_kind(data.dtype) in "fc" else data,
        op.shape,
    )


@rule(Reshape)
def _reshape(op: Reshape, x: Atom) -> Atom:
    """Elements keep their places if, among the axes that change, only the first has slack. Else they are moved."""
    old, new = ([n for n in shape if not is_same(n, 1)] for shape in (x.shape, op.shape))
    front: list[Extent] = []
    back: list[Extent] = []
    while old and new and is_same(old[0], new[0]):
        front.append((old.pop(0), new.pop(0))[0])
    while old and new and is_same(old[-1], new[-1]):
        back.insert(0, (old.pop(), new.pop())[0])
    data = ops.reshape(padded(x), capacities((*front, *old, *back)))
    if not (varies(old[1:]) or varies(new[1:])):
        flat = [capacities(front) + (math.prod(capacities(s)),) + capacities(back) for s in (old, new)]
        return ragged(ops.reshape(fit(ops.reshape(data, flat[0]), flat[1]), capacities(op.shape)), op.shape)
    old, new = old or [1], new or [1]
    place = functools.reduce(table.add, (ops.iota(tuple(new), d) * n for d, n in enumerate(row_major(new))))
    indices: list[Atom] = []
    for extent in old[:0:-1]:
        divisor = table.maximum(as_atom(extent), 1)
        indices.insert(0, table.remainder(place, divisor))
        place = table.floor_divide(place, divisor)
    whole = (*front, *old, *back)
    source = ragged(ops.reshape(data, capacities(whole)), whole)
    picked = ops.gather(source, [place, *indices], range(len(front), len(front) + len(old)))
    count, end = len(new), len(new) + len(front)
    moved = ops.transpose(picked, [*range(count, end), *range(count), *range(end, picked.ndim)])
    return ragged(ops.reshape(padded(moved), capacities(op.shape)), op.shape)


@rule(Reduce)
def _reduce(op: Reduce, x: Atom) -> Atom:
    data = trimmed(padded(x), x.shape, op.axes, neutral(op.kind, x.dtype))
    return ragged(op(data), [n for d, n in enumerate(x.shape) if d not in op.axes])


@rule(Cumulate)
def _cumulate(op: Cumulate, x: Atom) -> Atom:
    data = (
        padded(x) if op.kind == "add" else trimmed(padded(x), x.shape, [op.axis], neutral(op.kind, x.dtype))
    )
    return ragged(trimmed(op(data), x.shape, [op.axis]), x.shape)


@rule(Argsort)
def _argsort(op: Argsort, x: Atom) -> Atom:
    """The sort is stable, so slack that ties with the greatest element still comes after it."""
    last = math.nan if x.is_float else neutral("minimum", x.dtype)
    return ragged(op(trimmed(padded(x), x.shape, [x.ndim - 1], last)), x.shape)


@rule(Anchored, Sloped)
def _with_own_derivative(op: Anchored | Sloped, *inputs: Atom) -> Atom:
    result = op(*(trimmed(padded(x), x.shape, op.axes, 0) for x in inputs))
    return ragged(trimmed(result, inputs[0].shape, op.axes), inputs[0].shape)


@rule(Contract)
def _contract(op: Contract, a: Atom, b: Atom, *total: Atom) -> Atom:
    *front, depth = common((*a.shape[:-2], a.shape[-1]), b.shape[:-1])
    shape = common((*front, a.shape[-2], b.shape[-1]), *(x.shape for x in total))
    _make_room(shape, a, b)
    last = len(shape) - 2, len(shape) - 1
    sides = (a, (*shape[:-1], depth)), (b, (*shape[:-2], depth, shape[-1]))
    product = op(*(trimmed(fit(x, s), s, last, 0) for x, s in sides), *(fit(x, shape) for x in total))
    return ragged(trimmed(product, shape, last), shape)


@rule(Correlate)
def _correlate(op: Correlate, x: Atom, v: Atom) -> Atom | None:
    if x.ndim > 1 or varies([op.start, *v.shape]):  # a zero in its slack would meet the infinities of x
        return None
    whole = dataclasses.replace(op, length=capacity(op.length))
    result = whole(*(trimmed(padded(y), y.shape, fill=0) for y in (x, v)))
    return ragged(trimmed(result, (op.length,)), (op.length,))


@rule(Fourier)
def _fourier(op: Fourier, x: Atom) -> Atom | None:
    """Along an axis of a fixed length."""
    if varies([op.n, x.shape[op.axis]]):
        return None
    result = op(trimmed(padded(x), x.shape, fill=0))
    return ragged(result, [result.shape[d] if d == op.axis else n for d, n in enumerate(x.shape)])


@rule(Convolution)
def _convolution(op: Convolution, x: Atom, weight: Atom, *total: Atom) -> Atom | None:
    """For a batch whose size varies."""
    if op.gives != "y" or varies(x.shape[1:] + weight.shape):
        return None
    data = trimmed(padded(x), x.shape, fill=0)
    result = op(data, weight, *(fit(y, (x.shape[0], *y.shape[1:])) for y in total))
    return ragged(trimmed(result, x.shape[:1]), (x.shape[0], *result.shape[1:]))


@rule(Pool)
def _pool(op: Pool, *inputs: Atom) -> list[Atom] | None:
    """For a batch whose size varies."""
    front = common(*(x.shape[:-2] for x in inputs))
    if any(varies(x.shape[-2:]) for x in inputs):
        return None
    results = emit(op, *(fit(x, front + x.shape[-2:]) for x in inputs))
    return [ragged(y, front + y.shape[-2:]) for y in results]


def _others(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(n for d, n in enumerate(shape) if d not in axes)


@rule(Gather)
def _gather(op: Gather, x: Atom, *indices: Atom) -> Atom:
    shape = common(*(index.shape for index in indices))
    _make_room(shape + _others(x.shape, op.axes), x, *indices)
    source, places = trimmed(padded(x), x.shape, op.axes), [fit(index, shape) for index in indices]
    axes, lengths = _ragged_axes(shape)
    result = Take(op.axes, axes)(source, *places, *lengths) if axes else op(source, *places)
    return ragged(result, shape + _others(x.shape, op.axes))


@rule(Scatter)
def _scatter(op: Scatter, base: Atom, value: Atom, *indices: Atom) -> Atom | None:
    shape = common(value.shape[: indices[0].ndim], *(index.shape for index in indices))
    if op.combine not in (None, "add"):  # these have no derivative
        whole, fill = shape + _others(base.shape, op.axes), neutral(op.combine, base.dtype)
        places = (trimmed(fit(index, shape), shape, fill=0) for index in indices)
        result = Scatter(op.axes, op.combine)(
            padded(base), trimmed(fit(value, whole), whole, fill=fill), *places
        )
        return ragged(result, base.shape)
    operands = (
        padded(base),
        fit(value, shape + _others(base.shape, op.axes)),
        *(fit(i, shape) for i in indices),
    )
    axes, lengths = _ragged_axes(shape)
    result = Put(op.axes, axes, op.combine, op.unique)(*operands, *lengths) if axes else op(*operands)
    return ragged(result, base.shape)


@rule(Concatenate)
def _concatenate(op: Concatenate, *pieces: Atom) -> Atom:
    axis, rest = op.axis, common(*(_others(x.shape, [op.axis]) for x in pieces))
    shaped = lambda n: (*rest[:axis], n, *rest[axis:])
    lengths = [x.shape[axis] for x in pieces]
    shape = shaped(sum(lengths))
    if not varies(lengths[:-1]):
        return ragged(op(*(fit(x, shaped(n)) for x, n in zip(pieces, lengths, strict=True))), shape)
    result, start = full(Type(shape, pieces[0].dtype), 0), 0
    for x, length in zip(pieces, lengths, strict=True):
        places = [ops.iota((length,)) + start]
        result, start = (
            ops.scatter(result, ops.move_axis(x, axis, 0), places, [axis], unique=True),
            start + length,
        )
    return result

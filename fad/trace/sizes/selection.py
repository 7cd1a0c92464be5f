"""Computes on what a mask selects without moving it together, for as long as that is cheap.

`x[mask]` is also known as the elements of `x` where they lie. Elementwise work and reductions are emitted in both
forms, and the one that nothing reads is dropped. So a sum over a selection fuses as its `where` form does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fad import ops
from fad.loops.exprs import neutral
from fad.ops.elementwise import Pointwise
from fad.ops.movement import Broadcast
from fad.ops.ragged import Trim
from fad.ops.reduce import Reduce
from fad.tape import Atom, Primitive, Shape, Type, emit, full
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import Ragged, varies

_MOST_WEIGHT = 100  # vector instructions an element. Costlier work is better done on the chosen ones alone


class InPlace(NamedTuple):
    """`values` has the axes of `mask` in place of a ragged array's first."""

    values: Atom
    mask: Atom
    weight: int = 0


def _chosen(mask: Atom, values: Atom, others: float) -> Atom:
    return ops.where(ops.reshape(mask, mask.shape + (1,) * (values.ndim - mask.ndim)), values, others)


def _entering(mask: Atom, values: Atom) -> Atom:
    """As a `Trim` does, this keeps the cotangents of the other elements out."""
    return _chosen(mask, values, 1) if dtype_kind(values.dtype) in "fc" and values.depth >= 0 else values


def note_selection(result: Atom, x: Atom, mask: Atom) -> None:
    """For `result = x[mask]`."""
    if type(result) is Ragged and not varies(result.shape[1:]):
        result.in_place = InPlace(_entering(mask, ops.broadcast(x, mask.shape + result.shape[1:])), mask)


def _repeated(x: Ragged, mask: Atom, shape: Shape) -> Atom | None:
    """An operand that is the same all along its first axis."""
    data = x.padded.operands[0] if x.padded.op == Trim((0,)) else x.padded
    if data.fill is not None:
        return full(Type(shape, x.dtype), data.fill)
    if not isinstance(data.op, Broadcast) or (
        data.operands[0].ndim == x.ndim and data.operands[0].shape[0] > 1
    ):
        return None
    return _entering(mask, ops.broadcast(data.operands[0], shape))


def with_in_place(op: Primitive, inputs: Sequence[Atom], result: Atom) -> Atom:
    """`result`, which now knows its other form. For a reduction over the selection, that form itself."""
    known = [x.in_place for x in inputs if type(x) is Ragged and x.in_place]
    if not known or any(own.mask is not known[0].mask for own in known):
        return result
    values, mask, _ = known[0]
    weight = max(own.weight for own in known) + getattr(op, "weight", 1)
    if isinstance(op, Reduce):
        axes = [d + mask.ndim - 1 for d in op.axes if d]
        if 0 in op.axes:
            return ops.reduce(
                op.kind, _chosen(mask, values, neutral(op.kind, values.dtype)), [*range(mask.ndim), *axes]
            )
        values = ops.reduce(op.kind, values, axes)
    elif isinstance(op, Pointwise) and weight <= _MOST_WEIGHT:
        ragged = (x for x in inputs if type(x) is Ragged)
        operands = [x.in_place.values if x.in_place else _repeated(x, mask, values.shape) for x in ragged]
        if len(operands) < len(inputs) or not all(operands):
            return result
        (values,) = emit(op, *filter(None, operands))
    else:
        return result
    if type(result) is Ragged:
        result.in_place = InPlace(values, mask, weight)
    return result

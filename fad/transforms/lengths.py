"""Finds how much of each array on a tape is ever used, so that loops stop at a length rather than at the capacity.

It works backwards from the primitives that ignore slack. A primitive that is not listed uses all of its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fad.loops.arrays import SHORT
from fad.loops.exprs import neutral
from fad.ops.check import Check
from fad.ops.contract import Contract
from fad.ops.elementwise import Pointwise
from fad.ops.gather import Gather, Scatter
from fad.ops.movement import Broadcast, Mark, Reshape, Transpose, inverse
from fad.ops.packing import Argument
from fad.ops.ragged import Put, Sized, Take, Trim
from fad.ops.reduce import Cumulate, Reduce
from fad.ops.table import multiply
from fad.ops.window import Concatenate, Update, Window
from fad.tape import Atom, Equation, Shape


class Length(NamedTuple):
    atom: Atom
    factor: int = 1


Lengths = tuple[Length | None, ...]  # for each axis. None stands for all of it


def length_of(atom: Atom) -> Length:
    if atom.op is multiply and (atom.operands[1].fill or 0) > 0:
        return Length(atom.operands[0], atom.operands[1].fill)
    return Length(atom)


def _reshaped(lengths: Lengths, old: Shape, new: Shape) -> Lengths:
    """An axis keeps its length if it starts at the same place in both shapes."""
    result: list[Length | None] = [None] * len(new)
    starts = {math.prod(new[:d]): d for d, n in enumerate(new) if n > 1}
    for d, length in enumerate(lengths):
        place = starts.get(math.prod(old[:d]))
        if length and place is not None and length.factor * new[place] % old[d] == 0:
            result[place] = Length(length.atom, length.factor * new[place] // old[d])
    return tuple(result)


def own_lengths(op: Sized, inputs: Sequence[Atom], others: Sequence[Length | None]) -> Lengths:
    lengths = dict(zip(op.ragged, map(length_of, op.parts(inputs)[1]), strict=True))
    return tuple(lengths.get(d, other) for d, other in enumerate(others))


class _Survey:
    def __init__(self, equations: Sequence[Equation], uses_fills: bool) -> None:
        self.producers: dict[Atom, Equation] = (
            {var: e for e in equations for var in e.outputs} if uses_fills else {}
        )

    def filled(self, x: Atom, fill: object) -> Lengths:
        """The lengths beyond which `x` is known to hold `fill`."""
        equation, unknown = self.producers.get(x), (None,) * x.ndim
        if equation is None:
            return unknown
        match equation.op:
            case Trim(_, own) as op if own is not None and own == fill:
                return own_lengths(op, equation.inputs, self.filled(equation.inputs[0], fill))
            case Transpose(order):
                inner = self.filled(equation.inputs[0], fill)
                return tuple(inner[d] for d in order)
            case Reshape():
                return _reshaped(self.filled(equation.inputs[0], fill), equation.inputs[0].shape, x.shape)
        return unknown

    def needs(self, equation: Equation, wanted: Lengths) -> Sequence[Lengths]:
        """Of the first few inputs, for that much of the first result."""
        op, inputs = equation.op, equation.inputs
        x = inputs[0]
        match op:
            case Pointwise() | Mark() | Cumulate():
                return [wanted] * len(inputs)
            case Trim():
                return [own_lengths(op, inputs, wanted)]
            case Sized() if equation.outputs[0].type.is_dynamic:  # it packs
                return [own_lengths(op, inputs, (None,) * x.ndim)]
            case Broadcast():
                return [wanted[len(wanted) - x.ndim :]]
            case Transpose(order):
                return [tuple(wanted[d] for d in inverse(order))]
            case Reshape(shape):
                return [_reshaped(wanted, shape, x.shape)]
            case Reduce(kind, axes):
                kept, idle = iter(wanted), self.filled(x, neutral(kind, x.dtype))
                return [tuple(idle[d] if d in axes else next(kept) for d in range(x.ndim))]
            case Check():
                return [self.filled(x, True)] * len(inputs)
            case Contract():
                depth = self.filled(x, 0)[-1]
                if depth != self.filled(inputs[1], 0)[-2]:
                    depth = None
                return [(*wanted[:-1], depth), (*wanted[:-2], depth, wanted[-1]), wanted][: len(inputs)]
            case Gather(axes) | Take(axes):
                picked = own_lengths(op, inputs, wanted) if isinstance(op, Take) else wanted
                rest = iter(picked[inputs[1].ndim :])
                source = tuple(None if d in axes else next(rest) for d in range(x.ndim))
                return [source, *[picked[: inputs[1].ndim]] * len(axes)]
            case Scatter(axes) | Put(axes):
                picked = (None,) * inputs[2].ndim + tuple(n for d, n in enumerate(wanted) if d not in axes)
                picked = own_lengths(op, inputs, picked) if isinstance(op, Put) else picked
                return [wanted, picked, *[picked[: inputs[2].ndim]] * len(axes)]
            case Window(spans) | Update(spans):
                part = tuple(
                    n if (s.start, s.step) == (0, 1) else None for n, s in zip(wanted, spans, strict=True)
                )
                return [wanted, part] if isinstance(op, Update) else [part]
            case Concatenate(axis):
                return [(*wanted[:axis], None, *wanted[axis + 1 :])] * len(inputs)
        return []


def used_lengths(
    equations: Sequence[Equation], outputs: Sequence[Atom], uses_fills: bool = True
) -> dict[Atom, Lengths]:
    """For each variable of which a part is never used. If `uses_fills`, a sum stops where its terms turn to zero."""
    if not any(isinstance(equation.op, Sized) for equation in equations):
        return {}
    survey = _Survey(equations, uses_fills)
    found: dict[Atom, Lengths] = {atom: (None,) * atom.ndim for atom in outputs}
    for equation in reversed(equations):
        op, wanted = equation.op, Lengths()
        for var in equation.outputs[:1]:
            wanted = found.get(var, (None,) * var.ndim)
            if isinstance(op, Take | Argument) or (isinstance(op, Trim) and op.fill is None):
                found[var] = _worthwhile(var, own_lengths(op, equation.inputs, wanted))
        needs = survey.needs(equation, wanted) if equation.inputs else []
        for k, x in enumerate(equation.inputs):
            need = _worthwhile(x, needs[k]) if k < len(needs) else (None,) * x.ndim
            found[x] = tuple(a if a == b else None for a, b in zip(need, found.get(x, need), strict=True))
    return {atom: lengths for atom, lengths in found.items() if any(lengths)}


def _worthwhile(x: Atom, lengths: Lengths) -> Lengths:
    """A short axis is unrolled whole."""
    return tuple(length if n > SHORT else None for length, n in zip(lengths, x.shape, strict=True))

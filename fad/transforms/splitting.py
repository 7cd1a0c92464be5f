"""Splits the complex values of a finished tape into real and imaginary parts.

The scheduler and the back ends then see only floats, which they fuse and vectorise as any others.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fad import ops
from fad.errors import UnsupportedDTypeError
from fad.ops.complex.parts import (
    Complex,
    Part,
    Reinterpret,
    apart,
    from_interleaved,
    from_parts,
    interleaved,
    parts,
    partwise,
    together,
)
from fad.ops.contract import Contract
from fad.ops.correlate import Correlate
from fad.ops.elementwise import Cast, Elementwise, strong_multiply
from fad.ops.gather import Scatter
from fad.ops.movement import Linear
from fad.ops.packing import Argument
from fad.ops.ragged import Put, Trim
from fad.ops.reduce import Cumulate, Recurrence, Reduce
from fad.ops.window import Concatenate, Update, along
from fad.tape import Atom, Primitive, Tape, Type, Var, building, emit, full, inline
from fad.tape.dtypes import real_of
from fad.transforms.control.cond import Cond, cond
from fad.transforms.control.loop import Scan, loop
from fad.transforms.control.nested import split
from fad.transforms.expanding import Expanding


def holds_complex(*tapes: Tape) -> bool:
    inner = [own for tape in tapes for own in tape.walk()]
    return any(x.is_complex for t in inner for group in (t.inputs, t.producers, t.outputs) for x in group)


@dataclass(frozen=True)
class _Pair(Complex):
    """What every complex value becomes. Its readers take its operands, so it is gone by the end."""

    foldable = False

    def simplify(self, *inputs: Atom) -> Atom | None:
        return None


def _loop(op: Scan, inputs: Sequence[Atom]) -> list[Atom]:
    consts, init, xs = op.parts(inputs)
    consts = together(apart(consts), consts)  # so that a constant is taken apart once

    def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        outputs = inline(op.body, [*consts, *together(carry, init), *together(slices, xs)])
        carry, ys = split(outputs, op.carries)
        return apart(carry), apart(ys)

    carry, ys = loop(step, apart(init), apart(xs), op.length_of(inputs), op.reverse, final=True)
    return together(carry + ys, op.body.outputs)


def _branch(op: Cond, test: Atom, *operands: Atom) -> list[Atom]:
    yes, no = (lambda tape=tape: apart(inline(tape, operands)) for tape in op.subtapes)
    return together(cond(test, yes, no, final=True), op.yes.outputs)


def _bilinear(product: Callable[[Atom, Atom, Atom | None], Atom], a: Atom, b: Atom, *total: Atom) -> Atom:
    """As up to four real products. One with the imaginary part of a real array is left out."""
    (p, q), (r, s) = parts(a), parts(b)
    sums: list[Atom | None] = list(parts(total[0])) if total else [None, None]
    sums[0] = product(p, r, sums[0])
    if q.fill != 0 and s.fill != 0:
        sums[0] = product(-q, s, sums[0]) if q.size <= s.size else product(q, -s, sums[0])
    for left, right, imaginary in ((p, s, s), (q, r, q)):
        sums[1] = product(left, right, sums[1]) if imaginary.fill != 0 else sums[1]
    assert sums[0] is not None
    return from_parts(sums[0], sums[1] or full(sums[0].type, 0))


def _product(op: Reduce, x: Atom) -> Atom:
    """By halves, each step of which is elementwise."""
    shape = op.result(x.type).shape
    moved = ops.transpose(x, [*op.axes, *(d for d in range(x.ndim) if d not in op.axes)])
    rows = ops.reshape(moved, (math.prod(x.shape[d] for d in op.axes), *shape))
    while (n := rows.shape[0]) > 1:
        spans = range(n // 2), range(n // 2, n // 2 * 2), range(n // 2 * 2, n)
        first, second, odd = (ops.window(rows, along(rows.shape, 0, span)) for span in spans)
        rows = ops.concatenate([first * second, odd])
    return ops.reshape(rows, shape)


def _running(axis: int, start: float, advance: Callable[..., Atom], *operands: Atom) -> Atom:
    def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        following = [advance(carry[0], *slices)]
        return following, following

    rows = [ops.move_axis(x, axis, 0) for x in operands]
    first = full(Type(rows[0].shape[1:], rows[0].dtype), start)
    return ops.move_axis(loop(step, [first], rows, rows[0].shape[0])[1][0], 0, axis)


def _in_parts(op: Primitive, inputs: Sequence[Atom]) -> Atom:
    match op:
        case Cast(dtype):
            x, y = (ops.cast(part, real_of(dtype)) for part in parts(inputs[0]))
            return from_parts(x, y)
        case Contract():
            return _bilinear(lambda a, b, total: op(a, b, total) if total else op(a, b), *inputs)
        case Correlate():
            return _bilinear(lambda a, b, total: total + op(a, b) if total else op(a, b), *inputs)
        case Reduce(kind="multiply"):
            return _product(op, *inputs)
        case Cumulate(kind="multiply"):
            return _running(op.axis, 1, lambda last, x: last * x, *inputs)
        case Recurrence():
            return _running(op.axis, 0, lambda last, a, b: strong_multiply(a, last) + b, *inputs)
        case Argument(shape=shape, ragged=ragged):
            return from_interleaved(
                Argument(ragged=ragged, shape=(*shape, 2))(interleaved(inputs[0]), *inputs[1:])
            )
        case Trim(ragged, fill):
            x, y = parts(inputs[0])
            return from_parts(op(x, *inputs[1:]), Trim(ragged, fill and 0)(y, *inputs[1:]))
        case Linear() | Reduce() | Cumulate():
            return partwise(lambda part: op(part, *inputs[1:]), inputs[0])
        case (
            Update() | Concatenate() | Scatter() | Put() | Elementwise()
        ):  # the other rows have been expanded
            x, y = (op(*(parts(z)[k] if z.is_complex else z for z in inputs)) for k in range(2))
            return from_parts(x, y)
    raise UnsupportedDTypeError(
        f"fad cannot compile {op.name} for complex numbers.", "Pass their real and imaginary parts apart."
    )


class _Splitting(Expanding):
    def emit(self, op: Primitive, inputs: Sequence[Atom]) -> tuple[Atom, ...]:
        if isinstance(op, Complex):
            return super().emit(_Pair(), inputs)
        if isinstance(op, Scan) and holds_complex(op.body):
            return tuple(_loop(op, inputs))
        if isinstance(op, Cond) and holds_complex(*op.subtapes):
            return tuple(_branch(op, *inputs))
        is_made = isinstance(op, Cast) and op.dtype.kind == "c"
        if isinstance(op, Part | Reinterpret) or not (is_made or any(x.is_complex for x in inputs)):
            return super().emit(op, inputs)
        types = op.infer(*(x.type for x in inputs))
        if types and not any(type.size for type in types):
            return tuple(full(type, 0) for type in types)
        expanded = op.expand(*inputs)
        return (_in_parts(op, inputs),) if expanded is None else tuple(expanded)


def in_parts(tape: Tape) -> Tape:
    """An expanded tape, in which only the inputs and the outputs are still complex."""
    builder = _Splitting()
    with building(builder):
        inputs: list[Atom] = [builder.new_input(var.type) for var in tape.inputs]
        outputs = inline(
            tape, [from_interleaved(*emit(Reinterpret(), x)) if x.is_complex else x for x in inputs]
        )
        return builder.finish([Reinterpret()(interleaved(x)) if x.is_complex else x for x in outputs])[0]


def on_floats(tape: Tape) -> Tape:
    """A result of `in_parts`, for inputs and outputs that are the same memory seen as pairs of floats."""
    if not any(x.is_complex for x in (*tape.inputs, *tape.outputs)):
        return tape
    ends = [e for e in tape.equations if isinstance(e.op, Reinterpret)]
    seen: dict[Atom, Var] = {e.inputs[0]: e.outputs[0] for e in ends}
    return dataclasses.replace(
        tape,
        inputs=tuple(
            seen.get(x) or Var(Reinterpret().result(x.type), 0) if x.is_complex else x for x in tape.inputs
        ),
        equations=tuple(e for e in tape.equations if not isinstance(e.op, Reinterpret)),
        outputs=tuple(x.operands[0] if x.is_complex else x for x in tape.outputs),
    )

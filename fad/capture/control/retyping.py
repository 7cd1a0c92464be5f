"""Reuses the trace of a loop's body when a Python number in its carry turns out to be a NumPy one.

`total = 0.0` before a loop is the rule, and tracing the body again for it would do so at each level of a nest.
"""

from __future__ import annotations

from collections.abc import Sequence

from fad.ops.check import Check
from fad.ops.elementwise import Cast
from fad.tape import BOOL, FLOAT, Atom, Primitive, Tape, Type, emit
from fad.tape.builder import Names, replay
from fad.transforms.control.carries import sum_of
from fad.transforms.control.nested import Nesting


def _may_differ(op: Primitive) -> bool:
    """A Python number gives way to a narrower dtype, and raises where a NumPy one does not."""
    return isinstance(op, Check) or (isinstance(op, Cast) and op.dtype not in (FLOAT, BOOL))


def reached_unchanged(body: Tape, var: Atom, wanted: Type) -> set[Atom] | None:
    """What an input reaches with Python's type, if a NumPy number of type `wanted` would make the same tape."""
    if var.type != wanted:
        is_converted = all(reader.op == Cast(wanted.dtype) for reader in body.readers.get(var, ()))
        return set() if is_converted and var not in body.outputs else None
    reached = {var}
    for equation in body.equations:
        op, positions = equation.op, [k for k, x in enumerate(equation.inputs) if x in reached]
        if not positions:
            continue
        sums = [op.result_for(k, sum_of) if isinstance(op, Nesting) else None for k in positions]
        inside = (e.op for tape in op.subtapes for inner in tape.walk() for e in inner.equations)
        if _may_differ(op) or (None in sums and any(map(_may_differ, inside))):
            return None
        reached.update(
            equation.outputs if None in sums else (equation.outputs[j] for j in sums if j is not None)
        )
    return reached


def inline_retyped(body: Tape, inputs: Sequence[Atom]) -> list[Atom]:
    """As `inline`, but an input may already have the type that the tape converts it to."""
    names = Names(zip(body.inputs, inputs, strict=True))
    for equation in replay(body):
        operands = names.read(equation.inputs)
        is_done = isinstance(equation.op, Cast) and operands[0].dtype == equation.op.dtype
        names.bind(equation.outputs, operands if is_done else emit(equation.op, *operands))
    return names.read(body.outputs)

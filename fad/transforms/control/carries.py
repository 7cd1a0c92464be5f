"""What a loop's step or a branch does to the values that pass through it: it counts, sums, or updates in part."""

from __future__ import annotations

from typing import NamedTuple

from fad.loops.arrays import is_tiny
from fad.ops.affine import as_affine
from fad.ops.gather import Scatter
from fad.ops.movement import Reshape, Transpose
from fad.ops.ragged import Put
from fad.ops.table import add, subtract
from fad.ops.window import Update
from fad.tape import INDEX, Atom, Equation, Tape, Type
from fad.transforms.control.nested import Nesting

_LONGEST_STRIDE = 2**20  # a counter with a longer one could wrap round


def stride_of(before: Atom, after: Atom) -> int | None:
    """What each step adds to a carry that is a counter."""
    if before.type != Type((), INDEX):
        return None
    difference = as_affine(after) - as_affine(before)
    return None if difference.terms or abs(difference.offset) > _LONGEST_STRIDE else difference.offset


def sum_of(tape: Tape, i: int) -> int | None:
    """The output that is input i plus other terms, if nothing else reads the input or the partial sums."""
    atom: Atom = tape.inputs[i]
    while len(readers := tape.readers.get(atom, [])) == 1 and atom not in tape.outputs:
        op, position = readers[0].op, readers[0].inputs.index(atom)
        if isinstance(op, Nesting):
            result = op.result_for(position, sum_of)
        else:
            adds = (
                op is subtract
                or (isinstance(op, Update) and op.adds)
                or getattr(op, "combine", None) == "add"
            )
            result = 0 if op is add or (adds and position == 0) else None
        if result is None:
            return None
        atom = readers[0].outputs[result]
    return tape.outputs.index(atom) if not readers and tape.outputs.count(atom) == 1 else None


class Link(NamedTuple):
    """An equation whose result is one of its operands, rearranged or changed in part."""

    equation: Equation
    operand: int
    result: int


def updates_of(tape: Tape, j: int) -> tuple[int, list[Link]] | None:
    """The input that output j is made from by such equations alone, and those equations in order."""
    atom = tape.outputs[j]
    if is_tiny(atom.shape) or atom.type.is_dynamic:
        return None
    links: list[Link] = []
    while equation := tape.producers.get(atom):
        op, result = equation.op, equation.outputs.index(atom)
        if isinstance(op, Nesting):
            operand = op.operand_for(result, updated_input)
        else:
            operand = 0 if isinstance(op, Scatter | Put | Update | Reshape | Transpose) else None
        if operand is None:
            return None
        links.append(Link(equation, operand, result))
        atom = equation.inputs[operand]
    return (tape.inputs.index(atom), links[::-1]) if atom in tape.inputs else None


def updated_input(tape: Tape, j: int) -> int | None:
    found = updates_of(tape, j)
    return found and found[0]

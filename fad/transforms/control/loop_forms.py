"""Rewrites of a new loop into forms whose steps depend less on one another. Each gives the same values."""

from __future__ import annotations

from collections.abc import Sequence

from fad import ops
from fad.loops.arrays import SHORT, is_tiny
from fad.loops.index import Computed, Index
from fad.ops.affine import as_affine
from fad.ops.gather import Gather, Scatter
from fad.ops.table import maximum
from fad.tape import Atom, Equation, emit, full, inline
from fad.tape.builder import Names, replay
from fad.transforms.control.carries import stride_of, sum_of
from fad.transforms.control.nested import recompute, split
from fad.transforms.control.trips import Repeating, Trips

_MOST_UNROLLED = 40  # equations in a body


def unrolled(op: Repeating, inputs: Sequence[Atom]) -> list[Atom] | None:
    """The results of a short loop with a small body, written out. Its place is inside another, which can then use lanes."""
    is_small = len(op.body.equations) <= _MOST_UNROLLED and not any(e.op.subtapes for e in op.body.equations)
    if not (is_small and op.steps <= SHORT and len(op.body.outputs) == op.carries):
        return None
    consts, carry, xs = op.parts(inputs)
    for t in range(op.steps)[:: -1 if op.reverse else 1]:
        rows = [ops.window(x, [range(t, t + 1), *map(range, x.shape[1:])]) for x in xs]
        carry = inline(op.body, [*consts, *carry, *(ops.reshape(x, x.shape[1:]) for x in rows)])
    return carry


def sums_of(op: Repeating) -> list[int]:
    """The small carries that are plain sums, if the others leave the steps free to run in any order."""
    sums = []
    for k, (var, new) in enumerate(zip(op.parts(op.body.inputs)[1], op.body.outputs, strict=False)):
        if is_tiny(var.shape) and stride_of(var, new) is None:
            if op.length is Trips.WHILE or var.dtype.kind == "b" or sum_of(op.body, op.consts + k) != k:
                return []
            sums.append(k)
    return sums


def zero_like(x: Atom) -> Atom:
    """Adding it changes nothing, not even the sign of a zero."""
    return full(x.type, complex(-0.0, -0.0) if x.is_complex else -0.0 if x.is_float else 0)


def with_element_carried(op: Repeating, inputs: Sequence[Atom]) -> list[Atom] | None:
    """The results of a loop that updates one fixed element or row of an array, with that alone as the carry."""
    for k, var in enumerate(op.parts(op.body.inputs)[1]):
        update = op.body.producers.get(op.body.outputs[k])
        if update and _updates_one_place(op, inputs, var, update):
            return _carrying_element(op, inputs, k, update)
    return None


def _updates_one_place(op: Repeating, inputs: Sequence[Atom], var: Atom, update: Equation) -> bool:
    body, (result,) = op.body, update.outputs[:1]
    if (
        not isinstance(update.op, Scatter)
        or update.op.combine not in (None, "add")
        or update.inputs[0] is not var
    ):
        return False
    place = update.inputs[2:]
    if place[0].shape or not var.size or result in body.readers or var in body.outputs:
        return False
    if body.outputs.count(result) > 1 or not all(_is_invariant(op, index) for index in place):
        return False
    return all(
        read is update
        or (
            read.op == Gather(update.op.axes)
            and not read.inputs[1].shape
            and (
                _same(read.inputs[1:], place)
                or any(_differ(op, inputs, *pair) for pair in zip(read.inputs[1:], place, strict=True))
            )
        )
        for read in body.readers[var]
    )


def _same(first: Sequence[Atom], second: Sequence[Atom]) -> bool:
    return all(a.key == b.key for a, b in zip(first, second, strict=True))


def _is_invariant(op: Repeating, atom: Atom, depth: int = 8) -> bool:
    equation = op.body.producers.get(atom)
    if equation is None:
        return atom not in op.body.inputs[op.consts :]
    return depth > 0 and equation.op.cheap and all(_is_invariant(op, x, depth - 1) for x in equation.inputs)


def _differ(op: Repeating, inputs: Sequence[Atom], moving: Atom, fixed: Atom) -> bool:
    """Whether two indices differ on every step, as `k` and `j` do for k in range(j)."""
    gap = as_affine(moving) - as_affine(fixed)
    if not gap.terms or op.length is Trips.WHILE:
        return not gap.terms and gap.offset != 0
    count = inputs[0]
    if count.op is maximum and count.operands[1].fill == 0:  # if there is a step at all
        count = count.operands[0]
    steps = as_affine(count) if op.length is Trips.COUNTED else Index(op.steps)
    first, slope = gap, 0
    for var, new, start in zip(
        op.parts(op.body.inputs)[1], op.body.outputs, op.parts(inputs)[1], strict=False
    ):
        factor = dict(gap.terms).get(Computed(var), 0)
        if factor and (stride := stride_of(var, new)) is not None:
            first, slope = first + (as_affine(start) - as_affine(var)) * factor, slope + factor * stride
    least, most = (first, first + (steps - 1) * slope)[:: 1 if slope >= 0 else -1]
    return (not least.terms and least.offset > 0) or (not most.terms and most.offset < 0)


def _carrying_element(op: Repeating, inputs: Sequence[Atom], k: int, update: Equation) -> list[Atom]:
    consts, init, xs = op.parts(inputs)
    scatter, array, old_place = update.op, init[k], update.inputs[2:]
    assert isinstance(scatter, Scatter)
    place = recompute(
        old_place, dict(zip(op.body.inputs, consts, strict=False)), op.body.producers.__contains__
    )

    def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        names = Names(
            zip(op.body.inputs, [*consts, *carry[:k], array, *carry[k + 1 :], *slices], strict=True)
        )
        for equation in replay(op.body):
            operands = names.read(equation.inputs)
            if equation is update:
                results: Sequence[Atom] = [carry[k] + operands[1] if scatter.combine else operands[1]]
            elif update.inputs[0] in equation.inputs and _same(equation.inputs[1:], old_place):
                results = [carry[k]]
            else:
                results = emit(equation.op, *operands)
            names.bind(equation.outputs, results)
        following, ys = split(names.read(op.body.outputs), op.carries)
        return following, ys

    init[k] = ops.gather(array, place, scatter.axes)
    carry, ys = op.loop(step, init, xs, op.length_of(inputs), op.reverse)
    carry[k] = ops.scatter(array, carry[k], place, scatter.axes)
    return carry + ys

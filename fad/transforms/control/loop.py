"""The one loop primitive, which serves scan, fori_loop, while_loop and all of their derivatives."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import ops
from fad.loops import statements
from fad.loops.arrays import Array, Lowering, is_tiny, placeholders
from fad.loops.exprs import apply, as_index, literal
from fad.loops.index import ZERO, Axis, Index
from fad.ops.movement import or_zeros
from fad.tape import (
    BOOL,
    DYNAMIC,
    INDEX,
    Atom,
    Maybe,
    Primitive,
    Sweep,
    Tape,
    Type,
    Var,
    emit,
    full,
    inline,
    interpreter,
    subtape,
)
from fad.tape.builder import Names, replay
from fad.transforms.batch import batch, mapped_outputs, with_lanes
from fad.transforms.control import loop_reverse
from fad.transforms.control.nested import (
    Nesting,
    chosen,
    is_dynamic,
    narrowed,
    only_if,
    split,
    spread,
    with_inputs,
)
from fad.transforms.jvp import active_outputs, jvp

Step = Callable[[list[Atom], list[Atom]], tuple[Sequence[Atom], Sequence[Atom]]]


class Trips(enum.Enum):
    """How a loop of unknown length ends."""

    COUNTED = "counted"  # its first constant says how many steps it takes
    WHILE = "while"  # it runs for as long as its first carry is true

    def __str__(self) -> str:
        return self.value


Length = int | Atom | Trips  # fixed, counted by an int64 scalar, or Trips.WHILE


def loop(
    step: Step,
    init: Sequence[Atom],
    xs: Sequence[Atom],
    length: Length,
    reverse: bool = False,
    final: bool = False,
) -> tuple[list[Atom], list[Atom]]:
    """Emits a loop of `step(carry, slices of xs) -> (carry, ys)`. Gives the last carry and the stacked ys."""

    def body(*inputs: Atom) -> list[Atom]:
        carry, ys = step(*split(inputs, len(init)))
        return [*carry, *ys]

    tape, free = subtape(body, [x.type for x in init] + [Type(x.shape[1:], x.dtype) for x in xs])
    consts: list[Atom] = list(free)
    if isinstance(length, Atom):
        tape, consts, length = (
            with_inputs(tape, [Var(length.type, 0), *tape.inputs]),
            [length, *consts],
            Trips.COUNTED,
        )
    op = Loop(tape, len(consts), len(init), length, reverse, final)
    carry, ys = split(emit(op, *consts, *init, *xs), len(init))
    unchanged = [a is b for a, b in zip(op.parts(tape.inputs)[1], tape.outputs, strict=False)]
    return [first if same else last for first, last, same in zip(init, carry, unchanged, strict=True)], ys


def _computed_once(lowering: Lowering, x: Array) -> Array:
    """A loop's constant in memory, without the axes along which it only repeats."""
    extents = tuple(axis.extent if axis in x.expr.axes else 1 for axis in placeholders(x.shape))
    distinct = x if extents == x.shape else x.view(extents, lambda at: at)
    stored = lowering.store(distinct, "the same on every step of a loop")
    return stored.view(x.shape, lambda at: [i if n > 1 else ZERO for i, n in zip(at, extents, strict=True)])


def _without_overflow(count: Array, stride: int) -> Index:
    """A number of rows to make room for. One whose size would wrap round becomes one that is merely impossible."""
    return as_index(apply("minimum", INDEX, count.expr, literal(2**62 // stride, INDEX)))


def _settle(flags: Sequence[bool], grow: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """The least flags, from these up, that `grow` adds nothing to."""
    settled = list(flags)
    while (grown := [a or b for a, b in zip(settled, grow(settled), strict=False)]) != settled:
        settled = grown
    return settled


@dataclass(frozen=True)
class Loop(Nesting):
    """Takes constants, a carry and arrays to slice. Its body maps them to the next carry and values to stack."""

    body: Tape
    consts: int
    carries: int
    length: int | Trips
    reverse: bool
    final: bool = field(default=False, repr=False)  # already expanded
    _cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def subtapes(self) -> tuple[Tape, ...]:
        return (self.body,)

    @property
    def _steps(self) -> int:
        """The length of what it slices and stacks."""
        return self.length if isinstance(self.length, int) else DYNAMIC

    def parts(self, inputs: Sequence[Any]) -> list[list[Any]]:
        return split(inputs, self.consts, self.carries)

    def length_of(self, inputs: Sequence[Atom]) -> Length:
        return inputs[0] if self.length is Trips.COUNTED else self.length

    def infer(self, *inputs: Type) -> Sequence[Type]:
        stacked = lambda atoms: [Type((self._steps, *atom.shape), atom.dtype) for atom in atoms]
        consts, carry, xs = self.parts(self.body.inputs)
        new_carry, ys = split(self.body.outputs, self.carries)
        assert list(inputs) == [var.type for var in consts + carry] + stacked(xs)
        assert [var.type for var in carry] == [atom.type for atom in new_carry]
        return [var.type for var in carry] + stacked(ys)

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        consts, carry, xs = self.parts(inputs)
        count = self._steps if self.length is not Trips.COUNTED else int(consts[0])
        rows = []
        for t in range(count)[:: -1 if self.reverse else 1]:
            if self.length is Trips.WHILE and not carry[0]:
                break
            carry, ys = split(
                interpreter.run(self.body, [*consts, *carry, *(x[t, ...] for x in xs)]), self.carries
            )
            rows.append([np.array(y) for y in ys])
        rows = rows[::-1] if self.reverse else rows
        models = enumerate(self.body.outputs[self.carries :])
        return carry + [
            np.array([row[k] for row in rows], y.dtype).reshape(len(rows), *y.shape) for k, y in models
        ]

    # ---- Derivatives

    def settled_activity(self, active: Sequence[bool]) -> tuple[list[bool], list[bool]]:
        """Which of the body's inputs and outputs have a derivative on some step."""
        key = ("active", *active)
        if key not in self._cache:
            consts, carry, xs = self.parts(active)
            carry = _settle(carry, lambda now: active_outputs(self.body, consts + now + xs))
            inputs = consts + carry + xs
            self._cache[key] = inputs, carry + active_outputs(self.body, inputs)[self.carries :]
        return self._cache[key]

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return self.settled_activity(active)[1]

    def jvp(
        self, inputs: Sequence[Atom], tangents: Sequence[Maybe]
    ) -> tuple[Sequence[Atom], Sequence[Maybe]]:
        moving, moved = self.settled_activity([tangent is not None for tangent in tangents])
        (consts, init, xs), (_, in_carry, in_xs) = self.parts(inputs), self.parts(moving)
        filled = [or_zeros(t, x.type) for t, x in zip(tangents, inputs, strict=True)]

        def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            (carry, d_carry), (slices, d_slices) = split(carry, len(init)), split(slices, len(xs))
            incoming = [*tangents[: self.consts], *spread(d_carry, in_carry), *spread(d_slices, in_xs)]
            outputs, outgoing = jvp(self.body, consts + carry + slices, incoming)
            slopes = chosen((or_zeros(t, x.type) for t, x in zip(outgoing, outputs, strict=True)), moved)
            (carry, ys), (d_carry, d_ys) = split(outputs, self.carries), split(slopes, sum(in_carry))
            return carry + d_carry, ys + d_ys

        _, d_init, d_xs = self.parts(filled)
        carry, ys = loop(
            step,
            init + chosen(d_init, in_carry),
            xs + chosen(d_xs, in_xs),
            self.length_of(inputs),
            self.reverse,
        )
        (carry, d_carry), (ys, d_ys) = split(carry, self.carries), split(ys, len(moved) - self.carries)
        return carry + ys, spread(d_carry + d_ys, moved)

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        consts, init, xs = self.parts(inputs)
        linear = loop_reverse.linearise(self.body, consts, self.carries, self.settled_activity(active)[0])
        counter = [full(Type((), INDEX), 0)] * (self.length is Trips.WHILE)

        def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            carry, count = split(carry, self.carries)
            carry, stacked = split(linear.run(carry + slices), self.carries)
            return carry + [n + 1 for n in count], stacked

        last, stacked = loop(step, init + counter, xs, self.length_of(inputs), self.reverse)
        (carry, count), (ys, saved) = (
            split(last, self.carries),
            split(stacked, len(self.body.outputs) - self.carries),
        )
        return Sweep(
            inputs, active, carry + ys, (linear, saved, count[0] if count else self.length_of(inputs))
        )

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        linear, saved, length = sweep.saved
        backwards = lambda step, init, xs: loop(step, init, xs, length, not self.reverse)
        return linear.reverse(backwards, sweep.inputs, saved, cotangents, totals)

    # ---- Batching

    def batch(
        self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]
    ) -> tuple[Sequence[Atom], Sequence[bool]]:
        (consts, init, xs), (in_consts, in_init, in_xs) = self.parts(inputs), self.parts(mapped)
        lanes = _settle(in_init, lambda now: mapped_outputs(self.body, size, in_consts + now + in_xs))
        xs = [ops.move_axis(x, 0, 1) if m else x for x, m in zip(xs, in_xs, strict=True)]
        is_ragged = (self.length is Trips.WHILE and lanes[0]) or (
            self.length is Trips.COUNTED and in_consts[0]
        )
        lanes = [m or is_ragged for m in lanes]
        init = with_lanes(size, in_init, lanes, init)
        body = self._ragged_body() if is_ragged else self.body
        in_ys: list[bool] = []

        def step(carry: list[Atom], slices: list[Atom], *active: Atom) -> tuple[list[Atom], list[Atom]]:
            flags = [True] * len(active) + in_consts + lanes + in_xs
            outputs, has_lanes = batch(body, size, flags, [*active, *consts, *carry, *slices])
            in_ys[:] = has_lanes[self.carries :]
            return with_lanes(size, has_lanes, lanes, outputs[: self.carries]), outputs[self.carries :]

        if is_ragged:
            carry, ys = self._until_all_end(step, consts, init, xs)
        else:
            carry, ys = loop(step, init, xs, self.length_of(inputs), self.reverse)
        ys = [ops.move_axis(y, 1, 0) if m else y for y, m in zip(ys, in_ys, strict=True)]
        return carry + ys, lanes + in_ys

    def _ragged_body(self) -> Tape:
        """The body with a first input that says whether this lane is still running."""

        def body(active: Atom, *inputs: Atom) -> list[Atom]:
            carry, ys = split(only_if(self.body, active, inputs), self.carries)
            return [
                ops.where(active, new, old) for new, old in zip(carry, self.parts(inputs)[1], strict=True)
            ] + ys

        return subtape(body, [Type((), BOOL), *(var.type for var in self.body.inputs)])[0]

    def _until_all_end(
        self, step: Any, consts: list[Atom], init: list[Atom], xs: list[Atom]
    ) -> tuple[list[Atom], list[Atom]]:
        """Runs as many steps as the longest lane takes."""
        longest = ops.reduce("maximum", init[0] if self.length is Trips.WHILE else consts[0])

        def outer_step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            control, *lanes = carry
            if self.length is Trips.WHILE:
                lanes, ys = step(lanes, slices, lanes[0])
                return [ops.reduce("maximum", lanes[0]), *lanes], ys
            lanes, ys = step(lanes, slices, control < consts[0])
            return [control + (-1 if self.reverse else 1), *lanes], ys

        if self.length is Trips.WHILE:
            carry, ys = loop(outer_step, [longest, *init], xs, Trips.WHILE)
        else:
            first = longest - 1 if self.reverse else full(longest.type, 0)
            carry, ys = loop(outer_step, [first, *init], xs, longest, self.reverse)
        return carry[1:], ys

    def only_if(self, active: Atom, inputs: Sequence[Atom]) -> Sequence[Atom]:
        consts, init, xs = self.parts(inputs)
        if self.length is Trips.WHILE:
            return emit(self, *consts, init[0] & active, *init[1:], *xs)
        if self.length is Trips.COUNTED:
            return emit(self, ops.where(active, inputs[0], 0), *inputs[1:])

        def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            carry, ys = split(only_if(self.body, active, consts + carry + slices), self.carries)
            return carry, ys

        carry, ys = loop(step, init, xs, self.length, self.reverse)
        return carry + ys

    # ---- Simplification

    def prune(self, needed: Sequence[bool]) -> tuple[Primitive, Sequence[bool], Sequence[bool]] | None:
        key = ("needed", *needed)
        if key not in self._cache:
            carry, ys = split(needed, self.carries)
            carry[:1] = [True] if self.length is Trips.WHILE else carry[:1]
            carry = _settle(carry, lambda now: self.parts(narrowed(self.body, now + ys)[1])[1])
            body, used = narrowed(self.body, carry + ys)
            consts, _, xs = self.parts(used)
            consts[:1] = [True] if self.length is Trips.COUNTED else consts[:1]
            reads = consts + carry + xs
            body = with_inputs(body, chosen(self.body.inputs, reads))
            smaller = dataclasses.replace(self, body=body, consts=sum(consts), carries=sum(carry))
            smaller._cache["needed", *[True] * len(body.outputs)] = None
            self._cache[key] = smaller, reads, carry + ys
        return self._cache[key]

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        """Moves the work that is the same on every step out of the loop."""
        if self.final:
            return None
        consts, init, xs = self.parts(inputs)
        if self.length == 0:
            return init + [full(type, 0) for type in self.infer(*(x.type for x in inputs))[self.carries :]]
        const_vars, carry_vars, _ = self.parts(self.body.inputs)
        names = Names(zip(const_vars, consts, strict=True))
        names.update(
            (var, x) for var, x, new in zip(carry_vars, init, self.body.outputs, strict=False) if new is var
        )
        inside = []
        for equation in replay(self.body):
            op = equation.op
            # A loop of unknown length may take no step, so what may fail or never end stays inside it.
            is_safe = isinstance(self.length, int) or not (op.has_effect or op.subtapes)
            if (
                is_safe
                and all(a in names or not isinstance(a, Var) for a in equation.inputs)
                and not any(map(is_dynamic, equation.outputs))
            ):
                names.bind(equation.outputs, emit(op, *names.read(equation.inputs)))
            else:
                inside.append(equation)

        def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            known: dict[Any, Atom] = (
                dict(zip(self.body.inputs[self.consts :], carry + slices, strict=True)) | names
            )
            outputs = inline(Tape(tuple(known), tuple(inside), self.body.outputs), list(known.values()))
            new, ys = split(outputs, self.carries)
            return [c if var in names else n for var, c, n in zip(carry_vars, carry, new, strict=True)], ys

        carry, ys = loop(step, init, xs, self.length_of(inputs), self.reverse, final=True)
        return carry + ys

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        consts, init, xs = self.parts(inputs)
        consts = [_computed_once(lowering, x) if x.expr.cost else x for x in consts]
        xs = [
            lowering.store(x, "computed for all steps of a loop at once") if x.expr.cost > 4 else x
            for x in xs
        ]
        carry: list[Array] = []
        for k, start in enumerate(init):
            if is_tiny(start.shape):  # in memory of its own, which becomes registers
                carry.append(lowering.copy(start, "the carry of a loop"))
            else:
                carry.append(
                    lowering.writable(
                        start, "the carry of a loop", *consts, *xs, *carry, *init[k + 1 :], result=k
                    )
                )
        types = self.infer(*(x.type for x in inputs))
        ys = [
            lowering.allocate(types[k], "kept from every step of a loop", k)
            for k in range(self.carries, len(types))
        ]

        axis = Axis.fresh(self._steps)
        limit = as_index(consts[0].expr) if self.length is Trips.COUNTED else None
        t = (limit or Index(axis.extent)) - Index.of(axis) - 1 if self.reverse else Index.of(axis)
        row = lambda x: x.view(x.shape[1:], lambda at: (t, *at))
        growing = [y.region for y in ys if y.region and y.shape[0] == DYNAMIC]
        rows = lambda stride: _without_overflow(consts[0], stride) if limit else t + 1
        room = [statements.Reserve(r.buffer, rows(r.strides[0]) * r.strides[0]) for r in growing]
        body = lowering.block(self.body, [*consts, *carry, *map(row, xs)], [*carry, *map(row, ys)])
        test = carry[0].expr if self.length is Trips.WHILE else None
        lowering.add(statements.Loop(axis, (*room, *body), statements.Order.STEPS, limit, test))
        return carry + ys

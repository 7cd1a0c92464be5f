"""Restates a long loop whose steps only write or add into its carries, so that all steps are analysed at once.

The new tape has every dependence that the loop has, but not its values: an assignment becomes an addition.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from fad import ops
from fad.ops.gather import Gather, Scatter
from fad.ops.movement import plus, with_batch
from fad.ops.table import add, subtract
from fad.tape import BOOL, Atom, Equation, Maybe, Tape, Type, building, emit, full, subtape
from fad.transforms.batch import over_lanes
from fad.transforms.control.cond import Cond
from fad.transforms.control.loop import Scan
from fad.transforms.control.nested import split

_FEW = 200  # steps. Up to here they are analysed one by one, which also sees what is overwritten
_LARGEST = 2**25  # elements, of a value in all steps together


class _Entangled(Exception):
    """A step may read what another has written."""


@dataclass(frozen=True)
class _Part:
    """The elements of a carry at some indices, or with no axes all of them. `more` has been added to them."""

    carry: int
    axes: tuple[int, ...] = ()
    indices: tuple[Atom, ...] = ()
    more: Maybe = None


_Value = Atom | _Part


def _is_whole(value: _Value) -> bool:
    return isinstance(value, _Part) and not value.axes


class _Restating:
    def __init__(self, starts: Sequence[Atom]) -> None:
        self.starts = starts
        self.writes: list[_Part] = []
        self.read: set[int] = set()

    def plain(self, value: _Value) -> Atom:
        """As the loop finds it, which is all there is to a carry that only constants are written into."""
        if not isinstance(value, _Part):
            return value
        self.read.add(value.carry)
        start = self.starts[value.carry]
        found = ops.gather(start, value.indices, value.axes) if value.axes else start
        return found if value.more is None else found + value.more

    def write(self, part: _Part, value: Maybe, active: Atom) -> None:
        if value is not None and value.depth >= 0:
            self.writes.append(dataclasses.replace(part, more=ops.where(active, value, 0)))

    def run(self, tape: Tape, inputs: Sequence[_Value], active: Atom) -> list[_Value]:
        names: dict[Atom, _Value] = dict(zip(tape.inputs, inputs, strict=True))
        for equation in tape.equations:
            if any(x.type.is_dynamic for x in (*equation.inputs, *equation.outputs)):
                raise _Entangled
            if equation.outputs:
                results = self._step(equation, [names.get(x, x) for x in equation.inputs], active)
                names.update(zip(equation.outputs, results, strict=True))
        return [names.get(y, y) for y in tape.outputs]

    def _step(self, equation: Equation, given: list[_Value], active: Atom) -> Sequence[_Value]:
        op, parts = equation.op, [x for x in given if isinstance(x, _Part)]
        if isinstance(op, Cond):
            test = self.plain(given[0])
            arms = self.run(op.yes, given[1:], active & test), self.run(op.no, given[1:], active & ~test)
            return [
                a if _is_whole(a) and _is_whole(b) and a == b else ops.where(test, *map(self.plain, (a, b)))
                for a, b in zip(*arms, strict=True)
            ]
        if isinstance(op, Scan) and any(map(_is_whole, op.parts(given)[1])):
            return self.loop(op, given, active)
        if isinstance(op, Gather) and _is_whole(given[0]):
            return [_Part(parts[0].carry, op.axes, tuple(map(self.plain, given[1:])))]
        if isinstance(op, Scatter) and _is_whole(given[0]):
            target, value = _Part(parts[0].carry, op.axes, tuple(map(self.plain, given[2:]))), given[1]
            is_put_back = isinstance(value, _Part) and dataclasses.replace(value, more=None) == target
            self.write(target, parts[1].more if is_put_back else self.plain(value), active)
            return given[:1]
        if op in (add, subtract) and len(parts) == 1:
            (part,), (term,) = parts, (x for x in given if not isinstance(x, _Part))
            if part.axes:
                return [dataclasses.replace(part, more=plus(part.more, term))]
            self.write(part, term, active)
            return parts
        return emit(op, *map(self.plain, given))

    def loop(self, op: Scan, given: Sequence[_Value], active: Atom) -> list[_Value]:
        consts, carry, xs = op.parts(given)
        if not (isinstance(op.length, int) and op.length and xs and all(map(_is_whole, carry))):
            raise _Entangled
        consts, first = list(map(self.plain, consts)), len(self.writes)

        def step(*slices: Atom) -> list[Atom]:
            after, ys = split(self.run(op.body, [*consts, *carry, *slices], active), op.carries)
            if not all(_is_whole(new) and new == old for new, old in zip(after, carry, strict=True)):
                raise _Entangled
            return [
                *map(self.plain, ys),
                *(x for w in self.writes[first:] for x in (w.more, *w.indices) if x),
            ]

        outputs, mapped = over_lanes(op.length, step, list(map(self.plain, xs)))
        ys, rest = split(with_batch(op.length, mapped, outputs), len(op.body.outputs) - op.carries)
        for k, write in enumerate(self.writes[first:], first):
            (value,), indices, rest = split(rest, 1, len(write.axes))
            value = value if write.axes else ops.reduce("add", value, [0])
            self.writes[k] = _Part(write.carry, write.axes, tuple(indices), value)
        return [*carry, *ys]


def _steps(tape: Tape) -> int:
    """Of its longest nest of loops."""
    count = lambda op: op.length if isinstance(op, Scan) and isinstance(op.length, int) else 1
    return max((count(e.op) * _steps(inner) for e in tape.equations for inner in e.op.subtapes), default=1)


def all_at_once(op: Scan, inputs: Sequence[Type]) -> Tape | None:
    """A tape with the loop's inputs and outputs, if there is one and it pays. Its carries' values mean nothing."""
    is_long = isinstance(op.length, int) and op.length * _steps(op.body) > _FEW
    if not is_long or not all(x.is_inexact and not x.type.is_dynamic for x in op.parts(op.body.inputs)[1]):
        return None

    def body(*given: Atom) -> list[Atom]:
        consts, totals, xs = op.parts(given)
        restating, carry = _Restating(list(totals)), map(_Part, range(op.carries))
        ys = restating.loop(op, [*consts, *carry, *xs], full(Type((), BOOL), True))[op.carries :]
        for write in restating.writes:
            total, value = totals[write.carry], write.more
            if write.carry in restating.read or value is None:
                raise _Entangled
            totals[write.carry] = (
                ops.scatter(total, value, write.indices, write.axes, "add") if write.axes else total + value
            )
        return [*totals, *map(restating.plain, ys)]

    try:
        with building(None):
            tape = subtape(body, inputs)[0]
    except _Entangled:
        return None
    values = (y for inner in tape.walk() for e in inner.equations for y in e.outputs if not y.type.is_dynamic)
    return tape if all(y.size <= _LARGEST for y in values) else None

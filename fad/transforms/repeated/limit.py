"""Derivatives at repeated eigenvalues and singular values.

The rules divide by differences of the values. For a function of the eigenspaces alone that is 0 / 0, and no rule
can find the limit, which depends on the rest of the function. So a whole differentiation is followed by a branch:
if a rule has met close values, the derivative is taken again at matrices nearby, and extrapolated.
A complex vector's phase that cannot be differentiated safely is mended in the same way, for the same reason.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import ops
from fad.ops.complex.parts import apart, together
from fad.ops.elementwise import Cast
from fad.ops.linalg.orthogonal import SVD, Eigh
from fad.ops.linalg.phases import Phased, Trial, Tried
from fad.ops.linalg.repeated import Doubts, Factors, Suspect
from fad.ops.movement import plus, with_batch
from fad.ops.notice import warn
from fad.tape import (
    FLOAT,
    Atom,
    Batched,
    Duals,
    Equation,
    Maybe,
    Primitive,
    Sweep,
    Tape,
    Type,
    constant,
    emit,
    full,
    interpreter,
    subtape,
)
from fad.tape.builder import Builder, Names, building, replay
from fad.transforms import vjp
from fad.transforms.batch import batch
from fad.transforms.control.checkpoint import Checkpoint, checkpoint
from fad.transforms.control.cond import Cond, cond
from fad.transforms.control.loop import Scan
from fad.transforms.control.nested import chosen, present, split, spread
from fad.transforms.jvp import jvp as ordinary_jvp
from fad.transforms.repeated import extrapolation
from fad.transforms.repeated.nearby import Mending, Nearby
from fad.transforms.repeated.phases import with_phases


def _equations(*tapes: Tape) -> Iterator[Equation]:
    return (equation for tape in tapes for inner in tape.walk() for equation in inner.equations)


def _holds(tapes: Sequence[Tape], *kinds: type) -> bool:
    return any(isinstance(equation.op, kinds) for equation in _equations(*tapes))


@dataclass(frozen=True)
class Inherited(Suspect):
    """The derivative of a `Limit`'s ordinary result, with that limit's flags."""

    def doubts(self, is_nested: bool, *about: Atom) -> Doubts:
        return Doubts(*(ops.reduce("maximum", flag) for flag in about))


@dataclass(frozen=True)
class Limit(Mending):
    """Takes ordinary derivatives, their `Doubts`, and the inputs of a `body` that computes them again.

    It gives the derivatives, whether they have no limit, and whether they need a phase that is lost.
    A further differentiation sees the ordinary ones, and then takes its own limit.
    """

    body: Tape = field(repr=False)
    is_nested: bool
    foldable = False
    takes_complex = True

    def _parts(self, inputs: Sequence[Any]) -> list[list[Any]]:
        return split(inputs, len(self.body.outputs), len(Doubts._fields))

    def infer(self, *inputs: Type) -> Sequence[Type]:
        ordinary, flags, _ = self._parts(inputs)
        return [*ordinary, flags[0], flags[0]]

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        ordinary, flags, _ = self._parts(inputs)
        if not np.any(flags):
            return [*ordinary, flags[0], flags[0]]
        with building(Builder()):
            tape, _ = subtape(self.expand, [Type(x.shape, x.dtype) for x in inputs])
        return interpreter.run(tape, inputs)

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return [*self._parts(active)[0], False, False]

    def _inherited(self, inputs: Sequence[Atom], vector: Sequence[Maybe]) -> list[Maybe]:
        flags = self._parts(inputs)[1]
        return [x and Inherited()(x, *flags) for x in self._parts(vector)[0]]

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        return emit(self, *inputs), [*self._inherited(inputs, tangents), None, None]

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        shares = self._inherited(sweep.inputs, cotangents)
        return [*map(plus, totals, shares), *totals[len(shares) :]]

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        own = len(self.body.outputs) + len(Doubts._fields)

        def lanes(*given: Atom) -> list[Atom]:
            outputs, has_lanes = batch(self.body, size, mapped[own:], given)
            return with_batch(size, has_lanes, outputs)

        body, _ = subtape(lanes, [x.type for x in inputs[own:]])
        leading = with_batch(size, mapped[:own], inputs[:own])
        outputs = emit(dataclasses.replace(self, body=body), *leading, *inputs[own:])
        return outputs, [True] * len(outputs)

    def _is_single(self) -> bool:
        every = [equation.op for equation in _equations(self.body)]
        return any(Cast(np.dtype(single)) in every for single in (np.float32, np.complex64)) or any(
            op.of.is_single for op in every if type(op) is Factors
        )

    def expand(self, *inputs: Atom) -> Sequence[Atom]:
        ordinary, flags, operands = self._parts(inputs)
        doubts, found = Doubts(*flags), [ops.cast(x, FLOAT) for x in apart(ordinary)]
        precision = extrapolation.SINGLE if self._is_single() else extrapolation.DOUBLE
        no, zero, never = full(doubts.is_close.type, False), constant(0.0), constant(False)
        trial, is_lost = constant(int(Trial.HOLD)), [no] * len(found)

        def nearby(step: Atom, disturbance: Atom, decides_anew: Atom, trial: Atom) -> list[Atom]:
            there = Nearby(step, disturbance, decides_anew, trial, self.is_nested)
            return apart(there.run(self.body, operands, operands)[1])

        def tried() -> list[Atom]:
            # Close values are parted, since 0 / 0 would hide any difference. The last trial gives a result.
            step = lambda trial: ops.where(trial < int(Trial.FOLLOW), precision.first, zero)
            evaluate = lambda trial: nearby(step(trial), zero, never, trial)
            results, matters, needs_lost = with_phases(evaluate, found, no.ndim, precision)
            return [
                ops.where(ops.reduce("maximum", matters), int(Trial.FOLLOW), trial),
                *results,
                *needs_lost,
            ]

        def mended() -> list[Atom]:
            evaluate = functools.partial(nearby, trial=trial)
            results, exists = extrapolation.limit(
                evaluate, found, doubts.is_close, doubts.is_repeated, precision
            )
            return [*results, ~exists]

        if _holds([self.body], Tried):
            after = cond(ops.reduce("maximum", doubts.is_faint), tried, lambda: [trial, *found, *is_lost])
            (trial,), found, is_lost = split(after, 1, len(found))
        has_no_limit = no
        if _holds([self.body], Factors):
            *found, has_no_limit = cond(ops.reduce("maximum", doubts.is_close), mended, lambda: [*found, no])
        fails = (
            extrapolation.by_lane(has_no_limit | lost, x) for lost, x in zip(is_lost, found, strict=True)
        )
        results = together(
            [ops.where(fail, math.nan, x) for fail, x in zip(fails, found, strict=True)], ordinary
        )
        results = [ops.cast(x, like.dtype) for x, like in zip(results, ordinary, strict=True)]
        return [*results, has_no_limit, functools.reduce(operator.or_, is_lost)]


# ---- Finding out whether a limit is needed


def _suspects(tape: Tape) -> list[bool]:
    """Which outputs depend on something that divides by a gap."""
    found: set[Atom] = set()
    for equation in tape.equations:
        op = equation.op
        if isinstance(op, Suspect) or not found.isdisjoint(equation.inputs) or _holds(op.subtapes, Suspect):
            found.update(equation.outputs)
    return [atom in found and atom.size > 0 for atom in tape.outputs]


def _flagged(tape: Tape, inputs: Sequence[Atom], flags: Sequence[Atom], is_nested: bool) -> list[Atom]:
    """Emits the tape. Gives its outputs, and then its `Doubts` as they are after it."""
    names = Names(zip(tape.inputs, inputs, strict=True))
    for equation in replay(tape):
        op, operands = equation.op, names.read(equation.inputs)
        if isinstance(op, Scan | Cond | Checkpoint) and _holds(op.subtapes, Suspect):
            outputs, flags = split(_within(op, operands, flags, is_nested), len(equation.outputs))
        else:
            outputs = list(emit(op, *operands))
        if isinstance(op, Suspect):
            flags = [a | b for a, b in zip(flags, op.doubts(is_nested, *operands[1:]), strict=True)]
        names.bind(equation.outputs, outputs)
    return [*names.read(tape.outputs), *flags]


def _within(op: Primitive, inputs: Sequence[Atom], flags: Sequence[Atom], is_nested: bool) -> list[Atom]:
    """Likewise for one equation that contains tapes."""
    inside = lambda tape, given, state: _flagged(tape, given, state, is_nested)
    if isinstance(op, Cond | Scan):
        return op.carrying(inputs, flags, inside)
    return list(checkpoint(lambda: inside(op.subtapes[0], inputs, flags)))


def _mended(
    function: Tape,
    sweep: tuple[Tape, Sequence[Atom]],
    suspects: Sequence[bool],
    again: Callable[[], Sequence[Atom]],
) -> list[Atom]:
    """Emits a sweep, and the limit of its suspect outputs. `again` emits those from the function's inputs."""
    is_nested = _holds([function], Factors)
    results, flags = split(_flagged(*sweep, Doubts.none(), is_nested), len(suspects))
    if all(flag.fill is False for flag in flags) or not any(suspects):
        return results
    body, operands = subtape(again, ())
    *limits, has_no_limit, is_lost = emit(
        Limit(body, is_nested), *chosen(results, suspects), *flags, *operands
    )
    source = next(e.source for e in _equations(sweep[0]) if isinstance(e.op, Suspect))
    warn(
        "this derivative does not exist, so it is NaN: the function depends on which vectors span the space of "
        "a repeated eigenvalue or singular value, or is not smooth there.",
        "Use only what every such basis agrees on, as in (V * f(w)) @ V.T, U @ Vt or a projector onto the whole "
        "space, or move the values apart.",
        source,
        has_no_limit,
    )
    if flags[-1].fill is not False:
        warn(
            "this derivative is NaN: the function depends on the phase of an eigenvector or a singular vector, which "
            "LAPACK takes from an element that is zero or nearly so, or leaves to chance.",
            "Use only what does not depend on the phase, such as abs(v) or np.outer(v, v.conj()), or fix the phase "
            "yourself from a large element.",
            source,
            is_lost,
        )
    return [new or old for new, old in zip(spread(limits, suspects), results, strict=True)]


# ---- The two modes, as a whole differentiation uses them. A rule for a sub-tape uses the ordinary ones.


def _may_need_limit(tape: Tape) -> bool:
    return _holds([tape], Eigh, SVD, Phased, Limit)


def jvp(tape: Tape, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> tuple[list[Atom], list[Maybe]]:
    if not _may_need_limit(tape):
        return ordinary_jvp(tape, inputs, tangents)
    slopes: list[Maybe] = []

    def both() -> list[Atom]:
        outputs, slopes[:] = ordinary_jvp(tape, inputs, tangents)
        return outputs + present(slopes)

    sweep, count = subtape(both, ()), len(tape.outputs)
    suspects = [False] * count + _suspects(sweep[0])[count:]
    outputs, found = split(_mended(tape, sweep, suspects, lambda: chosen(both(), suspects)), count)
    return outputs, spread(found, slopes)


def reverse(
    run: vjp.Forward, inputs: Sequence[Atom], cotangents: Sequence[Maybe], totals: Sequence[Maybe]
) -> list[Maybe]:
    """`run.reverse`. A suspect share is kept apart from its accumulator until it is mended."""
    if not _may_need_limit(run.tape):
        return run.reverse(cotangents, totals)
    found: list[Maybe] = []

    def back(forward: vjp.Forward, start: Sequence[Maybe] = ()) -> list[Atom]:
        found[:] = forward.reverse(cotangents, start)
        return present(found)

    is_suspect = [bool(flag) for flag in spread(_suspects(subtape(lambda: back(run), ())[0]), found)]
    if not any(is_suspect):
        return run.reverse(cotangents, totals)
    totals = [*totals, *[None] * (len(inputs) - len(totals))]
    sweep = subtape(
        lambda: back(run, [None if s else t for s, t in zip(is_suspect, totals, strict=True)]), ()
    )

    def again() -> list[Atom]:
        forward = vjp.forward(run.tape, inputs, [var in run.active for var in run.tape.inputs])
        return present(chosen(forward.reverse(cotangents), is_suspect))

    results = spread(_mended(run.tape, sweep, chosen(is_suspect, found), again), found)
    return [plus(t, x) if s else x for t, x, s in zip(totals, results, is_suspect, strict=True)]

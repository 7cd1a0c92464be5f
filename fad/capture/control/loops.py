"""Traces the body of a compiled loop until the types of its carry settle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from fad.capture.control.reach import Reach
from fad.capture.control.retyping import inline_retyped, reached_unchanged
from fad.errors import UnsupportedError, logged_refusals
from fad.tape import Atom, Tape, Var, current
from fad.tape.sizes import varies
from fad.trace.agreement import agreed
from fad.trace.carries import CARRIED, CARRY_NAMES, buffers_in, check_unspent, with_own_marks
from fad.trace.flat import Flat
from fad.trace.spendable import Spendable
from fad.trace.trace import Trace, this_trace
from fad.trace.tracer import Kind
from fad.transforms.control.loop import Length, loop
from fad.transforms.control.nested import split

# (carry, hidden carries, slices) -> (carry, hidden carries, ys)
Step = Callable[[Any, list[Atom], list[Atom]], tuple[Any, list[Atom], list[Atom]]]


@dataclass
class _Draft:
    """A loop's first pass over its body, which is thrown away if a Python number in the carry changes its type.

    A loop inside it that finds the same need not be traced again, since only its result's types matter.
    Without that, each level of nesting would double the passes.
    """

    trace: Trace
    has_gaps: bool = False


_draft: ContextVar[_Draft | None] = ContextVar("fad.draft", default=None)


class _Again(Exception):
    """The body has to be traced again, for the types that it `returned`."""

    def __init__(self, returned: Flat, stacks: bool) -> None:
        self.returned, self.stacks = returned, stacks


def _has_python_number(carry: Flat) -> bool:
    return any(number.kind is Kind.NUMBER for number in carry.numbers)


def traced_loop(
    used: Sequence[Any],
    step: Step,
    init: Any,
    control: Callable[[Any], list[Atom]],
    xs: Sequence[Atom],
    length: Length,
    reverse: bool = False,
) -> tuple[Any, list[Atom]]:
    """Emits a loop of `step`. `used` are the user's functions and objects, and `control(init)` gives hidden carries."""
    carry = Flat.of(check_unspent(init, CARRIED), with_bools=True)
    reach = Reach(*used, *carry.statics)
    trace, outer = this_trace(), _draft.get()
    outer = outer if outer and outer.trace is trace else None
    own = _Draft(trace) if outer is None and _has_python_number(carry) else None
    buffers: list[Spendable] = []
    reusable: list[tuple[Tape, list[Var], Flat]] = []

    def body(atoms: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        count = len(hidden)
        if reusable:
            tape, free, after = reusable.pop()
            following, numbers, ys = split(
                inline_retyped(tape, [*free, *atoms, *slices]), count, len(after.numbers)
            )
            after = Flat.of(after.with_padded(numbers), with_bools=True)
        else:
            result, following, ys = step(
                with_own_marks(carry.with_padded(atoms[count:])), atoms[:count], slices
            )
            _check_leaves_alone(reach)
            after, buffers[:] = Flat.of(check_unspent(result, CARRIED), with_bools=True), buffers_in(result)
        is_draft = any(draft and draft.has_gaps for draft in (own, outer))
        if (wanted := agreed(carry, after, CARRY_NAMES)) is not carry or (own and own.has_gaps):
            tape, free = current().finish([*following, *after.padded, *ys])
            is_plain = not any(varies(x.shape) for x in after.numbers)
            if is_plain and not is_draft and _serves(tape, atoms[count:], carry, wanted, after.padded):
                reusable.append((tape, free, after))
            raise _Again(after, bool(ys))
        return following + agreed(after, carry, (CARRY_NAMES[1], CARRY_NAMES[0])).padded_like(carry), ys

    while True:
        hidden = control(carry.with_padded(first := carry.padded))
        token = _draft.set(outer or own)
        try:
            start = len(trace.equations)
            last, ys = loop(body, hidden + first, xs, length, reverse)
            trace.raise_from(start)
            return with_own_marks(carry.with_padded(last[len(hidden) :]), buffers), ys
        except _Again as again:
            carry = agreed(carry, again.returned, CARRY_NAMES)
            if outer and not reusable and not again.stacks and not _has_python_number(carry):
                outer.has_gaps = True
                unknown = [Var(x.type, current().depth) for x in carry.padded]
                return with_own_marks(carry.with_padded(unknown)), []
        except UnsupportedError as error:
            if not (own and own.has_gaps):
                raise
            # Python may have asked for a value that was left out. If not, the next pass raises it again.
            if error in logged_refusals():
                logged_refusals().remove(error)
        finally:
            _draft.reset(token)
        own = None


def _serves(
    body: Tape, variables: Sequence[Atom], traced: Flat, wanted: Flat, returned: Sequence[Atom]
) -> bool:
    """Whether a body that was traced for one carry is also the body for the `wanted` types."""
    numbers = {atom for atom, new in zip(returned, wanted.numbers, strict=True) if new.kind is Kind.NUMBER}
    for var, old, new in zip(variables, traced.numbers, wanted.numbers, strict=True):
        reached = set() if new is old else reached_unchanged(body, var, new.type)
        if reached is None or not reached.isdisjoint(numbers):
            return False
    return True


def _check_leaves_alone(reach: Reach) -> None:
    inside = "a compiled loop, whose Python runs only once"
    reach.check_unchanged(inside, "Make it part of the carry, or return it from the body of fad.scan.")
    for _, _, spent in reach.undo_spending():
        assert spent is not None
        raise UnsupportedError(
            f"a gradient buffer from outside is used up by {spent.by} inside {inside}.",
            "Make the buffer part of the carry.",
            spent.source,
        )

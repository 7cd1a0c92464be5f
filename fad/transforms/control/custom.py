"""The primitive that computes a tape, but is differentiated by the user's own rule."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fad.errors import UnsupportedError
from fad.ops.movement import or_zeros, plus, with_batch
from fad.tape import Atom, Batched, Duals, Maybe, Sweep, Type, emit, full, subtape
from fad.tape.dtypes import dtype_kind
from fad.transforms import vjp
from fad.transforms.batch import batch, over_lanes
from fad.transforms.control.nested import Wrapper, chosen, only_if, present, split, spread


@dataclass(frozen=True)
class Derivative:
    """A rule applied at some inputs. `apply(residuals, vector)` is linear in the vector, which has no gaps.

    A forward rule maps the inputs' tangents to the outputs', and a reverse rule maps cotangents back.
    """

    outputs: Sequence[Atom] | None  # None if the rule does not compute them
    residuals: Sequence[Atom]
    apply: Callable[[Sequence[Atom], Sequence[Atom]], Sequence[Maybe]]


Rule = Callable[[Sequence[Atom]], Derivative]


def _transposed(derivative: Derivative, types: Sequence[Type], vector: Sequence[Maybe]) -> list[Maybe]:
    """The transpose of a rule's linear map from `types`, applied to `vector`."""
    images: list[Maybe] = []

    def linear(*given: Atom) -> list[Atom]:
        images.extend(derivative.apply(derivative.residuals, given))
        return present(images)

    tape, free = subtape(linear, types)
    active = [False] * len(free) + [dtype_kind(type.dtype) in "fc" for type in types]
    run = vjp.forward(tape, [*free, *(full(type, 0) for type in types)], active)
    return run.reverse(chosen(vector, images))[len(free) :]


def _over_lanes(
    size: int, function: Callable[[Sequence[Atom]], Sequence[Atom]], inputs: Sequence[Atom]
) -> list[Atom]:
    outputs, mapped = over_lanes(size, lambda *lane: function(lane), inputs)
    return with_batch(size, mapped, outputs)


def _batched_rule(size: int, rule: Rule) -> Rule:
    def at(inputs: Sequence[Atom]) -> Derivative:
        found: list[Derivative] = []

        def prepare(lane: Sequence[Atom]) -> list[Atom]:
            found.append(rule(lane))
            return [*found[0].residuals, *(found[0].outputs or ())]

        values = _over_lanes(size, prepare, inputs)
        residuals, outputs = split(values, len(found[0].residuals))

        def apply(residuals: Sequence[Atom], vector: Sequence[Atom]) -> list[Maybe]:
            images: list[Maybe] = []

            def one(lane: Sequence[Atom]) -> list[Atom]:
                images.extend(found[0].apply(*split(lane, len(residuals))))
                return present(images)

            return spread(_over_lanes(size, one, [*residuals, *vector]), images)

        return Derivative(None if found[0].outputs is None else outputs, residuals, apply)

    return at


@dataclass(frozen=True)
class Custom(Wrapper):
    """A function with the user's derivative rule, which serves the other mode by transposition.

    Its first `outer` inputs are what it closed over, which the rule knows nothing of. The rule is
    traced only when it is needed, since it usually calls the function itself.
    """

    label: str
    outer: int
    is_reverse: bool
    rule: Rule = field(repr=False)
    opaque = True

    def _derivative(
        self, inputs: Sequence[Atom], active: Sequence[bool]
    ) -> tuple[Sequence[Atom], Derivative]:
        if any(active[: self.outer]):
            raise UnsupportedError(
                f"{self.label} has a custom derivative, but it closes over a value that is being differentiated.",
                "Pass that value as an argument, so that the rule covers it.",
            )
        derivative = self.rule(inputs[self.outer :])
        return emit(self, *inputs) if derivative.outputs is None else derivative.outputs, derivative

    def _map(
        self,
        derivative: Derivative,
        directly: bool,
        vector: Sequence[Maybe],
        source: Sequence[Atom],
        target: Sequence[Atom],
    ) -> Sequence[Maybe]:
        if directly:
            return derivative.apply(
                derivative.residuals, [or_zeros(v, x.type) for v, x in zip(vector, source, strict=True)]
            )
        return _transposed(derivative, [x.type for x in target], vector)

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        outputs, derivative = self._derivative(inputs, [tangent is not None for tangent in tangents])
        return outputs, self._map(
            derivative, not self.is_reverse, tangents[self.outer :], inputs[self.outer :], outputs
        )

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        return Sweep(inputs, active, *self._derivative(inputs, active))

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        shares = self._map(
            sweep.saved, self.is_reverse, cotangents, sweep.outputs, sweep.inputs[self.outer :]
        )
        return list(map(plus, totals, [*[None] * self.outer, *shares]))

    def _with_body(
        self, body: Callable[..., Sequence[Atom]], inputs: Sequence[Atom], rule: Rule
    ) -> Sequence[Atom]:
        tape, free = subtape(body, [x.type for x in inputs])
        return emit(dataclasses.replace(self, body=tape, outer=len(free), rule=rule), *free, *inputs)

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        (outer, own), (in_outer, in_own) = split(inputs, self.outer), split(mapped, self.outer)

        def body(*lanes: Atom) -> list[Atom]:
            outputs, has_lanes = batch(self.body, size, in_outer + [True] * len(own), [*outer, *lanes])
            return with_batch(size, has_lanes, outputs)

        outputs = self._with_body(body, with_batch(size, in_own, own), _batched_rule(size, self.rule))
        return outputs, [True] * len(outputs)

    def only_if(self, active: Atom, inputs: Sequence[Atom]) -> Sequence[Atom]:
        outer, own = split(inputs, self.outer)
        return self._with_body(lambda *given: only_if(self.body, active, [*outer, *given]), own, self.rule)

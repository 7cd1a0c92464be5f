"""The base of all primitives: an operation, its static parameters and all of its rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fad.tape.builder import emit
from fad.tape.types import Atom, Tape, Type

Maybe = Atom | None  # a tangent, cotangent or accumulator; None stands for zero
Duals = tuple[Sequence[Atom], Sequence[Maybe]]  # results, and their tangents
Batched = tuple[Sequence[Atom], Sequence[bool]]  # results, and which of them have a leading batch axis


@dataclass(frozen=True)
class Sweep:
    """One equation's forward run, as its reverse rule sees it."""

    inputs: Sequence[Atom]
    active: Sequence[bool]  # the inputs that need a cotangent
    outputs: Sequence[Atom]
    saved: Any = None  # whatever else `Primitive.forward` kept


class Primitive:
    """Subclasses are frozen dataclasses, whose fields are the static parameters.

    Rules emit equations into the current builder. A primitive with one result needs only `result`,
    `compute`, `tangent`, `adjoint` and `batched`; the general forms are built on those.
    """

    foldable = True  # may be evaluated while tracing, if all of its inputs are constants
    opaque = False  # its results never count as constants, since they may carry a derivative
    overwrites: int | None = None  # the input whose memory its result takes, if it can
    cheap = False  # a loop's reverse sweep computes it again rather than stores it
    takes_complex = False  # its rules hold for complex inputs: see fad.ops.complex
    takes_half = False  # otherwise it is emitted on float32, and its results are rounded

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def has_effect(self) -> bool:
        """Whether it may fail, and so has to run even if nothing uses its results."""
        return any(tape.has_effect for tape in self.subtapes)

    @property
    def subtapes(self) -> tuple[Tape, ...]:
        return ()

    def __call__(self, *inputs: Atom) -> Atom:
        return emit(self, *inputs)[0]

    # ---- One result

    def result(self, *inputs: Type) -> Type:
        raise NotImplementedError(self)

    def compute(self, *inputs: Any) -> Any:
        """The result, by NumPy. Must not change its inputs."""
        raise NotImplementedError(self)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        """The result's tangent. At least one of `tangents` is present."""
        raise NotImplementedError(self)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        """Input i's accumulator `total`, with this equation's share added."""
        raise NotImplementedError(self)

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        """The result with a leading batch axis, which the `mapped` inputs have too."""
        raise NotImplementedError(self)

    def simplify(self, *inputs: Atom) -> Atom | None:
        """A simpler equivalent with the same derivatives, tried whenever the equation is emitted."""
        return None

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        """An equivalent in other primitives, used once nothing more will be differentiated."""
        return None

    # ---- Any number of results

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return (self.result(*inputs),)

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return (self.compute(*inputs),)

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        """Which results have a derivative, given which inputs do."""
        return [any(active) and out.is_inexact for out in outputs]

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        out = self(*inputs)
        return (out,), (self.tangent(tangents, out, *inputs),)

    def forward(self, inputs: Sequence[Atom], active: Sequence[bool]) -> Sweep:
        """Emits the equation, and whatever its reverse rule will need beside its inputs and results."""
        return Sweep(inputs, active, emit(self, *inputs))

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        """The inputs' accumulators, updated. At least one of `cotangents` is present."""
        (cotangent,), (out,) = cotangents, sweep.outputs
        assert cotangent is not None
        return [
            self.adjoint(i, total, cotangent, out, *sweep.inputs) if sweep.active[i] else None
            for i, total in enumerate(totals)
        ]

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        return (self.batched(size, mapped, *inputs),), (True,)

    def prune(self, needed: Sequence[bool]) -> tuple[Primitive, Sequence[bool], Sequence[bool]] | None:
        """A smaller primitive that gives at least the `needed` results, and the inputs and results it keeps."""
        return None

    # ---- Lowering: see fad.loops.arrays for the operands and `Lowering`

    def reads_memory(self, *inputs: Type) -> Sequence[int]:
        """The inputs that `lower` will store. They are then stored where they are computed, before any view."""
        return ()

    def lower(self, lowering: Any, *inputs: Any) -> Any:
        """The result as a loop IR array, or a sequence of them."""
        raise NotImplementedError(self)

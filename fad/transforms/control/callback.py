"""The primitive that calls Python from a running program, and the one that stands for its missing derivative."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import ops
from fad.errors import Source, UnsupportedError
from fad.loops.arrays import Array, Lowering
from fad.loops.statements import Routine
from fad.ops.complex.parts import Reinterpret, from_interleaved, interleaved
from fad.ops.movement import Rowwise, or_zeros, plus
from fad.ops.table import equal
from fad.tape import INDEX, Atom, Const, Duals, Maybe, Sweep, Type, current, emit, full
from fad.tape.types import INLINE_CONSTANT
from fad.transforms.control.lanes import LaneByLane
from fad.transforms.control.loop import loop
from fad.transforms.control.nested import chosen, present, spread

_WORK = 10_000  # what a call costs at the least, in scalar operations


class Slot(np.ndarray):
    """A data constant that holds an object's address, so that no program, and no cached one, has that in its code."""

    held: Any

    @staticmethod
    def holding(value: Any) -> Const:
        data = np.full(INLINE_CONSTANT + 1, id(value), INDEX).view(Slot)
        data.held = value
        return Const(data, data.shape)


@dataclass(frozen=True)
class Callback(LaneByLane, Routine):
    """Calls `function` with a copy of each input. That gives an array for each of `results`, of that shape."""

    label: str = field()
    function: Callable[..., Sequence[Any]] = field(repr=False)
    results: tuple[Type, ...] = field(repr=False)
    refusal: tuple[str, str] = field(repr=False)  # the cause and the advice, if it is differentiated
    linear: frozenset[int] = field(default=frozenset(), repr=False)  # it is linear in these inputs together
    has_slot: bool = field(default=False, repr=False)  # once expanded, its first input says what to call
    opaque = True
    may_fail = True
    takes_complex = takes_half = True

    @property
    def has_effect(self) -> bool:
        return not self.linear  # a rule is no part of the plain function, so it may be left out

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return self.results

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        results = self.function(*(np.array(x, order="C") for x in inputs[self.has_slot :]))
        pairs = zip(results, self.results, strict=True)
        return [
            np.array(value).view(type.dtype).reshape(type.shape)
            if self.has_slot
            else np.array(value, type.dtype)
            for value, type in pairs
        ]

    # ---- Derivatives

    def _is_linear(self, active: Sequence[bool]) -> bool:
        return self.linear.issuperset(chosen(range(len(active)), active))

    def _missing(self, like: Atom, derivatives: Sequence[Maybe]) -> Atom:
        seeds = (ops.reduce("add", x) for x in present(derivatives))
        return ops.broadcast(Missing(like.dtype, *self.refusal, current().source)(*seeds), like.shape)

    def _applied(self, inputs: Sequence[Atom], vector: Sequence[Maybe]) -> Sequence[Atom]:
        pairs = enumerate(zip(inputs, vector, strict=True))
        return emit(self, *(or_zeros(v, x.type) if i in self.linear else x for i, (x, v) in pairs))

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        active, outputs = [t is not None for t in tangents], emit(self, *inputs)
        moves = self.differentiable(active, outputs)
        if self._is_linear(active):
            return outputs, spread(chosen(self._applied(inputs, tangents), moves), moves)
        return outputs, spread((self._missing(y, tangents) for y in chosen(outputs, moves)), moves)

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        def share(i: int) -> Atom:
            if self._is_linear(sweep.active) and not any(
                x.is_complex for x in (*sweep.inputs, *sweep.outputs)
            ):
                return self._transposed(i, sweep.inputs, cotangents)
            return self._missing(sweep.inputs[i], cotangents)

        return [plus(total, share(i)) if sweep.active[i] else None for i, total in enumerate(totals)]

    def _transposed(self, i: int, inputs: Sequence[Atom], cotangents: Sequence[Maybe]) -> Atom:
        """A linear map that cannot be looked into is called once for each of its columns."""
        x = inputs[i]

        def step(_: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            unit = ops.reshape(ops.cast(equal(ops.iota((x.size,)), slices[0]), x.dtype), x.shape)
            column = self._applied(inputs, [unit if k == i else None for k in range(len(inputs))])
            terms = [ops.reduce("add", c * y) for c, y in zip(cotangents, column, strict=True) if c]
            return [], [sum((ops.cast(term, x.dtype) for term in terms), full(Type((), x.dtype), 0))]

        return ops.reshape(loop(step, [], [ops.iota((x.size,))], x.size)[1][0], x.shape)

    # ---- Native code

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        if self.has_slot:
            return None
        # Calls that have become equal share a slot, so that they are made once.
        types = [x.type for x in inputs]
        slot = current().root.slots.setdefault((self, *types), Slot.holding(_Entry(self, types)))
        pairs = tuple(Reinterpret().result(type) if type.dtype.kind == "c" else type for type in self.results)
        op = dataclasses.replace(self, function=slot.data.held.on_arrays, results=pairs, has_slot=True)  # type: ignore[attr-defined]
        outputs = emit(op, slot, *(interleaved(x) if x.is_complex else x for x in inputs))
        return [
            y if y.type == type else from_interleaved(y)
            for y, type in zip(outputs, self.results, strict=True)
        ]

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        reason = "handed to Python"
        given = [x if x.is_contiguous else lowering.copy(x, reason) for x in inputs if x.size]
        results = [lowering.allocate(type, "written by Python", None) for type in self.results]
        written = [y for y in results if y.size] or [lowering.allocate(Type((), INDEX), reason, None)]
        lowering.call(self, given, written, _WORK)
        return results


class _Entry:
    """What a program calls, with the addresses of the inputs and results that are not empty."""

    def __init__(self, op: Callback, inputs: Sequence[Type]) -> None:
        self._function, self._count = op.function, len(inputs)
        self._types: list[tuple[Type, Any]] = [
            (type, ctypes.c_char * type.nbytes) for type in (*inputs, *op.results)
        ]

    def on_arrays(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The same for the interpreter. The results are bytes."""
        results = [np.empty(type.nbytes, np.uint8) for type, _ in self._types[self._count :]]
        self(*(x.ctypes.data for x in (*inputs, *results) if x.size))
        return results

    def __call__(self, *addresses: int) -> None:
        rest = iter(addresses)
        views = [
            np.ndarray(*type, memory.from_address(next(rest))) if type.size else np.empty(*type)
            for type, memory in self._types
        ]
        results = self._function(*[view.copy() for view in views[: self._count]])
        for view, value in zip(views[self._count :], results, strict=True):
            view[...] = value


@dataclass(frozen=True)
class Missing(Rowwise):
    """A derivative that has no rule. It is refused only if a result turns out to need it."""

    dtype: np.dtype
    what: str
    advice: str
    source: Source | None
    foldable = False
    takes_complex = takes_half = True

    def result(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape, self.dtype)

    def compute(self, *inputs: Any) -> Any:
        raise UnsupportedError(self.what, self.advice, self.source)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return self.compute()

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return self(*present(tangents))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, dataclasses.replace(self, dtype=inputs[i].dtype)(cotangent))

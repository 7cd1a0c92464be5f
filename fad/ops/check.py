"""The check primitive: what a trace assumed, or what must hold for a call to be valid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad.errors import FadError, Source
from fad.loops.arrays import Array, Lowering
from fad.loops.exprs import apply, literal
from fad.loops.statements import Require
from fad.ops.movement import broadcast
from fad.tape import BOOL, FLOAT, Atom, Batched, Primitive, Type, emit

Fault = Callable[[float], Exception]  # makes the error, from an offending value


@dataclass(frozen=True)
class Check(Primitive):
    """Ends the program unless every element of its bool input is true.

    A second input of the same shape supplies the offending value for the message.
    A check that was `decided` while tracing stands for a path through the user's Python. When it
    fails the function is traced again, and so meets the other branch, or the error, at its own line.
    """

    decided: bool
    fault: Fault | None = field(default=None, repr=False, compare=False)  # None for a plain assumption
    source: Source | None = field(default=None, repr=False, compare=False)
    foldable = False

    @property
    def has_effect(self) -> bool:
        return True

    def infer(self, *inputs: Type) -> Sequence[Type]:
        assert inputs[0].dtype == BOOL and all(x.shape == inputs[0].shape for x in inputs)
        return ()

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        holds, *detail = inputs
        if not holds.all():
            raise Failed(self, float(detail[0][~holds].max()) if detail else 0.0)
        return ()

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return () if inputs[0].fill is True or inputs[0].size == 0 else None

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        shape = inputs[mapped.index(True)].shape
        return emit(self, *(broadcast(x, shape) for x in inputs)), ()

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        holds = inputs[0]
        details = [apply("cast", FLOAT, x.expr) for x in inputs[1:]]
        test = holds.expr
        if holds.shape:

            def fold(kind: str, start: Any, element: Any) -> Any:
                total = lowering.allocate(Type((), element.dtype), "the outcome of a check", None)
                lowering.assign(total, Array((), literal(start, element.dtype)))
                lowering.assign(
                    total.view(holds.shape, lambda at: ()), Array(holds.shape, element, holds.limits), kind
                )
                return total.expr

            lowest = literal(-np.inf, FLOAT)
            details = [fold("maximum", -np.inf, apply("where", FLOAT, test, lowest, x)) for x in details]
            test = fold("minimum", True, test)
        lowering.add(Require(test, lowering.number(self), tuple(details)))
        return ()


class Failed(Exception):
    """A check failed while a tape ran. The runtime decides what the user sees."""

    def __init__(self, check: Check, detail: float) -> None:
        self.check, self.detail = check, detail

    def error(self) -> Any:
        assert self.check.fault is not None
        error = self.check.fault(self.detail)
        if not isinstance(error, FadError):  # the user's own, from a `raise` in a compiled branch
            error.__notes__ = [
                *getattr(error, "__notes__", ()),
                *([source.quoted()] if (source := self.check.source) else ()),
            ]
            return error
        return type(error)(error.what, error.advice, self.check.source)

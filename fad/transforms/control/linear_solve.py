"""The solution of a linear system that is known by its product, and by any means of solving it.

The solver is never differentiated. Each derivative is one more solve, with the same matrix or its transpose.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import ops
from fad.ops.movement import plus, with_batch
from fad.ops.notice import warn
from fad.tape import (
    INDEX,
    Atom,
    Batched,
    Duals,
    Maybe,
    Sweep,
    Tape,
    Type,
    building,
    emit,
    full,
    inline,
    subtape,
)
from fad.transforms import vjp
from fad.transforms.batch import over_lanes
from fad.transforms.control.callback import Callback
from fad.transforms.control.lanes import LaneByLane
from fad.transforms.jvp import jvp

NO_RULE = ("a call inside a solver is differentiated.", "")


def closed(function: Callable[..., Atom], types: Sequence[Type]) -> Tape:
    """The tape of a function that uses nothing but its arguments and constants."""
    with building(None):
        return subtape(lambda *inputs: [function(*inputs)], types)[0]


def for_rows(function: Callable[..., Sequence[Atom]], *arrays: Atom) -> list[Atom]:
    """`function` of each row of the arrays."""
    size = arrays[0].shape[0]
    if size == 1:
        return [
            ops.reshape(y, (1, *y.shape)) for y in function(*(ops.reshape(x, x.shape[1:]) for x in arrays))
        ]
    outputs, mapped = over_lanes(size, function, arrays)
    return with_batch(size, mapped, outputs)


def transposed_tape(product: Tape) -> Tape:
    """For a tape that is linear in its last input."""
    *given, last = (x.type for x in product.inputs)

    def times(*inputs: Atom) -> Atom:
        run = vjp.forward(product, [*inputs[:-1], full(last, 0)], [False] * len(given) + [True])
        return run.reverse([inputs[-1]])[-1] or full(last, 0)

    return closed(times, [*given, product.outputs[0].type])


@dataclass(eq=False)
class System:
    """A square matrix that depends on some parameters.

    `solve(is_transposed, *parameters, b)` takes a right side in each row of b. It gives the solutions likewise,
    and a status for each, which is 0 where all went well.
    """

    label: str
    product: Tape | None  # (*parameters, x) -> A x, or None if there are no parameters
    solve: Callable[..., Sequence[Any]]
    native: Callable[..., Sequence[Atom]] | None = None  # the same in atoms, where that is possible
    for_derivatives: System | None = None  # an iterative method has other settings for them

    @functools.cached_property
    def transposed_product(self) -> Tape | None:
        return self.product and transposed_tape(self.product)

    @functools.cached_property
    def solvers(self) -> list[Callable[..., Sequence[Any]]]:
        return [functools.partial(self.solve, is_transposed) for is_transposed in (False, True)]


@dataclass(frozen=True)
class LinearSolve(LaneByLane):
    system: System = field(repr=False)
    is_transposed: bool = False

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return inputs[-1], Type(inputs[-1].shape[:1], INDEX)

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        x, status = self.system.solve(self.is_transposed, *map(np.array, inputs))
        return np.asarray(x, inputs[-1].dtype), np.full(len(x), status, INDEX)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        if self.system.native:
            return self.system.native(self.is_transposed, *inputs)
        return self.by_python(*inputs)

    def by_python(self, *inputs: Atom) -> Sequence[Atom]:
        types, linear = tuple(self.infer(*(x.type for x in inputs))), frozenset({len(inputs) - 1})
        return emit(
            Callback(self.system.label, self.system.solvers[self.is_transposed], types, NO_RULE, linear),
            *inputs,
        )

    def batch(self, size: int, mapped: Sequence[bool], inputs: Sequence[Atom]) -> Batched:
        if any(mapped[:-1]):
            return super().batch(size, mapped, inputs)
        b = inputs[-1]
        x, status = emit(self, *inputs[:-1], ops.reshape(b, (size * b.shape[1], b.shape[2])))
        return [ops.reshape(x, b.shape), ops.reshape(status, b.shape[:2])], [True, True]

    # ---- Derivatives

    def _products(self, parameters: Sequence[Atom], x: Atom) -> Tape:
        product = self.system.transposed_product if self.is_transposed else self.system.product
        assert product is not None
        types = [a.type for a in (*parameters, x)]
        return closed(
            lambda *given: for_rows(lambda row: inline(product, [*given[:-1], row]), given[-1])[0], types
        )

    def _again(self, is_transposed: bool, parameters: Sequence[Atom], b: Atom, status: Atom) -> Atom:
        if self.system.for_derivatives is None:
            return emit(dataclasses.replace(self, is_transposed=is_transposed), *parameters, b)[0]
        x, again = emit(LinearSolve(self.system.for_derivatives, is_transposed), *parameters, b)
        failed = ops.table.not_equal(status, 0) | ops.table.not_equal(again, 0)
        warn(
            f"{self.system.label} has not converged, for the value or for its derivative, so the derivative is NaN.",
            "Allow it more iterations, give it a preconditioner, or solve directly.",
            where=failed,
        )
        return x * ops.reshape(
            ops.cast(ops.where(failed, full(Type(failed.shape, x.dtype), np.nan), 1), x.dtype),
            (x.shape[0], 1),
        )

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        (x, status), parameters, right = emit(self, *inputs), inputs[:-1], tangents[-1]
        if any(tangents[:-1]):
            (moved,) = jvp(self._products(parameters, x), [*parameters, x], [*tangents[:-1], None])[1]
            right = plus(right, moved and -moved)
        return (x, status), (right and self._again(self.is_transposed, parameters, right, status), None)

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        (x, status), parameters, cotangent = sweep.outputs, sweep.inputs[:-1], cotangents[0]
        assert cotangent is not None
        weights, shares = self._again(not self.is_transposed, parameters, cotangent, status), totals[:-1]
        if any(sweep.active[:-1]):
            run = vjp.forward(self._products(parameters, x), [*parameters, x], [*sweep.active[:-1], False])
            shares = run.reverse([-weights], [*shares, None])[:-1]
        return [*shares, plus(totals[-1], weights) if sweep.active[-1] else None]

"""Elementwise functions whose derivatives, of every order, come from differentiating a formula in forward mode.

Each derivative stays one equation until the last pass, so a reverse sweep saves nothing of the formula's insides.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import config
from fad.ops.elementwise import Partial, Pointwise, plus, times
from fad.ops.formula import Formula
from fad.ops.movement import broadcast, or_zeros
from fad.tape import Atom, Builder, Maybe, Type, building, full, inline, subtape
from fad.tape.builder import current
from fad.transforms.jvp import jvp

_BLOCK = 4096  # elements that the interpreter takes at once, since a formula may have many nodes for each


@dataclass(frozen=True, eq=False)
class Smooth:
    """A function of float64 arrays.

    `slopes` has partial derivatives that are known, by the input's position, and they go before `formula`. Where
    `value` gives the function itself, `formula` needs only to have the same derivatives.
    """

    name: str
    formula: Callable[..., Atom] | None = None
    slopes: Mapping[int, Smooth] = field(default_factory=dict)
    value: Callable[..., Atom] | None = None

    def __str__(self) -> str:
        return self.name

    def __call__(self, *inputs: Atom) -> Atom:
        return self.derivative((), *inputs)

    def derivative(self, by: Sequence[int], *inputs: Atom) -> Atom:
        """`by` has an input's position for each differentiation."""
        for i, slope in self.slopes.items():
            if i in by:
                return slope.derivative([*by[: by.index(i)], *by[by.index(i) + 1 :]], *inputs)
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        return Derivative(self, tuple(sorted(by)))(*(broadcast(x, shape) for x in inputs))

    def partial(self, i: int) -> Partial:
        """For a row that has the same derivative."""
        return lambda out, *inputs: self.derivative([i], *inputs)


def _differentiated(formula: Callable[..., Atom], i: int) -> Callable[..., Atom]:
    def slope(*inputs: Atom) -> Atom:
        tape = subtape(lambda *own: [formula(*own)], [x.type for x in inputs])[0]
        tangents = [full(x.type, 1) if k == i else None for k, x in enumerate(inputs)]
        return or_zeros(jvp(tape, inputs, tangents)[1][0], inputs[0].type)

    return slope


@dataclass(frozen=True)
class Derivative(Pointwise, Formula):
    of: Smooth
    by: tuple[int, ...]

    def result(self, *inputs: Type) -> Type:
        return inputs[0]

    def formula(self, *inputs: Atom) -> Atom:
        formula = self.of.formula if self.by else self.of.value or self.of.formula
        assert formula
        builder = Builder()  # the current one may expand rows, which would lose their rules
        builder.source = current().source
        with building(builder), config.options(strong_zero=True):
            own = [builder.new_input(x.type) for x in inputs]
            tape = builder.finish([functools.reduce(_differentiated, self.by, formula)(*own)])[0]
        return broadcast(inline(tape, inputs)[0], inputs[0].shape)

    def compute(self, *inputs: Any) -> Any:
        result = np.empty(inputs[0].size)
        for start in range(0, result.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            result[block] = super().compute(*(x.flat[block] for x in inputs))
        return result.reshape(inputs[0].shape)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        shares = (self.adjoint(i, None, t, out, *inputs) for i, t in enumerate(tangents) if t is not None)
        return functools.reduce(plus, shares)  # type: ignore[arg-type]

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, times(cotangent, self.of.derivative([*self.by, i], *inputs)))

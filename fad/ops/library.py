"""Special functions whose values come from SciPy's compiled code, so that fad has only their derivatives to give."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.errors import UnsupportedError
from fad.loops.arrays import Array, Lowering
from fad.loops.exprs import apply
from fad.ops.complex.parts import Complex, from_parts, parts, real
from fad.ops.elementwise import COMPLEX_FORMS, Elementwise, Partial, Pointwise, row
from fad.ops.formula import interpret
from fad.ops.movement import broadcast
from fad.tape import FLOAT, Atom, Type
from fad.tape.builder import current

WEIGHT = 600  # of a call, which takes 20 ns to several microseconds an element
_PREFIX = "scipy.special."


@dataclass(frozen=True)
class Library(Pointwise):
    """One float64 of the results of a function of scipy.special. It has no derivative: only expansions emit it.

    `kinds` has a letter for each parameter: d for a float, l for a whole number held in a float, and D for a
    complex number, which is two inputs. Likewise a complex result counts as two parts.
    """

    function: str
    kinds: str
    part: int = 0

    @property
    def native(self) -> str:
        """Its name in the loop IR."""
        return f"{_PREFIX}{self.function}.{self.kinds}.{self.part}"

    @staticmethod
    def named(native: str) -> Library | None:
        if not native.startswith(_PREFIX):
            return None
        function, kinds, part = native.removeprefix(_PREFIX).split(".")
        return Library(function, kinds, int(part))

    def result(self, *inputs: Type) -> Type:
        assert set(inputs) == {Type(inputs[0].shape, FLOAT)}, (self, inputs)
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        rest = map(np.asarray, inputs)
        arguments = [
            Complex().compute(next(rest), next(rest)) if k == "D" else next(rest) for k in self.kinds
        ]
        results = getattr(importlib.import_module("scipy.special"), self.function)(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        return [x for z in results for x in ((z.real, z.imag) if "D" in self.kinds else (z,))][self.part]

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        return Array(inputs[0].shape, apply(self.native, FLOAT, *(x.expr for x in inputs), weight=WEIGHT))


def call(function: str, *operands: Atom, kinds: str | None = None, result: int = 0) -> Atom:
    """One result of a function of scipy.special. It is complex if any of `kinds` is."""
    kinds = kinds or "d" * len(operands)
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    floats = [x for z, k in zip(operands, kinds, strict=True) for x in (parts(z) if k == "D" else [real(z)])]
    part = lambda k: Library(function, kinds, k)(*(broadcast(x, shape) for x in floats))
    return from_parts(part(2 * result), part(2 * result + 1)) if "D" in kinds else part(result)


def expanded_row(
    name: str, formula: Callable[..., Atom], *partials: Partial | None, takes_complex: bool = False
) -> Elementwise:
    """A row in double precision, whose value is a formula that may hold library calls."""
    function = lambda *arrays: interpret(formula, *arrays)
    return row(
        name, *partials, function=function, weight=WEIGHT, expansion=formula, takes_complex=takes_complex
    )


def complex_form(
    name: str, kinds: str, partials: Sequence[Partial | None], result: int | None = None
) -> Elementwise:
    """The row of a holomorphic function of scipy.special. Its real parameters arrive as complex numbers."""
    label = f"{name}{'' if result is None else result}"
    formula = lambda *operands: call(name, *operands, kinds=kinds, result=result or 0)
    COMPLEX_FORMS[label] = form = expanded_row(f"complex_{label}", formula, *partials, takes_complex=True)
    return form


def library_row(
    name: str, *partials: Partial | None, result: int | None = None, complex_kinds: str | None = None
) -> Any:
    """The row of a function of scipy.special, or of one of its results, and its complex form if it has one."""
    if complex_kinds:
        complex_form(name, complex_kinds, partials, result)
    formula = lambda *operands: call(name, *operands, result=result or 0)
    return expanded_row(f"{name}{'' if result is None else result}", formula, *partials)


def no_rule(function: str, parameter: str) -> Partial:
    """Stands for a partial derivative that fad lacks."""

    def refuse(*operands: Atom) -> Atom:
        raise UnsupportedError(
            f"fad cannot differentiate scipy.special.{function} by {parameter}.",
            "Hold that fixed with fad.stop_gradient, or give a derivative with fad.custom_jvp.",
            current().source,
        )

    return refuse

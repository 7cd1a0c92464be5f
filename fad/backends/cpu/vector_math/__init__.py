"""Elementary functions as inline LLVM IR, for floats and doubles in any number of lanes.

A lane's result depends on that lane alone and is the same for every lane count, so two kernels that
compute one value agree bit for bit. docs/accuracy.md has the error bounds.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from fad.backends.cpu.vector_math.angles import acos, asin, atan, atan2, hypot
from fad.backends.cpu.vector_math.exponential import cosh, erf, exp, expm1, sinh, tanh
from fad.backends.cpu.vector_math.logarithm import acosh, asinh, atanh, log, log1p, log2, log10, power
from fad.backends.cpu.vector_math.trigonometric import cos, sin, tan
from fad.backends.llvm.number import Number


def _emitter(formula: Callable[..., Number]) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
        return formula(*(Number(builder, argument) for argument in arguments)).value

    return emit


_FORMULAS: tuple[Callable[..., Number], ...] = (
    *(exp, expm1, log, log1p, log2, log10, power, erf),
    *(sin, cos, tan, asin, acos, atan, atan2, hypot),
    *(sinh, cosh, tanh, asinh, acosh, atanh),
)
# By the `native` names of the elementwise table. An emitter may add basic blocks, and leaves the builder in the last.
INLINE: dict[str, Callable[..., ir.Value]] = {formula.__name__: _emitter(formula) for formula in _FORMULAS}

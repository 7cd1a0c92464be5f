"""The CPU's maths functions: instructions, inline vector code, or else the C library or SciPy."""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu import simd, special
from fad.backends.cpu.gemm.pairs import pair
from fad.backends.cpu.vector_math import INLINE
from fad.backends.llvm import scalars
from fad.backends.llvm.arithmetic import sum_of_products
from fad.ops.library import Library

_MOST_INLINED = 24  # uses of one maths function; more copies would take most of the compile time
_INTRINSICS = {"absolute": "fabs"} | {n: n for n in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")}


class Scalars(scalars.Scalars):
    def maths(self, name: str, *operands: ir.Value) -> ir.Value:
        b, x = self.b, llvm.spread(self.b, operands)
        if name == "negative":
            return b.fneg(*x)
        if name in _INTRINSICS:
            return llvm.intrinsic(b, _INTRINSICS[name], *x)
        if name == "strong_dot":
            return _strong_dot(b, *x)
        if name == "pair":
            return pair(b, *x)
        if op := Library.named(name):
            return special.emit(b, op, *x)
        emit = INLINE.get(name) or functools.partial(_library, name)
        call = llvm.call_shared(b, (f"maths.{name}",), x[0].type, emit, *x)
        function = call.callee
        function.callers = getattr(function, "callers", 0) + 1
        function.attributes.difference_update(("inlinehint", "noinline"))
        function.attributes.add(
            "inlinehint" if name in INLINE and function.callers <= _MOST_INLINED else "noinline"
        )
        return call


class StepScalars(Scalars):
    """For the body of a sequential loop, whose time is that of its longest chain."""

    def apply(self, name: str, dtype: np.dtype, *x: ir.Value) -> ir.Value:
        return _strong_dot(self.b, *x) if name == "strong_multiply" else super().apply(name, dtype, *x)


def _strong_dot(b: ir.IRBuilder, *x: ir.Value) -> ir.Value:
    """A short sum of zero-wins products. Only a NaN can differ from the plain sum, so one branch covers all terms."""
    plain = sum_of_products(b, "multiply", *x)
    mended = lambda: [sum_of_products(b, "strong_multiply", *x)]
    return llvm.replaced_if(b, llvm.any_nan(b, plain), [plain], mended)[0]


def _library(name: str, b: ir.IRBuilder, *x: ir.Value) -> ir.Value:
    kind = llvm.element(x[0].type)
    return simd.lane_by_lane(b, functools.partial(llvm.call, b, name + "f" * (kind == llvm.F32), kind), *x)

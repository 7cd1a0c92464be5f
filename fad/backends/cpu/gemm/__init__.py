"""Matrix products of known sizes as register-tiled vector IR, on one thread and without a heap."""

from __future__ import annotations

import functools

from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu.gemm.kernels import emit_inner_products, emit_outer_products
from fad.backends.cpu.gemm.matrix import Matrix
from fad.backends.cpu.gemm.plan import InnerPlan, OuterPlan, Product, best_plan

__all__ = ["Product", "emit"]


def emit(builder: ir.IRBuilder, product: Product, a: ir.Value, b: ir.Value, c: ir.Value) -> None:
    """Calls this module's function for `product`, emitting it on first use. c must not overlap a or b."""
    llvm.call_shared(builder, ("gemm", product), llvm.VOID, functools.partial(_multiply, product), a, b, c)


def _multiply(product: Product, builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> None:
    plan, transposed = best_plan(product)
    if transposed:
        a, b = b, a
    p = plan.product
    matrices = (
        Matrix(builder, a, p.a_strides),
        Matrix(builder, b, p.b_strides),
        Matrix(builder, c, p.c_strides),
    )
    match plan:
        case OuterPlan():
            emit_outer_products(builder, plan, *matrices)
        case InnerPlan():
            emit_inner_products(builder, plan, *matrices)

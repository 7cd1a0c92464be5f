"""Matrix products of known sizes as register-tiled vector IR, on one thread and without a heap."""

from __future__ import annotations

from llvmlite import ir

from fad.backends.cpu import llvm
from fad.backends.cpu.gemm.kernels import emit_inner_products, emit_outer_products
from fad.backends.cpu.gemm.matrix import Matrix
from fad.backends.cpu.gemm.plan import InnerPlan, OuterPlan, Product, best_plan

__all__ = ["Product", "emit"]


def emit(builder: ir.IRBuilder, product: Product, a: ir.Value, b: ir.Value, c: ir.Value) -> None:
    """Calls this module's function for `product`, emitting it on first use. c must not overlap a or b."""
    numbers = (product.m, product.n, product.k, *product.a_strides, *product.b_strides, *product.c_strides)
    verb = ("add" if product.accumulate else "set") + "_strong" * product.zero_wins
    name = f"fad_gemm_{verb}_{product.dtype.name}_" + "_".join(map(str, numbers)).replace("-", "m")
    builder.call(builder.module.globals.get(name) or _define(builder.module, name, product), [a, b, c])


def _define(module: ir.Module, name: str, product: Product) -> ir.Function:
    builder = llvm.internal_function(
        module, name, llvm.VOID, [llvm.memory_type(product.dtype).as_pointer()] * 3
    )
    builder.function.attributes.add("noinline")
    a, b, c = builder.function.args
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
    builder.ret_void()
    return builder.function

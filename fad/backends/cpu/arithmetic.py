"""The loop IR's operations as LLVM instructions, on scalars or vectors alike.

No fast-math flag is set and nothing is contracted, so an expression that two kernels both compute
has the same bits in both. Every operation is defined for every input.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from fad.backends.cpu import llvm
from fad.backends.cpu.llvm import I1, I32, I64, constant, intrinsic, lanes, widened
from fad.backends.cpu.vector_math import INLINE

_MOST_INLINED = 24  # uses of one maths function; more copies would take most of the compile time
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_FLOAT_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negative": "fneg",
}
_FLOAT_INTRINSICS = {"absolute": "fabs"} | {
    n: n for n in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")
}
_BIT_INSTRUCTIONS = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
_INTEGER_INSTRUCTIONS = {"add": "add", "subtract": "sub", "multiply": "mul"} | _BIT_INSTRUCTIONS
_BOOL_INSTRUCTIONS = {
    "add": "or_",
    "maximum": "or_",
    "multiply": "and_",
    "minimum": "and_",
} | _BIT_INSTRUCTIONS


def register_type(dtype: np.dtype) -> ir.Type:
    return I1 if dtype.kind == "b" else llvm.memory_type(dtype)


def number(value: float, dtype: np.dtype, count: int = 0) -> ir.Value:
    return constant(widened(register_type(dtype), count), value if dtype.kind == "f" else int(value))


def operate(b: ir.IRBuilder, name: str, dtype: np.dtype, *operands: ir.Value) -> ir.Value:
    """`dtype` is that of the last operand. Scalars are spread over the lanes of any vector among them."""
    count = max(map(lanes, operands))
    x = [llvm.splat(b, operand, count) for operand in operands]
    if name == "where":
        return b.select(operands[0], *x[1:])
    if name in _COMPARISONS:
        compare = {"f": b.fcmp_unordered if name == "not_equal" else b.fcmp_ordered, "i": b.icmp_signed}
        return compare.get(dtype.kind, b.icmp_unsigned)(_COMPARISONS[name], *x)
    if dtype.kind == "f":
        return _on_floats(b, name, *x)
    if name in ("negative", "invert"):
        return _unary(b, name, *x)
    if dtype.kind == "b":
        return x[0] if name == "absolute" else getattr(b, _BOOL_INSTRUCTIONS[name])(*x)
    return _on_integers(b, name, dtype, *x)


def _on_floats(b: ir.IRBuilder, name: str, *x: ir.Value) -> ir.Value:
    if name in _FLOAT_INSTRUCTIONS:
        return getattr(b, _FLOAT_INSTRUCTIONS[name])(*x)
    if name in _FLOAT_INTRINSICS:
        return intrinsic(b, _FLOAT_INTRINSICS[name], *x)
    zero = constant(x[0].type, 0.0)
    if name in ("maximum", "minimum"):  # a NaN on either side wins
        other = b.select(b.fcmp_ordered(">" if name == "maximum" else "<", *x), *x)
        return b.select(b.fcmp_unordered("uno", x[0], zero), x[0], other)
    if name == "strong_multiply":
        return b.select(b.and_(*(b.fcmp_unordered("!=", factor, zero) for factor in x)), b.fmul(*x), zero)
    if name == "strong_dot":
        return _strong_dot(b, *x)
    return _call_shared(b, name, INLINE.get(name) or (lambda b, *x: _library(b, name, *x)), *x)


def sum_of_products(b: ir.IRBuilder, product: str, *x: ir.Value) -> ir.Value:
    """x[0] * x[1] + x[2] * x[3] + ..., by the operation that `product` names."""
    return functools.reduce(b.fadd, (_on_floats(b, product, *x[k : k + 2]) for k in range(0, len(x), 2)))


def _strong_dot(b: ir.IRBuilder, *x: ir.Value) -> ir.Value:
    """A short sum of zero-wins products. Only a NaN can differ from the plain sum, so one test covers all terms."""
    plain, before = sum_of_products(b, "multiply", *x), b.block
    is_nan = b.fcmp_unordered("uno", plain, plain)
    bits = b.bitcast(is_nan, ir.IntType(lanes(plain))) if lanes(plain) else is_nan
    with b.if_then(b.icmp_unsigned("!=", bits, bits.type(0)), likely=False):
        mended, rare = sum_of_products(b, "strong_multiply", *x), b.block
    result = b.phi(plain.type)
    result.add_incoming(plain, before)
    result.add_incoming(mended, rare)
    return result


def strong_product_in_loop(b: ir.IRBuilder, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
    """The zero-wins product of scalars, with the rare case behind a branch so that the next step need not wait."""
    product, before = b.fmul(x, y), b.block
    with b.if_then(b.fcmp_unordered("uno", product, product), likely=False):
        mended, rare = operate(b, "strong_multiply", dtype, x, y), b.block
    result = b.phi(product.type)
    result.add_incoming(product, before)
    result.add_incoming(mended, rare)
    return result


def _call_shared(b: ir.IRBuilder, name: str, body: Callable[..., ir.Value], *x: ir.Value) -> ir.Value:
    """Emits a function once for each type. It is inlined unless it has many callers."""
    symbol = f"{name}.{llvm.suffix(x[0].type)}"
    if symbol not in b.module.globals:
        inner = llvm.internal_function(b.module, symbol, x[0].type, [operand.type for operand in x])
        inner.function.attributes.add("inlinehint" if name in INLINE else "noinline")
        inner.function.callers = 0
        inner.ret(body(inner, *inner.function.args))
    function = b.module.globals[symbol]
    function.callers += 1
    if function.callers > _MOST_INLINED:
        function.attributes.discard("inlinehint")
        function.attributes.add("noinline")
    return b.call(function, x)


def _library(b: ir.IRBuilder, name: str, *x: ir.Value) -> ir.Value:
    """The C library's function of this name, lane by lane."""
    kind = llvm.element(x[0].type)
    symbol = name + "f" * (kind == llvm.F32)
    if not lanes(x[0]):
        return llvm.call(b, symbol, kind, *x)
    result = llvm.stack_slot(b, x[0].type)
    b.store(x[0], result)
    with llvm.counted(b, ir.Constant(I32, 0), ir.Constant(I32, lanes(x[0]))) as lane:
        value = llvm.call(b, symbol, kind, *(b.extract_element(operand, lane) for operand in x))
        b.store(b.insert_element(b.load(result), value, lane), result)
    return b.load(result)


def _on_integers(b: ir.IRBuilder, name: str, dtype: np.dtype, *x: ir.Value) -> ir.Value:
    if name in _INTEGER_INSTRUCTIONS:
        return getattr(b, _INTEGER_INSTRUCTIONS[name])(*x)
    signed = dtype.kind == "i"
    like = lambda value: constant(x[0].type, value)
    match name:
        case "maximum" | "minimum":
            return intrinsic(b, "us"[signed] + name[:3], *x)
        case "absolute":
            return intrinsic(b, "smax", x[0], _unary(b, "negative", x[0])) if signed else x[0]
        case "left_shift" | "right_shift":  # a shift by the whole width or more moves every bit out
            last = like(8 * dtype.itemsize - 1)
            distance = intrinsic(b, "umin", x[1], last)
            if name == "right_shift" and signed:
                return b.ashr(x[0], distance)
            shifted = (b.shl if name == "left_shift" else b.lshr)(x[0], distance)
            return b.select(b.icmp_unsigned(">", x[1], last), like(0), shifted)
        case "divide" | "fmod":  # the processor traps on a divisor of 0, and on the least integer over -1
            by_zero = b.icmp_signed("==", x[1], like(0))
            negates = b.icmp_signed("==", x[1], like(-1)) if signed else by_zero
            divisor = b.select(b.or_(by_zero, negates), like(1), x[1])
            if name == "fmod":
                return (b.srem if signed else b.urem)(x[0], divisor)
            quotient = b.select(
                negates, _unary(b, "negative", x[0]), (b.sdiv if signed else b.udiv)(x[0], divisor)
            )
            return b.select(by_zero, like(0), quotient)
    raise NotImplementedError(f"{name} on {dtype}")


def _unary(b: ir.IRBuilder, name: str, x: ir.Value) -> ir.Value:
    return b.sub(constant(x.type, 0), x) if name == "negative" else b.xor(x, constant(x.type, -1))


def cast(b: ir.IRBuilder, x: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    kind = widened(register_type(target), lanes(x))
    if source == target:
        return x
    if target.kind == "b":
        return operate(b, "not_equal", source, x, number(0, source))
    if target.kind == "f" and source.kind == "f":
        return (b.fpext if target.itemsize > source.itemsize else b.fptrunc)(x, kind)
    if target.kind == "f":
        return (b.sitofp if source.kind == "i" else b.uitofp)(x, kind)
    if source.kind == "f":  # out of range, LLVM's conversion is undefined
        wide = widened(I64, lanes(x))
        fits = b.fcmp_ordered("<", intrinsic(b, "fabs", x), constant(x.type, 2.0**63))
        whole = b.select(fits, b.fptosi(x, wide), constant(wide, -(2**63)))
        if target == np.uint64:
            is_high = b.and_(
                *(b.fcmp_ordered(c, x, constant(x.type, 2.0**n)) for c, n in ((">=", 63), ("<", 64)))
            )
            whole = b.select(is_high, b.fptoui(x, wide), whole)
        x, source = whole, np.dtype(np.int64)
    if llvm.element(x.type).width > 8 * target.itemsize:
        return b.trunc(x, kind)
    return x if x.type == kind else (b.sext if source.kind == "i" else b.zext)(x, kind)


def across_lanes(b: ir.IRBuilder, combine: str, dtype: np.dtype, x: ir.Value) -> ir.Value:
    """All lanes combined into a scalar, by halves."""
    while lanes(x) > 1:
        half = lanes(x) // 2
        x = operate(
            b,
            combine,
            dtype,
            llvm.shuffle(b, x, None, range(half)),
            llvm.shuffle(b, x, None, range(half, 2 * half)),
        )
    return b.extract_element(x, ir.Constant(I32, 0))

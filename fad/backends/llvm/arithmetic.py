"""The loop IR's operations as LLVM instructions, on scalars or vectors alike.

No fast-math flag is set and nothing is contracted, so an expression that two kernels both compute
has the same bits in both. Every operation is defined for every input. Only instructions that NVVM's old
dialect has are used; LLVM finds the newer intrinsics by itself. Maths functions are each back end's own.
"""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import ir

from fad.backends import llvm
from fad.backends.llvm import I1, I64, constant, half, lanes, widened
from fad.tape.dtypes import FLOAT, HALVES, SINGLE

_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_ON_FLOATS = {
    "where",
    "maximum",
    "minimum",
    "strong_multiply",
    *_COMPARISONS,
    *_FLOAT_INSTRUCTIONS,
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
    if dtype in HALVES:
        return constant(widened(half.I16, count), int(np.array(value, dtype).view(np.int16)))
    return constant(widened(register_type(dtype), count), value if dtype.kind == "f" else int(value))


def is_maths(name: str, dtype: np.dtype) -> bool:
    """Whether it is left to the back end, rather than to `operate`."""
    return dtype.kind == "f" and name not in _ON_FLOATS


def operate(b: ir.IRBuilder, name: str, dtype: np.dtype, *operands: ir.Value) -> ir.Value:
    """`dtype` is that of the last operand. Scalars are spread over the lanes of any vector among them."""
    x = llvm.spread(b, operands)
    if name == "where":
        return b.select(operands[0], *x[1:])
    if dtype in HALVES:  # only the steps of an accumulation come here
        wide = (half.to_single(b, operand, dtype) for operand in x)
        return half.rounded(b, _on_floats(b, name, *wide), dtype)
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
    zero = constant(x[0].type, 0.0)
    if name in ("maximum", "minimum"):  # a NaN on either side wins
        other = b.select(b.fcmp_ordered(">" if name == "maximum" else "<", *x), *x)
        return b.select(b.fcmp_unordered("uno", x[0], zero), x[0], other)
    return b.select(b.and_(*(b.fcmp_unordered("!=", factor, zero) for factor in x)), b.fmul(*x), zero)


def sum_of_products(b: ir.IRBuilder, product: str, *x: ir.Value) -> ir.Value:
    """x[0] * x[1] + x[2] * x[3] + ..., by the operation that `product` names."""
    return functools.reduce(b.fadd, (_on_floats(b, product, *x[k : k + 2]) for k in range(0, len(x), 2)))


def _on_integers(b: ir.IRBuilder, name: str, dtype: np.dtype, *x: ir.Value) -> ir.Value:
    if name in _INTEGER_INSTRUCTIONS:
        return getattr(b, _INTEGER_INSTRUCTIONS[name])(*x)
    signed = dtype.kind == "i"
    like = lambda value: constant(x[0].type, value)
    match name:
        case "maximum" | "minimum":
            return b.select(
                (b.icmp_signed if signed else b.icmp_unsigned)(">" if name == "maximum" else "<", *x), *x
            )
        case "absolute":
            return _on_integers(b, "maximum", dtype, x[0], _unary(b, "negative", x[0])) if signed else x[0]
        case "left_shift" | "right_shift":  # a shift by the whole width or more moves every bit out
            last = like(8 * dtype.itemsize - 1)
            is_far = b.icmp_unsigned(">", x[1], last)
            distance = b.select(is_far, last, x[1])
            if name == "right_shift" and signed:
                return b.ashr(x[0], distance)
            return b.select(is_far, like(0), (b.shl if name == "left_shift" else b.lshr)(x[0], distance))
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
    if source in HALVES:
        return cast(b, half.to_single(b, x, source), SINGLE, target)
    if target in HALVES:
        is_exact = source == SINGLE or source.itemsize <= 2
        return half.rounded(b, cast(b, x, source, SINGLE if is_exact else FLOAT), target)
    if target.kind == "b":
        return operate(b, "not_equal", source, x, number(0, source))
    if target.kind == "f" and source.kind == "f":
        return (b.fpext if target.itemsize > source.itemsize else b.fptrunc)(x, kind)
    if target.kind == "f":
        return (b.sitofp if source.kind == "i" else b.uitofp)(x, kind)
    if source.kind == "f":  # out of range, LLVM's conversion is undefined
        wide = widened(I64, lanes(x))
        bound = lambda relation, limit: b.fcmp_ordered(relation, x, constant(x.type, float(limit)))
        between = lambda low, high: b.and_(bound(">=", low), bound("<", high))
        whole = b.select(between(-(2**63), 2**63), b.fptosi(x, wide), constant(wide, -(2**63)))
        if target == np.uint64:
            whole = b.select(between(2**63, 2**64), b.fptoui(x, wide), whole)
        x, source = whole, np.dtype(np.int64)
    if llvm.element(x.type).width > 8 * target.itemsize:
        return b.trunc(x, kind)
    return x if x.type == kind else (b.sext if source.kind == "i" else b.zext)(x, kind)

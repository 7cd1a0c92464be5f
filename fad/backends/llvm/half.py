"""float16 and bfloat16, which are 16 bits in memory and in registers, to and from wider floats."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from fad.backends import llvm
from fad.backends.llvm import F32, F64, I32, lanes, widened
from fad.backends.llvm.number import Number, where
from fad.tape.dtypes import is_bfloat16

I16 = ir.IntType(16)
_MAGNITUDE, _INFINITY = (1 << 31) - 1, 0xFF << 23
_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_LEAST_NORMAL, _OVERFLOW = (127 - 14) << 23, (127 + 16) << 23  # of float16, in float32's bits


class Module(ir.Module):
    """One for a processor with instructions that convert float16."""


def _without(bits: Number, count: int) -> Number:
    """Drops the lowest bits, to the nearest and on a tie to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def to_single(b: ir.IRBuilder, x: ir.Value, dtype: np.dtype) -> ir.Value:
    if not is_bfloat16(dtype) and isinstance(b.module, Module):
        return b.fpext(b.bitcast(x, widened(ir.HalfType(), lanes(x))), widened(F32, lanes(x)))
    bits = Number(b, b.zext(x, widened(I32, lanes(x))))
    if is_bfloat16(dtype):
        return (bits << 16).as_float().value
    moved = (bits & 0x7FFF) << 13
    normal = moved + _REBIAS
    subnormal = ((normal + (1 << 23)).as_float() - 2.0**-14).bits()
    finite = where(normal < _LEAST_NORMAL, subnormal, normal)
    return (where(normal < _OVERFLOW, finite, moved | _INFINITY) | ((bits & 0x8000) << 16)).as_float().value


def _rounded_to_odd(x: Number) -> Number:
    """A float64 as a float32 that then rounds as the float64 itself would."""
    nearest = x.to_single()
    back, bits = nearest.to_double(), nearest.bits()
    size, wanted = ((y.bits() & (2**63 - 1)).as_float() for y in (back, x))
    return where(size > wanted, (bits - 1) | 1, where(size < wanted, bits | 1, bits)).as_float()


def bfloat16_bits(x: Number) -> Number:
    """Those of the nearest bfloat16, in the lower half of 32. A NaN's payload must not carry into its sign."""
    bits = x.bits()
    return where(x.equals(x), _without(bits, 16), (bits >> 16) | 0x40)


def rounded(b: ir.IRBuilder, value: ir.Value, dtype: np.dtype) -> ir.Value:
    """From a float32 or a float64."""
    x, kind = Number(b, value), widened(I16, lanes(value))
    x = _rounded_to_odd(x) if llvm.element(value.type) == F64 else x
    if is_bfloat16(dtype):
        return b.trunc(bfloat16_bits(x).value, kind)
    if isinstance(b.module, Module):
        return b.bitcast(b.fptrunc(x.value, widened(ir.HalfType(), lanes(value))), kind)
    size = x.bits() & _MAGNITUDE
    subnormal = (size.as_float() + 0.5).bits() & 0x7FF  # the sum's last place is float16's
    finite = where(size < _LEAST_NORMAL, subnormal, _without(size - _REBIAS, 13))
    beyond = where(size > _INFINITY, size.like(0x7E00), 0x7C00)
    return b.trunc((where(size < _OVERFLOW, finite, beyond) | ((x.bits() >> 16) & 0x8000)).value, kind)

"""Multiplying and adding by AVX-512 BF16, for which each 32-bit element holds two successive terms' factors."""

from __future__ import annotations

from llvmlite import ir

from fad.backends import llvm
from fad.backends.llvm import half
from fad.backends.llvm.number import Number, where


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def pair(b: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Two float32s, rounded, in the bits of one."""
    low, high = (half.bfloat16_bits(Number(b, x)) for x in (first, second))
    return (low | (high << 16)).as_float().value


def instruction(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    """vdpbf16ps."""
    count = llvm.lanes(total)
    factors = (b.bitcast(pairs, ir.VectorType(_BFloat(), 2 * count)) for pairs in (x, y))
    return llvm.call(b, f"llvm.x86.avx512bf16.dpbf16ps.{32 * count}", total.type, total, *factors)


def strong_instruction(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    """A zero factor wins, and so does a subnormal one, which the instruction takes for zero."""
    own, other = (Number(b, b.bitcast(pairs, ir.VectorType(half.I16, 2 * llvm.lanes(x)))) for pairs in (x, y))
    counts = ((own & 0x7F80) > 0) & ((other & 0x7F80) > 0)
    left, right = (b.bitcast(where(counts, factor, 0).value, x.type) for factor in (own, other))
    return instruction(b, left, right, total)

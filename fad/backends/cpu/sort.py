"""The CPU's stable argsort: by counting for short rows, and a radix sort for long ones.

Both work on unsigned keys whose order is that of the elements, and neither branches on the data.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu.forms import form
from fad.backends.llvm import I64, counted, i64
from fad.loops.statements import Call
from fad.ops.sort import Argsort

# Up to this length, comparing all pairs is faster than clearing and summing the radix sort's counters.
_SHORT_ROW = 64

# From this length on, fewer passes with more counters are faster for 64-bit keys.
_LONG_ROW = 4096


@form.register
def emit(op: Argsort, builder: ir.IRBuilder, call: Call, pointers: Sequence[ir.Value]) -> None:
    """Sorts one row. The outputs are its n positions and a workspace of 3n, both contiguous."""
    (row,) = call.inputs
    (n,), (stride,), dtype = row.shape, row.strides, row.buffer.dtype
    sort = functools.partial(_sort, dtype, n, stride)
    llvm.call_shared(builder, ("argsort", dtype, n, stride), llvm.VOID, sort, *pointers)


def _sort(
    dtype: np.dtype, n: int, stride: int, b: ir.IRBuilder, row: ir.Value, order: ir.Value, keys: ir.Value
) -> None:
    with counted(b, i64(0), i64(n)) as i:
        x = b.load(b.gep(row, [b.mul(i, i64(stride))]), align=1)
        b.store(b.zext(ordered_bits(b, x, dtype), I64), b.gep(keys, [i]))
        b.store(i, b.gep(order, [i]))
    if n <= _SHORT_ROW:
        _count_ranks(b, n, keys, order)
    else:
        _radix_sort(b, n, 8 * dtype.itemsize, keys, order)


def ordered_bits(b: ir.IRBuilder, x: ir.Value, dtype: np.dtype) -> ir.Value:
    """The key of a number, or those of a vector, in words as wide as the dtype."""
    width = 8 * dtype.itemsize
    word = llvm.widened(ir.IntType(width), llvm.lanes(x))
    sign, ones, zero = (llvm.constant(word, bits) for bits in (-(1 << width - 1), -1, 0))
    if dtype.kind == "f":
        bits = b.bitcast(b.fadd(x, llvm.constant(x.type, 0.0)), word)  # the sum makes -0.0 equal to 0.0
        ordered = b.xor(bits, b.select(b.icmp_signed("<", bits, zero), ones, sign))
        return b.select(b.fcmp_unordered("uno", x, x), ones, ordered)
    return b.xor(x, sign) if dtype.kind == "i" else x


def _add_to(b: ir.IRBuilder, slot: ir.Value, amount: ir.Value) -> ir.Value:
    """Gives what the slot held before."""
    before = b.load(slot)
    b.store(b.add(before, amount), slot)
    return before


def _count_ranks(b: ir.IRBuilder, n: int, keys: ir.Value, order: ir.Value) -> None:
    rank = llvm.stack_slot(b, I64)
    with counted(b, i64(0), i64(n)) as i:
        own = b.load(b.gep(keys, [i]))
        b.store(i64(0), rank)
        for start, stop, comparison in ((i64(0), i, "<="), (i, i64(n), "<")):
            with counted(b, start, stop) as j:
                _add_to(b, rank, b.zext(b.icmp_unsigned(comparison, b.load(b.gep(keys, [j])), own), I64))
        b.store(i, b.gep(order, [b.load(rank)]))


def _radix_sort(b: ir.IRBuilder, n: int, bits: int, keys: ir.Value, order: ir.Value) -> None:
    """Least significant digit first. The passes go to the spare arrays and back, so they come in pairs."""
    width = 11 if bits == 64 and n >= _LONG_ROW else 8
    counters, total = llvm.stack_slot(b, I64, 1 << width), llvm.stack_slot(b, I64)
    home, spare = (keys, order), (b.gep(keys, [i64(n)]), b.gep(keys, [i64(2 * n)]))

    def distribute(shift: ir.Value, source: Sequence[ir.Value], target: Sequence[ir.Value]) -> None:
        def counter(i: ir.Value) -> ir.Value:
            digit = b.and_(b.lshr(b.load(b.gep(source[0], [i])), shift), i64((1 << width) - 1))
            return b.gep(counters, [digit])

        with counted(b, i64(0), i64(1 << width)) as digit:
            b.store(i64(0), b.gep(counters, [digit]))
        with counted(b, i64(0), i64(n)) as i:
            _add_to(b, counter(i), i64(1))
        b.store(i64(0), total)
        with counted(b, i64(0), i64(1 << width)) as digit:
            slot = b.gep(counters, [digit])
            b.store(_add_to(b, total, b.load(slot)), slot)
        with counted(b, i64(0), i64(n)) as i:
            place = _add_to(b, counter(i), i64(1))
            for old, new in zip(source, target, strict=True):
                b.store(b.load(b.gep(old, [i])), b.gep(new, [place]))

    with counted(b, i64(0), i64(bits), 2 * width) as shift:
        distribute(shift, home, spare)
        distribute(b.add(shift, i64(width)), spare, home)

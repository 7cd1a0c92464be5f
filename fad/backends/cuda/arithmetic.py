"""A GPU's own operations in NVVM IR, which is LLVM 7's dialect with libdevice for a C library."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from fad.backends import llvm
from fad.backends.llvm import I8, I32, I64
from fad.backends.llvm.arithmetic import operate, sum_of_products
from fad.ops.library import Library
from fad.schedule.gpu.special import IN_LIBDEVICE

_LIBDEVICE_NAMES = {"absolute": "fabs", "power": "pow"}
_REGISTERS = {llvm.F32: "f", llvm.F64: "d", I32: "r", I64: "l"}  # their letters in inline PTX
GLOBAL, SHARED = 1, 3  # address spaces


def maths(b: ir.IRBuilder, name: str, *x: ir.Value) -> ir.Value:
    if name == "strong_dot":
        return sum_of_products(b, "strong_multiply", *x)
    kind = x[-1].type
    if name == "negative":
        return b.fsub(kind(-0.0), x[0])
    if op := Library.named(name):
        orders = [b.fptosi(order, I32) for order in x[:-1]]
        return llvm.call(b, f"__nv_{IN_LIBDEVICE[op.function]}", kind, *orders, x[-1])
    return llvm.call(b, f"__nv_{_LIBDEVICE_NAMES.get(name, name)}{'f' * (kind == llvm.F32)}", kind, *x)


def _bits(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    if isinstance(x.type, ir.IntType):
        return x
    return b.bitcast(x, I32 if x.type == llvm.F32 else I64)


def pin(b: ir.IRBuilder, values: Sequence[ir.Value]) -> None:
    """Keeps the compiler from computing these any later than here. It costs no instruction."""
    for value in values:
        if value.type in _REGISTERS:
            b.asm(
                ir.FunctionType(llvm.VOID, [value.type]),
                "",
                _REGISTERS[value.type],
                [value],
                side_effect=True,
            )


def prefetch(b: ir.IRBuilder, place: ir.Value) -> None:
    b.asm(
        ir.FunctionType(llvm.VOID, [I64]),
        "prefetch.L2 [$0];",
        "l",
        [b.ptrtoint(place, I64)],
        side_effect=True,
    )


def shuffled(b: ir.IRBuilder, x: ir.Value, members: ir.Value, distance: int) -> ir.Value:
    """`x` of the thread whose number in the warp differs from this one's in the bit `distance`."""
    word = lambda w: llvm.call(b, "llvm.nvvm.shfl.sync.bfly.i32", I32, members, w, I32(distance), I32(31))
    bits = _bits(b, x)
    if bits.type.width == 64:
        low, high = (b.zext(word(b.trunc(part, I32)), I64) for part in (bits, b.lshr(bits, I64(32))))
        return b.bitcast(b.or_(low, b.shl(high, I64(32))), x.type)
    return b.bitcast(b.trunc(word(b.zext(bits, I32)), bits.type), x.type)


def accumulate_atomically(
    b: ir.IRBuilder, combine: str, dtype: np.dtype, place: ir.Value, x: ir.Value
) -> None:
    if combine == "add" and dtype.kind == "f" and dtype.itemsize >= 4:
        name = f"f{8 * dtype.itemsize}"
        llvm.call(b, f"llvm.nvvm.atomic.load.add.{name}.p0{name}", x.type, place, x)
    elif combine != "multiply" and dtype.kind in "iu" and dtype.itemsize >= 4:
        operation = "add" if combine == "add" else "u" * (dtype.kind == "u") + combine[:3]
        b.atomic_rmw(operation, place, x, "monotonic")
    elif dtype.kind == "b":
        updated = lambda old: operate(b, combine, dtype, b.icmp_unsigned("!=", old, I8(0)), x)
        _compare_and_swap(b, place, dtype.itemsize, lambda old: b.zext(updated(old), I8))
    else:
        _compare_and_swap(b, place, dtype.itemsize, lambda old: operate(b, combine, dtype, old, x))


def _compare_and_swap(
    b: ir.IRBuilder, place: ir.Value, itemsize: int, update: Callable[[ir.Value], ir.Value]
) -> None:
    """An element narrower than 32 bits is swapped together with its neighbours in the word."""
    word, own = (I64 if itemsize == 8 else I32), ir.IntType(8 * itemsize)
    offset = b.and_(b.ptrtoint(place, I64), I64(3))
    address = b.bitcast(b.gep(b.bitcast(place, llvm.BYTES), [b.sub(I64(0), offset)]), word.as_pointer())
    shift, seen = b.trunc(b.mul(offset, I64(8)), word), llvm.stack_slot(b, word)
    b.store(b.load(address), seen)
    attempt, done = b.append_basic_block("attempt"), b.append_basic_block("swapped")
    b.branch(attempt)
    b.position_at_end(attempt)
    before = b.load(seen)
    old = b.trunc(b.lshr(before, shift), own)
    change = b.xor(old, _bits(b, update(b.bitcast(old, place.type.pointee))))
    outcome = b.cmpxchg(
        address, before, b.xor(before, b.shl(b.zext(change, word), shift)), "monotonic", "monotonic"
    )
    b.store(b.extract_value(outcome, 0), seen)
    b.cbranch(b.extract_value(outcome, 1), done, attempt)
    b.position_at_end(done)

"""The CPU's top-k: one pass over a row, with a heap of the best so far. Most vectors of a row never touch it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu.forms import form
from fad.backends.cpu.sort import ordered_bits
from fad.backends.llvm import I64, counted, i64
from fad.loops.statements import Call
from fad.ops.sort import Extremes

_LANES = 16


@form.register
def emit(op: Extremes, builder: ir.IRBuilder, call: Call, pointers: Sequence[ir.Value]) -> None:
    """The outputs are the positions and a workspace of twice as many, both contiguous."""
    (row,) = call.inputs
    key = op, row.buffer.dtype, row.shape[0], row.strides[0]
    llvm.call_shared(builder, ("extremes", *key), llvm.VOID, functools.partial(_select, *key), *pointers)


class _Heap:
    """Entries are a key above the turn at which it was met, so that one comparison also settles ties."""

    def __init__(self, b: ir.IRBuilder, memory: ir.Value, entry: ir.IntType) -> None:
        self._b, self._memory = b, b.bitcast(memory, entry.as_pointer())

    def __getitem__(self, i: ir.Value) -> ir.Value:
        return self._b.load(self._b.gep(self._memory, [i]), align=8)

    def __setitem__(self, i: ir.Value, entry: ir.Value) -> None:
        self._b.store(entry, self._b.gep(self._memory, [i]), align=8)

    def replace_greatest(self, entry: ir.Value, size: ir.Value) -> None:
        b, hole = self._b, llvm.stack_slot(self._b, I64)
        test, compare, descend, done = map(b.append_basic_block, ("test", "compare", "descend", "done"))
        b.store(i64(0), hole)
        b.branch(test)
        b.position_at_end(test)
        left = b.add(b.shl(b.load(hole), i64(1)), i64(1))
        b.cbranch(b.icmp_signed("<", left, size), compare, done)
        b.position_at_end(compare)
        right = b.add(left, b.zext(b.icmp_signed("<", b.add(left, i64(1)), size), I64))
        child = b.add(left, b.zext(b.icmp_unsigned("<", self[left], self[right]), I64))
        b.cbranch(b.icmp_unsigned("<", entry, self[child]), descend, done)
        b.position_at_end(descend)
        self[b.load(hole)] = self[child]
        b.store(child, hole)
        b.branch(test)
        b.position_at_end(done)
        self[b.load(hole)] = entry


def _select(
    op: Extremes,
    dtype: np.dtype,
    n: int,
    stride: int,
    b: ir.IRBuilder,
    row: ir.Value,
    order: ir.Value,
    workspace: ir.Value,
) -> None:
    """The greatest elements are found as the least of the row, reversed and with inverted keys."""
    entry = ir.IntType(64 if dtype.itemsize <= 4 and n < 2**31 else 128)
    heap, half, count = _Heap(b, workspace, entry), entry(entry.width // 2), i64(op.count)
    place = lambda turn, length=n: b.sub(i64(length - 1), turn) if op.from_end else turn
    address = lambda turn: b.gep(row, [b.mul(place(turn), i64(stride))])

    def keys(x: ir.Value) -> ir.Value:
        return b.not_(ordered_bits(b, x, dtype)) if op.from_end else ordered_bits(b, x, dtype)

    def offer(start: ir.Value, stop: ir.Value) -> None:
        with counted(b, start, stop) as turn:
            own = b.or_(b.shl(b.zext(keys(b.load(address(turn), align=1)), entry), half), b.zext(turn, entry))
            with b.if_then(b.icmp_unsigned("<", own, heap[i64(0)]), likely=False):
                heap.replace_greatest(own, count)

    with counted(b, i64(0), count) as i:
        heap[i] = entry(-1)
    first = n - (n - op.count) // _LANES * _LANES if stride == 1 else n
    offer(i64(0), i64(first))
    with counted(b, i64(first), i64(n), _LANES) as turn:
        lowest = address(b.add(turn, i64(_LANES - 1)) if op.from_end else turn)
        vector = llvm.widened(llvm.memory_type(dtype), _LANES)
        own = keys(b.load(b.bitcast(lowest, vector.as_pointer()), align=1))
        worst = llvm.splat(b, b.trunc(b.lshr(heap[i64(0)], half), own.type.element), _LANES)
        better = b.bitcast(b.icmp_unsigned("<", own, worst), ir.IntType(_LANES))
        with b.if_then(b.icmp_unsigned("!=", better, better.type(0)), likely=False):
            offer(turn, b.add(turn, i64(_LANES)))
    with counted(b, i64(0), count) as i:
        size = b.sub(i64(op.count - 1), i)
        turn = b.trunc(b.and_(heap[i64(0)], entry((1 << entry.width // 2) - 1)), I64)
        b.store(place(turn), b.gep(order, [place(size, op.count)]))
        heap.replace_greatest(heap[size], size)

"""Strided matrices in generated code, and the loops and partial vectors that walk them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

from fad.backends.cpu import jit, llvm
from fad.backends.cpu.zero_wins import has_non_finite

Index: TypeAlias = ir.Value | int


def index(value: Index) -> ir.Value:
    return llvm.i64(value) if isinstance(value, int) else value


@dataclass(frozen=True)
class Matrix:
    builder: ir.IRBuilder
    pointer: ir.Value
    strides: tuple[int, int]

    def address(self, row: Index, column: Index) -> ir.Value:
        b, pointer, fixed = self.builder, self.pointer, 0
        for position, stride in zip((row, column), self.strides, strict=True):
            if isinstance(position, int):
                fixed += position * stride
            else:
                pointer = b.gep(pointer, [b.mul(position, llvm.i64(stride))])
        return b.gep(pointer, [llvm.i64(fixed)]) if fixed else pointer

    def at(self, row: Index, column: Index) -> Matrix:
        """The matrix whose first element is this one's [row, column]."""
        return Matrix(self.builder, self.address(row, column), self.strides)

    def pinned(self, row: Index, column: Index) -> Matrix:
        """As `at`, but LLVM cannot see how the address moves, so each element is a register plus a constant.

        Left to search for the best addressing of a tile's many elements, LLVM compiles far more slowly.
        """
        pointer = self.address(row, column)
        hidden = self.builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)
        return Matrix(self.builder, hidden, self.strides)


def minimum(b: ir.IRBuilder, x: Index, y: Index) -> ir.Value:
    return llvm.intrinsic(b, "smin", index(x), index(y))


@contextlib.contextmanager
def loop(b: ir.IRBuilder, stop: Index, step: int = 1) -> Iterator[Index]:
    """`range(0, stop, step)`, with no loop where that is known to be one pass."""
    if isinstance(stop, int) and 0 < stop <= step:
        yield 0
    else:
        with llvm.counted(b, llvm.i64(0), index(stop), step) as position:
            yield position


@contextlib.contextmanager
def blocks(b: ir.IRBuilder, size: int, step: int) -> Iterator[tuple[Index, Index]]:
    """The start and length of each block. The last may be short."""
    with loop(b, size, step) as start:
        if size <= step or size % step == 0:
            yield start, min(size, step)
        else:
            yield start, minimum(b, step, b.sub(llvm.i64(size), start))


@contextlib.contextmanager
def overlapping(b: ir.IRBuilder, size: Index, step: int) -> Iterator[tuple[Index, Index]]:
    """The start of each tile of exactly `step`, and how much of it the previous tile has covered.

    Moving the last tile back to fit repeats a little work, but needs no code for a smaller tile.
    """
    with loop(b, size, step) as position:
        if isinstance(size, int) and size % step == 0:
            yield position, 0
        else:
            start = minimum(b, position, b.sub(index(size), llvm.i64(step)))
            yield start, b.sub(position, start)


def first_lanes(count: int, lanes: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(llvm.I1, lanes), [int(lane < count) for lane in range(lanes)])


def load_first(b: ir.IRBuilder, pointer: ir.Value, count: int, lanes: int) -> ir.Value:
    """A vector that is zero beyond its first `count` lanes."""
    return llvm.load_vector(b, pointer, lanes, first_lanes(count, lanes) if count < lanes else None)


def store_first(b: ir.IRBuilder, vector: ir.Value, pointer: ir.Value, count: int) -> None:
    lanes = llvm.lanes(vector)
    if count >= lanes:
        llvm.store_vector(b, vector, pointer)
    elif jit.target().vector_bytes == 64:
        llvm.store_vector(b, vector, pointer, first_lanes(count, lanes))
    else:  # LLVM splits this into plain stores; AVX2's masked store is very slow on AMD
        llvm.store_vector(b, llvm.shuffle(b, vector, None, range(count)), pointer)


def any_non_finite(matrix: Matrix, shape: tuple[int, int]) -> ir.Value:
    """Whether it holds an inf or a NaN, or its sum overflows."""
    b, (rows, columns) = matrix.builder, shape
    if matrix.strides[1] != 1:
        matrix, rows, columns = Matrix(b, matrix.pointer, matrix.strides[::-1]), columns, rows
    lanes = 32 if matrix.strides[1] == 1 else 1
    total = llvm.stack_slot(b, ir.VectorType(matrix.pointer.type.pointee, lanes))
    b.store(ir.Constant(total.type.pointee, None), total)
    with loop(b, rows) as i:
        add = lambda j, count: b.store(
            b.fadd(b.load(total), load_first(b, matrix.address(i, j), count, lanes)), total
        )
        with loop(b, columns - columns % lanes, lanes) as j:
            add(j, lanes)
        if columns % lanes:
            add(columns - columns % lanes, columns % lanes)
    return has_non_finite(b, b.load(total))

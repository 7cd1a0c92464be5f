"""Copies a block of a matrix product's second operand into the order in which the tiles read it."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu import simd
from fad.backends.cpu.gemm.matrix import Matrix, load_first
from fad.backends.cpu.gemm.plan import OuterPlan
from fad.backends.llvm.number import Index, least, span


def pack(plan: OuterPlan, source: Matrix, panels: Matrix, depth: Index, width: Index, columns: int) -> None:
    """Packs `depth` rows of the panels that start before column `width`, each of `columns` columns.

    The panel that starts at column j begins at `panels[j, 0]`, and its rows are `plan.columns` apart.
    """
    b, p, lanes = source.builder, plan.product, plan.lanes
    if p.b_rows_are_dense:
        for k in span(b, 0, depth):
            for j in span(b, 0, width, plan.columns):
                row, out = source.pinned(k, j), panel(plan, panels, j).pinned(k, 0)
                for start in range(0, columns, lanes):
                    vector = load_first(b, row.address(0, start), columns - start, lanes)
                    simd.store_vector(b, vector, out.address(0, start))
        return
    for j in span(b, 0, width, plan.columns):
        whole, rest = columns - columns % lanes, columns % lanes
        strips, out = source.at(0, j), panel(plan, panels, j)
        for first in span(b, 0, whole, lanes):
            _pack_strip(plan, strips.at(0, first), out.at(0, first), depth, lanes)
        if rest:
            _pack_strip(plan, strips.at(0, whole), out.at(0, whole), depth, rest)


def panel(plan: OuterPlan, panels: Matrix, column: Index) -> Matrix:
    return Matrix(panels.builder, panels.address(column, 0), (plan.columns, 1))


def _pack_strip(plan: OuterPlan, source: Matrix, out: Matrix, depth: Index, columns: int) -> None:
    """Gathers `columns` strided columns into one vector a row, padded with zeros."""
    b, p = source.builder, plan.product
    group = 16 // p.dtype.itemsize
    if source.strides[0] != 1 or 0 < p.k % plan.depth < group or p.k < group:
        for k in span(b, 0, depth):
            row, vector = (
                source.pinned(k, 0),
                ir.Constant(ir.VectorType(out.pointer.type.pointee, plan.lanes), None),
            )
            for j in range(columns):
                vector = b.insert_element(vector, b.load(row.address(0, j)), llvm.I32(j))
            simd.store_vector(b, vector, out.address(k, 0))
        return
    # Loads put each 16 bytes in its place, which leaves only the cheap shuffles within 16 bytes.
    for k in span(b, 0, depth, group):
        if p.k % group:  # the last group moves back to fit: every block is at least one group deep
            k = least(b, k, depth - group)
        rows, targets = source.pinned(k, 0), out.pinned(k, 0)
        pieces = [simd.load_vector(b, rows.address(0, j), group) for j in range(columns)]
        pieces += [ir.Constant(pieces[0].type, None)] * (plan.lanes - columns)
        vectors = [_concatenate(b, pieces[j::group]) for j in range(group)]
        for i, vector in enumerate(_transpose_groups(b, vectors)):
            simd.store_vector(b, vector, targets.address(i, 0))


def _concatenate(b: ir.IRBuilder, pieces: Sequence[ir.Value]) -> ir.Value:
    if len(pieces) == 1:
        return pieces[0]
    half = len(pieces) // 2
    low, high = _concatenate(b, pieces[:half]), _concatenate(b, pieces[half:])
    return llvm.shuffle(b, low, high, range(2 * llvm.lanes(low)))


def _transpose_groups(b: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Takes n vectors as n x n squares side by side, and transposes each by repeated interleaving."""
    n, lanes = len(vectors), llvm.lanes(vectors[0])
    low = [lane - lane % n + lane % n // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [pick + n // 2 for pick in low]
    for _ in range(n.bit_length() - 1):
        pairs = zip(vectors[: n // 2], vectors[n // 2 :], strict=True)
        vectors = [llvm.shuffle(b, x, y, picks) for x, y in pairs for picks in (low, high)]
    return vectors

"""Copies and transposes matrices, by vectors that have one lane in each of several runs of memory.

Each 16 bytes are moved straight to their place, which leaves only the cheap shuffles within 16 bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu import jit
from fad.backends.cpu.gemm.matrix import Matrix, load_first, store_first
from fad.backends.llvm.number import Index, least, span, strips


def group_size(element: ir.Type) -> int:
    """How many fit 16 bytes."""
    return 4 if element == llvm.F32 else 2


def copy(
    source: Matrix,
    target: Matrix,
    shape: tuple[Index, Index],
    totals: tuple[int, int] | None = None,
    adds: ir.Value | None = None,
    pads: bool = False,
) -> None:
    """Between matrices that are each dense along some axis. A shape that varies is a block of `totals`.

    If it `pads`, the target has room for whole vectors, and gets zeros there.
    """
    b, (rows, columns), (all_rows, all_columns) = source.builder, shape, totals or shape
    assert isinstance(all_rows, int) and isinstance(all_columns, int)
    if target.strides[1] != 1:
        copy(source.transposed, target.transposed, (columns, rows), (all_columns, all_rows), adds, pads)
        return
    group = group_size(source.pointer.type.pointee)
    widest = group * jit.target().vector_bytes // 16
    lanes = widest if pads else min(max(1 << (all_columns - 1).bit_length(), group), widest)

    def write(vectors: list[ir.Value], out: Matrix, count: int) -> None:
        places = [out.address(i, 0) for i in range(len(vectors))]
        if adds is not None:
            pairs = list(zip(places, vectors, strict=True))
            plus_old = lambda: [b.fadd(load_first(b, place, count, lanes), vector) for place, vector in pairs]
            vectors = llvm.replaced_if(b, adds, vectors, plus_old, likely=None)
        for place, vector in zip(places, vectors, strict=True):
            store_first(b, vector, place, lanes if pads else count)

    if source.strides[1] == 1:
        for i in span(b, 0, rows):
            for j, count in strips(b, columns, lanes, all_columns):
                write([load_first(b, source.address(i, j), count, lanes)], target.at(i, j), count)
        return
    # The larger matrix is walked along its runs.
    band = 4 * group if abs(target.strides[0]) > abs(source.strides[1]) else all_rows
    for top in span(b, 0, rows, band) if band < all_rows else [0]:
        height = least(b, band, rows - top) if band < all_rows else rows
        for j, count in strips(b, columns, lanes, all_columns):
            for i, length in strips(b, height, group, all_rows):
                corner = source.pinned(top + i, j)
                vectors = load_across(b, [corner.address(0, run) for run in range(count)], length, lanes)
                write(vectors, target.pinned(top + i, j), count)


def load_across(b: ir.IRBuilder, runs: Sequence[ir.Value], length: int, lanes: int) -> list[ir.Value]:
    """Vector k holds element k of each run, and then zeros."""
    group = group_size(runs[0].type.pointee)
    found: dict[int, ir.Value] = {}
    for position in range(0, length, group):
        start = max(min(position, length - group), 0)  # the last group moves back to fit
        pieces = [load_first(b, b.gep(run, [llvm.i64(start)]), length - start, group) for run in runs]
        pieces += [ir.Constant(pieces[0].type, None)] * (lanes - len(runs))
        vectors = _transpose_groups(b, [_concatenate(b, pieces[j::group]) for j in range(group)])
        found = dict(enumerate(vectors, start)) | found
    return [found[k] for k in range(length)]


def store_across(b: ir.IRBuilder, vectors: Sequence[ir.Value], runs: Sequence[ir.Value], adds: bool) -> None:
    """The reverse of `load_across`, for one run a lane."""
    group = group_size(runs[0].type.pointee)
    for start in range(0, len(vectors), group):
        own = list(vectors[start : start + group])
        squares = _transpose_groups(b, own + own[:1] * (group - len(own)))
        for lane, run in enumerate(runs):
            first = lane - lane % group
            piece = llvm.shuffle(b, squares[lane % group], None, range(first, first + len(own)))
            place = b.gep(run, [llvm.i64(start)])
            store_first(
                b, b.fadd(load_first(b, place, len(own), len(own)), piece) if adds else piece, place, len(own)
            )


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

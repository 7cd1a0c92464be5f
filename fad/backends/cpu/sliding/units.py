"""The units of a convolution that each chunk works through, and the partial sums of a weight gradient."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from fad.backends.cpu.gemm.matrix import load_first, store_first
from fad.backends.cpu.sliding.writer import Body, Writer, emit_chunks, unravel
from fad.backends.llvm.number import Index, least
from fad.schedule.cpu.division import Division


@dataclass(frozen=True)
class Piece:
    """Some images, or a band of one."""

    first_image: Index
    images: Index
    first_row: Index  # of the results

    @staticmethod
    def numbered(w: Writer, plan: Division, number: Index, band_height: int) -> Piece:
        block, band = unravel(number, plan.pieces // plan.bands, plan.bands)
        first = block * plan.images
        images = least(w.b, plan.images, plan.batch - first) if plan.batch % plan.images else plan.images
        return Piece(first, images, band * band_height)


class Unit(NamedTuple):
    piece: Index
    group: Index
    first: Index  # of the group's target channels
    channels: Index


def emit_units(b: ir.IRBuilder, plan: Division, body: Body, pointers: Sequence[ir.Value]) -> None:
    emit_chunks(b, plan, body, plan.chunks, pointers, plan.threaded)
    if plan.slices > 1:
        emit_chunks(b, (plan, "sum"), functools.partial(_add_slices, plan), 1, pointers[2:])


def _units(w: Writer, plan: Division, chunk: Index, count: int) -> Iterator[Unit]:
    first, units = w.share(count * plan.groups * plan.parts, chunk, plan.chunks)
    for unit in w.range(0, units):
        number, group, part = unravel(first + unit, count, plan.groups, plan.parts)
        yield Unit(number, group, *w.share(plan.targets, part, plan.parts))


def image_units(w: Writer, plan: Division, chunk: Index) -> Iterator[Unit]:
    return _units(w, plan, chunk, plan.pieces)


def weight_slices(
    w: Writer, plan: Division, chunk: Index, result: ir.Value, workspace: ir.Value
) -> Iterator[tuple[Unit, ir.Value]]:
    """Each with the sums to add to: slice 0 has the result, and each other one partial sums of its own."""
    row_size = plan.weights // (plan.groups * plan.targets)
    for unit in _units(w, plan, chunk, plan.slices):
        number = unit.piece
        sums = w.b.select(w.is_inside(number, 1), result, _partial_sums(w, plan, workspace, number - 1))
        sums = w.at(sums, (unit.group * plan.targets + unit.first) * row_size)
        w.clear(sums, unit.channels * row_size * (least(w.b, number, 1) if plan.op.adds else 1))
        yield unit, sums


def pieces_of(w: Writer, plan: Division, unit: Unit) -> Iterator[Index]:
    """Those of one of `weight_slices`."""
    first, count = w.share(plan.pieces, unit.piece, plan.slices)
    for k in w.range(0, count):
        yield first + k


def weight_units(
    w: Writer, plan: Division, chunk: Index, result: ir.Value, workspace: ir.Value
) -> Iterator[tuple[Unit, ir.Value]]:
    """Each piece of each of `weight_slices`."""
    for unit, sums in weight_slices(w, plan, chunk, result, workspace):
        for piece in pieces_of(w, plan, unit):
            yield unit._replace(piece=piece), sums


def _partial_sums(w: Writer, plan: Division, workspace: ir.Value, number: Index) -> ir.Value:
    return w.at(workspace, plan.chunks * plan.chunk_size + number * plan.partial_pitch)


def _add_slices(plan: Division, w: Writer, chunk: Index, slot: Index, pointers: Sequence[ir.Value]) -> None:
    b, (result, workspace) = w.b, pointers
    for number in w.range(0, plan.slices - 1):
        partial = _partial_sums(w, plan, workspace, number)
        for start, count in w.vectors(plan.weights, w.lanes):
            out = w.at(result, start)
            store_first(b, b.fadd(load_first(b, out, count, w.lanes), w.load(partial, start)), out, count)

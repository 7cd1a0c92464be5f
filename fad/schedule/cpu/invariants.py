"""Packs the second operand of a loop's matrix product once before the loop, if no step changes it.

A product of few rows, as in a recurrent net, would otherwise spend much of each step on transposing or gathering it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from fad.loops.exprs import Buffer, Role
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import (
    Block,
    Call,
    Loop,
    Region,
    Routine,
    Statement,
    axes_inside,
    leaves,
    with_blocks,
)
from fad.ops.contract import Matmul
from fad.schedule.sizes import FIRST_CACHE_BYTES, LINE_BYTES, ceil_div

_PANEL_BYTES = 256  # of a row of a panel: as wide as a register tile

_MOST_ROWS = 128  # with more, packing is a small share of the product
_MOST_BYTES = 32 * 2**20  # of all copies for one loop


def is_spread(rows: int, pitch: int) -> bool:
    """Whether tiles gain from a packed copy of rows that are `pitch` bytes apart."""
    return pitch > _PANEL_BYTES and rows * pitch > FIRST_CACHE_BYTES


@dataclass(frozen=True)
class Pack(Routine):
    """Copies a matrix that is dense along one of its axes."""

    label = "pack"


@dataclass(frozen=True)
class _Panels:
    """A matrix in strips of `width` columns, each contiguous and with rows of whole cache lines."""

    source: Region
    width: int
    buffer: Buffer

    @staticmethod
    def of(source: Region) -> _Panels:
        (rows, columns), dtype = source.shape, source.buffer.dtype
        width = columns + -columns % (LINE_BYTES // dtype.itemsize)
        if rows * width * dtype.itemsize > FIRST_CACHE_BYTES:
            width = min(width, _PANEL_BYTES // dtype.itemsize)
        size = ceil_div(columns, width) * rows * width
        return _Panels(source, width, Buffer(size, dtype, "an operand of a loop's products, packed"))

    def each(self, call: Callable[[Region, Index], Call]) -> Iterator[Statement]:
        """Statements that make `call(panel, its first column)` for every panel."""
        (rows, columns), width = self.source.shape, self.width
        count, rest = divmod(columns, width)

        def for_panel(number: Index, size: int) -> Call:
            return call(
                Region(self.buffer, number * (rows * width), (rows, size), (width, 1)), number * width
            )

        if count > 1:
            yield Loop(axis := Axis.fresh(count), (for_panel(Index.of(axis), width),))
        elif count:
            yield for_panel(ZERO, width)
        if rest:
            yield for_panel(Index(count), rest)

    def packing(self) -> Iterator[Statement]:
        return self.each(
            lambda panel, first: Call(
                Pack(), (_columns(self.source, first, panel),), (panel,), 2 * math.prod(panel.shape)
            )
        )

    def in_place_of(self, product: Call) -> Iterator[Statement]:
        return self.each(
            lambda panel, first: dataclasses.replace(
                product,
                inputs=(product.inputs[0], panel),
                outputs=(_columns(product.outputs[0], first, panel),),
                work=product.work * panel.shape[1] // self.source.shape[1],
            )
        )


def _columns(matrix: Region, first: Index, like: Region) -> Region:
    return matrix._replace(
        start=matrix.start + first * matrix.strides[1], shape=(matrix.shape[0], like.shape[1])
    )


def _pays(product: Call) -> bool:
    (a, b), itemsize = product.inputs, product.inputs[1].buffer.dtype.itemsize
    if product.limits or a.shape[0] > _MOST_ROWS or b.shape[1] * itemsize < LINE_BYTES or 1 not in b.strides:
        return False
    return b.strides[1] != 1 or is_spread(b.shape[0], abs(b.strides[0]) * itemsize)


def _is_recurrent(loop: Loop) -> bool:
    """Whether a product's result comes back as its own first operand.

    Any other loop, as over micro-batches, may be there to save memory, and gets no copy of its weights.
    """
    statements = [statement for statement, _ in leaves(loop.body)]

    def feeds_back(product: Call) -> bool:
        reached = set(product.written)
        while (
            more := {b for s in statements if not reached.isdisjoint(s.touched) for b in s.written} - reached
        ):
            reached |= more
        return product.inputs[0].buffer in reached

    return any(isinstance(s, Call) and isinstance(s.routine, Matmul) and feeds_back(s) for s in statements)


def _hoisted(loop: Loop) -> Block:
    packed: dict[Region, _Panels] = {}

    def is_invariant(b: Region, inner: Collection[Axis]) -> bool:
        is_fixed = not b.start.exprs and b.start.axes.isdisjoint(inner) and b.buffer.role is not Role.GROWING
        return is_fixed and b.buffer not in loop.written

    def changed(block: Block, inner: tuple[Axis, ...]) -> Iterator[Statement]:
        for statement in block:
            match statement:
                case _ if statement.is_control:
                    axes = axes_inside(statement, inner)
                    yield with_blocks(statement, [tuple(changed(own, axes)) for own in statement.blocks])
                case Call(Matmul(), (_, b)) if is_invariant(b, inner) and _pays(statement):
                    panels = packed.get(b) or _Panels.of(b)
                    if sum(p.buffer.nbytes for p in (packed | {b: panels}).values()) <= _MOST_BYTES:
                        packed[b] = panels
                    yield from panels.in_place_of(statement) if b in packed else [statement]
                case _:
                    yield statement

    (result,) = changed((loop,), ())
    if not (packed and _is_recurrent(loop)):
        return (loop,)
    return (*(s for panels in packed.values() for s in panels.packing()), result)


def with_packed_invariants(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Loop) and statement.is_control and statement.axis.extent > 1:
            *packing, statement = _hoisted(statement)
            result += packing
        if statement.is_control:
            statement = with_blocks(statement, list(map(with_packed_invariants, statement.blocks)))
        result.append(statement)
    return tuple(result)

"""Runs several iterations of a loop in one pass of the kernel inside it, so that what they update stays in registers."""

from __future__ import annotations

import dataclasses

from fad.loops.exprs import Rewriter
from fad.loops.index import Axis, Index
from fad.loops.statements import Block, Loop, Order, Statement, is_free, rewrite, with_blocks, work
from fad.schedule.dependence import shared_sums
from fad.schedule.vectors import collapsed

_MOST_COPIES = 8  # a longer chain of dependent instructions no longer overlaps with the next vector's
_MOST_WORK = 64  # for one element, in all copies together. A costlier body does not wait for memory
_LEAST_ELEMENTS = 64
_LEAST_TOTAL_WORK = 100_000  # below this the longer compile is not worth it


def jammed(block: Block, order: Order, outer: tuple[Axis, ...] = (), repeats: int = 1) -> Block:
    """Does so for the loops of one order: STEPS before their kernels are cut for threads, and ANY after tiling."""
    result: list[Statement] = []
    for statement in block:
        if not isinstance(statement, Loop):
            inside = [jammed(inner, order, outer, repeats) for inner in statement.blocks]
            result.append(with_blocks(statement, inside))
        elif statement.is_innermost:
            result.append(statement)
        elif statement.order is order and (parts := _jammed_loop(statement, outer, repeats)):
            result += parts
        else:
            body = jammed(statement.body, order, (*outer, statement.axis), repeats * statement.axis.extent)
            result.append(dataclasses.replace(statement, body=body))
    return tuple(result)


def _jammed_loop(loop: Loop, outer: tuple[Axis, ...], repeats: int) -> Block | None:
    if loop.limit or loop.test or loop.private or len(loop.body) > 1 or not isinstance(loop.body[0], Loop):
        return None
    kernel, extent = collapsed(loop.body[0]), loop.axis.extent
    most = min(_MOST_COPIES, _MOST_WORK // max(work(kernel.body), 1), extent)
    if most < 2 or not _revisits(loop, kernel) or repeats * work([loop]) < _LEAST_TOTAL_WORK:
        return None
    copies = min(range(most, most // 2, -1), key=lambda n: extent % n > 0)  # the most that leave no rest
    group, rest = Axis.fresh(extent // copies), Axis.fresh(extent % copies)

    def at(iteration: Index) -> Block:
        return rewrite(kernel.body, Rewriter({loop.axis: iteration}))

    joined = dataclasses.replace(
        kernel, body=tuple(s for k in range(copies) for s in at(Index.of(group) * copies + k))
    )
    if shared_sums(joined, (*outer, group)) is None:  # an iteration reads what another element's has written
        return None
    parts = [Loop(group, (joined,), loop.order)]
    if rest.extent:
        last = dataclasses.replace(kernel, body=at(Index.of(rest) + (extent - rest.extent)))
        parts.append(Loop(rest, (last,), loop.order))
    return tuple(parts)


def _revisits(loop: Loop, kernel: Loop) -> bool:
    """Whether every iteration runs through the same long row of elements, and updates them."""
    is_plain = (is_free(kernel) or kernel.order is Order.LANES) and kernel.is_innermost
    has_own_limit = kernel.limit and (kernel.limit.exprs or loop.axis in kernel.limit.axes)
    if not is_plain or has_own_limit or kernel.axis.extent < _LEAST_ELEMENTS:
        return False
    written = [a.index for a in kernel.accesses if a.writes and a.index]
    return any(loop.stride(index) == 0 and kernel.stride(index) == 1 for index in written)

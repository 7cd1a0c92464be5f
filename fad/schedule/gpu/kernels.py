"""Chooses how a large loop nest is spread over a GPU.

Sums along axes go in two stages, whose shape depends on the program alone, so they give the same
bits on every run. Only sums at positions that the data gives are atomic.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from fad.loops.exprs import Buffer, Rewriter, load
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Loop, Order, Outer, Statement, Store, rewrite, with_blocks, work
from fad.schedule.gpu.loads import MOST_ITERATIONS
from fad.schedule.gpu.nests import (
    Nest,
    Sums,
    apart,
    at_number,
    count,
    fit_registers,
    number,
    only_if,
    over,
    stores,
    sums_of,
    width,
)
from fad.schedule.gpu.statements import BLOCK, WARP, Kernel
from fad.schedule.gpu.teams import ENOUGH_BLOCKS, NARROW_TERMS, Team, start_of
from fad.schedule.sizes import ceil_div

_BUSY = 2**18  # threads that keep a large GPU busy
_COLUMN_THREADS = 2**19  # of a sum's first stage, if each has a partial sum of its own
_MOST_THREADS = 2**22  # where more of them cost next to nothing
MOST_BLOCKS = 2**16  # short blocks keep all multiprocessors at work until the end
_ROW_TERMS = 8  # for each thread of a team, since the work between a row's loops is done by one of them
_LEAST_TERMS = 16  # for each thread of a sum's first stage
_ENOUGH_WORK = 2000  # for such a thread, if fewer terms come to that
_TEAM_WIDTH = 8  # shorter inner loops are left to one thread
_LONG_ROW = 2048  # from here a row takes a whole block
_FEW_ROWS = 64  # too few blocks for a GPU
_OWN_COPY = 64  # the most elements of sums that a single thread keeps copies of
_WORK_PER_COPIED = 64  # operations for each element of such copies, and 8 times that once the GPU is busy
_MOST_COPIED_BYTES = 32 * 1024  # larger copies would leave shared memory
_FEW_TERMS = 4096  # in a stage that is not worth a kernel of its own
_PARTIAL = "partial sums, between the two stages of a reduction"


def _team_size(length: int) -> int:
    if length < _TEAM_WIDTH:
        return 1
    return BLOCK if length >= _LONG_ROW else min(WARP, 1 << (max(length // _ROW_TERMS, 2) - 1).bit_length())


def _kernel(nest: Nest, team: int, outer: Outer, atomic: Iterable[Buffer] = ()) -> Kernel:
    build = lambda blocks: Team(team, count(nest.axes), blocks).kernel(nest, outer, frozenset(atomic))
    kernel = build(MOST_BLOCKS)
    # What does not fit the chip takes scratch memory for every block.
    return build(ENOUGH_BLOCKS) if kernel.spills and kernel.block.extent > ENOUGH_BLOCKS else kernel


def kernels_for(loop: Loop, outer: Outer) -> list[Statement]:
    """The last stages of sums may be left as loops, to share a kernel with the small statements that follow."""
    return _kernels(Nest.of(loop), outer)


def _kernels(nest: Nest, outer: Outer) -> list[Statement]:
    sums = sums_of(nest, outer)
    inner = width(nest.body)
    team = _team_size(inner)
    if not (len(nest.body) > 1 and count(nest.axes) < _FEW_ROWS and inner > 8 * _LONG_ROW):
        if not sums.regular:
            return [_kernel(nest, team, outer, sums.scattered)]
        is_long = sums.common == sums.axes or count(sums.common) >= _LEAST_TERMS * WARP
        if team == 1 and is_long and fit_registers(nest, sums):
            return _reduction(nest, sums, outer)
        rows = nest.keeping(nest.axes[:-1]) if team == 1 and len(nest.axes) > 1 else nest
        if found := _with_copies(rows, outer):
            return found
    if len(nest.body) == 1:
        return [_kernel(nest, team, outer, [*sums.regular, *sums.scattered])]
    return [kernel for part in apart(nest) for kernel in _kernels(part, outer)]


def _reduction(nest: Nest, sums: Sums, outer: Outer) -> list[Statement]:
    """Row, column and whole sums. Threads lie along the last axis, whether it is summed over or kept."""
    kept = [axis for axis in nest.axes if axis not in sums.common]
    summed = [axis for axis in nest.axes if axis in sums.common]
    terms = count(summed)
    team = _team_size(terms) if nest.axes[-1] in summed else 1
    threads = _MOST_THREADS if team == BLOCK else _COLUMN_THREADS
    each = min(_LEAST_TERMS, ceil_div(_ENOUGH_WORK, work(nest.body)))
    each = max(each, 2 // team)  # or the next stage would have as many terms
    chunks = min(threads // (count(kept) * team), terms // (each * team))
    length = min(ceil_div(terms, max(chunks, 1)), NARROW_TERMS * team)
    length += -length % (team * min(each, MOST_ITERATIONS))  # whole groups of early loads
    if length >= terms and sums.common == sums.axes:
        return [_kernel(nest.keeping(kept), team, outer, sums.scattered)]

    chunk, step = Axis.fresh(ceil_div(terms, length)), Axis.fresh(length)
    points = (*kept, chunk) if team > 1 else (chunk, *kept)
    totals: dict[Buffer, Store] = {}  # what one point has summed, and the store that the sum stands for

    def partial(statement: Statement) -> Statement:
        if not (isinstance(statement, Store) and statement.buffer in sums.regular):
            return with_blocks(statement, [[partial(s) for s in block] for block in statement.blocks])
        total = Buffer(1, statement.value.dtype, "the sum of a chunk", statement.source)
        totals[total] = statement
        return dataclasses.replace(statement, buffer=total, index=ZERO, guarded=False)

    first = Index.of(chunk) * length
    body = rewrite(map(partial, nest.tested), Rewriter(at_number(summed, first + Index.of(step))))
    limit = Index(terms) - first if terms % length else None
    # Neighbouring threads write neighbouring partial sums, each just once.
    partials = {total: Buffer(count(points), total.dtype, _PARTIAL, total.source) for total in totals}
    share = (
        *(start_of(total, ZERO, store.combine or "") for total, store in totals.items()),
        Loop(step, body, limit=limit, private=nest.private),
        *(Store(partials[total], number(points), load(total, ZERO)) for total in totals),
    )
    ends = [
        dataclasses.replace(store, value=load(partials[total], number(points)), when=None)
        for total, store in totals.items()
    ]
    kernel = _kernel(Nest(points, share, tuple(totals)), team, outer, sums.scattered)
    return [
        kernel,
        *_later_stages(Nest(tuple(kept), tuple(ends), (), nest.tests_without(summed)), chunk, sums, outer),
    ]


def _later_stages(ends: Nest, chunk: Axis, sums: Sums, outer: Outer) -> list[Statement]:
    """A sum that also runs along kept axes, as a loss does beside its gradient, goes along the chunks with the others."""
    kept = ends.axes
    starts: list[Statement] = []
    adding: list[Statement] = []
    last: list[Statement] = []
    for end in stores(ends.body):
        if sums.regular[end.buffer] != sums.common:
            buffer = Buffer(count(kept), end.value.dtype, _PARTIAL, end.source)
            starts.append(start_of(buffer, number(kept), end.combine or ""))
            last += dataclasses.replace(
                ends, body=(dataclasses.replace(end, value=load(buffer, number(kept))),)
            ).loops
            end = dataclasses.replace(end, buffer=buffer, index=number(kept), guarded=False)
        adding.append(end)
    body = (*starts, Loop(chunk, tuple(adding)))
    return _next_stage(kept, chunk, only_if(ends.tests, body) if kept else body, outer) + last


def _next_stage(kept: Sequence[Axis], chunk: Axis, body: Block, outer: Outer) -> list[Statement]:
    nests = over(kept, body)
    if count(kept) * chunk.extent <= _FEW_TERMS:
        return list(nests)
    return [s for nest in nests for s in (kernels_for(nest, outer) if isinstance(nest, Loop) else [nest])]


def _with_copies(nest: Nest, outer: Outer) -> list[Statement] | None:
    """Each team takes several rows, and adds into its own copy of what all rows add to. None if that costs too much."""
    sums, rows, team = sums_of(nest, outer), count(nest.axes), _team_size(width(nest.body))
    size = sum(buffer.size for buffer in sums.regular)
    if not size:
        return [_kernel(nest, team, outer, sums.scattered)]
    affordable = work(nest.loops) // (_WORK_PER_COPIED * size)
    chunks = min(rows, affordable, max(_BUSY // team, min(_MOST_THREADS // team, affordable // 8)))
    if len(nest.body) > 1 and sum(buffer.nbytes for buffer in sums.regular) > _MOST_COPIED_BYTES:
        return None
    if chunks < min(rows, _FEW_ROWS) or (team == 1 and size > _OWN_COPY):
        return None
    chunk, step = Axis.fresh(chunks), Axis.fresh(ceil_div(rows, chunks))
    copies: dict[Buffer, Buffer] = {}
    starts: list[Statement] = []
    posts: list[Statement] = []
    later: list[Statement] = []
    for buffer in sums.regular:
        adding = [store for store in stores(nest.body) if store.buffer is buffer]
        is_narrow = step.extent <= NARROW_TERMS and all(s.value.dtype != buffer.dtype for s in adding)
        dtype, combine = adding[0].value.dtype if is_narrow else buffer.dtype, adding[0].combine or ""
        own = copies[buffer] = Buffer(buffer.size, dtype, "one team's copy of a sum", buffer.source)
        partial, element = (
            Buffer(buffer.size * chunks, dtype, _PARTIAL, buffer.source),
            Axis.fresh(buffer.size),
        )
        at, place = Index.of(element), number([element, chunk])
        starts += over([element], (start_of(own, at, combine),))
        posts += over([element], (Store(partial, place, load(own, at)),))
        end = Store(buffer, at, load(partial, place), combine, source=adding[0].source)
        later += _next_stage([element], chunk, (Loop(chunk, (end,)),), outer)
    row = Index.of(step) * chunks + Index.of(chunk)
    how = Rewriter(
        at_number(nest.axes, row), relocate=lambda buffer, index: (copies.get(buffer, buffer), index)
    )
    limit = (Index(rows + chunks - 1) - Index.of(chunk)) // chunks if rows % chunks else None
    steps = Loop(step, rewrite(nest.tested, how), Order.SERIAL, limit, private=nest.private)
    share = Nest((chunk,), (*starts, steps, *posts), tuple(copies.values()))
    later.sort(key=lambda stage: not isinstance(stage, Kernel))  # so that the loops stand together
    return [_kernel(share, team, outer, sums.scattered), *later]

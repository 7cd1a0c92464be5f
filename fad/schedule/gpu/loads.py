"""Lets a thread ask for the elements of several iterations before it computes with any of them.

A GPU reaches its memory's bandwidth only with some tens of kilobytes on their way to each multiprocessor,
which is several elements for each thread. NVIDIA's compilers do not move a load past the branches
inside a division or a library function.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection

from fad.loops.exprs import Buffer, Expr, Load, load
from fad.loops.statements import Block, If, Loop, Order, Statement, Store, with_blocks, work
from fad.schedule.gpu.statements import Atomic, Barrier, Grouped, Kernel, Prefetch, Strided
from fad.schedule.sizes import ceil_div

LEAST_BYTES = 2**21  # a smaller buffer is soon in the cache, and not worth the longer compile
_BYTES_AHEAD = 64  # for each thread
MOST_ITERATIONS = 8
_MOST_WORK = 1000  # in all iterations of a group


def with_early_loads(block: Block, on_chip: Collection[Buffer] | None = None) -> Block:
    """`on_chip` are the buffers of the kernel around the block, if there is one."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Kernel):
            body = with_early_loads(statement.body, {*statement.local, *statement.shared})
            result.append(dataclasses.replace(statement, body=body))
        elif on_chip is not None and isinstance(statement, Loop) and statement.is_innermost:
            result.append(_grouped(statement, _early_loads(statement, on_chip)))
        else:
            result.append(with_blocks(statement, [with_early_loads(b, on_chip) for b in statement.blocks]))
    return tuple(result) if on_chip is None else (*_prefetches(block, on_chip), *result)


def _prefetches(block: Block, on_chip: Collection[Buffer]) -> list[Prefetch]:
    """Asks at once for what a team's leader reads after a barrier, such as a row's label, or the two waits would add up."""
    later = itertools.dropwhile(lambda statement: not isinstance(statement, Barrier), block)
    stores = (s for led in later if isinstance(led, If) for s in led.yes if isinstance(s, Store))
    loads = dict.fromkeys(x for store in stores for x in store.value.loads)
    return [
        Prefetch(x)
        for x in loads
        if x.buffer.nbytes >= LEAST_BYTES and x.buffer not in on_chip and not (x.guarded or x.index.exprs)
    ]


def _grouped(loop: Loop, early: tuple[Expr, ...]) -> Loop:
    if not early:
        return loop
    trips = ceil_div(loop.axis.extent, loop.step if isinstance(loop, Strided) else 1)
    # Neighbours in one buffer, as of a stencil, come from the same lines of the cache.
    nbytes = sum(buffer.dtype.itemsize for buffer in {b for x in early for b in x.buffers})
    size = min(trips, MOST_ITERATIONS, _BYTES_AHEAD // nbytes, _MOST_WORK // work(loop.body))
    parts = {part.name: getattr(loop, part.name) for part in dataclasses.fields(loop)}
    return Grouped(**parts, size=size, early=early) if size > 1 else loop


def _early_loads(loop: Loop, on_chip: Collection[Buffer]) -> tuple[Expr, ...]:
    """What each iteration reads from the device's memory, and no other iteration can have written."""
    if loop.test is not None:
        return ()
    found: list[Load] = []
    written: set[Buffer] = set()
    stores = [s for s in loop.body if isinstance(s, Store)]
    for store in stores:
        reads = [] if store.when else [x for expr in store.own_exprs() for x in expr.loads]
        is_alone = sum(other.buffer is store.buffer for other in stores) == 1
        adds_in_place = store.combine and not (store.when or store.guarded or isinstance(store, Atomic))
        if adds_in_place and is_alone and loop.stride(store.index):
            reads += load(store.buffer, store.index, trusted=True).loads
        found += [
            x
            for x in reads
            if loop.axis in x.axes
            and x.buffer.nbytes >= LEAST_BYTES
            and x.buffers.isdisjoint(on_chip)
            and x.buffers.isdisjoint(written if loop.order is Order.ANY else loop.written)
        ]
        written.add(store.buffer)
    return tuple(dict.fromkeys(found))

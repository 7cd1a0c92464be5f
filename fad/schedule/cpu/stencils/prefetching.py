"""Spreads the fetching of a chain's next slabs over all of its sweeps.

Only the first and the last sweeps touch the large arrays. They would wait for memory, which would idle during the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fad.loops.arrays import SHORT
from fad.loops.exprs import Buffer
from fad.loops.index import Index, ravel
from fad.loops.statements import Call, Region, Routine
from fad.schedule.cpu.stencils.sweeps import Sweep
from fad.schedule.sizes import LINE_BYTES

_UNCACHED_BYTES = 2**21


@dataclass(frozen=True)
class Prefetch(Routine):
    """Asks the second cache for a stretch of memory, which need not exist."""

    label = "prefetch"


class Stream(NamedTuple):
    """A stretch of each row of a large array, as the sweep that reaches it first goes through it."""

    buffer: Buffer
    start: Index
    strides: tuple[int, ...]
    length: int
    ahead: int  # slabs

    def prefetch(self, slab: Index, row: Sequence[Index]) -> Call:
        """Of what the step after that for a tile's `slab` will touch."""
        start = self.start + ravel([slab + (self.ahead + 1), *row], self.strides[:-1])
        return Call(Prefetch(), (Region(self.buffer, start, (self.length,), (1,)),), (), 0)


def _streams(sweeps: Sequence[Sweep]) -> list[Stream]:
    found: dict[tuple[Buffer, tuple[int, ...]], Stream] = {}
    for sweep, stage in [(each, stage) for each in sweeps for stage in each.stages]:
        for buffer, index, writes, _ in stage.store.accesses:
            if (
                not index
                or index.exprs
                or buffer.nbytes < _UNCACHED_BYTES
                or (writes and not stage.is_result)
            ):
                continue
            strides = tuple(index.stride(axis) or 0 for axis in stage.axes)
            if strides[-1] <= SHORT and min(strides) > 0:
                slabs = round(index.offset / strides[0])
                start = index - ravel(list(map(Index.of, stage.axes)), strides) - slabs * strides[0]
                new = Stream(buffer, start, strides, stage.shape[-1] * strides[-1], sweep.ahead[0] + slabs)
                found[buffer, strides] = max(found.get((buffer, strides), new), new, key=lambda x: x.ahead)
    return list(found.values())


def shares_of(sweeps: Sequence[Sweep]) -> dict[Sweep, list[Stream]]:
    """What each sweep asks for before each of its rows, in proportion to its cost."""
    lines = [
        (stream, at)
        for stream in (_streams(sweeps) if len(sweeps) > 1 else ())
        for at in range(0, stream.length, LINE_BYTES // stream.buffer.dtype.itemsize)
    ]
    costs = [0, *itertools.accumulate(sweep.cost for sweep in sweeps)]
    cuts = itertools.pairwise(len(lines) * cost // costs[-1] for cost in costs)
    shares: dict[Sweep, list[Stream]] = {sweep: [] for sweep in sweeps}
    for sweep, (low, high) in zip(sweeps, cuts, strict=True):
        for stream, group in itertools.groupby(lines[low:high], lambda line: line[0]):
            places = [at for _, at in group]
            shares[sweep].append(
                stream._replace(start=stream.start + places[0], length=places[-1] - places[0] + 1)
            )
    return shares

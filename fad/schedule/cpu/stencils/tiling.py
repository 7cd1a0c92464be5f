"""Sizes the tiles of a chain, and the rings in which its stages keep their last few slabs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fad.loops.exprs import Buffer
from fad.loops.index import row_major
from fad.schedule.cpu.stencils.reads import Reads
from fad.schedule.cpu.stencils.stages import tiled_axes
from fad.schedule.cpu.stencils.sweeps import Sweep, writers
from fad.schedule.sizes import LINE_BYTES, PAGE_BYTES, ceil_div, power_of_two_below
from fad.schedule.threads import THREADED_WORK

_RING_BYTES = 1024 * 1024  # for all rings of a tile, if its margins allow
# How many times as long as the mean margin, which is computed twice, a tile has to be.
_STRIP_MARGINS = 6  # to fit the cache
_BLOCK_MARGINS = 16  # for more threads
_HALF_MARGINS = 4  # for a second thread
_MOST_CHUNKS = 32


class Ring(NamedTuple):
    """The last `depth` slabs that a sweep has stored to a buffer."""

    sweep: Sweep
    line: int  # elements. Each row starts at a cache line
    depth: int = 0
    slack: int = 0  # elements at each end, which the loads that do not count may reach

    @property
    def strides(self) -> tuple[int, ...]:
        """Within a slab."""
        *_, row = shape = self.sweep.shape
        return row_major((*shape[1:-1], row + -row % self.line))

    def slab(self, strip: int) -> int:
        """Slabs of whole pages get a line more, or their rows would compete for the same sets of the cache."""
        shape = self.sweep.shape
        lines = ceil_div(
            (strip + self.sweep.margin(1)) * self.strides[0] if len(shape) > 2 else shape[1], self.line
        )
        return (lines + (lines * LINE_BYTES % PAGE_BYTES == 0)) * self.line

    def size(self, strip: int) -> int:
        return self.depth * self.slab(strip) + 2 * self.slack


def rings_of(sweeps: Sequence[Sweep], reads: Reads) -> dict[Buffer, Ring]:
    """For each buffer that is read outside the sweep that writes it."""
    homes = writers(sweeps)
    rings: dict[Buffer, Ring] = {}
    for sweep, read in [(each, r) for each in sweeps for s in each.stages for r in reads.in_stage(s)]:
        home = homes[read.buffer]
        if home is sweep:
            continue
        ring = rings.get(read.buffer) or Ring(home, LINE_BYTES // read.buffer.dtype.itemsize)
        slack = sum(
            (abs(read.shifts[d]) + max(sweep.shape[d] - home.shape[d], 0)) * ring.strides[d - 1]
            for d in range(len(home.ahead), len(home.shape))
            if read.follows[d]
        )
        depth = home.ahead[0] - sweep.ahead[0] - read.shifts[0] + 1
        rings[read.buffer] = ring._replace(
            depth=max(ring.depth, depth), slack=max(ring.slack, slack + -slack % ring.line)
        )
    return rings


class Tiling(NamedTuple):
    counts: tuple[int, ...]  # along each tiled axis
    lengths: tuple[int, ...]
    chunks: int  # at most, for threads


def tiling_of(sweeps: Sequence[Sweep], rings: Mapping[Buffer, Ring]) -> Tiling:
    axes, costs = tiled_axes(sweeps[0].shape), {sweep: sweep.cost for sweep in sweeps}
    extents = [max(sweep.shape[d] for sweep in sweeps) for d in axes]
    margins = [sum(cost * s.margin(d) for s, cost in costs.items()) / sum(costs.values()) for d in axes]

    def most(d: int, ratio: int) -> int:
        return power_of_two_below(int(extents[d] / max(ratio * margins[d], 1)))

    def ring_bytes(strips: int) -> int:
        return sum(ring.size(ceil_div(extents[-1], strips)) * b.dtype.itemsize for b, ring in rings.items())

    strips = 1
    while len(axes) > 1 and ring_bytes(strips) > _RING_BYTES and strips < most(1, _STRIP_MARGINS):
        strips *= 2
    # Each chunk brings rings of its own into the cache, which should cost no more than one pass over a grid.
    grid_bytes = max((math.prod(r.sweep.shape) * b.dtype.itemsize for b, r in rings.items()), default=0)
    work = sum(cost * math.prod(sweep.shape) for sweep, cost in costs.items())
    affordable = max(grid_bytes // (ring_bytes(strips) + 1), 2)
    chunks = power_of_two_below(min(_MOST_CHUNKS, 2 * work // THREADED_WORK, affordable))
    allowed = max(most(0, _BLOCK_MARGINS), min(most(0, _HALF_MARGINS), 2 // strips))
    blocks = max(min(chunks // strips, allowed), 1)
    lengths = tuple(map(ceil_div, extents, (blocks, strips)))
    return Tiling(tuple(map(ceil_div, extents, lengths)), lengths, chunks)

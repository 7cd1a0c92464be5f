"""Plans a 3 x 3 convolution of many channels by Winograd's F(2 x 2, 3 x 3).

A tile of 2 x 2 results takes 16 products for each pair of channels, where the definition takes 36. Tiles
and filters are transformed into 16 terms each, and the sum over the channels is one matrix product for each term.
Vectors run along the channels, so no lane is lost on a small image.

Larger tiles would save more products. But only at this size is a result computed from no pixel outside its
own window, with factors that are powers of two, so that it is about as accurate as the plain sum.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from fad.schedule.cpu.division import CHUNK_CYCLES, Division, chunk_count
from fad.schedule.sizes import LINE_BYTES, ceil_div, even_block

TERMS = 16

_LEAST_CHANNELS = 32
_LEAST_TILES = {"y": 16, "x": 4, "weight": 4}  # fewer do not pay for transforming the filters
_TILES = 128  # of a piece, for each of which the filters are transformed again
_DEPTH = 128
_PARTIAL_BYTES = 2 * 2**20  # of a weight gradient's partial sums, unless its operands are larger
_REPEATING_PART = 128  # channels that make it worth transforming the sources again


class Side(NamedTuple):
    """One axis, on which result k meets the sources from k - before on."""

    size: int  # of the sources
    results: int
    before: int


class Layout(NamedTuple):
    """Where each array starts in a chunk's workspace. A first cache line says which sources it holds."""

    pixels: int  # [image, row, column, source channel], padded with zeros
    tiles: int  # [term, tile, source channel]
    filters: int  # [term, source channel of a block, channel of a panel]
    sums: int  # [term, tile, channel of a panel]
    results: int  # [image, row, column, channel of a panel]
    end: int


@dataclass(frozen=True)
class Winograd(Division):
    """Target channels are taken a `panel` at a time, and source channels in blocks of `depth`."""

    panel: int = 0  # a back end may narrow it to any number of its vectors

    @property
    def sides(self) -> tuple[Side, Side]:
        rows, columns = (
            Side(s.count, s.size, 2 - s.before) if self.op.gives == "x" else Side(s.size, s.count, s.before)
            for s in (self.op.rows, self.op.columns)
        )
        return rows, columns

    @property
    def down(self) -> int:
        """Tiles of one image in a piece, as is `across`."""
        return ceil_div(ceil_div(self.sides[0].results, 2), self.bands)

    @property
    def across(self) -> int:
        return ceil_div(self.sides[1].results, 2)

    @property
    def tiles(self) -> int:
        return self.images * self.down * self.across

    @property
    def depth(self) -> int:
        return even_block(self.sources, _DEPTH)

    @property
    def pitch(self) -> int:
        """From one pixel's or tile's source channels to the next one's. They are padded to whole blocks."""
        return self.spaced(ceil_div(self.sources, self.depth) * self.depth)

    @property
    def term_pitches(self) -> tuple[int, int, int]:
        """Of the tiles, the filters and the sums."""
        sizes = self.tiles * self.pitch, self.depth * self.panel, self.tiles * self.panel
        return self.spaced(sizes[0]), self.spaced(sizes[1]), self.spaced(sizes[2])

    @property
    def layout(self) -> Layout:
        pixels = self.images * (2 * self.down + 2) * (2 * self.across + 2) * self.pitch
        sizes = [pixels, *(TERMS * pitch for pitch in self.term_pitches), 4 * self.tiles * self.panel]
        return Layout(*itertools.accumulate(sizes, initial=self.lanes))

    @property
    def chunk_size(self) -> int:
        return self.layout.end

    @property
    def pays(self) -> bool:
        slides = self.op.rows, self.op.columns
        return (
            all((s.taps, s.stride, s.dilation) == (3, 1, 1) and min(s.size, s.count) > 1 for s in slides)
            and min(self.sources, self.targets) >= _LEAST_CHANNELS
            and self.batch * self.tiles >= _LEAST_TILES[self.op.gives]
        )

    @property
    def cycles(self) -> float:
        """A rough estimate for one thread. The transforms take about half as long as the products."""
        return 1.5 * self.pieces * self.tiles * self.weights * (TERMS / 9) / (2 * self.lanes)

    def divided(self) -> Winograd:
        """This plan for single whole images, cut for the caches and for threads."""
        if self.tiles > _TILES:
            plan = dataclasses.replace(self, bands=ceil_div(self.down, max(_TILES // self.across, 1)))
        else:
            plan = dataclasses.replace(self, images=even_block(self.batch, _TILES // self.tiles))
        chunks = chunk_count(plan.cycles / CHUNK_CYCLES)
        shares, slices = ceil_div(chunks, self.groups), plan.pieces
        most_parts = self.targets // (2 * self.lanes)
        if self.op.gives == "weight":
            operands = plan.pieces * 4 * plan.tiles * self.groups * (self.sources + self.targets)
            room = max(_PARTIAL_BYTES // LINE_BYTES * self.lanes, operands)
            slices = min(slices, shares, chunk_count(room / self.weights))
            if slices < plan.pieces:  # a workspace remembers just one piece
                most_parts = min(most_parts, max(self.targets // _REPEATING_PART, 2 // slices))
        parts = chunk_count(min(ceil_div(shares, slices), most_parts))
        chunks = min(chunks, slices * parts * self.groups)
        lines = ceil_div(ceil_div(self.targets, parts), self.lanes)
        panel = self.lanes * (1 if lines % 2 or self.targets // parts < 2 * self.lanes else 2)
        slices = slices if self.op.gives == "weight" else 1
        return dataclasses.replace(plan, parts=parts, slices=slices, chunks=chunks, panel=panel)

"""Plans the gradients of a convolution whose y is mostly zeros, as the reverse of a max pooling leaves it.

Only y's other elements are visited. Each meets one patch of x, or of its gradient. With the channels last,
a row of a patch is one run of memory, along which the vectors lie.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from fad.ops.convolution import Slide
from fad.schedule.cpu.division import CHUNK_CYCLES, Division, chunk_count
from fad.schedule.sizes import FIRST_CACHE_BYTES, LINE_BYTES, ceil_div, even_block

TILE_VECTORS = 15  # so that those of a block of channels fit the first-level cache
BLOCK_CHANNELS = 32  # of y: one bit each in a word for each place
WORD_PLACES = 64  # of one channel of y, likewise

_MOST_DENSITY = 1 / 3  # below any mask's, which is only a guess
_MOST_ROWS = 12  # of a patch, each of which takes a register
_MOST_LINES = 6144  # of a padded image or band, for the second-level cache
_PARTIAL_BYTES = 512 * 1024


class Layout(NamedTuple):
    """Where each array starts in a chunk's workspace."""

    pixels: int  # [row, column, channel] of x, padded with zeros
    filters: int  # [channel of y, row of a patch, column, channel of x]
    bits: int  # which elements of y are not zero
    end: int


def _reach(slide: Slide, count: int) -> int:
    return (count - 1) * slide.stride + slide.taps


@dataclass(frozen=True)
class Patches(Division):
    @property
    def channels(self) -> tuple[int, int]:
        """Of a group, in x and in y."""
        return (self.targets, self.sources) if self.op.gives == "x" else (self.sources, self.targets)

    @property
    def _cached(self) -> int:
        """How many elements fit the first-level cache."""
        return FIRST_CACHE_BYTES // LINE_BYTES * self.lanes

    @property
    def band(self) -> int:
        """Rows of y in a piece."""
        return ceil_div(self.op.rows.count, self.bands)

    @property
    def height(self) -> int:
        rows = self.op.rows
        return max(_reach(rows, self.band), rows.before + rows.size if self.bands == 1 else 0)

    @property
    def row_pitch(self) -> int:
        columns = self.op.columns
        return max(_reach(columns, columns.count), columns.before + columns.size) * self.channels[0]

    @property
    def run(self) -> int:
        """The length of a row of a patch."""
        return self.op.columns.taps * self.channels[0]

    @property
    def run_pitch(self) -> int:
        return ceil_div(self.run, self.lanes) * self.lanes

    @property
    def layout(self) -> Layout:
        places, y_channels = self.band * self.op.columns.count, self.channels[1]
        words = (
            places + self.lanes if self.op.gives == "x" else 2 * y_channels * ceil_div(places, WORD_PLACES)
        )
        sizes = (
            self.height * self.row_pitch + self.lanes,
            y_channels * self.op.rows.taps * self.run_pitch,
            words,
        )
        return Layout(*itertools.accumulate(map(self.spaced, sizes), initial=0))

    @property
    def chunk_size(self) -> int:
        return self.layout.end

    @property
    def applies(self) -> bool:
        """Skipping a term is right only where a zero wins."""
        op, slides = self.op, (self.op.rows, self.op.columns)
        return (
            op.gives != "y"
            and op.zero_wins
            and op.density <= _MOST_DENSITY
            and op.rows.taps <= _MOST_ROWS
            and all(slide.dilation == 1 and slide.before >= 0 for slide in slides)
        )

    @property
    def fits(self) -> bool:
        return self.layout.filters <= _MOST_LINES * self.lanes

    @property
    def cycles(self) -> float:
        """A rough estimate for one thread, to compare plans by."""
        (x_channels, y_channels), taps = self.channels, self.op.rows.taps
        places, across = self.band * self.op.columns.count, self.run_pitch // self.lanes
        tiles = ceil_div(across, TILE_VECTORS // taps)
        load = 1.0 if self.op.gives == "weight" and x_channels % self.lanes else 0.6  # it straddles two lines
        load *= 2 if self.op.gives == "weight" and self.layout.filters > 2 * self._cached else 1
        piece = self.op.density * places * y_channels * max(across * taps * load + tiles, 4 * tiles)
        piece += self.height * self.row_pitch / min(x_channels, 3) + 2 * places * y_channels / self.lanes
        if self.op.gives == "x":
            piece += places * ceil_div(y_channels, BLOCK_CHANNELS) * (3 * across + 15 * tiles)
        else:
            piece += y_channels * (2 * across * taps + 8 * tiles * ceil_div(places, WORD_PLACES))
        turnings = (
            self.slices if self.op.gives == "weight" else self.chunks if self.groups == 1 else self.pieces
        )
        return self.pieces * self.groups * piece + 1.5 * turnings * self.weights

    def divided(self) -> Patches:
        """This plan for single whole images, cut for the caches and for threads."""
        plan, rows = self, self.op.rows
        if self.op.gives == "weight":
            fitting = (self._cached // self.row_pitch - rows.taps) // rows.stride + 1
            band = even_block(
                rows.count, max(fitting, ceil_div(4 * WORD_PLACES, self.op.columns.count), rows.taps)
            )
            plan = dataclasses.replace(self, bands=ceil_div(rows.count, band))
        chunks = chunk_count(min(plan.cycles / CHUNK_CYCLES, plan.pieces * self.groups))
        if self.op.gives == "x":
            return dataclasses.replace(plan, chunks=chunks)
        room = max(_PARTIAL_BYTES // LINE_BYTES * self.lanes / self.weights, 2)
        slices = chunk_count(min(ceil_div(chunks, self.groups), plan.pieces, room))
        return dataclasses.replace(plan, slices=slices, chunks=min(chunks, slices * self.groups))

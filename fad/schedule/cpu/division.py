"""What every plan of a convolution says: how its work is divided into units, and those among threads."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from fad.loops.statements import Routine
from fad.ops.convolution import Convolution
from fad.schedule.sizes import ceil_div, power_of_two_below

CHUNK_CYCLES = 75_000
_MOST_CHUNKS = 16


def chunk_count(wanted: float) -> int:
    return power_of_two_below(int(min(wanted, _MOST_CHUNKS)))


@dataclass(frozen=True)
class Division(Routine):
    """A unit of work is `images` images or one of an image's `bands`, for one group and one of `parts`."""

    label = Convolution.label
    op: Convolution
    batch: int
    groups: int
    sources: int  # channels of a group that are packed: x's, or y's where x is computed
    targets: int  # channels of a group on the other side
    lanes: int  # elements in a cache line
    _: KW_ONLY
    images: int = 1
    bands: int = 1
    parts: int = 1  # of the target channels
    slices: int = 1  # of the images and bands, each with partial sums of its own for the weights
    chunks: int = 1
    threaded: bool = True

    @property
    def chunk_size(self) -> int:
        """Of a running chunk's workspace."""
        raise NotImplementedError

    @property
    def pieces(self) -> int:
        """Of the batch."""
        return ceil_div(self.batch, self.images) * self.bands

    @property
    def weights(self) -> int:
        return self.groups * self.targets * self.sources * self.op.rows.taps * self.op.columns.taps

    @property
    def partial_pitch(self) -> int:
        return self.spaced(self.weights)

    def spaced(self, size: int) -> int:
        """An odd number of cache lines, so that rows do not compete for the same sets."""
        return (ceil_div(size, self.lanes) | 1) * self.lanes

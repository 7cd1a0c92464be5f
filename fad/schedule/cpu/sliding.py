"""Plans convolutions and pooling for the CPU: the layout of packed images, chunks for threads, and workspace.

A convolution works on a few images, or a band of one image's rows, at a time. It copies them with
their padding into planes, one for each residue of the stride, whose rows all have one pitch. What a
tap meets in consecutive windows is then consecutive in memory, from one row into the next, so whole
vectors apply however narrow the image is. The lanes that fall between two rows are thrown away.

As in `threads`, the plan depends on the program alone, and so does every bit of the result.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from fad.loops.exprs import Buffer
from fad.loops.index import ZERO
from fad.loops.statements import Call, Region, Routine
from fad.ops.convolution import Convolution, Slide
from fad.ops.pooling import Pool
from fad.schedule.cpu.division import CHUNK_CYCLES, Division, chunk_count
from fad.schedule.cpu.libraries import WORTH_A_STALL
from fad.schedule.cpu.patches import Patches
from fad.schedule.cpu.winograd import Winograd
from fad.schedule.sizes import LINE_BYTES, ceil_div, even_block
from fad.schedule.threads import THREADED_WORK

WIDEST_TILE = 8  # vectors
TALLEST_TILE = 12  # channels

_RUN_BYTES = 4096  # of one channel, so that those of a tile stay in the first-level cache
_PACKED_BYTES = 384 * 1024  # of all channels, for the second-level cache
_PARTIAL_BYTES = 512 * 1024  # of a weight gradient's partial sums, unless its operands are far larger
_PART_CHANNELS = 16
_SUMMED_VECTORS = 24  # fewer do not pay for adding up a weight gradient's lanes


def per_vector(lanes: int, stride: int) -> int:
    """How many elements `stride` apart to take from one vector: a power of two."""
    return max(lanes >> (stride - 1).bit_length(), 1)


class Read(NamedTuple):
    """Result k meets this tap at place `shift + k` of a plane."""

    tap: int
    plane: int
    shift: int


@dataclass(frozen=True)
class Packing:
    """One axis of packed planes. Place k of plane p holds the source's element origins[p] + k * step."""

    size: int  # of the source
    step: int
    origins: tuple[int, ...]
    extent: int
    count: int  # results
    phases: tuple[tuple[Read, ...], ...] = ()  # results of different phases interleave in the output
    shared: int = 0  # zeros past the extent, which are the leading zeros of whatever follows

    @property
    def blocks(self) -> int:
        return len(self.origins)


def _packing(slide: Slide, transposed: bool, unfolded: bool, band: int | None = None) -> Packing:
    """For `band` results, or all. If `unfolded`, each tap has a plane of its own and no lane is wasted."""
    if transposed:
        size, step, count = slide.count, 1, ceil_div(slide.size, slide.stride)
        starts: list[list[tuple[int, int]]] = [[] for _ in range(min(slide.stride, slide.size))]
        for tap in range(slide.taps):
            elements, windows = slide.windows(tap)
            if windows:
                starts[elements.start].append((tap, windows.start))
    else:
        size, step, count = slide.size, slide.stride, slide.count
        starts = [[(tap, slide.start(tap)) for tap in range(slide.taps)]]
    family = lambda start: start if unfolded else start % step
    origins: dict[int, int] = {}
    for start in sorted(start for phase in starts for _, start in phase) or [0]:
        origins.setdefault(family(start), start)
    numbers = {key: plane for plane, key in enumerate(origins)}
    phases = tuple(
        tuple(Read(tap, numbers[family(s)], (s - origins[family(s)]) // step) for tap, s in phase)
        for phase in starts
    )
    reach = max((read.shift for phase in phases for read in phase), default=0)
    if band is not None and band < count:
        return Packing(size, step, tuple(origins.values()), band + reach, band, phases)
    leading = min(ceil_div(-origin, step) for origin in origins.values())
    trailing = min(count + reach - ceil_div(size - origin, step) for origin in origins.values())
    shared = max(min(leading, trailing, reach), 0)
    return Packing(size, step, tuple(origins.values()), count + reach - shared, count, phases, shared)


@dataclass(frozen=True)
class Plan(Division):
    rows: Packing
    columns: Packing

    @property
    def image_pitch(self) -> int:
        return self.rows.extent * self.columns.extent

    @property
    def plane_pitch(self) -> int:
        return self.images * self.image_pitch

    @property
    def channel_pitch(self) -> int:
        planes = self.rows.blocks * self.columns.blocks * self.plane_pitch
        return self.spaced(planes + self.rows.shared * self.columns.extent + self.columns.shared)

    @property
    def target_pitch(self) -> int:
        overshoot = 0 if self.op.gives == "weight" else WIDEST_TILE * self.lanes
        return self.spaced(self.plane_pitch + overshoot)

    @property
    def runs(self) -> tuple[int, int]:
        """The number and length of the stretches of a plane that hold results. They start an image apart."""
        length = (self.rows.count - 1) * self.columns.extent + self.columns.count
        if self.image_pitch - length >= self.lanes:
            return self.images, length
        return 1, self.plane_pitch - self.image_pitch + length

    @property
    def packed_size(self) -> int:
        return self.sources * self.channel_pitch + (WIDEST_TILE + 1) * self.lanes

    @property
    def chunk_size(self) -> int:
        """A running chunk's workspace: the packed sources, and then a tile's results, or a part of y and its mask."""
        channels = ceil_div(self.targets, self.parts)
        channels = channels + 1 if self.op.gives == "weight" else min(channels, TALLEST_TILE)
        return self.packed_size + channels * self.target_pitch + self.lanes

    def _copying_cycles(self, planes: int, step: int) -> float:
        vectors = ceil_div(self.columns.extent, per_vector(self.lanes, step))
        return 3 * self.pieces * self.groups * self.images * planes * (self.rows.extent + 3) * vectors

    @property
    def packing_cycles(self) -> float:
        """For each part."""
        return self._copying_cycles(self.sources * self.rows.blocks * self.columns.blocks, self.columns.step)

    @property
    def cycles(self) -> float:
        """A rough estimate for one thread, to compare plans by."""
        count, length = self.runs
        vectors = count * ceil_div(length, self.lanes) + 4 * (self.op.gives == "weight")
        products = self.pieces * vectors * self.weights / self.targets * max(self.targets, 3)
        return products / 2 + self.parts * self.packing_cycles + self._copying_cycles(self.targets, 1)


def _in_pieces(whole: Plan, unfolded: bool, shares: int) -> Plan:
    """Cuts the batch into pieces that fit the caches, and into `shares` of them if they stay long enough."""
    op, rows, pitch = whole.op, whole.rows, whole.columns.extent
    itemsize, channels = LINE_BYTES // whole.lanes, whole.sources * rows.blocks * whole.columns.blocks
    shortest = (_SUMMED_VECTORS if op.gives == "weight" else WIDEST_TILE) * whole.lanes
    places = max(min(_RUN_BYTES, _PACKED_BYTES // channels) // itemsize, shortest)
    band = min(places // pitch, max(ceil_div(rows.count * whole.batch, shares), 2 * shortest // pitch))
    band = even_block(rows.count, max(band, 2 * (rows.extent - rows.count)))
    if band < rows.count:
        banded = _packing(op.rows, op.gives == "x", unfolded, band)
        return dataclasses.replace(whole, rows=banded, bands=ceil_div(rows.count, band))
    places = min(places, max(whole.batch // shares * whole.image_pitch, shortest))
    most = even_block(whole.batch, ceil_div(places, whole.image_pitch))
    images = next((n for n in range(most, most // 2, -1) if whole.batch % n == 0), most)
    return dataclasses.replace(whole, images=images)


def _in_chunks(plan: Plan, chunks: int) -> Plan:
    """Shares out the pieces and the groups and, if those are too few, the target channels too."""
    shares, slices = ceil_div(chunks, plan.groups), plan.pieces
    if plan.op.gives == "weight":
        operands = plan.pieces * plan.groups * (plan.sources + plan.targets) * plan.plane_pitch
        room = max(_PARTIAL_BYTES // LINE_BYTES * plan.lanes, operands // 2)
        slices = min(slices, shares, chunk_count(room / plan.weights))
    # Each part packs the images again, which only a second thread is always worth.
    affordable = max(plan.cycles / (10 * plan.packing_cycles), 2 / (slices * plan.groups))
    parts = chunk_count(min(ceil_div(shares, slices), plan.targets / _PART_CHANNELS, affordable))
    chunks = min(chunks, slices * parts * plan.groups)
    slices = slices if plan.op.gives == "weight" else 1
    return dataclasses.replace(plan, parts=parts, slices=slices, chunks=chunks)


def plan_convolution(op: Convolution, extents: dict[str, int], itemsize: int) -> Division:
    transposed = op.gives == "x"
    channels = (extents["o"], extents["c"]) if transposed else (extents["c"], extents["o"])
    sizes = op, extents["n"], extents["g"], *channels, LINE_BYTES // itemsize
    dense = tiled.divided() if (tiled := Winograd(*sizes)).pays else _in_planes(*sizes)
    if not (sparse := Patches(*sizes)).applies:
        return dense
    sparse = sparse.divided()
    return sparse if sparse.fits and sparse.cycles < dense.cycles else dense


def _in_planes(op: Convolution, batch: int, groups: int, sources: int, targets: int, lanes: int) -> Plan:
    plans, transposed = [], op.gives == "x"
    for tall, wide in itertools.product((False, True), repeat=2):
        packings = _packing(op.rows, transposed, tall), _packing(op.columns, transposed, wide)
        whole = Plan(op, batch, groups, sources, targets, lanes, *packings)
        chunks = chunk_count(whole.cycles / CHUNK_CYCLES)
        plans.append(_in_chunks(_in_pieces(whole, tall, ceil_div(chunks, whole.groups)), chunks))
    room = max(2 * plans[0].packed_size, _PACKED_BYTES // LINE_BYTES * lanes)
    return min((plan for plan in plans if plan.packed_size <= room), key=lambda plan: plan.cycles)


@dataclass(frozen=True)
class PoolPlan(Routine):
    label = Pool.label
    op: Pool
    chunks: int
    threaded: bool = True


def planned(call: Call, beside_library: bool) -> Call:
    """The call with a plan as its routine. A convolution gains its workspace as a last output."""
    threaded = not beside_library or call.work >= WORTH_A_STALL
    if isinstance(call.routine, Pool):
        wanted = min(2 * call.work // THREADED_WORK, call.inputs[0].shape[0]) if threaded else 1
        return dataclasses.replace(call, routine=PoolPlan(call.routine, chunk_count(wanted)))
    op, (a, b, *_), dtype = call.routine, call.inputs, call.outputs[0].buffer.dtype
    assert isinstance(op, Convolution)
    plan = plan_convolution(op, op.extents(a.shape, b.shape), dtype.itemsize)
    size = plan.chunks * plan.chunk_size + (plan.slices - 1) * plan.partial_pitch
    workspace = Region(
        Buffer(size, dtype, "the workspace of a convolution", call.source), ZERO, (size,), (1,)
    )
    plan = dataclasses.replace(plan, threaded=threaded)
    return dataclasses.replace(call, routine=plan, outputs=(*call.outputs, workspace))

"""Two buffers that trade their memory, as the old and the new grid of a time step do, in place of a copy."""

from __future__ import annotations

from dataclasses import dataclass

from fad.loops.arrays import Array
from fad.loops.exprs import Buffer, Role
from fad.loops.index import ZERO
from fad.loops.statements import Block, Call, Region, Routine, walk

_LEAST_SWAPPED_BYTES = 4096


@dataclass(frozen=True)
class Swap(Routine):
    """Each of the call's two outputs gets what the other held."""

    label = "swap"


def swappable(array: Array) -> Buffer | None:
    """The buffer of scratch memory that the array is, if it is all of one."""
    if array.region is None or not array.is_contiguous or array.region.start != ZERO:
        return None
    buffer = array.region.buffer
    is_whole = buffer.role is Role.SCRATCH and buffer.size == array.size
    return buffer if is_whole and buffer.nbytes >= _LEAST_SWAPPED_BYTES else None


def swap(first: Buffer, second: Buffer) -> Call:
    return Call(Swap(), (), tuple(Region(b, ZERO, (b.size,), (1,)) for b in (first, second)), 1)


def traders(block: Block) -> dict[Buffer, frozenset[Buffer]]:
    """For each buffer that is swapped, all whose memory it may come to have."""
    groups: dict[Buffer, frozenset[Buffer]] = {}
    for statement in walk(block):
        if isinstance(statement, Call) and isinstance(statement.routine, Swap):
            pair = [region.buffer for region in statement.outputs]
            joined = frozenset(pair).union(*(groups.get(buffer, ()) for buffer in pair))
            groups |= dict.fromkeys([*pair, *joined], joined)
    return groups

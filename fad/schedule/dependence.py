"""What may be reordered, fused or run in parallel. Whether it pays is decided elsewhere."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable

from fad.loops.exprs import Buffer
from fad.loops.index import Axis, Computed, Index, term_axes
from fad.loops.statements import Access, Loop, Statement, private_buffers

_MOST_INDICES = 24  # beyond this many ways into one buffer, the pairs are not worth examining


def conflict(a: Statement, b: Statement) -> bool:
    """Whether the two must keep their order."""
    return (
        a.may_fail or b.may_fail or not (a.written.isdisjoint(b.touched) and b.written.isdisjoint(a.touched))
    )


def by_buffer(accesses: Iterable[Access]) -> dict[Buffer, list[Access]]:
    groups = collections.defaultdict(list)
    for access in accesses:
        groups[access.buffer].append(access)
    return groups


def common_accumulation(accesses: Iterable[Access]) -> str | None:
    """The operation by which all of the accesses accumulate, if they do. They then commute."""
    kinds = {access.combine for access in accesses}
    return kinds.pop() if len(kinds) == 1 else None


def _may_overlap(first: Index, second: Index, loop: Loop, outer: Collection[Axis]) -> bool:
    """Whether the two indices can be equal in different iterations."""
    if first.bounds[1] < second.bounds[0] or second.bounds[1] < first.bounds[0]:
        return False
    step = loop.stride(first)
    return (
        not step or step != loop.stride(second) or _may_meet(first, second, loop.axis, step, frozenset(outer))
    )


@functools.lru_cache(maxsize=1024)  # a model's layers ask the same questions
def _may_meet(first: Index, second: Index, axis: Axis, step: int, outer: frozenset[Axis]) -> bool:
    span = abs(step) * axis.extent
    low = high = first.offset - second.offset
    period, fixed = 0, []
    for index, sign in ((first, 1), (second, -1)):
        rest = [(term, c) for term, c in index.terms if term != axis]
        fixed.append([pair for pair in rest if term_axes(pair[0]) <= outer])
        for term, coefficient in rest:
            if (term, coefficient) in fixed[-1]:
                continue
            if abs(coefficient) >= span and not isinstance(term, Computed):
                period = math.gcd(period, coefficient)
            else:
                least, most = (Index.of(term) * (sign * coefficient)).bounds
                low, high = low + least, high + most
    if fixed[0] != fixed[1]:
        return True
    # The difference of the two is step * distance + something in [low, high] + a multiple of `period`.
    near, far = abs(step), span - abs(step)
    for start, end in ((near + low, far + high), (low - far, high - near)):
        if (end // period * period >= start) if period else (start <= 0 <= end):
            return True
    return False


def is_partitioned(accesses: Iterable[Access], loop: Loop, outer: Collection[Axis]) -> bool:
    """Whether no element that one iteration writes is touched by another."""
    ways = {access.index: False for access in accesses} | {a.index: True for a in accesses if a.writes}
    if None in ways or len(ways) > _MOST_INDICES:
        return False
    pairs = itertools.combinations_with_replacement([index for index in ways if index is not None], 2)
    return not any((ways[a] or ways[b]) and _may_overlap(a, b, loop, outer) for a, b in pairs)


def may_fuse(first: Loop, second: Loop, fused: Loop, outer: Collection[Axis]) -> bool:
    """Whether `fused`, which has both bodies, does what the two loops do one after the other."""
    shared = (first.written & second.touched) | (second.written & first.touched)
    groups = by_buffer(access for access in fused.accesses if access.buffer in shared)
    return all(common_accumulation(group) or is_partitioned(group, fused, outer) for group in groups.values())


def shared_sums(loop: Loop, outer: Collection[Axis]) -> dict[Buffer, str] | None:
    """The buffers that several iterations accumulate into, or None if iterations clash in any other way."""
    private = set(private_buffers([loop]))
    sums = {}
    for buffer, group in by_buffer(loop.accesses).items():
        if buffer in loop.written and buffer not in private and not is_partitioned(group, loop, outer):
            combine = common_accumulation(group)
            if combine is None:
                return None
            sums[buffer] = combine
    return sums


def suits_lanes(loop: Loop) -> bool:
    """Whether an innermost loop may run in vector lanes.

    Two lanes cannot add to one element, unless all do. That sum stays in registers until the loop
    ends, so nothing else in the loop may touch its buffer. In a loop of one iteration, something may.
    """
    strides = {a: loop.stride(a.index) for a in loop.accesses if a.combine and a.index}
    sums = {a.buffer for a, stride in strides.items() if stride == 0 and a.buffer not in loop.private}
    groups = by_buffer(a for a in loop.accesses if a.buffer in sums).values()
    return None not in strides.values() and all(map(common_accumulation, groups))

"""Drops the filling of a new array, if loops overwrite all of it before anything reads it."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

from fad.loops.exprs import Buffer, Literal
from fad.loops.index import Axis, Index
from fad.loops.statements import Block, Loop, Statement, Store, is_free, walk, with_blocks

_LOOK_AHEAD = 64  # statements


def without_dead_fills(block: Block) -> Block:
    result: list[Statement] = []
    for k, statement in enumerate(block):
        if statement.is_control:
            result.append(with_blocks(statement, [without_dead_fills(inner) for inner in statement.blocks]))
        elif is_free(statement):
            fills = {
                s.buffer for s in walk([statement]) if isinstance(s, Store) and isinstance(s.value, Literal)
            }
            later = block[k + 1 : k + _LOOK_AHEAD]
            dead = {b for b in fills if not _reads(statement, b) and _is_overwritten(b, later)}
            result += _without(statement, dead) if dead else [statement]
        else:
            result.append(statement)
    return tuple(result)


def _reads(statement: Statement, buffer: Buffer) -> bool:
    """A routine may read its outputs."""
    if buffer not in statement.touched:
        return False
    stores = {(s.buffer, s.index) for s in walk([statement]) if isinstance(s, Store) and not s.combine}
    accesses = (access for access in statement.accesses if access.buffer is buffer)
    return any(not a.writes or a.combine or (buffer, a.index) not in stores for a in accesses)


def _without(statement: Statement, buffers: set[Buffer]) -> Block:
    if isinstance(statement, Loop):
        body = [kept for inner in statement.body for kept in _without(inner, buffers)]
        return (with_blocks(statement, [body]),) if body else ()
    return () if isinstance(statement, Store) and statement.buffer in buffers else (statement,)


def _is_overwritten(buffer: Buffer, later: Sequence[Statement]) -> bool:
    places: list[Index] = []
    for statement in later:
        if _reads(statement, buffer):
            break
        if buffer in statement.written:
            places += _certain_places(statement, buffer, frozenset())
    end = 0
    for span in sorted(_spans(places), key=lambda span: span.start):
        end = max(end, span.stop) if span.start <= end else end
    return end >= buffer.size


def _certain_places(statement: Statement, buffer: Buffer, axes: frozenset[Axis]) -> Iterator[Index]:
    """Those that it stores to for every value of their axes."""
    match statement:
        case Store(index=index, when=None) if statement.buffer is buffer:
            if all(term in axes for term, _ in index.terms):
                yield index
        case Loop(axis, body, limit=None, test=None) if axis.extent and buffer in statement.written:
            for inner in body:
                yield from _certain_places(inner, buffer, axes | {axis})


def _spans(places: Iterable[Index]) -> Iterator[range]:
    """Unbroken runs of the elements that they reach."""
    starts = collections.defaultdict(set)
    for index in places:
        starts[tuple(sorted((abs(n), axis.extent) for axis, n in index.terms))].add(index.bounds[0])  # type: ignore[union-attr]
    for steps, found in starts.items():
        for start in (start for start in found if start - 1 not in found):
            length = 1
            while start + length in found:
                length += 1
            for stride, extent in steps:
                length += stride * (extent - 1) * (stride <= length)
            yield range(start, start + length)

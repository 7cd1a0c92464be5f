"""Plans where each scratch buffer lives: on the stack, or at an offset in one block that buffers share over time."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable

from fad.loops.exprs import Buffer, Rewriter, Role
from fad.loops.index import Axis, Index
from fad.loops.statements import (
    Block,
    Loop,
    Order,
    Program,
    Statement,
    map_leaves,
    private_buffers,
    rewrite,
    with_blocks,
)
from fad.schedule.sizes import LINE_BYTES, PAGE_BYTES
from fad.schedule.swaps import traders
from fad.tape import INDEX

STACK_BYTES = 16 * 1024  # the largest buffer that one iteration of a kernel keeps on the stack
REGISTER_BYTES = 256  # smaller buffers are left to the compiler, which holds them in registers if it can
_SECTION_LENGTH = 96  # statements
_STAGGER, _STAGGERED_BYTES = 5 * LINE_BYTES, 8 * PAGE_BYTES
GROWING_SLOT = 16  # a growing buffer's address and capacity


def copied_for_chunks(
    buffers: Iterable[Buffer], chunk: Axis
) -> Callable[[Buffer, Index], tuple[Buffer, Index]]:
    """Sends each access to the chunk's own copy, which fills whole cache lines so that threads never share one."""
    pitches = {b: b.size + -b.size % (LINE_BYTES // b.dtype.itemsize) for b in buffers}
    copies = {
        b: Buffer(pitch * chunk.extent, b.dtype, "one copy for each chunk of a threaded kernel", b.source)
        for b, pitch in pitches.items()
    }
    return lambda b, index: (copies[b], index + Index.of(chunk) * pitches[b]) if b in copies else (b, index)


def _off_the_threads_stacks(statement: Statement) -> Statement:
    """Gives each chunk one copy of its large private buffers. Its iterations share that, so no pass may follow."""
    if isinstance(statement, Loop) and statement.order is Order.THREADS:
        large = [buffer for buffer in private_buffers([statement]) if buffer.nbytes > STACK_BYTES]
        how = Rewriter({}, relocate=copied_for_chunks(large, statement.axis))
        return rewrite([statement], how)[0] if large else statement
    return statement


def _in_sections(block: Block) -> Block:
    """Cuts long runs of statements, on which LLVM's time would grow faster than their length."""
    block = tuple(with_blocks(s, [_in_sections(b) for b in s.blocks]) if s.is_control else s for s in block)
    if len(block) <= 4 * _SECTION_LENGTH:
        return block
    cuts = range(0, len(block), _SECTION_LENGTH)
    return tuple(Loop(Axis.fresh(1), block[at : at + _SECTION_LENGTH], Order.SECTION) for at in cuts)


def _assign_stack(section: Loop) -> Loop:
    """Makes each small buffer private to the one section that uses it, and each large one shared."""
    users: dict[Buffer, set[Loop]] = collections.defaultdict(set)
    own: dict[Loop, dict[Buffer, None]] = collections.defaultdict(dict)

    def survey(block: Block, owner: Loop) -> None:
        for statement in block:
            if statement.is_control:
                is_section = isinstance(statement, Loop) and statement.order is Order.SECTION
                for inner in statement.blocks:
                    survey(inner, statement if is_section else owner)  # type: ignore[arg-type]
                statement = with_blocks(statement, [(), ()])
            for access in statement.accesses:
                users[access.buffer].add(owner)
                own[owner][access.buffer] = None

    survey(section.body, section)
    taken = set(private_buffers([section]))

    def assign(statement: Statement) -> Statement:
        result = with_blocks(statement, [[assign(s) for s in block] for block in statement.blocks])
        if not (isinstance(statement, Loop) and isinstance(result, Loop)):
            return result
        small = (b for b in own[statement] if b.role is Role.SCRATCH and b.nbytes <= REGISTER_BYTES)
        private = [b for b in small if len(users[b]) == 1 and b not in taken]
        private += [b for b in statement.private if b.nbytes <= STACK_BYTES and b in statement.touched]
        return dataclasses.replace(result, private=tuple(private))

    result = assign(section)
    assert isinstance(result, Loop)
    return result


def _lifetimes(block: Block) -> dict[Buffer, list[int]]:
    """The first and last moment at which each buffer is needed."""
    spans: dict[Buffer, list[int]] = {}
    repeated: list[tuple[int, int, Loop]] = []
    clock = itertools.count()

    def touch(statement: Statement) -> int:
        now = next(clock)
        for access in statement.accesses:
            spans.setdefault(access.buffer, [now, now])[1] = now
        return now

    def visit(block: Block) -> None:
        for statement in block:
            if not statement.is_control:
                touch(statement)
                continue
            start = touch(with_blocks(statement, [(), ()]))
            for inner in statement.blocks:
                visit(inner)
            if isinstance(statement, Loop) and statement.order is Order.STEPS:
                repeated.append((start, next(clock), statement))

    visit(block)
    # A buffer that crosses either end of a loop holds its contents through all of the steps.
    for start, end, loop in repeated:
        for buffer in loop.touched:
            first, last = spans[buffer]
            if first <= start or last > end:
                spans[buffer] = [min(first, start), max(last, end)]
    return spans


def plan(program: Program) -> Program:
    body = map_leaves(program.body, lambda statement, _: [_off_the_threads_stacks(statement)])
    body = (_assign_stack(Loop(Axis.fresh(1), _in_sections(body), Order.SECTION)),)
    private = set(private_buffers(body))
    return placed(Program(program.arguments, body), private, _STAGGER)


def placed(program: Program, private: Collection[Buffer], stagger: int = 0) -> Program:
    """Gives an offset to each scratch buffer but the `private` ones.

    A gap of `stagger` bytes follows one of many whole pages. The same element of each such array
    would otherwise fall into the same set of the caches, and a kernel over a dozen would evict its own lines.
    """
    body = program.body
    spans = {
        b: span for b, span in _lifetimes(body).items() if b.role is not Role.ARGUMENT and b not in private
    }
    groups = traders(body)
    spans |= {b: [min(spans[x][0] for x in xs), max(spans[x][1] for x in xs)] for b, xs in groups.items()}
    places = {b: Buffer(1, INDEX, "where a swapped buffer is", b.source) for b in spans if b in groups}
    spans |= {place: spans[b] for b, place in places.items()}
    offsets: dict[Buffer, int] = {}
    floor = 0  # buffers too small to be worth sharing come first
    for buffer in spans:
        if buffer.role is Role.GROWING or buffer.nbytes <= LINE_BYTES:
            offsets[buffer] = floor
            floor += GROWING_SLOT if buffer.role is Role.GROWING else buffer.nbytes + -buffer.nbytes % 8
    total = floor = floor + -floor % LINE_BYTES
    used: list[tuple[int, int]] = []  # by offset
    expiring: list[tuple[int, tuple[int, int]]] = []
    for buffer in sorted((b for b in spans if b not in offsets), key=lambda b: (spans[b][0], -b.nbytes)):
        while expiring and expiring[0][0] < spans[buffer][0]:
            used.remove(heapq.heappop(expiring)[1])
        size, start = buffer.nbytes + -buffer.nbytes % LINE_BYTES, floor
        size += stagger * (size >= _STAGGERED_BYTES and size % PAGE_BYTES == 0)
        for begin, end in used:
            if begin - start >= size:
                break
            start = end
        offsets[buffer], total = start, max(total, start + size)
        bisect.insort(used, (start, start + size))
        heapq.heappush(expiring, (spans[buffer][1], (start, start + size)))
    return Program(program.arguments, body, offsets, total, places=places)

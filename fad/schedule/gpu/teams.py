"""Turns the work for one point into what each thread of a team does: its share, its sums and its barriers."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from fad.loops.arrays import SHORT
from fad.loops.exprs import Buffer, empty_part, inside, literal, load
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import (
    Block,
    If,
    Loop,
    Order,
    Require,
    Statement,
    Store,
    is_free,
    private_buffers,
    walk,
    with_blocks,
)
from fad.schedule.dependence import by_buffer, common_accumulation
from fad.schedule.gpu.nests import Nest, count, fit_registers, sums_of, width
from fad.schedule.gpu.statements import BLOCK, WARP, Atomic, Barrier, Kernel, Shuffle, Strided, shared_size
from fad.schedule.sizes import ceil_div

NARROW_TERMS = 4096  # the most float32 terms that a thread adds before it widens the sum
ENOUGH_BLOCKS = 2048  # some sixteen for each multiprocessor of a large GPU
_POINTS_EACH = 8  # for a thread that works alone, once there are enough blocks
_SHARED_BYTES = 40 * 1024  # of the 48 KB that a kernel may declare
_LOCAL_BYTES = 1024  # in one buffer of a thread's

_REGISTER = "a sum in a register"


def start_of(buffer: Buffer, index: Index, combine: str) -> Store:
    return Store(buffer, index, literal(empty_part(combine, buffer.dtype), buffer.dtype))


def _in_registers(loop: Loop, threads: int) -> tuple[Loop, dict[Buffer, Store]]:
    """The loop with its sums into fixed elements kept in registers, and the store that hands on each one."""
    inner = {s.axis for s in walk([loop]) if isinstance(s, Loop)}
    private = private_buffers([loop])
    sums = {b for b, group in by_buffer(loop.accesses).items() if common_accumulation(group)}
    registers: dict[tuple[Buffer, Index, object], Buffer] = {}
    endings: dict[Buffer, Store] = {}

    def moved(statement: Statement, terms: int) -> Statement:
        if not isinstance(statement, Store):
            terms *= statement.axis.extent if isinstance(statement, Loop) else 1
            return with_blocks(statement, [[moved(s, terms) for s in block] for block in statement.blocks])
        buffer, index = statement.buffer, statement.index
        dtype = statement.value.dtype if terms <= NARROW_TERMS * threads else buffer.dtype
        is_fixed = inner.isdisjoint(index.axes) and all(
            e.buffers.isdisjoint(loop.written) for e in index.exprs
        )
        is_one_already = buffer.reason is _REGISTER and buffer.dtype == dtype
        if buffer not in sums or buffer in private or not is_fixed or is_one_already:
            return statement
        register = registers.setdefault((buffer, index, dtype), Buffer(1, dtype, _REGISTER))
        endings[register] = dataclasses.replace(statement, value=load(register, ZERO), when=None)
        return Store(
            register, ZERO, statement.value, statement.combine, False, statement.source, statement.when
        )

    result = moved(loop, 1)
    assert isinstance(result, Loop)
    return result, endings


def with_atomics(block: Iterable[Statement], buffers: Collection[Buffer]) -> Block:
    return tuple(
        Atomic(*(getattr(s, part.name) for part in dataclasses.fields(s)))
        if isinstance(s, Store) and s.buffer in buffers
        else with_blocks(s, [with_atomics(inner, buffers) for inner in s.blocks])
        for s in block
    )


@dataclass
class _Unsynchronised:
    """What the team has touched since its last barrier, as (buffer, whether written, whether by the leader alone)."""

    accesses: set[tuple[Buffer, bool, bool]] = field(default_factory=set)

    def admit(self, statement: Statement, by_leader: bool) -> Block:
        """Notes a statement, and gives the barrier that has to precede it, if any."""
        clashes = any(
            buffer in (statement.touched if wrote else statement.written) and not (leader and by_leader)
            for buffer, wrote, leader in self.accesses
        )
        if clashes:
            self.accesses.clear()
        self.accesses.update((b, b in statement.written, by_leader) for b in statement.touched)
        return (Barrier(),) * clashes


class Team:
    """Builds one kernel, in which each team of `size` threads takes one point of a nest at a time."""

    def __init__(self, size: int, points: int, most_blocks: int = 1) -> None:
        assert size <= WARP or size == BLOCK
        threads = size if points == 1 else min(BLOCK, points * size + -points * size % WARP)
        self.size, self.per_block = size, threads // size
        blocks = ceil_div(points, self.per_block)
        if size == 1 and blocks > ENOUGH_BLOCKS:
            blocks = max(ceil_div(blocks, _POINTS_EACH), ENOUGH_BLOCKS)
        self.block = Axis.fresh(min(blocks, most_blocks))
        self.thread = Axis.fresh(threads)
        self.lane = Index.of(self.thread) % size
        self._local: list[Buffer] = []
        self._shared: list[Buffer] = []

    def kernel(self, nest: Nest, outer: tuple[Axis, ...], atomic: Collection[Buffer] = ()) -> Kernel:
        """Points must not meet, except in the `atomic` buffers. A nest without axes runs once."""
        self._shared += nest.private
        if nest.axes:
            axis, body = nest.flattened()
            body = self._together(body, (*outer, axis))
            body += (Barrier(),) * bool(self._shared and self.size > 1)  # the next point reuses that memory
            first = Index.of(self.block) * self.per_block + Index.of(self.thread) // self.size
            body = (Strided(axis, body, first=first, step=self.block.extent * self.per_block),)
        else:
            body = self._together(nest.body, outer)
        return self._finished(with_atomics(body, atomic))

    def _finished(self, body: Block) -> Kernel:
        shared = list(dict.fromkeys(self._shared)) if self.size > 1 else []
        local = [
            b for b in dict.fromkeys(self._local + self._shared + private_buffers(body)) if b not in shared
        ]
        threads = self.block.extent * self.thread.extent
        copies = {buffer: threads for buffer in local if buffer.nbytes > _LOCAL_BYTES}
        room = _SHARED_BYTES
        for buffer in sorted(shared, key=lambda buffer: buffer.nbytes):
            size = shared_size(buffer, self.size, self.thread.extent)
            room -= size * buffer.dtype.itemsize * self.per_block + 16
            if room < 0:
                copies[buffer] = threads // self.size
        spills = tuple((b, dataclasses.replace(b, size=b.size * n)) for b, n in copies.items())
        return Kernel(body, self.block, self.thread, self.size, tuple(local), tuple(shared), spills)

    def _alone(self, block: Iterable[Statement]) -> Block:
        """As one thread runs it."""
        result: list[Statement] = []
        for statement in block:
            endings: dict[Buffer, Store] = {}
            if isinstance(statement, Loop):
                statement, endings = _in_registers(statement, 1)
            inner = with_blocks(statement, [self._alone(inner) for inner in statement.blocks])
            result += [*self._started(endings), inner, *endings.values()]
        return tuple(result)

    def _started(self, endings: dict[Buffer, Store]) -> list[Store]:
        self._local += endings
        return [start_of(register, ZERO, ending.combine or "") for register, ending in endings.items()]

    def _led(self, block: Sequence[Statement]) -> If:
        return If(inside(self.lane, 1), tuple(block))

    def _together(self, block: Block, outer: tuple[Axis, ...], head: Statement | None = None) -> Block:
        """As the team runs it. `head` is the test that every thread has just read."""
        if self.size == 1:
            return self._alone(block)
        pending = _Unsynchronised()
        if head is not None:
            pending.admit(head, False)
        result: list[Statement] = []
        leading: list[Statement] = []
        for statement in block:
            by_leader = width([statement]) <= SHORT and not statement.may_fail
            barrier = pending.admit(statement, by_leader)
            if leading and (barrier or not by_leader):
                result.append(self._led(self._alone(leading)))
                leading = []
            result += barrier
            if by_leader:
                leading.append(statement)
            else:
                result += self._by_all(statement, outer)
        return (*result, self._led(self._alone(leading))) if leading else tuple(result)

    def _by_all(self, statement: Statement, outer: tuple[Axis, ...]) -> Block:
        match statement:
            case Loop() if is_free(statement):
                return self._spread(statement, outer)
            case Loop():
                return (self._in_turn(statement, outer),)
            case If(test, yes, no):
                return (If(test, *(self._together(b, outer, If(test, ())) for b in (yes, no))),)
        assert isinstance(statement, Require)
        return (statement,)

    def _in_turn(self, loop: Loop, outer: tuple[Axis, ...]) -> Loop:
        """Every thread takes part in every iteration."""
        self._shared += loop.private
        body = self._together(loop.body, (*outer, loop.axis), with_blocks(loop, [()]))
        return Loop(loop.axis, (*body, Barrier()), Order.SERIAL, loop.limit, loop.test)

    def _spread(self, loop: Loop, outer: tuple[Axis, ...]) -> Block:
        """Each thread takes some of the iterations, unless the loops inside have more to share."""
        nest = Nest.of(loop)
        sums = sums_of(nest, outer)
        kept = [axis for axis in nest.axes if axis not in sums.axes]
        if kept:
            nest = nest.keeping(kept)
        is_few = 4 * count(nest.axes) <= self.size and width(nest.body) > 4 * count(nest.axes)
        if is_few and kept and not nest.tests:
            (first,) = nest.loops
            assert isinstance(first, Loop)
            return (self._in_turn(first, outer),)
        if not (kept or (sums.common == sums.axes and fit_registers(nest, sums))):
            return (self._in_turn(loop, outer),)
        axis, body = nest.flattened()
        share: Loop = Strided(axis, body, Order.ANY, None, None, nest.private, self.lane, self.size)
        share, endings = _in_registers(share, self.size)
        result = (*self._started(endings), with_blocks(share, [self._alone(share.body)]))
        return with_atomics(result + self._combined(endings), sums.scattered)

    def _combined(self, endings: dict[Buffer, Store]) -> Block:
        """Adds up the team's registers, by shuffles within a warp and through shared memory between warps."""
        if not endings:
            return ()
        shuffles = tuple(Shuffle(register, ending.combine or "") for register, ending in endings.items())
        if self.size <= WARP:
            return (*shuffles, self._led(list(endings.values())))
        other, posts, gathers = Axis.fresh(self.size // WARP - 1), [], []
        for register, ending in endings.items():
            board = Buffer(self.size // WARP, register.dtype, "a sum for each warp")
            self._shared.append(board)
            posts.append(Store(board, self.lane // WARP, load(register, ZERO)))
            gathers.append(Store(register, ZERO, load(board, Index.of(other) + 1), ending.combine))
        posted = If(inside(self.lane % WARP, 1), tuple(posts))
        return (*shuffles, posted, Barrier(), self._led([Loop(other, tuple(gathers)), *endings.values()]))

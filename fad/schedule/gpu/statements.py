"""The statements that a GPU's schedule adds to the loop IR.

A kernel's body is what one thread does. Threads work in teams: a thread alone, a part of a warp or
a whole block. The host runs what stands around the kernels: `Loop`, `If` and `Reserve`, whose
values it reads from the one-word mailbox, and `Product` and `Settle`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fad.errors import Source
from fad.loops.exprs import Buffer, Expr
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Access, Block, Loop, Region, Statement, Store

WARP = 32
BLOCK = 256  # threads


def shared_size(buffer: Buffer, team: int, threads: int) -> int:
    """The elements that each team's copy takes in shared memory, so that the teams of a warp use different banks."""
    is_padded = team < min(WARP, buffer.size, threads)
    return buffer.size + (team - buffer.size) % (2 * team) * is_padded


@dataclass(frozen=True, eq=False)
class Kernel(Statement):
    body: Block
    block: Axis
    thread: Axis
    team: int
    local: tuple[Buffer, ...] = ()  # each thread has its own
    shared: tuple[Buffer, ...] = ()  # each team has its own
    spills: tuple[tuple[Buffer, Buffer], ...] = ()  # those too large for the chip, and where all copies lie
    when: Expr | None = None  # it does nothing if this is false

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def is_control(self) -> bool:
        return False

    def own_exprs(self) -> Iterable[Expr]:
        return [self.when] if self.when else []

    def own_accesses(self) -> Iterable[Access]:
        return [Access(copies, None, True) for _, copies in self.spills]


@dataclass(frozen=True, eq=False)
class Strided(Loop):
    """One thread's share of a loop: every `step`-th iteration from `first`."""

    first: Index = ZERO
    step: int = 1


@dataclass(frozen=True, eq=False)
class Grouped(Strided):
    """A loop of stores that takes `size` iterations at a time, and first evaluates `early` for all of them."""

    size: int = 1
    early: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Atomic(Store):
    """An accumulating store to an element that other threads may accumulate into at the same time."""


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """Waits for the rest of the team, and makes its writes visible."""


@dataclass(frozen=True, eq=False)
class Shuffle(Statement):
    """Combines a thread's one-element buffer with those of its team, or of its warp if that is smaller."""

    buffer: Buffer
    combine: str

    def own_accesses(self) -> Iterable[Access]:
        return (Access(self.buffer, ZERO, True),)


@dataclass(frozen=True, eq=False)
class Product(Statement):
    """c = a @ b or c += a @ b on cuBLAS. Each region has a batch axis and then a matrix."""

    a: Region
    b: Region
    c: Region
    adds: bool
    source: Source | None

    def own_accesses(self) -> Iterable[Access]:
        return [Access(region.buffer, None, region is self.c) for region in (self.a, self.b, self.c)]


@dataclass(frozen=True, eq=False)
class Settle(Statement):
    """The host waits for the checks so far, and ends the program if one has failed."""


@dataclass(frozen=True, eq=False)
class Polled(Loop):
    """A host loop whose kernels do nothing once its test is false, so the host need not ask on every step."""

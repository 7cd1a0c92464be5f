"""The statements that a GPU's schedule adds to the loop IR.

A kernel's body is what one thread does. Threads work in teams: a thread alone, a part of a warp or
a whole block. The host runs what stands around the kernels: `Loop`, `If` and `Reserve`, whose
values it reads from the one-word mailbox, and `LibraryCall` and `Settle`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from fad.errors import Source
from fad.loops.exprs import Buffer, Expr, Load
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Access, Block, Loop, Region, Statement, Store
from fad.ops.fourier import Transform

WARP = 32
BLOCK = 256  # threads
CUBLAS, CUFFT, CUSOLVER = "cublas", "cufft", "cusolver"  # which are also the names of their extras
HasLibrary = Callable[[str], bool]  # asked only where a library is wanted, since the answer loads it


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
    """One thread's share of a loop: every `step`-th iteration from `first`, which is less than `step`."""

    first: Index = ZERO
    step: int = 1


@dataclass(frozen=True, eq=False)
class Grouped(Strided):
    """A loop of stores that takes `size` iterations at a time, and first evaluates `early` for all of them."""

    size: int = 1
    early: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Prefetch(Statement):
    """Starts to bring an element into the cache."""

    element: Load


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
class LibraryCall(Statement):
    """The host calls one of NVIDIA's libraries. The first axis of each region is the batch."""

    inputs: tuple[Region, ...]
    outputs: tuple[Region, ...]  # it may read these too
    source: Source | None
    library: ClassVar[str]
    may_be_captured: ClassVar[bool] = True  # into a graph

    def own_accesses(self) -> Iterable[Access]:
        reads = [Access(region.buffer, None, False) for region in self.inputs]
        return reads + [Access(region.buffer, None, True) for region in self.outputs]


@dataclass(frozen=True, eq=False)
class Product(LibraryCall):
    """c = a @ b or c += a @ b."""

    adds: bool
    library = CUBLAS


@dataclass(frozen=True, eq=False)
class Substitution(LibraryCall):
    """Solves a triangular system in place. The regions are laid out as those of a `Factorisation`."""

    is_lower: bool
    unit: bool
    library, may_be_captured = CUBLAS, False


@dataclass(frozen=True, eq=False)
class Factorisation(LibraryCall):
    """Each output is a dense stack of column-major matrices, whose last axis holds the parts of a number."""

    routine: str  # its name for real matrices, without the letter for the type
    names: tuple[str, ...]  # the parameter that each output is passed as
    job: str  # LAPACK's letter for the vectors that are wanted
    library, may_be_captured = CUSOLVER, False


@dataclass(frozen=True, eq=False)
class Fft(LibraryCall):
    """Each region has the lines, their elements and their parts. A transform to real numbers overwrites its input."""

    transform: Transform
    library = CUFFT


@dataclass(frozen=True, eq=False)
class Settle(Statement):
    """The host waits for the checks so far, and ends the program if one has failed."""


@dataclass(frozen=True, eq=False)
class Polled(Loop):
    """A host loop whose kernels do nothing once its test is false, so the host need not ask on every step."""

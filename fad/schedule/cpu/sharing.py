"""Finds the kernels that are equal but for their buffers, so that each kind is scheduled and compiled once.

A kernel is rewritten over standard buffers and axes. Expressions are interned, so equal kernels then have equal
fields. One that repeats becomes a program of its own, and a call of that takes the place of each copy.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fad.loops.exprs import Buffer, Inside, Position, Relocation, Rewriter, Role
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import (
    Block,
    Call,
    Loop,
    Outer,
    Program,
    Region,
    Routine,
    Statement,
    is_free,
    leaves,
    map_leaves,
    private_buffers,
    rewrite,
    walk,
    with_blocks,
    work,
)
from fad.ops.contract import Matmul
from fad.schedule.dependence import by_buffer
from fad.schedule.threads import THREADED_WORK

INLINED_WORK = 2000  # a smaller kernel is left to LLVM to inline
LEAST_KERNELS = 32  # a program with fewer compiles quickly as it is
LENGTH = Axis(-1000, THREADED_WORK + 1)  # stands for `Shared.length` inside the program

_LEAST_COPIES = 2
_LEAST_LENGTHS = 3  # of one kind of kernel, from which the length is passed at run time
_MOST_SCALARS = 4  # elements of one buffer that are passed one by one
_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True, eq=False)
class Shared(Routine):
    """Runs a planned program. The call's regions are its arguments, and then its scratch memory if it has any."""

    program: Program
    length: int | None = None
    label = "shared"


class _Kernel(NamedTuple):
    standard: Statement  # over `parameters`, of which those that it only reads come first
    parameters: tuple[Buffer, ...]
    inputs: tuple[Region, ...]
    outputs: tuple[Region, ...]
    length: int | None  # of a flat kernel, whose standard form is as long as any may be


def with_shared_kernels(body: Block, plan: Callable[[Program], Program]) -> Block:
    """`plan` schedules a program that is one kernel."""
    candidates = [leaf for leaf in leaves(body) if _is_candidate(*leaf)]
    if len(candidates) < LEAST_KERNELS:
        return body
    standards = _Standards()
    kinds: dict[Hashable, dict[Statement, _Kernel]] = collections.defaultdict(dict)
    for statement, outer in candidates:
        if kernel := standards.of(statement, outer):
            kinds[not kernel.length, kernel.parameters, _fields(kernel.standard)][statement] = kernel
    calls: dict[Statement, Call] = {}
    for kind in kinds.values():
        lengths = collections.Counter(kernel.length for kernel in kind.values())
        longest = max(filter(None, lengths), default=None) if len(lengths) >= _LEAST_LENGTHS else None
        programs: dict[int | None, Program] = {}
        for statement, kernel in kind.items():
            if longest or lengths[kernel.length] >= _LEAST_COPIES:
                extent = longest or kernel.length
                if extent not in programs:
                    programs[extent] = plan(_program(kernel, extent, bool(longest)))
                calls[statement] = _call(
                    Shared(programs[extent], longest and kernel.length), kernel, statement
                )
    return map_leaves(body, lambda statement, _: [calls.get(statement, statement)])


def _is_candidate(statement: Statement, outer: Outer) -> bool:
    """Whether it is a kernel that a call would not slow down."""
    if not (isinstance(statement, Loop) or isinstance(getattr(statement, "routine", None), Matmul)):
        return False
    grows = any(buffer.role is Role.GROWING for buffer in statement.touched)
    return not (grows or statement.may_fail or (outer and work([statement]) <= INLINED_WORK))


class _Standards:
    """Rewrites kernels over buffers that depend only on their places, sizes and dtypes."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Buffer] = {}

    def _buffer(self, number: int, size: int, dtype: np.dtype, role: Role) -> Buffer:
        key = number, size, dtype, role
        if key not in self._buffers:
            self._buffers[key] = Buffer(size, dtype, "of a shared kernel", role=role)
        return self._buffers[key]

    def of(self, kernel: Statement, outer: Collection[Axis]) -> _Kernel | None:
        """None if it depends on a loop around it, other than for the place of a scalar."""
        private = {
            b: self._buffer(k, b.size, b.dtype, Role.SCRATCH) for k, b in enumerate(private_buffers([kernel]))
        }
        regions = _regions(kernel, private, outer)
        length = _flat_length(kernel, [b for b, at in regions if at is None], private)
        places = sorted(regions, key=lambda place: place[0] in kernel.written)
        parameters = {
            (b, at): self._buffer(k, 1 if at else THREADED_WORK if length else b.size, b.dtype, Role.ARGUMENT)
            for k, (b, at) in enumerate(places)
        }
        flat = Axis(0, THREADED_WORK)

        def relocate(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
            if buffer in private:
                return private[buffer], index
            if (whole := parameters.get((buffer, None))) is None:
                return parameters[buffer, index], ZERO
            return whole, Index.of(flat) if length else index

        loops = [s for s in walk([kernel]) if isinstance(s, Loop)]
        if length:
            body = rewrite(loops[-1].body, Rewriter({}, relocate=relocate))
            standard: Statement = Loop(flat, body, private=tuple(private.values()))
        else:
            order = dict.fromkeys(loop.axis for loop in loops)
            standard = _renamed(
                kernel, {a: Axis(k, a.extent) for k, a in enumerate(order) if k != a.number}, relocate
            )
        if outer and not _axes(standard).isdisjoint(outer):
            return None
        reads = sum(buffer not in kernel.written for buffer, _ in places)
        given = tuple(map(regions.__getitem__, places))
        return _Kernel(standard, tuple(parameters.values()), given[:reads], given[reads:], length)


def _regions(
    kernel: Statement, private: Collection[Buffer], outer: Collection[Axis]
) -> dict[tuple[Buffer, Index | None], Region]:
    """What to pass: each whole buffer, by None, or else its few elements that stay put, by their places."""
    found: dict[tuple[Buffer, Index | None], Region] = {}
    for buffer, group in by_buffer(a for a in kernel.accesses if a.buffer not in private).items():
        places = dict.fromkeys(access.index for access in group)
        may_meet = buffer in kernel.written and len(places) > 1 and any(at and at.terms for at in places)
        fixed = [
            at for at in places if at and at.axes.issubset(outer) and not at.exprs and at.within(buffer.size)
        ]
        if len(fixed) == len(places) <= _MOST_SCALARS and not may_meet:
            found.update(((buffer, at), Region(buffer, at, (), ())) for at in fixed)
        else:
            found[buffer, None] = _whole(buffer)
    return found


def _whole(buffer: Buffer) -> Region:
    return Region(buffer, ZERO, (buffer.size,), (1,))


def _flat_length(kernel: Statement, arrays: Collection[Buffer], private: Collection[Buffer]) -> int | None:
    """The elements of a nest that goes through all its arrays in step, each once, and is too small for threads."""
    axes = []
    body: Block = (kernel,)
    while len(body) == 1 and isinstance(loop := body[0], Loop) and is_free(loop) and not loop.limit:
        if loop.private and not loop.is_innermost:
            return None
        axes.append(loop.axis)
        body = loop.body
    if not (axes and Loop(axes[-1], body).is_innermost) or work([kernel]) >= THREADED_WORK:
        return None
    indices = {
        a.index for a in kernel.accesses if a.buffer in arrays or (a.buffer in private and a.index != ZERO)
    }
    index = indices.pop() if len(indices) == 1 else None
    if index is None or index.offset or {term for term, _ in index.terms} != set(axes):
        return None
    steps = sorted((index.stride(axis), axis.extent) for axis in axes)
    is_dense = all(step == math.prod(n for _, n in steps[:k]) for k, (step, _) in enumerate(steps))
    fits = all(index.within(b.size) for b in arrays) and all(b.size == 1 for b in private)
    nodes = (node for store in body for expr in store.own_exprs() for node in (expr, *expr.nodes))
    counts = any(isinstance(node, Position | Inside) for node in nodes)
    return math.prod(n for _, n in steps) if is_dense and fits and not counts else None


def _renamed(kernel: Statement, axes: Mapping[Axis, Axis], relocate: Relocation) -> Statement:
    def bound(statement: Statement) -> Statement:
        if isinstance(statement, Loop):
            private = tuple(relocate(buffer, ZERO)[0] for buffer in statement.private)
            statement = dataclasses.replace(
                statement, axis=axes.get(statement.axis, statement.axis), private=private
            )
        return with_blocks(statement, [list(map(bound, block)) for block in statement.blocks])

    how = Rewriter({old: Index.of(new) for old, new in axes.items()}, relocate=relocate)
    return bound(rewrite([kernel], how)[0])


def _axes(kernel: Statement) -> set[Axis]:
    """All that it mentions."""
    found = {axis for access in kernel.accesses if access.index for axis in access.index.axes}
    for statement in walk([kernel]):
        found.update(*(expr.axes for expr in statement.own_exprs()))
        found.update(statement.limit.axes if isinstance(statement, Loop) and statement.limit else ())
    return found


def _fields(part: object) -> Hashable:
    """Statements are compared by identity, and these by all that they do."""
    if isinstance(part, Statement):
        names = type(part).__match_args__  # type: ignore[attr-defined]
        return type(part), *(_fields(getattr(part, name)) for name in names if name != "source")
    return tuple(map(_fields, part)) if type(part) is tuple else part


def _program(kernel: _Kernel, extent: int | None, takes_length: bool) -> Program:
    """A flat kernel gets its `extent` here."""
    if extent is None:
        return Program(kernel.parameters, (kernel.standard,))
    assert isinstance(kernel.standard, Loop)
    cut = {b: dataclasses.replace(b, size=min(b.size, extent)) for b in kernel.parameters}
    loop = dataclasses.replace(kernel.standard, limit=Index.of(LENGTH) if takes_length else None)
    sized = _renamed(
        loop, {loop.axis: Axis(0, extent)}, lambda buffer, index: (cut.get(buffer, buffer), index)
    )
    return Program(tuple(cut.values()), (sized,))


def _call(routine: Shared, kernel: _Kernel, original: Statement) -> Call:
    nbytes = routine.program.scratch_bytes
    scratch = [_whole(Buffer(nbytes, _BYTE, "the working memory of a shared kernel"))] if nbytes else []
    return Call(routine, kernel.inputs, (*kernel.outputs, *scratch), work([original]))

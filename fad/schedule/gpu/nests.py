"""Views a loop nest as a set of independent points, and finds which of them add to the same memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from fad.loops.exprs import Buffer, Expr, Rewriter, all_of
from fad.loops.index import Axis, Index, ravel, row_major, unravel
from fad.loops.statements import Block, If, Loop, Statement, Store, is_free, private_buffers, rewrite, walk
from fad.schedule.dependence import by_buffer, common_accumulation, is_partitioned
from fad.schedule.gpu.limits import below


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def number(axes: Sequence[Axis]) -> Index:
    """A point's position among all points of `axes`."""
    return ravel([Index.of(axis) for axis in axes], row_major([axis.extent for axis in axes]))


def at_number(axes: Sequence[Axis], flat: Index) -> dict[Axis, Index]:
    return dict(zip(axes, unravel(flat, [axis.extent for axis in axes]), strict=True))


def stores(block: Iterable[Statement]) -> list[Store]:
    return [statement for statement in walk(block) if isinstance(statement, Store)]


def over(axes: Sequence[Axis], body: Block, private: tuple[Buffer, ...] = ()) -> Block:
    """Loops over `axes`, outermost first."""
    for axis in reversed(axes):
        body, private = (Loop(axis, body, private=private),), ()
    return body


def only_if(tests: Sequence[Expr], body: Block) -> Block:
    return (If(all_of(*tests), body),) if tests else body


@dataclass(frozen=True)
class Nest:
    """`body` runs once for each point of `axes`, in any order."""

    axes: tuple[Axis, ...]
    body: Block
    private: tuple[Buffer, ...] = ()
    tests: tuple[Expr, ...] = ()  # points at which one is false do nothing

    @staticmethod
    def of(loop: Loop) -> Nest:
        """The limits of its loops become tests."""
        chain = [loop]
        while (
            len(loop.body) == 1
            and not loop.private
            and isinstance(inner := loop.body[0], Loop)
            and is_free(inner)
        ):
            chain.append(loop := inner)
        tests = tuple(below(part.axis, part.limit) for part in chain if part.limit)
        return Nest(tuple(part.axis for part in chain), loop.body, loop.private, tests)

    @property
    def tested(self) -> Block:
        return only_if(self.tests, self.body)

    @property
    def loops(self) -> Block:
        return over(self.axes, self.tested, self.private)

    def tests_without(self, axes: Collection[Axis]) -> tuple[Expr, ...]:
        return tuple(test for test in self.tests if test.axes.isdisjoint(axes))

    def keeping(self, axes: Collection[Axis]) -> Nest:
        """The same work, with the other axes as loops in the body."""
        others = [axis for axis in self.axes if axis not in axes]
        if not others:
            return self
        outside = self.tests_without(others)
        body = only_if([test for test in self.tests if test not in outside], self.body)
        return Nest(
            tuple(axis for axis in self.axes if axis in axes), over(others, body, self.private), (), outside
        )

    def flattened(self) -> tuple[Axis, Block]:
        """One axis for all points. Neighbours along it are neighbours along the last of `axes`."""
        if len(self.axes) == 1:
            return self.axes[0], self.tested
        flat = Axis.fresh(count(self.axes))
        return flat, rewrite(self.tested, Rewriter(at_number(self.axes, Index.of(flat))))


@dataclass(frozen=True)
class Sums:
    """The buffers that several points of a nest accumulate into."""

    regular: dict[Buffer, frozenset[Axis]]  # points meet only if they differ in just these axes
    scattered: frozenset[Buffer]  # any points may meet

    @property
    def axes(self) -> frozenset[Axis]:
        """Those that any regular sum runs along."""
        return frozenset().union(*self.regular.values())

    @property
    def common(self) -> frozenset[Axis]:
        """Those that all regular sums run along."""
        return self.axes.intersection(*self.regular.values())


def sums_of(nest: Nest, outer: Collection[Axis]) -> Sums:
    whole = Loop(nest.axes[0], nest.body)
    private = {*nest.private, *private_buffers(nest.body)}
    regular, scattered = {}, set()
    for buffer, group in by_buffer(whole.accesses).items():
        if buffer in private or not common_accumulation(group):
            continue
        indices = [access.index for access in group if access.index]
        kept = [axis for axis in nest.axes if any(axis in index.axes for index in indices)]
        moves = any(not expr.buffers.isdisjoint(whole.written) for index in indices for expr in index.exprs)
        levels = ((Loop(axis, nest.body), (*outer, *kept[:k])) for k, axis in enumerate(kept))
        if moves or not all(is_partitioned(group, *level) for level in levels):
            scattered.add(buffer)
        elif len(kept) < len(nest.axes):
            regular[buffer] = frozenset(nest.axes) - frozenset(kept)
    return Sums(regular, frozenset(scattered))


def fit_registers(nest: Nest, sums: Sums) -> bool:
    """Whether each store to a regular sum adds to just one element for each point."""
    inner = {loop.axis for loop in walk(nest.body) if isinstance(loop, Loop)}
    return all(
        inner.isdisjoint(store.index.axes) for store in stores(nest.body) if store.buffer in sums.regular
    )


def width(block: Iterable[Statement]) -> int:
    """The most iterations that any nest in a block could run at once."""
    widest = 1
    for statement in block:
        if isinstance(statement, Loop) and is_free(statement):
            widest = max(widest, statement.axis.extent * width(statement.body))
        else:
            widest = max([widest, *map(width, statement.blocks)])
    return widest


def for_every_point(block: Block, private: Iterable[Buffer], axes: Sequence[Axis]) -> Block:
    """The block with some private buffers replaced by ordinary ones, which have a part for each point of `axes`."""
    whole = {b: dataclasses.replace(b, size=b.size * count(axes)) for b in private}

    def relocate(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
        return (whole[buffer], index + number(axes) * buffer.size) if buffer in whole else (buffer, index)

    return rewrite(block, Rewriter({}, relocate=relocate))


def apart(nest: Nest) -> list[Nest]:
    """A nest for each statement of the body. What they handed each other is then stored for every point."""
    crossing = [b for b in nest.private if sum(b in statement.touched for statement in nest.body) > 1]
    parts = []
    for statement in for_every_point(nest.body, crossing, nest.axes):
        (loop,) = over(nest.axes, (statement,), tuple(b for b in nest.private if b in statement.touched))
        assert isinstance(loop, Loop)
        part = Nest.of(loop)
        parts.append(dataclasses.replace(part, tests=nest.tests + part.tests))
    return parts

"""Peels the first and last steps off a loop, where its other steps then need no wrapping, clamping or test of the edge."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from fad.loops.exprs import Buffer, Expr, Literal, Position, Rewriter, load
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, If, Loop, Order, Statement, Store, rewrite, walk, with_blocks
from fad.schedule.nests import buffer_users, own_buffers, with_own_copies

_WIDEST = 4  # steps at each end
_LEAST_STEPS = 16
_MOST_STATEMENTS = 120  # in a body, which is compiled three times


def peeled(program: Block) -> Block:
    users = buffer_users(program)

    def visit(block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Loop) and _may_peel(statement):
                result += _in_parts(statement, own_buffers(statement, users))
            elif statement.is_control:
                result.append(with_blocks(statement, [visit(inner) for inner in statement.blocks]))
            else:
                result.append(statement)
        return tuple(result)

    return visit(program)


def _may_peel(loop: Loop) -> bool:
    if loop.order is not Order.STEPS or loop.limit or loop.test or loop.axis.extent < _LEAST_STEPS:
        return False
    parts = list(walk(loop.body))
    return len(parts) <= _MOST_STATEMENTS and not any(isinstance(part, Loop) for part in parts)


def _irregularities(loop: Loop) -> int:
    uneven = sum(a.index is not None and loop.stride(a.index) is None for a in loop.accesses)
    return uneven + sum(isinstance(part, If) for part in walk(loop.body))


def _in_parts(loop: Loop, own: Collection[Buffer]) -> Block:
    extent, irregularities = loop.axis.extent, _irregularities(loop)

    def part(start: int, stop: int) -> Loop:
        axis = Axis.fresh(stop - start)
        body = rewrite(loop.body, Rewriter({loop.axis: Index.of(axis) + start}))
        return dataclasses.replace(loop, axis=axis, body=tuple(_propagated(body, own, {})))

    fewest = irregularities and _irregularities(part(_WIDEST, extent - _WIDEST))
    if fewest >= irregularities:
        return (loop,)
    is_enough = lambda start, stop: _irregularities(part(start, stop)) <= fewest
    start = next(k for k in range(_WIDEST + 1) if is_enough(k, extent - _WIDEST))
    stop = next(extent - k for k in range(_WIDEST + 1) if is_enough(start, extent - k))

    def edge(start: int, stop: int) -> Block:
        return () if start == stop else part(start, stop).body if start + 1 == stop else (part(start, stop),)

    return *edge(0, start), with_own_copies(part(start, stop), own), *edge(stop, extent)


def _propagated(block: Block, own: Collection[Buffer], known: dict[Expr, Expr]) -> Iterator[Statement]:
    """The statements, with each position or constant that a scalar holds put in the place of its loads."""
    for statement in block:
        if isinstance(statement, If):
            test = Rewriter.replacing(known).expr(statement.test)
            if isinstance(test, Literal):
                yield from _propagated(statement.yes if test.number else statement.no, own, known)
                continue
            yield If(test, *(tuple(_propagated(arm, own, dict(known))) for arm in statement.blocks))
        else:
            rewritten = rewrite([statement], Rewriter.replacing(known))
            yield from rewritten
            statement = rewritten[0] if rewritten else statement
        for stale in [x for x in known if not x.buffers.isdisjoint(statement.written)]:
            del known[stale]
        match statement:
            case Store(buffer, index, Position() | Literal() as value, None, False, _, None):
                if buffer in own and index == ZERO and not value.buffers and value.dtype == buffer.dtype:
                    known[load(buffer, ZERO)] = value

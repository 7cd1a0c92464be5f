"""Ends a thread's loop where the rest of its iterations would all be turned off, as beyond a length that varies."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from fad.loops.exprs import Apply, Expr, Role, all_of, apply, as_index, literal, position
from fad.loops.index import Axis, Index, Quotient, term_axes
from fad.loops.statements import Block, If, Loop, Statement, with_blocks
from fad.schedule.gpu.statements import Kernel
from fad.tape import BOOL, INDEX

_MOST = 2**48


def below(axis: Axis | Index, limit: Index) -> Expr:
    """The test that stands for a loop's limit while loops are rearranged."""
    return apply("less", BOOL, position(Index.of(axis)), position(limit))


def with_limits(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Kernel):
            result.append(dataclasses.replace(statement, body=with_limits(statement.body)))
        else:
            statement = with_blocks(statement, [with_limits(inner) for inner in statement.blocks])
            result.append(_limited(statement) if isinstance(statement, Loop) else statement)
    return tuple(result)


def _limited(loop: Loop) -> Loop:
    match loop.body:
        case (If(test, body, ()),) if not loop.is_control and loop.written.isdisjoint(test.buffers):
            ends = {part: _end(part, loop.axis) for part in _conjuncts(test)}
        case _:
            return loop
    limit = loop.limit
    for end in filter(None, ends.values()):
        limit = end if limit is None else as_index(apply("minimum", INDEX, position(limit), position(end)))
    rest = [part for part, end in ends.items() if end is None]
    if rest:
        return dataclasses.replace(loop, body=(If(all_of(*rest), body),), limit=limit)
    return _limited(dataclasses.replace(loop, body=body, limit=limit))


def _conjuncts(test: Expr) -> Iterator[Expr]:
    if isinstance(test, Apply) and test.name == "bitwise_and":
        for operand in test.operands:
            yield from _conjuncts(operand)
    else:
        yield test


def _end(test: Expr, axis: Axis) -> Index | None:
    """The first iteration in which the test is false, if it then stays so."""
    if not all(x.guarded or x.index.within(x.buffer.size) for x in test.loads) or any(
        buffer.role is Role.GROWING for buffer in test.buffers
    ):
        return None  # it could not be evaluated for a loop without iterations
    if axis not in test.axes:
        return as_index(apply("where", INDEX, test, literal(axis.extent, INDEX), literal(0, INDEX)))
    if not (isinstance(test, Apply) and test.name == "less" and test.operands[0].dtype == INDEX):
        return None
    index, bound = map(as_index, test.operands)
    if axis in bound.axes or not index.within(_MOST):
        return None
    # The bound may be any number of the user's, and nothing may wrap round.
    most = apply("minimum", INDEX, position(bound), literal(index.bounds[1] + 1, INDEX))
    return _reaching(index, as_index(apply("maximum", INDEX, most, literal(0, INDEX))), axis)


def _reaching(index: Index, bound: Index, axis: Axis) -> Index | None:
    """The value of the axis at which a rising index reaches the bound."""
    match [(term, factor) for term, factor in index.terms if axis in term_axes(term)]:
        case [(Axis() as term, 1)]:
            return bound - (index - Index.of(term))
        case [(Quotient(inner, divisor) as term, 1)]:
            return _reaching(inner, (bound - (index - Index.of(term))) * divisor, axis)
    return None

"""Finds the parallel work in loops that are written in order: running sums and scattered writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fad.loops.exprs import Apply, Buffer, Expr, Load, Rewriter, apply, literal, load, position
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Loop, Order, Statement, Store, is_free, rewrite, walk, with_blocks
from fad.schedule.gpu.limits import below
from fad.schedule.gpu.nests import count, number, only_if, over
from fad.schedule.gpu.teams import start_of
from fad.schedule.sizes import ceil_div
from fad.tape import BOOL, INDEX

LONG = 512  # ordered iterations that are worth three passes
_ENOUGH_ROWS = 16 * 1024  # independent rows that keep a GPU busy as they are
_CHUNK = 32  # elements of a running sum that one thread takes


def reordered(block: Block, rows: int = 1) -> Block:
    """Puts each nest's ordered axes innermost, and replaces long ones by passes without order."""
    result: list[Statement] = []
    for statement in block:
        if statement.is_control:
            result.append(with_blocks(statement, [reordered(inner) for inner in statement.blocks]))
        elif isinstance(statement, Loop) and any(_is_serial(s) for s in walk([statement])):
            result += _reordered_nest(statement, rows)
        else:
            result.append(statement)
    return tuple(result)


def _is_serial(statement: Statement) -> bool:
    return isinstance(statement, Loop) and statement.order is Order.SERIAL


def _reordered_nest(loop: Loop, rows: int) -> Block:
    chain = [loop]
    while len(chain[-1].body) == 1 and isinstance(chain[-1].body[0], Loop) and not chain[-1].private:
        chain.append(chain[-1].body[0])
    store, *others = chain[-1].body
    if others or chain[-1].private or not isinstance(store, Store):  # fused with other work
        return (with_blocks(loop, [reordered(loop.body, _ENOUGH_ROWS)]),)
    free = [part.axis for part in chain if is_free(part)]
    ordered = [part.axis for part in chain if _is_serial(part)]
    tests = tuple(below(part.axis, part.limit) for part in chain if part.limit)
    if count(ordered) >= LONG and rows * count(free) < _ENOUGH_ROWS and store.when is None:
        if store.buffer not in store.value.buffers:
            return _last_write_wins(store, free, ordered, tests)
        if len(ordered) == 1 and (passes := _running(store, free, ordered[0], tests)):
            return passes
    body: Block = (store,)
    for part in [*filter(is_free, chain), *filter(_is_serial, chain)][::-1]:
        body = (with_blocks(part, [body]),)
    return body


def _last_write_wins(
    store: Store, free: Sequence[Axis], ordered: Sequence[Axis], tests: Sequence[Expr]
) -> Block:
    """Finds the last turn at which each element is written, and makes only that write."""
    board = Buffer(store.buffer.size, INDEX, "the last write to each element", store.source)
    turn = position(number(ordered))
    wins = apply("equal", BOOL, load(board, store.index), turn)
    passes = (
        Store(board, store.index, literal(0, INDEX), None, True, store.source),
        Store(board, store.index, turn, "maximum", True, store.source),
        dataclasses.replace(store, when=wins),
    )
    return tuple(loop for each in passes for loop in over([*ordered, *free], only_if(tests, (each,))))


def _running(store: Store, free: Sequence[Axis], axis: Axis, tests: Sequence[Expr]) -> Block | None:
    """y[k + 1] = y[k] + x[k]: each chunk's total, the running total of those, and then each chunk from its start.

    Products stay in order, since a chunk's own can overflow where the running one does not.
    """
    match store.value:
        case Apply(dtype, "add" | "maximum" | "minimum" as kind, (Load(buffer=store.buffer) as last, term)):
            if store.buffer in term.buffers:
                return None
        case _:
            return None
    chunk, step = Axis.fresh(ceil_div(axis.extent, _CHUNK)), Axis.fresh(_CHUNK)
    first = Index.of(chunk) * _CHUNK
    limit, in_chunk = Index(axis.extent) - first, Rewriter({axis: first + Index.of(step)})
    totals = Buffer(count([*free, chunk]), dtype, "the total of each chunk of a running sum", store.source)
    starts = dataclasses.replace(totals, reason="a running sum at the start of each chunk")
    carry = Buffer(1, dtype, "a running sum")
    place, earlier = number([*free, chunk]), Axis.fresh(chunk.extent - 1)
    row = place - Index.of(chunk)

    added = only_if(tests, (Store(totals, place, term, kind, source=store.source),))
    adding = Loop(step, rewrite(added, in_chunk), limit=limit)
    at = row + Index.of(earlier)
    following = Store(
        starts, at + 1, apply(kind, dtype, load(starts, at), load(totals, at)), source=store.source
    )
    advance = Store(carry, ZERO, apply(kind, dtype, load(carry, ZERO), term))
    steps = rewrite(only_if(tests, (advance, dataclasses.replace(store, value=load(carry, ZERO)))), in_chunk)
    finish = (Store(carry, ZERO, load(starts, place)), Loop(step, steps, Order.SERIAL, limit))
    return (
        *over([*free, chunk], (start_of(totals, place, kind), adding)),
        *over(free, (Store(starts, row, Rewriter({axis: ZERO}).expr(last)),)),
        *reordered(over(free, (Loop(earlier, (following,), Order.SERIAL),))),
        *over([*free, chunk], finish, (carry,)),
    )

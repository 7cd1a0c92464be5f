"""Turns additions to neighbouring elements, as in the reverse of a stencil, into one sum for each element.

A vector that overlaps the one just stored cannot be loaded until that store has reached the cache. So the terms go
into rows with zeros at both ends, and a second loop gathers them.
"""

from __future__ import annotations

import collections
import dataclasses
import functools

from fad.loops.exprs import Buffer, Expr, apply, at_most, empty_part, literal, load, position
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, If, Loop, Order, Statement, Store, with_blocks
from fad.tape import BOOL, DYNAMIC

_REACH = 8  # elements
_LEAST_ELEMENTS = 16


def gathered(kernel: Statement) -> Block:
    return _visit(kernel)[0]


def _visit(statement: Statement) -> tuple[Block, list[Buffer]]:
    """Also gives the new rows, for the loop around to keep to itself."""
    if isinstance(statement, Loop) and statement.order is Order.LANES:
        return _split(statement)
    results = [[_visit(inner) for inner in block] for block in statement.blocks]
    rows = [row for block in results for _, own in block for row in own]
    statement = with_blocks(statement, [[s for parts, _ in block for s in parts] for block in results])
    if isinstance(statement, Loop):
        return (dataclasses.replace(statement, private=(*statement.private, *rows)),), []
    return (statement,), rows


def _neighbourhoods(loop: Loop) -> list[list[Store]]:
    """The sets of stores that add along one row, a few elements apart, and may wait until after the loop."""
    rows, used = collections.defaultdict(list), set(loop.private)
    for store in reversed(loop.body):
        assert isinstance(store, Store)
        buffer, index = store.buffer, store.index
        is_plain = store.combine == "add" and store.value.dtype == buffer.dtype and buffer.dtype.kind == "f"
        if is_plain and loop.stride(index) == 1 and buffer not in used and loop.axis.extent <= buffer.size:
            rows[buffer, index.terms].append(store)
        used.update(access.buffer for access in store.accesses if access.combine != "add")
    found: list[list[Store]] = []
    for stores in rows.values():
        stores.sort(key=lambda store: store.index.offset)
        found.append(stores[:1])
        for store in stores[1:]:
            if store.index.offset - found[-1][0].index.offset > _REACH:
                found.append([])
            found[-1].append(store)
    return [stores for stores in found if stores[0].index != stores[-1].index]


def _split(loop: Loop) -> tuple[Block, list[Buffer]]:
    extent = loop.axis.extent
    neighbourhoods = [] if not _LEAST_ELEMENTS <= extent < DYNAMIC else _neighbourhoods(loop)
    if not neighbourhoods:
        return (loop,), []
    pad = max(stores[-1].index.offset - stores[0].index.offset for stores in neighbourhoods)
    moved = {store for stores in neighbourhoods for store in stores}
    rows: dict[Statement, Buffer] = {}
    filled: dict[Expr, Buffer] = {}  # by terms that no store has changed since
    body: list[Statement] = []
    for store in loop.body:
        assert isinstance(store, Store)
        if store not in moved:
            filled = {term: row for term, row in filled.items() if store.buffer not in term.buffers}
            body.append(store)
            continue
        dtype = store.buffer.dtype
        term = (
            apply("where", dtype, store.when, store.value, literal(0, dtype)) if store.when else store.value
        )
        if term not in filled:
            filled[term] = Buffer(extent + 2 * pad, dtype, "terms that neighbours gather", store.source)
            body.append(Store(filled[term], Index.of(loop.axis) + pad, term, source=store.source))
        rows[store] = filled[term]

    count = at_most(loop.limit, extent) if loop.limit else Index(extent)

    def gathering(stores: list[Store]) -> Loop:
        first, least = stores[0], stores[0].index.offset
        reach = stores[-1].index.offset - least
        axis = Axis.fresh(extent + reach)
        terms = (load(rows[s], Index.of(axis) + (pad + least - s.index.offset)) for s in stores)
        total = functools.reduce(lambda a, b: apply("add", a.dtype, a, b), terms)
        place = first.index - Index.of(loop.axis) + Index.of(axis)
        # What a masked store would have reached may be another thread's, so not even a zero is added there.
        when = (
            apply("not_equal", BOOL, total, literal(0, total.dtype)) if any(s.when for s in stores) else None
        )
        store = Store(first.buffer, place, total, "add", any(s.guarded for s in stores), first.source, when)
        return Loop(axis, (store,), Order.LANES, loop.limit and count + reach)

    made = list(dict.fromkeys(rows.values()))
    ends = [at + k for at in (ZERO, count + pad) for k in range(pad)]
    zeros = [Store(row, at, literal(empty_part("add", row.dtype), row.dtype)) for row in made for at in ends]
    parts = *zeros, dataclasses.replace(loop, body=tuple(body)), *map(gathering, neighbourhoods)
    return (If(apply("less", BOOL, position(ZERO), position(count)), parts),) if loop.limit else parts, made

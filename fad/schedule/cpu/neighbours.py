"""Turns additions to neighbouring elements, as in the reverse of a stencil, into one sum for each element.

A vector that overlaps the one just stored cannot be loaded until that store has reached the cache. So the terms go
into rows with zeros at both ends, and a second loop gathers them.
"""

from __future__ import annotations

import collections
import dataclasses
import functools

from fad.loops.exprs import Buffer, Expr, apply, literal, load
from fad.loops.index import Axis, Index
from fad.loops.statements import Block, Loop, Order, Statement, Store, with_blocks
from fad.schedule.dependence import by_buffer, common_accumulation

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
    """The sets of stores that add along one row, a few elements apart."""
    groups, rows = by_buffer(loop.accesses), collections.defaultdict(list)
    for store in loop.body:
        assert isinstance(store, Store)
        buffer, index = store.buffer, store.index
        is_plain = (
            buffer not in loop.private and store.value.dtype == buffer.dtype and buffer.dtype.kind == "f"
        )
        if is_plain and loop.stride(index) == 1 and common_accumulation(groups[buffer]) == "add":
            rows[buffer, index.terms].append(store)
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
    neighbourhoods = [] if loop.limit or extent < _LEAST_ELEMENTS else _neighbourhoods(loop)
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

    def gathering(stores: list[Store]) -> Loop:
        first, least = stores[0], stores[0].index.offset
        axis = Axis.fresh(extent + stores[-1].index.offset - least)
        terms = (load(rows[s], Index.of(axis) + (pad + least - s.index.offset)) for s in stores)
        total = functools.reduce(lambda a, b: apply("add", a.dtype, a, b), terms)
        place = first.index - Index.of(loop.axis) + Index.of(axis)
        is_guarded = any(store.guarded for store in stores)
        return Loop(axis, (Store(first.buffer, place, total, "add", is_guarded, first.source),), Order.LANES)

    made, ends = list(dict.fromkeys(rows.values())), [*range(pad), *range(extent + pad, extent + 2 * pad)]
    zeros = [Store(row, Index(k), literal(0, row.dtype)) for row in made for k in ends]
    return (*zeros, dataclasses.replace(loop, body=tuple(body)), *map(gathering, neighbourhoods)), made

"""The loop nests of a matrix product, and the register tiles at their centre."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from fad.backends.cpu import llvm
from fad.backends.cpu.gemm.matrix import (
    Index,
    Matrix,
    blocks,
    index,
    load_first,
    loop,
    overlapping,
    store_first,
)
from fad.backends.cpu.gemm.packing import pack, panel
from fad.backends.cpu.gemm.plan import InnerPlan, OuterPlan, Product
from fad.backends.cpu.zero_wins import MultiplyAdd, Tile, summed
from fad.schedule.sizes import ceil_div

Factors = tuple[Sequence[ir.Value], Sequence[ir.Value]]


def _add_outer_product(b: ir.IRBuilder, tile: Tile, factors: Factors, add: MultiplyAdd) -> Tile:
    return [
        [add(b, x, y, total) for y, total in zip(factors[1], row, strict=True)]
        for x, row in zip(factors[0], tile, strict=True)
    ]


def _sum_outer_products(
    b: ir.IRBuilder,
    initial: Tile,
    stop: Index,
    step: int,
    factors: Callable[[ir.Value], Factors],
    add: MultiplyAdd,
) -> Tile:
    """`initial` plus the outer products of `factors(k)` for k in range(0, stop, step), which is not empty."""
    before, body, after = b.block, b.append_basic_block("sum"), b.append_basic_block("summed")
    b.branch(body)
    b.position_at_end(body)
    k = b.phi(llvm.I64)
    carried = [[b.phi(value.type) for value in row] for row in initial]
    updated = _add_outer_product(b, carried, factors(k), add)
    following = b.add(k, llvm.i64(step), flags=["nsw"])
    for phis, firsts, nexts in zip(
        [[k], *carried], [[llvm.i64(0)], *initial], [[following], *updated], strict=True
    ):
        for phi, first, then in zip(phis, firsts, nexts, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(then, body)
    b.cbranch(b.icmp_signed("<", following, index(stop)), body, after)
    b.position_at_end(after)
    return updated


def _zeros(p: Product, lanes: int, rows: int, columns: int) -> Tile:
    return [[ir.Constant(ir.VectorType(llvm.memory_type(p.dtype), lanes), None)] * columns] * rows


@dataclass(frozen=True)
class _Output:
    """Where a tile goes, and whether it adds to what is there."""

    c: Matrix
    adds: ir.Value | bool
    repeated_rows: Index  # the previous tile has written these

    def plus_old(self, values: list[ir.Value], load: Callable[[int], ir.Value]) -> list[ir.Value]:
        """`values`, each with `load(position)` added if this tile adds."""
        b, before = self.c.builder, self.c.builder.block
        add = lambda: [b.fadd(load(position), value) for position, value in enumerate(values)]
        if isinstance(self.adds, bool):
            return add() if self.adds else values
        with b.if_then(self.adds):
            totals, adding = add(), b.block
        merged = [b.phi(value.type) for value in values]
        for phi, value, total in zip(merged, values, totals, strict=True):
            phi.add_incoming(value, before)
            phi.add_incoming(total, adding)
        return merged

    def rows(self, count: int, most_repeated: int, columns: int) -> list[Matrix]:
        """Each row of the tile. One that is repeated is sent to the stack instead, which takes no branch."""
        b, rows = self.c.builder, [self.c.at(i, 0) for i in range(count)]
        if most_repeated:
            discard = llvm.stack_slot(b, self.c.pointer.type.pointee, columns)
            for i in range(most_repeated):
                repeated = b.icmp_signed("<", llvm.i64(i), self.repeated_rows)
                rows[i] = Matrix(b, b.select(repeated, discard, rows[i].pointer), (0, 1))
        return rows


def _adds(b: ir.IRBuilder, p: Product, k: Index) -> ir.Value | bool:
    """Whether the block of terms that starts at k adds to c."""
    return p.accumulate or (k > 0 if isinstance(k, int) else b.icmp_signed(">", k, llvm.i64(0)))


def _outer_tile(
    plan: OuterPlan, left: Matrix, right: Matrix, out: _Output, depth: Index, columns: int
) -> None:
    b, p, lanes = left.builder, plan.product, plan.lanes
    starts = range(0, columns, lanes)
    readable = plan.columns if plan.packs else columns

    def factors(k: ir.Value) -> Factors:
        column, row = left.pinned(0, k), right.pinned(k, 0)
        vectors = [load_first(b, row.address(0, j), readable - j, lanes) for j in starts]
        return [llvm.splat(b, b.load(column.address(i, 0)), lanes) for i in range(plan.rows)], vectors

    zeros = _zeros(p, lanes, plan.rows, len(starts))
    tile = summed(b, lambda add: _sum_outer_products(b, zeros, depth, 1, factors, add), p.zero_wins)
    if not p.c_rows_are_dense:
        _write_by_columns(plan, tile, out, columns)
        return
    rows = out.rows(plan.rows, -p.m % plan.rows, plan.columns)
    places = [(row.address(0, j), columns - j) for row in rows for j in starts]
    vectors = [vector for row in tile for vector in row]
    totals = out.plus_old(vectors, lambda position: load_first(b, *places[position], lanes))
    for total, place in zip(totals, places, strict=True):
        store_first(b, total, *place)


def _write_by_columns(plan: OuterPlan, tile: Tile, out: _Output, columns: int) -> None:
    """Writes a tile whose vectors are strided in c, element by element from a copy on the stack."""
    b, p = out.c.builder, plan.product
    copy = Matrix(
        b, llvm.stack_slot(b, llvm.memory_type(p.dtype), plan.rows * plan.columns), (plan.columns, 1)
    )
    for i, row in enumerate(tile):
        for j, vector in enumerate(row):
            llvm.store_vector(b, vector, copy.address(i, j * plan.lanes))
    with loop(b, columns) as j:
        rows = _Output(out.c.pinned(0, j), out.adds, out.repeated_rows).rows(plan.rows, -p.m % plan.rows, 1)
        column = copy.pinned(0, j)
        values = [b.load(column.address(i, 0)) for i in range(plan.rows)]
        for place, total in zip(rows, out.plus_old(values, lambda i: b.load(rows[i].pointer)), strict=True):
            b.store(total, place.pointer)


def emit_outer_products(b: ir.IRBuilder, plan: OuterPlan, left: Matrix, right: Matrix, c: Matrix) -> None:
    """A block of `right` stays in the second-level cache while a few rows of `left` at a time cross it."""
    p = plan.product
    edge = p.n % plan.columns
    if plan.packs:
        panels = Matrix(
            b, llvm.stack_slot(b, llvm.memory_type(p.dtype), plan.depth * plan.width), (plan.depth, 1)
        )

    with blocks(b, p.n, plan.width) as (first_column, width), blocks(b, p.k, plan.depth) as (k, depth):
        block = right.at(k, first_column)

        def for_panels(visit: Callable[[Index, Index, int], None]) -> None:
            """Visits the run of whole panels and then the narrow one: start, width, and columns of each."""
            whole = (
                width - edge
                if isinstance(width, int)
                else b.sub(width, b.urem(width, llvm.i64(plan.columns)))
            )
            if p.n >= plan.columns:
                visit(0, whole, plan.columns)
            if edge:
                visit(whole, edge if isinstance(width, int) else b.sub(width, whole), edge)

        if plan.packs:
            for_panels(
                lambda j, run, columns: pack(plan, block.at(0, j), panels.at(j, 0), depth, run, columns)
            )
        with overlapping(b, p.m, plan.rows) as (i, repeated):
            rows, targets, adds = left.at(i, k), c.at(i, first_column), _adds(b, p, k)

            def multiply(start: Index, run: Index, columns: int) -> None:
                with loop(b, run, plan.columns) as j:
                    source = (
                        panel(plan, panels.at(start, 0), j) if plan.packs else block.at(0, start).at(0, j)
                    )
                    out = _Output(targets.at(0, start).pinned(0, j), adds, repeated)
                    _outer_tile(plan, rows, source, out, depth, columns)

            for_panels(multiply)


def lane_sums(b: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Each vector's sum, as one vector. Their number is a power of two, and at most their lane count."""
    count = len(vectors)
    while len(vectors) > 1 or llvm.lanes(vectors[0]) > count:
        # Adding neighbouring lanes of two vectors laid end to end keeps the sums in order.
        pairs = (
            list(zip(vectors[::2], vectors[1::2], strict=True)) if len(vectors) > 1 else [(vectors[0], None)]
        )
        size = llvm.lanes(vectors[0]) * min(len(vectors), 2)
        vectors = [
            b.fadd(llvm.shuffle(b, x, y, range(0, size, 2)), llvm.shuffle(b, x, y, range(1, size, 2)))
            for x, y in pairs
        ]
    return vectors[0]


def _inner_tile(plan: InnerPlan, left: Matrix, right: Matrix, depth: Index, count: int) -> Tile:
    """Sums whose lanes are still apart, over `depth` terms and then `count` more, fewer than a vector."""
    b, lanes = left.builder, plan.lanes

    def factors(k: Index, count: int = lanes) -> Factors:
        rows, columns = left.pinned(0, k), right.pinned(k, 0)
        return (
            [load_first(b, rows.address(i, 0), count, lanes) for i in range(plan.rows)],
            [load_first(b, columns.address(0, j), count, lanes) for j in range(plan.columns)],
        )

    def sums(add: MultiplyAdd) -> Tile:
        tile = _zeros(plan.product, lanes, plan.rows, plan.columns)
        if depth != 0:
            tile = _sum_outer_products(b, tile, depth, lanes, factors, add)
        return _add_outer_product(b, tile, factors(depth, count), add) if count else tile

    return summed(b, sums, plan.product.zero_wins)


def emit_inner_products(b: ir.IRBuilder, plan: InnerPlan, left: Matrix, right: Matrix, c: Matrix) -> None:
    """For operands that are both dense along k, where transposing one would cost more than it gains."""
    p = plan.product

    def add_terms(k: Index, depth: Index, count: int) -> None:
        with (
            overlapping(b, p.n, plan.columns) as (j, repeated_columns),
            overlapping(b, p.m, plan.rows) as (i, repeated),
        ):
            tile = _inner_tile(plan, left.at(i, k), right.at(k, j), depth, count)
            out = _Output(c.pinned(i, j), _adds(b, p, k), repeated)
            rows = [row.pointer for row in out.rows(plan.rows, -p.m % plan.rows, plan.columns)]
            sums = [lane_sums(b, row) for row in tile]
            totals = out.plus_old(sums, lambda row: llvm.load_vector(b, rows[row], plan.columns))
            fresh = None
            if p.n % plan.columns:
                positions = ir.Constant(ir.VectorType(llvm.I64, plan.columns), list(range(plan.columns)))
                fresh = b.icmp_signed(">=", positions, llvm.splat(b, repeated_columns, plan.columns))
            for total, row in zip(totals, rows, strict=True):
                llvm.store_vector(b, total, row, fresh)

    last = (ceil_div(p.k, plan.depth) - 1) * plan.depth
    if last:
        with loop(b, last, plan.depth) as k:
            add_terms(k, plan.depth, 0)
    add_terms(last, p.k - last - p.k % plan.lanes, p.k % plan.lanes)

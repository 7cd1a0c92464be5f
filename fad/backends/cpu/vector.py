"""Emits an innermost loop in vector lanes.

The body is emitted at most twice: once for whole vectors on which every test of the position is
known to hold, and once under a mask, for the edges and the tail.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping

import numpy as np
from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu import jit, maths, simd
from fad.backends.cpu.zero_wins import strong_multiply_add
from fad.backends.llvm import I1, I32, I64, arithmetic, constant, i64, intrinsic, lanes, splat
from fad.backends.llvm.arithmetic import number, operate
from fad.backends.llvm.scalars import Scalars
from fad.loops.exprs import Apply, Buffer, Expr, Inside, Load, empty_part, load
from fad.loops.index import Index
from fad.loops.statements import Loop, Store
from fad.tape import BOOL

_SUM_BLOCK = 64  # vectors added in a row, before the partial sum joins the total
_PREFETCH_BYTES, _UNCACHED_BYTES = 8192, 2**21
_INTERLEAVED = 4  # the largest stride that is loaded whole and shuffled, rather than gathered

Bound = tuple[Index, int]  # 0 <= index < extent
Sum = tuple[Buffer, Index, str | None, object]


def _sum_key(store: Store) -> Sum:
    return store.buffer, store.index, store.combine, store.value.dtype


def _steps(kind: ir.Type, count: int, stride: int = 1) -> ir.Value:
    return ir.Constant(ir.VectorType(kind, count), [stride * k for k in range(count)])


class _Body(maths.Scalars):
    """One vector of iterations, starting at `first`. A value that all lanes share stays a scalar."""

    def __init__(
        self,
        outer: Scalars,
        loop: Loop,
        count: int,
        sums: Mapping[Sum, ir.Value],
        first: ir.Value,
        mask: ir.Value | None,
        holds: Collection[Bound] = (),
    ) -> None:
        positions = outer.b.add(splat(outer.b, first, count), _steps(I64, count))
        super().__init__(outer.b, outer.address, {**outer.axes, loop.axis: positions})
        self.loop, self.count, self.sums, self.mask, self.holds = loop, count, sums, mask, holds
        # Between short rows of a large array other work is done, which the processor's own prefetcher sits out.
        is_short_row = loop.axis.extent * 8 <= _PREFETCH_BYTES
        ways = collections.Counter(access.buffer for access in loop.accesses)
        self.ahead = {b for b, n in ways.items() if n == 1 and is_short_row and b.nbytes > _UNCACHED_BYTES}
        self.first_lane = {**outer.axes, loop.axis: first}
        self.private: dict[tuple[Buffer, Index], ir.Value] = {}
        self._rows: dict[tuple[Buffer, Index], ir.Value] = {}
        for store in loop.body:
            assert isinstance(store, Store)
            self.store(store)

    def inside(self, index: Index, extent: int) -> ir.Value:
        return I1(1) if (index, extent) in self.holds else super().inside(index, extent)

    def _active(
        self, buffer: Buffer, index: Index, guarded: bool, when: ir.Value | None = None
    ) -> ir.Value | None:
        """The lanes that touch memory, or None for all."""
        is_safe = not guarded or (index, buffer.size) in self.holds
        mask = self.both(self.both(self.mask, when), None if is_safe else self.inside(index, buffer.size))
        return None if mask is None else splat(self.b, mask, self.count)

    def read(self, buffer: Buffer, index: Index, guarded: bool) -> ir.Value:
        if buffer in self.loop.private:  # unset only where a guarded read is discarded
            return self.private.get((buffer, index), number(0, buffer.dtype))
        if self.loop.stride(index) == 0:
            return super().read(buffer, index, guarded)
        return self.from_memory(buffer, self._transfer(buffer, index, self._active(buffer, index, guarded)))

    def store(self, store: Store) -> None:
        b, buffer, index = self.b, store.buffer, store.index
        when = store.when and self.value(store.when)
        if _sum_key(store) in self.sums:
            slot = self.sums[_sum_key(store)]
            before, mask = b.load(slot), self.both(self.mask, when)
            after = self._combined(store, before)
            b.store(after if mask is None else b.select(mask, after, before), slot)
            return
        if buffer in self.loop.private:
            before = self.read(buffer, index, False)
            value = self._combined(store, before)
            self.private[buffer, index] = (
                value if when is None else operate(b, "where", buffer.dtype, when, value, before)
            )
            self.forget(buffer)
            return
        mask = self._active(buffer, index, store.guarded, when)
        before = self.from_memory(buffer, self._transfer(buffer, index, mask)) if store.combine else None
        value = self._combined(store, before)
        self._transfer(buffer, index, mask, self.to_memory(buffer, splat(b, value, self.count)))
        self.forget(buffer)
        if mask is self.mask and not index.exprs:
            self.remember(load(buffer, index, trusted=True), value)

    def _combined(self, store: Store, before: ir.Value | None) -> ir.Value:
        b, dtype = self.b, store.value.dtype
        if store.combine is None:
            return self.value(store.value)
        assert before is not None
        if llvm.element(before.type) != arithmetic.register_type(dtype):
            wide = store.buffer.dtype
            return operate(
                b, store.combine, wide, before, arithmetic.cast(b, self.value(store.value), dtype, wide)
            )
        match store.combine, store.value:
            case "add", Apply(name="strong_multiply") if store.value in self._known:
                pass  # to fuse it, its factors would be masked a second time
            case "add", Apply(name="multiply" | "strong_multiply" as name, operands=factors) if (
                dtype.kind == "f" and dtype.itemsize >= 4
            ):
                terms = llvm.spread(b, [*map(self.value, factors), before])
                return (
                    intrinsic(b, "fmuladd", *terms) if name == "multiply" else strong_multiply_add(b, *terms)
                )
        return operate(b, store.combine, dtype, before, self.value(store.value))

    def _transfer(
        self, buffer: Buffer, index: Index, mask: ir.Value | None, value: ir.Value | None = None
    ) -> ir.Value:
        """Loads the lanes' elements or, given a value, stores them."""
        b, count, stride = self.b, self.count, self.loop.stride(index)
        if stride and abs(stride) > _INTERLEAVED and mask is None:
            return self._lane_by_lane(buffer, index, stride, value)
        if not stride or abs(stride) > _INTERLEAVED:
            return self._scattered(buffer, index, mask, value)
        lowest = min(stride * (count - 1), 0)
        place = self._first(buffer, index + lowest)
        offsets = [stride * lane - lowest for lane in range(count)]
        span = count << (abs(stride) - 1).bit_length()
        owners = [offsets.index(k) if k in offsets else count for k in range(span)]
        if stride != 1 and (mask is not None or span > count):
            all_lanes = ir.VectorType(I1, count)
            mask = llvm.shuffle(
                b, constant(all_lanes, 1) if mask is None else mask, constant(all_lanes, 0), owners
            )
        if value is None:
            if stride == 1 and buffer in self.ahead:
                for line in range(0, count * buffer.dtype.itemsize, 64):
                    simd.prefetch(b, place, _PREFETCH_BYTES + line)
            loaded = simd.load_vector(b, place, span, mask)
            return loaded if stride == 1 else llvm.shuffle(b, loaded, None, offsets)
        simd.store_vector(b, value if stride == 1 else llvm.shuffle(b, value, None, owners), place, mask)
        return value

    def _first(self, buffer: Buffer, index: Index) -> ir.Value:
        """The address in the first lane. Those a constant apart share their arithmetic, which keeps the IR short."""
        row = buffer, index - index.offset
        if index.exprs or row not in self._rows:
            self._rows[row] = self.b.gep(self.address(buffer), [self.index(row[1], self.first_lane)])
        return self.b.gep(self._rows[row], [i64(index.offset)]) if index.offset else self._rows[row]

    def _lane_by_lane(self, buffer: Buffer, index: Index, stride: int, value: ir.Value | None) -> ir.Value:
        """Scalar loads and stores at fixed distances beat the processor's own gather and scatter."""
        b = self.b
        first = self._first(buffer, index)
        loaded = ir.Constant(ir.VectorType(first.type.pointee, self.count), ir.Undefined)
        for lane in range(self.count):
            place, position = b.gep(first, [i64(stride * lane)]), I32(lane)
            if value is None:
                loaded = b.insert_element(loaded, b.load(place), position)
            else:
                b.store(b.extract_element(value, position), place)
        return loaded

    def _scattered(
        self, buffer: Buffer, index: Index, mask: ir.Value | None, value: ir.Value | None
    ) -> ir.Value:
        b, base = self.b, self.address(buffer)
        kind = ir.VectorType(base.type.pointee, self.count)
        places = simd.element_addresses(b, base, splat(b, self.index(index), self.count))
        mask = constant(ir.VectorType(I1, self.count), 1) if mask is None else mask
        name, align = (
            f"{llvm.suffix(kind)}.{llvm.suffix(places.type)}",
            I32(buffer.dtype.itemsize),
        )
        if value is None:
            return llvm.call(
                b, f"llvm.masked.gather.{name}", kind, places, align, mask, ir.Constant(kind, None)
            )
        return llvm.call(b, f"llvm.masked.scatter.{name}", llvm.VOID, value, places, align, mask)


def _nodes(loop: Loop) -> dict[Expr, None]:
    return {node: None for s in loop.body for expr in s.own_exprs() for node in (*expr.nodes, expr)}


def _lane_count(loop: Loop, nodes: Collection[Expr], has_sums: bool) -> int:
    dtypes = {node.dtype for node in nodes if node.axes} - {BOOL} or {node.dtype for node in nodes}
    widest = max(dtype.itemsize for dtype in {d for d in dtypes if d.kind == "f"} or dtypes)
    count = jit.target().vector_bytes // max(widest, 4)
    cost = sum(node.weight for node in nodes if isinstance(node, Apply))
    is_dense = all(loop.stride(node.index) in (0, 1, -1) for node in nodes if isinstance(node, Load))
    if has_sums and is_dense and cost <= 12 and loop.axis.extent >= 16 * count:
        count *= 4 if cost <= 4 else 2  # several registers, or each addition would wait for the last
    return min(count, 1 << (loop.axis.extent - 1).bit_length())


def _edge_tests(loop: Loop, nodes: Collection[Expr]) -> list[Bound]:
    """The tests that hold on one unbroken range of iterations."""
    bounds = [(node.index, node.extent) for node in nodes if isinstance(node, Inside)]
    accesses = (item for item in (*nodes, *loop.body) if isinstance(item, Load | Store) and item.guarded)
    bounds += [(access.index, access.buffer.size) for access in accesses]
    return [bound for bound in dict.fromkeys(bounds) if loop.stride(bound[0]) in (1, -1)]


def emit_lanes(outer: Scalars, loop: Loop, stop: ir.Value) -> None:
    b, nodes = outer.b, _nodes(loop)
    stop = intrinsic(b, "smax", stop, i64(0)) if loop.limit else stop
    stores = [s for s in loop.body if isinstance(s, Store)]
    totals = {
        _sum_key(s): s
        for s in stores
        if s.combine and s.buffer not in loop.private and loop.stride(s.index) == 0
    }
    count, extent = _lane_count(loop, nodes, bool(totals)), loop.axis.extent
    sums = {key: llvm.stack_slot(b, number(0, s.value.dtype, count).type) for key, s in totals.items()}
    tests = _edge_tests(loop, nodes)
    has_tail = loop.limit is not None or extent % count != 0
    # Masks are nearly free with AVX-512, so a long body is not worth compiling twice.
    is_all_masked = extent < 2 * count or (jit.target().vector_bytes == 64 and len(nodes) > 200)

    def masked(first: ir.Value) -> None:
        left = b.trunc(intrinsic(b, "smin", b.sub(stop, first), i64(count)), I32)
        mask = b.icmp_signed("<", _steps(I32, count), splat(b, left, count)) if has_tail else None
        _Body(outer, loop, count, sums, first, mask)

    def run(start: ir.Value, end: ir.Value) -> None:
        for key, slot in sums.items():
            dtype = totals[key].value.dtype
            b.store(number(empty_part(str(totals[key].combine), dtype), dtype, count), slot)
        if is_all_masked or not (tests or has_tail):
            with llvm.counted(b, start, end, count) as first:
                masked(first)
        elif tests:
            low, high = _interior(outer, loop, tests, stop)
            with llvm.counted(b, start, end, count) as first:
                is_inside = b.and_(
                    b.icmp_signed(">=", first, low), b.icmp_signed("<=", b.add(first, i64(count)), high)
                )
                with b.if_else(is_inside, likely=True) as (inside, edge):
                    with inside:
                        _Body(outer, loop, count, sums, first, None, tests)
                    with edge:
                        masked(first)
        else:
            whole = b.and_(end, i64(-count))
            with llvm.counted(b, start, whole, count) as first:
                _Body(outer, loop, count, sums, first, None)
            with b.if_then(b.icmp_signed("<", whole, end)):
                masked(whole)
        for key, store in totals.items():
            total = _across_lanes(b, str(store.combine), store.value.dtype, b.load(sums[key]))
            maths.Scalars(b, outer.address, outer.axes).write(store, total, None)

    block = _SUM_BLOCK * count
    if totals and extent > 2 * block:
        with llvm.counted(b, i64(0), stop, block) as start:
            run(start, intrinsic(b, "smin", b.add(start, i64(block)), stop))
    else:
        run(i64(0), stop)


def _across_lanes(b: ir.IRBuilder, combine: str, dtype: np.dtype, x: ir.Value) -> ir.Value:
    """All lanes combined into a scalar, by halves."""
    while half := lanes(x) // 2:
        x = operate(b, combine, dtype, *(llvm.shuffle(b, x, None, range(k, k + half)) for k in (0, half)))
    return b.extract_element(x, I32(0))


def _interior(
    outer: Scalars, loop: Loop, tests: Collection[Bound], stop: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """The range of iterations on which all the tests hold."""
    b, low, high = outer.b, i64(0), stop
    at_start = maths.Scalars(b, outer.address, {**outer.axes, loop.axis: i64(0)})
    for index, extent in tests:
        rising = index if loop.stride(index) == 1 else Index(extent - 1) - index
        low = intrinsic(b, "smax", low, at_start.index(rising * -1))
        high = intrinsic(b, "smin", high, at_start.index(Index(extent) - rising))
    return low, high

"""Cuts large kernels into chunks for threads.

The chunks depend on the program alone, and partial results are combined in order, so a result is
the same to the last bit for any number of threads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

from fad.loops.exprs import Buffer, Rewriter, at_most, empty_part, inside, literal, load
from fad.loops.index import Axis, Index
from fad.loops.statements import (
    Block,
    Call,
    If,
    Loop,
    Order,
    Region,
    Store,
    private_buffers,
    rewrite,
    walk,
    work,
)
from fad.ops.contract import Matmul
from fad.schedule.dependence import shared_sums
from fad.schedule.memory import STACK_BYTES, copied_for_chunks
from fad.schedule.sizes import STEPPED_TILE, ceil_div, power_of_two_below
from fad.tape import DYNAMIC

THREADED_WORK = 600_000  # scalar operations, some 20 microseconds: well above the cost of waking threads
LIKELY_STEPS = 16  # of a loop without a bound, which may well be short
_CHUNK_WORK = THREADED_WORK // 4
_MOST_CHUNKS = 64
_MOST_COPIES = 16  # of an array that all chunks accumulate into
_MOST_LARGE_COPIES = 8  # of working memory too large for the stack, which each chunk brings into its cache
_WORK_PER_COPIED = 64  # operations for each element of such copies

_PRODUCT_CHUNK_WORK = 1_500_000
_PRODUCT_CHUNK_SIDE = 64  # thinner blocks spend too long packing the other operand
# Packing takes a larger share where both operands need it, and where zeros are skipped. Each asks for this much of c.
_PRODUCT_CHUNK_AREA = 128 * 256
LIBRARY_PRODUCT_WORK = 2 * 1024**3  # from here BLAS is as fast, and brings its own threads
_FLAT_SIDE = 1024  # a product with a side this short stays faster in fad's tiles, which pack less


def likely_work(loop: Loop) -> int:
    return work([loop], LIKELY_STEPS)


def _chunk_count(loop: Loop, sums: Collection[Buffer]) -> int:
    total = likely_work(loop)
    count = min(_MOST_CHUNKS, total // _CHUNK_WORK, loop.axis.extent)
    copied = sum(buffer.size for buffer in sums)
    if copied > _MOST_CHUNKS:
        count = min(count, _MOST_COPIES, total // (_WORK_PER_COPIED * copied))
    if any(buffer.nbytes > STACK_BYTES for buffer in private_buffers([loop])):
        count = min(count, _MOST_LARGE_COPIES)
    return loop.axis.extent if count >= loop.axis.extent else power_of_two_below(count)


def may_thread(loop: Loop, outer: Collection[Axis]) -> bool:
    sums = shared_sums(loop, outer) if loop.order is Order.ANY else None
    return sums is not None and _chunk_count(loop, sums) > 1


def threaded(loop: Loop, outer: Collection[Axis]) -> tuple[Loop, ...]:
    """A kernel, cut along its outermost axis if it is large enough."""
    if loop.axis.extent is DYNAMIC or likely_work(loop) < THREADED_WORK:
        return (loop,)
    match loop:
        case Loop(body=(Call() as call,), private=()):  # each call of a batch has outputs of its own
            has_own_threads = call.work >= LIBRARY_PRODUCT_WORK and not call.limits
            is_brief = isinstance(call.routine, Matmul) and likely_work(loop) < _PRODUCT_CHUNK_WORK
            return (loop if has_own_threads or is_brief else dataclasses.replace(loop, order=Order.THREADS),)
    if not may_thread(loop, outer):
        return (loop,)
    sums = shared_sums(loop, outer) or {}
    extent = loop.axis.extent
    length = ceil_div(extent, _chunk_count(loop, sums))
    length += -length % (128 if length > 1024 else 32) if length > 128 else 0  # whole vectors and cache lines
    if extent >= 4 * STEPPED_TILE and any(getattr(s, "order", None) is Order.SERIAL for s in walk(loop.body)):
        length += -length % STEPPED_TILE
    chunk, step = Axis.fresh(ceil_div(extent, length)), Axis.fresh(length)
    first = Index.of(chunk) * length

    body = rewrite(loop.body, Rewriter({loop.axis: first + Index.of(step)}))
    end = loop.limit or Index(extent)
    if extent % length and end.bounds[1] > extent:  # the chunks reach further than the axis
        end = at_most(end, extent)
    limit = end - first if loop.limit or extent % length else None
    used = loop.limit and (loop.limit + (length - 1)) // length
    return on_threads(chunk, Loop(step, body, limit=limit, private=loop.private), sums, used)


def on_threads(
    chunk: Axis, part: Loop, sums: Mapping[Buffer, str], used: Index | None = None
) -> tuple[Loop, ...]:
    """Runs `part` for each chunk that is `used`. Each accumulates into its own copies of the `sums`."""
    relocate = copied_for_chunks(sums, chunk)
    body = rewrite([part], Rewriter({}, relocate=relocate)) if sums else (part,)
    starts, ends = [], []
    for buffer, combine in sums.items():
        element = Axis.fresh(buffer.size)
        copy, place = relocate(buffer, Index.of(element))
        starts.append(
            _over(element, Store(copy, place, literal(empty_part(combine, buffer.dtype), buffer.dtype)))
        )
        ends.append(_over(element, Store(buffer, Index.of(element), load(copy, place), combine)))
    main = Loop(chunk, (*starts, *body), Order.THREADS, used)
    return (main, Loop(chunk, tuple(ends), Order.SERIAL, used)) if ends else (main,)


def _over(axis: Axis, store: Store) -> Loop | Store:
    return Loop(axis, (store,)) if axis.extent > 1 else store


def threaded_product(call: Call) -> Block:
    """A matrix product, cut into blocks of rows, of columns or of both."""
    (a, b), (c,) = call.inputs, call.outputs
    if a.shape[1] >= 16 * max(c.shape) and max(c.shape) < 4 * _PRODUCT_CHUNK_SIDE:
        return _product_by_depth(call)
    if c.strides[1] != 1:
        call = _transposed(call)
        (a, b), (c,) = call.inputs, call.outputs
    if (count := _block_count(call)) == 1:
        return (call,)
    assert isinstance(call.routine, Matmul)
    side = int(c.shape[1] > c.shape[0])
    extent = c.shape[side]
    routine = dataclasses.replace(call.routine, by_library=False)
    strips = 1 if side or call.limits else _strips(extent, c.shape[1], count)
    length, breadth = ceil_div(extent, count // strips), c.shape[1 - side] // strips
    length += -length % 16
    chunk = Axis.fresh(ceil_div(extent, length) * strips)
    first, beside = Index.of(chunk) // strips * length, Index.of(chunk) % strips * breadth

    def block(size: int) -> Block:
        (top, height), (left, width) = [(first, size), (beside, breadth)][:: -1 if side else 1]
        rows = lambda x: x._replace(start=x.start + top * x.strides[0], shape=(height, x.shape[1]))
        columns = lambda x: x._replace(start=x.start + left * x.strides[1], shape=(x.shape[0], width))
        return (
            dataclasses.replace(
                call,
                routine=routine,
                inputs=(rows(a), columns(b)),
                outputs=(rows(columns(c)),),
                work=call.work * size // extent // strips,
                limits=_limits_from(call, 2 * side, first),
            ),
        )

    return (_in_chunks(chunk, length, extent, block, strips),)


def _block_count(call: Call) -> int:
    """Into how many to cut the result. 1 also leaves a large product to BLAS."""
    assert isinstance(call.routine, Matmul)
    (a, b), (c,), is_masked = call.inputs, call.outputs, any(call.routine.is_masked)
    count = min(_product_chunks(call), max(c.shape) // _PRODUCT_CHUNK_SIDE)
    # BLAS may have more threads than there are chunks, which counts for more the longer the product takes.
    beats_library = is_masked or min(*a.shape, b.shape[1]) <= _FLAT_SIDE
    beats_library = beats_library and count >= 8 and call.work < 64 * LIBRARY_PRODUCT_WORK
    if not (beats_library or call.work < LIBRARY_PRODUCT_WORK or call.limits or call.routine.is_paired):
        return 1
    is_turned = a.strides[1] != 1 or call.routine.is_masked == (False, True)
    if area := _PRODUCT_CHUNK_AREA * (is_masked + is_turned):
        count = min(count // 2 if is_masked else count, max(math.prod(c.shape) // area, 2))
    return power_of_two_below(min(count, _MOST_COPIES))


def _product_chunks(call: Call) -> int:
    """A second thread is worth smaller chunks than further ones are."""
    count = call.work // _PRODUCT_CHUNK_WORK
    return 2 if count == 1 else count


def _transposed(call: Call) -> Call:
    """c.T = b.T @ a.T"""
    assert isinstance(call.routine, Matmul)
    turned = lambda regions: tuple(x._replace(shape=x.shape[::-1], strides=x.strides[::-1]) for x in regions)
    routine = dataclasses.replace(call.routine, is_masked=call.routine.is_masked[::-1])
    return Call(
        routine, turned(call.inputs[::-1]), turned(call.outputs), call.work, call.source, call.limits[::-1]
    )


def _strips(rows: int, columns: int, count: int) -> int:
    """Into how many equal parts to cut the columns too, since each block of rows packs its columns again."""
    strips = 1
    while columns % (32 * strips) == 0 and columns * count > 2 * rows * strips**2:
        strips *= 2
    return strips


def _limits_from(call: Call, axis: int, start: Index) -> tuple[Index | None, ...]:
    return tuple(limit - start if limit and d == axis else limit for d, limit in enumerate(call.limits))


def _product_by_depth(call: Call) -> Block:
    """A small result of a long sum: each chunk multiplies a part of the shared axis, and the parts are added."""
    (a, b), (c,) = call.inputs, call.outputs
    (m, n), depth, product = c.shape, a.shape[1], call.routine
    assert isinstance(product, Matmul)
    count = power_of_two_below(min(_product_chunks(call), _MOST_COPIES))
    if count == 1:
        return (call,)
    length = ceil_div(depth, count)
    chunk, pitch = Axis.fresh(ceil_div(depth, length)), m * n + -(m * n) % 16
    parts = Buffer(
        chunk.extent * pitch, c.buffer.dtype, "one product for each chunk of a long sum", call.source
    )

    def block(size: int) -> Block:
        left = a._replace(start=a.start + Index.of(chunk) * (length * a.strides[1]), shape=(m, size))
        right = b._replace(start=b.start + Index.of(chunk) * (length * b.strides[0]), shape=(size, n))
        own = Region(parts, Index.of(chunk) * pitch, (m, n), (n, 1))
        return (
            Call(
                dataclasses.replace(product, adds=False),
                (left, right),
                (own,),
                call.work * size // depth,
                call.source,
                _limits_from(call, 1, Index.of(chunk) * length),
            ),
        )

    row, column = Axis.fresh(m), Axis.fresh(n)
    place = c.start + Index.of(row) * c.strides[0] + Index.of(column) * c.strides[1]
    each = lambda store: Loop(row, (Loop(column, (store,), Order.LANES),))
    term = load(parts, Index.of(chunk) * pitch + Index.of(row) * n + Index.of(column))
    start = () if product.adds else (each(Store(c.buffer, place, literal(0, parts.dtype))),)
    total = Loop(chunk, (each(Store(c.buffer, place, term, "add")),), Order.SERIAL)
    return (_in_chunks(chunk, length, depth, block), *start, total)


def _in_chunks(chunk: Axis, length: int, extent: int, block: Callable[[int], Block], last: int = 1) -> Loop:
    """`block(size)` for each chunk, of which the `last` may be shorter."""
    body = block(length)
    if extent % length:
        body = (If(inside(Index.of(chunk), chunk.extent - last), body, block(extent % length)),)
    return Loop(chunk, body, Order.THREADS)

"""The Fourier transform on a GPU: by cuFFT, or by Stockham's passes, in which each thread sums one element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fad.errors import UnsupportedError
from fad.loops.exprs import Buffer, Expr, apply, as_index, inside, literal, load, position
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Call, Region, Statement, Store
from fad.ops.fourier import Transform, Way
from fad.schedule.gpu.nests import at_number, count, number, over
from fad.schedule.gpu.routines import aligned, element, is_aligned, place
from fad.schedule.gpu.statements import CUFFT, Fft, HasLibrary
from fad.tape import FLOAT, INDEX

LIBRARY_WORK = 20_000  # terms in all passes. Fewer share one block with the statements around them.
_MOST_ELEMENTS = 2**31  # in a plan of cuFFT's
_RADIX = 8
LARGEST_PRIME = 4096  # a pass takes this many terms for each element


def _radices(n: int) -> list[int]:
    found = []
    while n > 1:
        small = next((k for k in range(_RADIX, 1, -1) if n % k == 0), None)
        found.append(small or next((k for k in range(_RADIX, math.isqrt(n) + 1) if n % k == 0), n))
        n //= found[-1]
    return found


class _Passes:
    def __init__(self, op: Transform, call: Call, batch: Sequence[Axis]) -> None:
        self.op, self.call, self.dtype = op, call, call.outputs[0].buffer.dtype
        self.lines = [*batch, Axis.fresh(call.outputs[0].shape[0])]
        self.turns = Buffer(2 * op.n, self.dtype, "the roots of unity", call.source)

    def memory(self) -> Region:
        """A line for each of the call's."""
        n, start = self.op.n, ZERO
        for axis in self.lines:
            start = start * axis.extent + Index.of(axis)
        buffer = Buffer(
            count(self.lines) * 2 * n, self.dtype, "a pass of a Fourier transform", self.call.source
        )
        return Region(buffer, start * (2 * n), (n, 2), (1, n))

    def store(
        self, into: Region, at: Sequence[Index | Axis], value: Expr, combine: str | None = None
    ) -> Store:
        return Store(into.buffer, place(into, *at), value, combine, source=self.call.source)

    def roots(self) -> Block:
        k, sign = Axis.fresh(self.op.n), -1 if self.op.way in (Way.FORWARD, Way.OF_REAL) else 1
        step = literal(sign * 2 * math.pi / self.op.n, FLOAT)
        angle = apply("multiply", FLOAT, apply("cast", FLOAT, position(Index.of(k))), step)
        waves = (apply("cast", self.dtype, apply(name, FLOAT, angle, weight=24)) for name in ("cos", "sin"))
        return over([k], tuple(Store(self.turns, Index.of(k) * 2 + part, x) for part, x in enumerate(waves)))

    def read(self, into: Region) -> Block:
        """The whole complex sequence, whatever part of it the input holds."""
        (x,), n, k, zero = self.call.inputs, self.op.n, Axis.fresh(self.op.n), literal(0, self.dtype)
        at = lambda j, part: element(
            x, self.lines[-1], j, Index(part), trusted=self.op.way is not Way.TO_REAL
        )
        j = Index.of(k)
        parts = [at(j, 0), zero if self.op.way is Way.OF_REAL else at(j, 1)]
        if self.op.way is Way.TO_REAL:
            mirror = Index(n) - j
            real = apply("where", self.dtype, inside(j, n // 2 + 1), parts[0], at(mirror, 0))
            upper = apply(
                "where",
                self.dtype,
                inside(mirror - 1, (n - 1) // 2),
                apply("negative", self.dtype, at(mirror, 1)),
                zero,
            )
            parts = [real, apply("where", self.dtype, inside(j - 1, (n - 1) // 2), parts[1], upper)]
        return over([*self.lines, k], tuple(self.store(into, (k, Index(p)), v) for p, v in enumerate(parts)))

    def combine(self, source: Region, target: Region, done: int, radix: int) -> Block:
        """Joins transforms of length `done`, `radix` at a time."""
        n, dtype = self.op.n, self.dtype
        groups = n // (done * radix)
        group, high, low, term = map(Axis.fresh, (groups, radix, done, radix))
        k = Index.of(high) * done + Index.of(low)
        turn = as_index(apply("multiply", INDEX, position(k), position(Index.of(term) * groups))) % n
        a, b = (
            element(source, (Index.of(group) + Index.of(term) * groups) * done + Index.of(low), Index(p))
            for p in range(2)
        )
        c, d = (load(self.turns, turn * 2 + p, trusted=True) for p in range(2))
        times = lambda x, y: apply("multiply", dtype, x, y)
        terms = (
            apply("subtract", dtype, times(a, c), times(b, d)),
            apply("add", dtype, times(a, d), times(b, c)),
        )
        at = Index.of(group) * (done * radix) + k
        zeros = tuple(self.store(target, (at, Index(p)), literal(0, dtype)) for p in range(2))
        sums = tuple(self.store(target, (at, Index(p)), x, "add") for p, x in enumerate(terms))
        return over([*self.lines, group, high, low], (*zeros, *over([term], sums)))

    def write(self, source: Region) -> Block:
        (y,) = self.call.outputs
        k, parts = Axis.fresh(y.shape[1]), map(Index, range(y.shape[2]))
        return over(
            [*self.lines, k],
            tuple(self.store(y, (self.lines[-1], k, p), element(source, k, p)) for p in parts),
        )


def _in_place(region: Region, batch: Sequence[Axis]) -> Region | None:
    """All lines of a batch as one region, if cuFFT can take them where they lie."""
    line, (lines, n, parts) = Axis.fresh(count(batch) * region.shape[0]), region.shape
    start = region.start.substitute(at_number(batch, Index.of(line) // lines), as_index)
    start += Index.of(line) % lines * region.strides[0]
    step = start.stride(line) if line.extent > 1 else n * region.strides[1]
    if step is None or start != Index.of(line) * step or not is_aligned(region.buffer):
        return None
    is_whole = all(
        0 < stride < _MOST_ELEMENTS and stride % parts == 0 for stride in (step, region.strides[1])
    )
    is_paired = parts == 1 or region.strides[2] == 1
    if not (is_whole and is_paired and region.buffer.size < _MOST_ELEMENTS):
        return None
    return Region(region.buffer, ZERO, (line.extent, n, parts), (step, region.strides[1], 1))


def _on_cufft(op: Transform, call: Call, batch: Sequence[Axis]) -> Block:
    (x,), (y,) = call.inputs, call.outputs
    line = Axis.fresh(x.shape[0])

    def dense(like: Region) -> Region:
        _, n, parts = like.shape
        buffer, _ = aligned([*batch, line], n * parts, like.buffer.dtype, call.source)
        return Region(buffer, ZERO, (count([*batch, line]), n, parts), (n * parts, parts, 1))

    def copied(target: Region, row: Index, value: Callable[[Index, Index], Expr]) -> Block:
        k, parts = Axis.fresh(target.shape[1]), map(Index, range(target.shape[2]))
        stores = (
            Store(target.buffer, place(target, row, k, p), value(Index.of(k), p), source=call.source)
            for p in parts
        )
        return over([*batch, line, k], tuple(stores))

    def read(k: Index, part: Index) -> Expr:
        """NumPy ignores the imaginary parts that a real result has no use for, and cuFFT needs zeros there."""
        value = element(x, line, k, part)
        if op.way is not Way.TO_REAL or part == ZERO:
            return value
        return apply("where", value.dtype, inside(k - 1, (op.n - 1) // 2), value, literal(0, value.dtype))

    source, target = None if op.way is Way.TO_REAL else _in_place(x, batch), _in_place(y, batch)
    before: Block = ()
    after: Block = ()
    if source is None:
        source = dense(x)
        before = copied(source, number([*batch, line]), read)
    if target is None:
        target = result = dense(y)
        after = copied(y, Index.of(line), lambda k, part: element(result, number([*batch, line]), k, part))
    inputs, outputs = ((), (source, target)) if op.way is Way.TO_REAL else ((source,), (target,))
    return *before, Fft(inputs, outputs, call.source, op), *after


def transform(op: Transform, call: Call, batch: Sequence[Axis], has_library: HasLibrary) -> Block:
    radices, elements = _radices(op.n), count(batch) * call.inputs[0].shape[0] * op.n
    if (
        op.n > 1
        and elements * sum(radices) > LIBRARY_WORK
        and 2 * elements < _MOST_ELEMENTS
        and has_library(CUFFT)
    ):
        return _on_cufft(op, call, batch)
    if max(radices, default=1) > LARGEST_PRIME:
        raise UnsupportedError(
            f"on a GPU, a Fourier transform of length {op.n} needs cuFFT: it has a prime factor above {LARGEST_PRIME}.",
            "Install it with pip install '.[cufft]' in fad's folder, or pad to scipy.fft.next_fast_len.",
            call.source,
        )
    passes = _Passes(op, call, batch)
    source, target, done = passes.memory(), passes.memory(), 1
    block: list[Statement] = [*passes.roots(), *passes.read(source)]
    for radix in radices:
        block += passes.combine(source, target, done, radix)
        source, target, done = target, source, done * radix
    return (*block, *passes.write(source))

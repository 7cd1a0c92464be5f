"""The Fourier transform as loop nests for a GPU: Stockham's passes, in which each thread sums one element."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fad.errors import UnsupportedError
from fad.loops.exprs import Buffer, Expr, apply, as_index, inside, literal, load, position
from fad.loops.index import ZERO, Axis, Index
from fad.loops.statements import Block, Call, Region, Statement, Store
from fad.ops.fourier import Transform, Way
from fad.schedule.gpu.nests import count, over
from fad.schedule.gpu.routines import element, place
from fad.tape import FLOAT, INDEX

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


def transform(op: Transform, call: Call, batch: Sequence[Axis]) -> Block:
    radices = _radices(op.n)
    if max(radices, default=1) > LARGEST_PRIME:
        raise UnsupportedError(
            f"the CUDA back end has no Fourier transform of length {op.n}, which has a prime factor above {LARGEST_PRIME}.",
            "Pad it to scipy.fft.next_fast_len, or run this part on the CPU.",
            call.source,
        )
    passes = _Passes(op, call, batch)
    source, target, done = passes.memory(), passes.memory(), 1
    block: list[Statement] = [*passes.roots(), *passes.read(source)]
    for radix in radices:
        block += passes.combine(source, target, done, radix)
        source, target, done = target, source, done * radix
    return (*block, *passes.write(source))

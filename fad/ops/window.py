"""Primitives on regular windows of an array: reading one, writing one, and joining arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import SHORT, TINY, Array, Lowering, Point, is_tiny
from fad.loops.exprs import Expr, apply, inside, literal
from fad.ops.movement import Linear, or_zeros, plus, uniform, with_batch
from fad.ops.table import add, subtract
from fad.tape import BOOL, Atom, Maybe, Primitive, Shape, Type, full
from fad.tape.sizes import Extent, Size, capacity, padded, ragged, reduced

Spans = tuple[range, ...]  # for each axis, the positions that a window takes


def whole(n: Extent) -> Any:
    """The span of a whole axis. One whose length varies is its own span, which only `window` takes."""
    return n if type(n := reduced(n)) is Size else range(n)


def along(shape: Shape, axis: int, span: range) -> Spans:
    """The window that takes `span` along one axis and all of the others."""
    return tuple(span if d == axis else whole(n) for d, n in enumerate(shape))


def _extents(spans: Spans) -> Shape:
    return tuple(len(span) for span in spans)


def _slices(spans: Spans) -> tuple[Any, ...]:
    ends = (slice(s.start, s.stop if s.stop >= 0 else None, s.step) if s else slice(0) for s in spans)
    return (*ends, ...)


def _normal(spans: Sequence[range]) -> Spans:
    return tuple(s if len(s) > 1 else range(s[0], s[0] + 1) if s else range(0) for s in spans)


def _view(x: Array, spans: Spans) -> Array:
    return x.view(_extents(spans), lambda at: [i * s.step + s.start for i, s in zip(at, spans, strict=True)])


@dataclass(frozen=True)
class Window(Linear):
    spans: Spans

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        assert all(
            not s or (0 <= s[0] < n and 0 <= s[-1] < n) for s, n in zip(self.spans, x.shape, strict=True)
        )
        return Type(_extents(self.spans), x.dtype)

    def compute(self, *inputs: Any) -> Any:
        return inputs[0][_slices(self.spans)]

    def simplify(self, *inputs: Atom) -> Atom | None:
        (x,) = inputs
        match x.op:
            case Window(outer):
                picks = zip(outer, _slices(self.spans), strict=False)
                return window(x.operands[0], [span[pick] for span, pick in picks])
            case Update(spans, adds=False) if spans == self.spans:
                return x.operands[1]
            case Concatenate(axis) if len(x.operands) <= 64:
                span = self.spans[axis]
                for piece, place in zip(x.operands, x.op.places([p.shape for p in x.operands]), strict=True):
                    if span[0] in place and span[-1] in place:
                        moved = range(span.start - place.start, span.stop - place.start, span.step)
                        return window(piece, (*self.spans[:axis], moved, *self.spans[axis + 1 :]))
        return uniform(x, _extents(self.spans))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return update(or_zeros(total, inputs[0].type), cotangent, self.spans, adds=total is not None)

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return window(inputs[0], (range(size), *self.spans))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        return _view(inputs[0], self.spans)


def window(x: Atom, spans: Sequence[range]) -> Atom:
    if Size in map(type, spans):
        pairs = list(zip(x.shape, spans, strict=True))
        data = padded(ragged(padded(x), [n if type(s) is Size else int(n) for n, s in pairs]))
        spans = [range(n) if type(s) is Size else s for n, s in zip(data.shape, spans, strict=True)]
        return ragged(window(data, spans), [n if type(s) is Size else len(s) for n, s in pairs])
    return x if tuple(spans) == tuple(map(range, x.shape)) else Window(_normal(spans))(x)


Atom.operations["window"] = window


class Piecewise(Primitive):
    """Each element of the result comes from the input whose place it lies in."""

    cheap = True
    takes_complex = takes_half = True

    def keeps_to_edges(self, shapes: Sequence[Shape]) -> bool:
        """Whether the places meet only near the edges of the result."""
        raise NotImplementedError

    def chosen(self, *inputs: Array) -> Array:
        """The result as a choice for each element, which needs no memory."""
        raise NotImplementedError


@dataclass(frozen=True)
class Update(Piecewise):
    """The first input, with the second written or added to a window of it."""

    spans: Spans
    adds: bool
    overwrites = 0

    def result(self, *inputs: Type) -> Type:
        base, value = inputs
        assert Window(self.spans).result(base) == value
        return base

    def compute(self, *inputs: Any) -> Any:
        base, value = inputs
        result, place = np.array(base), _slices(self.spans)
        result[place] = result[place] + value if self.adds else value
        return result

    def simplify(self, *inputs: Atom) -> Atom | None:
        base, value = inputs
        if value.size == 0 or (
            not self.adds and value.op == Window(self.spans) and value.operands[0] is base
        ):
            return base
        if self.spans == tuple(map(range, base.shape)):
            return base + value if self.adds else value
        if not self.adds and base.op == self:
            return self(base.operands[0], value)
        if (
            not self.adds
            and value.op in (add, subtract)
            and 2 * value.size >= base.size > TINY
            and value.is_float
        ):
            old, change = (
                value.operands
            )  # of `u[1:-1] += change`, whose reverse then leaves the cotangent alone
            if old.op == Window(self.spans) and old.operands[0] is base:
                return Update(self.spans, adds=True)(base, change if value.op is add else -change)
        return None

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        if self.adds and tangents[1] is None:
            return tangents[0]
        return self(*(or_zeros(t, x.type) for t, x in zip(tangents, inputs, strict=True)))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        if i == 1:
            return plus(total, window(cotangent, self.spans))
        return plus(total, cotangent if self.adds else self(cotangent, full(inputs[1].type, 0)))

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return Update((range(size), *self.spans), self.adds)(*with_batch(size, mapped, inputs))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        base, value = inputs
        # A window that is most of the array is cheaper to select than to write over a copy, and it
        # fuses: a stencil's gradient becomes one pass that gathers from its neighbours.
        is_most = 2 * value.size >= base.size and all(abs(span.step) == 1 for span in self.spans)
        in_place = lowering.is_writable(base) and base.expr.buffers.isdisjoint(value.expr.buffers)
        if is_tiny(base.shape) or (is_most and not in_place):
            return self.chosen(base, value)
        if not base.expr.buffers.isdisjoint(value.expr.buffers) and lowering.is_writable(base):
            value = lowering.copy(value, "read from the array that it is written into")
        result = lowering.writable(base, "updated in part", value)
        lowering.assign(_view(result, self.spans), value, "add" if self.adds else None)
        return result

    def keeps_to_edges(self, shapes: Sequence[Shape]) -> bool:
        return all(
            span.step == 1 and (2 * len(span) > n or span.stop <= SHORT or span.start >= n - SHORT)
            for span, n in zip(self.spans, shapes[0], strict=True)
        )

    def chosen(self, *inputs: Array) -> Array:
        base, value = inputs
        return Array.of(base.shape, lambda at: self._select(base, value, at))

    def _select(self, base: Array, value: Array, at: Point) -> Expr:
        covered, source = literal(True, BOOL), []
        for index, span in zip(at, self.spans, strict=True):
            distance = (index - span.start) * (1 if span.step > 0 else -1)
            source.append(distance // abs(span.step))
            for test in (inside(source[-1], len(span)), inside(distance % abs(span.step), 1)):
                covered = apply("bitwise_and", BOOL, covered, test)
        new = apply("add", base.dtype, base.expr, value.at(source)) if self.adds else value.at(source)
        return apply("where", base.dtype, covered, new, base.expr)


def update(base: Atom, value: Atom, spans: Sequence[range], adds: bool = False) -> Atom:
    return Update(_normal([range(s) if type(s) is Size else s for s in spans]), adds)(base, value)  # type: ignore[call-overload]


@dataclass(frozen=True)
class Concatenate(Piecewise):
    axis: int

    def places(self, shapes: Sequence[Shape]) -> list[range]:
        """Where each piece goes along the axis."""
        ends = itertools.accumulate((shape[self.axis] for shape in shapes), initial=0)
        return [range(start, stop) for start, stop in itertools.pairwise(ends)]

    def result(self, *inputs: Type) -> Type:
        before, after = inputs[0].shape[: self.axis], inputs[0].shape[self.axis + 1 :]
        assert all(x == Type((*before, x.shape[self.axis], *after), inputs[0].dtype) for x in inputs)
        return Type((*before, sum(x.shape[self.axis] for x in inputs), *after), inputs[0].dtype)

    def compute(self, *inputs: Any) -> Any:
        return np.concatenate(inputs, self.axis)

    def simplify(self, *inputs: Atom) -> Atom | None:
        """An array that is put together again from its parts, as a Jacobian is from its blocks."""
        if not isinstance(inputs[0].op, Window):
            return None
        source, places = inputs[0].operands[0], self.places([x.shape for x in inputs])
        is_whole = source.type == self.result(*(x.type for x in inputs)) and all(
            x.op == Window(along(source.shape, self.axis, place)) and x.operands[0] is source
            for x, place in zip(inputs, places, strict=True)
        )
        return source if is_whole else None

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return self(*(or_zeros(t, x.type) for t, x in zip(tangents, inputs, strict=True)))

    def vjp(self, sweep: Any, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        (cotangent,) = cotangents
        assert cotangent is not None
        return [
            plus(total, window(cotangent, along(cotangent.shape, self.axis, place))) if active else None
            for total, active, place in zip(
                totals, sweep.active, self.places([x.shape for x in sweep.inputs]), strict=True
            )
        ]

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return concatenate(with_batch(size, mapped, inputs), self.axis + 1)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        type = self.result(*(x.type for x in inputs))
        if type.shape[self.axis] <= SHORT:  # the axis will be unrolled, and then the choices fold away
            return self.chosen(*inputs)
        if self._only_adds_ends(inputs):  # such as boundary values, where a choice costs less than a pass
            return self.chosen(*inputs)
        result = lowering.allocate(type, "joined from pieces")
        for piece, place in zip(inputs, self.places([x.shape for x in inputs]), strict=True):
            lowering.assign(_view(result, along(type.shape, self.axis, place)), piece)
        return result

    def keeps_to_edges(self, shapes: Sequence[Shape]) -> bool:
        *ends, longest = sorted(shape[self.axis] for shape in shapes)
        return len(ends) <= SHORT and sum(ends) <= min(2 * SHORT, longest)

    def chosen(self, *inputs: Array) -> Array:
        pieces = list(zip(inputs, self.places([x.shape for x in inputs]), strict=True))
        return Array.of(self.result(*(x.type for x in inputs)).shape, lambda at: self._select(pieces, at))

    def _only_adds_ends(self, pieces: Sequence[Array]) -> bool:
        """Whether all but one long piece are so short and cheap that every element can afford to compute them."""
        *ends, longest = sorted(pieces, key=lambda x: x.shape[self.axis])
        added = sum(x.shape[self.axis] for x in ends)
        return added <= min(SHORT, longest.shape[self.axis] // 16) and all(x.expr.cost <= 4 for x in ends)

    def _select(self, pieces: Sequence[tuple[Array, range]], at: Point) -> Expr:
        result = None
        for piece, place in pieces:
            index = at[self.axis] - place.start
            element = piece.at(
                (*at[: self.axis], index if len(place) > 1 else index * 0, *at[self.axis + 1 :])
            )
            result = apply("where", piece.dtype, inside(index, len(place)), element, result or element)
        assert result is not None
        return result


def concatenate(pieces: Sequence[Atom], axis: int = 0) -> Atom:
    filled = [piece for piece in pieces if capacity(piece.shape[axis])] or pieces[:1]
    return filled[0] if len(filled) == 1 else Concatenate(axis)(*filled)

"""The sums of a sparse leaf: just the rows that have a gradient, packed at the front of an array.

Each operation costs those rows only. In a trace it is a loop over blocks of them, which updates in place.
Outside one it fills the front of new zeros, whose other pages the system never has to provide.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fad import ops
from fad.api.loops import fori_loop
from fad.buffer.values import as_dtype, zeros
from fad.ops.complex.parts import Conjugate, conj
from fad.ops.elementwise import Cast
from fad.ops.gather import Scatter
from fad.ops.window import Update
from fad.tape import FLOAT, INDEX, Atom, Type, constant, full
from fad.trace.lifting import atom, lift, wrap
from fad.trace.trace import active_trace

NUMBER = np.dtype(np.int32)
_BLOCK = 4096  # elements


def _read(x: Any, rows: Any) -> Any:
    """x[rows], without the check of range that would have to come before any update in place."""
    return wrap(ops.gather(atom(x), [ops.cast(atom(rows), INDEX)], [0])) if active_trace() else x[rows]


def _written(x: Any, rows: Any, new: Any, combine: str | None = None) -> Any:
    """`x` with `new` at `rows`, or added there. A plain `x` is changed."""
    if active_trace():
        new = ops.broadcast(ops.cast(atom(new), x.dtype), (len(rows), *x.shape[1:]))
        return wrap(ops.scatter(atom(x), new, [ops.cast(atom(rows), INDEX)], [0], combine))
    if combine:
        np.add.at(x, rows, new)
    else:
        x[rows] = new
    return x


def _only(is_kept: Any, rows: Any) -> Any:
    return np.where(is_kept.reshape(len(rows), *[1] * (rows.ndim - 1)), rows, 0)


def _is_nonzero(rows: Any) -> Any:
    return np.any(rows != 0, axis=tuple(range(1, rows.ndim)))


class Terms(NamedTuple):
    """A gradient as rows to be added up. A row's number may repeat."""

    rows: Any
    values: Any

    @staticmethod
    def of(gradient: Any, dtype: np.dtype) -> Terms:
        if not active_trace():
            found = np.flatnonzero(_is_nonzero(gradient))
            return Terms(found, as_dtype(gradient[found], dtype))
        whole = atom(gradient)
        pieces = lookups(whole) or [(ops.iota(whole.shape[:1]), whole)]
        rows, values = (wrap(ops.concatenate(column)) for column in zip(*pieces, strict=True))
        return Terms(rows, as_dtype(values, dtype))


def lookups(gradient: Atom) -> list[tuple[Atom, Atom]] | None:
    """The rows and values that were put into zeros to make a gradient, or None if it was made another way."""
    pieces, pending, rest = [], [gradient], gradient.shape[1:]
    blank = lambda count: full(Type((count, *rest), gradient.dtype), 0)
    while pending:
        match (x := pending.pop()).op:
            case _ if x.fill == 0:
                pieces.append((full(Type((0,), INDEX), 0), blank(0)))
            case Scatter((0, *others) as axes, "add"):
                base, value, *indices = x.operands
                rows, *columns = (ops.reshape(index, (index.size,)) for index in indices)
                value = ops.reshape(value, (rows.size, *value.shape[indices[0].ndim :]))
                if others:
                    value = ops.scatter(
                        blank(rows.size), value, [ops.iota(rows.shape), *columns], axes, "add"
                    )
                pieces.append((rows, value))
                pending.append(base)
            case Update((span, *spans), adds) if adds or x.operands[0].fill == 0:
                value = ops.update(blank(len(span)), x.operands[1], (range(len(span)), *spans))
                pieces.append((constant(np.array(span, INDEX)), value))
                pending.append(x.operands[0])
            case Conjugate() if (inner := lookups(x.operands[0])) is not None:
                pieces += [(rows, conj(values)) for rows, values in inner]
            case Cast() if not x.operands[0].is_complex and (inner := lookups(x.operands[0])) is not None:
                pieces += [(rows, ops.cast(values, x.dtype)) for rows, values in inner]
            case op if op is ops.table.add:
                pending += x.operands
            case _:
                return None
    return pieces


@dataclass(frozen=True)
class Rows:
    """Past `count`, all is zero. The last element of `rows` and of `places` takes the writes that are not wanted."""

    values: Any  # has the leaf's shape
    rows: Any  # the row of the leaf that each of the values is
    places: Any  # for each row of the leaf, its place among the values counted from 1, or 0
    count: Any

    PARTS = "", " rows", " places", " count"

    @staticmethod
    def empty(type: Type) -> Rows:
        index = Type((type.shape[0] + 1,), NUMBER)
        return Rows(zeros(type), zeros(index), zeros(index), zeros(Type((), INDEX)))

    @staticmethod
    def holding(type: Type, rows: np.ndarray, values: np.ndarray) -> Rows:
        """From plain arrays of distinct rows."""
        made, count = Rows.empty(type), len(rows)
        made.values[:count], made.rows[:count], made.places[rows] = values, rows, np.arange(1, count + 1)
        return replace(made, count=np.array(count, INDEX))

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.values, self.rows, self.places, self.count

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def terms(self) -> Terms:
        """Views of the rows that are held, outside a trace."""
        return Terms(self.rows[: self.count], self.values[: self.count])

    def copy(self) -> Rows:
        if active_trace():
            return Rows(*(lift(x).copy() for x in self.arrays))
        return Rows.holding(Type(self.values.shape, self.dtype), *self.terms())

    def fold(self, step: Callable[[Any, Any, Any], Any], carry: Any, when: Any = True) -> Any:
        """Runs `carry = step(slots, is_own, carry)` over the values. A last block is filled by repeating a slot."""
        count: Any = np.where(when, self.count, 0)
        if not active_trace():
            return step(np.arange(count), np.ones(count, bool), carry)
        size = max(min(_BLOCK // math.prod(self.values.shape[1:]), len(self.values), 256), 1)

        def block(number: Any, carry: Any) -> Any:
            slots = number * size + np.arange(size)
            return step(np.minimum(slots, count - 1), slots < count, carry)

        return fori_loop(0, (count + (size - 1)) // size, block, carry)

    def cleared(self, when: Any = True) -> Rows:
        if not active_trace():
            return Rows.empty(Type(self.values.shape, self.dtype)) if when else self.copy()

        def step(slots: Any, _: Any, carry: Any) -> Any:
            values, rows, places = carry
            places = _written(places, _read(rows, slots), 0)
            return _written(values, slots, 0), _written(rows, slots, 0), places

        values, rows, places = self.fold(step, self.arrays[:3], when)
        return Rows(values, rows, places, np.where(when, 0, self.count))

    def __mul__(self, factor: Any) -> Rows:
        own = self.copy()
        step = lambda slots, _, values: _written(values, slots, _read(values, slots) * factor)
        return replace(own, values=own.fold(step, own.values, factor != 1))

    def _taking(self, terms: Terms, is_given: Any) -> Rows:
        """Adds the terms that are given. Plain arrays are changed."""
        spare, turns = len(self.values), -1 - np.arange(len(terms.rows), dtype=NUMBER)
        is_unknown = is_given & (_read(self.places, terms.rows) == 0)
        # Of the terms for one new row, the one whose turn is left standing gives the row its place.
        places = _written(self.places, np.where(is_unknown, terms.rows, spare), turns)
        is_new = is_unknown & (_read(places, terms.rows) == turns)
        ends = self.count + np.cumsum(is_new)
        places = _written(places, np.where(is_new, terms.rows, spare), np.where(is_new, ends, 0))
        rows = _written(self.rows, np.where(is_new, ends - 1, spare), np.where(is_new, terms.rows, 0))
        slots = np.where(is_given, _read(places, terms.rows) - 1, 0)
        values = _written(self.values, slots, _only(is_given, terms.values), "add")
        return Rows(values, rows, places, self.count + np.sum(is_new))

    def plus(self, terms: Terms) -> Rows:
        """A row of zeros is no gradient."""
        return self.copy()._taking(terms, _is_nonzero(terms.values))

    def merged(self, other: Rows, when: Any = True) -> Rows:
        def step(slots: Any, is_own: Any, arrays: Any) -> Any:
            terms = Terms(_read(other.rows, slots), _read(other.values, slots))
            return Rows(*arrays)._taking(terms, is_own).arrays

        return Rows(*other.fold(step, self.copy().arrays, when))

    __add__ = merged

    def dense(self) -> Any:
        if active_trace():
            places = self.places[:-1]
            return _only(places > 0, _read(self.values, np.maximum(places - 1, 0)))
        return _written(np.zeros(self.values.shape, self.dtype), *self.terms())

    def showing(self, dense: Any) -> Rows:
        """The rows of `dense` that are held already, or are not zero."""
        own, every = self.copy(), np.arange(len(dense))
        blank = replace(own, values=zeros(Type(dense.shape, self.dtype)))
        return blank._taking(Terms(every, dense), (own.places[:-1] > 0) | _is_nonzero(dense))


class RowGradient(NamedTuple):
    """A sparse leaf's gradient: its sums, over the weight of a mean."""

    sums: Rows
    divisor: Any

    def _at(self, slots: Any) -> Any:
        return _read(self.sums.values, slots) / self.divisor

    def total(self, of: Callable[[Any], Any]) -> Any:
        """The float64 sum of a function of each element."""
        step = lambda slots, is_own, so_far: (
            so_far + np.sum(_only(is_own, as_dtype(of(self._at(slots)), FLOAT)))
        )
        return self.sums.fold(step, np.float64(0))

    def applied(self, update: Callable[..., Sequence[Any]], arrays: Sequence[Any], when: Any) -> list[Any]:
        """Traced arrays of the leaf's shape, with `update(gradient, *their rows)` in the rows that have a gradient."""

        def step(slots: Any, _: Any, arrays: list[Any]) -> list[Any]:
            rows = _read(self.sums.rows, slots)
            new = update(self._at(slots), *(_read(x, rows) for x in arrays))
            return [_written(x, rows, part) for x, part in zip(arrays, new, strict=True)]

        return self.sums.fold(step, list(arrays), when)

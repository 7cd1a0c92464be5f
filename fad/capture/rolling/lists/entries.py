"""Entries that a rolled loop writes into a lil or dok matrix. They are noted as it runs, and put in afterwards.

The loop cannot read the matrix meanwhile, so `K[i, j] += x` is noted as an addition. Any other read unrolls it.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from fad import ops
from fad.capture.rolling.lists.stacked import Stacked
from fad.capture.rolling.state import Outgrown, Record, scopes
from fad.capture.rolling.values.forms import Node, Number
from fad.capture.state.watcher import Watcher
from fad.errors import RollingError, UnsupportedError, logging_refusals
from fad.numpy.arrays.matrix_class import plain_array
from fad.numpy.protocol.operators import StandIn
from fad.numpy.scipy import objects
from fad.numpy.scipy.objects import Edit, operand
from fad.ops import table
from fad.tape import INDEX, Atom
from fad.trace.lifting import has_tracer, wrap
from fad.trace.tracer import Kind

_KEPT = ("_shape", "dtype", "maxprint")  # the fields that say nothing of the entries


def _is_listed(value: Any) -> bool:
    return objects.is_object(value) and getattr(type(value), "_format", None) in ("lil", "dok")


def _record(matrix: Any) -> Record:
    return objects.remembered(
        ("edits of", id(matrix)), lambda: Record(matrix, objects.home_of(matrix), Edits)
    )


def is_open(watcher: Watcher, value: Any) -> bool:
    """Whether this is a matrix that a loop is filling."""
    return _is_listed(value) and id(_record(value)) in watcher.rolling.stacked


def is_noted(watcher: Watcher, function: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether a call is a subscript for `note`. A read at a fixed place is none, until the loop is seen to write."""
    name = getattr(function, "__name__", "")
    if name not in ("__getitem__", "__setitem__") or not _is_listed(matrix := arguments[0]):
        return False
    is_looped = any(x.parent is objects.home_of(matrix) and x.counter is not None for x in scopes())
    if not is_looped or id(matrix) in watcher.captured:
        return False
    is_fit = (
        matrix.dtype.kind in "fc" and len(matrix.shape) == 2 and type(matrix).__module__.startswith("scipy.")
    )
    key = arguments[1] if type(arguments[1]) is tuple else arguments[1:2]
    ends = [(k.start, k.stop) if type(k) is slice else k for k in key]
    return is_fit and (name == "__setitem__" or has_tracer(ends) or is_open(watcher, matrix))


def note(watcher: Watcher, matrix: Any, key: Any, *value: Any) -> Any:
    """A subscript, or with a value an assignment."""
    edits = watcher.rolling.stacked.get(id(_record(matrix)))
    if edits is None:
        form = Node(tuple, (2,), (Number(INDEX, Kind.SCALAR), Number(matrix.dtype, Kind.SCALAR)))
        raise Outgrown(_record(matrix), form, 1)
    places = _places(matrix.shape, key)
    return edits.write(places, *value) if value else Entry(edits, places, edits.writes, None)


def _refuse() -> NoReturn:
    raise UnsupportedError("it reads a sparse matrix while it fills it, other than by += and -=.")


def _places(shape: tuple[int, int], key: Any) -> Atom:
    """Their positions in the flattened matrix."""
    key = key if type(key) is tuple else (key, slice(None))
    if len(key) != 2 or any(k is None or k is ... or objects.is_object(k) for k in key):
        raise UnsupportedError("it fills a sparse matrix through this kind of subscript.")
    rows, columns = (wrap(ops.iota((n,)))[k] for n, k in zip(shape, key, strict=True))  # type: ignore[index]
    rows, columns = operand(rows), operand(columns)
    if slice in map(type, key) and rows.ndim and columns.ndim:
        if rows.ndim + columns.ndim > 2:
            raise UnsupportedError("it fills a sparse matrix through this kind of subscript.")
        rows = rows[:, None]
    elif rows.ndim == 1 and not columns.ndim:
        rows = rows[:, None]
    return operand(rows * shape[1] + columns).atom


class Entry(StandIn):
    """Some of a matrix's entries, plus an `increment`. All that can be done with them is to put them back."""

    def __init__(self, edits: Edits, places: Atom, writes: int, increment: Any) -> None:
        self.edits, self.places, self.writes, self.increment = edits, places, writes, increment

    def __add__(self, other: Any) -> Entry:
        if objects.is_object(other) or type(other) is Entry:
            _refuse()
        more = operand(plain_array(other))
        if more.shape != self.places.shape:
            _refuse()
        total = more.copy() if self.increment is None else self.increment + more
        return Entry(self.edits, self.places, self.writes, total)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Entry:
        if objects.is_object(other) or type(other) is Entry:
            _refuse()
        value = operand(plain_array(other))
        return self + -(value if value.dtype.kind in "fc" else value.astype(float))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse()

    plain_type = property(lambda self: _refuse())  # type: ignore[assignment]
    __hash__ = object.__hash__


_USES = "abs array bool complex float format getitem int iter len mul neg pow rmul rsub rtruediv str truediv"
for _name in (*_USES.split(), "eq", "ge", "gt", "le", "lt", "ne"):
    setattr(Entry, f"__{_name}__", lambda *_, **__: _refuse())


class Edits(Stacked):
    """Each item is a place with its `Edit` flags, and a value. The matrix lacks its entries meanwhile."""

    real: Record

    def __init__(self, watcher: Watcher, real: Record, *rest: Any) -> None:
        super().__init__(watcher, real, *rest)
        earlier = watcher.rolling.stacked.get(id(real))
        fields = vars(real.subject)
        self._hidden: dict[str, Any] = {} if earlier is None else earlier._hidden
        self._hidden.update({name: fields.pop(name) for name in list(fields) if name not in _KEPT})
        self.writes, self._varies = 0, False

    def write(self, places: Atom, value: Any) -> None:
        dtype, flags = self.real.subject.dtype, Edit(0)
        if type(value) is Entry:
            is_same = value.edits is self and value.places is places and value.writes == self.writes
            if not is_same or value.increment is None:
                _refuse()
            value, flags = value.increment, Edit.ADDS
        if objects.is_object(value):
            raise UnsupportedError("it writes a sparse matrix into another.")
        given = operand(plain_array(value))
        if given.dtype.kind == "c" and dtype.kind != "c":
            raise UnsupportedError("it writes complex numbers into a real sparse matrix.")
        if given.squeeze().shape != tuple(n for n in places.shape if n != 1):
            if places.shape[1:] == (1,) and given.size > 1:
                raise UnsupportedError("it broadcasts an array into a column of a sparse matrix.")
            given = np.broadcast_to(given, places.shape)
        flags |= Edit.ZERO if given.atom.fill == 0 else Edit(0)
        self.writes, self._varies = self.writes + 1, self._varies or not _is_constant(given.atom)
        if not (count := places.size):
            return
        is_first = ops.cast(table.equal(ops.iota((count,)), 0), INDEX)
        codes = ops.reshape(places, (count,)) * int(Edit.PLACE) + int(flags) + is_first * int(Edit.FIRST)
        at = table.minimum(ops.iota((count,)) + self._advance(count), self.capacity - 1)
        for column, new in zip(
            self.columns, (codes, ops.cast(ops.reshape(given.atom, (count,)), dtype)), strict=True
        ):
            column.write((), ops.scatter(column.read(()), new, [at], [0], unique=count <= self.capacity))

    def approve(self) -> None:
        if objection := self._watcher.rolling.objection(self.source):
            raise UnsupportedError(objection)
        if not self._varies:  # SciPy then makes a constant matrix once
            raise UnsupportedError("it writes only constants into a sparse matrix.")

    def release(self) -> None:
        vars(self.real.subject).update(self._hidden)

    def finish(self, length: int) -> None:
        codes, values = (ops.window(column.read(()), [range(length)]) for column in self.columns)
        matrix, rolling = self.real.subject, self._watcher.rolling
        try:
            with logging_refusals():
                objects.hook(objects.ON_EDITS, matrix)(matrix, wrap(codes), values)  # type: ignore[misc]
        except UnsupportedError as error:  # it is too late to unroll the loop in this trace
            rolling.fatal = RollingError(error.what, self.source)
            raise rolling.fatal from None


def _is_constant(atom: Atom) -> bool:
    """Whether a value is made of constants and of the numbers of steps."""
    counters, pending, seen = {x.counter for x in scopes()}, [atom], set[Atom]()
    while pending:
        value = pending.pop()
        if value.depth < 0 or value in counters or value in seen:
            continue
        if value.depth == 0 or value.op is None:
            return False
        seen.add(value)
        pending += value.operands
    return True

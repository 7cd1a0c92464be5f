"""What code may ask about an array other than its values: flags, `flat` and dtypes."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from fad import ops
from fad.errors import UnsupportedAttributeError, UnsupportedError
from fad.numpy.arrays.selection import cycled
from fad.numpy.arrays.shapes import is_contiguous, transpose, with_layout
from fad.numpy.maths.complex import reinterpreted
from fad.numpy.protocol import steps
from fad.numpy.protocol.casting import stored
from fad.numpy.protocol.core import as_array, common_shape
from fad.numpy.protocol.operators import StandIn
from fad.numpy.protocol.registry import attribute, implements
from fad.tape import Type
from fad.trace.lifting import Array, lift, wrap
from fad.trace.tracer import FUNCTIONS, REWRITE, Kind, Tracer
from fad.trace.views import ReadOnly


class FlatIterator(Tracer):
    """`a.flat`: the elements in C order, whatever the layout. Reading copies, and writing reaches `a`."""

    __slots__ = ("base", "index")

    def __init__(self, array: Tracer) -> None:
        x = as_array(array)
        super().__init__(
            x.cell, (*x.steps, steps.Reshaped((x.size,))), Type((x.size,), x.dtype), x.kind, None
        )
        self.base, self.index = x, 0

    @property
    def coords(self) -> tuple[int, ...]:
        position = np.unravel_index(self.index % self.size, self.base.shape) if self.size else ()
        return tuple(map(int, position))

    def __iter__(self) -> FlatIterator:
        return self

    def __next__(self) -> Tracer:
        if self.index == self.size:
            raise StopIteration
        self.index += 1
        return FUNCTIONS[operator.getitem](self, self.index - 1)

    def __getitem__(self, key: Any) -> Tracer:
        return wrap(FUNCTIONS[operator.getitem](self, key).atom)

    def __setitem__(self, key: Any, value: Array) -> None:
        new = stored(value, self.dtype)
        if new.size > 1:  # too few values are repeated, and too many cut off
            places = self[key]
            new = ops.reshape(cycled(new, places.size), places.shape)
        if new.size:
            FUNCTIONS[operator.setitem](self, key, wrap(new if new.size > 1 else ops.reshape(new, ())))


def _set_flat(x: Tracer, value: Array) -> None:
    FlatIterator(x)[:] = value


def _set_shape(x: Tracer, shape: Any) -> None:
    view = x.reshape(shape)
    if view.cell is not x.cell or x.cell.on_write is not None:
        raise UnsupportedError(
            "fad cannot change the shape of an argument in place, or of an array that is not contiguous.",
            "Write `a = a.reshape(...)`.",
        )
    x.steps, x.type, x.strides = view.steps, view.type, view.strides


attribute("flat", FlatIterator)
Tracer.flat = property(FlatIterator, _set_flat)  # type: ignore[attr-defined]
Tracer.shape = Tracer.shape.setter(_set_shape)  # type: ignore[assignment, attr-defined, method-assign]


class Broadcast(StandIn):
    """np.broadcast, which is mostly asked for its shape."""

    plain_type = np.broadcast

    def __init__(self, *arrays: Array) -> None:
        self._arrays = [as_array(x) for x in arrays]
        self.shape = common_shape(*[x.shape for x in self._arrays])
        self.ndim = self.nd = len(self.shape)
        self.size, self.numiter, self.index = math.prod(self.shape), len(arrays), 0

    @functools.cached_property
    def iters(self) -> tuple[FlatIterator, ...]:
        return tuple(FlatIterator(steps.broadcast(x, self.shape)) for x in self._arrays)

    def __iter__(self) -> Broadcast:
        return self

    def __next__(self) -> tuple[Tracer, ...]:
        if self.index == self.size:
            raise StopIteration
        self.index += 1
        return tuple(map(next, self.iters))

    def reset(self) -> None:
        self.index = 0
        for iterator in self.iters:
            iterator.index = 0


FUNCTIONS[np.broadcast] = Broadcast


class Flags:
    """`a.flags`, by attribute or by key."""

    __slots__ = ("_array",)

    def __init__(self, array: Tracer) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return is_contiguous(with_layout(self._array))

    @property
    def f_contiguous(self) -> bool:
        return is_contiguous(with_layout(transpose(self._array)))

    contiguous = c_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    @property
    def writeable(self) -> bool:
        x = self._array
        is_locked = x.cell.read_only or any(isinstance(step, ReadOnly) for step in x.steps)
        return x.kind is Kind.ARRAY and not is_locked

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        x = self._array
        if bool(allowed) == self.writeable:
            return
        if allowed or x.cell.on_write is not None:
            raise UnsupportedError("fad can only make an array that the function created read-only.", REWRITE)
        x.steps = steps.broadcast(x, x.shape).steps

    def __getitem__(self, key: str) -> bool:
        return getattr(
            self, {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}.get(key, key.lower())
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedAttributeError(f"fad cannot trace ndarray.flags.{name}.", REWRITE)


attribute("flags", Flags)
attribute("strides", lambda x: tuple(n * x.dtype.itemsize for n in with_layout(x).strides or ()))


@implements(method="setflags")
def setflags(a: Tracer, write: Any = None) -> None:
    if write is not None:
        Flags(a).writeable = write


@implements(method="view", view=True)
def view(a: Tracer, dtype: Any = None, type: Any = None) -> Tracer:
    if (
        type is None
        and dtype not in (None, np.ndarray)
        and (other := reinterpreted(a, np.dtype(dtype))) is not None
    ):
        return other
    if type not in (None, np.ndarray) or not (dtype is None or dtype is np.ndarray or a.dtype == dtype):
        raise UnsupportedError(
            "fad cannot trace a view of an array as another type.", "Convert it with astype."
        )
    return steps.permuted(a, range(a.ndim))


def _shares_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    x, y = lift(a), lift(b)
    if x.cell is not y.cell and None in (x.cell.on_write, y.cell.on_write):
        return False
    if x.cell is y.cell and (x is y or not (x.steps and y.steps)):
        return x.kind is Kind.ARRAY and x.size * y.size > 0
    raise UnsupportedError("fad cannot tell whether these two arrays share memory.", REWRITE)


implements(np.shares_memory, np.may_share_memory)(_shares_memory)

# ---- Questions about dtypes, which NumPy answers for a stand-in


def _about_dtypes(function: Any) -> Any:
    return lambda *arguments, **options: function(
        *(x.blank(of_any_length=True) if isinstance(x, Tracer) else x for x in arguments), **options
    )


for _function in (np.result_type, np.can_cast, np.common_type, np.isscalar, np.finfo, np.iinfo):
    implements(_function)(_about_dtypes(_function))

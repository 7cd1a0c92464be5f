"""What the interpolators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fad.numpy.scipy.objects import (
    DELEGATE,
    KINDS,
    Access,
    check,
    doubles,
    field,
    fixed,
    fresh,
    operand,
    with_fields,
)
from fad.trace.tracer import FUNCTIONS


def register(model: Any) -> None:
    """Lets objects like this one hold tracers, and so too the one that it may leave its fields to."""
    KINDS.extend({type(model), type(getattr(model, DELEGATE, model))})


def spread(x: Any, like: Any) -> Any:
    """`x` with more axes at its end, to broadcast against `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def kept(x: Any) -> Any:
    """In double precision. SciPy keeps the very array if it is, and so sees later changes to it."""
    x = operand(x)
    return x if x.dtype in (np.float64, np.complex128) else doubles(x)


def contiguous(x: Any) -> Any:
    return FUNCTIONS[np.ascontiguousarray](x)


def stand_ins(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Plain data of these shapes. SciPy builds an object from them, and so checks all but the values."""
    return np.arange(x.size, dtype=x.dtype).reshape(x.shape), np.zeros(y.shape, y.dtype)


def check_increasing(x: Any) -> None:
    check(x[1:] > x[:-1], "`x` must be strictly increasing sequence.")


def check_finite(**arrays: Any) -> None:
    for name, x in arrays.items():
        check(np.isfinite(x), f"`{name}` must contain only finite values.")


def extrapolation(spline: Any, asked: Any) -> Any:
    chosen = field(spline, "extrapolate") if asked is None else fixed(asked, "`extrapolate`")
    return chosen if isinstance(chosen, str) else bool(chosen)


def evaluated(function: Callable[[Any], Any], points: Any, ends: Any, extrapolate: Any, axis: int) -> Any:
    """`function` takes a vector of points and gives a row for each. Their axes take the place of `axis`."""
    given, (first, last) = doubles(points), ends
    t = given.reshape(-1)
    if extrapolate == "periodic":
        t = first + (t - first) % (last - first)
    y = function(t)
    is_lost = (
        np.isnan(t) if extrapolate else ~((t >= np.minimum(first, last)) & (t <= np.maximum(first, last)))
    )
    y = np.where(spread(is_lost, y), np.nan, y).reshape(given.shape + y.shape[1:])
    return fresh(np.moveaxis(y, range(given.ndim), range(axis, axis + given.ndim)))


def periodic_integral(primitive: Callable[[Any], Any], a: Any, b: Any, first: Any, last: Any) -> Any:
    def from_start(t: Any) -> Any:
        turns = np.floor((t - first) / (last - first))
        return turns * (primitive(last) - primitive(first)) + primitive(t - turns * (last - first))

    return fresh(from_start(doubles(b)) - from_start(doubles(a)))


def changed(spline: Any, **values: Any) -> Any:
    """A new object of the same class, with some other fields."""
    twin = object.__new__(type(spline))
    for name in Access.fields(spline):
        own = field(spline, name)
        object.__setattr__(twin, name, changed(own) if name == DELEGATE and own is not None else own)
    return with_fields(twin, **values)

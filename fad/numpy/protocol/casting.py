"""The conversions and casts that NumPy refuses: numbers that do not fit, and the rules of `casting`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, RangeError
from fad.numpy.protocol.core import numpy_errors
from fad.ops import table
from fad.ops.complex.parts import imag, parts
from fad.tape import FLOAT, Atom
from fad.tape.dtypes import dtype_kind, real_of
from fad.trace.lifting import Array, convert, has_tracer, joined, lift
from fad.trace.trace import require, this_trace
from fad.trace.tracer import Kind, Tracer


def _fits(value: Atom, dtype: np.dtype) -> Atom:
    """Whether the whole part of each element lies in the range of an integer dtype."""
    limits = np.iinfo(dtype)
    if value.is_float:
        whole = table.trunc(ops.cast(value, FLOAT))
        return (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    own = np.iinfo(value.dtype)
    return (value >= max(limits.min, own.min)) & (value <= min(limits.max, own.max))


def _checked(value: Atom, dtype: np.dtype) -> Atom:
    """Each element as Python's `int` makes it, in an integer dtype that it has to fit."""
    span, limits = this_trace().ranges.get(value), np.iinfo(dtype)
    if value.is_float:
        require(~table.isnan(value), lambda _: ArgumentError("cannot convert float NaN to integer."))
    if not np.can_cast(value.dtype, dtype) and not (span and limits.min <= span[0] and span[1] <= limits.max):
        fault = lambda n: RangeError(f"Python integer {np.trunc(n):.0f} out of bounds for {dtype}.")
        require(_fits(value, dtype), fault, value)
    return ops.cast(value, dtype)


def stored(x: Array, dtype: np.dtype) -> Atom:
    """`np.array(x, dtype)`. Python's numbers have to fit an integer dtype, and so do the items of a list."""
    if dtype.kind not in "iu":
        return convert(x, dtype)
    if not has_tracer(x) and isinstance(x, int | float | list | tuple | range):
        with numpy_errors():
            return lift(np.array(x, dtype)).atom
    if isinstance(x, list | tuple):
        is_uniform = all(type(item) is Tracer for item in x) and len({(i.kind, i.dtype) for i in x}) == 1
        if is_uniform and _has_to_fit(x[0], dtype):  # one check serves them all
            return _checked(lift(x).atom, dtype)
        return joined([stored_item(item, dtype) for item in x])
    x = lift(x)
    return _checked(x.atom, dtype) if x.kind is Kind.NUMBER else ops.cast(x.atom, dtype)


def _has_to_fit(x: Tracer, dtype: np.dtype) -> bool:
    return x.kind is Kind.NUMBER or (x.kind is Kind.SCALAR and dtype.kind == "i")


def stored_item(x: Array, dtype: np.dtype) -> Atom:
    """Likewise an item of a list, or what is assigned to a view. There NumPy's scalars have to fit a signed dtype."""
    if isinstance(x, Tracer | np.generic) and dtype.kind in "iu" and _has_to_fit(lift(x), dtype):
        return _checked(lift(x).atom, dtype)
    return stored(x, dtype)


def require_same_value(x: Atom, dtype: np.dtype) -> None:
    """The rule `casting="same_value"`, which lets any number become a bool."""
    if dtype.kind == "b" or x.dtype.kind == "b" or dtype == x.dtype:
        return
    if "c" in (x.dtype.kind, dtype.kind):
        require(
            table.equal(imag(x), 0) | (dtype.kind == "c"),
            lambda _: ArgumentError("could not cast 'same_value'."),
        )
        for part in parts(x):
            require_same_value(part, real_of(dtype))
        return
    result = ops.cast(x, dtype)
    holds = table.equal(ops.cast(result, x.dtype), x)
    if dtype_kind(dtype) != "f":
        holds = holds & _fits(x, dtype)
    else:
        holds = holds | table.isnan(x) if x.is_float else holds & _fits(result, x.dtype)
    require(holds, lambda _: ArgumentError(f"could not cast 'same_value' {x.dtype} to {dtype}."))


def miniature(x: Any, make: Callable[[Any], Any]) -> Any:
    """`x` with `make(array)` in place of each array and traced number in it."""
    if type(x) in (list, tuple):
        return type(x)(miniature(item, make) for item in x)
    if isinstance(x, Tracer):
        return x.as_plain(make(x))
    return make(x) if isinstance(x, np.ndarray) else x


def check_casts(
    function: Any, arguments: tuple[Any, ...], options: dict[str, Any], result: Tracer, out: Tracer | None
) -> None:
    """Raises if `function` refuses this `dtype`, `casting` or `out`.

    Each function has rules of its own, so NumPy is asked, with arrays of one element.
    """
    fits = out is None or out.type == result.type
    if fits and options.get("dtype") is None and "casting" not in options:
        return
    small = lambda x: miniature(x, lambda array: np.zeros((1,) * array.ndim, array.dtype))
    arguments, options = small(arguments), {name: small(x) for name, x in options.items()}
    rules: dict[str, Any] = {name: options.pop(name) for name in ("dtype", "casting") if name in options}
    with np.errstate(all="ignore"):
        try:
            shape = np.shape(function(*arguments, **options))
        except (TypeError, ValueError, IndexError):  # the other arguments need the true sizes
            return
        if out is not None:
            rules["out"] = np.zeros(shape if out.shape == result.shape else (2, *shape), out.dtype)
        with numpy_errors():
            function(*arguments, **options, **rules)

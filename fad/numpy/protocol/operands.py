"""Takes in and checks the arguments of functions whose one body serves both plain arrays and tracers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, FadError
from fad.numpy.protocol.core import as_extent
from fad.tape import FLOAT, INDEX, Shape, Type
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import Extent, Size
from fad.trace.leaves import as_host
from fad.trace.lifting import has_tracer, is_weak, lift, wrap
from fad.trace.trace import require
from fad.trace.tracer import Tracer

Array = Any  # an ndarray or a tracer


def array(x: Any, name: str) -> Array:
    if has_tracer(x):
        return lift(x)
    if not hasattr(x, "__dlpack__"):
        try:
            x = np.asarray(x)
        except ValueError:
            raise DTypeError(f"{name} must be an array, but its items differ in shape.") from None
        if x.dtype.kind in "OSU":
            raise DTypeError(f"{name} must be an array of numbers, not {x.tolist()!r:.60}.")
    return np.asarray(as_host(x, name))


def converted(x: Array, dtype: Any) -> Array:
    """`x` in this dtype, even if it is a traced Python number."""
    if x.dtype == dtype and not is_weak(x):
        return x
    return wrap(ops.cast(x.atom, np.dtype(dtype))) if isinstance(x, Tracer) else x.astype(dtype)


def floats(required: dict[str, Any], **optional: Any) -> list[Array]:
    """The named operands in their common float dtype, and all traced if one is. An optional one may be None."""
    given = {**required, **{name: x for name, x in optional.items() if x is not None}}
    arrays = {name: array(x, name) for name, x in given.items()}
    for name, x in arrays.items():
        if x.dtype.kind == "c":
            raise DTypeError(f"{name} must be real, not {x.dtype}.")
    strong = [x.dtype for name, x in arrays.items() if not is_weak(given[name])]
    dtype = np.result_type(*strong) if any(dtype_kind(dtype) == "f" for dtype in strong) else FLOAT
    if has_tracer(list(arrays.values())):
        arrays = {name: lift(x) for name, x in arrays.items()}
    return [converted(arrays[name], dtype) if name in arrays else None for name in (*required, *optional)]


def integers(x: Any, name: str) -> Array:
    x = array(x, name)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"{name} must be integers, not {x.dtype}.", "Convert them with .astype(np.int64).")
    return x


def whole(value: Any, name: str, least: int | None = None) -> int:
    """A size or the like. A traced one gets a guard."""
    is_array = isinstance(value, Tracer | np.ndarray)
    is_int = (
        (not value.shape and value.dtype.kind in "iu")
        if is_array
        else isinstance(value, int | np.integer | Size)
    )
    if not is_int or isinstance(value, bool):
        raise DTypeError(f"{name} must be an int, not {value!r:.60}.")
    found = operator.index(value)
    if least is not None and found < least:
        raise ArgumentError(f"{name} must be at least {least}, not {found}.")
    return found


def extent(value: Any, name: str, least: int | None = None) -> Extent:
    """Like `whole`, but a length that varies stays a size at run time."""
    size = as_extent(value) if isinstance(value, Tracer) and value.type == Type((), INDEX) else value
    return size if type(size) is Size and (least is None or size >= least) else whole(size, name, least)


def sizes(value: Any, name: str, least: int = 0) -> Shape:
    """One int or a sequence of them, as a tuple."""
    return tuple(extent(n, name, least) for n in (value if isinstance(value, tuple | list) else [value]))


def pair(value: Any, name: str, least: int) -> tuple[int, int]:
    """One int for both axes of an image, or one for each."""
    values = sizes(value, name, least)
    if len(values) not in (1, 2):
        raise ArgumentError(f"{name} must be an int or a pair of them, not {values}.")
    return values[0], values[-1]


def choice(value: Any, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.60}.")
    return value


def check(holds: Array, values: Array, fault: Callable[[float], FadError]) -> None:
    """Raises the fault of the greatest value for which `holds` is false: now, or on every call if it is traced."""
    if isinstance(holds, Tracer):
        require(holds.atom, fault, None if values is None else lift(values).atom)
    elif not np.all(holds):
        raise fault(0.0 if values is None else float(np.max(np.asarray(values)[~holds])))


def number(value: Any, name: str) -> Array:
    """One float64. A new value does not recompile."""
    found = converted(array(value, name), FLOAT)
    if found.ndim:
        raise ArgumentError(f"{name} must be one number, not an array of shape {found.shape}.")
    return found


def setting(value: Any, name: str, most: float = np.inf) -> Array:
    """One float64 from 0 to `most`, such as a probability."""
    found = number(value, name)
    wanted = "0 or more" if most == np.inf else f"from 0 to {most:g}"
    check(
        (found >= 0) & (found <= most),
        found,
        lambda bad: ArgumentError(f"{name} must be {wanted}, not {bad:g}."),
    )
    return found

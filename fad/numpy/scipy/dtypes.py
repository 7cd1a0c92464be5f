"""The precision in which scipy.linalg takes small integers. It depends on the function and on SciPy's version."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.numpy.protocol.casting import miniature
from fad.numpy.protocol.core import as_array, as_dtype
from fad.trace.lifting import Array
from fad.trace.tracer import Tracer

_OPERANDS = ("a", "A", "b", "c_and_lower", "lu_and_piv")


def _is_small(x: Any) -> bool:
    """Whether this is an array of bools or of integers of up to 16 bits, or a factorisation that starts with one."""
    if type(x) is tuple:
        return bool(x) and _is_small(x[0])
    return isinstance(x, Tracer | np.ndarray) and x.dtype.kind in "biu" and x.dtype.itemsize <= 2


def _as_single(x: Any) -> Any:
    if not _is_small(x):
        return x
    return (_as_single(x[0]), *x[1:]) if type(x) is tuple else as_array(x).astype(np.float32)


def _regular(x: Array) -> np.ndarray:
    """A small array of the same dtype that every function can take: a unit matrix, or ones."""
    shape = [min(n, 2) for n in x.shape[-2:]]
    return np.eye(shape[0], shape[1], dtype=x.dtype) if x.ndim > 1 else np.ones(shape, x.dtype)


def _gives_single(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    small = lambda x: miniature(as_array(x) if type(x) is list else x, _regular)
    operands = {name: small(x) for name, x in options.items() if name in _OPERANDS}
    try:
        result = function(*map(small, arguments), **operands)
    except (TypeError, ValueError):  # the traced form says what is wrong
        return False
    return as_dtype(np.asarray(result[0] if isinstance(result, tuple) else result).dtype) == np.float32


def with_lapack_dtypes(function: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, with small integers as float32 where the installed `function` gives float32 for them."""

    @functools.wraps(body)
    def traced(*arguments: Any, **options: Any) -> Any:
        if any(map(_is_small, (*arguments, *options.values()))) and _gives_single(
            function, arguments, options
        ):
            arguments = tuple(map(_as_single, arguments))
            options = {name: _as_single(x) for name, x in options.items()}
        return body(*arguments, **options)

    return traced

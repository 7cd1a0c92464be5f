"""Functions that numba compiles. Their Python is traced, and their results get the dtypes that numba declares."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.capture.kinds import is_compiled
from fad.capture.values import settled
from fad.capture.watcher import Watcher
from fad.errors import UnsupportedError
from fad.numpy.core import as_array, lift
from fad.trace.trace import suspended
from fad.trace.tracer import FUNCTIONS, REWRITE


def route(watcher: Watcher, function: Any) -> Callable[..., Any] | None:
    """What to call in place of a function under `numba.njit` or `numba.vectorize`."""
    if not is_compiled(function):
        return None
    if type(function).__name__ == "DUFunc":
        return functools.partial(_elementwise, watcher, function)
    if not hasattr(function, "py_func"):
        return None
    body, signatures = watcher.callee(function.py_func), function.nopython_signatures
    is_declared = not function._can_compile and len(signatures) == 1
    return functools.partial(_declared, watcher, body, signatures[0]) if is_declared else body


def _declared(watcher: Watcher, body: Any, signature: Any, /, *args: Any, **kwargs: Any) -> Any:
    def converted(value: Any, declared: Any) -> Any:
        kind = np.sctypeDict.get(str(declared))  # None for arrays, which numba does not convert
        if kind is None or np.dtype(kind).kind not in "biuf":
            return value
        return settled(lift(watcher.callee(kind)(value)).item())

    given = [*map(converted, args, signature.args), *args[len(signature.args) :]]
    return converted(body(*given, **kwargs), signature.return_type)


def _elementwise(watcher: Watcher, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != function.nin:
        raise UnsupportedError(f"fad traces {function.__name__} only with its inputs, by position.", REWRITE)
    arrays = [as_array(x) for x in args]
    dtypes = [x.dtype for x in arrays]
    with suspended():
        function(*(np.zeros(0, dtype) for dtype in dtypes))  # numba now has a loop for them
        *inputs, output = function.ufunc.resolve_dtypes((*dtypes, None))
    vectorized = np.vectorize(watcher.callee(function._dispatcher.py_func), [output])
    cast = [x.astype(dtype) for x, dtype in zip(arrays, inputs, strict=True)]
    return settled(FUNCTIONS[np.vectorize.__call__](vectorized, *cast)[()])

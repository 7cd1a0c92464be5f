"""Kernels under `numba.stencil`. numba says how far one reaches, and loops call its Python for each element."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.capture.bytecode import operators
from fad.capture.calls.numba import frozen
from fad.capture.rolling.iteration import inlined
from fad.capture.state.values import canonical, mapped
from fad.capture.state.watcher import Watcher
from fad.errors import ShapeError
from fad.trace.lifting import lift
from fad.trace.trace import suspended
from fad.trace.tracer import Tracer

_dtypes: weakref.WeakKeyDictionary[Any, dict[Any, np.dtype]] = weakref.WeakKeyDictionary()


class _Around:
    """An array, indexed from one of its elements."""

    def __init__(self, watcher: Watcher, array: Any, centre: tuple[Any, ...]) -> None:
        self._watcher, self._array, self._centre = watcher, array, centre

    def __getitem__(self, key: Any) -> Any:
        def moved(offset: Any, at: Any) -> Any:
            return slice(offset.start + at, offset.stop + at) if type(offset) is slice else offset + at

        index = tuple(map(moved, key if type(key) is tuple else (key,), self._centre))
        return operators.load_item(self._watcher, self._array, index)


def _dtype(stencil: Any, args: tuple[Any, ...]) -> np.dtype:
    """That of the result. Running it on empty arrays also has numba check the kernel, and find its neighbourhood."""
    empty = mapped(lambda x: x.as_plain(np.zeros((0,) * x.ndim, x.dtype)) if type(x) is Tracer else x, args)
    key = tuple((type(x), np.ndim(x), np.asarray(x).dtype) for x in empty)
    known = _dtypes.setdefault(stencil, {})
    if key not in known:
        with suspended():
            known[key] = stencil(*empty).dtype
    return known[key]


def _element(
    watcher: Watcher, kernel: Any, args: Any, relative: list[bool], out: Any, centre: tuple[Any, ...]
) -> None:
    given = (_Around(watcher, x, centre) if moves else x for x, moves in zip(args, relative, strict=True))
    operators.store_item(watcher, out, centre, kernel(*given))


def call(
    watcher: Watcher, as_in_numba: Callable[..., Any], stencil: Any, /, *args: Any, out: Any = None
) -> Any:
    dtype, shape = watcher.unaudited(_dtype, stencil, args), lift(args[0]).shape
    function: types.FunctionType = frozen.of_stencil(stencil)
    absolute = stencil.options.get("standard_indexing", ())
    relative = [
        type(x) is Tracer and x.ndim > 0 and name not in absolute
        for name, x in zip(stencil.kernel_ir.arg_names, args, strict=True)
    ]
    for x, moves in zip(args, relative, strict=True):
        if moves and (
            x.ndim != len(shape) or any(n < least for n, least in zip(x.shape, shape, strict=True))
        ):
            raise ShapeError(f"an array of a stencil has the shape {x.shape}, and the first has {shape}.")
    if out is None:
        out = watcher.callee(np.full)(shape, stencil.options.get("cval", 0), dtype)
    elif "cval" in stencil.options:
        out[...] = stencil.options["cval"]
    ends = [
        (-min(0, low), canonical(n - max(0, high)))
        for n, (low, high) in zip(shape, stencil.neighborhood, strict=True)
    ]
    as_in_numba(
        inlined.nested,
        ends,
        functools.partial(_element, watcher, watcher.callee(function), args, relative, out),
    )
    return out

"""Random numbers inside numba's code, which has generators of its own behind `np.random` and `random`."""

from __future__ import annotations

import ctypes
import functools
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.capture.state import origins
from fad.trace.trace import suspended

_MODULES = "numpy.random", "random"


class _State(ctypes.Structure):
    """numba's `rnd_state_t`."""

    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint * 624),
        ("has_gauss", ctypes.c_int),
        ("gauss", ctypes.c_double),
        ("is_initialized", ctypes.c_int),
    )


@functools.cache
def _compiled(function: Any, count: int, keywords: tuple[str, ...]) -> Callable[..., Any]:
    """Takes all arguments by position. numba's code cannot pass on `**kwargs`."""
    import numba

    names = [f"a{k}" for k in range(count + len(keywords))]
    given = [*names[:count], *map("{}={}".format, keywords, names[count:])]
    return numba.njit(eval(f"lambda {', '.join(names)}: draw({', '.join(given)})", {"draw": function}))


class Generator:
    """Its methods have numba make each draw, since its algorithms are not all those of the module."""

    def __init__(self, module: types.ModuleType, address: str) -> None:
        self.module, self._address = module, address

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(self.module, name)

        def draw(_: Generator, /, *args: Any, **kwargs: Any) -> Any:
            with suspended():
                return _compiled(function, len(args), tuple(kwargs))(*args, *kwargs.values())

        draw.__name__, draw.__qualname__ = name, f"numba's {self.module.__name__}.{name}"
        return types.MethodType(draw, self)

    def rewinder(self) -> Callable[[], Any]:
        """A function that puts this thread's state back to where it is now."""
        from numba import _helperlib  # type: ignore[attr-defined]

        address, size = getattr(_helperlib, self._address)(), ctypes.sizeof(_State)
        return functools.partial(ctypes.memmove, address, ctypes.string_at(address, size), size)


NUMPYS, PYTHONS = Generator(np.random, "rnd_get_np_state_ptr"), Generator(random, "rnd_get_py_state_ptr")


def counterpart(function: Any) -> Any:
    """What numba's code calls for a function of `np.random` or `random`. None for any other."""
    if type(function) is types.MethodType and type(function.__self__) is Generator:
        return function
    if isinstance(function, type) or not origins.module_name(function).lstrip("_").startswith(_MODULES):
        return None
    name = getattr(function, "__name__", "")
    return next((getattr(x, name) for x in (NUMPYS, PYTHONS) if vars(x.module).get(name) is function), None)

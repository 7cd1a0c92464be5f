"""opaque: a function that is never traced, and that the compiled program calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from fad.capture.calls import opaque as calls
from fad.capture.state.watcher import active_watcher
from fad.runtime import pickling
from fad.runtime.compiled import name_of
from fad.runtime.decorator import check_callable

_F = TypeVar("_F", bound=Callable[..., Any])


class OpaqueFunction:
    """Called outside a trace, this is the function."""

    __wrapped__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f, watcher = self.__wrapped__, active_watcher()
        return f(*args, **kwargs) if watcher is None else calls.call(watcher, f, args, kwargs, name_of(f))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds else self

    def __repr__(self) -> str:
        return f"<opaque {name_of(self.__wrapped__)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self.__module__ != "__main__" and pickling.path_to(self)) or super().__reduce_ex__(protocol)


def opaque(f: _F) -> _F:
    """`f`, which is never traced: the compiled program calls it with real arrays and numbers. It must be pure."""
    check_callable(f, "opaque")
    return OpaqueFunction(f)  # type: ignore[return-value]

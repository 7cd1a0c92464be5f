"""Compiled functions as methods, where `self` is not counted among the arguments."""

from __future__ import annotations

import inspect
from types import MethodType
from typing import Any

from fad.errors import ArgumentError


class Opaque:
    """Passes an object by identity, even if it is a tree. As a dataclass, this would be one itself."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class BoundCompiled:
    """A compiled method, taken from an instance or from its class. `compiled` takes an Opaque `self` first."""

    def __init__(self, compiled: Any, bound: tuple[Any, ...], owner: type) -> None:
        self._compiled, self._bound, self._owner = compiled, bound, owner
        self.__doc__ = compiled.__doc__

    def _arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        given = self._bound + args
        if not given:
            raise ArgumentError(
                f"{self.__qualname__} is a method, so it needs an instance as its first positional argument."
            )
        return (Opaque(given[0]),) + given[1:]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*self._arguments(args), **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        self._compiled.compile(*self._arguments(args), **kwargs)

    def as_numba(self, *example_args: Any) -> Any:
        return self._compiled.as_numba(*self._arguments(example_args))

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":
            return inspect.signature(MethodType(self._compiled, self) if self._bound else self._compiled)
        if name not in ("cache_info", "cache_clear", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self._compiled, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if self._bound or instance is None:
            return self
        return BoundCompiled(self._compiled, (instance,), self._owner)

    def _identity(self) -> tuple[int, ...]:
        return id(self._compiled), *map(id, self._bound)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundCompiled) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return repr(self._compiled)

    def __reduce__(self) -> tuple[Any, ...]:
        """As the attribute of its class, which need not have the function's own name."""
        owner, name = next(
            (base, name)
            for base in self._owner.__mro__
            for name, item in vars(base).items()
            if type(item) is type(self._compiled) and vars(item).get("_method") is self._compiled
        )
        return _method_of, (owner, name, *self._bound)


def _method_of(owner: type, name: str, instance: Any = None) -> BoundCompiled:
    return vars(owner)[name].__get__(instance, owner)

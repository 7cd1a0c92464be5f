"""The transformations' types, by which a decorated function keeps its parameters for a type checker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from fad.runtime.runners import CacheInfo

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
_F = TypeVar("_F", bound=Callable[..., Any])
Function = Callable[..., Any]
Argnums = int | Sequence[int]


class CompiledFunction(Protocol[P, R]):
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def compile(self, *args: P.args, **kwargs: P.kwargs) -> None: ...
    def as_numba(self, *example_args: Any) -> Any: ...
    def cache_clear(self) -> None: ...
    def cache_info(self) -> CacheInfo: ...
    @overload
    def __get__(self, instance: None, owner: Any = None) -> CompiledFunction[P, R]: ...
    @overload
    def __get__(
        self: CompiledFunction[Concatenate[Any, Q], R], instance: object, owner: Any = None
    ) -> CompiledFunction[Q, R]: ...


class _Decorator(Protocol):
    def __call__(self, f: Callable[P, Any], /) -> CompiledFunction[P, Any]: ...


class _Preserver(Protocol):
    def __call__(self, f: Callable[P, R], /) -> CompiledFunction[P, R]: ...


class Derivative(Protocol):
    @overload
    def __call__(
        self, f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, *, backend: str | None = None
    ) -> CompiledFunction[P, Any]: ...
    @overload
    def __call__(
        self, *, argnums: Argnums = 0, has_aux: bool = False, backend: str | None = None
    ) -> _Decorator: ...


class Jacobian(Protocol):
    @overload
    def __call__(
        self,
        f: Callable[P, Any],
        argnums: Argnums = 0,
        has_aux: bool = False,
        *,
        holomorphic: bool = False,
        sparse: bool = False,
        backend: str | None = None,
    ) -> CompiledFunction[P, Any]: ...

    @overload
    def __call__(
        self,
        *,
        argnums: Argnums = 0,
        has_aux: bool = False,
        holomorphic: bool = False,
        sparse: bool = False,
        backend: str | None = None,
    ) -> _Decorator: ...


class Jit(Protocol):
    @overload
    def __call__(
        self,
        f: Callable[P, R],
        *,
        donate_argnums: Argnums = (),
        static_argnums: Argnums = (),
        backend: str | None = None,
    ) -> CompiledFunction[P, R]: ...
    @overload
    def __call__(
        self, *, donate_argnums: Argnums = (), static_argnums: Argnums = (), backend: str | None = None
    ) -> _Preserver: ...


class Checkpoint(Protocol):
    @overload
    def __call__(self, f: Callable[P, R], *, backend: str | None = None) -> CompiledFunction[P, R]: ...
    @overload
    def __call__(self, *, backend: str | None = None) -> _Preserver: ...


class Hvp(Protocol):
    @overload
    def __call__(
        self, f: Callable[Concatenate[Any, P], Any], *, backend: str | None = None
    ) -> CompiledFunction[Concatenate[Any, Any, P], Any]: ...
    @overload
    def __call__(self, *, backend: str | None = None) -> Hvp: ...


class Backward(Protocol):
    """A ParamSpec cannot be given the keywords `weight` and `skip_nonfinite`, so the parameters are left open."""

    @overload
    def __call__(
        self,
        f: Callable[..., Any],
        *,
        has_aux: bool = False,
        donate: bool = False,
        backend: str | None = None,
    ) -> CompiledFunction[..., tuple[Any, Any]]: ...
    @overload
    def __call__(
        self, *, has_aux: bool = False, donate: bool = False, backend: str | None = None
    ) -> Backward: ...


class _Ruled(Protocol[P, R]):
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: _Ruled[Concatenate[Any, Q], R], instance: object, owner: Any = None
    ) -> Callable[Q, R]: ...


class WithJvp(_Ruled[P, R], Protocol[P, R]):
    def defjvp(self, rule: _F) -> _F: ...
    def defjvps(self, *rules: Callable[..., Any] | None) -> None: ...


class WithVjp(_Ruled[P, R], Protocol[P, R]):
    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None: ...


class CustomJvp(Protocol):
    @overload
    def __call__(self, f: Callable[P, R], nondiff_argnums: Argnums = ()) -> WithJvp[P, R]: ...
    @overload
    def __call__(self, *, nondiff_argnums: Argnums = ()) -> CustomJvp: ...


class CustomVjp(Protocol):
    @overload
    def __call__(self, f: Callable[P, R], nondiff_argnums: Argnums = ()) -> WithVjp[P, R]: ...
    @overload
    def __call__(self, *, nondiff_argnums: Argnums = ()) -> CustomVjp: ...


class Vmap(Protocol):
    @overload
    def __call__(
        self, f: Callable[P, Any], in_axes: Any = 0, out_axes: Any = 0, *, backend: str | None = None
    ) -> CompiledFunction[P, Any]: ...
    @overload
    def __call__(self, *, in_axes: Any = 0, out_axes: Any = 0, backend: str | None = None) -> _Decorator: ...


_T = TypeVar("_T")


def as_a(protocol: Callable[..., _T]) -> Callable[[Any], _T]:
    """Gives a function one of these types, and does nothing at run time."""
    return lambda function: function

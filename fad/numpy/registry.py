"""Registers traced forms, and serves what they all share: `out`, fresh results and refused arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fad.errors import (
    UnsupportedError,
)
from fad.numpy.core import is_ordered, wrap, write_out
from fad.tape import Atom
from fad.trace.tracer import ATTRIBUTES, FUNCTIONS, REWRITE, Kind, Tracer, name_of

_F = TypeVar("_F", bound=Callable[..., Any])


def _fresh(result: Any, ordered: bool) -> Any:
    if isinstance(result, Atom):
        return wrap(result, ordered=ordered)
    if isinstance(result, Tracer):
        kind = Kind.SCALAR if result.kind is Kind.NUMBER else result.kind
        return wrap(result.atom, kind, ordered)
    if isinstance(result, list | tuple):
        items = [_fresh(item, ordered) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    return result


@functools.cache
def _from_out_on(function: Any) -> tuple[int, list[str]]:
    """The position of a NumPy function's `out` parameter, and the names of the positional ones from there."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 0, []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names.index("out"), names[names.index("out") :]) if "out" in names else (0, [])


def implements(*functions: Any, method: str | bool = False, view: bool = False) -> Callable[[_F], _F]:
    """Registers the traced form of NumPy functions, and of ndarray's method if `method` is set.

    It must also accept plain arrays, lists and numbers in every place. It may return atoms or
    tracers, in tuples or lists. They are given memory of their own, unless `view` says that the
    function deals with aliasing itself. `out` is served here, and the parameters that
    follow it in NumPy's signature arrive as keywords.
    """

    def register(body: _F) -> _F:
        signature = inspect.signature(body)
        serves_out = "out" not in signature.parameters

        @functools.wraps(body)
        def traced(*arguments: Any, **options: Any) -> Any:
            if serves_out and functions and len(arguments) > 1:
                start, names = _from_out_on(functions[0])
                if 0 < len(arguments) - start <= len(names):
                    options.update(zip(names, arguments[start:], strict=False))
                    arguments = arguments[:start]
            if "device" not in signature.parameters and options.get("device") in (None, "cpu"):
                options.pop("device", None)
            out = options.pop("out", None) if serves_out else None
            options = {name: value for name, value in options.items() if value is not np._NoValue}  # type: ignore[attr-defined]
            try:
                result = body(*arguments, **options)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from inside, not from the call
                    raise
                called = name_of(functions[0]) if functions else f"ndarray.{method}"
                raise UnsupportedError(
                    f"fad cannot trace {called} with these arguments: {error}.", REWRITE
                ) from None
            if not view:
                result = _fresh(result, is_ordered(arguments))
            return result if out is None else write_out(out, result, "unsafe")

        FUNCTIONS.update(dict.fromkeys(functions, traced))
        if method:
            name = method if isinstance(method, str) else functions[0].__name__
            ATTRIBUTES[name] = lambda self: functools.partial(traced, self)
        return traced  # type: ignore[return-value]

    return register


def attribute(name: str, getter: Callable[[Tracer], Any]) -> None:
    ATTRIBUTES[name] = getter

"""Registers traced forms, and serves what they all share: `out`, fresh results and refused arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container
from typing import Any, TypeVar

import numpy as np

from fad.errors import (
    UnsupportedError,
)
from fad.numpy.core import is_ordered, wrap, writable, write_out
from fad.tape import Atom
from fad.trace.tracer import ATTRIBUTES, FUNCTIONS, REWRITE, Kind, Tracer, name_of

_F = TypeVar("_F", bound=Callable[..., Any])


def _fresh(result: Any, ordered: bool) -> Any:
    if isinstance(result, Atom):
        return wrap(result, ordered=ordered)
    if isinstance(result, Tracer):
        kind = Kind.SCALAR if result.kind is Kind.NUMBER else result.kind
        return wrap(result.atom, kind, ordered and is_ordered(result))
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


def _changes_the_work(result: Tracer, out: Any) -> bool:
    """Whether NumPy may compute in the dtype of `out`, or refuse it. Each function has its own rule."""
    target = writable(out[0] if isinstance(out, tuple) else out)
    return target.dtype.kind.replace("u", "i") != result.dtype.kind.replace("u", "i")


def implements(
    *functions: Any, method: str | bool = False, view: bool = False, ordered: bool = True
) -> Callable[[_F], _F]:
    """Registers the traced form of NumPy functions, and of ndarray's method if `method` is set.

    It must also accept plain arrays, lists and numbers in every place. It may return atoms or
    tracers, in tuples or lists. They are given memory of their own, unless `view` says that the
    function deals with aliasing itself. They are taken to be in C order if the arguments are, unless
    `ordered` is false. `out` is served here, and the parameters that follow it in NumPy's signature
    arrive as keywords.
    """

    def register(body: _F) -> _F:
        parameters = inspect.signature(body).parameters
        serves_out = "out" not in parameters
        called = name_of(functions[0]) if functions else f"ndarray.{method}" if method else "this call"

        @functools.wraps(body)
        def traced(*arguments: Any, **options: Any) -> Any:
            if serves_out and functions and len(arguments) > 1:
                start, names = _from_out_on(functions[0])
                if 0 < len(arguments) - start <= len(names):
                    options.update(zip(names, arguments[start:], strict=False))
                    arguments = arguments[:start]
            out = options.pop("out", None) if serves_out else None
            options = {name: x for name, x in options.items() if not _says_nothing(name, x, parameters)}
            try:
                result = body(*arguments, **options)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from inside, not from the call
                    raise
                complaint = str(error).split("() ", 1)[-1]  # without the private name of `body`
                raise UnsupportedError(
                    f"fad cannot trace {called} with these arguments: its traced form {complaint}.", REWRITE
                ) from None
            if not view:
                result = _fresh(result, ordered and is_ordered(arguments))
            if out is not None and _changes_the_work(result, out):
                raise UnsupportedError(
                    f"fad cannot trace {called} with an `out` that is not {result.dtype}.",
                    "Assign the result to the array instead.",
                )
            return result if out is None else write_out(out, result, "unsafe")

        FUNCTIONS.update(dict.fromkeys(functions, traced))
        if method:
            name = method if isinstance(method, str) else functions[0].__name__
            ATTRIBUTES[name] = lambda self: functools.partial(traced, self)
        return traced  # type: ignore[return-value]

    return register


def _says_nothing(name: str, value: Any, parameters: Container[str]) -> bool:
    """Whether a keyword only spells out NumPy's default."""
    if name in ("device", "like", "order") and name not in parameters:
        return value is None or (name == "device" and value == "cpu")
    return value is np._NoValue  # type: ignore[attr-defined]


def attribute(name: str, getter: Callable[[Tracer], Any]) -> None:
    ATTRIBUTES[name] = getter

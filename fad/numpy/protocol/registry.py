"""Registers traced forms, and serves what they all share: `out`, fresh results and refused arguments."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from fad.errors import UnsupportedDTypeError, UnsupportedError
from fad.numpy.protocol.casting import check_casts
from fad.numpy.protocol.core import as_array, write_out
from fad.numpy.protocol.half import as_the_library, has_half
from fad.tape import Atom
from fad.tape.dtypes import dtype_kind
from fad.trace.lifting import is_ordered, wrap, writable
from fad.trace.tracer import ATTRIBUTES, FUNCTIONS, REWRITE, Kind, Tracer, qualified_name

_F = TypeVar("_F", bound=Callable[..., Any])
_TAKING_HALF = (
    *(f"fad.numpy.{name}" for name in ("arrays", "protocol")),
    *(f"fad.numpy.maths.{name}" for name in ("complex", "reductions", "ufunc_methods")),
)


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
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """Those of the installed library's function, where it tells them."""
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _positional(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    return [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _has(parameters: Mapping[str, inspect.Parameter], kind: Any) -> bool:
    return any(p.kind is kind for p in parameters.values())


def _changes_the_work(result: Tracer, target: Tracer) -> bool:
    """Whether NumPy may compute in the dtype of `out`, or refuse it. Each function has its own rule."""
    return dtype_kind(target.dtype).replace("u", "i") != dtype_kind(result.dtype).replace("u", "i")


def _is_wider(target: Tracer, arguments: tuple[Any, ...]) -> bool:
    """Whether `out` has more precise floats than the first argument. A reduction then accumulates in those."""
    if not (arguments and isinstance(first := arguments[0], Tracer | np.ndarray)):
        return False
    return first.dtype.kind == target.dtype.kind in "fc" and first.dtype.itemsize < target.dtype.itemsize


def _has_complex(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_has_complex, x))
    return x.dtype.kind == "c" if isinstance(x, Tracer | np.ndarray | np.generic) else type(x) is complex


def implements(
    *functions: Any,
    method: str | bool = False,
    view: bool = False,
    ordered: bool = True,
    takes_complex: bool = False,
    takes_half: bool = False,
) -> Callable[[_F], _F]:
    """Registers the traced form of NumPy functions, and of ndarray's method if `method` is set.

    It must also accept plain arrays, lists and numbers in every place. It may return atoms or
    tracers, in tuples or lists. They are given memory of their own, unless `view` says that the
    function deals with aliasing itself. They are taken to be in C order if the arguments are, unless
    `ordered` is false. `out` is served here, and the parameters that follow it in NumPy's signature
    arrive as keywords. An argument that it has no parameter for is refused by name, unless it has the
    library's default value. So are complex arguments, unless the function is NumPy's or `takes_complex`.
    It gets float16 and bfloat16 widened, unless it `takes_half` or belongs to a module that rounds at most once.
    """

    def register(body: _F) -> _F:
        parameters = inspect.signature(body).parameters
        serves_out = "out" not in parameters
        called = qualified_name(functions[0]) if functions else f"ndarray.{method}" if method else "this call"
        is_real_only = bool(functions) and not (takes_complex or called.startswith("numpy."))
        widens = bool(functions) and not (
            takes_half or getattr(body, "func", body).__module__.startswith(_TAKING_HALF)
        )
        is_ufunc = any(isinstance(function, np.ufunc) for function in functions)
        places = (
            math.inf if _has(parameters, inspect.Parameter.VAR_POSITIONAL) else len(_positional(parameters))
        )

        @functools.wraps(body)
        def traced(*arguments: Any, **options: Any) -> Any:
            if is_real_only and _has_complex([*arguments, *options.values()]):
                raise UnsupportedDTypeError(f"fad cannot trace {called} of complex numbers.", REWRITE)
            theirs = _parameters(functions[0]) if functions and (options or len(arguments) > 1) else {}
            names = _positional(theirs)
            start = int(min(names.index("out") if serves_out and "out" in names else len(names), places))
            if start < len(arguments) <= len(names):
                options.update(zip(names[start:], arguments[start:], strict=False))
                arguments = arguments[:start]
            out = options.pop("out", None) if serves_out else None
            options = {
                name: x for name, x in options.items() if not _says_nothing(name, x, parameters, theirs)
            }
            target = None if out is None else writable(out[0] if isinstance(out, tuple) else out)
            if (
                target is not None
                and "axis" in parameters
                and "dtype" in parameters
                and _is_wider(target, arguments)
            ):
                arguments = (as_array(arguments[0]).astype(target.dtype), *arguments[1:])
            try:
                if widens and has_half(*arguments, *options.values()):
                    result = as_the_library(functions[0], body, arguments, options)
                else:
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
            if serves_out and (is_ufunc or "out" in theirs or (functions and target is not None)):
                check_casts(functions[0], arguments, options, result, target)
            if target is not None and _changes_the_work(result, target):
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


def _says_nothing(name: str, value: Any, parameters: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether a keyword only spells out the library's default."""
    is_unknown = name not in parameters and not _has(parameters, inspect.Parameter.VAR_KEYWORD)
    if is_unknown and name in theirs and value is theirs[name].default:
        return True
    if name in ("device", "like", "order") and name not in parameters:
        return value is None or (name == "device" and value == "cpu")
    return value is np._NoValue  # type: ignore[attr-defined]


def attribute(name: str, getter: Callable[[Tracer], Any]) -> None:
    ATTRIBUTES[name] = getter

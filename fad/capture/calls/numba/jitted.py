"""Functions that numba compiles. Their Python is traced, with the dtypes that numba gives its operators and results."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.capture.calls.numba import frozen, gufuncs, stencils
from fad.capture.state import jitclasses
from fad.capture.state.kinds import is_compiled
from fad.capture.state.values import canonical, inside
from fad.capture.state.watcher import Watcher
from fad.errors import UnsupportedError
from fad.numpy.protocol.core import as_array
from fad.ops import cast
from fad.trace.leaves import kind_of
from fad.trace.lifting import is_weak, lift, wrap
from fad.trace.trace import suspended
from fad.trace.tracer import FUNCTIONS, REWRITE, Kind, Tracer


def route(watcher: Watcher, function: Any) -> Callable[..., Any] | None:
    """What to call in place of a function under `numba.njit` or `numba.vectorize`."""
    if not is_compiled(function):
        return None
    if type(function).__module__ == "numba.core.types.scalars" and (kind := np.sctypeDict.get(str(function))):
        return functools.partial(_converted, watcher, function, kind)
    if type(function).__name__ == "StencilFunc":
        return functools.partial(stencils.call, watcher, functools.partial(_as_in_numba, watcher), function)
    if type(function).__name__ == "DUFunc":
        return functools.partial(_elementwise, watcher, function)
    if type(function).__name__ == "GUFunc":
        return functools.partial(_generalised, watcher, function)
    if not hasattr(function, "py_func"):
        return None
    if function.targetoptions.get("forceobj"):  # numba has Python run all of it
        return watcher.callee(function.py_func)
    body = functools.partial(_compiled, watcher, function)
    signatures = function.nopython_signatures
    is_declared = not function._can_compile and len(signatures) == 1
    return functools.partial(_declared, watcher, body, signatures[0]) if is_declared else body


def _converted(watcher: Watcher, function: Any, kind: type, /, *args: Any) -> Any:
    """`numba.float64(x)`. With a type for its argument it makes a signature."""
    is_signature = len(args) != 1 or type(args[0]).__module__.startswith("numba")
    return function(*args) if is_signature else watcher.callee(kind)(*args)


def builtin_for(watcher: Watcher, function: Any) -> Callable[..., Any] | None:
    """Python's own in place of `prange`, and of a typed list or dict that converts none of its items."""
    owner = function.__self__ if type(function) is types.MethodType else function
    if not isinstance(owner, type):
        return None
    name = f"{owner.__module__}.{owner.__name__}"
    if name == "numba.misc.special.prange":
        return watcher.callee(range)
    kind = {"numba.typed.typedlist.List": list, "numba.typed.typeddict.Dict": dict}.get(name)
    if kind is None or not (owner is function or function.__name__ in ("empty", "empty_list")):
        return None
    return watcher.callee(kind) if owner is function else functools.partial(_empty, kind)


def _empty(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    for declared in map(str, (*args, *kwargs.values())):
        if declared in np.sctypeDict and declared not in ("float64", "int64", "complex128", "bool"):
            raise UnsupportedError(
                f"fad cannot trace a typed {kind.__name__} of {declared}.", "Use an array."
            )
    return kind()


def _compiled(watcher: Watcher, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    twin = frozen.frozen(watcher, function, args)
    has_instance = any(jitclasses.class_type_of(type(x)) for x in inside((args, kwargs)))
    given = frozen.plain_values(watcher, (args, kwargs)) if twin.doubtful and not has_instance else None
    result = _as_in_numba(watcher, watcher.callee(twin.function), *args, **kwargs)
    if twin.doubtful:
        frozen.confirm(watcher, function, given, (result, (args, kwargs)), twin)
    return result


def _generalised(watcher: Watcher, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    twin = frozen.frozen(watcher, function.gufunc_builder.nb_func, ())
    frozen.compare_constants(function, twin)
    return gufuncs.call(
        functools.partial(_as_in_numba, watcher, watcher.callee(twin.function)), function, *args, **kwargs
    )


def instantiate(watcher: Watcher, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call of a class under `jitclass`."""
    made: Any = watcher.own(object.__new__(jitclasses.twin(kind.class_type)))
    watcher.callee(kind.class_type.jit_methods["__init__"])(made, *args, **kwargs)
    return made


def _as_in_numba(watcher: Watcher, body: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, watcher.promote = watcher.promote, _promoted
    try:
        result = body(*args, **kwargs)
    finally:
        watcher.promote = outer
    return result if outer else _boxed(result)


def _boxed(result: Any) -> Any:
    """numba hands its numbers to Python as Python's own."""
    if type(result) in (tuple, list):
        return type(result)(map(_boxed, result))
    is_scalar = isinstance(result, np.generic) or (type(result) is Tracer and result.kind is Kind.SCALAR)
    return canonical(result.item()) if is_scalar else result


def _promoted(stem: str, a: Any, b: Any) -> tuple[Any, Any]:
    """In numba a Python number is 64 bits wide, and so is all arithmetic on single integers."""
    if not all(
        isinstance(x, Tracer | np.ndarray | np.number | np.bool_ | int | float | complex) for x in (a, b)
    ):
        return a, b
    dtypes = [x.dtype if hasattr(x, "dtype") else np.dtype(type(x)) for x in (a, b)]
    kinds, plain = {dtype.kind for dtype in dtypes}, stem.removeprefix("i")
    is_array = [kind_of(x) is Kind.ARRAY if type(x) is not Tracer else x.kind is Kind.ARRAY for x in (a, b)]
    weak = [is_weak(x) for x in (a, b)]
    if all(weak) or not kinds <= set("biufc") or (is_array[0] and plain != stem):
        return a, b
    is_whole = kinds.isdisjoint("fc")
    if is_whole and not any(is_array):
        if kinds == {"b"} and plain in ("and", "or", "xor"):
            return a, b
        wide = np.dtype(np.uint64 if kinds == {"u"} else np.int64)
        return _strong(a, wide), _strong(b, wide)
    # An int leaves a float32 as it is in an array, and as an exponent.
    widens = lambda dtype: dtype.kind in "fc" or is_whole or not (any(is_array) or plain == "pow")
    a, b = (
        _strong(x, dtype) if w and widens(dtype) else x
        for x, dtype, w in zip((a, b), dtypes, weak, strict=True)
    )
    return a, b


def _strong(x: Any, dtype: np.dtype) -> Any:
    return wrap(cast(x.atom, dtype), Kind.SCALAR) if type(x) is Tracer else np.array(x).astype(dtype)[()]


def _declared(watcher: Watcher, body: Any, signature: Any, /, *args: Any, **kwargs: Any) -> Any:
    def converted(value: Any, declared: Any) -> Any:
        kind = np.sctypeDict.get(str(declared))  # None for arrays, which numba does not convert
        if kind is None or np.dtype(kind).kind not in "biufc":
            return value
        return canonical(lift(watcher.callee(kind)(value)).item())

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
    twin = frozen.frozen(watcher, function._dispatcher, ())
    vectorized = np.vectorize(
        functools.partial(_as_in_numba, watcher, watcher.callee(twin.function)), [output]
    )
    converted = [x.astype(dtype) for x, dtype in zip(arrays, inputs, strict=True)]
    result = canonical(FUNCTIONS[np.vectorize.__call__](vectorized, *converted)[()])
    if twin.doubtful:
        frozen.confirm(watcher, function, frozen.plain_values(watcher, (converted, {})), [result], twin)
    return result

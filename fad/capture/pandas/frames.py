"""Decides what a call does that has a pandas object among its arguments.

pandas computes what depends on no traced value (queries), and fad the arithmetic that does (series).
Whatever is left runs on the real objects, for one call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fad.capture.pandas import queries, rows, series
from fad.capture.pandas.labelled import ADVICE, INDEXES, Labelled, is_pandas
from fad.capture.state import origins
from fad.capture.state.attributes import Member
from fad.capture.state.kinds import MISSING
from fad.capture.state.values import inside, mapped
from fad.capture.state.watcher import Watcher
from fad.errors import UnsupportedError
from fad.numpy import lookup
from fad.trace.tracer import Kind, Tracer

# These make plain arrays of their arguments, so labels and pandas' rules play no part in them.
CONVERTING = origins.names(
    "allclose append array array_equal asanyarray asarray ascontiguousarray atleast_1d atleast_2d average bincount "
    "column_stack concatenate convolve corrcoef cov diag diff digitize dot einsum full_like gradient histogram hstack "
    "inner interp isin kron linspace logsumexp median meshgrid nan_to_num nanmean nanstd nansum nanvar "
    "ndim ones_like outer percentile polyfit quantile ravel select shape sinc size sort stack tensordot tile "
    "trapezoid unique vander vstack where zeros_like"
)
_CONVERTING_MODULES = ("numpy.linalg", "scipy.linalg", "scipy.stats._distn", "scipy.stats._multi", "fad.nn")
# These call the method of the same name, with NumPy's defaults.
_DELEGATING: dict[Any, tuple[str, dict[str, Any]]] = {
    **{
        getattr(np, name): (name, {"axis": None})
        for name in origins.names("all any cumprod cumsum max mean min prod sum")
    },
    **{getattr(np, name): (name, {"axis": None, "ddof": 0}) for name in ("std", "var")},
    np.amax: ("max", {"axis": None}),
    np.amin: ("min", {"axis": None}),
    np.clip: ("clip", {}),
}


def unlabelled(watcher: Watcher, values: Any) -> Any:
    """`values`, with an array in the place of each Series, DataFrame and Index."""

    def array(x: Any) -> Any:
        if type(x) is not Labelled or x.plain_type.__name__ not in ("Series", "DataFrame", *INDEXES):
            return x
        if x.real is None:
            return series.member(watcher, "values", x)
        return queries.ask(watcher, np.asarray, x) if id(x) in watcher.names else np.asarray(x.real)

    return mapped(array, values)


def converts(function: Any) -> bool:
    module = origins.module_name(function)
    if module.startswith(_CONVERTING_MODULES):
        return True
    is_numerical = module == "numpy" or module.startswith(("numpy._core", "numpy.lib", "scipy.special"))
    return is_numerical and type(function) is not np.ufunc and getattr(function, "__name__", "") in CONVERTING


def _traced(watcher: Watcher, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_first = bool(args) and type(args[0]) is Labelled
    if isinstance(function, Member) and is_first:
        if (found := rows.iterator(watcher, function.__name__, *args, **kwargs)) is not MISSING:
            return found
        if function.__name__ == "__getitem__" and (found := rows.picked(watcher, *args)) is not MISSING:
            return found
        if function.__name__ == "__iter__" and args[0].real is not None:
            return queries.items(watcher, args[0]) if id(args[0]) in watcher.names else MISSING
        return series.member(watcher, function.__name__, *args, **kwargs)
    if type(function) is np.ufunc and function.nout == 1 and len(args) == function.nin:
        if kwargs.keys() - {"out"} or lookup(function) is None:
            return MISSING
        is_product = function is np.matmul
        result = (
            series.product(watcher, *args) if is_product else series.elementwise(watcher, function, *args)
        )
        return series.into(kwargs["out"], result) if kwargs else result
    if type(function) is type(np.sum) and function in _DELEGATING and is_first:
        name, defaults = _DELEGATING[function]
        options = {key: value for key, value in defaults.items() if key != "axis" or len(args) == 1}
        return (
            series.member(watcher, name, *args, **options | kwargs)
            if len(args) < 3 or not defaults
            else MISSING
        )
    return MISSING


def _guarded(watcher: Watcher, item: Any) -> Any:
    """A number or a mask that no derivative passes through, as a constant under a guard."""
    values = item.traced if type(item) is Labelled and item.real is None else item
    if type(values) is not Tracer or values.atom.depth > 0 or watcher.trace.carries_derivative(values.atom):
        return item
    if values.kind is not Kind.ARRAY:
        return values.assumed("an argument of pandas")
    is_mask = (
        type(item) is Labelled
        and values.dtype == bool
        and values.ndim == 1
        and type(item.axes[0]) is Labelled
    )
    if not is_mask:
        return item
    return queries.ask(
        watcher, _mask, item.axes[0], np.array(watcher.trace.assume(values.atom)), item.plain_type
    )


def _mask(index: Any, values: np.ndarray, kind: type) -> Any:
    return kind(values, index)


def call(
    watcher: Watcher,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    source: Callable[..., Any] | None,
) -> Any:
    """`source` calls the hooked copy of `function`, if there is one."""
    if queries.can_ask(watcher, function, args, kwargs):
        return queries.ask(watcher, function, *args, **kwargs)
    is_of_list = (
        type(function) is type(np.sum)
        and function in _DELEGATING
        and bool(args)
        and type(args[0]) is not Labelled
        and function is not np.clip
    )
    if is_of_list or converts(function) or (isinstance(function, Member) and type(args[0]) is Tracer):
        args, kwargs = unlabelled(watcher, (args, kwargs))
    elif (result := _traced(watcher, function, args, kwargs)) is not MISSING:
        return result
    found = inside((args, kwargs))
    if not any(type(item) is Labelled for item in found):
        return watcher.callee(function)(*args, **kwargs)
    if isinstance(function, Member) and queries.can_ask(watcher, function, args[:1], {}):
        fixed, options = mapped(lambda item: _guarded(watcher, item), (args, kwargs))
        if queries.can_ask(watcher, function, fixed, options):
            return queries.ask(watcher, function, *fixed, **options)
    tracers = [item.traced if type(item) is Labelled and item.real is None else item for item in found]
    name = getattr(function, "__name__", "a function")
    if any(type(x) is Tracer and watcher.trace.carries_derivative(x.atom) for x in tracers):
        if source:
            return source(*args, **kwargs)
        kind = next(item.plain_type.__name__ for item in found if type(item) is Labelled)
        raise UnsupportedError(f"fad cannot differentiate through {name} of this pandas {kind}.", ADVICE)
    watcher.only_this_call(f"it uses {name} on a pandas object")
    args, kwargs = mapped(lambda item: item.plain() if type(item) is Labelled else item, (args, kwargs))
    for real in filter(is_pandas, inside((args, kwargs))):
        watcher.captured[id(real)] = real
    result = watcher.callee(function)(*args, **kwargs)
    return mapped(lambda item: watcher.stand_in_for(item) if is_pandas(item) else item, result)

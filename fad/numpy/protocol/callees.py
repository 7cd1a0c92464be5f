"""Finds the traced form of whatever the user's code calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from fad.numpy.scipy import METHODS
from fad.trace.tracer import DEFERRED, FUNCTIONS, load_deferred

DEFERRED.update({"numpy.ma": "fad.numpy.arrays.masked", "statistics": "fad.numpy.maths.standard_statistics"})


def lookup(callee: Any) -> Callable[..., Any] | None:
    """The traced form of any object, if it has one. No `__hash__` or `__eq__` of the user's is run."""
    kind: Any = type(callee)
    if kind is MethodType:
        if type(callee.__func__) is not FunctionType:
            return None
    elif kind is not BuiltinFunctionType and kind.__hash__ is not object.__hash__:
        return None
    load_deferred()
    if kind is MethodType and callee.__func__ in METHODS:
        return METHODS[callee.__func__](callee.__self__)
    if kind is MethodType and callee.__func__ in FUNCTIONS:
        return functools.partial(FUNCTIONS[callee.__func__], callee.__self__)
    return FUNCTIONS.get(callee)

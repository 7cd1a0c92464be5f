"""When two leaves that are not numbers count as the same."""

from __future__ import annotations

import enum
import types
from typing import Any

import numpy as np

from fad.trace.methods import BoundCompiled, Opaque

_BY_VALUE = (str, bytes, int, range, frozenset, set, np.dtype, enum.Enum, types.BuiltinMethodType)


def method_parts(method: Any) -> tuple[Any, ...]:
    """A method's function, and its instance if it is bound."""
    if isinstance(method, BoundCompiled):
        return method._compiled, *method._bound
    return method.__func__, method.__self__


def static_key(value: Any) -> Any:
    """Equal for two static leaves if a trace for one serves the other."""
    if isinstance(value, Opaque):
        return id(value.value)
    if isinstance(value, types.MethodType | BoundCompiled):
        return type(value), *map(id, method_parts(value))
    if isinstance(value, float | complex | np.generic | slice):
        return type(value), repr(value)
    if isinstance(value, _BY_VALUE):
        return type(value), frozenset(value) if isinstance(value, set) else value
    return id(value)

"""A value that is one of several, depending on the step or the path: a letter of a text, a mode, or a number or None.

The tape holds only which of them it is. `cases` does what Python would do with it.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from fad import ops
from fad.capture.rolling.state import Mismatch
from fad.capture.rolling.values import texts
from fad.capture.state import origins
from fad.capture.state.watcher import Watcher
from fad.tape import Atom, constant

_ROUTINES = (np.ufunc, type(np.sum), type)


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise Mismatch("it needs the value of a text or an object that differs between steps.")


class Choice:
    """`options[code]`. What it does not offer is not rolled."""

    __slots__ = ("code", "options", "watcher")
    __array_ufunc__ = None
    plain_type = object

    def __init__(self, watcher: Watcher, options: Sequence[Any], code: Atom) -> None:
        self.watcher, self.options, self.code = watcher, tuple(options), code
        watcher.rolling.has_choices = True


for _name in origins.names(
    "abs bool complex contains delitem float getitem hash index int invert iter len neg pos reduce_ex repr round "
    "setitem"
):
    setattr(Choice, f"__{_name}__", refuse)


def is_symbol(watcher: Watcher, value: Any) -> bool:
    """Whether an object is the same whichever step or arm has come by it, and so holds nothing of theirs."""
    kind = type(value)
    if kind is str:
        return not texts.has_value(value)
    if kind is types.FunctionType:
        return not watcher.is_owned(value) or not (
            value.__closure__ or value.__defaults__ or value.__kwdefaults__
        )
    if kind is types.BuiltinFunctionType:
        return isinstance(value.__self__, types.ModuleType)
    return value is None or issubclass(kind, enum.Enum) or kind in _ROUTINES or id(value) in watcher.captured


def key_of(symbol: Any) -> Any:
    return symbol if type(symbol) is str else id(symbol)


def looked_up(table: Sequence[Any], code: Atom, dtype: Any) -> Atom:
    values = np.array(table, dtype)
    return constant(values[code.fill]) if code.fill is not None else ops.gather(constant(values), [code], [0])

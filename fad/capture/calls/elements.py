"""The loop inside np.vectorize. It is hooked as a user's own would be, and so compiled once where that is possible."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad.capture.bytecode import rewrite
from fad.capture.state.watcher import active_watcher
from fad.numpy.arrays import callbacks


def _each(function: Callable[..., Any], columns: Sequence[Any], array: Any, dtype: np.dtype) -> Any:
    return array([function(*[x[i].item() for x in columns]) for i in range(len(columns[0]))], dtype)


def _rolled(function: Callable[..., Any], columns: Sequence[Any], dtype: np.dtype) -> Any:
    watcher = active_watcher()
    if watcher is None:
        return None
    code = watcher.unaudited(rewrite.hooked, _each.__code__, False)
    return types.FunctionType(code, _NAMES)(function, columns, np.array, dtype)


_NAMES: dict[str, Any] = {}
callbacks.ROLLED.append(_rolled)

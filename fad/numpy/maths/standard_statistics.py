"""The standard library's means and variances of floats, whose own code computes in exact fractions."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.errors import UnsupportedError
from fad.numpy.protocol import numbers
from fad.tape import FLOAT
from fad.trace.lifting import is_weak, lift
from fad.trace.tracer import FUNCTIONS, REWRITE, Tracer


def _define(name: str, form: Callable[[Any], Tracer], least: int, is_root: bool = False) -> None:
    def traced(data: Any, *centre: Any, **options: Any) -> Tracer:
        items = [lift(item) for item in data]
        if centre or options or len(items) < least or any(x.shape or x.dtype != FLOAT for x in items):
            raise UnsupportedError(f"fad cannot trace statistics.{name} with these arguments.", REWRITE)
        result = form(lift(items))
        return numbers.number(result.atom) if is_root or all(map(is_weak, items)) else result

    FUNCTIONS[getattr(statistics, name)] = traced


_define("mean", np.mean, 1)
_define("pvariance", np.var, 1)
_define("variance", lambda x: np.var(x, ddof=1), 2)
_define("pstdev", np.std, 1, is_root=True)
_define("stdev", lambda x: np.std(x, ddof=1), 2, is_root=True)

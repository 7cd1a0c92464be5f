"""scipy.special's orthogonal polynomials of whole degree, by their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from fad.errors import UnsupportedError
from fad.numpy.protocol.core import as_floats, guarded
from fad.numpy.protocol.registry import implements
from fad.tape import FLOAT
from fad.trace.lifting import Array, lift
from fad.trace.tracer import REWRITE

# Each gives the polynomial of degree k + 1 from those of degrees k and k - 1. That of degree -1 is 0.
_RECURRENCES: dict[str, Callable[..., Any]] = {
    "legendre": lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    "chebyt": lambda k, x, p, q: (2 if k else 1) * x * p - q,
    "chebyu": lambda k, x, p, q: 2 * x * p - q,
    "hermite": lambda k, x, p, q: 2 * (x * p - k * q),
    "hermitenorm": lambda k, x, p, q: x * p - k * q,
    "laguerre": lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
}


def _define(name: str, step: Callable[..., Any]) -> None:
    @implements(getattr(scipy.special, f"eval_{name}"))
    def evaluate(n: Array, x: Array) -> Array:
        x = as_floats(x)
        degrees = np.asarray(guarded(lift(n), "a degree")) if lift(n).dtype.kind in "iu" else None
        if degrees is None or (degrees < 0).any() or x.dtype != FLOAT:
            raise UnsupportedError(
                f"fad traces eval_{name} only for float64 points and degrees that are ints from 0 up.",
                REWRITE,
            )
        present, previous = np.ones_like(x), 0.0
        result = np.where(degrees == 0, present, 0.0)
        for k in range(degrees.max(initial=0)):
            present, previous = step(k, x, present, previous), present  # type: ignore[assignment]
            result = np.where(degrees == k + 1, present, result)
        return result if result.shape else result[()]


for _name, _step in _RECURRENCES.items():
    _define(_name, _step)

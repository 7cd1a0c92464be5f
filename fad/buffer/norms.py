"""The Euclidean norm of a buffer's gradients, also where their squares overflow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad.buffer.rows import RowGradient
from fad.buffer.values import as_dtype
from fad.tape.dtypes import COMPLEX, FLOAT
from fad.trace.tracer import Tracer

_UNIT = 2.0**550  # in which the square of any float64 is finite
_NEGLIGIBLE = (
    2.0**450
)  # beside a sum of squares that overflows. In that unit its square would be a slow subnormal


def _total(gradient: Any, of: Callable[[Any], Any]) -> Any:
    """The sum of a function of each element's modulus, in float64."""
    term = lambda x: of(abs(as_dtype(x, COMPLEX)) if x.dtype.kind == "c" else as_dtype(x, FLOAT))
    return gradient.total(term) if isinstance(gradient, RowGradient) else np.sum(term(gradient))


def _square_in_units(x: Any) -> Any:
    return np.square(np.where(abs(x) > _NEGLIGIBLE, x, 0.0) / _UNIT)


def _may_overflow(gradient: Any) -> bool:
    return (gradient.sums if isinstance(gradient, RowGradient) else gradient).dtype in (FLOAT, COMPLEX)


def norm_and_unit(gradients: Sequence[Any]) -> tuple[Any, Any]:
    """The norm is their product. A trace takes both sums in one pass, since a branch would make a GPU wait."""
    squares = [_total(x, np.square) for x in gradients]
    plain = np.sqrt(sum(squares, np.float64(0)))
    if not any(map(_may_overflow, gradients)) or not (isinstance(plain, Tracer) or plain == np.inf):
        return plain, 1.0
    in_units = (
        _total(x, _square_in_units) if _may_overflow(x) else square / _UNIT / _UNIT
        for x, square in zip(gradients, squares, strict=True)
    )
    overflows = plain == np.inf
    return np.where(overflows, np.sqrt(sum(in_units)), plain)[()], np.where(overflows, _UNIT, 1.0)[()]

"""Registers the traced forms of scipy.special's functions, with SciPy's dtypes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from fad import ops
from fad.numpy.maths.ufuncs import define
from fad.numpy.protocol.core import common_shape, promotion_type
from fad.tape import FLOAT, Atom
from fad.trace.lifting import Array, convert, lift
from fad.trace.tracer import FUNCTIONS

COMPLEX = np.dtype(np.complex128)


def define_ufunc(name: str, rule: Callable[..., Any]) -> None:
    public = getattr(scipy.special, name)
    ufunc = inspect.unwrap(public)  # in its array API mode, SciPy wraps its ufuncs in functions
    define(ufunc, rule)
    FUNCTIONS[public] = FUNCTIONS[ufunc]


def in_double_precision(rule: Callable[..., Any]) -> Callable[..., Any]:
    """`rule`, with its results rounded to the dtype of the last operand, which is the ufunc's own."""

    def rounded(*operands: Atom) -> Any:
        results = rule(*(ops.cast(x, COMPLEX if x.is_complex else FLOAT) for x in operands))
        if isinstance(results, Atom):
            return ops.cast(results, operands[-1].dtype)
        return [ops.cast(result, operands[-1].dtype) for result in results]

    return rounded


def define_ufuncs(**rules: Callable[..., Any]) -> None:
    """The rules see only float64 and complex128."""
    for name, rule in rules.items():
        define_ufunc(name, in_double_precision(rule))


def traced_call(function: Callable[..., Any], rule: Callable[..., Atom], *arguments: Array) -> Atom:
    """For a function that is not a ufunc: `rule` in double precision, in the dtype that the plain call gives."""
    operands = [x if type(x) in (int, float) else lift(x) for x in arguments]
    samples = [
        kind(2) if isinstance(kind, type) else np.full(1, 2, kind) for kind in map(promotion_type, operands)
    ]
    atoms = [
        convert(x, COMPLEX if np.iscomplexobj(s) else FLOAT) for x, s in zip(operands, samples, strict=True)
    ]
    shape = common_shape(*(x.shape for x in atoms))
    return ops.cast(rule(*(ops.broadcast(x, shape) for x in atoms)), function(*samples).dtype)

"""numpy.linalg's norms and condition numbers on tracers. Every norm has gradient 0 at 0."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError
from fad.numpy.linalg.solvers import in_common, matrices, rounded, singular_system
from fad.numpy.maths.reductions import reduction
from fad.numpy.protocol.core import as_inexact, axis_numbers, kept_shape
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.complex.table import squared_modulus
from fad.ops.linalg import square
from fad.ops.linalg.matrices import identity
from fad.tape import Atom
from fad.tape.dtypes import real_of
from fad.tape.sizes import least
from fad.trace.lifting import Array, atom, wrap


def _extreme(x: Atom, axes: Any, is_greatest: bool, keepdims: bool = False) -> Atom:
    if is_greatest:
        is_empty = any(least(x.shape[d]) == 0 for d in axis_numbers(axes, x.ndim))
        return reduction("maximum", x, axes, keepdims, 0 if is_empty else None)
    return reduction("minimum", x, axes, keepdims)


def _vector_norm(x: Atom, order: Any, axes: tuple[int, ...], keepdims: bool) -> Atom:
    def total(terms: Atom) -> Atom:
        return reduction("add", terms, axes, keepdims)

    if isinstance(order, str):
        raise ArgumentError(f"Invalid norm order {order!r} for vectors.")
    if order is None or order == 2:
        return table.length(total(squared_modulus(x)))
    x = table.absolute(x) if x.is_complex else x
    if abs(order) == math.inf:
        return _extreme(table.absolute(x), axes, order > 0, keepdims)
    if order == 0:
        return total(ops.cast(table.not_equal(x, 0), x.dtype))
    power = ops.cast(atom(order), x.dtype)
    return total(table.absolute(x) ** power) ** (1 / power)


def _matrix_norm(x: Atom, order: Any, axes: tuple[int, ...], keepdims: bool) -> Atom:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, axes, keepdims)
    stack = ops.transpose(x, [*(d for d in range(x.ndim) if d not in axes), *axes])
    if order in (2, -2, "nuc"):
        s = singular_system(in_common(stack)[0])[1]
        s = ops.cast(ops.where(table.equal(s, 0), 0, s), real_of(x.dtype))  # a kink, like that of abs
        result = reduction("add", s, -1) if order == "nuc" else _extreme(s, -1, order > 0)
    elif order in (1, -1, math.inf, -math.inf):
        result = _extreme(
            reduction("add", table.absolute(stack), -2 if abs(order) == 1 else -1), -1, order > 0
        )
    else:
        raise ArgumentError(f"Invalid norm order {order!r} for matrices.")
    return ops.reshape(result, kept_shape(x.shape, axes)) if keepdims else result


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Atom:
    value = as_inexact(x).atom
    axes = axis_numbers(axis, value.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _vector_norm(value, ord, axes, keepdims)
    if len(axes) != 2:
        raise ArgumentError(f"a norm is taken along one axis or two, not {len(axes)}.")
    return _matrix_norm(value, ord, axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Atom:
    value = as_inexact(x).atom
    return _vector_norm(value, ord, axis_numbers(axis, value.ndim), keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Atom:
    by_values = p in (None, 2, -2)
    a = matrices(x, not by_values)
    if by_values:
        s: Any = wrap(singular_system(a)[1])
        ratio = (s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]).atom
    else:
        inverse = square.Solve()(a, *square.factors(a), identity(*a.type))
        ratio = matrix_norm(wrap(a), ord=p).atom * matrix_norm(wrap(inverse), ord=p).atom
    has_nan = reduction("maximum", table.isnan(a), (-2, -1))
    return rounded(ops.where(table.isnan(ratio) & ~has_nan, math.inf, ratio), x)

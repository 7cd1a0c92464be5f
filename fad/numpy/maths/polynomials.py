"""Polynomials: NumPy's older functions, highest power first, and the series of np.polynomial."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

from fad.errors import ArgumentError, ShapeError, UnsupportedError
from fad.numpy.protocol.core import as_array, as_inexact
from fad.numpy.protocol.registry import implements
from fad.tape.sizes import agree
from fad.trace.lifting import Array, is_weak, lift
from fad.trace.trace import assume
from fad.trace.tracer import FUNCTIONS, REWRITE


def _refuse_poly1d(p: Any) -> None:
    """The result would be a poly1d too, so NumPy's source is traced instead."""
    if isinstance(p, np.poly1d):
        raise UnsupportedError("fad cannot trace arithmetic on np.poly1d objects.", "Pass its .coeffs.")


def _coefficients(p: Array) -> Array:
    _refuse_poly1d(p)
    return np.atleast_1d(as_array(p))


@implements(np.polyval)
def polyval(p: Array, x: Array) -> Array:
    _refuse_poly1d(x)
    points = as_array(x)
    total = np.zeros_like(points)
    for coefficient in as_array(p.coeffs if isinstance(p, np.poly1d) else p):
        total = total * points + coefficient
    return total


FUNCTIONS[np.poly1d.__call__] = polyval


def _aligned(a1: Array, a2: Array) -> list[Array]:
    pair = _coefficients(a1), _coefficients(a2)
    return [np.pad(p, (max(map(len, pair)) - len(p), 0)) for p in pair]


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


def _trimmed(p: Array) -> Array:
    """Without leading zeros, which NumPy drops before it multiplies."""
    p = _coefficients(p)
    return np.append(np.trim_zeros(p[:-1], "f"), p[-1])


@implements(np.polymul)
def polymul(a1: Array, a2: Array) -> Array:
    return np.convolve(_trimmed(a1), _trimmed(a2))


def _order(m: Any) -> range:
    if int(m) < 0:
        raise ArgumentError(f"the order of a derivative or an integral cannot be negative, as {int(m)} is.")
    return range(int(m))


@implements(np.polyder, view=True)
def polyder(p: Array, m: int = 1) -> Array:
    p = _coefficients(p)
    for _ in _order(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements(np.polyint, view=True)
def polyint(p: Array, m: int = 1, k: Array = None) -> Array:
    p, constants = _coefficients(p), _coefficients(0.0 if k is None else k)
    for step in _order(m):
        p = np.append(p / np.arange(len(p), 0, -1), constants[step if len(constants) > 1 else 0])
    return p


@implements(np.poly)
def poly(seq_of_zeros: Array) -> Array:
    roots = as_inexact(_coefficients(seq_of_zeros))
    if roots.ndim != 1 or not roots.size:
        raise UnsupportedError("fad traces np.poly only of a vector of roots.", REWRITE)
    result = functools.reduce(np.convolve, [np.stack([np.ones_like(root), -root]) for root in roots])
    if roots.dtype.kind == "c" and assume(
        lift(np.all(np.sort(roots) == np.sort(roots.conj()))).atom, "a dtype"
    ):
        return result.real  # as NumPy does for roots in conjugate pairs
    return result


@implements(np.polyfit)
def polyfit(x: Array, y: Array, deg: int, rcond: Any = None, *, w: Array = None) -> Array:
    points, values = as_inexact(x), as_inexact(y)
    if (
        points.ndim != 1
        or values.ndim not in (1, 2)
        or not agree(points.shape[:1], values.shape[:1])
        or int(deg) < 0
    ):
        raise ShapeError(f"cannot fit degree {int(deg)} to shapes {points.shape} and {values.shape}.")
    design = np.vander(points, int(deg) + 1)
    if w is not None:
        design, values = design * as_array(w)[:, None], (values.T * w).T
    scale = np.sqrt(np.sum(design * design, axis=0))
    cutoff = points.shape[0] * float(np.finfo(points.dtype).eps) if rcond is None else rcond
    return (np.linalg.lstsq(design / scale, values, cutoff)[0].T / scale).T


# ---- Series. Each family has P[0] = 1 and P[k + 1] = growth(k, x) * P[k] - decay(k) * P[k - 1].

Growth = Callable[[int, Any], Any]
Decay = Callable[[int], float]


def _series_value(growth: Growth, decay: Decay) -> Any:
    def value(x: Array, c: Array, tensor: bool = True) -> Array:
        """By Clenshaw's recurrence."""
        points, terms = x if is_weak(x) else as_array(x), as_inexact(_coefficients(c))
        if tensor:
            terms = terms.reshape(terms.shape + (1,) * lift(points).ndim)
        total, previous = terms[-1], 0
        if len(terms) == 1 or not decay(1):  # only then does NumPy multiply an infinite point by 0
            total = total + 0 * points
        for k in reversed(range(len(terms) - 1)):
            following = terms[k] + growth(k, points) * total
            total, previous = following - decay(k + 1) * previous if decay(k + 1) else following, total
        return total

    return value


def _series_matrix(growth: Growth, decay: Decay) -> Any:
    def matrix(x: Array, deg: int) -> Array:
        points = as_inexact(np.atleast_1d(as_array(x)))
        columns = [points * 0 + 1]
        for k in _order(operator.index(deg)):
            following = growth(k, points) * columns[-1]
            columns.append(following - decay(k) * columns[-2] if k and decay(k) else following)
        return np.stack(columns, axis=-1)

    return matrix


_FAMILIES: list[tuple[Any, Any, Growth, Decay]] = [
    (polynomial.polyval, polynomial.polyvander, lambda k, x: x, lambda k: 0),
    (chebyshev.chebval, chebyshev.chebvander, lambda k, x: 2 * x if k else x, lambda k: 1),
    (legendre.legval, legendre.legvander, lambda k, x: (2 * k + 1) / (k + 1) * x, lambda k: k / (k + 1)),
    (laguerre.lagval, laguerre.lagvander, lambda k, x: (2 * k + 1 - x) / (k + 1), lambda k: k / (k + 1)),
    (hermite.hermval, hermite.hermvander, lambda k, x: 2 * x, lambda k: 2 * k),
    (hermite_e.hermeval, hermite_e.hermevander, lambda k, x: x, lambda k: k),
]
for _value, _matrix, _growth, _decay in _FAMILIES:
    implements(_value)(_series_value(_growth, _decay))
    implements(_matrix)(_series_matrix(_growth, _decay))


@implements(polynomial.polyval2d)
def polyval2d(x: Array, y: Array, c: Array) -> Array:
    if lift(x).shape != lift(y).shape:
        raise ShapeError(f"polyval2d needs points of one shape, not {lift(x).shape} and {lift(y).shape}.")
    evaluate = FUNCTIONS[polynomial.polyval]
    return evaluate(y, evaluate(x, c), tensor=False)

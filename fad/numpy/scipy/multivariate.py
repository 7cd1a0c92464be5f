"""The log densities of scipy.stats' multivariate distributions."""

from __future__ import annotations

import math

import numpy as np
import scipy.stats

from fad import ops
from fad.errors import ArgumentError, LinAlgError, ShapeError, UnsupportedError
from fad.numpy.linalg.solvers import cholesky_factor, eigensystem, pseudo_inverse
from fad.numpy.protocol.core import common_shape, doubles
from fad.numpy.scipy.densities import INF, LOG_2PI
from fad.ops import where
from fad.ops.linalg.matrices import diagonal, identity, mirrored, on_diagonal, swap
from fad.ops.linalg.triangular import LOWER
from fad.ops.special import gammaln, xlogy
from fad.ops.table import absolute, equal, isfinite, log, sqrt
from fad.tape import FLOAT, Atom
from fad.trace.lifting import Array, atom
from fad.trace.trace import require


def _squeezed(x: Atom) -> Atom:
    return ops.reshape(x, [n for n in x.shape if n != 1])


def _degenerate_normal(rows: Atom, covariance: Atom) -> Atom:
    """The density on the covariance's range. The thresholds are SciPy's."""
    relative = 1e6 * float(np.finfo(FLOAT).eps)
    values = eigensystem(covariance)[0]
    noise = relative * ops.reduce("maximum", absolute(values))
    require(values >= -noise, lambda _: LinAlgError("the covariance is not positive semidefinite."))
    is_kept = values > noise
    solved = ops.contract(rows, pseudo_inverse(covariance, relative)[0])
    constant = ops.reduce("add", where(is_kept, log(values) + LOG_2PI, 0))
    distance = sqrt(ops.reduce("add", (rows - ops.contract(solved, covariance)) ** 2, [1]))
    is_off = ~(distance < 1e3 * noise) & ~ops.reduce("minimum", is_kept)
    return where(is_off, -INF, -0.5 * (ops.reduce("add", solved * rows, [1]) + constant))


def normal(x: Array, mean: Array = None, cov: Array = 1, allow_singular: bool = False) -> Atom:
    if isinstance(cov, scipy.stats.Covariance):
        raise UnsupportedError("fad cannot trace a scipy.stats.Covariance.", "Pass the matrix itself.")
    spread = doubles(1 if cov is None else cov)
    n = atom(mean).size if mean is not None else spread.shape[0] if spread.ndim > 1 else 1
    centre, points = doubles(np.zeros(n) if mean is None else mean), doubles(x)
    if n == 1 and spread.size == 1:
        centre, spread = ops.reshape(centre, (1,)), ops.reshape(spread, ())
    if centre.shape != (n,) or spread.shape not in ((), (n,), (n, n)):
        raise ShapeError(f"a mean of shape {centre.shape} does not fit a covariance of shape {spread.shape}.")
    require(isfinite(spread), lambda _: ArgumentError("the covariance must not contain infs or NaNs."))
    if n == 1 and points.ndim == 1:
        points = ops.reshape(points, (points.size, 1))
    shape = common_shape(points.shape, centre.shape)
    rows = ops.reshape(points - centre, (math.prod(shape[:-1]), shape[-1]))
    if shape[-1] != n:
        raise ShapeError(f"points of shape {points.shape} do not fit a distribution of dimension {n}.")
    if allow_singular:
        matrix = mirrored(spread) if spread.ndim == 2 else on_diagonal(ops.broadcast(spread, (n,)))
        return _squeezed(ops.reshape(_degenerate_normal(rows, matrix), shape[:-1]))
    if spread.ndim == 2:
        factor = cholesky_factor(spread)
        # With many points, one product with the inverse is faster than solving, and so is its derivative.
        if rows.shape[0] > 4 * n:
            white = ops.contract(rows, swap(LOWER(factor, identity(factor.shape))))
        else:
            white = swap(LOWER(factor, swap(rows)))
        scales = diagonal(factor)
    else:
        require(spread > 0, lambda _: LinAlgError("the covariance is not positive definite."))
        scales = ops.broadcast(sqrt(spread), (n,))
        white = rows / scales
    value = -0.5 * ops.reduce("add", white**2, [1]) - (ops.reduce("add", log(scales)) + n * LOG_2PI / 2)
    return _squeezed(ops.reshape(value, shape[:-1]))


def dirichlet(x: Array, alpha: Array) -> Atom:
    points, weights = doubles(x), doubles(alpha)
    if weights.ndim != 1 or not points.shape or weights.size - points.shape[0] not in (0, 1):
        raise ShapeError(
            f"points of shape {points.shape} do not fit a Dirichlet alpha of shape {weights.shape}."
        )
    if points.shape[0] < weights.size:
        points = ops.concatenate(
            [points, ops.reshape(1 - ops.reduce("add", points, [0]), (1, *points.shape[1:]))]
        )
    powers = ops.reshape(weights - 1, weights.shape + (1,) * (points.ndim - 1))
    is_off = (
        (points < 0)
        | (points > 1)
        | (absolute(ops.reduce("add", points, [0]) - 1) > 1e-9)
        | (equal(points, 0) & (powers < 0))
    )
    require(
        ~(weights <= 0), lambda _: ArgumentError("all of a Dirichlet distribution's alpha must be positive.")
    )
    require(~is_off, lambda _: ArgumentError("a Dirichlet distribution's points must lie in the simplex."))
    constant = gammaln(ops.reduce("add", weights)) - ops.reduce("add", gammaln(weights))
    return _squeezed(ops.reduce("add", xlogy(powers, points), [0]) + constant)

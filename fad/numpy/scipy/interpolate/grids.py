"""Interpolation on rectangular grids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import NdBSpline, RegularGridInterpolator

from fad.errors import ArgumentError, ShapeError
from fad.numpy.scipy import objects
from fad.numpy.scipy.interpolate import bsplines
from fad.numpy.scipy.interpolate.common import spread, stand_ins
from fad.numpy.scipy.objects import (
    check,
    doubles,
    field,
    fixed,
    form,
    fresh,
    methods,
    operand,
    refuse_options,
    with_fields,
)
from fad.numpy.scipy.windows import weighted

objects.KINDS.extend([RegularGridInterpolator, NdBSpline])

_DEGREES = {"slinear": 1, "cubic": 3, "quintic": 5}
_NAME = "RegularGridInterpolator"


def _fitted(grid: Sequence[Any], values: Any, k: int) -> Any:
    """The tensor-product spline through the values, one axis at a time."""
    if min(map(len, grid)) <= k:
        raise ArgumentError(f"a spline of degree {k} needs at least {k + 1} points in each dimension.")
    knots, c = [], doubles(values)
    for axis, x in enumerate(grid):
        t, along = bsplines.coefficients(x, np.moveaxis(c, axis, 0), k)
        knots.append(t)
        c = np.moveaxis(along, 0, axis)
    model = NdBSpline(tuple(np.arange(float(len(t))) for t in knots), np.zeros(c.shape, c.dtype), k)
    longest = max(map(len, knots))
    return with_fields(
        model,
        _t=np.stack([np.pad(t, (0, longest - len(t)), constant_values=np.nan) for t in knots]),
        c=fresh(c),
    )


def _on_spline(spline: Any, points: Any, orders: Any) -> Any:
    lengths, degrees = (fixed(field(spline, name), "the size of a spline") for name in ("_len_t", "_k"))
    orders, knots = (
        [0] * len(degrees) if orders is None else fixed(orders, "`nu`"),
        doubles(field(spline, "_t")),
    )
    if np.shape(orders) != np.shape(degrees) or min(orders) < 0:
        raise ArgumentError(f"`nu` must be {len(degrees)} orders that are not negative, not {orders}.")
    axes = enumerate(zip(lengths, degrees, orders, strict=True))
    return weighted(
        doubles(field(spline, "c")),
        [bsplines.basis(knots[d, :n], int(k), points[:, d], int(nu)) for d, (n, k, nu) in axes],
    )


@form(RegularGridInterpolator)
def on_grid(
    points: Any, values: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan, *,
    solver: Any = None, solver_args: Any = None,
) -> Any:  # fmt: skip
    refuse_options(_NAME, solver=solver is not None, solver_args=bool(solver_args))
    grid, values = [doubles(x) for x in points], operand(values)
    values = values if values.dtype.kind in "fc" else values.astype(float)
    fill = None if fill_value is None else operand(fill_value).blank()
    first_method = "linear" if method in _DEGREES else method
    model = RegularGridInterpolator(
        [stand_ins(x, x)[0] for x in grid], np.zeros(*values.type), first_method, bounds_error, fill
    )
    for axis, x in enumerate(grid):
        falls = x[-1] < x[0]
        if falls.atom.depth > 0:
            grid[axis], values = np.where(falls, x[::-1], x), np.where(falls, np.flip(values, axis), values)
        elif fixed(falls, "the direction of a grid"):  # the table keeps a view of the caller's array
            grid[axis], values = x[::-1], np.flip(values, axis)
        check(
            grid[axis][1:] > grid[axis][:-1],
            f"The points in dimension {axis} must be strictly ascending or descending",
        )
    spline = _fitted(grid, values, _DEGREES[method]) if method in _DEGREES else None
    return with_fields(
        model, grid=tuple(grid), values=values, fill_value=fill_value, method=method, _spline=spline
    )


def _points(xi: Any, count: int) -> Any:
    xi = xi[0] if isinstance(xi, tuple) and len(xi) == 1 else xi
    points = np.stack(np.broadcast_arrays(*map(doubles, xi)), -1) if isinstance(xi, tuple) else doubles(xi)
    points = points.reshape(-1, count) if points.ndim == 1 and not isinstance(xi, tuple) else points
    if points.shape[-1:] != (count,):
        raise ShapeError(f"points of shape {points.shape} do not fit a grid of dimension {count}.")
    return points


def _linear(x: Any, t: Any) -> tuple[Any, Any]:
    """The two grid points around each point, and their weights."""
    piece = np.clip(np.searchsorted(x, t, "right") - 1, 0, max(len(x) - 2, 0))
    following = piece + (len(x) > 1)
    share = (t - x[piece]) / (x[following] - x[piece]) if len(x) > 1 else np.zeros_like(t)
    return np.stack([piece, following], 1), np.stack([1 - share, share], 1)


@methods(RegularGridInterpolator, "__call__")
def call(table: Any, xi: Any, method: Any = None, *, nu: Any = None) -> Any:
    grid, values, own = (
        list(map(doubles, field(table, "grid"))),
        operand(field(table, "values")),
        field(table, "method"),
    )
    method, given = method or own, _points(xi, len(grid))
    points, degree = given.reshape(-1, len(grid)), _DEGREES.get(method.removesuffix("_legacy"))
    refuse_options(
        _NAME,
        method=not degree and method not in ("linear", "nearest"),
        nu=nu is not None and method not in _DEGREES,
    )
    is_inside = np.all(
        (points >= np.stack([x[0] for x in grid])) & (points <= np.stack([x[-1] for x in grid])), 1
    )
    if degree:
        y = _on_spline(
            field(table, "_spline") if method == own and own in _DEGREES else _fitted(grid, values, degree),
            points,
            nu,
        )
    else:
        axes = [_linear(x, t) for x, t in zip(grid, points.T, strict=True)]
        nearest = tuple(np.where(weights[:, 1] <= 0.5, index[:, 0], index[:, 1]) for index, weights in axes)
        y = values[nearest] if method == "nearest" else weighted(doubles(values), axes)
    if field(table, "bounds_error"):
        check(is_inside, "One of the requested xi is out of bounds.")
    else:
        fill = field(table, "fill_value")
        y = y if fill is None else np.where(spread(is_inside, y), y, operand(fill).astype(y.dtype))
        y = np.where(spread(np.any(np.isnan(points), 1), y), np.nan, y)
    return fresh(y.reshape(given.shape[:-1] + y.shape[1:]))


@form(interpolate.interpn)
def interpn(
    points: Any,
    values: Any,
    xi: Any,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: Any = np.nan,
) -> Any:
    refuse_options("interpn", method=method == "splinef2d")
    table = on_grid(points, values, method, bounds_error, fill_value)
    return call(table, _points(xi, len(points)))

"""Splines in the B-spline basis: evaluation, calculus and interpolation."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import BSpline

from fad.errors import ArgumentError
from fad.numpy.scipy.interpolate import common
from fad.numpy.scipy.interpolate.common import changed, evaluated, extrapolation, spread, stand_ins
from fad.numpy.scipy.objects import (
    check,
    doubles,
    field,
    fixed,
    form,
    fresh,
    methods,
    operand,
    with_fields,
)
from fad.numpy.scipy.sparse.solvers import solve_entries
from fad.numpy.scipy.systems import solve_band
from fad.numpy.scipy.windows import weighted

common.register(BSpline([0.0, 1.0], [0.0], 0))


def _ratio(top: Any, bottom: Any) -> Any:
    """Knots may repeat, and the basis function between them is 0."""
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1.0), 0.0)


def basis(t: Any, k: int, x: Any, order: int = 0, piece: Any = None) -> tuple[Any, Any]:
    """For each point, the numbers of the k + 1 basis functions that reach it, and their derivatives of some order."""
    if piece is None:
        piece = np.clip(np.searchsorted(t, x, "right") - 1, k, len(t) - k - 2)
    knots = {j: t[piece + j] for j in range(1 - k, k + 1)}
    values = [np.full_like(x, float(order <= k))]
    for degree in range(1, k + 1):
        raised = [np.zeros_like(x)]
        for j, value in enumerate(values, 1):
            start, end = knots[j - degree], knots[j]
            share = _ratio(value, end - start)
            falling, rising = (end - x, x - start) if degree <= k - order else (-degree, degree)
            raised[-1:] = raised[-1] + share * falling, share * rising
        values = raised
    return (piece - k)[:, None] + np.arange(k + 1), np.stack(values, 1)


def values_at(t: Any, c: Any, k: int, points: Any, order: int, extrapolate: Any, axis: int = 0) -> Any:
    if order < 0:
        raise ArgumentError("Order of derivative cannot be negative")
    return evaluated(
        lambda x: weighted(c, [basis(t, k, x, order)]), points, (t[k], t[-k - 1]), extrapolate, axis
    )


def parts(spline: Any) -> tuple[Any, Any, int]:
    return (
        doubles(field(spline, "t")),
        doubles(field(spline, "c")),
        int(fixed(field(spline, "k"), "a degree")),
    )


@methods(BSpline, "__call__")
def call(spline: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
    order = fixed(nu, "the order of a derivative")
    return values_at(*parts(spline), x, order, extrapolation(spline, extrapolate), field(spline, "axis"))


def _integrated(t: Any, c: Any, k: int) -> tuple[Any, Any, int]:
    """As in SciPy, there are then as many coefficients as knots."""
    count = len(t) - k - 1
    sums = np.cumsum(c[:count] * spread(t[k + 1 :] - t[:count], c), 0) / (k + 1)
    return (
        np.hstack([t[0], t, t[-1]]),
        np.concatenate([np.zeros_like(c[:1]), sums, *[sums[-1:]] * (k + 2)]),
        k + 1,
    )


def derived(t: Any, c: Any, k: int, nu: Any) -> tuple[Any, Any, int]:
    """A negative order integrates."""
    order = fixed(nu, "the order of a derivative")
    if order > k:
        raise ArgumentError(f"Order of derivative (n = {order}) must be <= order of spline (k = {k})")
    for _ in range(-order):
        t, c, k = _integrated(t, c, k)
    for _ in range(order):
        count, widths = len(t) - k - 1, t[k + 1 : -1] - t[1 : -k - 1]
        check(widths != 0, f"The spline has internal repeated knots and is not differentiable {order} times")
        t, c, k = t[1:-1], (c[1:count] - c[: count - 1]) * k / spread(widths, c), k - 1
    c = np.concatenate([c, np.zeros_like(c, shape=(max(len(t) - len(c), 0), *c.shape[1:]))])
    return fresh(t), c, k


@methods(BSpline, "derivative")
def derivative(spline: Any, nu: Any = 1) -> Any:
    t, c, k = derived(*parts(spline), nu)
    return changed(spline, t=t, c=c, k=k)


@methods(BSpline, "antiderivative")
def antiderivative(spline: Any, nu: Any = 1) -> Any:
    extrapolate = extrapolation(spline, None)
    return with_fields(derivative(spline, -nu), extrapolate=extrapolate != "periodic" and extrapolate)


@methods(BSpline, "integrate")
def integrate(spline: Any, a: Any, b: Any, extrapolate: Any = None) -> Any:
    return integral(*parts(spline), a, b, extrapolation(spline, extrapolate))


def integral(t: Any, c: Any, k: int, a: Any, b: Any, mode: Any) -> Any:
    first, last = t[k], t[-k - 1]
    inside = lambda x: np.where(x < first, first, np.where(x > last, last, x))
    primitive = lambda x: values_at(*_integrated(t, c, k), x if mode else inside(doubles(x)), 0, True)
    return (
        common.periodic_integral(primitive, a, b, first, last)
        if mode == "periodic"
        else fresh(primitive(b) - primitive(a))
    )


@form(BSpline)
def bspline(t: Any, c: Any, k: Any, extrapolate: Any = True, axis: Any = 0) -> Any:
    t, c = common.kept(t), common.kept(c)
    model = BSpline(*stand_ins(t, c), *fixed((k, extrapolate, axis), "an option of a spline"))
    check(np.isfinite(t), "Knots should not have nans or infs.")
    check(t[1:] >= t[:-1], "Knots must be in a non-decreasing order.")
    check(t[model.k] < t[-model.k - 1], "Need at least two internal knots.")
    return with_fields(model, t=t, c=common.contiguous(np.moveaxis(c, model.axis, 0)))


# ---- Interpolation


def _knots(x: Any, k: int, has_conditions: bool) -> Any:
    if k < 2 and not has_conditions:
        return np.hstack([x[:k], x, x[-1]])
    inner = (
        x[1:-1] if has_conditions else (x if k % 2 else (x[1:] + x[:-1]) / 2)[(k + 1) // 2 : -((k + 1) // 2)]
    )
    return np.hstack([*[x[0]] * (k + 1), inner, *[x[-1]] * (k + 1)])


def _periodic(x: Any, y: Any, k: int) -> tuple[Any, Any]:
    n, inner = len(x) - 1, x if k % 2 else np.hstack([x[0], (x[1:-1] + x[:-2]) / 2, x[-1]])
    turns, places = np.divmod(np.arange(-k, n + k + 1), n)
    t = inner[places] + turns * (x[-1] - x[0])
    rows, columns = np.indices((n, k + 1))
    values = basis(t, k, x[:-1], piece=operand(np.arange(n) + k))[1]
    return t, solve_entries(values.ravel(), rows.ravel(), (rows + columns).ravel() % n, y[:-1])[
        np.arange(n + k) % n
    ]


def coefficients(x: Any, y: Any, k: int, t: Any = None, ends: Any = ((), ())) -> tuple[Any, Any]:
    """The knots and coefficients that interpolate along the first axis. `ends` has (order, value) pairs for each."""
    if t is None and k < 2 and not any(ends):
        return _knots(x, k, False), y
    t = _knots(x, k, any(ends)) if t is None else t
    derivatives = [
        [basis(t, k, end, order) for order, _ in own] for end, own in zip((x[:1], x[-1:]), ends, strict=True)
    ]
    columns, values = map(np.concatenate, zip(*derivatives[0], basis(t, k, x), *derivatives[1], strict=True))
    sides = [[np.broadcast_to(doubles(value), y.shape[1:])[None] for _, value in own] for own in ends]
    diagonals = k + np.arange(len(values))[:, None] - columns
    check(
        (diagonals >= 0) & (diagonals <= 2 * k),
        "the knots do not interlace the points, so the colocation matrix is singular.",
    )
    band = np.zeros_like(values, shape=(2 * k + 1, len(values)))
    band[diagonals, columns] = values
    return t, solve_band(k, k, band, np.concatenate([*sides[0], y, *sides[1]]))


@form(interpolate.make_interp_spline)
def make_interp_spline(
    x: Any, y: Any, k: Any = 3, t: Any = None, bc_type: Any = None, axis: Any = 0, check_finite: bool = True
) -> Any:
    x, y, t = doubles(x), doubles(y), None if t is None else doubles(t)
    k, axis = fixed((k, axis), "an option of a spline")
    given = (
        (None, None)
        if bc_type in (None, "not-a-knot", "periodic")
        else (bc_type,) * 2
        if isinstance(bc_type, str)
        else bc_type
    )
    named = lambda end: (
        {"clamped": [(1, 0.0)], "natural": [(2, 0.0)]}.get(end, []) if isinstance(end, str) else end or []
    )
    ends = [[(fixed(order, "an order"), value) for order, value in named(end)] for end in given]
    blank = lambda end, own: (
        end if end is None or isinstance(end, str) else [(n, np.zeros(operand(v).shape)) for n, v in own]
    )
    shown = bc_type if bc_type is None or isinstance(bc_type, str) else tuple(map(blank, given, ends))
    grid, zeros = stand_ins(x, y)
    even = None if t is None else np.pad(np.linspace(0, x.size - 1, max(t.size - 2 * k, 0)), k, "edge")
    if t is not None and t.size == x.size + k + 1:
        even = interpolate.make_interp_spline(grid, grid, k).t
    model = interpolate.make_interp_spline(grid, zeros, k, even, shown, axis)
    if check_finite:
        common.check_finite(x=x, y=y)
    common.check_increasing(x)
    if t is not None:
        check(
            np.all(t[1:] >= t[:-1]) & (x[0] >= t[k]) & (x[-1] <= t[-k]),
            "the knots must be sorted, and span the points.",
        )
    y = np.moveaxis(y, axis, 0)
    if bc_type == "periodic":
        check(
            np.isclose(y[0], y[-1], atol=1e-15),
            "First and last points does not match while periodic case expected",
        )
    t, c = _periodic(x, y, k) if bc_type == "periodic" and k > 1 else coefficients(x, y, k, t, ends)
    return with_fields(model, t=t, c=fresh(c))


def least_squares(x: Any, y: Any, k: int, t: Any, weights: Any) -> Any:
    """The coefficients of the nearest spline, from the normal equations, which this basis keeps well conditioned."""
    check((x >= t[k]) & (x <= t[-k - 1]), "the knots must span the points.")
    (columns, values), count = basis(t, k, x), len(t) - k - 1
    scaled = values if weights is None else values * (doubles(weights) ** 2)[:, None]
    band, right = (
        np.zeros_like(values, shape=(2 * k + 1, count)),
        np.zeros_like(y, shape=(count, *y.shape[1:])),
    )
    diagonals = k + np.subtract.outer(np.arange(k + 1), np.arange(k + 1))
    np.add.at(band, (diagonals, columns[:, None, :]), scaled[:, :, None] * values[:, None, :])
    np.add.at(right, columns, spread(scaled, y[:, None]) * y[:, None])
    return solve_band(k, k, band, right)


@form(interpolate.make_lsq_spline)
def make_lsq_spline(
    x: Any,
    y: Any,
    t: Any,
    k: Any = 3,
    w: Any = None,
    axis: Any = 0,
    check_finite: bool = True,
    *,
    method: str = "qr",
) -> Any:
    x, y, t, (k, axis) = doubles(x), doubles(y), doubles(t), fixed((k, axis), "an option of a spline")
    even = np.pad(np.linspace(0, x.size - 1, max(t.size - 2 * k, 0)), k, "edge")
    ones = None if w is None else np.ones(operand(w).shape)
    model = interpolate.make_lsq_spline(*stand_ins(x, y), even, k, ones, axis, method=method)
    if check_finite:
        common.check_finite(x=x, y=y, t=t)
    check(np.all(t[1:] >= t[:-1]) & np.all(x[1:] >= x[:-1]), "the knots and the points must be sorted.")
    return with_fields(model, t=t, c=fresh(least_squares(x, np.moveaxis(y, axis, 0), k, t, w)))

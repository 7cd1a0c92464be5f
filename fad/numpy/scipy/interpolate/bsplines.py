"""Splines in the B-spline basis: evaluation, calculus and interpolation."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import BSpline

from fad.errors import ArgumentError
from fad.numpy.scipy import objects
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
    refuse,
    with_fields,
)
from fad.numpy.scipy.sparse.solvers import solve_entries
from fad.numpy.scipy.systems import solve_band
from fad.numpy.scipy.windows import weighted

objects.KINDS.extend([BSpline, interpolate.UnivariateSpline])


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


def _at(t: Any, c: Any, k: int, points: Any, order: int, extrapolate: Any, axis: int = 0) -> Any:
    if order < 0:
        raise ArgumentError("Order of derivative cannot be negative")
    return evaluated(
        lambda x: weighted(c, [basis(t, k, x, order)]), points, (t[k], t[-k - 1]), extrapolate, axis
    )


def _parts(spline: Any) -> tuple[Any, Any, int]:
    return (
        doubles(field(spline, "t")),
        doubles(field(spline, "c")),
        int(fixed(field(spline, "k"), "a degree")),
    )


@methods(BSpline, "__call__")
def call(spline: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
    order = fixed(nu, "the order of a derivative")
    return _at(*_parts(spline), x, order, extrapolation(spline, extrapolate), field(spline, "axis"))


def _integrated(t: Any, c: Any, k: int) -> tuple[Any, Any, int]:
    """As in SciPy, there are then as many coefficients as knots."""
    count = len(t) - k - 1
    sums = np.cumsum(c[:count] * spread(t[k + 1 :] - t[:count], c), 0) / (k + 1)
    return (
        np.hstack([t[0], t, t[-1]]),
        np.concatenate([np.zeros_like(c[:1]), sums, *[sums[-1:]] * (k + 2)]),
        k + 1,
    )


@methods(BSpline, "derivative")
def derivative(spline: Any, nu: Any = 1) -> Any:
    (t, c, k), order = _parts(spline), fixed(nu, "the order of a derivative")
    if order > k:
        raise ArgumentError(f"Order of derivative (n = {order}) must be <= order of spline (k = {k})")
    for _ in range(-order):
        t, c, k = _integrated(t, c, k)
    for _ in range(order):
        count, widths = len(t) - k - 1, t[k + 1 : -1] - t[1 : -k - 1]
        check(widths != 0, f"The spline has internal repeated knots and is not differentiable {order} times")
        t, c, k = t[1:-1], (c[1:count] - c[: count - 1]) * k / spread(widths, c), k - 1
    c = np.concatenate([c, np.zeros_like(c, shape=(max(len(t) - len(c), 0), *c.shape[1:]))])
    return changed(spline, t=fresh(t), c=c, k=k)


@methods(BSpline, "antiderivative")
def antiderivative(spline: Any, nu: Any = 1) -> Any:
    extrapolate = extrapolation(spline, None)
    return with_fields(derivative(spline, -nu), extrapolate=extrapolate != "periodic" and extrapolate)


@methods(BSpline, "integrate")
def integrate(spline: Any, a: Any, b: Any, extrapolate: Any = None) -> Any:
    (t, c, k), mode = _parts(spline), extrapolation(spline, extrapolate)
    first, last = t[k], t[-k - 1]
    inside = lambda x: np.where(x < first, first, np.where(x > last, last, x))
    primitive = lambda x: _at(*_integrated(t, c, k), x if mode else inside(doubles(x)), 0, True)
    return (
        common.periodic_integral(primitive, a, b, first, last)
        if mode == "periodic"
        else fresh(primitive(b) - primitive(a))
    )


@form(BSpline)
def bspline(t: Any, c: Any, k: Any, extrapolate: Any = True, axis: Any = 0) -> Any:
    t, c = doubles(t), doubles(c)
    model = BSpline(*stand_ins(t, c), *fixed((k, extrapolate, axis), "an option of a spline"))
    check(np.isfinite(t), "Knots should not have nans or infs.")
    check(t[1:] >= t[:-1], "Knots must be in a non-decreasing order.")
    check(t[model.k] < t[-model.k - 1], "Need at least two internal knots.")
    return with_fields(model, t=t, c=np.moveaxis(c, model.axis, 0))


# ---- FITPACK's interface


@form(interpolate.splev)
def splev(x: Any, tck: Any, der: Any = 0, ext: Any = 0) -> Any:
    t, c, k = _parts(tck) if isinstance(tck, BSpline) else tck
    t, (k, order, outside), x = doubles(t), fixed((k, der, ext), "an option of splev"), doubles(x)
    if isinstance(c, list | tuple) and np.ndim(c[0]):
        return [splev(x, (t, row, k), order, outside) for row in c]
    c, first, last = doubles(c), t[k], t[-k - 1]
    if c.ndim != 1 or not 0 <= order <= k or outside not in range(4) or (outside == 3 and order):
        refuse("scipy.interpolate.splev with these arguments")
    if outside == 2:
        check(~((x < first) | (x > last)), "Found x value not in the domain")
    y = _at(
        t, c, k, np.where(x < first, first, np.where(x > last, last, x)) if outside == 3 else x, order, True
    )
    return fresh(np.where((x < first) | (x > last), 0.0, y)) if outside == 1 else y


@methods(interpolate.UnivariateSpline, "__call__")
def call_fitted(spline: Any, x: Any, nu: Any = 0, ext: Any = None) -> Any:
    names = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}
    return splev(
        x, field(spline, "_eval_args"), nu, field(spline, "ext") if ext is None else names.get(ext, ext)
    )


# ---- Interpolation


def _knots(x: Any, k: int, has_conditions: bool) -> Any:
    if k < 2 and not has_conditions:
        return np.hstack([x[:k], x, x[-1]])
    inner = (
        x[1:-1] if has_conditions else (x if k % 2 else (x[1:] + x[:-1]) / 2)[(k + 1) // 2 : -((k + 1) // 2)]
    )
    return np.hstack([*[x[0]] * (k + 1), inner, *[x[-1]] * (k + 1)])


def _periodic(x: Any, y: Any, k: int) -> tuple[Any, Any]:
    check(
        np.isclose(y[0], y[-1], atol=1e-15),
        "First and last points does not match while periodic case expected",
    )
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
    t, c = _periodic(x, y, k) if bc_type == "periodic" and k > 1 else coefficients(x, y, k, t, ends)
    return with_fields(model, t=t, c=fresh(c))

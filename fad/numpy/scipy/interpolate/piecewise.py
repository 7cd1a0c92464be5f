"""Piecewise polynomials: PPoly, and the cubic splines that are built as one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import PPoly

from fad.errors import ArgumentError
from fad.numpy.scipy.interpolate.common import (
    changed,
    check_finite,
    check_increasing,
    contiguous,
    evaluated,
    extrapolation,
    kept,
    periodic_integral,
    register,
    spread,
    stand_ins,
)
from fad.numpy.scipy.objects import check, doubles, field, fixed, form, fresh, methods, operand, with_fields
from fad.numpy.scipy.sparse.solvers import solve_entries
from fad.numpy.scipy.systems import solve_band

register(PPoly([[0.0]], [0.0, 1.0]))


def _differentiated(c: Any, order: int) -> Any:
    powers = range(len(c) - 1, order - 1, -1)
    factors = np.array([math.perm(power, order) for power in powers], float)
    return c[: len(powers)] * spread(factors, c) if powers else np.zeros_like(c[:1])


def _horner(c: Any, s: Any) -> Any:
    total = c[0]
    for row in c[1:]:
        total = total * spread(s, row) + row
    return total


def _integrated(c: Any, x: Any) -> Any:
    scaled, widths = c / spread(np.arange(len(c), 0.0, -1), c), x[1:] - x[:-1]
    areas = _horner(scaled, widths) * spread(widths, c[0])
    starts = np.concatenate([np.zeros_like(areas[:1]), np.cumsum(areas[:-1], 0)])
    return np.concatenate([scaled, starts[None]])


def _at(c: Any, x: Any, points: Any, extrapolate: Any, axis: int = 0) -> Any:
    def values(t: Any) -> Any:
        sign = np.where(x[-1] < x[0], -1.0, 1.0)
        piece = np.clip(np.searchsorted(sign * x, sign * t, "right") - 1, 0, len(x) - 2)
        return _horner(c[:, piece], t - x[piece])

    return evaluated(values, points, (x[0], x[-1]), extrapolate, axis)


def _parts(spline: Any) -> tuple[Any, Any]:
    return doubles(field(spline, "c")), doubles(field(spline, "x"))


@methods(PPoly, "__call__")
def call(spline: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
    (c, knots), order = _parts(spline), fixed(nu, "the order of a derivative")
    if order < 0:
        raise ArgumentError("Order of derivative cannot be negative")
    return _at(_differentiated(c, order), knots, x, extrapolation(spline, extrapolate), field(spline, "axis"))


@methods(PPoly, "derivative")
def derivative(spline: Any, nu: Any = 1) -> Any:
    (c, x), order = _parts(spline), fixed(nu, "the order of a derivative")
    for _ in range(-order):
        c = _integrated(c, x)
    extrapolate = extrapolation(spline, None)
    extrapolate = False if order < 0 and extrapolate == "periodic" else extrapolate
    return changed(spline, c=fresh(_differentiated(c, max(order, 0))), extrapolate=extrapolate)


@methods(PPoly, "antiderivative")
def antiderivative(spline: Any, nu: Any = 1) -> Any:
    return derivative(spline, -nu)


@methods(PPoly, "integrate")
def integrate(spline: Any, a: Any, b: Any, extrapolate: Any = None) -> Any:
    (c, x), mode = _parts(spline), extrapolation(spline, extrapolate)
    primitive = lambda t: _at(_integrated(c, x), x, t, bool(mode))
    return (
        periodic_integral(primitive, a, b, x[0], x[-1])
        if mode == "periodic"
        else fresh(primitive(b) - primitive(a))
    )


@form(PPoly)
def ppoly(c: Any, x: Any, extrapolate: Any = None, axis: Any = 0) -> Any:
    c, x, axis = kept(c), kept(x), fixed(axis, "an axis")
    model = PPoly(*stand_ins(x, c)[::-1], extrapolate, axis)
    check(np.all(x[1:] >= x[:-1]) | np.all(x[1:] <= x[:-1]), "`x` must be strictly increasing or decreasing.")
    return with_fields(model, c=contiguous(np.moveaxis(c, (axis, axis + 1), (0, 1))), x=x)


# ---- Cubics, each a way to choose the slopes at the knots


class _Data:
    """With the axis of interpolation first."""

    def __init__(self, model: Any, x: Any, y: Any) -> None:
        self.model, self.x, self.y = model, x, np.moveaxis(y, model.axis, 0)
        check_finite(x=x, y=y)
        check_increasing(x)
        self.widths = spread(x[1:] - x[:-1], self.y)
        self.secants = (self.y[1:] - self.y[:-1]) / self.widths

    def with_slopes(self, slopes: Any) -> Any:
        bend = (slopes[:-1] + slopes[1:] - 2 * self.secants) / self.widths
        rows = bend / self.widths, (self.secants - slopes[:-1]) / self.widths - bend, slopes[:-1], self.y[:-1]
        return with_fields(self.model, c=np.stack(rows), x=self.x)


def _data(kind: type, x: Any, y: Any, *args: Any, **options: Any) -> _Data:
    x, y = doubles(x), doubles(y)
    return _Data(kind(*stand_ins(x, y), *fixed(args, "an option of a spline"), **options), x, y)


@form(interpolate.CubicHermiteSpline)
def hermite(x: Any, y: Any, dydx: Any, axis: Any = 0, extrapolate: Any = None) -> Any:
    slopes = doubles(dydx)
    data = _data(interpolate.CubicHermiteSpline, x, y, np.zeros(slopes.shape), axis, extrapolate)
    check_finite(dydx=slopes)
    return data.with_slopes(np.moveaxis(slopes, data.model.axis, 0))


def _monotone_end(h: Any, m: Any) -> Any:
    """From the widths and secants of the two pieces at an end, the outer one first."""
    slope = ((2 * h[0] + h[1]) * m[0] - h[0] * m[1]) / (h[0] + h[1])
    overshoots = (m[0] * np.sign(m[1]) <= 0) & (abs(slope) > 3 * abs(m[0]))
    return np.where(slope * np.sign(m[0]) <= 0, 0.0, np.where(overshoots, 3 * m[0], slope))[None]


@form(interpolate.PchipInterpolator)
def pchip(x: Any, y: Any, axis: Any = 0, extrapolate: Any = None) -> Any:
    data = _data(interpolate.PchipInterpolator, x, y, axis, extrapolate)
    h, m = data.widths, data.secants
    if len(m) == 1:
        return data.with_slopes(np.concatenate([m, m]))
    is_monotone = m[1:] * np.sign(m[:-1]) > 0
    before, after = (np.where(is_monotone, side, 1.0) for side in (m[:-1], m[1:]))
    mean = 3 * (h[1:] + h[:-1]) / ((2 * h[1:] + h[:-1]) / before + (h[1:] + 2 * h[:-1]) / after)
    ends = _monotone_end(h, m), _monotone_end(h[::-1], m[::-1])
    return data.with_slopes(np.concatenate([ends[0], np.where(is_monotone, mean, 0.0), ends[1]]))


@form(interpolate.Akima1DInterpolator)
def akima(x: Any, y: Any, axis: Any = 0, *, method: str = "akima", extrapolate: Any = None) -> Any:
    data = _data(interpolate.Akima1DInterpolator, x, y, axis, method=method, extrapolate=extrapolate)
    m = data.secants
    if len(m) == 1:
        return data.with_slopes(np.concatenate([m, m]))
    for _ in range(2):
        m = np.concatenate([2 * m[:1] - m[1:2], m, 2 * m[-1:] - m[-2:-1]])
    turns = abs(m[1:] - m[:-1]) + (0.5 * abs(m[1:] + m[:-1]) if method == "makima" else 0)
    total = turns[2:] + turns[:-2]
    is_clear = total > 1e-9 * np.max(total)
    mixed = m[1:-2] + turns[:-2] / np.where(is_clear, total, 1.0) * (m[2:-1] - m[1:-2])
    return data.with_slopes(np.where(is_clear, mixed, 0.5 * (m[3:] + m[:-3])))


def _end_equation(condition: Any, h: Any, m: Any, sign: int, is_parabola: bool) -> tuple[Any, Any, Any]:
    """The weights of the outermost slope and of its neighbour, and the right side. `h` and `m` start at that end."""
    one = np.ones_like(h[0])
    if condition == "not-a-knot" and len(h) > 1 and not is_parabola:
        span = h[0] + h[1]
        return h[1], span, ((h[0] + 2 * span) * h[1] * m[0] + h[0] ** 2 * m[1]) / span
    if condition == "not-a-knot":
        return (one, one, 2 * m[0]) if is_parabola else (one, 0 * one, m[0])
    order, value = (
        {"clamped": (1, 0.0), "natural": (2, 0.0)}[condition] if isinstance(condition, str) else condition
    )
    value = np.broadcast_to(doubles(value), m[0].shape)
    return (one, 0 * one, value) if order == 1 else (2 * one, one, 3 * m[0] - sign * 0.5 * value * h[0])


@form(interpolate.CubicSpline)
def cubic(x: Any, y: Any, axis: Any = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> Any:
    blank = lambda end: (
        end if isinstance(end, str) else (fixed(end[0], "an order"), np.zeros(operand(end[1]).shape))
    )
    shown = bc_type if isinstance(bc_type, str) else tuple(map(blank, bc_type))
    data = _data(interpolate.CubicSpline, x, y, axis, shown, extrapolate)
    h, m = data.x[1:] - data.x[:-1], data.secants
    if bc_type == "periodic":
        check(
            np.isclose(data.y[0], data.y[-1], 1e-15, 1e-15),
            "The first and last `y` must be identical when bc_type='periodic'.",
        )
        rows, before = np.arange(len(h)), np.roll(h, 1)
        columns = np.concatenate([rows - 1, rows, rows + 1]) % len(h)
        right = 3 * (data.widths * np.roll(m, 1, 0) + spread(before, m) * m)
        slopes = solve_entries(
            np.concatenate([h, 2 * (before + h), before]), np.tile(rows, 3), columns, right
        )
        return data.with_slopes(np.concatenate([slopes, slopes[:1]]))
    ends = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    is_parabola = len(h) == 2 and all(end == "not-a-knot" for end in ends)
    first, last = (
        _end_equation(ends[0], h, m, 1, is_parabola),
        _end_equation(ends[1], h[::-1], m[::-1], -1, is_parabola),
    )
    inner = 3 * (data.widths[1:] * m[:-1] + data.widths[:-1] * m[1:])
    band = [[0.0, first[1], h[:-1]], [first[0], 2 * (h[:-1] + h[1:]), last[0]], [h[1:], last[1], 0.0]]
    right = np.concatenate([first[2][None], inner, last[2][None]])
    return data.with_slopes(
        solve_band(1, 1, np.stack([np.hstack(row) for row in band]), right, is_regular=True)
    )

"""interp1d."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy import interpolate

from fad.numpy.scipy import objects
from fad.numpy.scipy.interpolate import bsplines
from fad.numpy.scipy.interpolate.common import stand_ins
from fad.numpy.scipy.objects import check, field, fixed, form, fresh, methods, operand, with_fields
from fad.ops.movement import StopGradient
from fad.trace.lifting import wrap

objects.KINDS.append(interpolate.interp1d)


def _inexact(x: Any) -> Any:
    x = operand(x)
    return x if x.dtype.kind in "fc" else x.astype(float)


@form(interpolate.interp1d)
def interp1d(
    x: Any, y: Any, kind: Any = "linear", axis: Any = -1, copy: bool = True, bounds_error: Any = None,
    fill_value: Any = np.nan, assume_sorted: bool = False,
) -> Any:  # fmt: skip
    x, y, (kind, axis) = operand(x), _inexact(y), fixed((kind, axis), "an option of interp1d")
    fills: Any = (
        fill_value if isinstance(fill_value, tuple) and len(fill_value) == 2 else (fill_value, fill_value)
    )
    shown = fill_value if isinstance(fill_value, str) else tuple(np.zeros(operand(v).shape) for v in fills)
    with warnings.catch_warnings(action="ignore"):
        model = interpolate.interp1d(*stand_ins(x, y), kind, axis, copy, bounds_error, shown)
    if not assume_sorted:
        order = np.argsort(x, kind="stable")
        x, y = x[order], np.take(y, order, axis)
    elif copy:
        x, y = x.copy(), y.copy()
    rows = np.moveaxis(y, axis, 0).reshape(len(x), -1)
    if isinstance(fill_value, str) and kind in ("previous", "next"):
        fills = (np.nan, rows[-1]) if kind == "previous" else (rows[0], np.nan)
        fill_value = fills = tuple(
            np.reshape(v, np.delete(y.shape, axis)) if np.ndim(v) else v for v in fills
        )
    own = {"x": x, "y": y, "_y": rows, "_fill_value_orig": fill_value}
    for name, value in zip(("_fill_value_below", "_fill_value_above"), fills, strict=True):
        if not isinstance(value, str):
            own[name] = np.broadcast_to(operand(value), np.delete(y.shape, axis).tolist() or (1,)).ravel()
    if hasattr(model, "_spline"):
        own["_spline"] = bsplines.make_interp_spline(x, rows, model._spline.k, check_finite=False)
    if hasattr(model, "x_bds"):
        own["x_bds"] = x[1:] / 2.0 + x[:-1] / 2.0
    if hasattr(model, "_x_shift"):
        own["_x_shift"] = np.nextafter(
            wrap(StopGradient()(x.atom)), -np.inf if kind == "previous" else np.inf
        )
    vars(model).update(own)
    return with_fields(model)


def _rows_at(table: Any, x: Any, t: Any) -> Any:
    kind, rows = field(table, "_kind"), operand(field(table, "_y"))
    if kind == "spline":
        y = bsplines.call(field(table, "_spline"), t)
        return y * np.nan if field(table, "_call").__name__ == "_call_nan_spline" else y
    if kind != "linear":
        edges = operand(field(table, "x_bds" if kind.startswith("nearest") else "_x_shift"))
        return rows[
            np.clip(np.searchsorted(edges, t, field(table, "_side")) - (kind == "previous"), 0, len(x) - 1)
        ]
    if field(table, "_call").__name__ == "_call_linear_np":
        return np.interp(t, x, operand(field(table, "y")))[:, None]
    after = np.clip(np.searchsorted(x, t), 1, len(x) - 1)
    slopes = (rows[after] - rows[after - 1]) / (x[after] - x[after - 1])[:, None]
    return slopes * (t - x[after - 1])[:, None] + rows[after - 1]


@methods(interpolate.interp1d, "__call__")
def call(table: Any, x: Any) -> Any:
    given, grid = _inexact(x), operand(field(table, "x"))
    t = given.reshape(-1)
    y = _rows_at(table, grid, t)
    if not field(table, "_extrapolate"):
        for side, is_outside in (("below", t < grid[0]), ("above", t > grid[-1])):
            if field(table, "bounds_error"):
                check(~is_outside, f"A value in x_new is {side} the interpolation range.")
            else:
                y = np.where(
                    is_outside[:, None], operand(field(table, f"_fill_value_{side}")).astype(y.dtype), y
                )
    axis, rest = field(table, "_y_axis"), fixed(field(table, "_y_extra_shape"), "a shape")
    return fresh(
        np.moveaxis(y.reshape(given.shape + rest), range(given.ndim), range(axis, axis + given.ndim))
    )

"""Changes the size of the last axes: padding, interpolation and adaptive pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad.errors import ArgumentError, ShapeError
from fad.numpy.protocol.core import guarded
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import Array, array, choice, converted, floats, number, sizes, whole
from fad.trace.lifting import has_tracer, lift

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_NEAREST = "nearest", "nearest-exact"


@in_single
def pad(input: Array, pad: Sequence[int], mode: str = "constant", value: Array = None) -> Array:
    """`pad` is (before, after) for the last axis, then for the one before it, and so on. A negative amount cuts."""
    x, mode = array(input, "input"), choice(mode, "mode", list(_PAD_MODES))
    if not isinstance(pad, tuple | list) or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ArgumentError(f"pad must be a pair of ints for each of at most {x.ndim} axes, not {pad!r:.60}.")
    amounts = [whole(n, "pad") for n in pad] + [0] * (2 * x.ndim - len(pad))
    sides = list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    for n, (before, after) in zip(x.shape, sides, strict=True):
        most = {"reflect": max(n - 1, 0), "circular": n, "replicate": math.inf if n else 0}.get(
            mode, math.inf
        )
        if max(before, after) > most or n + min(before, 0) + min(after, 0) < 0:
            raise ShapeError(
                f"an axis of {n} elements cannot be padded by {(before, after)} in mode {mode!r}."
            )
    if mode != "constant" and value is not None and guarded(value, "the value of a padding") != 0:
        raise ArgumentError(f"mode {mode!r} takes no value.")
    added = [(max(before, 0), max(after, 0)) for before, after in sides]
    kept = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in sides)
    if not x.ndim:
        return x.copy()
    if mode == "circular":  # what wraps around is what is left after cutting
        return np.pad(x[kept], added, "wrap")
    if mode != "constant":
        return np.pad(x, added, _PAD_MODES[mode])[kept]  # type: ignore[call-overload]
    fill = converted(number(value, "value"), x.dtype) if has_tracer(value) else value or 0
    return np.pad(lift(x[kept]) if has_tracer(fill) else x[kept], added, constant_values=fill)


def _mixed(
    x: Array, axis: int, places: np.ndarray, weights: np.ndarray, used: np.ndarray | None = None
) -> Array:
    """Along `axis`, element i of the result is the sum of weights[i, t] * x[places[i, t]] over the `used` t."""
    column = (-1,) + (1,) * (x.ndim - axis - 1)
    terms = np.take(x, np.clip(places.T, 0, x.shape[axis] - 1), axis)
    terms = terms * weights.T.astype(x.dtype).reshape(len(places.T), *column)
    if used is not None and not used.all():  # an infinite neighbour times 0 would be NaN
        terms = np.where(used.T.reshape(len(places.T), *column), terms, 0)
    return np.sum(terms, axis=axis)


def _averaged(x: Array, axis: int, count: int) -> Array:
    """The means of `count` nearly equal spans, which together cover the axis."""
    n = x.shape[axis]
    if n % count == 0:
        return np.mean(x.reshape(*x.shape[:axis], count, n // count, *x.shape[axis + 1 :]), axis=axis + 1)
    numbers = np.arange(count)[:, None]
    starts, stops = numbers * n // count, -(-(numbers + 1) * n // count)
    places = starts + np.arange(np.max(stops - starts))
    return _mixed(x, axis, places, np.broadcast_to(1 / (stops - starts), places.shape), places < stops)


@in_single
def adaptive_avg_pool2d(input: Array, output_size: int | Sequence[int | None]) -> Array:
    """Means over a grid of windows that gives images of `output_size`, in which None keeps a side as it is."""
    (x,) = floats({"input": input})
    if x.ndim not in (3, 4) or 0 in x.shape[-2:]:
        raise ShapeError(
            "adaptive_avg_pool2d takes images of shape (batch, channels, height, width) or "
            f"(channels, height, width), with rows and columns, not {x.shape}."
        )
    wanted = _for_each(output_size, "output_size", 2)
    for axis, count in zip((x.ndim - 2, x.ndim - 1), wanted, strict=True):
        x = _averaged(x, axis, x.shape[axis] if count is None else whole(count, "output_size", 1))
    return x


def _for_each(value: Any, name: str, axes: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value] * axes
    if len(values) != axes:
        raise ArgumentError(f"{name} must be one number, or one for each of {axes} axes, not {len(values)}.")
    return values


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's kernel."""
    d = np.abs(distance)
    return np.where(
        d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0)
    )


def _nearest(x: Array, axis: int, count: int, step: float, mode: str) -> Array:
    n = x.shape[axis]
    # torch finds these places in single precision, which decides those that fall on a border.
    centres = (np.arange(count) + (0.5 if mode == "nearest-exact" else 0)) * np.float64(step).astype(x.dtype)
    places = np.minimum(np.floor(centres.astype(np.float32)).astype(int), n - 1)
    if count % n == 0 and np.array_equal(places, np.arange(count) // (count // n)):
        return np.repeat(x, count // n, axis)
    return np.take(x, places, axis)


def _interpolated(x: Array, axis: int, count: int, step: float, is_cubic: bool, align_corners: bool) -> Array:
    at = step * np.arange(count) if align_corners else step * (np.arange(count) + 0.5) - 0.5
    at = at[:, None] if is_cubic else np.clip(at, 0, x.shape[axis] - 1)[:, None]
    places = np.floor(at).astype(int) + (np.arange(-1, 3) if is_cubic else np.arange(2))
    return _mixed(x, axis, places, _cubic(at - places, -0.75) if is_cubic else 1 - np.abs(at - places))


def _filtered(x: Array, axis: int, count: int, step: float, is_cubic: bool) -> Array:
    """As Pillow resizes: the kernel is stretched over all the elements that a result stands for."""
    stretch, centres = max(step, 1), step * (np.arange(count)[:, None] + 0.5)
    reach = (2 if is_cubic else 1) * stretch
    starts = np.maximum((centres - reach + 0.5).astype(int), 0)
    stops = np.minimum((centres + reach + 0.5).astype(int), x.shape[axis])
    places = starts + np.arange(np.max(stops - starts))
    distances = (places - centres + 0.5) / stretch
    weights = (_cubic(distances, -0.5) if is_cubic else np.maximum(1 - np.abs(distances), 0)) * (
        places < stops
    )
    totals = weights.sum(axis=1, keepdims=True)
    return _mixed(x, axis, places, weights / np.where(totals, totals, 1), places < stops)


def _new_sizes(old: Sequence[int], size: Any, scale_factor: Any) -> list[tuple[int, float | None]]:
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate needs one of size and scale_factor, and not both.")
    if size is not None:
        return [(n, None) for n in sizes(_for_each(size, "size", len(old)), "size", 1)]
    given = _for_each(scale_factor, "scale_factor", len(old))
    factors = [float(guarded(number(factor, "scale_factor"), "a scale_factor")) for factor in given]
    if not all(1 <= n * factor < math.inf for n, factor in zip(old, factors, strict=True)):
        raise ArgumentError(f"a scale_factor of {factors} gives no usable size from {tuple(old)}.")
    return [(math.floor(n * factor), factor) for n, factor in zip(old, factors, strict=True)]


@in_single
def interpolate(
    input: Array,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """Resizes the axes after (batch, channels).

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear".
    """
    (x,), mode = floats({"input": input}), choice(mode, "mode", [*_NEAREST, "area", *_AXES])
    if x.ndim - 2 not in ([_AXES[mode]] if mode in _AXES else (1, 2, 3)) or 0 in x.shape[2:]:
        raise ShapeError(
            f"mode {mode!r} takes (batch, channels) and {_AXES.get(mode, '1 to 3')} more axes that are not empty, "
            f"not shape {x.shape}."
        )
    if align_corners is not None and mode not in _AXES:
        raise ArgumentError(f"align_corners means nothing in mode {mode!r}.")
    if antialias and _AXES.get(mode) != 2:
        raise ArgumentError("antialias needs the mode 'bilinear' or 'bicubic'.")
    for axis, (count, factor) in enumerate(_new_sizes(x.shape[2:], size, scale_factor), 2):
        n = x.shape[axis]
        step = n / count if factor is None or recompute_scale_factor else 1 / factor
        if align_corners:
            step = (n - 1) / (count - 1) if count > 1 else 0
        if mode == "area":
            x = _averaged(x, axis, count)
        elif mode in _NEAREST:
            x = _nearest(x, axis, count, step, mode)
        elif count == n and (mode != "bicubic" or antialias):
            x = x.copy()
        elif antialias:
            x = _filtered(x, axis, count, step, mode == "bicubic")
        else:
            x = _interpolated(x, axis, count, step, mode == "bicubic", bool(align_corners))
    return x

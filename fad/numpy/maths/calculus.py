"""Differences, integrals, interpolation and convolution of sampled values."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, ShapeError
from fad.numpy.arrays.sorting import count_before
from fad.numpy.protocol.core import (
    as_array,
    as_floats,
    as_inexact,
    axis_number,
    axis_numbers,
    kept_shape,
    promoted,
)
from fad.numpy.protocol.registry import implements
from fad.ops import table
from fad.ops.complex.parts import conj, from_parts
from fad.ops.correlate import Correlate
from fad.ops.reduce import flip
from fad.tape import BOOL, FLOAT, Atom
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import agree, as_atom, capacity, least
from fad.trace.lifting import Array, convert, lift, wrap
from fad.trace.trace import require


def _part(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _lying_along(vector: Array, axis: int, ndim: int) -> Array:
    return vector.reshape([vector.shape[0] if d == axis else 1 for d in range(ndim)])


@implements(np.diff, view=True, takes_half=True)
def diff(a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Array:
    x, n = as_array(a), operator.index(n)
    if n < 0:
        raise ArgumentError(f"the order of a difference cannot be negative, as {n} is.")
    if n == 0:
        return x
    axis = axis_number(axis, x.ndim)
    pieces = [as_array(piece) for piece in (prepend, x, append) if piece is not None]
    slab = kept_shape(x.shape, [axis])
    x = np.concatenate([piece if piece.shape else np.broadcast_to(piece, slab) for piece in pieces], axis)
    for _ in range(n):
        x = (np.not_equal if x.dtype == BOOL else np.subtract)(_part(x, axis, 1, None), _part(x, axis, 0, -1))
    return x


@implements(np.ediff1d)
def ediff1d(ary: Array, to_end: Array = None, to_begin: Array = None) -> Array:
    x = as_array(ary).ravel()
    pieces = [piece for piece in (to_begin, x[1:] - x[:-1], to_end) if piece is not None]
    return np.concatenate(pieces, axis=None, dtype=x.dtype)


def _slopes(f: Array, spacing: Array, axis: int, edge_order: int) -> Array:
    """From the parabola through each three neighbours, as its divided differences give it."""
    n = f.shape[axis]
    if n <= edge_order:
        raise ShapeError(f"a gradient needs at least {edge_order + 1} elements along axis {axis}, not {n}.")
    part = lambda x, start, stop: _part(x, axis, start, stop)
    if not lift(spacing).shape:
        chords = diff(f, axis=axis) / spacing
        inner = (part(f, 2, None) - part(f, 0, -2)) / (2.0 * spacing)
        first_share = last_share = 0.5
    elif lift(spacing).shape == (n,):
        widths = _lying_along(diff(as_floats(spacing)), axis, f.ndim)
        chords = diff(f, axis=axis) / widths
        before, after = part(widths, 0, -1), part(widths, 1, None)
        inner = (after * part(chords, 0, -1) + before * part(chords, 1, None)) / (before + after)
        first_share = part(before / (before + after), 0, 1)
        last_share = part(after / (before + after), -1, None)
    else:
        raise ShapeError(f"coordinates of shape {lift(spacing).shape} do not fit an axis of size {n}.")
    first, last = part(chords, 0, 1), part(chords, -1, None)
    if edge_order == 2:
        first = first + (first - part(chords, 1, 2)) * first_share
        last = last + (last - part(chords, -2, -1)) * last_share
    return np.concatenate([first, inner, last], axis, dtype=f.dtype)


@implements(np.gradient)
def gradient(f: Array, *varargs: Array, axis: Any = None, edge_order: int = 1) -> Any:
    if lift(f).dtype == BOOL:
        raise DTypeError("np.gradient cannot subtract bools.")
    x = as_inexact(f)
    axes, spacings = axis_numbers(axis, x.ndim), varargs or (1.0,)
    if len(spacings) == 1 and not lift(spacings[0]).shape:
        spacings *= len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ArgumentError(
            "np.gradient takes one spacing or one for each axis, and an edge_order of 1 or 2."
        )
    results = tuple(_slopes(x, h, d, int(edge_order)) for h, d in zip(spacings, axes, strict=True))
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid, *([np.trapz] if "trapz" in vars(np) else []))  # type: ignore[attr-defined]
def trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    heights = as_array(y)
    along = axis_number(axis, heights.ndim)
    if x is not None:
        dx = _lying_along(diff(x), along, heights.ndim) if lift(x).ndim == 1 else diff(x, axis=axis)
    return np.sum(dx * (_part(heights, along, 1, None) + _part(heights, along, 0, -1)) / 2.0, axis)


@implements(np.unwrap)
def unwrap(p: Array, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Array:
    x = as_array(p)
    axis, steps = axis_number(axis, x.ndim), diff(x, axis=axis)
    is_whole = dtype_kind((steps * period).dtype) != "f"
    half = period // 2 if is_whole else period / 2
    wrapped = (steps + half) % period - half
    if not is_whole or period % 2 == 0:
        wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    later = _part(x, axis, 1, None) + np.cumsum(jumps, axis)
    return np.concatenate([_part(x, axis, 0, 1), later], axis, dtype=jumps.dtype)


def _periodic(x: Array, xp: Array, fp: Array, period: Any) -> tuple[Array, Array, Array]:
    """The same problem within one period, with a knot beyond each end."""
    if period == 0:
        raise ArgumentError("the period of np.interp cannot be zero.")
    period = abs(period)
    order = np.argsort(xp % period)
    xp, fp = (xp % period)[order], fp[order]
    knots = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
    return x % period, knots, np.concatenate([fp[-1:], fp, fp[:1]])


def _between_knots(x: Atom, xp: Atom, fp: Atom) -> Atom:
    interval = count_before(as_array(wrap(xp))[1:-1].atom, x, inclusive=True)
    following = interval + 1 if least(xp.size) > 1 else table.minimum(interval + 1, as_atom(xp.size - 1))
    x0, f0, x1, f1 = (ops.gather(v, [k], [0]) for k in (interval, following) for v in (xp, fp))
    slope = (f1 - f0) / (x1 - x0)
    from_left, from_right = slope * (x - x0) + f0, slope * (x - x1) + f1
    is_last = table.equal(x, x1)
    line = ops.where(is_last | table.isnan(from_left), from_right, from_left)
    # An infinite slope must not spoil a knot, nor a stretch between equal infinities.
    is_known = is_last | table.equal(x, x0) | (table.equal(f0, f1) & ~table.isnan(x))
    return ops.where(table.isnan(slope * 0 + line) & is_known, ops.where(is_last, f1, f0), line)


@implements(np.interp)
def interp(
    x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: Any = None
) -> Atom:
    if lift(fp).dtype.kind == "c":
        reals, imags = (
            [v if v is None else of(as_array(v)) for v in (fp, left, right)] for of in (np.real, np.imag)
        )
        return from_parts(*(lift(interp(x, xp, f, a, b, period)).atom for f, a, b in (reals, imags)))
    x, xp, fp = (as_floats(a).astype(FLOAT) for a in (x, xp, fp))
    if xp.ndim != 1 or not agree(xp.shape, fp.shape) or not capacity(xp.size):
        raise ShapeError(f"np.interp needs two vectors of one length, not shapes {xp.shape} and {fp.shape}.")
    require(as_atom(xp.size) > 0, lambda _: ShapeError("np.interp needs at least one sample point."))
    if period is not None:
        (x, xp, fp), left, right = _periodic(x, xp, fp, period), None, None
    result = _between_knots(x.atom, xp.atom, fp.atom) if capacity(xp.size) > 1 else fp[0].atom
    result = ops.where(as_atom(xp.size) > 1, result, fp[0].atom)
    result = ops.where((x < xp[0]).atom, convert(fp[0] if left is None else left, FLOAT), result)
    return ops.where((x > xp[-1]).atom, convert(fp[-1] if right is None else right, FLOAT), result)


def _sequences(a: Array, v: Array) -> list[Atom]:
    pair = promoted(np.atleast_1d(as_array(a)), np.atleast_1d(as_array(v)))
    if any(x.ndim != 1 or not x.size for x in pair):
        raise ShapeError(f"two non-empty vectors are needed, not shapes {pair[0].shape} and {pair[1].shape}.")
    return pair


def _slide(longer: Atom, shorter: Atom, mode: Any) -> Atom:
    n, m = longer.size, shorter.size
    match mode:
        case "valid" | 0:
            return Correlate(0, n - m + 1)(longer, shorter)
        case "same" | 1:
            return Correlate(-(m // 2), n)(longer, shorter)
        case "full" | 2:
            return Correlate(1 - m, n + m - 1)(longer, shorter)
    raise ArgumentError(f"mode must be 'valid', 'same' or 'full', not {mode!r}.")


@implements(np.correlate)
def correlate(a: Array, v: Array, mode: Any = "valid") -> Atom:
    x, y = _sequences(a, v)
    y = conj(y)
    return _slide(x, y, mode) if x.size >= y.size else flip(_slide(y, x, mode), 0)


@implements(np.convolve)
def convolve(a: Array, v: Array, mode: Any = "full") -> Atom:
    longer, shorter = sorted(_sequences(a, v), key=lambda x: -x.size)
    return _slide(longer, flip(shorter, 0), mode)

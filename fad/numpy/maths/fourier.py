"""numpy.fft. SciPy's forms of the same transforms are made here too."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, ShapeError
from fad.numpy.protocol.core import as_array, as_inexact, axis_number
from fad.numpy.protocol.registry import implements
from fad.ops.complex.parts import as_complex, conj, scaled
from fad.ops.fourier import Fourier, Way
from fad.ops.window import along
from fad.tape import Atom, Type, full
from fad.tape.sizes import Size, reduced
from fad.trace.lifting import Array, lift
from fad.trace.trace import this_trace

# By NumPy's name: what happens along the last axis, and whether it is conjugated, which reverses its direction.
KINDS = {way.value: (way, False) for way in Way} | {"hfft": (Way.TO_REAL, True), "ihfft": (Way.OF_REAL, True)}


def resized(x: Atom, n: int, axis: int) -> Atom:
    """Cut, or padded with zeros."""
    if type(length := reduced(x.shape[axis])) is Size:
        places = [ops.iota((this_trace().sizes.extreme(min, length, n),))]
        zeros = full(Type((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype), 0)
        return ops.scatter(zeros, ops.gather(x, places, [axis]), places, [axis], unique=True)
    kept = ops.window(x, along(x.shape, axis, range(min(n, x.shape[axis]))))
    shape = (*x.shape[:axis], n - kept.shape[axis], *x.shape[axis + 1 :])
    return ops.concatenate([kept, full(Type(shape, x.dtype), 0)], axis)


def normalised(x: Atom, count: int, norm: str | None, is_forward: bool) -> Atom:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ArgumentError(f'Invalid norm value {norm!r}; should be "backward", "ortho" or "forward".')
    if norm == "ortho":
        return scaled(x, 1 / math.sqrt(count))
    return scaled(x, 1 / count) if is_forward == (norm == "forward") else x


def lengths_and_axes(shape: Sequence[int], s: Any, axes: Any, is_half: bool = False) -> list[tuple[int, int]]:
    """From the arguments `s` and `axes`. If `is_half`, the last axis holds half of a spectrum."""
    listed = lambda x: list(x) if np.iterable(x) else [x]
    sizes = None if s is None else listed(s)
    chosen = range(-len(shape if sizes is None else sizes), 0) if axes is None else listed(axes)
    if sizes is not None and len(sizes) != len(chosen):
        raise ArgumentError(f"s={s} and axes={axes} have different lengths.")
    found = []
    for k, axis in enumerate(axis_number(axis, len(shape)) for axis in chosen):
        n = None if sizes is None or sizes[k] is None else operator.index(sizes[k])
        whole = 2 * (shape[axis] - 1) if is_half and k == len(chosen) - 1 else shape[axis]
        found.append((int(whole if n is None else shape[axis] if n == -1 else n), axis))
        if found[-1][0] < 1:
            raise ShapeError(f"Invalid number of FFT data points ({found[-1][0]}) specified.")
    return found


def transform(kind: str, a: Array, s: Any, axes: Any, norm: str | None) -> Atom:
    (last, is_conjugated), x = KINDS[kind], as_inexact(a).atom
    steps = lengths_and_axes(x.shape, s, axes, last is Way.TO_REAL)
    if last is Way.OF_REAL and x.is_complex:
        raise DTypeError(f"{kind} needs real numbers, not {x.dtype}.")
    if not steps and last in (Way.OF_REAL, Way.TO_REAL):
        raise ArgumentError(f"{kind} needs at least one axis to transform.")
    is_forward = last in (Way.FORWARD, Way.OF_REAL)
    ways = [Way.FORWARD if is_forward else Way.BACKWARD] * (len(steps) - 1) + [last]
    x = conj(x) if is_conjugated else x
    for way, (n, axis) in list(zip(ways, steps, strict=False))[:: 1 if last is Way.TO_REAL else -1]:
        given = resized(
            x if way is Way.OF_REAL else as_complex(x), n // 2 + 1 if way is Way.TO_REAL else n, axis
        )
        x = Fourier(way, n, axis)(given)
    x = normalised(x, math.prod(n for n, _ in steps), norm, is_forward != is_conjugated)
    return conj(x) if is_conjugated else x


def one_length(n: Any) -> Any:
    """`n` as an `s`, in which -1 would mean the whole axis."""
    if n is not None and operator.index(n) < 1:
        raise ShapeError(f"Invalid number of FFT data points ({operator.index(n)}) specified.")
    return [n]


def _forms(kind: str) -> dict[str, Callable[..., Atom]]:
    return {
        kind: lambda a, n=None, axis=-1, norm=None: transform(kind, a, one_length(n), [axis], norm),
        f"{kind}2": lambda a, s=None, axes=(-2, -1), norm=None: transform(kind, a, s, axes, norm),
        f"{kind}n": lambda a, s=None, axes=None, norm=None: transform(kind, a, s, axes, norm),
    }


for _kind in KINDS:
    for _name, _form in _forms(_kind).items():
        if hasattr(np.fft, _name):
            implements(getattr(np.fft, _name))(_form)


def _shift(way: int) -> Callable[..., Array]:
    def shift(x: Array, axes: Any = None) -> Array:
        array = as_array(x)
        chosen = range(array.ndim) if axes is None else axes if np.iterable(axes) else [axes]
        for axis in (axis_number(axis, array.ndim) for axis in chosen):
            array = np.roll(array, way * (array.shape[axis] // 2), axis)
        return array

    return shift


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))


def _frequencies(function: Any) -> Callable[..., Array]:
    def frequencies(n: Any, d: Array = 1.0) -> Array:
        count = operator.index(n)
        return lift(np.rint(function(count) * count).astype(int)) * (1.0 / (count * d))

    return frequencies


fftfreq, rfftfreq = (implements(f)(_frequencies(f)) for f in (np.fft.fftfreq, np.fft.rfftfreq))

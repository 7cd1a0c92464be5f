"""scipy.fft on tracers. `overwrite_x` and `workers` only give permission, so they are ignored."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft

from fad import ops
from fad.errors import ArgumentError, ShapeError
from fad.numpy.maths import fourier
from fad.numpy.maths.fourier import lengths_and_axes, normalised, one_length, resized
from fad.numpy.protocol.core import as_array, as_floats, as_inexact, axis_numbers, kept_shape
from fad.numpy.protocol.registry import implements
from fad.ops.complex.parts import imag, partwise, real
from fad.ops.fourier import Fourier, Way
from fad.ops.window import along
from fad.tape import Atom, constant
from fad.tape.dtypes import complex_of
from fad.trace.lifting import Array
from fad.trace.tracer import Tracer


def _implements(name: str, body: Callable[..., Any]) -> None:
    implements(getattr(scipy.fft, name), takes_complex=True)(body)


def _distinct(x: Array, axes: Any) -> Any:
    return None if axes is None else axis_numbers(axes, as_array(x).ndim)


def _define_fourier(kind: str) -> None:
    def one(
        x: Array,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
    ) -> Atom:
        return fourier.transform(kind, x, one_length(n), [axis], norm)

    def two(
        x: Array,
        s: Any = None,
        axes: Any = (-2, -1),
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
    ) -> Atom:
        return fourier.transform(kind, x, s, _distinct(x, axes), norm)

    def many(
        x: Array,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
    ) -> Atom:
        return two(x, s, axes, norm)

    for suffix, body in (("", one), ("2", two), ("n", many)):
        _implements(kind + suffix, body)


for _kind in fourier.KINDS:
    _define_fourier(_kind)
implements(scipy.fft.fftshift, takes_complex=True)(lambda x, axes=None: np.fft.fftshift(as_array(x), axes))
implements(scipy.fft.ifftshift, takes_complex=True)(lambda x, axes=None: np.fft.ifftshift(as_array(x), axes))
implements(scipy.fft.fftfreq)(lambda n, d=1.0: fourier.fftfreq(n, d))
implements(scipy.fft.rfftfreq)(lambda n, d=1.0: fourier.rfftfreq(n, d))

# ---- Cosine and sine transforms: y[k] is twice the sum of x[j] * wave(pi * (j + a) * (k + b) / m).
# A term counts half where j + a is 0 or m. By type, these are a, b and m less the length.

_GRIDS = {
    "dct": {1: (0, 0, -1), 2: (0.5, 0, 0), 3: (0, 0.5, 0), 4: (0.5, 0.5, 0)},
    "dst": {1: (1, 1, 1), 2: (0.5, 1, 0), 3: (1, 0.5, 0), 4: (0.5, 0.5, 0)},
}


def _trigonometric(kind: str, type: int, is_orthogonal: bool, x: Atom, axis: int) -> Atom:
    (a, b, extra), n = _GRIDS[kind][type], x.shape[axis]
    m, places = n + extra, np.arange(n)
    if m < 1:
        raise ShapeError("a cosine transform of type 1 needs at least two points.")
    before = np.where((places + a) % m, 2, math.sqrt(2) if is_orthogonal else 1)
    after = np.where((places + b) % m, 1, math.sqrt(0.5) if is_orthogonal else 1) * np.exp(
        -1j * np.pi * a * (places + b) / m
    )

    def times(y: Atom, factors: np.ndarray) -> Atom:
        shape = kept_shape(x.shape, set(range(x.ndim)) - {axis})
        return y * constant(
            factors.astype(complex_of(x.dtype) if factors.dtype.kind == "c" else x.dtype).reshape(shape)
        )

    if b % 1:
        way, given = Way.FORWARD, times(x, before * np.exp(-1j * np.pi * places * b / m))
    else:
        way, given = Way.OF_REAL, times(x, before)
    spectrum = Fourier(way, 2 * m, axis)(resized(given, 2 * m, axis))
    y = times(ops.window(spectrum, along(spectrum.shape, axis, range(int(b), int(b) + n))), after)
    return real(y) if kind == "dct" else -imag(y)


def _define_trigonometric(kind: str, is_forward: bool) -> None:
    def many(
        x: Array, type: int = 2, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: Any = False,
        workers: Any = None, orthogonalize: Any = None,
    ) -> Atom:  # fmt: skip
        if type not in (1, 2, 3, 4):
            raise ArgumentError(f"the type of a {kind} is 1, 2, 3 or 4, not {type!r}.")
        own = int(type) if is_forward else {2: 3, 3: 2}.get(int(type), int(type))
        is_orthogonal = norm == "ortho" if orthogonalize is None else bool(orthogonalize)

        def of_real(y: Atom) -> Atom:
            count = 1
            for n, axis in lengths_and_axes(y.shape, s, _distinct(x, axes)):
                y = _trigonometric(kind, own, is_orthogonal, resized(y, n, axis), axis)
                count *= 2 * (n + _GRIDS[kind][own][2])
            return normalised(y, count, norm, is_forward)

        return partwise(of_real, as_inexact(x).atom)

    def one(
        x: Array, type: int = 2, n: Any = None, axis: int = -1, norm: Any = None, overwrite_x: Any = False,
        workers: Any = None, orthogonalize: Any = None,
    ) -> Atom:  # fmt: skip
        return many(x, type, one_length(n), [axis], norm, orthogonalize=orthogonalize)

    _implements("i" * (not is_forward) + kind, one)
    _implements("i" * (not is_forward) + kind + "n", many)


for _kind in _GRIDS:
    _define_trigonometric(_kind, is_forward=True)
    _define_trigonometric(_kind, is_forward=False)


# ---- The fast Hankel transform


def plain(x: Any, purpose: str) -> Any:
    """Settings as plain values, under guards. One that is being differentiated is refused."""
    if type(x) is tuple:
        return tuple(plain(item, purpose) for item in x)
    return x.assumed(purpose) if isinstance(x, Tracer) else x


def _define_hankel(function: Any, way: int) -> None:
    def hankel(a: Array, dln: Any, mu: Any, offset: Any = 0.0, bias: Any = 0.0) -> Array:
        """A circular convolution between two scalings. SciPy gives its kernel, as the response to an impulse."""
        x, settings = as_floats(a), plain((dln, mu, offset, bias), "a setting of a Hankel transform")
        (step, _, shift, slope), n = settings, x.shape[-1]
        logarithms = (np.arange(n) - (n - 1) / 2) * step
        before, after = (np.exp(-way * slope * (logarithms + by)) for by in (0, shift)[::way])
        kernel = (function(np.eye(1, n)[0], *settings) / (before[0] * after))[::-1]
        scalings = (before, after) if slope else (1, 1)
        spectrum = np.fft.rfft(x * scalings[0])
        return np.fft.irfft(spectrum * np.fft.rfft(kernel).astype(spectrum.dtype), n)[..., ::-1] * scalings[1]

    implements(function)(hankel)


_define_hankel(scipy.fft.fht, 1)
_define_hankel(scipy.fft.ifht, -1)

"""scipy.fftpack on tracers: scipy.fft with other names, packed real spectra and unscaled inverse cosine transforms."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import scipy.fft
import scipy.fftpack

from fad.errors import ArgumentError, DTypeError, ShapeError
from fad.numpy.protocol.core import as_array, as_inexact
from fad.numpy.protocol.registry import implements
from fad.numpy.scipy import fft  # noqa: F401
from fad.trace.lifting import Array
from fad.trace.tracer import FUNCTIONS


def _define(name: str, body: Any) -> None:
    implements(getattr(scipy.fftpack, name), takes_complex=True)(body)


def _axes(x: Array, shape: Any, axes: Any) -> Any:
    """Unlike scipy.fft, it wants a length for every axis unless it is told which."""
    if shape is not None and axes is None and np.size(shape) != as_array(x).ndim:
        raise ArgumentError("when given, axes and shape arguments have to be of the same length.")
    return axes


def _define_fourier(kind: str) -> None:
    one, many = (FUNCTIONS[getattr(scipy.fft, kind + suffix)] for suffix in ("", "n"))
    _define(kind, lambda x, n=None, axis=-1, overwrite_x=False: one(x, n, axis))
    _define(f"{kind}2", lambda x, shape=None, axes=(-2, -1), overwrite_x=False: many(x, shape, axes))
    _define(
        f"{kind}n", lambda x, shape=None, axes=None, overwrite_x=False: many(x, shape, _axes(x, shape, axes))
    )


def _define_trigonometric(name: str) -> None:
    one, many = (FUNCTIONS[getattr(scipy.fft, name.removeprefix("i") + suffix)] for suffix in ("", "n"))
    own = lambda type: {2: 3, 3: 2}.get(type, type) if name.startswith("i") else type
    _define(
        name,
        lambda x, type=2, n=None, axis=-1, norm=None, overwrite_x=False: one(x, own(type), n, axis, norm),
    )
    _define(
        f"{name}n",
        lambda x, type=2, shape=None, axes=None, norm=None, overwrite_x=False: many(
            x, own(type), shape, _axes(x, shape, axes), norm
        ),
    )


for _name in ("fft", "ifft"):
    _define_fourier(_name)
for _name in ("dct", "idct", "dst", "idst"):
    _define_trigonometric(_name)


def _real_lines(x: Array, n: Any, axis: int) -> tuple[Array, int]:
    lines = np.moveaxis(as_inexact(x), axis, -1)
    if lines.dtype.kind == "c":
        raise DTypeError("x must be a real sequence.")
    return lines, operator.index(lines.shape[-1] if n is None else n)


@implements(scipy.fftpack.rfft, takes_complex=True)
def rfft(x: Array, n: Any = None, axis: int = -1, overwrite_x: Any = False) -> Array:
    """The parts of the spectrum in turn, without the imaginary ones that are always zero."""
    lines, length = _real_lines(x, n, axis)
    spectrum = np.fft.rfft(lines, length)
    parts = np.stack([spectrum.real, spectrum.imag], -1).reshape(*lines.shape[:-1], 2 * spectrum.shape[-1])
    return np.moveaxis(np.concatenate([parts[..., :1], parts[..., 2 : length + 1]], -1), -1, axis)


@implements(scipy.fftpack.irfft, takes_complex=True)
def irfft(x: Array, n: Any = None, axis: int = -1, overwrite_x: Any = False) -> Array:
    lines, length = _real_lines(x, n, axis)
    kept = lines[..., :length]
    parts = np.pad(kept, [(0, 0)] * (kept.ndim - 1) + [(0, length + 1 - length % 2 - kept.shape[-1])])
    spectrum = np.concatenate([parts[..., :1], parts[..., 1::2] + 1j * parts[..., 2::2]], -1)
    return np.moveaxis(np.fft.irfft(spectrum, length), -1, axis)


@implements(scipy.fftpack.diff, takes_complex=True)
def diff(x: Array, order: int = 1, period: Array = None) -> Array:
    """Of a periodic sequence. The mean and the Nyquist frequency are dropped."""
    signal, power = as_array(x), operator.index(order)
    if not power:
        return signal
    if signal.ndim != 1:
        raise ShapeError(f"fftpack.diff takes a vector, not an array of shape {signal.shape}.")
    if signal.dtype.kind == "c":
        return diff(signal.real, power, period) + 1j * diff(signal.imag, power, period)
    n = len(signal)
    k = np.arange(n // 2 + 1)
    factors = np.where((k == 0) | (2 * k == n), 0, 1j**power * np.maximum(k, 1.0) ** power)
    scale = 1.0 if period is None else (2 * math.pi / period) ** power
    return np.fft.irfft(np.fft.rfft(signal.astype(float)) * factors, n) * scale

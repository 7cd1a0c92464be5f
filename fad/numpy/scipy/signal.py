"""The functions of scipy.signal that rest on the Fourier transform."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import scipy.fft
import scipy.signal

from fad.errors import ArgumentError, ShapeError, UnsupportedError
from fad.numpy.maths import fourier
from fad.numpy.protocol.core import as_array, as_inexact, axis_number, axis_numbers, numpy_errors
from fad.numpy.protocol.operands import choice
from fad.numpy.protocol.registry import implements
from fad.numpy.scipy import filters  # noqa: F401
from fad.numpy.scipy.fft import plain
from fad.ops.notice import caution
from fad.tape import constant
from fad.trace.lifting import Array, wrap
from fad.trace.tracer import REWRITE


@implements(scipy.signal.fftconvolve, scipy.signal.oaconvolve, takes_complex=True)
def fftconvolve(in1: Array, in2: Array, mode: str = "full", axes: Any = None) -> Array:
    a, b = as_array(in1), as_array(in2)
    choice(mode, "mode", ("full", "same", "valid"))
    if a.ndim != b.ndim:
        raise ShapeError(
            f"in1 and in2 should have the same dimensionality, not shapes {a.shape} and {b.shape}."
        )
    if not (a.size and b.size):
        return as_array([])
    if axes is not None and not np.size(axes):
        raise ArgumentError("when provided, axes cannot be empty")
    sides = list(zip(a.shape, b.shape, strict=True))
    chosen = [d for d in sorted(axis_numbers(axes, a.ndim)) if 1 not in sides[d]]  # the others broadcast
    if any(m != n and 1 not in (m, n) for d, (m, n) in enumerate(sides) if d not in chosen):
        raise ShapeError(f"incompatible shapes for in1 and in2: {a.shape} and {b.shape}.")
    if mode == "valid" and {-1, 1} <= {np.sign(sides[d][0] - sides[d][1]) for d in chosen}:
        raise ShapeError("For 'valid' mode, one must be at least as large as the other in every dimension.")
    whole = [m + n - 1 if d in chosen else max(m, n) for d, (m, n) in enumerate(sides)]
    result = a * b if not chosen else _circular(a, b, [whole[d] for d in chosen], chosen)
    valid = [abs(m - n) + 1 if d in chosen else max(m, n) for d, (m, n) in enumerate(sides)]
    shape = {"full": whole, "same": a.shape, "valid": valid}[mode]
    return result[tuple(slice((m - n) // 2, (m - n) // 2 + n) for m, n in zip(whole, shape, strict=True))]


def _circular(a: Array, b: Array, least: list[int], axes: list[int]) -> Array:
    is_real = "c" not in (a.dtype.kind, b.dtype.kind)
    lengths, kind = [scipy.fft.next_fast_len(n, is_real) for n in least], "rfft" if is_real else "fft"
    first, second = (wrap(fourier.transform(kind, x, lengths, axes, None)) for x in (a, b))
    return wrap(fourier.transform(f"i{kind}", np.multiply(first, second), lengths, axes, None))


@implements(scipy.signal.hilbert)
def hilbert(x: Array, N: Any = None, axis: int = -1) -> Array:
    signal = np.moveaxis(as_inexact(x), axis, -1)
    n = signal.shape[-1] if N is None else operator.index(N)
    spectrum = np.fft.rfft(signal, n)
    doubling = np.where(2 * np.arange(n // 2 + 1) % n, 2, 1).astype(spectrum.real.dtype)
    return np.moveaxis(np.fft.ifft(spectrum * doubling, n), -1, axis)


def _detrended(segments: Array, detrend: Any) -> Array:
    if not detrend:
        return segments
    if callable(detrend):
        raise UnsupportedError("fad cannot trace a spectrum with a function as `detrend`.", REWRITE)
    centred, n = segments - segments.mean(-1, keepdims=True), segments.shape[-1]
    if choice(detrend, "detrend", ("constant", "c", "linear", "l"))[0] == "c" or n == 1:
        return centred
    ramp = (np.arange(n) - (n - 1) / 2).astype(segments.real.dtype)
    return centred - (centred @ (ramp / (ramp @ ramp)))[..., None] * ramp


def _window(window: Any, nperseg: Any, longest: int) -> Array:
    if isinstance(window, str | tuple):
        length = 256 if nperseg is None else int(nperseg)
        if length < 1:
            raise ArgumentError(f"nperseg must be a positive integer, not {nperseg}.")
        if length > longest:
            what = f"nperseg={length} is greater than signal length max(len(x), len(y)) = {longest}"
            caution(UserWarning, f"{what}, using nperseg = {longest}", constant(True))
            length = longest
        with numpy_errors():
            return as_array(scipy.signal.get_window(plain(window, "the shape of a window"), length))
    given = as_array(window)
    if given.ndim != 1 or len(given) > longest or nperseg not in (None, len(given)):
        raise ShapeError(
            f"a window of shape {given.shape} does not fit nperseg={nperseg} and {longest} samples."
        )
    return given


def _median(products: Array) -> Array:
    """Over the segments, and scaled to be unbiased for exponentially distributed terms."""
    even = 2.0 * np.arange(1, (products.shape[-2] - 1) // 2 + 1)
    median = np.median(products.real, -2)
    median = median + 1j * np.median(products.imag, -2) if products.dtype.kind == "c" else median
    return median / float(1 + np.sum(1 / (even + 1) - 1 / even))


def _cross_spectrum(
    signals: list[Array], fs: Array = 1.0, window: Any = "hann", nperseg: Any = None, noverlap: Any = None,
    nfft: Any = None, detrend: Any = "constant", return_onesided: bool = True, scaling: str = "density",
    axis: int = -1, average: str = "mean",
) -> tuple[Array, Array]:  # fmt: skip
    """Welch's estimate for two signals, or the real one for one."""
    signals = [np.moveaxis(x, axis_number(axis, x.ndim), -1) for x in map(as_array, signals)]
    if not all(x.size for x in signals):
        raise UnsupportedError("fad cannot trace the spectrum of an empty signal.", REWRITE)
    if return_onesided and signals[0].dtype.kind != "c" and signals[-1].dtype.kind == "c":
        raise ArgumentError(
            "a real x and a complex y have no one-sided spectrum.", "Pass return_onesided=False."
        )
    dtype, longest = (
        np.result_type(*(x.dtype for x in signals), np.float32),
        max(x.shape[-1] for x in signals),
    )
    taper = _window(window, nperseg, longest)
    length = len(taper)
    n = length if nfft is None else int(nfft)
    hop = length - (length // 2 if noverlap is None else int(noverlap))
    if n < length or hop < 1:
        raise ArgumentError(
            f"segments of {length} samples need nfft of at least that, and noverlap below it."
        )
    is_half = return_onesided and dtype.kind != "c"

    def spectra(x: Array) -> Array:
        padded = wrap(fourier.resized(as_inexact(x).atom, longest, x.ndim - 1))
        segments = np.lib.stride_tricks.sliding_window_view(padded, length, -1)[..., ::hop, :]
        return (np.fft.rfft if is_half else np.fft.fft)(_detrended(segments, detrend) * taper, n)

    first, *second = map(spectra, signals)
    products = first.conj() * second[0] if second else abs(first) ** 2
    power = (
        products.mean(-2) if choice(average, "average", ("mean", "median")) == "mean" else _median(products)
    )
    is_density = choice(scaling, "scaling", ("density", "spectrum")) == "density"
    power = power / (fs * np.sum(abs(taper) ** 2) if is_density else abs(np.sum(taper)) ** 2)
    power = power * np.where(2 * np.arange(n // 2 + 1) % n, 2, 1) if is_half else power
    power = power.astype(np.result_type(dtype, 1j) if second else np.finfo(dtype).dtype)
    return (fourier.rfftfreq if is_half else fourier.fftfreq)(n, 1 / fs), np.moveaxis(power, -1, axis)


@implements(scipy.signal.welch, takes_complex=True)
def welch(x: Array, *arguments: Any, **options: Any) -> Any:
    return _cross_spectrum([x], *arguments, **options)


@implements(scipy.signal.csd, takes_complex=True)
def csd(x: Array, y: Array, *arguments: Any, **options: Any) -> Any:
    return _cross_spectrum([x] if y is x else [x, y], *arguments, **options)


@implements(scipy.signal.periodogram, takes_complex=True)
def periodogram(
    x: Array, fs: Array = 1.0, window: Any = "boxcar", nfft: Any = None, *rest: Any, **options: Any
) -> Any:
    signal = as_array(x)
    axis = axis_number(rest[3] if len(rest) > 3 else options.get("axis", -1), signal.ndim)
    length = signal.shape[axis] if nfft is None else min(operator.index(nfft), signal.shape[axis])
    cut = wrap(fourier.resized(signal.atom, length, axis))
    return _cross_spectrum(
        [cut], fs, "boxcar" if window is None else window, length, 0, nfft, *rest, **options
    )

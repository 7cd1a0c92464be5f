"""Calls at the edge of what SciPy takes: fad gives its result and its warnings, or raises where it raises."""

import warnings

import numpy as np
import pytest
from scipy import integrate, interpolate, ndimage, optimize, signal

import fad

X, GRID = np.random.default_rng(0).normal(size=24), np.linspace(0, 1, 8)
HOLE = np.where(np.arange(24) == 5, np.nan, 0)

ANSWERED = {
    "a segment longer than the signal": lambda x: signal.welch(x),
    "lengths as floats": lambda x: signal.welch(x, nperseg=8.0, noverlap=4.0),
    "csd of one signal": lambda x: signal.csd(x, x, nperseg=8),
    "a transform of a NaN": lambda x: signal.convolve(x + HOLE, x[:4], method="fft"),
    "long, but direct": lambda x: signal.convolve(np.r_[np.tile(x, 20), np.nan], np.tile(x, 20), "valid"),
    "far coordinates": lambda x: ndimage.map_coordinates(x, [[np.inf, 1e15, -1e30]], mode="nearest", order=1),
    "single precision": lambda x: integrate.quad_vec(lambda t: x[:2].astype("f4"), 0, 1, norm=None)[0],
    "repeated break points": lambda x: integrate.quad(
        lambda t: t * x[0], 0, 1, points=[0.5, 0.5, 1], limit=3
    )[0],
}
REJECTED = {
    "one-sided": lambda x: signal.csd(x, x + 1j, nperseg=8),
    "fillvalue": lambda x: signal.convolve2d(x.reshape(4, 6), x.reshape(4, 6), fillvalue=1j),
    "axes": lambda x: signal.fftconvolve(x, x, axes=[]),
    "n_sections": lambda x: signal.sosfilt_zi(x[:6]),
    "sigma": lambda x: ndimage.gaussian_filter1d(x, 0),
    "periodic": lambda x: interpolate.make_interp_spline(GRID, x[:8], 1, bc_type="periodic")(0.5),
    "break points": lambda x: integrate.quad(lambda t: t * x[0], 0, 1, points=[0.1, 0.2, 0.3], limit=3),
    "integer": lambda x: optimize.brentq(lambda t: t - x[0], -9, 9, maxiter=2.5),
}


def outcome(f):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = fad.tree.leaves(f(X.copy()))
    return result, {str(w.message)[:40] for w in caught if "encountered" not in str(w.message)}


@pytest.mark.parametrize("name", ANSWERED)
def test_the_result_and_the_warnings_are_scipys(name):
    (found, given), (expected, due) = (
        outcome(fad.jit(ANSWERED[name], backend="numpy")),
        outcome(ANSWERED[name]),
    )
    assert given == due
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6, strict=True)


@pytest.mark.parametrize("cause", REJECTED)
def test_what_scipy_rejects_is_rejected_by_name(cause):
    with pytest.raises((ValueError, TypeError, ZeroDivisionError)):
        REJECTED[cause](X)
    with pytest.raises((ValueError, TypeError), match=cause):
        fad.jit(REJECTED[cause], backend="numpy")(X)

"""Rows that are too short for vector lanes, and sums that are too long for the cache."""

import numpy as np
import pytest

import fad

draw = np.random.default_rng(0)


@pytest.mark.parametrize("width", [5, 13])
def test_lanes_run_across_the_points_of_a_kernel_matrix(width):
    x, y = draw.normal(size=(301, width)) / 3, draw.normal(size=301)
    kernel = lambda x: np.exp(-0.5 * np.sum((x[:, None] - x) ** 2, axis=2))
    g = fad.grad(lambda x: y @ kernel(x) @ y)
    weights = (np.outer(y, y) * kernel(x))[..., None]
    np.testing.assert_allclose(g(x), -2 * np.sum(weights * (x[:, None] - x), axis=1), atol=1e-11)
    explanation = fad.explain(g, x)
    assert any("transposed" in buffer for buffer in explanation.buffers)
    assert all(kernel.threaded for kernel in explanation.kernels if "exp(" in kernel.text)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [7, 21, 31])
def test_sums_over_short_rows(width, dtype):
    x, w = draw.normal(size=(1003, width)).astype(dtype), draw.normal(size=width).astype(dtype)
    found = fad.grad(lambda w: np.sum(np.sin(x @ w)))(w)
    np.testing.assert_allclose(found, np.cos(x @ w) @ x, atol=1e4 * np.finfo(dtype).eps)


def test_the_taps_of_a_filter_on_a_long_signal():
    x, weights = draw.normal(size=5003), draw.normal(size=5003 - 8)
    found = fad.grad(lambda taps: np.correlate(x, taps, "valid") @ weights)(np.ones(9))
    np.testing.assert_allclose(found, np.correlate(x, weights, "valid"), 1e-11)

"""Partitions near an end, which select and do not sort."""

import numpy as np
import pytest

import fad

RANKS = [(0, 1), (4, 1), (-7, 1), ([1, 3], 1), (-1, 0), (-20, None)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, bool])
def test_the_short_end_is_that_of_a_stable_sort(dtype, backend):
    x = np.round(np.random.default_rng(0).normal(size=(4, 203)) * 9)
    x[1], x[2] = np.sort(x[1]), 0
    x = (np.abs(x) if dtype == np.uint8 else x).astype(dtype)
    if x.dtype.kind == "f":
        x[0, ::50], x[2, ::3], x[3, 3:] = np.nan, -0.0, np.nan
    orders = fad.jit(lambda x: [np.argpartition(x, *each) for each in RANKS], backend=backend)(x)
    for (kth, axis), order in zip(RANKS, orders, strict=True):
        whole = np.argsort(x, axis, kind="stable")
        end = range(kth, 0) if np.max(kth) < 0 else range(np.max(kth) + 1)
        np.testing.assert_array_equal(np.take(order, end, axis or 0), np.take(whole, end, axis or 0))
        np.testing.assert_array_equal(np.sort(order, axis or 0), np.sort(whole, axis or 0))


def test_top_k_and_its_gradient_do_not_sort():
    x = np.random.default_rng(0).normal(size=(3, 5000))
    by_place = lambda x: np.sum(np.take_along_axis(x, np.argpartition(-x, 5, axis=1)[:, :5], 1) ** 2)
    for f in (by_place, lambda x: np.sum(np.partition(x, -5)[:, -5:] ** 2)):
        slope = fad.grad(f)
        np.testing.assert_array_equal(slope(x), 2 * x * (x >= np.sort(x)[:, -5:-4]))
        assert "argsort" not in fad.explain(slope, x).tape

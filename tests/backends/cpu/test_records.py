"""Loops over short records, which are loaded and stored whole."""

import numpy as np
import pytest

import fad
from tests.support.guard_bytes import guarded


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int8, bool])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_fields_change_places(width, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype is bool else 9, (131, width)).astype(dtype)
    f = lambda x: np.stack([x[:, k - 1] * x[:, k] for k in range(width)][::-1], axis=1) + x
    with guarded():
        np.testing.assert_array_equal(fad.jit(f)(x), f(x))


@pytest.mark.parametrize("width", [2, 3, 4])
def test_additions_that_reach_into_the_next_record(width):
    def f(total, x):
        for k in range(2 * width):
            total[k : k + width * len(x) : width] += (k + 1) * x
        return total

    x, total = np.arange(131.0), np.ones(133 * width)
    with guarded():
        np.testing.assert_array_equal(fad.jit(f)(total.copy(), x), f(total, x))


def test_additions_to_records_are_undone():
    """Each point's share is added to a buffer, and the point at the origin meets an infinite slope."""
    x = np.random.default_rng(0).normal(size=(2003, 3))
    x[77] = 0
    backward = fad.backward(lambda x: np.sum(np.sum(x**2, axis=1) ** 0.5), donate=True)
    _, buf = backward(fad.GradBuffer.like(x).accumulate(np.ones_like(x)), x)
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    np.testing.assert_allclose(buf.grads, 1 + x / np.where(lengths == 0, 1, lengths), atol=1e-14)

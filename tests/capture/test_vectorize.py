"""np.vectorize over many elements, which is a compiled loop where a Python loop would be."""

import math

import numba
import numpy as np
import pytest
from scipy import integrate

import fad

X = np.linspace(-1, 2, 600).reshape(20, 30)


def ramp(x, k):
    if x < 0:
        return 0
    return k * math.sqrt(x + 1)


@pytest.mark.parametrize("each", [np.vectorize(ramp, [float]), numba.vectorize(["f8(f8, f8)"])(ramp)])
def test_it_compiles_once(each):
    g = fad.value_and_grad(lambda k, x: np.sum(each(x, k) * x))
    for x in (X, -X):
        slope = np.sum(np.where(x < 0, 0, x * np.sqrt(abs(x + 1))))
        np.testing.assert_allclose(g(3.0, x), [3 * slope, slope])
    assert g.cache_info().traces == 1 and len(fad.explain(g, 3.0, X).tape.splitlines()) < 500


def test_the_first_result_decides_the_dtype():
    found, expected = fad.jit(np.vectorize(ramp))(X, 3.0), np.vectorize(ramp)(X, 3.0)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_of_an_integral():
    g = fad.grad(lambda k: np.vectorize(lambda end: integrate.quad(lambda t: k * t, 0, end)[0])(X).sum())
    assert g(2.0) == pytest.approx(np.sum(X**2) / 2)


def test_a_function_with_a_state():
    def f(x):
        total = 0.0

        def running(v):
            nonlocal total
            total += v
            return total

        return np.vectorize(running, [float])(x), total

    for found, expected in zip(fad.jit(f)(X), f(X), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_an_error_names_the_users_line():
    with pytest.raises(ValueError, match=r"test_vectorize\.py"):
        fad.jit(lambda x: np.vectorize(lambda v: math.sqrt(v))(x))(-X + 0.5)

"""The shortcuts and expansions of elementwise operations keep NumPy's values, alone and together."""

import numpy as np
import pytest

import fad
from tests.support.against_numpy import check_against_numpy


def test_a_small_number_over_a_subnormal_power(backend):
    def function(x):
        return np.log(1e-5 / x**3)

    check_against_numpy(function, backend, np.array([1e-103, 1.5e-103, 1e-104]))


def test_the_magnitude_of_an_unsigned_negation(backend):
    def function(x):
        return abs(-x)

    check_against_numpy(function, backend, np.arange(5, dtype=np.uint8))


def test_a_half_power_is_a_square_root(backend):
    def function(x):
        return 1 / x**0.5

    check_against_numpy(function, backend, np.array([-np.inf, -0.0, 4.0]))


# Forms that an operation's shortcut or expansion looks for, or gives.
REWRITTEN = [
    lambda x: np.linalg.norm(np.stack([x, x + 1]), axis=0),
    lambda x: x * x,
    lambda x: np.abs(-x),
    lambda x: x - -x,
    lambda x: 3 / x,
    lambda x: x / 4,
    *(lambda x, n=n: x**n for n in (2, 3, -3, 0.5, 2.5, 2.3, 17)),
]


@pytest.mark.parametrize("inner", REWRITTEN)
def test_rewrites_compose(inner, backend):
    every = lambda x: np.stack([outer(inner(x)) for outer in REWRITTEN])
    x, step = np.array([0.7, 1.1]), 1e-6
    values, slopes = fad.jvp(every, (x,), (np.ones(2),), backend=backend)
    np.testing.assert_allclose(values, every(x), rtol=1e-13)
    np.testing.assert_allclose(slopes, (every(x + step) - every(x - step)) / (2 * step), rtol=1e-6)

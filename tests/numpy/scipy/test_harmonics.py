"""Spherical harmonics, against SciPy's values and its own derivatives."""

import numpy as np
import pytest
from scipy.special import sph_harm_y

import fad
from tests.support.derivatives import agree

DEGREES, ORDERS = np.arange(5)[:, None, None], np.arange(-5, 6)[:, None]
THETA, PHI = np.array([0.0, 0.3, 2.0, 4.0]), np.array([0.5, 1.0, -2.0, 7.0])


@pytest.mark.parametrize(("n", "m"), [(DEGREES, ORDERS), (3, -1), (40, 7), (0, 0), (2, 3)])
def test_values_and_slopes(n, m):
    f = lambda theta, phi: sph_harm_y(n, m, theta, phi)
    both = lambda *x: [fad.jvp(f, x, (np.full(4, a), np.full(4, 1.0 - a))) for a in (1.0, 0.0)]
    (value, by_theta), (_, by_phi) = fad.jit(both, backend="numpy")(THETA, PHI)
    expected, slopes = sph_harm_y(n, m, THETA, PHI, diff_n=1)
    agree(value, expected, 1e-12)
    agree(np.stack([by_theta, by_phi], -1), slopes, 1e-12)


def test_the_gradient_of_one():
    found = fad.grad(lambda theta: abs(sph_harm_y(1, 0, theta, 0.2)) ** 2)(0.4)
    assert found == pytest.approx(-3 / (4 * np.pi) * np.sin(0.8))

"""Independent steps run side by side in lanes, though each has loops and branches of its own."""

import math

import numpy as np
import pytest

import fad

pytestmark = pytest.mark.usefixtures("guard_bytes")
RNG = np.random.default_rng(0)


def in_lanes(g, *args, doing):
    """Whether a loop over lanes has a store that does this."""
    for kernel in fad.explain(g, *args).kernels:
        loop = ""
        for line in map(str.strip, kernel.text.splitlines()):
            loop = line if line.endswith(":") else loop
            if doing in line and loop.startswith("lanes"):
                return True
    return False


@pytest.mark.parametrize("count", [16, 45, 1100])
def test_a_recurrence_for_each_point(count):
    def f(c, points):
        total = 0.0
        for point in points:
            fit = 0.0
            for coefficient in c[::-1]:
                fit = fit * point + coefficient
            total += fit**2
        return total

    c, points = RNG.normal(size=40), RNG.uniform(-1, 1, count)
    g, powers = fad.value_and_grad(f), np.vander(points, 40, increasing=True)
    value, gradient = g(c, points)
    np.testing.assert_allclose(value, np.sum((powers @ c) ** 2))
    np.testing.assert_allclose(gradient, 2 * powers.T @ powers @ c)
    assert in_lanes(g, c, points, doing="input1")


def test_loops_that_end_after_different_numbers_of_steps():
    def f(c):
        total = 0.0
        for target in c:
            x = 0.0
            for _ in range(60):
                move = 1 - target * math.exp(-x)
                x -= move
                if abs(move) < 1e-13:
                    break
            total += x
        return total

    g, c = fad.value_and_grad(f), RNG.uniform(0.5, 9, 1003)
    value, gradient = g(c)
    np.testing.assert_allclose(value, np.log(c).sum())
    np.testing.assert_allclose(gradient, 1 / c)
    assert in_lanes(g, c, doing="exp(")
    c[700] = -1  # its steps go down until the exponential overflows
    with pytest.raises(OverflowError):
        g(c)


def test_a_costly_arm_that_no_rows_take_or_few_or_all():
    def f(x):
        total = 0.0
        for v in x:
            if v > 1:
                total += math.exp(math.sin(v)) * math.log(v) ** 2.5 * math.tanh(v) + math.atan(v)
            else:
                total += v * v
        return total

    costly = lambda v: np.exp(np.sin(v)) * np.log(v) ** 2.5 * np.tanh(v) + np.arctan(v)
    g = fad.value_and_grad(f)
    for shift in (-9, -1, 1, 9):
        x = RNG.normal(size=3001) + shift
        value, gradient = g(x)
        np.testing.assert_allclose(value, f(x))
        np.testing.assert_allclose(gradient, np.where(x > 1, costly(x + 1e-30j).imag * 1e30, 2 * x))
    assert in_lanes(g, x, doing="tanh(")

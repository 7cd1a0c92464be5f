"""A loop with a recurrence is split, so that the rest of its work runs in lanes."""

import math

import numpy as np
import pytest

import fad
from tests.support.cells import differences

pytestmark = pytest.mark.usefixtures("guard_bytes")
X = np.random.default_rng(0).uniform(1, 2, 600)


def smoothed(x):
    y, level = np.empty(len(x)), 0.0
    for i in range(len(x)):
        level = 0.5 * level + math.sqrt(x[i]) * np.tanh(x[i])
        y[i] = np.sin(level)
    return y @ y


def test_the_work_around_a_recurrence_runs_in_lanes():
    g = fad.value_and_grad(smoothed)
    value, gradient = g(X)
    np.testing.assert_allclose(value, smoothed(X))
    along = np.cos(np.arange(600))
    np.testing.assert_allclose(
        gradient @ along, differences(lambda t: smoothed(X + t[0] * along), np.zeros(1)), 1e-6
    )
    costly = [
        kernel.text for kernel in fad.explain(g, X).kernels if "tanh(" in kernel.text or "sin(" in kernel.text
    ]
    assert costly and all(text.split()[0] == "lanes" for text in costly)


def test_the_first_check_to_fail_gives_the_error():
    def f(x, places):
        level = 0.0
        for i in range(len(x)):
            level = 0.5 * level + math.sqrt(x[i]) * np.tanh(x[places[i]]) * np.sin(x[i])
        return level

    g, places, x = fad.jit(f), np.arange(600), X.copy()
    np.testing.assert_allclose(g(x, places), f(x, places))
    x[301], places[300] = -1, 700
    with pytest.raises(IndexError, match="700"):
        g(x, places)
    x[299] = -1
    with pytest.raises(ValueError):
        g(x, places)


@pytest.mark.parametrize("ahead", [-3, -1, 1, 2])
def test_a_row_that_is_updated_from_its_neighbours(ahead):
    def f(x):
        y = x.copy()
        for n in range(590, 580, -1):
            for j in range(3, n):
                y[j] = np.tanh(0.5 * y[j + ahead]) + 0.5 * np.sin(y[j])
        return y @ x

    value, gradient = fad.value_and_grad(f)(X)
    np.testing.assert_allclose(value, f(X))
    along = np.cos(np.arange(600))
    np.testing.assert_allclose(
        gradient @ along, differences(lambda t: f(X + t[0] * along), np.zeros(1)), 1e-6
    )


def test_a_split_loop_stops_at_a_limit_from_the_data():
    def f(x, counts):
        y, level = np.zeros(600), 0.0
        for k in range(len(counts)):
            for i in range(min(counts[k], 600)):
                level = 0.5 * level + math.sqrt(x[i]) * np.tanh(x[i])
                y[i] += np.sin(level) * np.exp(x[i])
        return y @ y

    counts, along = np.tile([0, 1, 255, 256, 257, -3, 700, 512, 599], 4), np.cos(np.arange(600))
    value, gradient = fad.value_and_grad(f)(X, counts)
    np.testing.assert_allclose(value, f(X, counts))
    slope = differences(lambda t: f(X + t[0] * along, counts), np.zeros(1))
    np.testing.assert_allclose(gradient @ along, slope, 1e-6)

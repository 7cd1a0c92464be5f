"""Loops in numba's code: `prange`, `jitclass` and `guvectorize`, against what numba itself computes."""

import numba
import numpy as np
import pytest
from numba.experimental import jitclass

import fad

X = np.random.default_rng(0).normal(size=200)


def assert_like(f, x=X):
    value, gradient = fad.value_and_grad(f)(x)
    direction = np.cos(np.arange(x.size)).reshape(x.shape)
    np.testing.assert_allclose(value, f(x), 1e-12)
    slope = (f(x + 1e-6 * direction) - f(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(np.sum(gradient * direction), slope, 1e-6)
    assert len(fad.explain(fad.jit(f, backend="numpy"), x).tape.splitlines()) < 100


def test_prange():
    @numba.njit
    def f(x):
        total = 0.0
        for i in numba.prange(len(x)):
            for j in numba.prange(i):
                total += x[i] * x[j] if x[j] > 0 else 0
        return total

    assert_like(f)


def test_a_parallel_function_that_numba_has_compiled():
    gain = 0.5

    @numba.njit(parallel=True)
    def f(x):
        y = np.zeros(len(x))
        for i in numba.prange(len(x)):
            y[i] = np.sin(gain * x[i])
        return np.sum(y * x)

    f(X)
    assert_like(f)
    gain = 2.0  # numba keeps the old one
    assert_like(f, X[:50])


@jitclass([("level", numba.float64), ("steps", numba.int64), ("trail", numba.float64[:])])
class Filter:
    def __init__(self, level):
        self.level, self.steps, self.trail = level, 0, np.zeros(8)

    @property
    def energy(self):
        return self.level**2 + self.trail.sum()

    def take(self, value):
        if value > self.level:
            self.level += 0.5 * (value - self.level)
        self.level *= 0.9
        self.trail[self.steps % 8] = self.level
        self.steps += 1


def filtered(state, x):
    total = 0.0
    for value in x:
        state.take(value)
        total += state.energy
    return total


def test_a_jitclass_that_the_function_makes():
    assert_like(lambda x: filtered(Filter(0), x))


def test_a_jitclass_from_outside_is_updated():
    ours, theirs, g = Filter(0.0), Filter(0.0), fad.jit(filtered)
    for _ in range(2):
        np.testing.assert_allclose(g(ours, X), filtered(theirs, X))
        np.testing.assert_allclose(
            [ours.level, ours.steps, *ours.trail], [theirs.level, 400 - 200 * (_ == 0), *theirs.trail]
        )
    assert g.cache_info().traces == 1


def test_guvectorize():
    @numba.guvectorize(["(f8[:], f8, f8[:], f8[:])"], "(n),()->(n),()")
    def smoothed(x, rate, out, peak):
        level = peak[0] = 0.0
        for i in range(len(x)):
            level += rate * (x[i] - level)
            out[i] = level
            if level > peak[0]:
                peak[0] = level

    def f(x):
        out, peak = smoothed(x, x[:, 0] ** 2 / 4)
        return np.sum(out**2) + peak.sum()

    assert_like(f, X.reshape(4, 50))


@pytest.mark.parametrize("index", ["k % 40", "39"])
def test_a_global_array_that_changed_after_compiling_is_noticed_inside_a_loop(index):
    table = np.arange(40.0)
    look_up = numba.njit((lambda k, y: table[k % 40] * y) if index != "39" else (lambda k, y: table[39] * y))

    def by_python(x):
        return sum(look_up(k, x[k]) for k in range(len(x)))

    def by_scan(x):
        return fad.fori_loop(0, len(x), lambda k, total: total + look_up(k, x[k]), 0.0)

    expected = by_python(X)
    np.testing.assert_allclose([fad.jit(f, backend="numpy")(X) for f in (by_python, by_scan)], expected)
    look_up.recompile()
    table[39] = 0.5
    for f in (by_python, by_scan):
        with pytest.raises(fad.UnsupportedError, match="table, which seems to have changed"):
            fad.jit(f, backend="numpy")(X)

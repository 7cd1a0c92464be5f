"""Loops over `itertools.pairwise` and `combinations`, and long sums by `math.fsum`."""

import itertools
import math

import numpy as np
import pytest

import fad

X = np.random.default_rng(0).normal(size=60)


def check(f, x=X, is_short=True):
    g = fad.jit(f, backend="numpy")
    np.testing.assert_allclose(g(x), f(x), 1e-12)
    assert not is_short or len(fad.explain(g, x).tape.splitlines()) < 200


@pytest.mark.parametrize("through", [lambda x: x, list, lambda x: x.reshape(30, 2), lambda x: range(50)])
def test_pairwise(through):
    def f(x):
        total = 0.0
        for a, b in itertools.pairwise(through(x)):
            total = 0.9 * total + np.sum(x[0] * a - np.sin(b))
        return total

    check(f, is_short=through is not list)


@pytest.mark.parametrize("copy", [np.copy, list])
def test_pairwise_gives_an_item_as_it_was_when_first_read(copy):
    def f(x):
        y, total = copy(x), 0.0
        for k, (a, b) in enumerate(itertools.pairwise(y)):
            y[k + 1] = a + b
            total += a * b
        return total + y[-1]

    check(f, is_short=False)


@pytest.mark.parametrize(
    "combine", [itertools.combinations, itertools.combinations_with_replacement, itertools.permutations]
)
def test_combinations(combine):
    def f(x):
        total = 0.0
        for i, j in combine(range(1, len(x), 2), 2):
            if x[i] > x[j]:
                total = 0.99 * total + x[i] * j
        return total + sum(a[0] * b[1] - c[2] for a, b, c in combine(x.reshape(10, 6), 3))

    check(f)


def test_a_long_fsum_is_a_short_program_and_loses_nothing():
    f = lambda x: math.fsum(v if v > 0 else 2 * v for v in x)
    x = np.concatenate([[2.0**70], np.linspace(-1, 3, 301), [-(2.0**69)]])
    check(f, x)
    np.testing.assert_array_equal(fad.grad(f)(x), np.where(x > 0, 1.0, 2.0))

"""Random generators that a step seeds, and draws whose number depends on values."""

import math

import numpy as np
import pytest

from tests.support.loops import Cases, U, Y

cases = Cases()


@cases.rolled
def seeded_in_each_step(p):
    s = 0
    for y in Y:
        rng = np.random.default_rng(0)
        s = 0.9 * s + rng.normal() * p[0] + y
    return s


@cases.rolled
def seeded_for_each_inner_loop(p):

    def simulate(a):
        rng, x = (np.random.default_rng(0), 0.0)
        for _ in range(40):
            x = a * x + rng.normal()
        return x + rng.random()

    return sum(simulate(p[0] * u) for u in U[:40])


@cases.rolled
def first_passages(p):
    rng, total = (np.random.default_rng(0), 0.0)
    for _ in range(40):
        x = rng.normal(0.1, 0.2)
        for _ in range(50):
            x += p[1] * rng.standard_normal(2).sum()
            if abs(x) > 1:
                break
        total += x * x
    return total


@cases.rolled
def reactions(p):
    rng, t, n, area = (np.random.default_rng(1), 0.0, 20, 0.0)
    while t < 3:
        rate = p[2] * 10 + p[0] * n
        dt = -math.log(rng.random()) / rate
        t, area = (t + dt, area + n * dt)
        n += 1 if rng.uniform(0, 2) < p[2] * 20 / rate else -1
    return area


@cases.rolled
def drawn_in_one_arm(p):
    rng, x = (np.random.RandomState(2), 0.0)
    for y in Y:
        if x + y > 0:
            x = x * p[0] - rng.exponential(p[1])
        else:
            x += p[2]
    return x


@cases.right
def generator_is_used_afterwards(p):
    rng, x = (np.random.default_rng(0), 0.0)
    for y in Y:
        if x + y > 0:
            x = x * p[0] + rng.normal()
    return x + rng.normal()


@cases.right
def two_uneven_loops(p):
    rng, x = (np.random.default_rng(0), 0.0)
    for _ in range(2):
        for y in Y:
            if x + y > 0:
                x = x * p[0] + rng.normal()
    return x


@cases.right
def two_distributions(p):
    rng, x = (np.random.default_rng(0), 0.0)
    for _ in range(40):
        c = x + p[0] * rng.normal()
        if c * c < x * x or rng.random() < 0.5:
            x = c
    return x


@pytest.mark.parametrize("name", cases.names)
def test_against_python(name, capsys):
    cases.check(name, capsys)

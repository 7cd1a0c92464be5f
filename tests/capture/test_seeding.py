"""Functions that seed the global random generators."""

import random
import warnings

import numpy as np
import pytest

import fad


def by_numpy(x):
    np.random.seed(3)
    total = x * np.random.randn(3).sum()
    for _ in range(50):
        total = 0.9 * total + x * np.random.normal(1.0, 2.0)
    return total


def by_python(x):
    random.seed(3)
    total = x * random.random()
    for _ in range(50):
        total = 0.9 * total + x * random.gauss(1.0, 2.0)
    return total


def by_its_own(x):
    generator = random.Random(3)
    for _ in range(50):
        x = 0.9 * x + generator.uniform(0, 2)
    return x


def own_until_a_bound(x):
    generator = random.Random(3)
    while x < 4:
        x = x + generator.random()
    return x


class Agent:
    wealth = 1.0


def chooses_among_objects(x):
    random.seed(3)
    agents, rows, arrays = [Agent(), Agent()], [[1.0], [2.0]], [np.ones(2), np.zeros(2)]
    random.choice(rows)[0] += x
    random.choice(agents).wealth += x
    random.choice(arrays)[0] += x
    random.shuffle(order := [0, 1, 2])
    return sum(a.wealth for a in agents) + rows[0][0] + rows[1][0] + sum(arrays)[0] + order[0]


def until_a_bound(x):
    np.random.seed(3)
    while x < 4:
        x = x + np.random.random()
    return x


def draws_first(x):
    shift = np.random.random()
    return by_numpy(x) + shift


def seeds_anew(x):
    np.random.seed(3)
    np.random.seed()
    return x * np.random.random()


def draws_while_running(x):
    np.random.seed(3)
    return fad.opaque(lambda y: y + np.random.random())(x)


ONCE = by_numpy, by_python, by_its_own


def _observed(f, x, seed):
    np.random.seed(seed)
    random.seed(seed)
    return f(x), np.random.random(), random.random()


@pytest.mark.parametrize("f", [*ONCE, own_until_a_bound, until_a_bound, chooses_among_objects, draws_first])
def test_each_call_draws_and_leaves_what_the_plain_one_does(f):
    g = fad.jit(f, backend="numpy")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fad.PerformanceWarning)
        for seed, x in enumerate([0.5, 1.5, 0.5]):
            np.testing.assert_allclose(_observed(g, x, seed), _observed(f, x, seed), 1e-12)
    assert f not in ONCE or g.cache_info().traces == 1


def test_foreign_code_draws_from_the_seed_on_each_call():
    g = fad.jit(draws_while_running, backend="numpy")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fad.PerformanceWarning)
        g(0.5)  # which also calls it to learn the type of its result
        assert _observed(g, 0.5, 1)[0] == _observed(g, 0.5, 2)[0]


def test_a_seed_from_the_system_is_new_on_each_call():
    g = fad.jit(seeds_anew, backend="numpy")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fad.PerformanceWarning)
        assert len({g(1.0) for _ in range(3)}) == 3


@pytest.mark.parametrize("make", [list, np.array])
@pytest.mark.parametrize(
    "pick",
    [lambda r: random.choice(r), lambda r: random.sample(r, 1)[0], lambda r: random.choices(r, [1, 2])[0]],
)
def test_an_item_that_is_drawn_is_the_item_itself(make, pick):
    def f(x):
        rows = [make([1.0]), make([2.0])]
        pick(rows)[0] += x
        return rows[0][0] + rows[1][0]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fad.PerformanceWarning)
        assert fad.value_and_grad(f, backend="numpy")(0.5) == (3.5, 1.0)

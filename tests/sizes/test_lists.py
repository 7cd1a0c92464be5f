"""Lists that a rolled loop fills, to a length that keeps changing."""

import numpy as np
import pytest
import scipy.special

import fad
from tests.sizes.test_transformations import assert_differentiated

pytestmark = pytest.mark.usefixtures("guard_bytes")
RANDOM = np.random.default_rng(0)
SHAPES = [(n, 3) for n in (40, 45, 50, 37, 61)]


def filtered(w, x):
    state, states = np.zeros(3), [np.ones(3)]
    for row in x:
        state = np.tanh(w @ state + row)
        states.append(state)
    return np.array(states[1:]) * x + np.stack(states, 1)[:, :-1].T + states[-1] + np.concatenate(states)[4]


def chosen(w, x):
    kept = []
    for row in x:
        if row[0] > 0:
            kept.append(row @ w[0])
    total = sum(kept) / len(kept) + max(kept) + scipy.special.logsumexp(kept) + np.std(kept)
    for k, value in enumerate(reversed(kept)):
        total = 0.9 * total + value / (k + 1)
    return total if kept else 0.0


def comprehended(w, x):
    pairs = [(a * w[0, 0], np.sin(b + c)) for a, b, c in x]
    return np.array(pairs) * sum([a * b for a, b in pairs])


@pytest.mark.parametrize(
    ("function", "where"), [(filtered, "numpy"), (chosen, "numpy"), (chosen, "cpu"), (comprehended, "numpy")]
)
def test_one_program_serves_all_lengths(function, where):
    assert_differentiated(function, RANDOM.normal(size=(3, 3)), SHAPES, where)


def positives(x):
    return [v for v in x if v > 0]


def fill(into, x):
    for v in x:
        into.append(2 * v)


class Model:
    def __call__(self, x):
        self.last = positives(x)
        return x.sum()


def through_a_caller(x):
    found = []
    fill(found, x)
    return len(found) * x[0]


def changed_afterwards(x):
    rows = [x[:2] * v for v in x]
    rows[0] += 1
    return np.sum(rows)


@pytest.mark.parametrize(
    "function",
    [
        positives,
        through_a_caller,
        changed_afterwards,
        lambda x: {"found": (1, positives(x))},
        lambda x: np.sum([1.0, *positives(x)] + positives(x)),
        lambda x: fad.tree.map(np.sum, positives(x))[1],
        lambda x: sorted(positives(x))[1],
        lambda x: np.array([x[:2] for v in x if v > 99]).shape,
        lambda x: (isinstance(positives(x), list), np.mean(a=positives(x))),
    ],
)
@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
def test_other_uses_get_a_real_list(function):
    compiled = fad.jit(function, backend="numpy")
    for n in (40, 41, 42, 43):
        x = np.where(np.arange(n) < n - 37, 1, -1) * (1 + RANDOM.random(n))
        actual, expected = (fad.tree.flatten(f(x)) for f in (compiled, function))
        assert actual[1] == expected[1]
        np.testing.assert_allclose(actual[0], expected[0])


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
def test_one_that_is_stored_or_printed_is_real(capsys):
    model = Model()
    stores, prints = (fad.jit(f, backend="numpy") for f in (model, lambda x: print(positives(x) or None)))
    for n in (40, 41, 42, 43):
        x = np.arange(n) - 38.0
        stores(x)
        prints(x)
        assert type(model.last) is list and model.last == positives(x)
        assert capsys.readouterr().out == f"{positives(x)}\n"

"""The maximum in a log-sum-exp gets no cotangent. Any other keeps its own."""

import numpy as np
import pytest

import fad
from tests.support.cells import differences

X = np.random.default_rng(0).normal(size=(6, 6))
total = lambda x, **how: np.log(np.sum(np.exp(x), **how))


@pytest.mark.parametrize(
    ("f", "is_idle"),
    [
        (lambda x: x.max() + total(x - x.max()), True),
        (lambda x: total(x - x.max(1)[:, None], axis=1) + x.max(1), True),
        (lambda x: np.log(np.sum(X**2 * np.exp(x - x.max(0)), 0)) + x.max(0), True),
        (lambda x: total(x - x.max(1), axis=1) + x.max(1), False),
        (lambda x: total(x - x.max(1)[:, None], axis=1)[:, None] + x.max(1), False),
        (lambda x: x.max() + total(x + x.max()), False),
        (lambda x: x.max() + total(2 * (x - x.max())), False),
        (lambda x: x.max() + np.log(1 + np.sum(np.exp(x - x.max()))), False),
        (lambda x: (x.max() + total(x - x.max())) * x.max(), False),
        (lambda x: total(x - x.max()), False),
    ],
)
def test_the_gradient_is_right_with_or_without_the_maximum(f, is_idle):
    loss = lambda x: np.sum(np.sin(f(x)))
    g = fad.grad(loss, backend="numpy")
    np.testing.assert_allclose(g(X), differences(loss, X), atol=1e-7)
    assert ("isnan" not in fad.explain(g, X).tape and "not_equal" not in fad.explain(g, X).tape) == is_idle

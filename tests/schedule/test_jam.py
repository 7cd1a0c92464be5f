"""Loops around one long kernel, several of whose iterations may share a pass over memory."""

import numpy as np
import pytest

import fad

RANDOM = np.random.default_rng(0)

LONG_ROWS = {
    "horner": lambda x, t: fad.scan(lambda y, c: (y * t + c, None), t, x, reverse=True)[0],
    "stacked": lambda x, t: fad.scan(lambda y, c: (y * c + 1, y), t, x)[1],
    "sums": lambda x, t: fad.scan(lambda y, c: (y * t + c, y.sum()), t, x)[1],
    "two carries": lambda x, t: fad.scan(lambda y, c: ((y[0] + c * y[1], y[1] * t), None), (t, t), x)[0][0],
    "matrix": lambda x, t: fad.scan(lambda y, c: (y * c + 1, None), t.reshape(3, -1), x)[0],
    "neighbours": lambda x, t: fad.scan(lambda y, c: (y + c * np.roll(y, 1) / 9, None), t, x)[0],
    "own first element": lambda x, t: fad.scan(lambda y, c: (y * c + y[0] / 9, None), t, x)[0],
    "no loop": lambda x, t: np.sum((t - x[:, None]) ** 2, axis=0),
}


@pytest.mark.parametrize("name", LONG_ROWS)
def test_steps_over_long_rows_that_may_share_a_pass(name):
    """A prime number of steps leaves some over, and the rows are no multiple of a vector."""
    f, x, t = LONG_ROWS[name], RANDOM.random(37), RANDOM.random(30_003)
    np.testing.assert_allclose(fad.jit(f)(x, t), f(x, t), rtol=1e-12)
    loss = lambda x: np.sum(f(x, t) ** 2)
    np.testing.assert_allclose(fad.grad(loss)(x), fad.grad(loss, backend="numpy")(x), rtol=1e-10)


def test_a_pass_takes_several_coefficients_of_a_polynomial():
    report = fad.explain(fad.jit(LONG_ROWS["horner"]), np.ones(32), np.ones(30_003))
    assert max(kernel.text.count("input0[") for kernel in report.kernels) == 8

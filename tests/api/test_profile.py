"""fad.profile: what it reports, and that it leaves its arguments alone."""

import numpy as np
import pytest

import fad


def model(w, x):
    h, _ = fad.scan(lambda h, _: (h @ w, None), x, length=20)
    return np.sum(h[0] ** 2)


def test_the_dearest_line_comes_first():
    w = np.eye(200)
    report = fad.profile(fad.grad(model), w, w)
    times = [row.seconds for row in report.rows]
    assert times == sorted(times, reverse=True) and 0 < sum(times) <= report.seconds
    assert {line.line for line in report.rows[0].lines} == {model.__code__.co_firstlineno + 1}
    assert "h @ w" in str(report).splitlines()[1]


def test_arguments_are_neither_updated_nor_spent():
    opt, w = fad.optim.sgd(1.0), np.ones(100)
    buf = fad.GradBuffer.like(w).accumulate(w)
    assert fad.profile(fad.jit(opt.step, donate_argnums=(0, 1, 2)), w, opt.init(w), buf).runs >= 1
    assert np.all(w == 1) and not opt.step(w, opt.init(w), buf)[0].any()


def test_scalar_code_and_lengths_that_vary():
    assert fad.profile(fad.grad(lambda x: x * x), 3.0).seconds > 0
    total = fad.jit(lambda x: np.sum(np.exp(x)))
    assert [total(np.zeros(n)) for n in range(100, 107)] == list(range(100, 107))
    assert fad.profile(total, np.zeros(110)).rows


def test_mistakes():
    with pytest.raises(fad.DTypeError, match=r"fad\.profile needs"):
        fad.profile(model)
    with pytest.raises(fad.UnsupportedError, match="CPU"):
        fad.profile(fad.jit(np.sin, backend="numpy"), 1.0)
    with pytest.raises(fad.IndexingError):
        fad.profile(fad.jit(lambda x, i: x[i]), np.ones(2), np.array([5]))

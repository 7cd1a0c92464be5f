"""Python around a compiled loop: asking for its result, and catching its errors."""

from unittest import mock

import numpy as np
import pytest

import fad
from fad.tape import interpreter

pytestmark = pytest.mark.filterwarnings("ignore:.*traced again on every call:fad.PerformanceWarning")


def test_an_if_on_a_long_loop_does_not_interpret_it(monkeypatch):
    def f(x):
        y = fad.fori_loop(0, 2_000_000, lambda i, c: c + x * 1e-6, 0.0)
        return y * y if y > 1 else -y

    spy = mock.create_autospec(interpreter.Values.step, side_effect=interpreter.Values.step)
    monkeypatch.setattr(interpreter.Values, "step", spy)
    gradient = fad.grad(f)
    np.testing.assert_allclose([gradient(3.0), gradient(0.1)], [24, -2], 1e-8)
    assert 0 < spy.call_count < 100_000


def looked_up(x, at):
    try:
        return fad.fori_loop(0, len(at), lambda i, s: s + x[at[i]] ** 2, 0.0)
    except IndexError:
        return -np.sum(x)


@pytest.mark.parametrize("first_fails", [False, True])
def test_a_try_around_a_loop_catches_its_error(backend, first_fails):
    gradient, x = fad.grad(looked_up, backend=backend), np.array([1.0, 2.0, 3.0])
    cases = [([0, 2, 2], [2, 0, 12]), ([0, 3, 1], [-1, -1, -1]), ([1, 1, 0], [2, 8, 0])]
    for at, expected in cases[first_fails:] + cases:
        assert gradient(x, np.array(at)).tolist() == expected


def test_a_try_for_another_error_lets_it_pass(backend):
    def f(x, at):
        try:
            return fad.fori_loop(0, len(at), lambda i, s: s + x[at[i]], 0.0)
        except KeyError:
            return -x[0]

    with pytest.raises(IndexError, match="7"):
        fad.grad(f, backend=backend)(np.ones(3), np.array([0, 7]))

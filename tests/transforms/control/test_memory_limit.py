"""Loops that would save more than `memory_limit` are checkpointed, with the same result."""

import numpy as np
import pytest

import fad
from tests.support.cuda import simulator as simulator

X = np.linspace(0.1, 0.9, 50)
ROW = X.nbytes


def step(v):
    return v + 0.01 * v * (1 - v)


def truth(x, steps):
    """The result, and its first two derivatives, by the chain rule."""
    first, second = np.ones_like(x), np.zeros_like(x)
    for _ in range(steps):
        slope = 1.01 - 0.02 * x
        x, first, second = step(x), slope * first, slope * second - 0.02 * first**2
    return x, first, second


def counted(x, steps=300):
    return np.sum(fad.fori_loop(0, int(steps), lambda i, v: step(v), x))


def traced_bound(x, steps=300):
    return np.sum(fad.fori_loop(0, steps + 0 * np.argmax(x), lambda i, v: step(v), x))


def until(x, steps=300):
    return np.sum(fad.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, step(c[1])), (0, x))[1])


def nested(x):
    return np.sum(fad.fori_loop(0, 3, lambda i, v: fad.fori_loop(0, 100, lambda j, v: step(v), v), x))


def triangular(x):
    return np.sum(fad.fori_loop(0, 25, lambda i, v: fad.fori_loop(0, i, lambda j, v: step(v), v), x))


def one_after_another(x):
    for _ in range(3):
        x = fad.fori_loop(0, 100, lambda i, v: step(v), x)
    return np.sum(x)


LOOPS = [counted, traced_bound, until, nested, triangular, one_after_another]


@pytest.mark.parametrize("f", LOOPS)
@pytest.mark.parametrize("rows", [20, 120])
def test_the_gradient_is_the_same_under_a_limit(f, rows):
    gradient = fad.grad(f)
    with fad.options(memory_limit=rows * ROW):
        np.testing.assert_allclose(gradient(X), truth(X, 300)[1], 1e-12)
        assert fad.explain(gradient, X).scratch_bytes <= (rows + 16) * ROW


@pytest.mark.parametrize("f", [counted, until])
def test_checkpoints_serve_the_second_order(f):
    gradient = fad.grad(f)
    with fad.options(memory_limit=100 * ROW):
        by_forward = fad.jvp(gradient, (X,), (np.ones_like(X),))[1]
    np.testing.assert_allclose(by_forward, truth(X, 300)[2], 1e-10)


@pytest.mark.exhaustive
def test_a_second_reverse_sweep_gets_room_from_the_checkpoints_of_the_first():
    with fad.options(memory_limit=100 * ROW):
        twice = fad.grad(lambda x: np.sum(fad.grad(counted)(x)))(X)
    np.testing.assert_allclose(twice, truth(X, 300)[2], 1e-10)


def test_the_lanes_of_vmap_share_the_limit():
    lanes, gradients = np.stack([X, X / 2, X / 3, X / 4]), fad.vmap(fad.grad(counted))
    with fad.options(memory_limit=320 * ROW):
        np.testing.assert_allclose(gradients(lanes), truth(lanes, 300)[1], 1e-12)
        assert fad.explain(gradients, lanes).scratch_bytes <= 400 * ROW


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("f", [counted, until])
def test_checkpoints_run_on_the_emulator(f):
    with fad.options(memory_limit=8 * ROW):
        gradient = fad.grad(lambda x: f(x, 20), backend="cuda")(X)
    np.testing.assert_allclose(gradient, truth(X, 20)[1], 1e-12)


def test_a_while_loop_is_checkpointed_only_once_it_outgrows_the_limit():
    gradient = fad.grad(until)
    with fad.options(memory_limit=40 * ROW):
        for steps, traces in [(10, 1), (30, 1), (3000, 2), (5, 2), (0, 2), (9000, 2)]:
            np.testing.assert_allclose(gradient(X, np.int64(steps)), truth(X, steps)[1], 1e-10)
            assert gradient.cache_info().traces == traces


def test_a_scan_with_inputs_and_results_is_checkpointed():
    def f(x, rates):
        return np.sum(fad.scan(lambda v, r: (v * r, np.sum(v * v)), x, rates, reverse=True)[1])

    rates = np.random.default_rng(0).uniform(0.98, 1.02, 200)
    with fad.options(memory_limit=20 * ROW):
        by_x, by_rates = fad.grad(f, (0, 1))(X, rates)
    squares = np.concatenate([[1], np.cumprod(rates[:0:-1])]) ** 2
    later = np.cumsum(squares[::-1]) - squares[::-1]
    np.testing.assert_allclose(by_x, 2 * X * squares.sum(), 1e-12)
    np.testing.assert_allclose(by_rates, 2 * (X @ X) * later / rates, 1e-10, 1e-10)


@pytest.mark.parametrize("f", [counted, until])
def test_a_gradient_that_cannot_fit_names_the_line_and_the_bytes(f):
    with fad.options(memory_limit=ROW), pytest.raises(fad.OutOfMemoryError, match=r"least [\d,]+ bytes") as e:
        fad.grad(f)(X)
    assert f"test_memory_limit.py:{f.__code__.co_firstlineno + 1}" in str(e.value)
    assert f"limit is {ROW}" in str(e.value)


def test_a_trillion_steps_compile_within_the_machine():
    report = fad.explain(fad.grad(lambda x: counted(x, 10**12)), X)
    assert "checkpoints" in str(report) and report.scratch_bytes < 2**31


@pytest.mark.parametrize("limit", [0, -1, "1 GB", True, float("nan")])
def test_a_limit_that_is_no_number_of_bytes_is_refused(limit):
    with pytest.raises(fad.ArgumentError, match="memory_limit"), fad.options(memory_limit=limit):
        pass

"""What the reverse of a loop nest saves: the gradient is right, and the memory follows the work."""

import numpy as np
import pytest

import fad
from bench.workloads.nests import NESTS, put
from tests.support.cuda import simulator as simulator


def slope(f, x, u, *data):
    """By fourth-order differences of the plain function."""
    at = lambda h: f(x + h * u, *data)
    return (8 * (at(1e-6) - at(-1e-6)) - (at(2e-6) - at(-2e-6))) / 12e-6


def check_port(name, scale, backend):
    ported, plain, x, *data = NESTS[name](scale)
    value, gradient = fad.value_and_grad(ported, backend=backend)(x, *data)
    u = np.random.default_rng(1).normal(size=x.shape) * (np.abs(x) + 1e-3)
    np.testing.assert_allclose(value, plain(x, *data), 1e-9)
    np.testing.assert_allclose(np.sum(gradient * u), slope(plain, x, u, *data), 1e-5, 1e-8 * abs(value))


@pytest.mark.parametrize("name", NESTS)
def test_a_port_has_the_plain_value_and_slope(name):
    check_port(name, 0.004, "cpu")


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("name", ["catchment", "cholesky", "network", "knock_out"])
def test_a_port_runs_on_the_emulator(name):
    check_port(name, 0.002, "cuda")


def scratch(f, *args):
    return fad.explain(fad.grad(f), *args).scratch_bytes


def test_a_triple_loop_that_only_adds_saves_nothing():
    ported, _, a, b = NESTS["product"](0.1)
    assert scratch(ported, a, b) <= 4 * a.nbytes


def test_a_sum_over_pairs_saves_nothing():
    ported, _, x, side = NESTS["cutoff_pairs"](1)
    report = fad.explain(fad.grad(ported), x, side)
    assert report.scratch_bytes < 2**20 and "growing" not in str(report)


def squared_in_place(x, picks):
    return np.sum(fad.fori_loop(0, len(picks), lambda t, v: put(v, picks[t], v[picks[t]] ** 2), x))


def test_an_array_that_is_updated_in_place_is_never_stacked_whole():
    picks = np.arange(1000) % 7
    small, large = (scratch(squared_in_place, np.ones(n), picks) for n in (10, 10_010))
    assert large - small <= 2 * 80_000 and small <= 16 * len(picks) + 1024


def test_an_element_that_is_overwritten_twice_is_put_back_twice(backend):
    x = np.array([1.1, 0.7, 2.0])
    gradient = fad.grad(squared_in_place, backend=backend)(x, np.array([0, 1, 0]))
    np.testing.assert_allclose(gradient, [4 * 1.1**3, 2 * 0.7, 1])


def test_explain_says_what_a_loop_saves_and_why():
    def f(x):
        return fad.fori_loop(0, 100, lambda i, c: c * c * x, x)

    report = str(fad.explain(fad.grad(f), 0.9))
    line = f.__code__.co_firstlineno + 1
    assert f"test_saving.py:{line} saves 8 bytes a step, 800 bytes in all" in report
    assert "carried, and replaced by the next step" in report


def test_explain_says_that_independent_steps_are_computed_again():
    def f(x, data):
        return fad.fori_loop(0, len(data), lambda i, s: s + np.sin(np.exp(x * data[i])), 0.0)

    assert "saves nothing: its steps are independent" in str(fad.explain(fad.grad(f), 0.9, np.ones(100)))


def test_a_branch_on_a_constant_puts_its_array_back(backend):
    def inner(j, v):
        v[j] = v[j] * v[j - 1]
        return fad.cond(np.True_, lambda v: put(v, j, v[j] * v[j]), lambda v: v, v)

    def f(x, n):
        return fad.fori_loop(0, n, lambda i, v: fad.fori_loop(1, 3, inner, v), x)[2]

    x, powers = np.array([0.9, 1.1, 0.8] + [1.0] * 20), np.array([4, 4, 2])
    gradient = fad.grad(f, backend=backend)(x, np.int64(1))
    np.testing.assert_allclose(gradient[:3], powers * np.prod(x[:3] ** powers) / x[:3])


def test_independent_steps_run_once_though_their_sum_is_then_scaled_by_the_same_parameters():
    def f(p, data):
        total = 0.0
        for row in data:
            level = 0.0
            for x in row:
                level = p[0] * level + np.exp(p[1] * x)
            total += level
        return p[0] * total

    data, p = np.random.default_rng(0).random((9, 50)), np.array([0.5, 0.3])
    g = fad.value_and_grad(f)
    np.testing.assert_allclose(g(p, data)[1], [f(p + 1e-30j * e, data).imag * 1e30 for e in np.eye(2)])
    assert sum(kernel.text.count("exp(") for kernel in fad.explain(g, p, data).kernels) == 1


def test_a_step_s_sine_and_cosine_serve_each_other_s_derivatives():
    def f(angle):
        for _ in range(100):
            angle = angle + 0.1 * np.sin(angle) * np.cos(angle)
        return angle

    g = fad.grad(f)
    np.testing.assert_allclose(g(0.3), f(0.3 + 1e-30j).imag * 1e30)
    text = "".join(kernel.text for kernel in fad.explain(g, 0.3).kernels)
    assert (text.count("sin("), text.count("cos(")) == (1, 1)


def test_independent_steps_run_once_though_only_their_checks_are_wanted():
    def f(x, knots, slopes):
        total = 0.0
        for v in x:
            piece = 0
            for knot in knots:
                piece += np.exp(knot) < v
            total += slopes[piece] * v
        return total

    x, knots, slopes = np.linspace(0, 2, 70), np.linspace(-1, 1, 40), np.cos(np.arange(40))
    g = fad.grad(f)
    np.testing.assert_allclose(g(x, knots, slopes), slopes[np.searchsorted(np.exp(knots), x)])
    assert fad.explain(g, x, knots, slopes).tape.count("exp(") == 1
    with pytest.raises(IndexError):
        g(x + 1, knots, slopes)

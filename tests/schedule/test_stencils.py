"""Stencils and row updates that are written element by element run in lanes in both sweeps."""

import re

import numpy as np
import pytest

import fad

pytestmark = pytest.mark.usefixtures("guard_bytes")
N = 41
RANDOM = np.random.default_rng(0)


def linear(term):
    def f(x, weights):
        y = np.zeros(N)
        for i in range(N):
            y[i] = term(x, i)
        return y @ weights

    return f


TERMS = {
    "wrapped": lambda x, i: x[i - 1] - 2 * x[i] + 3 * x[(i + 1) % N],
    "wrapped twice": lambda x, i: x[(i - 2) % N] - x[(i + 3) % N],
    "clamped": lambda x, i: x[max(i - 1, 0)] - 2 * x[min(i + 1, N - 1)],
    "tested": lambda x, i: x[i - 1] - 2 * x[i + 1] if 0 < i < N - 1 else 5 * x[i],
    "chosen": lambda x, i: x[i - 1 if i else N - 1] - 2 * x[i + 1 if i < N - 1 else 0],
}


def assert_in_lanes(g, *args):
    loops = [line for kernel in fad.explain(g, *args).kernels for line in kernel.text.splitlines()]
    serial = [line for line in loops if line.split()[0] in ("steps", "serial")]
    assert all(int(line.split("<")[1].strip(" :")) <= 4 for line in serial), serial


@pytest.mark.parametrize("name", TERMS)
def test_edges_are_peeled(name):
    f, (x, weights) = linear(TERMS[name]), RANDOM.normal(size=(2, N))
    g = fad.value_and_grad(f)
    value, gradient = g(x, weights)
    np.testing.assert_allclose(value, f(x, weights))
    np.testing.assert_allclose(gradient, [f(unit, weights) for unit in np.eye(N)], atol=1e-13)
    assert_in_lanes(g, x, weights)


def test_the_reverse_of_a_stencil_gathers():
    def f(x, weights):
        y = np.zeros_like(x)
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                y[i, j] = x[i, j - 1] * x[i, j + 1] + x[i - 1, j] - x[i, j]
        return np.sum(y * weights)

    x, weights = RANDOM.normal(size=(2, N, N))
    inner, expected = weights[1:-1, 1:-1], np.zeros((N, N))
    expected[1:-1, :-2] += inner * x[1:-1, 2:]
    expected[1:-1, 2:] += inner * x[1:-1, :-2]
    expected[:-2, 1:-1] += inner
    expected[1:-1, 1:-1] -= inner
    np.testing.assert_allclose(fad.grad(f)(x, weights), expected, atol=1e-13)
    assert sum(kernel.text.count("+=") for kernel in fad.explain(fad.grad(f), x, weights).kernels) == 2


@pytest.mark.parametrize("shift", [-30, -29, -1, 0, 1, 29, 30])
def test_a_loop_uses_lanes_only_while_its_accesses_keep_apart(shift):
    def f(x, weights):
        y = x.copy()
        for k in range(2 * N + 1):
            if k == N + shift:
                for j in range(30):
                    y[N + j] += 0.5 * y[k + j] - 0.1 * y[k]
        return y @ weights

    x, weights = RANDOM.normal(size=(2, 3 * N))
    value, gradient = fad.value_and_grad(f)(x, weights)
    np.testing.assert_allclose(value, f(x, weights))
    np.testing.assert_allclose(gradient, [f(unit, weights) for unit in np.eye(3 * N)], atol=1e-12)


def test_elimination_by_elements_runs_in_lanes():
    def log_determinant(matrix):
        a = matrix.copy()
        for k in range(N):
            for i in range(k + 1, N):
                a[i, k] /= a[k, k]
                for j in range(k + 1, N):
                    a[i, j] -= a[i, k] * a[k, j]
        return np.sum(np.log(np.diag(a)))

    a, g = RANDOM.normal(size=(N, N)) + N * np.eye(N), fad.grad(log_determinant)
    np.testing.assert_allclose(g(a), np.linalg.inv(a).T, atol=1e-14)
    assert (
        sum(bool(re.search(r"lanes \w+ < \d+, ", kernel.text)) for kernel in fad.explain(g, a).kernels) >= 2
    )


def test_an_inner_loop_leaves_the_undoing_to_the_outer():
    def f(a, start):
        b = start.copy()
        for i in range(N):
            for j in range(N):
                b[i, j] += a[i + 1 :, i] @ b[i + 1 :, j]
        return b.sum()

    a, b = RANDOM.normal(size=(2, N, N))
    np.testing.assert_allclose(fad.grad(f)(a, b), np.tril(np.outer(b.sum(1), np.ones(N)), -1), atol=1e-12)
    assert fad.explain(fad.grad(f), a, b).scratch_bytes < 6 * a.nbytes


def test_min_and_max_of_a_counter_in_fads_own_loop():
    f = lambda x: fad.fori_loop(0, 5, lambda i, s: s + x[max(i - 1, 0)] * x[min(i + 1, 4)], 0.0)
    assert fad.jit(f)(np.arange(1.0, 6)) == 1 * 2 + 1 * 3 + 2 * 4 + 3 * 5 + 4 * 5


def test_a_window_that_moves_along_two_axes_touches_only_itself():
    def f(image):
        total = 0.0
        for i in range(N - 4):
            for j in range(996):
                total += np.sum(image[i : i + 5, j : j + 5] ** 2)
        return total

    image = RANDOM.normal(size=(N, 1000))
    covers = [np.convolve(np.ones(n - 4), np.ones(5)) for n in image.shape]
    np.testing.assert_allclose(fad.grad(f)(image), 2 * image * np.outer(*covers))
    assert "[5, 1000]" not in fad.explain(fad.grad(f), image).tape


def test_a_masked_stencil_leaves_the_sums_of_other_threads_alone():
    """The last step would reach one past the end, which is the first element of the next thread's copy."""

    def f(x, weights, is_live):
        total = 0.0
        for i in range(len(weights)):
            for j in range(len(x)):
                if is_live[j]:
                    total += weights[i, j] * x[j] * x[j + 1]
        return total

    x, weights, is_live = RANDOM.normal(size=32), RANDOM.normal(size=(40_000, 32)), np.arange(32) < 31
    g, sums = fad.grad(f), weights.sum(0)[:-1]
    expected = np.append(sums * x[1:], 0) + np.append(0, sums * x[:-1])
    for _ in range(50):
        np.testing.assert_allclose(g(x, weights, is_live), expected, atol=1e-8)


def test_a_generous_bound_on_a_stencil_takes_no_memory():
    def f(x, counts):
        total = 0.0
        for i in range(len(counts)):
            for j in range(min(counts[i], 10**6)):
                total += x[j] * x[j + 1]
        return total

    g, x, counts = fad.grad(f), RANDOM.normal(size=N), np.tile([N - 1, 0], 20)
    np.testing.assert_allclose(g(x, counts), 20 * (np.append(x[1:], 0) + np.append(0, x[:-1])))
    assert fad.explain(g, x, counts).scratch_bytes < 100_000

"""Compiled functions called from the user's own njit code."""

import subprocess

import numba
import numpy as np
import pytest

import fad
from tests.support import subprocesses

X = np.array([0.5, -1.0, 2.0])


def test_gradient_jacobian_and_hessian_inside_njit():
    scale = np.full(3, 2.0)
    f = lambda x, c: c * np.sum(scale * x**3)
    both, hessian = fad.value_and_grad(f).as_numba(X, 1.0), fad.hessian(f).as_numba(X, 1.0)
    jacobian = fad.jacobian(lambda x: np.cumsum(np.sin(x))).as_numba(X)
    scale[:] = 0  # it was copied

    @numba.njit
    def use(x):
        return both(x[::-1], 3), hessian(x, 0.5), jacobian(x)

    (value, gradient), second, first = use(X)
    assert value == pytest.approx(6 * np.sum(X**3))
    np.testing.assert_allclose(gradient, 18 * X[::-1] ** 2)
    np.testing.assert_allclose(second, np.diag(6 * X))
    np.testing.assert_allclose(first, np.tril(np.ones((3, 3))) * np.cos(X))


def test_a_tree_is_a_flat_tuple_and_large_scratch_works():
    def f(p, mode):
        return fad.scan(lambda c, _: (np.cos(c) * 0 + c * p["rate"], None), p["init"], None, 5000)[0].sum()

    compiled = fad.grad(f).as_numba({"rate": 1.0, "init": X}, "fast")
    to_init, to_rate = compiled((X, 1.0), "fast")
    assert to_init.tolist() == [1, 1, 1] and to_rate == 5000 * X.sum()
    with pytest.raises(ValueError, match="static"):
        compiled((X, 1.0), "slow")


def test_bad_calls_raise_builtin_errors():
    pick = fad.grad(lambda x, i: x[i]).as_numba(X, 0)
    assert pick(X, -1).tolist() == [0, 0, 1]
    for args, error in [
        ((X[:2], 0), ValueError),
        ((X[None], 0), ValueError),
        ((X.astype("f4"), 0), TypeError),
        ((X, 0.5), TypeError),
        ((X, 3), IndexError),
    ]:
        with pytest.raises(error, match=r"argument \d|out of bounds") as caught:
            pick(*args)
        assert type(caught.value) is error


def test_a_python_branch_on_an_argument_is_refused():
    with pytest.raises(fad.UnsupportedError, match=r"(?s)depends on an argument.*test_as_numba.py"):
        fad.grad(lambda x: x[0] if x[0] > 0 else -x[1]).as_numba(X)


def test_numba_does_not_cache_a_caller_for_another_process(tmp_path):
    script = """
        import numba
        slope = fad.grad(lambda x: np.sum(x**2)).as_numba(np.zeros(3))

        @numba.njit(cache=True)
        def call(x):
            return slope(x)

        print(call(np.arange(3.0)))
    """
    first = subprocesses.start(tmp_path, script)
    assert subprocesses.finish(first) == "[0. 2. 4.]"
    assert subprocess.check_output(first.args, text=True, stderr=subprocess.DEVNULL) == "[0. 2. 4.]\n"


def test_other_lengths_and_masks():
    def loss(w, x, y):
        return np.mean((x @ w - y) ** 2), y[y > 0]

    random = np.random.default_rng(0)
    w, data = random.normal(size=6), lambda n: (random.normal(size=(n, 6)), random.normal(size=n))
    compiled = fad.grad(loss, (0, 2), has_aux=True).as_numba(w, *data(10))
    for n in (10, 1, 777, 50_000):
        x, y = data(n)
        by_w, by_y, positive = compiled(w, x, y)
        np.testing.assert_allclose(by_y, 2 * (y - x @ w) / n, strict=True)
        np.testing.assert_allclose(by_w, -by_y @ x)
        np.testing.assert_array_equal(positive, y[y > 0], strict=True)
    with pytest.raises(ValueError, match="argument 2"):
        compiled(w, x, y[1:])


def test_a_program_that_needs_its_length_keeps_it():
    compiled = fad.jit(
        lambda x: sum(x[i] * i for i in range(len(x))) + np.linalg.norm(np.diag(x), 2)
    ).as_numba(np.ones(5))
    assert compiled(np.ones(5)) == 11
    with pytest.raises(ValueError, match="as in the example"):
        compiled(np.ones(6))

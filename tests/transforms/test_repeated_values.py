"""Derivatives where eigenvalues or singular values repeat: the limit if there is one, and else NaN and a warning."""

import numpy as np
import pytest
import scipy.linalg
from numpy import linalg

import fad
from tests.support.cuda import EXHAUSTIVE

random = np.random.default_rng(0)
WEIGHTS, DIRECTION = random.normal(size=(2, 8, 8))


def basis(n, random=random):
    return linalg.qr(random.normal(size=(n, n)))[0]


def symmetric(values, random=random):
    q = basis(len(values), random)
    return (q * values) @ q.T


def with_singular_values(values, shape, random=random):
    u, v = (basis(n, random)[:, : len(values)] for n in shape)
    return (u * values) @ v.T


def cut(big, like):
    return big[: like.shape[0], : like.shape[1]].astype(like.dtype)


def weighed(matrix):
    return np.sum(cut(WEIGHTS, matrix) * matrix)


def applied(f, a):
    w, v = linalg.eigh(a)
    return (v * f(w)) @ v.T


def logarithm(a):
    return weighed(applied(np.log, a))


def projector(a):
    return weighed(applied(lambda w: np.where(w < 2.5, 1.0, 0.0), a))


def polar(a):
    u, _, vt = linalg.svd(a, full_matrices=False)
    return weighed(u @ vt)


def shrunk(a):
    u, s, vt = linalg.svd(a, full_matrices=False)
    return weighed((u * np.tanh(s)) @ vt)


def slope(f, x, direction, step=1e-4):
    at = lambda k: np.asarray(f(x + k * step * direction))
    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


def differences(f, x, step=1e-4):
    return np.reshape([slope(f, x, e, step) for e in np.eye(x.size).reshape(-1, *x.shape)], x.shape)


def assert_close(actual, expected, tolerance=1e-7):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))


def check_both_modes(f, x, backend="numpy", tolerance=1e-7, step=1e-4):
    expected, direction = differences(f, x, step), cut(DIRECTION, x)
    assert_close(fad.grad(f, backend=backend)(x), expected, tolerance)
    assert_close(fad.jvp(f, (x,), (direction,), backend=backend)[1], np.sum(expected * direction), tolerance)


def test_matrix_logarithm_at_the_identity(backend):
    f = lambda p: applied(np.log, np.eye(2) + p * (1 - np.eye(2)))[0, 1]
    assert_close(fad.grad(f, backend=backend)(0.0), 1, 1e-9)


def test_polar_factor_of_a_rotation():
    check_both_modes(polar, basis(3), "cpu")


def test_hessian_of_a_function_of_eigenvalues(backend):
    hessian = fad.hessian(lambda x: np.sum(linalg.eigvalsh(x + x.T) ** 2), backend=backend)(np.eye(3))
    identity = np.eye(9).reshape(3, 3, 3, 3)
    assert_close(hessian, 4 * (identity + identity.transpose(1, 0, 2, 3)))


@pytest.mark.parametrize(("count", "backend"), [(4, "numpy"), pytest.param(200, "cpu", marks=EXHAUSTIVE)])
@pytest.mark.parametrize("f", [logarithm, projector, polar, shrunk])
def test_random_matrices_with_repeated_values(f, count, backend):
    random, gradient = np.random.default_rng(1), fad.grad(f, backend=backend)
    is_eigh = f in (logarithm, projector)
    shapes = [(3, 3), (6, 6)] if is_eigh else [(3, 3), (6, 4), (3, 5)]
    for k in range(count):
        m, n = shapes[k % len(shapes)]
        pool = np.array([0.0 if f is shrunk else 0.5, 2, 5]) * random.uniform(0.8, 1.2, 3)
        values = random.choice(pool, min(m, n))
        values[1] = values[0]
        x = symmetric(values, random) if is_eigh else with_singular_values(values, (m, n), random)
        expected, direction = differences(f, x), random.normal(size=x.shape)
        assert_close(gradient(x), expected, 1e-6)
        assert_close(fad.jvp(f, (x,), (direction,), backend=backend)[1], np.sum(expected * direction), 1e-6)


def generalised(a):
    w, v = scipy.linalg.eigh(a + METRIC, METRIC)
    return weighed((v * np.exp(w)) @ v.T)


def scipy_root(a):
    w, v = scipy.linalg.eigh(a, lower=False)
    return weighed((v * np.sqrt(w)) @ v.T)


def kabsch(a):
    u, _, vt = linalg.svd(a)
    return weighed(u @ np.diag([1, 1, np.sign(linalg.det(u @ vt))]) @ vt)


def in_scan(a):
    step = lambda x, _: (applied(np.sqrt, x), None)
    return weighed(fad.scan(step, a, None, length=3)[0])


def in_branch(a):
    return fad.cond(a[0, 0] > 0, lambda: fad.checkpoint(logarithm)(a), lambda: np.sum(a))


def with_python_branch(a):
    w, v = linalg.eigh(a)
    return weighed(linalg.cholesky((v * w**2) @ v.T)) if w[1] - w[0] < 0.1 else 0.0


METRIC = symmetric([1.0, 2, 3])
CASES = {
    "generalised": (generalised, METRIC),
    "scipy": (scipy_root, symmetric([1, 4, 4])),
    "kabsch": (kabsch, with_singular_values([2, 2, 0], (3, 3))),
    "zero matrix": (lambda a: weighed(applied(np.exp, a)), np.zeros((3, 3))),
    "one zero singular value": (shrunk, with_singular_values([2, 1, 0], (5, 3))),
    "full svd": (lambda a: weighed(linalg.svd(a).U[:, :2] @ linalg.svd(a).Vh), basis(3)[:, :2]),
    "truncating pinv": (lambda a: weighed(linalg.pinv(a, 0.1)), with_singular_values([2, 2, 0.01], (4, 3))),
    "a distinct value's vector": (lambda a: linalg.eigh(a)[1][0, 2] ** 2, symmetric([0, 0, 3])),
    "a constant": (lambda a: np.sum(linalg.eigh(a)[1] ** 2), symmetric([2, 2, 3])),
    "at a minimum": (lambda a: np.sum(applied(np.log, a) ** 2), np.eye(3)),
    "close, not equal": (logarithm, symmetric([2, 2 + 1e-12, 5])),
    "stack": (
        lambda a: sum(map(weighed, linalg.svd(a.reshape(2, 2, 2)).U @ linalg.svd(a.reshape(2, 2, 2)).Vh)),
        np.vstack([basis(2), WEIGHTS[:2, :2]]),
    ),
    "scan": (in_scan, symmetric([2, 2, 5])),
    "branch": (in_branch, symmetric([2, 2, 5])),
    "guard and check": (with_python_branch, symmetric([2, 2, 5])),
}


@pytest.mark.parametrize("name", CASES)
def test_both_modes_match_differences(name):
    check_both_modes(*CASES[name])


def test_a_compiled_scan():
    x = symmetric([2, 2, 5])
    assert_close(fad.grad(in_scan)(x), differences(in_scan, x))


def test_values_far_below_the_largest():
    x = np.diag([1e-6, 1e-6, 1])
    expected = np.tril(WEIGHTS + WEIGHTS.T)[1, 0] / 1e-6
    assert_close(fad.grad(logarithm, backend="numpy")(x)[1, 0], expected, 1e-6)


def test_a_cutoff_for_small_values_is_not_crossed():
    f = lambda x: weighed(applied(lambda w: np.where(w > 1e-13, 1 / w, 0), x @ x.T))
    check_both_modes(f, WEIGHTS[:5, :2])


@pytest.mark.parametrize("floor", [0, 1e-5])
def test_the_root_of_a_gram_matrix_of_low_rank(floor):
    def by_svd(x):
        u, s, _ = linalg.svd(x, full_matrices=False)
        return weighed((u * (np.sqrt(s * s + floor) - np.sqrt(floor))) @ u.T)

    f, x = lambda x: weighed(applied(lambda w: np.sqrt(np.maximum(w + floor, 0)), x @ x.T)), WEIGHTS[:7, :2]
    assert_close(fad.grad(f, backend="numpy")(x), differences(by_svd, x), 1e-5)


def test_float32(backend):
    x = symmetric([2, 2, 5])
    gradient = fad.grad(logarithm, backend=backend)(x.astype(np.float32))
    assert gradient.dtype == np.float32
    assert_close(gradient, differences(logarithm, x), 2e-4)


def nuclear(a):
    return linalg.norm(a, "nuc")


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (logarithm, symmetric([2, 2, 5])),
        (in_scan, symmetric([2, 2, 5])),
        (polar, basis(4)[:, :3]),
        (nuclear, basis(3)),
    ],
    ids=["logarithm", "scan", "polar", "nuclear norm"],
)
def test_second_derivatives_in_every_order_of_modes(f, x):
    d = cut(DIRECTION, x)
    expected = differences(lambda y: slope(f, y, d, 3e-3), x, 3e-3)
    forward, reverse = (lambda y: fad.jvp(f, (y,), (d,))[1]), (lambda y: np.sum(fad.grad(f)(y) * d))
    for inner in (forward, reverse):
        assert_close(fad.grad(inner, backend="numpy")(x), expected, 1e-6)
        assert_close(fad.jvp(inner, (x,), (d,), backend="numpy")[1], np.sum(expected * d), 1e-6)


def test_mixed_derivative_by_a_later_parameter():
    x, d = symmetric([2, 2, 5]), DIRECTION[:3, :3]
    along = lambda c: fad.jvp(lambda a: np.sum(c * applied(np.log, a)), (x,), (d,))[1]
    assert_close(fad.grad(along, backend="numpy")(np.ones((3, 3))), slope(lambda a: applied(np.log, a), x, d))


def test_vmap_inside_and_outside(backend):
    stack = np.stack([symmetric(values) for values in ([2, 2, 5], [1, 2, 3], [1, 1, 1])])
    expected = [differences(logarithm, x) for x in stack]
    assert_close(fad.vmap(fad.grad(logarithm), backend=backend)(stack), expected)
    assert_close(fad.grad(lambda s: np.sum(fad.vmap(logarithm)(s)), backend="numpy")(stack), expected)


def test_a_pullback_and_a_buffer():
    x = symmetric([2, 2, 5])
    expected = differences(logarithm, x)
    assert_close(fad.vjp(logarithm, x, backend="numpy")[1](2.0)[0], 2 * expected)
    buffer, step = fad.GradBuffer.like(x), fad.backward(logarithm)
    for _ in range(2):
        buffer = step(buffer, x)[1]
    assert_close(buffer.grads, 2 * expected)


def one_vector(a):
    return linalg.eigh(a)[1][0, 0] ** 2


def continuous_but_kinked(a):
    w, v = linalg.eigh(a)
    return (w[1] - w[0]) * v[0, 0] ** 2


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (one_vector, symmetric([2, 2, 5])),
        (one_vector, np.eye(2)),
        (one_vector, symmetric([2, 2, 5]).astype(np.float32)),
        (continuous_but_kinked, symmetric([2, 2, 5])),
        (polar, with_singular_values([2, 0, 0], (3, 3))),
        (polar, with_singular_values([2, 1, 0], (4, 3))),
        (
            lambda a: fad.scan(lambda c, _: (c + one_vector(a * (1 + c)), None), 0.0, None, length=2)[0],
            np.eye(3),
        ),
    ],
)
def test_no_derivative_is_nan_with_a_warning(f, x):
    with pytest.warns(fad.GradientWarning, match=r"(?s)does not exist.*test_repeated_values.py"):
        assert np.isnan(fad.grad(f, backend="numpy")(x)).all()
    with pytest.warns(fad.GradientWarning):
        assert np.isnan(fad.jit(lambda y: fad.jvp(f, (y,), (cut(DIRECTION, y),))[1], backend="numpy")(x))


def test_only_the_lane_without_a_derivative_is_nan():
    stack = np.stack([symmetric([1, 2, 3]), symmetric([2, 2, 3])])
    with pytest.warns(fad.GradientWarning):
        good, bad = fad.vmap(fad.grad(one_vector))(stack)
    assert_close(good, differences(one_vector, stack[0]))
    assert np.isnan(bad).all()


def test_close_values_that_are_distinct_keep_their_steep_derivative():
    f = lambda p: linalg.eigh(np.diag([1, 1 + 2.0**-36]) + p * (1 - np.eye(2)))[1][0, 1]
    assert_close(abs(fad.grad(f, backend="numpy")(0.0)), 2.0**36)


def test_a_gradient_of_values_alone_has_no_branch():
    assert "cond" not in str(fad.explain(fad.grad(nuclear), np.eye(3)))

"""A zero factor wins inside matrix products and convolutions, as it does in elementwise rules."""

import numpy as np
import pytest

import fad
from fad.backends.cpu import routines
from fad.ops.contract import multiplied

random = np.random.default_rng(0)


def test_a_discarded_row_of_nan(backend):
    a = np.array([[1, 2], [np.nan, 1], [3, 4]])
    f = lambda x: np.nansum(a @ x)
    assert fad.grad(f, backend=backend)(np.array([1.0, 2])).tolist() == [4, 6]
    with fad.options(strong_zero=False):
        assert np.isnan(fad.grad(f, backend=backend)(np.array([1.0, 2]))[0])


def with_gaps(m, k, dtype=np.float64):
    """A matrix with inf and NaN in some rows, and the same with those rows zeroed."""
    a = random.normal(size=(m, k)).astype(dtype)
    rows = [1, m - 1]
    a[rows, [k // 2, k - 1]] = np.nan, np.inf
    clean = a.copy()
    clean[rows] = 0
    return a, clean


def finite_sum(y):
    return np.sum(np.where(np.isfinite(y), y * y / 2, 0))


PRODUCTS = {
    "matmul": lambda a, w: a @ w,
    "transposed": lambda a, w: np.dot(w.T, a.T),
    "einsum": lambda a, w: np.einsum("ik,kj->ji", a, w),
    "vmap": lambda a, w: fad.vmap(lambda row: np.tensordot(row, w, 1))(a),
}


@pytest.mark.parametrize(
    ("name", "m", "k", "n"),
    [
        ("matmul", 4, 3, 2),
        ("matmul", 300, 37, 1),
        ("matmul", 300, 37, 21),
        ("matmul", 9000, 30, 30),
        ("transposed", 70, 9, 5),
        ("einsum", 33, 50, 40),
        ("vmap", 20, 20, 20),
    ],
)
def test_discarded_rows_of_products(name, m, k, n, backend):
    (a, clean), w = with_gaps(m, k), random.normal(size=(k, n))
    gradient = fad.grad(lambda w, a: finite_sum(PRODUCTS[name](a, w)), backend=backend)
    np.testing.assert_allclose(gradient(w, a), clean.T @ clean @ w, 1e-9)


@pytest.mark.parametrize("by_library", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_every_kind_of_term(adds, by_library, monkeypatch):
    if by_library:
        monkeypatch.setattr(routines, "LIBRARY_PRODUCT_WORK", 0)
    m, k, n = 41, 35 + by_library, 38
    pull = lambda a, c: fad.vjp(lambda w: a @ w, np.zeros((k, n)))[1](c)[0]
    twice = lambda a, c: fad.vjp(lambda w: (a @ w, (2 * a) @ w), np.zeros((k, n)))[1]((c, c))[0] / 3
    compiled = fad.jit(twice if adds else pull)
    for spoilt in ([], [0], [1], [0, 1]):
        a, c = both = [random.integers(-1, 2, (m, size)) * 1.0 for size in (k, n)]
        for i in spoilt:
            both[i].flat[random.choice(both[i].size, 9)] = [np.nan, np.inf, -np.inf] * 3
        left, right = a[:, :, None], c[:, None, :]
        with np.errstate(invalid="ignore"):
            expected = np.where((left == 0) | (right == 0), 0, left * right).sum(0)
            np.testing.assert_array_equal(multiplied(a.T, c, True), expected)
        np.testing.assert_allclose(compiled(a, c), expected, 1e-14)


def test_a_zero_in_the_matrix_wins_over_an_infinite_slope(backend):
    a, x = np.array([[0.0, 4], [0, 0]]), np.array([0.0, 1])
    assert fad.grad(lambda x: np.sum(np.sqrt(a @ x)), backend=backend)(x).tolist() == [0, 1]
    assert fad.jvp(lambda x: a @ np.sqrt(x), (x,), (np.ones(2),), backend=backend)[1].tolist() == [2, 0]


def test_the_function_itself_keeps_its_nan(backend):
    value, _ = fad.value_and_grad(lambda x, a: np.sum(a @ x), backend=backend)(
        np.zeros((6, 6)), with_gaps(6, 6)[0]
    )
    assert np.isnan(value)


@pytest.mark.parametrize("n", [12, 600])
def test_a_gap_in_a_filtered_series(n, backend):
    x, taps = random.normal(size=n), random.normal(size=3)
    x[5] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(x, 3)
    kept = windows[~np.isnan(windows).any(1)]
    gradient = fad.grad(lambda v: finite_sum(np.correlate(x, v)), backend=backend)(taps)
    np.testing.assert_allclose(gradient, kept.T @ kept @ taps)


def test_gaps_in_convolved_images(backend):
    x, weight = random.normal(size=(2, 3, 9, 8)), random.normal(size=(5, 3, 3, 3))
    loss = lambda x, weight, mask: np.sum(np.where(mask, fad.nn.conv2d(x, weight, padding=1), 0))
    gradient = fad.grad(loss, (0, 1), backend=backend)
    for k, at in enumerate([(1, 2, 4, 7), (4, 1, 1, 1)]):
        spoilt, clean = [x.copy(), weight.copy()], [x.copy(), weight.copy()]
        spoilt[k][at], clean[k][at] = np.nan, 0
        mask = ~np.isnan(fad.nn.conv2d(*spoilt, padding=1))
        actual, direction = gradient(*spoilt, mask)[1 - k], random.normal(size=clean[1 - k].shape)
        clean[1 - k] = direction  # the loss is linear in it
        np.testing.assert_allclose(np.sum(actual * direction), loss(*clean, mask))


def test_a_stack_of_products(backend):
    (a, clean), w = np.stack([with_gaps(20, 12) for _ in range(6)], 1), random.normal(size=(6, 12, 9))
    gradient = fad.grad(lambda w, a: finite_sum(a @ w), backend=backend)
    np.testing.assert_allclose(gradient(w, a), clean.mT @ clean @ w, 1e-9)

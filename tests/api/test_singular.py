"""Gradients where a value is discarded, at singular points and at kinks. The expected ones follow from calculus."""

import numpy as np
import pytest

import fad

NAN, INF = np.nan, np.inf
TIMES, READINGS = np.array([1.0, 2, 3]), np.array([1, NAN, 5])
MASK = np.array([[-INF, -INF], [0, 0]])

DISCARDED = {
    "guarded root": (lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)), [4, -1], [0.25, 0]),
    "guarded logarithm": (lambda x: np.sum(np.where(x > 0, x * np.log(x), 0)), [1, 0], [1, 0]),
    "guarded quotient": (lambda x: np.sum(np.divide(1, x, out=x * 0, where=x != 0)), [2, 0], [-0.25, 0]),
    "select": (lambda x: np.sum(np.select([x > 0, x < 0], [np.log(x), np.sqrt(-x)])), [2, -4], [0.5, -0.25]),
    "missing reading": (lambda x: np.sum(((x[0] * TIMES - READINGS) ** 2)[~np.isnan(READINGS)]), [2], [8]),
    "nansum": (lambda x: np.nansum((x[0] * TIMES - READINGS) ** 2), [2], [8]),
    "nanmean": (lambda x: np.nanmean((x[0] * TIMES - READINGS) ** 2), [2], [4]),
    "nanvar": (lambda x: np.nanvar(x[0] * READINGS), [2], [16]),
    "nanstd": (lambda x: np.nanstd(x[0] * READINGS), [2], [2]),
    "nanmax": (lambda x: np.nanmax(x * READINGS), [1, 1, 1], [0, 0, 5]),
    "nanmedian": (lambda x: np.nanmedian(x * READINGS), [1, 1, 1], [0.5, 0, 2.5]),
    "nan_to_num": (lambda x: np.sum(np.nan_to_num(np.log(x), neginf=0)), [2, 0, -1], [0.5, 0, 0]),
    "fmax": (lambda x: np.sum(np.fmax(np.sqrt(x), 1)), [4, -1], [0.25, 0]),
    "outside a triangle": (lambda x: np.sum(np.triu(1 / (x - x[:, None]), 1)), [1, 3], [0.25, -0.25]),
    "outside a table": (lambda x: np.sum(np.interp(x, [0, 1], [3, 5])), [-INF, 0.5, INF], [0, 2, 0]),
    "distances to self": (
        lambda x: np.sum(np.sqrt(np.sum((x[:, None] - x[None]) ** 2, axis=2))),
        [[0, 0], [3, 4]],
        [[-1.2, -1.6], [1.2, 1.6]],
    ),
    "distances by einsum": (
        lambda x: np.sum(np.sqrt(np.einsum("ijk,ijk->ij", x[:, None] - x, x[:, None] - x))),
        [[0, 0], [3, 4]],
        [[-1.2, -1.6], [1.2, 1.6]],
    ),
    "masked row": (
        lambda x: np.logaddexp.reduce(np.logaddexp.reduce(x + MASK, axis=1)),
        [[1, 1], [1, 1]],
        [[0, 0], [0.5, 0.5]],
    ),
    "overflowing logistic": (lambda x: np.sum(1 / (1 + np.exp(-x))), [-900, 0], [0, 0.25]),
    "squared norm": (lambda x: np.linalg.norm(x) ** 2 + 2 * x[0], [0, 0], [2, 0]),
    "powers of zero": (lambda x: np.sum(np.array([7, 3, 2]) * x[0] ** np.arange(3)), [0], [3]),
    "zero to a power": (lambda x: np.sum(np.array([0.0, 1.0]) ** x[0]), [2], [0]),
    "product with a zero": (np.prod, [4, 0, 5], [0, 20, 0]),
    "running product with a zero": (lambda x: np.sum(np.cumprod(x)), [4, 0, 5], [1, 24, 0]),
    "vander at zero": (lambda x: np.sum(np.vander(x, 3)), [0, 1], [1, 3]),
    "sinc at zero": (lambda x: np.sum(np.sinc(x)), [0], [0]),
    "logaddexp of infinity": (lambda x: np.logaddexp(x[0], x[1]), [-INF, 0], [0, 1]),
}

KINKS = {
    "max": (np.max, [7, 2, 7], [0.5, 0, 0.5]),
    "ptp": (np.ptp, [7, 2, 7], [0.5, -1, 0.5]),
    "clip": (lambda x: np.sum(np.clip(x, 1, 4)), [1, 2, 4], [0.5, 1, 0.5]),
    "fmin": (lambda x: np.fmin(x[0], x[1]), [3, 3], [0.5, 0.5]),
    "softplus": (lambda x: np.sum(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))), [0], [0.5]),
    "abs": (lambda x: np.sum(np.abs(x)), [0, -2], [0, -1]),
    "hypot": (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
    "hypot of infinity": (lambda x: np.hypot(x[0], x[1]), [-INF, 1], [-1, 0]),
    "arctan2": (lambda x: np.arctan2(x[0], x[1]), [0, 0], [0, 0]),
    "std of equal values": (np.std, [3, 3, 3], [0, 0, 0]),
    "steps": (
        lambda x: np.sum(np.floor(x) + np.sign(x) + np.round(x) + np.heaviside(x, 1)),
        [0, 0.5],
        [0, 0],
    ),
    "modf": (lambda x: np.sum(np.modf(x)[0]), [-2, 0, 2], [1, 1, 1]),
    "sort": (lambda x: np.sort(x) @ TIMES, [7, 2, 7], [2, 1, 3]),
    "median": (np.median, [7, 2, 7], [1, 0, 0]),
    "interp at knots": (lambda x: np.sum(np.interp(x, [0, 1, 2], [0, 3, 8])), [0, 1, 2], [3, 5, 5]),
}
CASES = DISCARDED | KINKS


@pytest.mark.parametrize("name", CASES)
def test_gradient(name, backend):
    function, point, expected = CASES[name]
    gradient = fad.grad(function, backend=backend)(np.array(point, float))
    np.testing.assert_allclose(gradient, expected, rtol=1e-14)


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_agrees(name):
    function, point, expected = CASES[name]
    gradient = fad.jacfwd(function, backend="numpy")(np.array(point, float))
    np.testing.assert_allclose(gradient, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: np.sum((np.exp(x) - 1) ** 2), [0], [[2]]),
        (np.prod, [4, 0, 0], [[0, 0, 0], [0, 0, 4], [0, 4, 0]]),
        (lambda x: np.sum(np.where(x > 0, x**1.5, 0)), [4, -1], [[0.375, 0], [0, 0]]),
        (lambda x: np.sum(np.sinc(x)), [0], [[-(np.pi**2) / 3]]),
        (lambda x: np.sum(np.sort(x) ** 2), [1, 1], [[2, 0], [0, 2]]),
    ],
)
def test_a_zero_factor_does_not_hide_second_derivatives(function, point, expected, backend):
    np.testing.assert_allclose(fad.hessian(function, backend=backend)(np.array(point, float)), expected)


def test_a_zero_factor_hides_the_slope_of_a_squared_root(backend):
    slope = lambda: fad.grad(lambda x: np.sqrt(x) ** 2, backend=backend)(0.0)
    assert slope() == 0
    with fad.options(strong_zero=False):
        assert np.isnan(slope())

"""Holds a function that calls SciPy against the plain function: its value, and its derivatives in every setting."""

import numpy as np
import pytest

import fad
from tests.support.cuda import EXHAUSTIVE


def mostly_exhaustive(cases, quick):
    return [case if case in quick else pytest.param(case, marks=EXHAUSTIVE) for case in cases]


def slope(f, x, direction, step=1e-4):
    a, b, c, d = (np.asarray(f(x + k * step * direction)) for k in (1, -1, 2, -2))
    return (8 * (a - b) - (c - d)) / (12 * step)


def agree(found, expected, tolerance):
    np.testing.assert_allclose(
        found, expected, tolerance, tolerance * max(1.0, np.nanmax(np.abs(expected), initial=0))
    )


def check_first_order(f, x, backend="numpy", tolerance=1e-7):
    """Gives a smooth loss of `f`. One trace must serve a second point."""
    random, expected = np.random.default_rng(1), f(x.copy())
    compiled = fad.jit(f, backend=backend)
    found = compiled(x.copy())
    assert (type(found), np.shape(found), found.dtype) == (type(expected), np.shape(expected), expected.dtype)
    agree(found, expected, tolerance / 100)
    agree(compiled(1.001 * x), f(1.001 * x), tolerance / 100)
    weights, direction = random.normal(size=np.shape(expected)), random.normal(size=x.shape)

    def loss(x):
        y = np.asarray(f(x))
        return np.sum(weights * (y.real + 0.5 * y.imag + 0.1 * (y.real**2 + y.imag**2)))

    along = slope(loss, x, direction)
    agree(np.vdot(fad.grad(loss, backend=backend)(x), direction), along, tolerance)
    agree(fad.jit(lambda x: fad.jvp(loss, (x,), (direction,))[1], backend=backend)(x), along, tolerance)
    return loss


def check_everywhere(f, x, backend="numpy", tolerance=1e-7):
    """Also to second order, under vmap and inside a loop."""
    loss, direction = (
        check_first_order(f, x, backend, tolerance),
        np.random.default_rng(2).normal(size=x.shape),
    )
    gradient, points = fad.grad(loss, backend=backend), np.stack([x, 1.01 * x])
    curvature = slope(gradient, x, direction)
    agree(fad.hvp(loss, backend=backend)(x, direction), curvature, 10 * tolerance)
    agree(fad.grad(lambda x: np.vdot(gradient(x), direction), backend=backend)(x), curvature, 10 * tolerance)
    each = np.stack([gradient(point) for point in points])
    agree(fad.vmap(gradient, backend=backend)(points), each, tolerance)
    agree(fad.grad(lambda xs: fad.vmap(loss)(xs).sum(), backend=backend)(points), each, tolerance)
    looped = lambda xs: fad.scan(lambda total, row: (total + loss(row), None), 0.0, xs)[0]
    agree(fad.grad(looped, backend=backend)(points), each, tolerance)

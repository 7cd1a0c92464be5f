"""Compares a function that calls a solver with a closed form of it."""

import numpy as np
import pytest

import fad


def differences(f, p, step=1e-5):
    """Of the plain function. The last axis is that of `p`."""
    slopes = [
        (np.asarray(f(p + e)) - np.asarray(f(p - e))) / (2 * e.sum())
        for e in np.diag(step * np.maximum(abs(p), 1e-3))
    ]
    return np.stack(slopes, -1)


def closed_form_derivatives(exact, p):
    """By complex steps, and differences of those."""
    slope = lambda p: np.array([np.imag(exact(p + 1e-30j * e)) / 1e-30 for e in np.eye(len(p))])
    return slope(p), differences(slope, p)


def check_first(f, exact, p, rtol=1e-6, backend="cpu"):
    """The value against SciPy's, and the gradient against the closed form's."""
    p, g = np.array(p, float), fad.value_and_grad(f, backend=backend)
    value, gradient = g(p)
    np.testing.assert_allclose(value, f(p), rtol=rtol, atol=1e-12)
    expected = closed_form_derivatives(exact, p)[0]
    np.testing.assert_allclose(gradient, expected, rtol=rtol, atol=rtol * abs(expected).max())
    return g


def check_composed(f, exact, p, how, rtol=1e-5, backend="cpu"):
    p = np.array(p, float)
    gradient, hessian = closed_form_derivatives(exact, p)
    points = np.array([p, 1.1 * p, 0.95 * p])
    each = np.array([closed_form_derivatives(exact, point)[0] for point in points])
    total = lambda ps: fad.scan(lambda total, p: (total + f(p), None), np.float64(0), ps)[0]
    function, argument, expected = {
        "forward": (fad.jacfwd(f), p, gradient),
        "forward over reverse": (fad.jacfwd(fad.grad(f)), p, hessian),
        "reverse over reverse": (fad.jacrev(fad.grad(f)), p, hessian),
        "reverse over forward": (fad.jacrev(fad.jacfwd(f)), p, hessian),
        "vmap of grad": (fad.vmap(fad.grad(f)), points, each),
        "grad of vmap": (fad.grad(lambda ps: fad.vmap(f)(ps).sum()), points, each),
        "in a loop": (fad.grad(total), points, each),
    }[how]
    found = fad.jit(function, backend=backend)(argument)
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol * abs(expected).max())


COMPOSITIONS = [
    "forward",
    "forward over reverse",
    "reverse over reverse",
    "reverse over forward",
    "vmap of grad",
    "grad of vmap",
    "in a loop",
]


def some(values, quick):
    """As parameters, of which only the `quick` ones run by default."""
    return [pytest.param(value, marks=[pytest.mark.exhaustive] * (value not in quick)) for value in values]

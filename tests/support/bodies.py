"""Compares a function of a matrix `m` and its first row `v`, written on one line, with its compiled form."""

import numpy as np

import fad
from tests.support.cells import assert_same, cell, differences

IMPORTS = """
import decimal, fractions, io, contextlib, sys
from numpy.lib.stride_tricks import as_strided
from scipy import linalg, sparse
from scipy.spatial import distance
"""


POINTS = np.random.default_rng(0).normal(size=(2, 3, 4))


def function_of(body):
    return cell(IMPORTS + "def f(m):\n v = m[0]\n " + body.replace("; ", "\n "))["f"]


def check(body, backend="numpy"):
    """Results, and what is left in the argument, are the plain function's."""
    function = function_of(body)
    compiled = fad.jit(function, backend=backend)
    for point in POINTS:
        actual, expected = point.copy(), point.copy()
        with np.errstate(all="ignore"):
            assert_same((compiled(actual), actual), (function(expected), expected))
    return function


def check_with_gradient(body):
    function = check(body)

    def loss(m):
        leaves = fad.tree.leaves(function(m * 1))
        return sum(np.ravel(x) @ np.cos(np.arange(x.size)) for x in leaves)

    gradient = fad.grad(loss, backend="numpy")(POINTS[0])
    np.testing.assert_allclose(gradient, differences(loss, POINTS[0]), rtol=1e-5, atol=1e-6)

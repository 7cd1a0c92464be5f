"""Compares one call of a compiled function with the plain one."""

import warnings

import numpy as np

import fad


def numbers(*shape):
    return np.sin(np.arange(1.0, 1 + np.prod(shape))).reshape(shape)


def check_against_numpy(function, backend, *arguments):
    """The results, and what is left in the arguments, are the plain function's."""
    results = []
    for run in (function, fad.jit(function, backend=backend)):
        own = [x.copy() for x in arguments]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            results.append(fad.tree.leaves([run(*own), own]))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12, strict=True)

"""Runs source text twice, as a notebook would, and compares the compiled function with the plain one."""

import textwrap
import warnings

import numpy as np

import fad

X = np.array([0.7, 1.9, 1.3])
PRELUDE = """\
import collections, copy, dataclasses, functools, itertools, math, operator, random, types
import numpy as np, fad
"""


def cell(source, namespace=None):
    """The namespace after running `source`, whose functions have no source file."""
    namespace = {"__name__": "notebook"} if namespace is None else namespace
    exec(compile(PRELUDE + textwrap.dedent(source), "<cell>", "exec"), namespace)
    return namespace


def assert_same(actual, expected):
    """Equal in type and up to rounding, all the way down."""
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, float | np.ndarray | np.generic):
        assert np.asarray(actual).dtype == np.asarray(expected).dtype and np.shape(actual) == np.shape(
            expected
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), (actual, expected)
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    else:
        assert actual == expected


def differences(function, x, step=1e-6):
    basis = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(function(x + e) - function(x - e)) / (2 * step) for e in basis], x.shape)


def compare(source, changes=(), state="None", backend="numpy"):
    """Calls `f` twice, and again after each change. Gives the compiled function and the warnings.

    Values, gradients and the expression `state` must be those of the plain function with the same history.
    """
    steps = ["", "", *changes]

    def plain(count, x):
        world = cell(source)
        f = world["f"]
        for n, change in enumerate(steps[:count], 1):
            cell(change, world)
            # A transformation inside `f` is made anew on each of these many calls, which fad may remark on.
            with warnings.catch_warnings(action="ignore", category=fad.PerformanceWarning):
                value = f((x if n == count else X).copy())
        return value, eval(state, world)

    world, outcomes = cell(source), []
    compiled = fad.value_and_grad(world["f"], backend=backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for change in steps:
            cell(change, world)
            outcomes.append((*compiled(X.copy()), fad.tree.map(_kept, eval(state, world))))
    for count, (value, gradient, seen) in enumerate(outcomes, 1):
        expected, expected_state = plain(count, X)
        np.testing.assert_allclose(value, expected, rtol=1e-11, err_msg=f"call {count}")
        slopes = differences(lambda x, count=count: plain(count, x)[0], X)
        np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6, err_msg=f"call {count}")
        assert_same(seen, expected_state)
    return compiled, [w for w in caught if w.category is fad.PerformanceWarning]


def _kept(leaf):
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

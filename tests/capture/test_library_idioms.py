"""Masked arrays, the statistics module and orthogonal polynomials give their libraries' values and slopes."""

import array
import collections
import importlib
import sys

import numpy as np
import pytest

import fad
from tests.support.cells import X, assert_same, cell, compare

IMPORTS = "import statistics\nfrom scipy import special\nGAPS = np.array([[0, 1, 0], [0, 1, 1]], bool)\n"
MASKED = "m = np.ma.array(np.array([x, x**2]), mask=GAPS); "
FAMILIES = ("legendre", "chebyt", "chebyu", "hermite", "hermitenorm", "laguerre")

BODIES = [
    MASKED + "return ((m - 1) ** 2.0).sum(axis=1)[1] + np.sum(x * np.sin(m) / 3) + (2 - m).mean()",
    MASKED + "return (m.sum(0) * x).sum() + np.mean(-m, axis=0).filled(7) @ x + m.count() * m[0, 2]",
    MASKED + "return m.compressed().prod() + sum(row.sum() for row in m) + abs(m[:, 1:]).sum()",
    MASKED + "return x[0] * (isinstance(m, np.ndarray) + (type(m) is np.ma.MaskedArray) + len(m) + m.ndim)",
    "return np.ma.masked_invalid(np.log(x - 1)).mean() + np.ma.masked_where(x > 1.5, x).sum()",
    MASKED + "return m.var() * m.max() + np.std(m, 0, ddof=1).filled(7) @ x + np.min(m, axis=1).sum()",
    "return np.ma.masked_less(x, x.min() + 0.01).sum() * np.ma.masked_not_equal(x, x[0]).mean()",
    "m = np.ma.masked_array(x); return ((m - 1) ** 0.5).sum() + (m / np.arange(3)).sum()",
    "return np.ma.array([1.0, 2, 4], mask=[0, 1, 0]).std() * x[0]",
    "return statistics.mean(x) * statistics.stdev(x.tolist()) + statistics.pvariance(list(x))",
    "return statistics.variance(x) + statistics.pstdev(x.tolist())",
    *(f"return special.eval_{name}(4, x[0]) + special.eval_{name}([0, 1, 5], x) @ x" for name in FAMILIES),
    "return special.legendre(3)(x[0])",
]


def source(body):
    return IMPORTS + "def f(x):\n " + body.replace("; ", "\n ")


@pytest.mark.parametrize("body", BODIES)
def test_values_and_gradients(body):
    compiled, warned = compare(source(body))
    assert not warned and compiled.cache_info().traces == 1


def test_a_mask_that_changes_needs_no_new_trace(backend):
    gradient = fad.grad(lambda x: np.ma.masked_invalid(np.sqrt(x)).sum(), backend=backend)
    assert_same(gradient(np.array([4.0, -1])), np.array([0.25, 0]))
    assert_same(gradient(np.array([-4.0, 1])), np.array([0, 0.5]))
    assert gradient.cache_info().traces == 1
    with pytest.raises(fad.UnsupportedError, match="masked element"):
        gradient(np.array([-4.0, -1]))


@pytest.mark.parametrize(
    "body",
    [
        "return m.data.sum()",
        "return np.log(m).sum()",
        "return np.asarray(m).sum()",
        "return np.dot(m, x).sum()",
        "return (m == 1).sum() * x[0]",
        "m += 1; return m.sum()",
        "m[0] = 1; return m.sum()",
        "y = np.zeros((2, 3)); y += m; return y.sum()",
        "y = np.zeros((2, 3)); y[:] = m; return y.sum()",
        "return np.where(GAPS, m, x).sum()",
    ],
)
def test_the_rest_of_masked_arrays_is_refused(body):
    with pytest.raises(fad.FadError, match=r"(?i)masked"):
        fad.grad(cell(source(MASKED + body))["f"], backend="numpy")(X)


def test_a_helper_in_another_module_is_traced_and_watched(tmp_path, monkeypatch, backend):
    (tmp_path / "spring_forces.py").write_text(
        "from math import cos\nfrom numpy import zeros\nfrom scipy.special import erf\nfrom scipy.stats import norm\n"
        "STIFFNESS = 2.0\n"
        "def energy(x):\n"
        "    parts = zeros(3)\n"
        "    parts[0], parts[1], parts[2] = cos(x[0]), erf(x[1]), norm.logpdf(x[2], 1, 0.5)\n"
        "    return float(STIFFNESS * parts.sum())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "spring_forces", None)  # so that it is forgotten afterwards
    del sys.modules["spring_forces"]
    helpers = importlib.import_module("spring_forces")
    gradient = fad.grad(lambda x: helpers.energy(x), backend=backend)
    slopes = np.array([-np.sin(X[0]), 2 / np.sqrt(np.pi) * np.exp(-(X[1] ** 2)), 4 * (1 - X[2])])
    for helpers.STIFFNESS in (2.0, 7.0):
        np.testing.assert_allclose(gradient(X), helpers.STIFFNESS * slopes)
    assert gradient.cache_info().traces == 1


def test_a_masked_array_is_not_returned():
    with pytest.raises(fad.FadError, match="masked"):
        fad.grad(lambda x: (x[0], np.ma.masked_invalid(x)), has_aux=True, backend="numpy")(X)


def test_an_array_of_the_standard_library_that_the_function_makes_is_a_constant():
    def f(x):
        weights = array.array("d", [1, 2])
        y = x * weights
        weights[0] = 5
        return np.sum(y + x * weights)

    gradient = fad.grad(f)
    for _ in range(2):
        np.testing.assert_array_equal(gradient(np.ones(2)), [6, 4])
    product = fad.jit(lambda x: x * array.array("d", [1, 2]))
    assert [product(np.ones(2)).tolist() for _ in range(2)] == [[1, 2]] * 2
    assert product.cache_info().traces == 1


def _updated(target, other):
    target *= other
    return target


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
@pytest.mark.parametrize(
    "make", [lambda v: array.array("d", v), lambda v: memoryview(array.array("f", v)), collections.deque]
)
@pytest.mark.parametrize(
    "combine",
    [
        lambda x, s: x * s,
        lambda x, s: s * x,
        lambda x, s: s + x,
        lambda x, s: s @ x,
        lambda x, s: x[0] / s,
        lambda x, s: x * (x < s),
        lambda x, s: _updated(x * 1, s),
        lambda x, s: _updated(s, x),
    ],
)
def test_the_standard_librarys_sequences_are_operands(make, combine):
    data, x = make([1.0, 2, 4]), np.array([0.5, 3, 2])
    captured = lambda x: np.sum(combine(x, data) ** 2)
    passed = lambda x, data: np.sum(combine(x, data) ** 2)
    local = lambda x: np.sum(combine(x, make([1.0, 2, 4])) ** 2)
    calls = [(f, fad.grad(f, backend="numpy"), rest) for f, *rest in ([captured], [passed, data], [local])]
    for data[0] in (1.0, 7.0):
        for f, gradient, rest in calls:
            expected = [(f(x + step, *rest) - f(x - step, *rest)) / 2e-6 for step in 1e-6 * np.eye(3)]
            np.testing.assert_allclose(gradient(x, *rest), expected, 1e-6, 1e-6)

"""Conversions, casting rules and options: each line gives what the installed NumPy or SciPy gives, or raises as it does."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.linalg
from scipy.spatial import distance

import fad
from tests.support.against_numpy import check_against_numpy

# Otherwise NumPy itself could stand in for a function that fad fails to trace.
pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

SCOPE = {"np": np, "la": scipy.linalg, "distance": distance}


def lines(text):
    return [line for line in text.splitlines() if line]


def function_of(line, names):
    *statements, last = line.split("; ")
    scope = dict(SCOPE)
    exec(f"def function({names}):\n    " + "\n    ".join([*statements, f"return {last}"]), scope)
    return scope["function"]


def assert_same(actual, expected, case):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, case)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind), case
    assert actual.dtype == expected.dtype or (not expected.shape and expected.dtype.kind == "i"), case
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=case)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=case)


def check(line, names, cases, backend="numpy"):
    """One compiled function serves all cases, so a value that is refused also meets a trace made for one that is not."""
    function = function_of(line, names)
    compiled = fad.jit(function, backend=backend)
    for arguments in cases:
        case = f"{line} at {arguments!r}"
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = function(*arguments)
        except (OverflowError, TypeError, ValueError) as error:
            kind = next(k for k in (OverflowError, TypeError, ValueError) if isinstance(error, k))
            try:
                result = compiled(*arguments)
            except Exception as raised:
                assert isinstance(raised, kind), f"{case}: {raised!r}, where the plain call raises {error!r}"
            else:
                pytest.fail(f"{case} gives {result!r}, where the plain call raises {error!r}")
        else:
            assert_same(compiled(*arguments), expected, case)


CONVERSIONS = """
np.array([k, 1], t)
np.array([[k, k], [k, k]], t)
np.array((k, k + 0), dtype=t, ndmin=2)
np.asarray(k, t)
np.ascontiguousarray([k], t)
np.fromiter([k, 1], t)
t(k)
np.full(2, k, t)
np.full(2, [k, 1], t)
np.full_like(np.zeros(2, t), k)
y = np.zeros(2, t); y[0] = k; y
y = np.zeros(2, t); y[:] = k; y
y = np.zeros(2, t); y[:] = [k, 1]; y
y = np.zeros(2, t); y[[0]] = k; y
y = np.zeros(2, t); y[y == 0] = k; y
y = np.zeros(2, t); y.fill(k); y
y = np.zeros(2, t); y.flat[:] = [k, 1]; y
y = np.zeros(2, t); y += k; y
y = np.zeros(2, t); np.put(y, [0], [k]); y
y = np.zeros(2, t); np.putmask(y, y == 0, k); y
y = np.zeros(2, t); np.copyto(y, k); y
y = np.zeros((2, 2), t); np.fill_diagonal(y, k); y
np.ones(2, t) * k
np.ones(2, t) < k
np.maximum(np.ones(2, t), k)
np.clip(np.ones(2, t), k, None)
np.clip(np.ones(2, t), None, k)
np.insert(np.zeros(2, t), 1, k)
np.append(np.zeros(2, t), k)
np.pad(np.zeros(2, t), 1, constant_values=k)
np.max(np.zeros(2, t), initial=k)
np.sum(np.zeros(2, t), dtype=t, initial=k)
"""


@pytest.mark.parametrize("line", lines(CONVERSIONS))
def test_a_python_int_has_to_fit_where_it_has_to_in_numpy(line):
    check(line, "k, t", [(k, t) for t in (np.uint8, np.int8) for k in (3, -1, 200, 300)])


@pytest.mark.parametrize("line", ["np.array([k, 1], t)", "np.array(k, t)", "y = np.zeros(2, t); y[0] = k; y"])
def test_floats_and_numpys_scalars_fit_or_wrap_as_in_numpy(line):
    numbers = (2.5, -0.5, -1.5, 300.0, np.nan, np.inf, np.int64(3), np.int64(-1), np.int64(300))
    check(line, "k, t", itertools.product(numbers, (np.uint8, np.int8)))


def test_compiled_code_checks_the_range_on_every_call():
    check("np.array([k, 1], np.uint8)", "k", [(3,), (-1,), (255,), (256,)], "cpu")


RULES = """
x.astype(t, casting=rule)
np.add(x, x, dtype=t, casting=rule)
np.add(x, x, out=np.zeros(2, t), casting=rule)
np.einsum("i,i", x, x, dtype=t, casting=rule)
np.einsum("i,i->i", x, x, out=np.zeros(2, t), casting=rule)
np.concatenate([x, x], dtype=t, casting=rule)
np.stack([x, x], dtype=t, casting=rule)
np.hstack([x, x], dtype=t, casting=rule)
y = np.zeros(2, t); np.copyto(y, x, casting=rule); y
"""


@pytest.mark.parametrize("line", lines(RULES))
def test_casting_rules_are_numpys(line):
    arrays = (np.array([1.5, 2]), np.array([1, 2], np.int32))
    rules = ("no", "safe", "same_kind", "unsafe", "same_value", "never")
    check(line, "x, t, rule", itertools.product(arrays, (np.int32, np.float32, np.float64), rules))


def test_same_value_casts_check_the_values(backend):
    floats = [np.array([x, 1.0]) for x in (2, 2.5, -1, 300, np.nan, np.inf, 0.1, 2.0**63)]
    integers = [np.array([k, 1]) for k in (2, -1, 300, 2**24 + 1, 2**63 - 1)]
    cases = itertools.product(floats + integers, (np.uint8, np.int64, np.float32))
    check("x.astype(t, casting='same_value')", "x, t", cases, backend)


OPTIONS = """
np.einsum("i,i", x, x, dtype=int)
np.einsum("i->", x, dtype=np.float32)
np.einsum("i,i", x, x, optimize="fastest")
np.einsum("i,i", x, x, order="Z")
np.matmul(m, m, dtype=int)
np.dot(m, m, out=np.zeros((3, 3), np.float32))
np.clip(x, 0, 1, out=np.zeros(5, int))
np.concatenate([x, x], dtype=int)
np.sort(x, descending=True)
np.sort(m, axis=0, descending=False)
np.argsort(x, stable=True, descending=True)
np.argsort(m > 1, stable=True, descending=True)
y = x.copy(); y.sort(descending=True); y
np.sort(x, kind="fastest")
np.sort(x, kind="stable", stable=True)
np.sort(x, order="name")
np.partition(x, 4, kind="fastest")
np.argpartition(x, 4, kind="fastest")
np.isin(x, x, kind="fastest")
np.isin(x, x, kind="table")
np.pad(x, 1, "edge", constant_values=2)
np.pad(x, 1, end_values=2)
np.pad(x, 1, "linear_ramp", end_values=2)
np.pad(x, 1, "round")
np.take(x, [0], mode="round")
np.choose([0], [x[:1]], mode="round")
np.convolve(x, x, "round")
np.correlate(x, x, "round")
np.quantile(m, 0.5, method="round")
np.trim_zeros(x, "round")
np.reshape(m, 9, order="Z")
np.copy(m, order="Z")
np.zeros_like(x, device="gpu")
np.gradient(m, edge_order=3)
np.linalg.norm(m, "round")
np.linalg.eigh(m, "Z")
np.linalg.eigvalsh(m, "Z")
np.linalg.qr(m, "round")
np.sum(x, speed=2)
x.sum(speed=2)
np.exp(x, speed=2)
np.add.reduce(x, speed=2)
np.add.outer(x, x, speed=2)
la.solve(m, m, assume_a="round")
la.svd(m, lapack_driver="round")
la.eigh(m, driver="round")
la.qr(m, mode="round")
distance.cdist(m, m, "round")
distance.cdist(m, m, speed=2)
distance.cdist(x[:4].reshape(2, 2), m[:, :2], "chebyshev")
distance.cdist(x[:4].reshape(2, 2), m[:, :2], "minkowski", p=np.inf)
distance.cdist(x[:4].reshape(2, 2), m[:, :2], "cityblock")
distance.pdist(x[:4].reshape(2, 2), "chebyshev")
la.lstsq(m[:, :2], m[0])[:3]
la.lstsq(m[:, :2], m)[:3]
la.lstsq(m[:, :2] * [1, 0], m[0])[:3]
la.lstsq(m[:, :2] * [1, 0], m)[:3]
la.lstsq(m[:2], m[0, :2])[:3]
la.lstsq(m, m[0])[:3]
la.lstsq(m, m)[:3]
la.solve(m[:1, :1], m[0])
la.solve(m[:1, :1], m)
la.solve(m[:1, :1], m[0, :1])
la.solve(m[0, 0], m[0, 1])
la.solve(-m[:1, :1], m[0, :1], assume_a="pos")
la.solve(0 * m[:1, :1], m[0, :1])
"""
MATRIX = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 5]])


@pytest.mark.parametrize("line", lines(OPTIONS))
def test_no_option_is_ignored(line):
    check(line, "x, m", [(np.array([2, np.nan, -1, 2, 0.5]), MATRIX)])


FACTORISATIONS = """
la.inv(m)
la.det(m)
la.solve(m, m[0])
la.solve(m[:1, :1], m[0, :1])
la.solve_triangular(m, m[0])
la.cholesky(m)
la.cho_solve((m, False), m[0])
la.lu_factor(m)[0]
la.eigvalsh(m)
la.svdvals(m)
la.qr(m)[1]
la.pinv(m)
la.lstsq(m, m[0])[0]
la.expm(m // 4)
la.norm(m)
"""


@pytest.mark.parametrize("line", lines(FACTORISATIONS))
def test_integers_get_the_precision_that_scipy_gives_them(line):
    check(line, "m", [(MATRIX.astype(dtype),) for dtype in (np.int8, np.uint16, np.int32)])


def test_python_numbers_joined_without_an_axis(backend):
    def function(x, n):
        weak = np.concatenate([x, 0.1], axis=None), np.concatenate([2, n], axis=None), np.union1d(x, 0.1)
        return weak, np.append(x, 0.1), np.append(n, 300)

    check_against_numpy(function, backend, np.float32([1, 2]), np.int8([3, 4]))

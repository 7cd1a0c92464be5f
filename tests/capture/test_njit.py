"""Functions under numba.njit that a traced function calls give what numba gives."""

import random

import numba
import numpy as np
import pytest

import fad
from tests.support.cells import X, cell


@numba.njit
def arithmetic(x, y):
    a, b = x[0], y[1]
    return a + b, a - b, a * b, a / b, a * 3, a + 0.1, a**2, x * 3, x + 0.1, x + y


@pytest.mark.parametrize(
    "dtypes", [("u1", "u1"), ("i1", "u1"), ("i4", "i4"), ("f4", "f4"), ("f4", "i2"), ("?", "?"), ("f8", "i8")]
)
def test_operators_promote_as_in_numba(dtypes):
    x, y = (np.array([120.3, 100.7]).astype(dtype) for dtype in dtypes)
    called = lambda x, y: [np.asarray(result) for result in arithmetic(x, y)]
    for found, expected in zip(fad.jit(called, backend="numpy")(x, y), called(x, y), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-15)
        assert found.dtype == expected.dtype or expected.dtype == np.uint64  # beyond a traced Python int


def test_a_sum_that_starts_from_a_python_float_is_in_float64(backend):
    @numba.njit
    def total(x):
        s = 0.0
        for v in x:
            s += v
        return s

    value, slope = fad.value_and_grad(total, backend=backend)(np.array([1e8, 1, -1e8], np.float32))
    assert value == 1 and slope.tolist() == [1, 1, 1]


# ---- numba keeps the values that globals had when it compiled

FREEZING = """
import numba
K, W = 2.0, np.array([1.0, 2, 3])
settings = types.ModuleType("settings"); settings.k = 1.0
@numba.njit
def inner(x): return K * x[0] + settings.k * W[1] * x[1]
f = lambda x: inner(x)
"""


def test_a_global_that_was_rebound_has_the_value_that_numba_kept():
    world = cell(FREEZING)
    world["f"](X)
    cell("K, W = 5.0, np.zeros(3)", world)
    compiled = fad.value_and_grad(world["f"], backend="numpy")
    value, slope = compiled(X)
    assert value == pytest.approx(world["f"](X)) and slope.tolist() == [2, 2, 0]
    cell("inner.recompile()", world)
    assert compiled(X)[1].tolist() == [5, 0, 0]


def test_globals_follow_changes_until_numba_compiles():
    world = cell(FREEZING)
    slope = fad.grad(world["f"], backend="numpy")
    assert slope(X).tolist() == [2, 2, 0]
    cell("K = 5.0; W[1] = 7; settings.k = 2.0", world)
    assert slope(X).tolist() == [5, 14, 0] and slope.cache_info().traces == 1
    world["f"](X)
    assert slope(X).tolist() == [5, 14, 0]
    cell("K = 6.0; W[1] = 8; settings.k = 3.0", world)
    assert slope(X).tolist() == [5, 14, 0]


@pytest.mark.parametrize("change", ["W[1] = 7", "settings.k = 2.0"])
def test_a_change_that_numba_has_no_record_of_is_refused(change):
    world = cell(FREEZING)
    world["f"](X)
    cell(change, world)
    with pytest.raises(fad.UnsupportedError, match="since numba compiled it"):
        fad.grad(world["f"], backend="numpy")(X)


def test_a_cell_and_a_vectorized_function_are_frozen_too():
    k = 2.0
    scaled, each = numba.njit(lambda v: k * v), numba.vectorize(["f8(f8)"])(lambda v: k * v)
    scaled(1.0)
    k = 3.0
    assert fad.grad(lambda v: scaled(v) + each(v), backend="numpy")(1.0) == 4


def test_numba_s_code_draws_from_numba_s_own_generators():
    @numba.njit
    def seed():
        np.random.seed(3)
        random.seed(4)

    @numba.njit
    def sampled(scale):
        total = 0.0
        for _ in range(40):
            total += np.random.normal(0.0, scale) ** 2 + scale**2 * random.random()
        return total

    seed()
    wanted = [sampled(2.0), sampled(3.0)]
    states = np.random.get_state()[1].tolist(), random.getstate()
    g = fad.value_and_grad(sampled, backend="numpy")
    with pytest.warns(fad.PerformanceWarning, match="every call"):
        fad.jit(seed, backend="numpy")()
        found = [g(2.0), g(3.0)]
    np.testing.assert_allclose(found, [(y, 2 * y / x) for x, y in zip((2, 3), wanted, strict=True)])
    assert states == (np.random.get_state()[1].tolist(), random.getstate())

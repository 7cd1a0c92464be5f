"""Functions under numba.njit that a traced function calls give what numba gives."""

import numba
import numpy as np
import pytest

import fad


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

"""Every row of the operator table: values against NumPy, derivatives against finite differences."""

import numpy as np
import pytest

import fad
from fad.tape.checker import check
from tests.support.operators.table import ROWS

pytestmark = pytest.mark.usefixtures("guard_bytes")
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


def difference(function, arguments, directions, step=1e-6):
    """The derivative along `directions`, by central differences."""
    ahead, behind = (
        function(*(x + s * d for x, d in zip(arguments, directions, strict=True))) for s in (step, -step)
    )
    return (np.asarray(ahead, float) - np.asarray(behind, float)) / (2 * step)


def directions_for(arguments, seed=1):
    random = np.random.default_rng(seed)
    return [random.normal(size=x.shape) for x in arguments]


def projected(row, arguments):
    """The row's function as a scalar: its result weighted by fixed random numbers."""
    weights = np.random.default_rng(2).normal(size=np.shape(row.function(*arguments)))
    return lambda *args: np.sum(row.function(*args) * weights)


def assert_close(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(
        actual, expected, rtol=tolerance, atol=tolerance * max(1, np.max(np.abs(expected), initial=0))
    )


@each_row
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)], ids=["float64", "float32"]
)
def test_values_match_numpy(row, dtype, tolerance, backend):
    arguments = row.arguments(dtype)
    expected = row.function(*arguments)
    actual = fad.jit(row.function, backend=backend)(*arguments)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, tolerance)


@each_row
def test_gradients_match_differences(row, backend):
    arguments = row.arguments()
    loss, directions = projected(row, arguments), directions_for(arguments)
    value, gradients = fad.value_and_grad(loss, tuple(range(len(arguments))), backend=backend)(*arguments)
    assert_close(value, loss(*arguments), 1e-11)
    assert [g.shape for g in gradients] == [x.shape for x in arguments]
    slope = sum(np.sum(g * d) for g, d in zip(gradients, directions, strict=True))
    assert_close(slope, difference(loss, arguments, directions), 1e-6)


@each_row
def test_forward_mode_second_order_and_batches(row, backend):
    """One program for all three, since compiling is what takes the time."""
    arguments = row.arguments()
    loss, directions = projected(row, arguments), directions_for(arguments)
    gradient = fad.grad(loss, tuple(range(len(arguments))), backend="numpy")
    lanes = [np.stack(pair) for pair in zip(arguments, row.arguments(seed=1), strict=True)]

    def everything(arguments, directions, lanes):
        slope = fad.jvp(row.function, arguments, directions)[1]
        return slope, fad.jvp(gradient, arguments, directions)[1], fad.vmap(row.function)(*lanes)

    compiled = fad.jit(everything, backend=backend)
    slope, curvatures, batched = compiled(arguments, directions, lanes)
    check(compiled._variants[0].job.tape)
    assert_close(slope, difference(row.function, arguments, directions), 1e-6)
    for k, curvature in enumerate(curvatures):
        assert_close(
            curvature, difference(lambda *args, k=k: gradient(*args)[k], arguments, directions), 1e-6
        )
    assert_close(batched, np.stack([row.function(*lane) for lane in zip(*lanes, strict=True)]), 1e-11)

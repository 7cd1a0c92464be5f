"""The warning about a NumPy scalar that turns float32 work into float64."""

import math
import warnings

import numpy as np
import pytest

import fad

X = np.random.default_rng(0).normal(size=(128, 64)).astype(np.float32)
SCALE = np.sqrt(64)


def warnings_of(function, *calls):
    with warnings.catch_warnings(record=True, action="always") as given:
        for arguments in calls:
            function(*arguments)
    return [warning for warning in given if warning.category is fad.PerformanceWarning]


def attention(x):
    scores = x @ x.T
    scores = scores / np.sqrt(64)
    return np.tanh(scores).sum()


@pytest.mark.parametrize("transform", [fad.jit, fad.grad])
def test_it_names_the_line_once(transform, backend):
    (warning,) = warnings_of(transform(attention, backend=backend), [X], [X], [X[:100]])
    assert (warning.filename, warning.lineno) == (__file__, attention.__code__.co_firstlineno + 2)
    assert "float32 array into float64" in str(warning.message)


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
def test_the_result_is_still_numpys():
    result = fad.jit(attention)(X)
    assert result.dtype == np.float64 and np.isclose(result, attention(X))


COSTLY = {
    "captured": lambda x: np.tanh(x / SCALE).sum(),
    "integer": lambda x: np.tanh(x / np.int64(8)).sum(),
    "without axes": lambda x: np.tanh(np.array(0.5) * x).sum(),
    "gelu": lambda x: (x * np.tanh(np.sqrt(2 / np.pi) * x)).sum(),
    "where": lambda x: np.exp(np.where(x > 0, x, np.float64(-9))).sum(),
    "product": lambda x: (x / SCALE @ x[0]).sum(),
    "loop": lambda x: fad.fori_loop(0, 3, lambda i, total: total + np.tanh((x + x[i]) / SCALE).sum(), 0.0),
    "vmap": lambda x: fad.vmap(lambda row: np.tanh(row / SCALE).sum())(x).sum(),
}
HARMLESS = {
    "Python float": lambda x: np.tanh(x / math.sqrt(64)).sum(),
    "float32 scalar": lambda x: np.tanh(x / np.float32(8)).sum(),
    "astype": lambda x: np.tanh(x.astype(np.float64) / SCALE).sum(),
    "dtype": lambda x: np.tanh(np.divide(x, SCALE, dtype=np.float64)).sum(),
    "cast back": lambda x: np.tanh((x / SCALE).astype(np.float32)).sum(),
    "in place": lambda x: np.tanh((x * 2).__itruediv__(SCALE)).sum(),
    "small": lambda x: np.tanh(x[0] / SCALE).sum(),
    "loss": lambda x: np.tanh(x).sum() / SCALE,
    "compared": lambda x: np.tanh(x * (x > SCALE)).sum(),
    "float64 data": lambda x: np.tanh(x * np.arange(64.0)).sum(),
}


@pytest.mark.parametrize("transform", [fad.jit, fad.grad])
@pytest.mark.parametrize("name", [*COSTLY, *HARMLESS])
def test_it_is_given_only_where_the_wider_dtype_costs(name, transform):
    function = transform((COSTLY | HARMLESS)[name], backend="numpy")
    assert len(warnings_of(function, [X])) == (name in COSTLY)


def test_float32_data_may_meet_a_float64_parameter():
    assert not warnings_of(fad.grad(lambda p: np.tanh(p[0] * X + p[1]).sum(), backend="numpy"), [np.ones(2)])

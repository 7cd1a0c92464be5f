"""The operator table with sizes at run time, and NaN in all slack."""

import os

import numpy as np
import pytest

import fad
from tests.ops.test_operators import assert_close, difference, directions_for, projected
from tests.support.operators.table import ROWS

SLACK = 6
IS_EXHAUSTIVE = bool(os.environ.get("FAD_EXHAUSTIVE"))


def with_slack(x, length):
    return (
        x if not x.shape else np.pad(x, [(0, SLACK * (n == length)) for n in x.shape], constant_values=np.nan)
    )


def on_prefixes(function, shapes, length):
    """A function of padded arguments. A mask tells it the length of every axis that has this one."""

    def padded(flags, *arguments):
        n = len(np.flatnonzero(flags))
        keys = (tuple(slice(n if m == length else None) for m in shape) for shape in shapes)
        return function(*(x[key] if key else x for x, key in zip(arguments, keys, strict=True)))

    return padded


def cases(backend):
    """Each row with each length of its arguments. Unless the run is exhaustive, a sample."""
    found = [(row, n) for row in ROWS for n in sorted({n for shape in row.shapes for n in shape} - {0, 1})]
    sample = found if IS_EXHAUSTIVE else found[:: 12 if backend == "numpy" else 90]
    return [pytest.param(row, n, backend, id=f"{row.name}-{n}-{backend}") for row, n in sample]


@pytest.mark.usefixtures("guard_bytes")
@pytest.mark.parametrize(("row", "length", "where"), cases("numpy") + cases("cpu"))
def test_values_and_gradients_never_read_slack(row, length, where):
    arguments, flags = row.arguments(), np.arange(length + SLACK) < length
    loss, directions = projected(row, arguments), directions_for(arguments)
    weights = np.random.default_rng(2).normal(size=np.shape(row.function(*arguments)))
    function = on_prefixes(row.function, row.shapes, length)

    def weighted(flags, *padded):
        result = function(flags, *padded)
        return np.sum(result * weights[tuple(slice(n) for n in np.shape(result))]), result

    compiled = fad.grad(weighted, tuple(range(1, len(arguments) + 1)), has_aux=True, backend=where)
    gradients, result = compiled(flags, *(with_slack(x, length) for x in arguments))
    assert_close(result, row.function(*arguments), 1e-11)
    slope = sum(
        np.sum(g * np.nan_to_num(with_slack(d, length))) for g, d in zip(gradients, directions, strict=True)
    )
    assert_close(slope, difference(loss, arguments, directions), 1e-6)

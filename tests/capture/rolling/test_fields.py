"""The programs from twenty fields, at small sizes, against Python's values and central differences."""

import numpy as np
import pytest

import fad
from bench.workloads.fields import PROGRAMS
from tests.support.cuda import case

ALWAYS = {"truss", "roads", "neuron", "warehouse", "folding"}


@pytest.mark.parametrize("name", [case(name, always=name in ALWAYS) for name in PROGRAMS])
def test_value_and_gradient(name):
    f, x, *data = PROGRAMS[name](0.25)
    direction, step = np.random.default_rng(1).normal(size=x.shape), 1e-7
    value, gradient = fad.value_and_grad(f)(x, *data)
    np.testing.assert_allclose(value, f(x, *data), 1e-9)
    slope = (f(x + step * direction, *data) - f(x - step * direction, *data)) / (2 * step)
    np.testing.assert_allclose(np.sum(gradient * direction), slope, 1e-4)

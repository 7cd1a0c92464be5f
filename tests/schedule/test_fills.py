"""A new array is not filled if loops overwrite all of it. The guards leave NaNs in what nothing wrote."""

import numpy as np
import pytest

import fad
from tests.support.cells import cell

pytestmark = pytest.mark.usefixtures("guard_bytes")


@pytest.mark.parametrize(
    ("step", "is_filled"),
    [
        ("y[2 * i] = x[i]; y[2 * i + 1] = t", False),
        ("y[79 - i] = x[i]; y[i] = t", False),
        ("y[2 * i : 2 * i + 2] = t", False),
        ("y[2 * i] = t", True),
        ("y[i] = t; y[i + 39] = t", True),
        ("y[i] = t; y[i + 40] += t", True),
        ("y[i] = t; y[i + 40] = y[79 - i]", True),
        ("y[i] = t\n                if t > 1: y[i + 40] = t", True),
    ],
)
def test_the_fill_stays_only_if_it_shows(step, is_filled):
    f = cell(f"""
        def f(x):
            y, t = np.full(80, 7.5), 0.0
            for i in range(40):
                t = np.sin(t) + x[i] * (t < 5)
                if t > 9: t = 0.0
                {step}
            return y
        """)["f"]
    g, x = fad.jit(f), np.random.default_rng(0).normal(size=40)
    np.testing.assert_allclose(g(x), f(x))
    assert any("= 7.5" in kernel.text for kernel in fad.explain(g, x).kernels) == is_filled

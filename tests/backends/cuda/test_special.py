"""A GPU has the Bessel functions that libdevice has, and refuses SciPy's other compiled functions by name."""

import numpy as np
import pytest
from scipy import special, stats

import fad
from fad.backends.cuda import codegen, toolkit
from tests.support.cuda import needs_extra, program_of
from tests.support.cuda import simulator as simulator

X = np.linspace(0.2, 9, 40)


def bessel(x):
    return np.sum(special.j1(x) + special.y0(x) + special.jv(0, x) + special.yv(2, x) + special.yn(1, x))


@pytest.mark.usefixtures("simulator")
def test_whole_orders_run():
    slopes = special.jvp(1, X) + special.jvp(0, X) + sum(special.yvp(n, X) for n in range(3))
    np.testing.assert_allclose(fad.grad(bessel, backend="cuda")(X), slopes, 1e-12, 1e-14)


@needs_extra
def test_whole_orders_compile():
    program = program_of(fad.grad(bessel), X)
    assert ".entry" in toolkit.to_ptx(codegen.generate(program, codegen.entries(program)), (8, 0))


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: special.kv(2, x), "special.kv,"),
        (lambda x: special.jv(0.5, x), "special.jv of an order that is not a whole constant"),
        (lambda x: special.jv(1, 1j * x), "special.jv of complex numbers"),
        (lambda x: stats.gamma.cdf(x, 2), "special.gammainc,"),
    ],
)
def test_the_rest_is_refused_at_the_users_line(function, message):
    with pytest.raises(fad.UnsupportedError, match=message) as caught:
        fad.jit(function, backend="cuda")(X)
    assert caught.value.source[:2] == (__file__, function.__code__.co_firstlineno)

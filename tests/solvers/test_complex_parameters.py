"""Solvers whose functions read complex parameters, against closed forms."""

import numpy as np
import pytest
from scipy import integrate, linalg, optimize

import fad
from tests.support.complex import assert_close, difference, draw, like

RANDOM = np.random.default_rng(0)
Y, W = draw(RANDOM, 2, 2)


def evolved(h, method="RK45"):
    slope = lambda t, y, h: -1j * h @ y
    return integrate.solve_ivp(slope, (0, 0.5), Y, method, args=(h,), rtol=1e-8, atol=1e-10).y[:, -1]


def driven(c):
    slope = lambda t, y: np.mean(c * np.exp(1j * t)).real * y
    return integrate.solve_ivp(slope, (0, 1), [1.0], rtol=1e-8, atol=1e-10).y[0, -1]


integral = lambda c: np.mean(c * (np.exp(1j) - 1) / 1j).real
zero = lambda c: -(c[0] * (1 + 2j)).real / abs(c[1]) ** 2
line = lambda c: lambda x: (c[0] * (1 + 2j) + x * c[1] * c[1].conj()).real
CASES = {
    "state": (
        lambda h: np.vdot(W, evolved(h)).real,
        lambda h: np.vdot(W, linalg.expm(-0.5j * h) @ Y).real,
        (2, 2),
    ),
    "stiff": (lambda h: evolved(h, "BDF")[0].imag, lambda h: (linalg.expm(-0.5j * h) @ Y)[0].imag, (2, 2)),
    "many parameters": (driven, lambda c: np.exp(integral(c)), (200,)),
    "quad": (lambda c: integrate.quad(lambda t: np.mean(c * np.exp(1j * t)).real, 0, 1)[0], integral, (2,)),
    "brentq": (lambda c: optimize.brentq(line(c), -1e3, 1e3), zero, (2,)),
    "fsolve": (lambda c: optimize.fsolve(line(c), [0.0])[0], zero, (2,)),
}


@pytest.mark.parametrize(("solved", "closed", "shape"), CASES.values(), ids=CASES)
def test_both_parts_of_a_parameter_have_derivatives(solved, closed, shape):
    c = draw(np.random.default_rng(1), *shape)
    (direction,) = like(np.random.default_rng(2), [c])
    both = lambda c: [np.vdot(fad.grad(solved)(c), direction).real, fad.jvp(solved, (c,), (direction,))[1]]
    assert_close(fad.jit(both, backend="numpy")(c), difference(closed, [c], [direction]) * 2, 1e-5)

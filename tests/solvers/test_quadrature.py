"""Integrals, differentiated by Leibniz's rule."""

import math

import numpy as np
import pytest
from scipy import integrate
from scipy.special import erf

import fad
from tests.solvers.checks import COMPOSITIONS, check_composed, check_first, some

bell = lambda p: np.sqrt(np.pi / p[0]) / 2
FAR = np.inf

# Each is a function and its closed form.
INTEGRALS = {
    "finite": (
        lambda p: integrate.quad(lambda t: math.exp(-p[0] * t * t), 0, p[1])[0],
        lambda p: bell(p) * erf(np.sqrt(p[0]) * p[1]),
    ),
    "infinite": (
        lambda p: integrate.quad(lambda t, a: np.exp(-a * t * t), p[1], np.inf, p[0])[0],
        lambda p: bell(p) * (1 - erf(np.sqrt(p[0]) * p[1])),
    ),
    "the whole line, backwards": (
        lambda p: integrate.quad(lambda t: np.exp(-p[0] * (t - p[1]) ** 2), FAR, -FAR)[0],
        lambda p: -2 * bell(p),
    ),
    "a jump at a point": (
        lambda p: integrate.quad(lambda t: p[0] if t < p[1] else t, 0, 2, points=[p[1]])[0],
        lambda p: p[0] * p[1] + 2 - p[1] ** 2 / 2,
    ),
    "a kink": (
        lambda p: integrate.quad(lambda t: np.where(t < p[1], p[1], t), 0, p[0])[0],
        lambda p: (p[0] ** 2 + p[1] ** 2) / 2,
    ),
    "many kinks": (
        lambda p: integrate.quad(lambda t: np.maximum(t, p[1] * np.array([1, 1.3, 1.7])).sum(), 0, 2)[0],
        lambda p: 6 + p[1] ** 2 * (1 + 1.3**2 + 1.7**2) / 2,
    ),
    "singular": (
        lambda p: integrate.quad(lambda t: (1 - t) ** (p[1] - 1.5), 0, 1)[0],
        lambda p: 1 / (p[1] - 0.5),
    ),
    "flat but for its derivative": (
        lambda p: integrate.quad(lambda t: 1 + (p[0] - 2) * np.cos(90 * t), 0, 1)[0],
        lambda p: 1 + (p[0] - 2) * np.sin(90) / 90,
    ),
    "no width": (
        lambda p: integrate.quad(lambda t: p[1] * t, 2, p[0])[0],
        lambda p: p[1] * (p[0] ** 2 - 4) / 2,
    ),
    "a weight": (
        lambda p: integrate.quad(lambda t: np.exp(-p[0] * t), 0, np.inf, weight="cos", wvar=3)[0],
        lambda p: p[0] / (p[0] ** 2 + 9),
    ),
    "in full": (
        lambda p: integrate.quad(lambda t: p[0] * t, 0, p[1], full_output=1)[0],
        lambda p: p[0] * p[1] ** 2 / 2,
    ),
    "complex": (
        lambda p: integrate.quad(lambda t: np.exp(1j * p[0] * t), 0, p[1], complex_func=True)[0].imag,
        lambda p: (1 - np.cos(p[0] * p[1])) / p[0],
    ),
    "quad_vec": (
        lambda p: integrate.quad_vec(lambda t: np.exp(-np.outer(p, [1, 2]) * t), 0, np.inf)[0].sum(),
        lambda p: np.sum(1.5 / p),
    ),
    "dblquad": (
        lambda p: integrate.dblquad(lambda y, x, a: a * x * y * y, 0, p[1], 0, lambda x: p[0] * x, (3,))[0],
        lambda p: p[0] ** 3 * p[1] ** 5 / 5,
    ),
    "tplquad": (
        lambda p: integrate.tplquad(lambda z, y, x: z, 0, p[1], 0, lambda x: x, 0, lambda x, y: p[0] * y)[0],
        lambda p: p[0] ** 2 * p[1] ** 4 / 24,
    ),
    "fixed_quad": (
        lambda p: integrate.fixed_quad(lambda t: p[0] * t**3, 0, p[1], n=3)[0],
        lambda p: p[0] * p[1] ** 4 / 4,
    ),
}
SLOW = ("dblquad", "tplquad", "singular", "a kink", "many kinks")


@pytest.mark.parametrize(
    "name", some(INTEGRALS, ["finite", "infinite", "a jump at a point", "quad_vec", "fixed_quad"])
)
def test_value_and_gradient(name):
    check_first(*INTEGRALS[name], [2, 0.8], 1e-7, "cpu" if name in SLOW else "numpy")


@pytest.mark.parametrize("how", some(COMPOSITIONS, ["reverse over forward"]))
def test_compositions(how):
    check_composed(*INTEGRALS["finite"], [2, 0.8], how, backend="numpy")


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", COMPOSITIONS)
@pytest.mark.parametrize("name", ["infinite", "a jump at a point", "quad_vec", "dblquad"])
def test_compositions_of_other_integrals(name, how):
    check_composed(*INTEGRALS[name], [2, 0.8], how)


@pytest.mark.exhaustive
def test_one_for_each_of_many_points():
    ends = np.linspace(0.1, 3, 500)
    f = lambda p: np.sum(
        fad.vmap(lambda end: integrate.quad(lambda t: math.exp(-p[0] * t * t), 0, end)[0])(ends)
    )
    check_first(f, lambda p: np.sum(bell(p) * erf(np.sqrt(p[0]) * ends)), [2])


def test_a_divergent_integral_is_reported():
    g = fad.value_and_grad(lambda p: integrate.quad(lambda t: p / t, 0, 1)[0])
    with pytest.warns(integrate.IntegrationWarning) as expected:
        value = integrate.quad(lambda t: 2 / t, 0, 1)[0]
    with (
        pytest.warns(fad.GradientWarning, match="not converged"),
        pytest.warns(integrate.IntegrationWarning) as found,
    ):
        assert g(2.0)[0] == pytest.approx(value)
    assert (str(found[0].message), found[0].filename) == (str(expected[0].message), __file__)


@pytest.mark.parametrize("f", [lambda t, p: 1.0 if t < p else 0.0, lambda t, p: t % p])
def test_a_moving_jump_is_warned_of(f):
    g = fad.grad(lambda p: integrate.quad(f, 0, 1, p)[0])
    with pytest.warns(fad.GradientWarning, match="jumps"):
        g(0.7)


def test_bad_arguments():
    with pytest.raises(ValueError, match="Infinity inputs"):
        fad.jit(lambda p: integrate.quad(np.exp, -np.inf, p, points=[0]))(1.0)
    with pytest.raises(fad.UnsupportedError, match="by its limits"):
        fad.grad(lambda p: integrate.quad(np.exp, 0, p, weight="sin", wvar=1)[0])(1.0)

"""Jumps, kinks, pulses and writes, where a solver's rule is right or says that it is not."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize

import fad
from tests.solvers.checks import check_first, differences, some

LEVELS, EDGES, DOSES = np.sin(np.arange(30.0)), np.linspace(0, 10, 21), np.arange(0.25, 200, 2)


def dosed(t, lag):
    rate = 0.0
    for time in DOSES:
        if t > time + lag:
            rate += math.exp(time - t)
    return rate


FORCINGS = {
    "in a loop": dosed,
    "a search": lambda t, lag: LEVELS[np.searchsorted(EDGES, t + lag)],
    "an index": lambda t, lag: LEVELS[np.array(t + lag).astype(int)],
    "a rounded number": lambda t, lag: 1.0 if np.floor(t + lag) < 1 else 0.0,
    "the largest": lambda t, lag: LEVELS[np.argmax(np.array([t, 1 - lag]))],
}


@pytest.mark.parametrize("name", FORCINGS)
def test_a_jump_that_moves_is_found_behind_loops_and_indices(name):
    g = fad.grad(lambda lag: integrate.quad(FORCINGS[name], 0, 1, lag, epsabs=1e-2, epsrel=1e-2)[0])
    with pytest.warns(fad.GradientWarning, match="jumps"):
        g(0.3)


@pytest.mark.exhaustive
def test_fixed_jumps_in_a_loop_need_no_warning():
    def f(p):
        def rate(t):
            total = 0.0
            for time in DOSES:
                if t > time and total > -p[1]:
                    total += p[0]
            return total

        return integrate.quad(rate, 0, 3, limit=200)[0]

    check_first(f, lambda p: 3.5 * p[0], [2, 1])


@pytest.mark.exhaustive
def test_the_second_derivative_over_a_kink_is_warned_of():
    f = lambda p: integrate.solve_ivp(lambda t, y: t - p if t > p else 0.0, (0, 2), [0.0]).y[0, -1]
    with pytest.warns(fad.GradientWarning, match="jumps"):
        fad.grad(fad.grad(f))(0.7)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: optimize.minimize_scalar(lambda x: (x - p) ** 2 + 2 * abs(x - 0.1)).x,
        lambda p: optimize.brentq(lambda x: x - 0.3 + (1 if x > p else -1), -1, 2),
        lambda p: fad.custom_root(lambda x: x * x - p, 3.0, lambda f, x: x - f(x) / 6),
    ],
)
def test_a_solution_that_is_no_root_is_warned_of(f):
    with pytest.warns(fad.GradientWarning, match="far from zero"):
        fad.grad(f, backend="numpy")(0.5)


def test_newton_of_coupled_elements():
    def f(p):
        equations = lambda x: 3 * x + x.mean() - p[0] * np.array([1, 2, 6])
        return optimize.newton(equations, np.ones(3), lambda x: 3 + 0 * x, tol=1e-12)[0]

    check_first(f, lambda p: p[0] / 12, [0.5], backend="numpy")


def turning(p):
    end = optimize.brentq(lambda x: p[1] * x * x - p[0], 0, 5, xtol=1e-11) * (1 + 1e-13)
    return integrate.quad(lambda x: np.sqrt(p[0] - p[1] * x * x), -end, end)[0]


ENDS = {
    "a jump": (
        lambda p: integrate.quad(lambda x: x * x if x < p[0] else 0.0, 0, p[0])[0],
        lambda p: p[0] ** 3 / 3,
    ),
    "0 / 0": (
        lambda p: integrate.quad(lambda x: np.sin(2 * x) / np.sin(x), p[0] - 1.3, p[1])[0],
        lambda p: 2 * (np.sin(p[1]) - np.sin(p[0] - 1.3)),
    ),
    "a point outside": (
        lambda p: integrate.quad(lambda x: math.sqrt(p[1] - x) ** 2, 0, p[1], points=[p[0]])[0],
        lambda p: p[1] ** 2 / 2,
    ),
    "turning points": (turning, lambda p: np.pi / 2 * p[0] / np.sqrt(p[1])),
}


@pytest.mark.parametrize("name", some(ENDS, ["a jump", "0 / 0", "a point outside"]))
def test_a_limit_moves_with_the_integrand_inside_it(name):
    check_first(*ENDS[name], [1.3, 0.7], 1e-5, "cpu" if name == "turning points" else "numpy")


def test_the_derivative_meets_each_pulse_that_the_value_meets():
    def f(p, start):
        slope = lambda t, y: (p if start < t < start + 1 else 0.0) - 0.1 * y
        return integrate.solve_ivp(slope, (0, 24), [0.0], rtol=1e-6, atol=1e-9).y[0, -1]

    g = fad.value_and_grad(f)
    values, slopes = np.transpose([g(2.0, start) for start in np.linspace(1, 22, 60)])
    assert np.count_nonzero(values) > 5
    np.testing.assert_allclose(2 * slopes[values > 0], values[values > 0], rtol=1e-2)


@pytest.mark.exhaustive
def test_odeint_meets_a_pulse_as_long_as_the_gap_between_its_times():
    def f(p, start):
        slope = lambda y, t: p if start < t < start + 0.5 else 0.0
        return integrate.odeint(slope, 0.0, np.linspace(0, 24, 49))[-1, 0]

    g = fad.value_and_grad(f)
    np.testing.assert_allclose(
        [g(2.0, start) for start in np.linspace(1, 22, 30)], [[1, 0.5]] * 30, rtol=1e-4
    )


def rod(t, u, p):
    u[0] = p[1]
    slopes = np.zeros(5)
    slopes[1:-1] = p[0] * np.diff(u, 2)
    return slopes


@pytest.mark.parametrize("solver", some(["solve_ivp", "odeint"], ["solve_ivp"]))
def test_a_boundary_that_is_pinned_in_place(solver):
    def f(p):
        if solver == "odeint":
            return integrate.odeint(
                rod, np.zeros(5), [0, 0.5, 1], (p,), tfirst=True, rtol=1e-11, atol=1e-11
            ).sum()
        return integrate.solve_ivp(rod, (0, 1), np.zeros(5), args=(p,), rtol=1e-8, atol=1e-10).y[:, -1].sum()

    p = np.array([0.4, 2])
    value, gradient = fad.value_and_grad(f, backend="cpu" if solver == "odeint" else "numpy")(p)
    np.testing.assert_allclose([value, *gradient], [f(p), *differences(f, p, 1e-4)], rtol=1e-5)


def test_a_clamp_that_moves_the_solution_is_refused():
    def clamped(t, y):
        y[y < 0] = 0
        return -np.ones(1)

    g = fad.jit(lambda y0: integrate.solve_ivp(clamped, (0, 1), y0, max_step=0.1).y[0, -1], backend="numpy")
    assert g(np.array([3.0])) == pytest.approx(2)
    with pytest.raises(fad.UnsupportedError, match="changes its state in place"):
        g(np.array([0.5]))

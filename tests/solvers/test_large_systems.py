"""Systems of many states, whose Jacobians are bands once their rows are ordered."""

import numpy as np
import pytest
from scipy import integrate, linalg, sparse

import fad
from fad.solvers.ode.matrices import Band, Dense, Spectrum
from fad.solvers.patterns import Pattern
from fad.trace.lifting import atom, wrap
from tests.solvers.checks import some


def ring(u, p):
    """Diffusion and a drift, so that the Jacobian is not symmetric."""
    return p[0] * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + p[1] * (np.roll(u, 1) - u)


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("is_band", [False, True])
def test_newtons_matrices(is_band, is_transposed):
    random, n, h = np.random.default_rng(0), 9, 0.3
    jacobian = np.array([ring(x, [3, 2]) for x in np.eye(n)]) * random.uniform(0.5, 1, (n, n))
    mixing, states = np.array([[3.0, 1, 0], [-2, 3, 1], [1, 0, 4]]), random.normal(size=(3, 2, n))
    matrices, spectrum = (
        Band.of(Pattern(*np.nonzero(jacobian)), n) if is_band else Dense(n),
        Spectrum.of(mixing),
    )
    assert not is_band or matrices.width == 2

    def solve(jacobian, states, h):
        found = matrices.jacobian(lambda v: atom(jacobian @ wrap(v)))
        found = matrices.transposed(found) if is_transposed else found
        factors = matrices.factors(found, spectrum, atom(h))
        one, three = (
            matrices.solve_real(factors, atom(states[0])),
            matrices.solve_stages(factors, spectrum, atom(states)),
        )
        return wrap(one), wrap(three), wrap(matrices.bound(found))

    one, three, bound = fad.jit(solve, backend="numpy")(jacobian, states.reshape(3, -1), h)
    blocks = np.kron(np.eye(2), jacobian.T if is_transposed else jacobian)
    np.testing.assert_allclose(spectrum.real / h * one - blocks @ one, states[0].ravel(), atol=1e-12)
    np.testing.assert_allclose(mixing / h @ three - three @ blocks.T, states.reshape(3, -1), atol=1e-12)
    assert bound >= abs(np.linalg.eigvals(jacobian)).max()


@pytest.mark.parametrize("by", some(["parameters", "start"], ["start"]))
def test_a_stiff_ring_of_more_states_than_a_dense_matrix_allows(by):
    n, p = 2400, np.array([1e5, 300.0])
    start = np.cos(2 * np.pi * np.arange(n) / n)
    f = lambda p, u: integrate.solve_ivp(lambda t, u: ring(u, p), (0, 1), u, "BDF", rtol=1e-6, atol=1e-9).y[
        0, -1
    ]
    turn = np.exp(-2j * np.pi * np.arange(n) / n)
    rates = np.array([turn - 2 + 1 / turn, turn - 1])
    if by == "start":
        found, expected = fad.grad(lambda u: f(p, u))(start), np.fft.fft(np.exp(p @ rates)).real / n
    else:
        found, expected = fad.grad(f)(p, start), (rates[:, 1] * np.exp(p @ rates[:, 1])).real
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_a_matrix_of_data_shapes_the_band_and_may_change(kind):
    def matrix(k):
        return 1e3 * (np.eye(60, k=1) + np.eye(60, k=-1) - 2 * np.eye(60)) + k * np.eye(60, k=30)

    g = fad.grad(lambda y0, a: integrate.odeint(lambda y, t: a @ y, y0, [0, 0.1])[1, 20])
    assert "[60, 2, 2]" in fad.explain(g, np.ones(60), kind(matrix(0))).tape
    for k in (0, 5):
        np.testing.assert_allclose(
            g(np.ones(60), kind(matrix(k))), linalg.expm(0.1 * matrix(k))[20], atol=1e-7
        )


def test_many_states_that_all_meet():
    slope, start = lambda t, y: y.mean() - y, np.linspace(0, 1, 3000)
    f = lambda y0, method: integrate.solve_ivp(slope, (0, 1), y0, method, rtol=1e-6).y[0, -1]
    expected = (1 - np.exp(-1)) / 3000 + np.exp(-1) * (start == 0)
    np.testing.assert_allclose(fad.grad(f, backend="numpy")(start, "LSODA"), expected, rtol=1e-3)

"""Derivatives of complex vectors whose phase LAPACK takes from a small element, against differences of NumPy's."""

import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as nl
from scipy.optimize import brentq

import fad
from tests.support.complex import assert_close, difference
from tests.support.cuda import EXHAUSTIVE

pytestmark = pytest.mark.filterwarnings("error::fad.GradientWarning")

AT, ALONG = np.array([0.4, 0.7]), np.array([1.0, -0.5])
VECTORS = {
    "eigh": lambda a: nl.eigh(a)[1],
    "upper eigh": lambda a: nl.eigh(a[::-1, ::-1], "U")[1][::-1],
    "svd": lambda a: nl.svd(a)[0],
    "wide svd": lambda a: nl.svd(np.hstack([a, a]), full_matrices=False)[0],
}
each_factorisation = pytest.mark.parametrize(
    "vectors",
    [pytest.param(f, id=name, marks=EXHAUSTIVE if name != "eigh" else ()) for name, f in VECTORS.items()],
)


def chain(p, link):
    """Two of its vectors have first elements of about `link`."""
    below = np.diag(np.array([link * np.exp(1j * p[0]), p[1] * np.exp(2j * p[0])]), -1)
    return np.diag([1.0, 3, 6]) + below + below.conj().T


def minding(v):
    return np.sum(v[1] ** 2 * np.arange(3)).imag  # squares, since rounding picks the signs


def unmindful(v):
    return np.sum(v[1] * v[2].conj() * np.arange(3)).imag


def both_modes(f, backend="numpy"):
    slopes = lambda p: (fad.jvp(f, (p,), (ALONG,))[1], fad.grad(f)(p) @ ALONG)
    return fad.jit(slopes, backend=backend)


def slope(f, step=1e-5):
    return difference(f, [AT], [ALONG], step)[0]


@each_factorisation
def test_a_faint_element_still_gives_the_derivative(vectors):
    f = lambda p: minding(vectors(chain(p, 1e-7)))
    assert_close(both_modes(f)(AT), [slope(f)] * 2, 1e-6)


@each_factorisation
def test_a_lost_phase_gives_nan_and_a_warning(vectors):
    f = lambda p: minding(vectors(chain(p, 0)))
    for derivative in (fad.jacfwd, fad.grad):
        with pytest.warns(fad.GradientWarning, match="phase"):
            assert np.isnan(derivative(f, backend="numpy")(AT)).all()


@pytest.mark.parametrize("link", [pytest.param(0, marks=EXHAUSTIVE), 1e-9])
def test_a_function_without_phases_keeps_its_digits(link):
    f = lambda link: lambda p: unmindful(nl.eigh(chain(p, link))[1])
    assert_close(both_modes(f(link))(AT), [slope(f(link))] * 2, 1e-10)


def test_a_derivative_that_cancels_is_not_taken_for_a_phase():
    def f(p):
        v = nl.eigh(chain(p, 0))[1]
        return (v @ v.conj().T).sum().real

    assert_close(both_modes(f)(AT), [0, 0], 1e-14)


def test_a_phase_is_noticed_where_only_its_rate_shows_or_only_its_value():
    a = np.diag([1, 2 + 0j])
    for f in (lambda a: np.angle(nl.eigh(a)[1][1, 1]), lambda a: nl.eigh(a)[1].real.sum()):
        with pytest.warns(fad.GradientWarning, match="phase"):
            assert np.isnan(fad.grad(f, backend="numpy")(a)).all()


@pytest.mark.parametrize("loss", [pytest.param(f, marks=EXHAUSTIVE) for f in (minding, unmindful)])
def test_second_derivatives(loss):
    f = lambda p: loss(nl.eigh(chain(p, 1e-6))[1])
    step = 1e-3 * ALONG
    expected = (f(AT + step) - 2 * f(AT) + f(AT - step)) / 1e-6
    for outer, inner in [(fad.jacfwd, fad.grad), (fad.jacrev, fad.grad), (fad.jacfwd, fad.jacfwd)]:
        assert_close(ALONG @ outer(inner(f), backend="numpy")(AT) @ ALONG, expected, 1e-3)


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=EXHAUSTIVE)])
def test_in_a_loop_and_a_batch(backend):
    links = np.array([1e-7, 0.5])
    one = lambda p, link: minding(nl.eigh(chain(p, link))[1])
    f = lambda p: fad.scan(lambda total, link: (total + one(p, link), None), 0.0, links)[0]
    each = [slope(lambda p, link=link: one(p, link)) for link in links]
    assert_close(both_modes(f, backend)(AT), [sum(each)] * 2, 1e-6)
    assert_close(list(fad.vmap(fad.grad(one), (None, 0))(AT, links) @ ALONG), each, 1e-6)


def test_a_faint_element_beside_a_repeated_value():
    def f(p):
        v = nl.eigh(sl.block_diag(chain(p, 1e-7), 9 * np.eye(2)))[1]
        return minding(v[:3, :3]) + p[0] * np.sum(abs(v[:, 3:]) ** 2)

    assert_close(both_modes(f)(AT), [slope(f)] * 2, 1e-6)


def test_single_precision_keeps_its_digits_at_a_small_element():
    link = lambda p: 1e-4 + 1j * (p[0] - AT[0])
    f = lambda dtype: lambda p: unmindful(nl.eigh(chain(p, link(p)).astype(dtype))[1])
    assert_close(both_modes(f(np.complex64))(AT), [slope(f(complex))] * 2, 2e-6)


def test_the_phases_of_generalised_vectors_are_left_to_chance():
    f = lambda p: minding(sl.eig(chain(p, 1), np.diag([1, 2, 3 + 0j]))[1])
    with pytest.warns(fad.GradientWarning, match="phase"):
        assert np.isnan(fad.jacfwd(f, backend="numpy")(AT)).all()


@pytest.mark.parametrize("link", [0, pytest.param(1e-7, marks=EXHAUSTIVE)])
def test_eig_and_qr_take_their_phases_from_large_elements(link):
    def f(p):
        a = chain(p, link) + np.diag([1j, 2j, 0])
        w, v = nl.eig(a)
        return np.sum(v[1] * w).imag + minding(nl.qr(a[::-1] + 1j * np.eye(3)[::-1])[0])

    assert_close(both_modes(f)(AT), [slope(f)] * 2, 1e-7)


@pytest.mark.parametrize("solver", [pytest.param(brentq, marks=EXHAUSTIVE)])
def test_a_solver_mends_the_derivatives_of_its_function(solver):
    def f(p):
        w, v = nl.eigh(np.eye(2) + (p[0] - AT[0]) * np.array([[0, 1], [1, 0.0]]))
        return ((v * w**2) @ v.T)[0, 1] + minding(nl.eigh(chain(p, 1e-7))[1])

    root = lambda p: solver(lambda x: x - f(p), -50, 50)
    assert_close(both_modes(root)(AT), [slope(f)] * 2, 1e-6)

"""What the solvers report beside their solutions, against SciPy's own reports."""

import numpy as np
import pytest
from scipy import integrate, optimize, sparse

import fad
from tests.solvers.checks import some


def interpreted(f):
    return fad.jit(f, backend="numpy")


def with_a_hole(method, low):
    f = lambda x, p: np.where(abs(x - 0.5) < 0.2, np.nan, x - p)
    return lambda p: optimize.root_scalar(f, (p,), method, bracket=(low, 1.0))


@pytest.mark.parametrize("method", ["brentq", "bisect", "brenth"])
@pytest.mark.parametrize(("low", "p"), [(0.0, 0.5), (0.4, 0.9), (0.75, 0.9)])
def test_root_scalar_reports_a_nan(method, low, p):
    solve = with_a_hole(method, low)
    np.testing.assert_equal(dict(interpreted(solve)(p)), dict(solve(p)))
    assert interpreted(lambda p: solve(p).flag)(p) == solve(p).flag


@pytest.mark.parametrize("method", ["brentq", "ridder"])
def test_iterations_that_are_nan_are_refused_inside_the_function(method):
    solve = with_a_hole(method, 0.0)
    with pytest.raises(fad.UnsupportedError, match="iterations"):
        interpreted(lambda p: solve(p).iterations + 1)(0.5)
    solve = with_a_hole(method, 0.75)
    assert interpreted(lambda p: solve(p).iterations + 1)(0.9) == solve(0.9).iterations + 1


def test_reports_of_a_batch():
    solve, ps = with_a_hole("bisect", -1.0), np.array([0.5, -0.5])
    found = fad.vmap(solve)(ps)
    for name in ("iterations", "flag", "root"):
        np.testing.assert_equal(list(found[name]), [solve(p)[name] for p in ps])


@pytest.mark.parametrize("start", [2.0, 0.0, 3.0])
@pytest.mark.filterwarnings("ignore:Derivative was zero")
def test_halleys_report_where_it_stops_at_once(start):
    solve = lambda p: optimize.root_scalar(
        lambda x: x * x - p, x0=start, fprime=lambda x: 2 * x, fprime2=lambda x: 2
    )
    assert dict(interpreted(solve)(4.0)) == pytest.approx(dict(solve(4.0)))


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_a_solution_has_the_shape_of_the_function(shape):
    def solve(p):
        found = optimize.minimize_scalar(lambda x: (x - p) ** 2 + p, bounds=(0, 5))
        return found.x, found.fun, optimize.newton(lambda x: x * x - p, 1.0)

    p = np.full(shape, 2.0)
    for ours, theirs in zip(interpreted(solve)(p), solve(p), strict=True):
        np.testing.assert_allclose(ours, theirs, strict=True)


def descend(p):
    return optimize.minimize(lambda x: np.sum(p * x**2 + np.exp(x)), np.ones(2), method="L-BFGS-B")


@pytest.mark.parametrize("backend", some(["numpy", "cpu"], ["numpy"]))
def test_the_inverse_hessian_of_lbfgs(backend):
    whole, dense = (fad.jit(f, backend=backend) for f in (descend, lambda p: descend(p).hess_inv.todense()))
    for p in np.array([[1.0, 2], [0.1, 300]]):
        expected = descend(p).hess_inv
        assert type(whole(p).hess_inv) is type(expected) and whole(p).hess_inv.n_corrs == expected.n_corrs
        np.testing.assert_allclose(
            [whole(p).hess_inv.todense(), dense(p)], [expected.todense()] * 2, 1e-3, 1e-6
        )
    with pytest.raises(fad.UnsupportedError, match="no derivative"):
        fad.grad(lambda p: descend(p).hess_inv.todense().sum(), backend=backend)(p)


def test_a_field_that_is_an_object_is_refused_by_name():
    fit = lambda p: optimize.least_squares(
        lambda x: x * x - p, np.ones(2), jac_sparsity=sparse.eye(2).toarray()
    )
    with pytest.raises(fad.UnsupportedError, match="`jac`"):
        interpreted(lambda p: fit(p).jac.toarray())(np.ones(2) * 4)
    found = interpreted(fit)(np.ones(2) * 4)
    assert "not kept" in repr(found)
    with pytest.raises(fad.UnsupportedError, match="`jac`"):
        found.jac.toarray()


@pytest.mark.parametrize("outer", [np.cos, lambda x: 1 / np.sqrt(x)], ids=["smooth", "singular"])
def test_the_error_of_a_nest_is_the_largest_of_all(outer):
    options = [{"epsabs": 1e-3, "epsrel": 1e-3}, {}]
    nest = lambda p: integrate.nquad(lambda y, x: outer(x) / (p + y * y), [(0, 1), (0, 1)], opts=options)
    np.testing.assert_allclose(fad.jit(nest)(0.02), nest(0.02), rtol=1e-3)


def test_the_error_of_an_integral_that_cancels_is_that_of_rounding():
    wave = lambda p: integrate.quad(lambda x: p * np.sin(x), 0, 2 * np.pi)[1]
    assert interpreted(wave)(3.0) == pytest.approx(wave(3.0), rel=1e-6, abs=0)


def test_a_reversed_complex_integral_is_refused():
    f = interpreted(lambda b: integrate.quad(lambda x: np.exp(1j * x), 0, b, complex_func=True)[0])
    assert f(1.0) == pytest.approx((np.exp(1j) - 1) / 1j)
    with pytest.raises(fad.UnsupportedError, match="complex_func and b < a"):
        f(-1.0)

"""Derivatives of the special functions that fad takes from SciPy's compiled code, and of the distributions on them."""

import numpy as np
import pytest
from scipy import special, stats

import fad
from bench.studies.special_accuracy import CASES, errors
from tests.support import subprocesses
from tests.support.complex import assert_gradient, assert_higher_orders
from tests.support.cuda import case

BOUNDS = 5e-13, 5e-12, 1e-10  # of the value, the first derivatives and the second
WIDER = {  # where some derivative is a small difference
    "iv": (5e-13, 1e-10, 1e-9),
    "ive": (5e-13, 1e-10, 1e-9),
    "gamma.logsf": (5e-13, 5e-12, 1e-6),
    "voigt_profile": (5e-13, 5e-12, 1e-9),
}
QUICK = {
    "numpy": ("j1", "gammaincc", "t.logcdf", "kv", "ellipk", "zeta", "voigt_profile"),
    "cpu": ("k1",),
}


@pytest.mark.parametrize(
    ("name", "where"), [case(name, where, always=name in QUICK[where]) for name in CASES for where in QUICK]
)
def test_relative_errors_against_mpmath(name, where):
    np.testing.assert_array_less([error.max() for error in errors(name, where)], WIDER.get(name, BOUNDS))


def orders(function, *point):
    scalar, point = lambda p: function(*p), np.array(point, float)
    return fad.grad(scalar, backend="numpy")(point), fad.hessian(scalar, backend="numpy")(point)


@pytest.mark.parametrize(
    ("function", "x", "slope", "curvature"),
    [
        (special.j0, 0, 0, -1 / 2),
        (special.j1, 0, 1 / 2, 0),
        (lambda x: special.jv(2, x), 0, 0, 1 / 4),
        (lambda x: special.iv(1, x), 0, 1 / 2, 0),
        (lambda x: special.spherical_jn(0, x), 0, 0, -1 / 3),
        (lambda x: special.spherical_in(1, x), 0, 1 / 3, 0),
        (lambda x: special.gammainc(1, x), 0, 1, -1),
        (lambda x: special.gammainc(2, x), 0, 0, 1),
        (lambda x: special.gammainc(2.5, x), np.inf, 0, 0),
        (lambda a: special.gammainc(a, 0), 1.5, 0, 0),
        (lambda a: special.gammaincc(a, np.inf), 1.5, 0, 0),
        (lambda a: special.gammaincinv(a, 0), 1.5, 0, 0),
        (lambda x: special.betainc(2, 1, x), 0, 0, 2),
        (lambda x: special.betainc(2, 1, x), 1, 2, 2),
        (lambda a: special.betainc(a, 3, 1), 2, 0, 0),
        (lambda v: special.iv(v, 0), 1.5, 0, 0),
        (lambda df: stats.t.cdf(0, df), 3, 0, 0),
        (lambda df: stats.t.logcdf(np.inf, df), 3, 0, 0),
        (lambda q: stats.t.ppf(q, 1), 0.5, np.pi, 0),
        (lambda t: stats.t.cdf(t, np.inf), 0, (2 * np.pi) ** -0.5, 0),
        (lambda t: stats.t.logcdf(t, np.inf), 0, (2 / np.pi) ** 0.5, -2 / np.pi),
        (lambda mu: stats.poisson.cdf(0, mu), 0, -1, 1),
        (lambda mu: stats.poisson.logcdf(1, mu), 0, 0, -1),
        (lambda p: stats.binom.sf(0, 3, p), 0, 3, -6),
        (lambda p: stats.binom.cdf(3, 3, p), 0.4, 0, 0),
        (lambda x: stats.gamma.logsf(x, 2), 2000, 1 / 2001 - 1, -1 / 2001**2),  # the value has underflowed
        (special.ellipk, 0, np.pi / 8, 9 * np.pi / 64),
        (lambda x: special.lambertw(x).real, 0, 1, -2),
        (lambda x: special.sici(x)[0], 0, 1, 0),
        (special.zeta, 0, -np.log(2 * np.pi) / 2, -2.0063564559085848),
        (lambda x: special.voigt_profile(x, 0, 1), 1, -0.5 / np.pi, 0.5 / np.pi),
        (lambda x: special.voigt_profile(x, 1, 0) / stats.norm.pdf(20), 20, -20, 399),
    ],
)
@pytest.mark.filterwarnings("ignore::fad.GradientWarning")
def test_derivatives_at_ends_and_removable_singularities(function, x, slope, curvature):
    gradient, hessian = orders(function, x)
    np.testing.assert_allclose([gradient[0], hessian[0, 0]], [slope, curvature], 1e-11, 1e-11)


def test_mixed_derivatives_where_a_formula_has_a_removable_singularity():
    by_df = (stats.t.pdf(0, 3 + 1e-5) - stats.t.pdf(0, 3 - 1e-5)) / 2e-5
    np.testing.assert_allclose(orders(stats.t.cdf, 0, 3)[1], [[0, by_df], [by_df, 0]], 1e-8, 1e-15)
    hessian = orders(special.ellipkinc, np.pi / 2, 0.75)[1]
    np.testing.assert_allclose([hessian[0, 1], hessian[1, 0]], 4)


def test_a_third_derivative_by_the_shape():
    second = fad.grad(fad.grad(special.gammainc), backend="numpy")
    expected = (second(2.5 + 1e-5, 3.0) - second(2.5 - 1e-5, 3.0)) / 2e-5
    np.testing.assert_allclose(fad.grad(second, backend="numpy")(2.5, 3.0), expected, 1e-7)


HOLOMORPHIC = {
    "of one argument": lambda z: sum(
        getattr(special, name)(z) for name in ("wofz", "erf", "erfc", "erfcx", "erfi", "dawsn", "expi", "exp1", "lambertw")
    ),
    "several results": lambda z: sum([*special.airy(z), *special.sici(z), *special.shichi(z), *special.fresnel(z)]),
    "cylinder": lambda z: sum(getattr(special, f"{name}v")(1.5, z) for name in "jyik"),
    "scaled": lambda z: sum(getattr(special, f"{name}ve")(k, z) for k, name in enumerate("jyik")),
    "Hankel's": lambda z: sum(getattr(special, f"hankel{kind}")(k, z) for k, kind in enumerate(["1", "2", "1e", "2e"])),
    "spherical": lambda z: sum(getattr(special, f"spherical_{name}n")(k, z) for k, name in enumerate("jyik")),
    "hypergeometric": lambda z: special.hyp1f1(0.5, 2, z) + special.hyp2f1(0.5, 1, 2.25, z / 4) + special.hyp0f1(2, z),
}  # fmt: skip
Z = np.array([0.3 + 0.4j, -1.5 + 0.2j, 0.5 - 1.2j])


@pytest.mark.parametrize("name", [case(name, always=name == "scaled") for name in HOLOMORPHIC])
def test_complex_arguments(name):
    assert_gradient(HOLOMORPHIC[name], [Z])
    assert_higher_orders(HOLOMORPHIC[name], [Z])


def test_gamma_of_complex_numbers_has_one_derivative():
    assert_gradient(lambda z: special.gamma(z) + special.loggamma(z), [Z], "cpu")
    with pytest.raises(fad.UnsupportedError, match="polygamma1 of complex"):
        fad.grad(lambda x: special.digamma(x + 1j).real)(1.0)


def test_inside_a_compiled_loop(backend):
    def step(x, p):
        return special.gammainc(p[0], 1 + x) + special.kv(p[1], 1 + x) + special.airy(x)[1] ** 2

    def plain(p):
        x = 0.5
        for _ in range(20):
            x = step(x, p)
        return x

    p = np.array([1.5, 0.7])
    gradient = fad.grad(lambda p: fad.fori_loop(0, 20, lambda i, x: step(x, p), 0.5), backend=backend)(p)
    np.testing.assert_allclose(
        gradient, [(plain(p + h) - plain(p - h)) / 2e-4 for h in 1e-4 * np.eye(2)], 1e-6
    )


def test_a_quadrature_stores_nothing_for_its_nodes():
    a = np.linspace(1, 2, 50_000)
    assert fad.explain(fad.grad(lambda a: np.sum(special.gammainc(a, a))), a).scratch_bytes < 8 * a.nbytes


@pytest.mark.parametrize(("distribution", "shapes"), [(stats.poisson, [4.5]), (stats.binom, [30, 0.25])])
def test_discrete_quantiles_invert_the_tails(distribution, shapes, backend):
    k, q = np.arange(16.0), np.array([1e-12, 0.01, 0.3, 0.77, 0.999999])
    both = fad.jit(lambda p, q: (distribution.ppf(p, *shapes), distribution.isf(q, *shapes)), backend=backend)
    np.testing.assert_array_equal(both(distribution.cdf(k, *shapes), distribution.sf(k, *shapes)), [k, k])
    np.testing.assert_array_equal(both(q, q), [distribution.ppf(q, *shapes), distribution.isf(q, *shapes)])


def test_a_new_process_links_a_cached_program(tmp_path):
    script = """
        from scipy import special
        from fad.backends.cpu import jit
        if os.environ["AGAIN"]:
            jit.compile_module = None
        function = lambda x: special.j0(x) + special.sici(x)[0] + special.hankel1(0, x).imag
        assert np.isclose(fad.grad(function)(2.0), np.sin(2) / 2 - special.j1(2) - special.y1(2))
    """
    for again in ("", "1"):
        subprocesses.run(tmp_path, script, AGAIN=again, FAD_CACHE_DIR=str(tmp_path / "cache"))

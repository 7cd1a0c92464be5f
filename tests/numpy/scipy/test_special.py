"""scipy.special: values against SciPy, and values and derivatives in the tails against mpmath."""

import functools
import subprocess
import sys

import mpmath
import numpy as np
import pytest
from scipy import special

import fad

INF, NAN = np.inf, np.nan
EDGES = np.array([0, 1, -1, 2, -2, 0.5, -0.5, -3.5, 7, 31.25, 1e-9, INF, NAN])
PAIRS = [x.ravel() for x in np.meshgrid(*[[0, 1, 3, 0.4, 12.5, -0.3, -2.6, 30]] * 2)]

UNARY = """expit log_expit logit erf erfc erfcx erfinv erfcinv ndtr log_ndtr ndtri gamma gammaln loggamma
gammasgn rgamma digamma entr log1p expm1 exp2 exp10 cbrt exprel i0e i1e softplus factorial"""
BINARY = "beta betaln binom comb xlogy xlog1py rel_entr kl_div huber pseudo_huber boxcox boxcox1p"


@pytest.mark.parametrize(("names", "arguments"), [(UNARY, [EDGES]), (BINARY, PAIRS)], ids=["unary", "binary"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_match_scipy(names, arguments, backend):
    functions = {name: getattr(special, name) for name in names.split()}
    every = lambda *args: {name: function(*args) for name, function in functions.items()}
    actual = fad.jit(every, backend=backend)(*arguments)
    for name, expected in every(*arguments).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-12, atol=1e-300, err_msg=name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_poles_and_infinities_give_scipys_limits(backend):
    points = np.array([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, -1.5, INF, -INF, NAN])

    def every(a, b):
        values = {name: getattr(special, name)(a) for name in UNARY.split()}
        return values | {name: getattr(special, name)(a, b) for name in BINARY.split()}

    a, b = np.meshgrid(points, points)
    actual = fad.jit(every, backend=backend)(a, b)
    for name, expected in every(a, b).items():
        compared = ~(np.isnan(expected) & (np.isinf(a) | np.isinf(b))) if name in BINARY.split() else ...
        np.testing.assert_allclose(actual[name][compared], expected[compared], 1e-12, 1e-14, err_msg=name)


def test_beta_at_a_pole_has_a_slope_only_along_the_limit(backend):
    by_a, by_b = fad.grad(lambda a, b: special.beta(a, b), argnums=(0, 1), backend=backend)(-3.0, 2.0)
    assert by_a == pytest.approx(5 / 36)  # of 1 / (a (a + 1))
    assert not np.isfinite(by_b)


def normal_quantile(p):
    return mpmath.findroot(lambda x: mpmath.log(mpmath.ncdf(x) / p), float(special.ndtri(float(p))))


TAILS = {
    "expit": (special.expit, lambda x: 1 / (1 + mpmath.exp(-x)), [-700, -45, 0.3, 45, 300]),
    "log_expit": (special.log_expit, lambda x: -mpmath.log1p(mpmath.exp(-x)), [-300, -45, 0, 45, 700]),
    "logit": (special.logit, lambda p: mpmath.log(p / (1 - p)), [1e-100, 0.1, 0.5001, 1 - 1e-12]),
    "erf": (special.erf, mpmath.erf, [-20, 1e-20, 0.7, 6]),
    "erfc": (special.erfc, mpmath.erfc, [-20, -1, 0.01, 3.3, 12.1, 26]),
    "erfcx": (special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [-25.3, 0, 2, 7.9, 8.1, 1e3, 1e9]),
    "erfinv": (special.erfinv, mpmath.erfinv, [-0.999999, 1e-30, 0.011, 0.49, 0.51, 1 - 1e-15]),
    "ndtr": (special.ndtr, mpmath.ncdf, [-37, -5.2, 0.1, 9, 30]),
    "log_ndtr": (special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), [-1e8, -300, -11, -3, 0, 2, 9, 30]),
    "ndtri": (special.ndtri, normal_quantile, [1e-100, 1e-9, 0.3, 0.5001, 1 - 1e-12]),
    "gamma": (special.gamma, mpmath.gamma, [-20.3, 1e-9, 0.5, 150]),
    "gammaln": (special.gammaln, lambda x: mpmath.log(abs(mpmath.gamma(x))), [-7.2, 1e-30, 2.001, 9.9, 1e12]),
    "digamma": (special.digamma, mpmath.digamma, [-99.9, -0.2, 1e-20, 1, 9.9, 10.1, 14.1, 1e15]),
    "polygamma": (
        lambda x: special.polygamma(3, x),
        lambda x: mpmath.psi(3, x),
        [-2.3, 0.1, 15.9, 16.1, 1e9],
    ),
    "rgamma": (special.rgamma, mpmath.rgamma, [-3, 0, 0.5, 40]),
    "betaln": (
        lambda b: special.betaln(2.5, b),
        lambda b: mpmath.log(mpmath.beta(2.5, b)),
        [1e-9, 2.5, 10, 1e13],
    ),
    "exprel": (special.exprel, lambda x: mpmath.hyp1f1(1, 2, x), [-300, 0, 1e-9, 0.51, 300]),
    "i0": (special.i0, lambda x: mpmath.besseli(0, x), [-500, 0, 3, 19.9, 20.1]),
    "i1e": (special.i1e, lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), [-25, 1e-9, 3, 19.9]),
}


def derivative(function):
    return fad.grad(lambda x: np.sum(function(x)))


@functools.cache
def exact_orders(name):
    _, exact, points = TAILS[name]
    # The differences need digits for their step, and more where a function lies very close to a constant.
    with mpmath.workdps(300 if name in ("expit", "log_expit", "erf", "erfc", "ndtr", "log_ndtr") else 70):
        slope = lambda x, order: mpmath.diff(exact, x, order, h=(abs(x) or 1) * mpmath.mpf(10) ** -24)
        return [[float(slope(mpmath.mpf(x), order)) for x in points] for order in range(3)]


@pytest.mark.parametrize("name", TAILS)
def test_relative_accuracy_in_the_tails(name, backend):
    function, _, points = TAILS[name]
    orders = lambda x: [function(x), derivative(function)(x), derivative(derivative(function))(x)]
    actual = fad.jit(orders, backend=backend)(np.array(points, float))
    for order, tolerance in enumerate([1e-13, 1e-12, 1e-10]):
        np.testing.assert_allclose(
            actual[order], exact_orders(name)[order], tolerance, err_msg=f"order {order}"
        )


def test_logsumexp_of_rows_that_are_masked_out(backend):
    mask = np.array([[-INF, -INF], [0, 0]])
    gradient = fad.grad(lambda x: special.logsumexp(special.logsumexp(x + mask, axis=1)), backend=backend)
    np.testing.assert_allclose(gradient(np.ones((2, 2))), [[0, 0], [0.5, 0.5]], rtol=1e-15)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logsumexp_options_and_extremes(backend):
    def every(x, b):
        return [
            special.logsumexp(x, axis=1),
            special.logsumexp(x[0, 0], keepdims=True),
            special.logsumexp(x[:3], b=abs(b), axis=(0, 1), keepdims=True),
            *special.logsumexp(x[:4], b=b, axis=-1, return_sign=True),
            special.log_softmax(x[:3], axis=1),
            special.softmax(x[:3]),
            special.multigammaln(4 + b, 3),
        ]

    x = np.array([[0, -40, -INF], [900, 900, 1], [-900, -901, 5], [-INF] * 3, [1, INF, 2], [1, NAN, 2]])
    b = np.array([1.0, -2, 0])
    for actual, expected in zip(fad.jit(every, backend=backend)(x, b), every(x, b), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-14, atol=1e-17, strict=True)
    np.testing.assert_allclose(fad.jit(every, backend=backend)(x, b)[0][0], np.exp(-40), rtol=1e-14)


def test_xlogy_has_finite_slope_where_it_is_zero(backend):
    gradient = fad.grad(lambda p: np.sum(special.xlogy(np.array([0.0, 2]), p)), backend=backend)
    assert gradient(np.array([0.0, 4])).tolist() == [0, 0.5]


def test_scipy_is_loaded_only_after_the_user_imports_it():
    program = """
import sys, fad
assert not {"scipy.special", "scipy.stats", "scipy.linalg"} & sys.modules.keys()
assert fad.grad(lambda x: x * x, backend="numpy")(3.0) == 6
from scipy.special import expit
assert fad.grad(expit, backend="numpy")(0.0) == 0.25
assert "scipy.stats" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("n", "k"), [(np.float32([4, 2.5]), 2), (np.int8([10, 6]), np.int8(3)), (4.5, 2)])
def test_comb_has_the_dtype_of_scipy(n, k):
    found = fad.jit(special.comb, backend="numpy")(n, k)
    np.testing.assert_allclose(found, special.comb(n, k), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (lambda x: special.boxcox(x, 1.0), 0.0, 1),
        (lambda x: special.boxcox1p(x, 1.0), -1.0, 1),
        (lambda x: special.boxcox(x, 0.5), 0.0, np.inf),
        (lambda delta: special.pseudo_huber(delta, -3.0), 0.0, 3),
        (lambda a: special.beta(a, -0.5), 0.5, -2 * np.pi),
    ],
)
def test_slopes_at_the_ends_and_zeros_of_formulas(f, x, slope):
    np.testing.assert_allclose(fad.value_and_grad(f, backend="numpy")(x), (f(x), slope), 1e-13)

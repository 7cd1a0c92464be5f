"""The special functions that fad takes from SciPy's compiled code: values, dtypes and refusals."""

import numpy as np
import pytest
from scipy import special

import fad

INF, NAN = np.inf, np.nan
POINTS = np.array([0, 1, -1, 2, -2.5, 0.3, -0.3, 7, 31.25, INF, NAN])
FEW = np.array([0, 1, -1, 0.3, 2.5, 12, NAN])
COMPLEX = np.array([0.3 + 0.4j, -2 + 1e-3j, -2 - 1e-3j, 5j, 9 - 3j, -0.2, 1.5, -3])

# The names of the functions of one, two, three and four arguments.
REAL_NAMES = [
    """j0 j1 y0 y1 k0 k1 k0e k1e expi exp1 sici shichi fresnel wrightomega airy ellipk ellipkm1 ellipe dawsn erfi wofz
    zeta zetac""",
    """jv yv iv kv jve yve ive kve hankel1 hankel2 hankel1e hankel2e gammainc gammaincc gammaincinv gammainccinv stdtr
    stdtrit chdtr chdtrc chdtri ellipkinc ellipeinc ellipj elliprc hyp0f1""",
    """betainc betaincc betaincinv betainccinv fdtr fdtrc fdtri voigt_profile hyp1f1 hyperu elliprd elliprf elliprg""",
    "hyp2f1 elliprj",
]
OF_WHOLE_ORDER = "pdtr pdtrc yn kn expn spherical_jn spherical_yn spherical_in spherical_kn"
COMPLEX_NAMES = [
    "expi exp1 sici shichi fresnel wrightomega airy dawsn erfi wofz erf erfc erfcx gamma loggamma digamma lambertw",
    "jv yv iv kv jve yve ive kve hankel1 hyp0f1 spherical_jn spherical_yn spherical_in spherical_kn",
    "hyp1f1",
    "hyp2f1",
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::fad.PerformanceWarning")


def assert_like_scipy(names, arguments, backend, tolerance=1e-12):
    every = lambda *args: {name: np.stack([getattr(special, name)(*args)]) for name in names.split()}
    actual = fad.jit(every, backend=backend)(*arguments)
    for name, expected in every(*arguments).items():
        np.testing.assert_allclose(actual[name], expected, tolerance, 1e-300, err_msg=name, strict=True)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_real_values_match_scipy(count, backend):
    arguments = np.meshgrid(*[FEW if count > 2 else POINTS] * count, sparse=True)
    assert_like_scipy(REAL_NAMES[count - 1], arguments, backend)


def test_whole_orders_match_scipy(backend):
    assert_like_scipy(OF_WHOLE_ORDER, [np.array([[0], [1], [2], [-1], [9]]), 1.1 * POINTS], backend)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_complex_values_match_scipy(count, backend):
    assert_like_scipy(COMPLEX_NAMES[count - 1], [*[2, 0.5, 1.25][: count - 1], COMPLEX], backend)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_dtypes_are_scipys(count, dtype):
    arguments = [np.array([x, 1], dtype) for x in (3, 2, 4, 0.25)[-count:]]
    names = f"{REAL_NAMES[count - 1]} {['lambertw', f'{OF_WHOLE_ORDER} zeta', '', ''][count - 1]}"
    assert_like_scipy(names, arguments, "numpy", 1e-5)


def test_hurwitz_zeta_matches_scipy(backend):
    s, q = (
        np.array([[0.5], [1], [1.01], [2.5], [3], [80], [NAN]]),
        np.array([-40.3, -2, -0.25, 0, 1e-3, 1, 30, 1e6, NAN]),
    )
    assert_like_scipy("zeta", [s, q], backend)


def test_lambertw_has_scipys_branches(backend):
    reals = [0, 1e-300, -1e-300, -0.1, -0.367, -0.4, 1, 1e300, INF, -INF, NAN]
    z = np.array([*reals, *COMPLEX, -0.1 + 1e-20j, -0.1 - 1e-20j, complex(-2, -0.0), complex(-0.1, -0.0)])
    function, k = lambda z, k: special.lambertw(z, k), np.arange(-2, 3)[:, None]
    actual, expected = fad.jit(function, backend=backend)(z, k), special.lambertw(z, k, 1e-15)
    np.testing.assert_allclose(actual, expected, 1e-13, strict=True)
    assert not actual[2, :5].imag.any() and not actual[1, 2:5].imag.any()


@pytest.mark.parametrize("name", OF_WHOLE_ORDER.split()[-4:])
def test_spherical_functions_give_their_derivative(name, backend):
    function = lambda x: getattr(special, name)(np.arange(4)[:, None], x, derivative=True)
    x = np.array([-3, 0.01, 1, 20, *[0] * (name[-2] in "ji")])
    np.testing.assert_allclose(fad.jit(function, backend=backend)(x), function(x), 1e-11, 1e-15)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p: special.jv(p, 2.0), "jv by its order"),
        (lambda p: special.yve(p, 2.0), "yve by its order"),
        (lambda p: special.kv(p, 2j).real, "kv by its order, at complex arguments"),
        (lambda p: special.hyp1f1(1.0, p, 2.0), "hyp1f1 by its parameter b"),
        (lambda p: special.hyp2f1(p, 1.0, 2.0, 0.3), "hyp2f1 by its parameter a"),
    ],
)
@pytest.mark.parametrize("transform", [fad.grad, lambda f: lambda p: fad.jvp(f, (p,), (1.0,))])
def test_a_missing_derivative_is_refused_by_name(function, message, transform):
    with pytest.raises(fad.UnsupportedError, match=message) as caught:
        transform(function)(1.5)
    assert caught.value.source[:2] == (__file__, function.__code__.co_firstlineno)

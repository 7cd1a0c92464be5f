"""Ufuncs at special values against NumPy, and their derivatives in the tails against mpmath."""

import mpmath as mp
import numpy as np
import pytest

import fad
from fad.trace.tracer import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and f in FUNCTIONS and not f.signature},
    key=lambda f: f.__name__,
)
# NumPy leaves it to the processor which of two zeros these give.
EITHER_ZERO = (np.maximum, np.minimum, np.fmax, np.fmin)


def specials(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        numbers = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, high - 1, high]
        return np.array([n for n in numbers if n >= low], dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-10, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 90, 800, 1e10]
    sizes = np.array([*sizes, limits.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def operands(ufunc, x):
    if ufunc.nin == 1:
        return (x,)
    if ufunc is np.ldexp:
        return x[:, None], np.array([-3000, -1080, -1030, -140, -1, 0, 5, 130, 1030, 2090, 2**30], np.intc)
    return x[:, None], np.abs(x // 2) if ufunc is np.power and x.dtype.kind == "i" else x


def plainly(function, *arguments):
    with np.errstate(all="ignore"):
        result = function(*arguments)
    return result if isinstance(result, tuple) else (result,)


def takes(ufunc, x):
    """Integers count only where the result is no float, since they are cast first otherwise."""
    try:
        results = plainly(ufunc, *operands(ufunc, x))
    except TypeError:
        return False
    is_undefined = ufunc in (np.reciprocal, np.signbit)  # 1 / 0 in C, and a cast to float16
    return x.dtype.kind == "f" or not (results[0].dtype.kind == "f" or is_undefined)


def assert_same(actual, expected, name, signed=True):
    assert actual.dtype == expected.dtype, name
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, name)
        return
    limits = np.finfo(expected.dtype)
    np.testing.assert_allclose(actual, expected, 32 * limits.eps, 2 * limits.smallest_subnormal, err_msg=name)
    zeros = (expected == 0) & signed
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), name)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int8", "uint64", "bool"])
@pytest.mark.parametrize("nin", [1, 2])
def test_special_values_match_numpy(nin, dtype, backend):
    x = specials(np.dtype(dtype))
    chosen = [f for f in UFUNCS if f.nin == nin and takes(f, x)]
    results = fad.jit(lambda x: [f(*operands(f, x)) for f in chosen], backend=backend)(x)
    for f, actual in zip(chosen, results, strict=True):
        for pair in zip(actual if f.nout > 1 else [actual], plainly(f, *operands(f, x)), strict=True):
            assert_same(*pair, f.__name__, signed=f not in EITHER_ZERO)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_powers_with_known_exponents_match_numpy(dtype, backend):
    x, exponents = specials(np.dtype(dtype)), (-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 8)
    function = lambda x: tuple(x**n for n in (-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 8))
    results = fad.jit(function, backend=backend)(x)
    for n, actual, expected in zip(exponents, results, plainly(function, x), strict=True):
        assert_same(actual, expected, f"x ** {n}")


NEAR_ONE = [1 - 2.0**-40, -1 + 2.0**-40, 1e-200]
WIDE = [1e-300, 1e-9, 1e9, 1e300]

# For each function: mpmath's form of it, and the points.
TAILS = {
    "sqrt": (np.sqrt, mp.sqrt, WIDE),
    "cbrt": (np.cbrt, mp.cbrt, WIDE),
    "reciprocal": (np.reciprocal, lambda x: 1 / x, [1e-150, 1e150]),
    "quotient": (lambda x: 1e200 / x, lambda x: 1e200 / x, [1e200, 1e-50]),
    "exp": (np.exp, mp.exp, [-700, 1e-20, 700]),
    "exp2": (np.exp2, lambda x: 2**x, [-1000, 1000.5]),
    "expm1": (np.expm1, mp.expm1, [-700, -40, 1e-20, 700]),
    "log": (np.log, mp.log, WIDE),
    "log2": (np.log2, lambda x: mp.log(x, 2), WIDE),
    "log10": (np.log10, mp.log10, WIDE),
    "log1p": (np.log1p, mp.log1p, [*NEAR_ONE, 1e300]),
    "power": (lambda x: x**0.25 + x**-1.5, lambda x: x**0.25 + x**-1.5, [1e-100, 1e100]),
    "exponent": (lambda x: 1.5**x, lambda x: 1.5**x, [-1000, 1000]),
    "sin": (np.sin, mp.sin, [np.pi / 2, 1e-20, 1e6, 1e22]),
    "cos": (np.cos, mp.cos, [np.pi, 1e-20, 1e6, 1e22]),
    "tan": (np.tan, mp.tan, [np.pi / 2, 1e-20]),
    "arcsin": (np.arcsin, mp.asin, NEAR_ONE),
    "arccos": (np.arccos, mp.acos, NEAR_ONE),
    "arctan": (np.arctan, mp.atan, [1e-20, -1e150]),
    "sinh": (np.sinh, mp.sinh, [1e-20, -700]),
    "cosh": (np.cosh, mp.cosh, [1e-20, -700]),
    "tanh": (np.tanh, mp.tanh, [1e-20, 20, -350]),
    "arcsinh": (np.arcsinh, mp.asinh, [1e-20, -1e300]),
    "arccosh": (np.arccosh, mp.acosh, [1 + 2.0**-40, 1e300]),
    "arctanh": (np.arctanh, mp.atanh, NEAR_ONE),
    "hypot": (lambda x: np.hypot(x, 1e-310), lambda x: mp.hypot(x, 1e-310), [1e-309, 1e300]),
    "arctan2 of y": (lambda y: np.arctan2(y, 1e200), lambda y: mp.atan2(y, 1e200), [1.0, 1e200, 1e250]),
    "arctan2 of x": (lambda x: np.arctan2(1e-200, x), lambda x: mp.atan2(1e-200, x), [-1e-200, 1.0]),
    "logaddexp": (lambda x: np.logaddexp(x, 0), lambda x: mp.log(mp.exp(x) + 1), [-700, -40, 0, 800]),
    "logaddexp2": (lambda x: np.logaddexp2(0, x), lambda x: mp.log(2**x + 1, 2), [-100, 0, 2000]),
    "sinc": (np.sinc, mp.sincpi, [1e-200, 1e-9, 1e-3, 0.31, 0.33]),
    "i0": (np.i0, lambda x: mp.besseli(0, x), [1e-9, -3, 600]),
}


@pytest.mark.parametrize("name", TAILS)
def test_derivatives_keep_their_relative_accuracy(name, backend):
    function, exact, points = TAILS[name]
    slopes = fad.grad(lambda x: np.sum(function(x)), backend=backend)(np.array(points, float))
    with mp.workdps(800):
        step = lambda x: abs(x or 1) * mp.mpf(10) ** -60
        central = lambda x: (exact(x + step(x)) - exact(x - step(x))) / (2 * step(x))
        expected = [float(central(mp.mpf(x))) for x in points]
    np.testing.assert_allclose(slopes, expected, rtol=5e-14)


def test_tanh_has_an_accurate_second_derivative(backend):
    points = [1e-200, 1e-9, 0.5, -30]
    first = fad.grad(lambda x: np.sum(np.tanh(x)))
    second = fad.grad(lambda x: np.sum(first(x)), backend=backend)(np.array(points))
    np.testing.assert_allclose(second, [float(-2 * mp.tanh(x) * mp.sech(x) ** 2) for x in points], rtol=2e-14)

"""The elementary functions of complex numbers: accuracy, branch cuts and special values, against NumPy and cmath."""

import cmath
import itertools

import numpy as np
import pytest

import fad

NAMES = "sqrt exp exp2 log log2 log10 sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh".split()  # noqa: SIM905
NAMES += ["reciprocal", "square", "absolute", "sign", "angle", "isinf", "isnan", "isfinite"]


def grid(parts, dtype=complex):
    signed = [sign * x for x in parts for sign in (1.0, -1.0)]
    return np.array([complex(x, y) for x, y in itertools.product(signed, signed)]).astype(dtype)


def everything(z):
    return {name: getattr(np, name)(z) for name in NAMES}


def assert_same(actual, expected, z, name, ulps=8):
    """To a few units of the modulus, with NumPy's infinities, NaNs and signs of zeros."""
    assert actual.dtype == expected.dtype
    unit = np.finfo(z.dtype)
    size = np.abs(np.nan_to_num(expected + unit.dtype.type(0), posinf=0, neginf=0) / 2)
    for part in (np.real, np.imag):
        ours, theirs = (part(x + unit.dtype.type(-0.0) if x.dtype == bool else x) for x in (actual, expected))
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        is_same |= abs(ours - theirs) <= 2 * ulps * unit.eps * size + unit.tiny
        is_same &= (np.signbit(ours) == np.signbit(theirs)) | (theirs != 0) | ~np.isfinite(z)
        assert is_same.all(), (name, z[~is_same][:4], actual[~is_same][:4], expected[~is_same][:4])


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_the_plane_with_its_cuts_and_far_corners(dtype, backend):
    unit = np.finfo(dtype)
    near = [0, unit.tiny, 1e-20, 1e-7, 0.3, 0.8, 1 - unit.eps, 1, 1.001, 2, 30]
    z = grid([*near, np.log(unit.max) + 0.2, 1e20, unit.max / 1.1], dtype)
    with np.errstate(all="ignore"):
        for name, actual in fad.jit(everything, backend=backend)(z).items():
            kept = (abs(z) < 3) if name == "exp2" else (abs(z) < 1e19) | (name not in ("square", "sign"))
            assert_same(actual[kept], getattr(np, name)(z[kept]), z[kept], name)


def test_infinities_and_nans(backend):
    z = grid([0, 0.5, 2, np.inf, np.nan])
    with np.errstate(all="ignore"):
        for name, actual in fad.jit(everything, backend=backend)(z).items():
            expected = getattr(np, name)(z)
            if actual.dtype.kind == "c":  # C leaves open the sign of an infinity beside a NaN
                is_open = np.isnan(expected) | np.isnan(z)
                for x in (actual, expected):
                    x.real[is_open], x.imag[is_open] = abs(x.real[is_open]), abs(x.imag[is_open])
            assert_same(actual, expected, z, name)


def test_arithmetic_neither_overflows_nor_loses_the_sign_of_a_zero(backend):
    def f(a, b):
        return {"/": a / b, "+": a + b, "-": a - b, "< ": a < b, "==": a == b, "max": np.maximum(a, b)}

    z = grid([0, 1e-200, 1.5, 1e200, np.inf])
    a, b = (x.ravel() for x in np.meshgrid(z, z))
    with np.errstate(all="ignore"):
        for name, actual in fad.jit(f, backend=backend)(a, b).items():
            assert_same(actual, f(a, b)[name], a, name)


def test_known_factors_keep_the_side_of_a_cut(backend):
    def f(x):
        z = x + 0j
        return np.stack([np.sqrt(w) for w in (-1 * z, -z, z * -1 + 0, -z + 0, (-z) * 1, 1 / -z, (-z) ** -1)])

    x = np.array([4.0, 9.0])
    np.testing.assert_allclose(fad.jit(f, backend=backend)(x), f(x), rtol=1e-15)


def test_powers(backend):
    def f(z, w):
        return np.stack(
            [z**w, z**0, z**3, z**-2, z**0.5, z**1.5, 2**z, np.power(z, w.real), np.log1p(z), np.expm1(z)]
        )

    z, w = (x.ravel() for x in np.meshgrid(grid([0, 0.7, 2]), [0, 2, -1.5, 1j, 0.5 - 2j]))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(fad.jit(f, backend=backend)(z, w), f(z, w), rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize(
    "name", ["sqrt", "log", "arcsin", "arccos", "arccosh", "arctanh", "arcsinh", "arctan"]
)
@pytest.mark.parametrize("side", [0.0, -0.0])
def test_on_a_cut_the_derivative_is_that_of_its_side(name, side):
    f = getattr(np, name)
    at = (lambda t: complex(side, t)) if name in ("arcsinh", "arctan") else (lambda t: complex(t, side))
    expected = (f(at(-2 + 1e-6)) - f(at(-2 - 1e-6))) / (at(1e-6) - at(-1e-6))
    assert fad.jacfwd(f, holomorphic=True, backend="numpy")(at(-2)) == pytest.approx(expected, rel=1e-8)


def test_a_squared_modulus_is_smooth_at_zero():
    product = fad.hvp(lambda z: np.sum(abs(z) ** 2), backend="numpy")(np.zeros(2, complex), np.array([1, 2j]))
    np.testing.assert_array_equal(product, [2, 4j])


@pytest.mark.parametrize(
    "name", [name for name in dir(cmath) if name[0] != "_" and callable(getattr(cmath, name))]
)
def test_cmath_gives_and_raises_what_python_does(name):
    function = getattr(cmath, name)
    f = {"rect": lambda z: function(z.real, z.imag), "isclose": lambda z: function(z, 1 + 1e-10j)}.get(
        name, lambda z: function(z)
    )
    compiled = fad.jit(f, backend="numpy")
    for z in [
        0j,
        1 + 0j,
        -1j,
        0.3 - 2j,
        complex(-4, -0.0),
        800 + 1j,
        1 + 800j,
        complex(1, np.inf),
        complex(np.inf, 1),
    ]:
        try:
            expected = f(z)
        except (ValueError, OverflowError) as error:
            with pytest.raises(type(error)):
                compiled(z)
        else:
            np.testing.assert_allclose(compiled(z), expected, rtol=1e-14, atol=1e-300)

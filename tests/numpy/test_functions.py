"""NumPy's functions with their keywords and edge cases: dtypes, NaNs, aliasing and errors as in NumPy."""

import operator
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

import fad
from tests.support import bodies
from tests.support.numpy_calls import VALUES

# Otherwise NumPy itself could stand in for a function that fad fails to trace.
pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

NAN, INF = np.nan, np.inf
_random = np.random.default_rng(0)
ARRAYS = {
    "v": _random.normal(size=7),
    "f": _random.normal(size=7).astype(np.float32),
    "m": _random.normal(size=(4, 5)),
    "s": _random.normal(size=(4, 4)),
    "t": _random.normal(size=(2, 3, 4)),
    "i": np.array([3, 0, 3, 1, 5, 0, 3], np.int32),
    "b": np.array([True, False, False, True, True, False, True]),
    "n": np.array([[1, NAN, 3, -2], [NAN, NAN, NAN, NAN], [INF, 0.5, NAN, -INF], [4, 2, 2, 7]]),
    "e": np.zeros(0),
    "k": 2,
    "h": 0.3,
}


SCOPE = {
    "np": np,
    "NAN": NAN,
    "INF": INF,
    "windows": sliding_window_view,
    **{m.__name__.split(".")[-1]: m for m in (chebyshev, hermite, hermite_e, laguerre, legendre, polynomial)},
}

# Each line runs on copies of the arrays, which are then compared.
UPDATES = """
np.put(m, [-1, 22], v[:1], mode="wrap")
v.put(i, [1, 2])
np.put_along_axis(t, i, h, None)
np.putmask(f, b, [1, 2, 3])
np.place(i, b, [7, 8])
np.copyto(s, 1, where=s > 0)
np.nan_to_num(n, copy=False)

np.fill_diagonal(m, [1, 2, 3])
np.fill_diagonal(s.T[1:], h)
np.fill_diagonal(t[:, :2, :2], v[:2])
v[::-1].sort()
f.partition(6); f[:6].sort()
n.T.flat[2:9] = [1, 2]
i.flat = [4, 5]

np.split(v, [3])[1][:] = 0
np.atleast_2d(f)[0, 1] = 5
np.rot90(m)[0] = 1
np.einsum("ii->i", s)[:] = 2
np.einsum("ijk->kij", t)[0] = 3
np.real(i)[0] = 9
np.unstack(n)[1][:] = 4
b.view()[1] = True

np.diff(v, 0)[0] = 1
np.meshgrid(f, f)[0][:] = 0
np.roll(m, 0)[:] = 0
np.tile(s, 1)[:] = 0
np.pad(t, 0)[:] = 0
np.sort(i)[:] = 0
n.flat[:][:] = 0
y = v * 1; y.shape = (7, 1); v[:] = (y * v).sum(1)

y = s.diagonal(); z = windows(v, 2); s += 1; v *= 2; m[0, :4] = y; f[:6] = z[:, 1]
np.einsum("ij,ij->i", t[0], t[1], out=n[0, :3])
np.maximum.at(n, (i % 4, 3), v * 9)
np.minimum.at(i, [0, 0, 4], [2, 1, 9])
np.cumsum(i, 0, None, i)

np.polyder(v, 0)[0] = 5
np.ix_(i)[0][0] = 1
s[0].sort(); np.histogram(v, s[0])[1][0] = -9
np.multiply.at(m, (i % 4, 1), v); np.divide.at(t, i % 2, v[:4])
np.fmax.at(n, i % 4, n[0, ::-1])
np.logical_or.at(b, i, v > 0.5); np.bitwise_xor.at(i, i // 2, i + 4)
"""

ERRORS = """
np.average(m, weights=v)
np.average(m, 0, weights=v)
np.average(v, weights=v * 0)
np.cov(t)
np.cov(v, aweights=v)
np.cov(v, fweights=v * v)
np.histogram(v, s)
np.vectorize(np.dot, signature="(n),(n)->()")(m, v[:1])
np.vectorize(abs, signature="(n)->()")(m)
np.nanargmax(n, 1)
np.bincount(v)
np.bincount(i - 1)
np.histogram(n)
np.sort(m, axis=2)
np.partition(v, 7)
np.searchsorted(m, 1)
np.searchsorted(v, 1, side="up")
np.digitize(h, v)
np.quantile(v, k)
np.percentile(v, -1)
np.quantile(e, h)
np.quantile(b, h)
np.gradient(b)
np.take_along_axis(m, i, 1)
np.take_along_axis(v, i + 2, 0)
np.take_along_axis(v, v, 0)
np.put(v, 7, 1)
np.copyto(i, v)
np.copyto(v, m)
np.select([v], [v])
np.choose(i, [v, v])
np.unravel_index(i, (2, 2))
np.diff(v[0])
np.diff(v, -1)
np.gradient(v[:1])
np.gradient(v, v[1:])
np.interp(v, v, v[1:])
np.convolve(v, e)
np.convolve(m, v)
np.convolve(v, v, "other")
np.einsum("ij,jk", m, m)
np.einsum("i", m)
np.einsum("ii", m)
np.einsum("i->j", v)
np.einsum("i->ii", v)
np.einsum("...i->i", m)
np.einsum("i,j", v)
np.tensordot(m, m, 1)
np.inner(m, s)
np.vecdot(m, s)
np.cross(v, v)
np.diag(t)
np.trace(v)
np.fill_diagonal(t, 1)
np.linspace(v, 1, -1)
np.geomspace(v * 0, 1)
np.hstack([m, v])
np.concatenate([v, v], dtype=int)
np.block([[v], v])
np.split(v, 2)
np.delete(v, 7)
np.insert(v, 9, 1)
np.repeat(v, [1, 2])
np.pad(v, -1)
windows(v, 8)
s.diagonal().fill(0)
windows(v, 2).fill(0)
v.imag.fill(0)
np.add.reduceat(v, [7])
np.asarray_chkfinite(n)
"""


def groups(text):
    return [pytest.param(part.splitlines(), id=part[:24]) for part in text.strip().split("\n\n")]


def function_of(body):
    scope = dict(SCOPE)
    exec(f"def function({', '.join(ARRAYS)}):\n    " + "\n    ".join(body), scope)
    return scope["function"]


def arguments():
    return [x.copy() if isinstance(x, np.ndarray) else x for x in ARRAYS.values()]


def plainly(function, *args):
    with warnings.catch_warnings(action="ignore"):
        return function(*args)


def assert_same(actual, expected, line):
    if isinstance(expected, list | tuple):
        assert type(actual) is type(expected) and len(actual) == len(expected), line
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, line)
    elif isinstance(expected, str):
        assert actual == expected, line
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), line
        tolerance = 1e-5 if "f" in function_names(line) or expected.dtype == np.float32 else 1e-11
        np.testing.assert_allclose(actual * 1.0, expected * 1.0, tolerance, tolerance, err_msg=line)


def function_names(line):
    return compile(line, "", "exec").co_names


@pytest.mark.parametrize("lines", groups(VALUES))
def test_values_and_dtypes_match_numpy(lines, backend):
    function = function_of([f"return [{', '.join(lines)}]"])
    results = fad.jit(function, backend=backend)(*arguments())
    for line, actual, expected in zip(lines, results, plainly(function, *arguments()), strict=True):
        assert_same(actual, expected, line)


# These must be equal in every bit. They run on the interpreter, where NumPy itself rounds each step.
CORNERS = """
np.insert(s, i[3:4].reshape(()), v[:4], axis=1)
np.gcd.reduce(-i[:1]), np.gcd.reduce(6 * i), np.bitwise_and.reduce(i[:0]), np.bitwise_or.reduce(i, where=~b, initial=8)
np.hypot.reduceat(-abs(v[:3]), [0, 1, 2]), np.subtract.reduce(v, initial=3), np.maximum.reduce(i, 0, float, None, True)
np.logaddexp.reduce(i[:1].astype(np.int8))
np.nanmax(n, 1, initial=NAN), np.fmin.reduce(n, 1, initial=NAN, where=n != 2), np.nanmin(n, 1, initial=k)
np.sum(abs(f[:2]) * 0 + 3e38, out=np.zeros(())), np.cumsum(f, out=np.zeros(7))
np.power(i, i - 1, out=i * 0, where=i > 0), np.add(v, 1, where=np.ones((2, 7), bool), out=None)
np.clip(f, 0.1, np.float64(1)), np.clip(i.astype(np.int8), 200, 300.0), np.clip(v, 0, 1, dtype=np.float32)
b**2, b**k, b**3
np.histogram(np.arange(31, dtype=np.float32) * f[0], 30), np.histogram(f, 3, (np.float64(-1), 1))
np.geomspace(-h, 4, 3, dtype=complex).imag > 1, np.emath.sqrt(-i.astype(np.int8) ** 2), np.ix_(i, [], b)
np.unique(np.stack([i, b], 1), True, True, True, 0), np.unique(n[:, [0, 3, 0, 3]], axis=-1)
np.pad(i, (20, 2), "reflect", reflect_type="odd"), np.pad(i, (0, 23), "symmetric", reflect_type="odd")
np.pad(m, 2, "maximum", stat_length=((1, 2), (9, 3))), np.pad(i, 2, "median", stat_length=k)
np.quantile(i[:4], [0, 0.25, 0.3, 0.5, 1], method="averaged_inverted_cdf"), np.isfortran(m.T), np.isfortran(v)
np.zeros(np.broadcast(v, m[:, :1]).shape), [x * y for x, y in np.broadcast(v, h)]
np.pad(i > 4, 2, "mean"), np.vectorize(abs, [float])(e)
np.polyval(v[:3], np.poly1d([1.0, 0])).coeffs, np.polyval(h + np.poly1d([1.0, 2]), v)
"""


@pytest.mark.parametrize("line", CORNERS.strip().splitlines())
def test_corners(line):
    function = function_of([f"return {line}"])
    actual, expected = fad.jit(function, backend="numpy")(*arguments()), plainly(function, *arguments())
    for pair in zip(fad.tree.leaves(actual), fad.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_the_functions_of_polynomials_take_a_poly1d():
    slope = lambda c: np.polyval(np.polyder(np.poly1d(c)), 2.0) + np.polymul(np.poly1d([1.0, 0]), c)(2.0)
    np.testing.assert_array_equal(fad.grad(slope, backend="numpy")(np.ones(3)), [4 + 8, 1 + 4, 2])


@pytest.mark.parametrize("lines", groups(UPDATES))
def test_updates_reach_the_arrays_that_they_reach_in_numpy(lines, backend):
    function, actual, expected = function_of(lines), arguments(), arguments()
    fad.jit(function, backend=backend)(*actual)
    plainly(function, *expected)
    for name, *pair in zip(ARRAYS, actual, expected, strict=True):
        assert_same(*pair, name)


@pytest.mark.parametrize("line", ERRORS.strip().splitlines())
def test_errors_are_numpys_and_name_the_line(line):
    function = function_of([f"return {line}"])
    with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)) as expected:
        plainly(function, *arguments())
    with pytest.raises(fad.FadError) as actual:
        fad.jit(function, backend="numpy")(*arguments())
    assert isinstance(actual.value, expected.type)
    assert not isinstance(actual.value, fad.UnsupportedError)
    assert actual.value.source is not None


UNUSUAL_OPERANDS = """
a = [1.0]; a += v; return a, v[0] * (float(v[0]) == [1, 2])
return linalg.hankel(v, m[1])
return np.maximum.reduce([v, m[1]]), np.hypot.reduce([v, m[2]]), np.hypot.reduce(m[:1]), np.add.outer([v[0], 1], [2, v[1]])
return v == None, v != "auto", np.sort(v, order=None), np.array(v, like=None)
return np.vectorize(lambda x: max(0, x))(9 * m[2]), np.apply_along_axis(lambda x: max(0, 9 * x[0]), 0, m)
return np.linalg.pinv(m, rtol=0.6), np.linalg.lstsq(m, m[:, 0] ** 2, 0.6)[0], linalg.pinv(m, atol=1.0)
a = v * 1; np.multiply.at(a, [0, 2, 0, 0], m[1] * [1, 1, 0, 1]); np.logaddexp.at(a, [3, 3, 1, 3], m[2]); return a
return np.logaddexp.reduce(m, 1, where=m > -0.5, initial=v[0]), np.logaddexp2.reduce(m, None)
return np.vectorize(lambda a, x, c: (a @ x * c, x[0]), signature="(i,j),(j),()->(i),()")(m, m, v[:2, None])
return np.unique(m[[2, 0, 2]], axis=0), np.pad(m, 5, "reflect", reflect_type="odd"), np.vecdot(m, v, dtype=float)
return np.divide.reduce(m, initial=v[1])
"""


@pytest.mark.parametrize("body", UNUSUAL_OPERANDS.strip().splitlines())
def test_unusual_operands(body):
    bodies.check_with_gradient(body)


@pytest.mark.parametrize(
    "name", ["chebyshev.chebval", "legendre.legval", "laguerre.lagval", "hermite.hermval"]
)
def test_a_series_at_infinity(name):
    f, x, c = operator.attrgetter(name)(np.polynomial), np.array([np.inf, -np.inf, 2]), np.array([1.0, 2, 3])
    np.testing.assert_allclose(fad.jit(f, backend="numpy")(x, c), f(x, c))


def test_an_empty_sum_of_products_ignores_nan():
    f = fad.jit(lambda a, b: np.einsum("i,j->j", a, b), backend="numpy")
    assert f(np.zeros(0), np.array([np.nan, 1])).tolist() == [0, 0]

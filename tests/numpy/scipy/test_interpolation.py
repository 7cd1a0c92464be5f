"""Interpolators against SciPy: by their data, their abscissas and the points."""

import numpy as np
import pytest
from scipy import interpolate as ip
from scipy import ndimage

import fad
from tests.support.derivatives import agree, check_everywhere, check_first_order, mostly_exhaustive

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

X = np.array([0.9, 1.7, 0.43, 1.21, 2.1, 0.62])
GRID, AT = np.array([0.0, 0.5, 1.1, 1.5, 2.3, 3.0]), np.array([[-0.3, 0.7, 1.3], [2.9, 3.4, 0.2]])
KNOTS = np.array([0, 0, 0, 0, 1, 1.5, 3, 3, 3, 3.0])
IMAGE = np.random.default_rng(0).normal(size=(6, 6))
CUBIC, BASIS, FITTED = ip.CubicSpline(GRID, X), ip.BSpline(KNOTS, X, 3), ip.UnivariateSpline(GRID, X, s=0.1)
TABLE, SURFACE = ip.interp1d(GRID, X, "quadratic"), ip.RegularGridInterpolator((GRID, GRID), IMAGE, "cubic")
RECTANGLE = ip.RectBivariateSpline(GRID, GRID, IMAGE, s=1)


def moved(x):
    return GRID + 0.05 * x


def points(x):
    return AT + 0.01 * x.reshape(2, 3)


def closed(x):
    return np.append(x[:-1], x[0])


def plane(x):
    return IMAGE * np.outer(x, np.sqrt(x))


def calculus(spline, x):
    parts = spline(points(x)), spline(AT, 2), spline.derivative()(AT), spline.antiderivative(2)(AT)
    return np.append(np.nan_to_num(np.stack(parts)), spline.integrate(x[2] - 1, 4 * x[0]))


def through_points(spline, x):
    parts = spline(points(x)), spline.derivative()(AT), spline.antiderivative()(AT), spline.get_coeffs()
    return np.concatenate([*map(np.ravel, parts), spline.get_knots(), [spline.integral(0.2, x[1])]])


def surface(spline, x):
    return np.append(spline(np.sort(x), points(x)[0]), spline.ev(points(x), x[0], dx=1))


def changed_afterwards(x):
    values = x * x
    each = (
        ip.BSpline(KNOTS, values, 3),
        ip.RegularGridInterpolator([GRID], values),
        ip.PPoly(values[None, 1:], GRID),
    )
    values *= x
    return np.stack([table(x) for table in each])


def on_grid(x, method, **options):
    table = ip.RegularGridInterpolator((moved(x), GRID[::-1]), plane(x), method, False, **options)
    return table(points(x).T)


CALLS = {
    "CubicSpline": lambda x: calculus(ip.CubicSpline(moved(x), x * x), x),
    "natural": lambda x: ip.CubicSpline(GRID, plane(x), 1, ("natural", (1, x)))(points(x)),
    "curved ends": lambda x: ip.CubicSpline(GRID, x + 1j, bc_type=((2, x[0]), (2, x[1])))(AT),
    "periodic": lambda x: calculus(ip.CubicSpline(moved(x), closed(x), bc_type="periodic"), x),
    "few knots": lambda x: ip.CubicSpline(GRID[:3], x[:3])(AT) * ip.CubicSpline(GRID[:2], x[:2])(x[3]),
    "from outside": lambda x: np.stack([CUBIC(x), BASIS(x, 1), FITTED(x), TABLE(x), SURFACE((x, x[::-1]))]),
    "constant": lambda x: ip.CubicSpline([0, 1, 2, 3], [1, 3, 2, 5])(x[0]) * ip.splev(x, (KNOTS, x, 3), 1),
    "Pchip": lambda x: ip.PchipInterpolator(moved(x), plane(x))(points(x)),
    "Akima": lambda x: ip.Akima1DInterpolator(GRID, x, method="makima")(x),
    "Hermite": lambda x: ip.CubicHermiteSpline(GRID, x, x * x)(x),
    "PPoly": lambda x: ip.PPoly(plane(x)[:3, :5], -GRID)(-x),
    "BSpline": lambda x: calculus(ip.BSpline(KNOTS * x[3], x, 3), x),
    "BSpline, no extrapolation": lambda x: calculus(ip.BSpline(KNOTS, x, 3, False), x),
    "make_interp_spline": lambda x: ip.make_interp_spline(moved(x), plane(x), axis=1)(points(x)),
    "with ends": lambda x: ip.make_interp_spline(moved(x), x, bc_type=("clamped", [(2, x[0])]))(AT),
    "with knots": lambda x: ip.make_interp_spline(GRID, x, t=KNOTS).c,
    "each degree": lambda x: np.stack([ip.make_interp_spline(moved(x), x, k)(points(x)) for k in (0, 1, 2, 5)]),
    "periodic B-spline": lambda x: np.stack([
        calculus(ip.make_interp_spline(moved(x), closed(x), k, bc_type="periodic"), x) for k in (2, 3)
    ]),
    "interp1d": lambda x: ip.interp1d(moved(x)[::-1], x, bounds_error=False, fill_value=(x[0], 2.0))(points(x)),
    "interp1d, kinds": lambda x: np.nan_to_num(np.stack([
        ip.interp1d(moved(x), plane(x), kind, fill_value="extrapolate")(points(x))
        for kind in ("linear", "nearest", "previous", "next", "zero", "cubic")
    ])),
    "grid": lambda x: on_grid(x, "linear", fill_value=None) + on_grid(x, "nearest", fill_value=x[0]),
    "grid, cubic": lambda x: on_grid(x, "cubic_legacy", fill_value=None),
    "interpn": lambda x: ip.interpn((GRID, GRID), plane(x), x[:2]),
    "splrep": lambda x: np.stack([ip.splev(points(x), ip.splrep(moved(x), x, k=k)) for k in (1, 2, 3, 4)]),
    "splrep, knots": lambda x: ip.splrep(moved(x), x * x, x, t=[x[3]], k=2)[1] * ip.splint(x[2], 9, ip.splrep(GRID, x)),
    "make_lsq_spline": lambda x: ip.make_lsq_spline(GRID, plane(x), [0, 0, 0, x[3], 3, 3, 3], 2, x, 1)(AT),
    "UnivariateSpline": lambda x: through_points(ip.UnivariateSpline(moved(x), x, s=0, ext="const"), x),
    "RectBivariateSpline": lambda x: surface(ip.RectBivariateSpline(moved(x), GRID, plane(x), ky=2), x),
    "a surface from outside": lambda x: surface(RECTANGLE, x),
    "tables that change": changed_afterwards,
    "shift": lambda x: ndimage.shift(plane(x), x[:2], mode="nearest") + ndimage.shift(IMAGE, x[2], order=1, cval=x[0]),
    "zoom": lambda x: ndimage.zoom(plane(x), (1.5, 0.7)),
    "zoom, whole pixels": lambda x: ndimage.zoom(plane(x), 1.3, mode="reflect", grid_mode=True),
    "affine_transform": lambda x: ndimage.affine_transform(plane(x), x.reshape(2, 3) / 3, output_shape=(4, 5), order=2),
    "affine_transform, offset": lambda x: ndimage.affine_transform(IMAGE, x[:4].reshape(2, 2), 0.03 - x[4:], mode="mirror"),
    "rotate": lambda x: ndimage.rotate(plane(x)[:4], 30 * x[0]),
    "rotate, same shape": lambda x: ndimage.rotate(plane(x)[:4], 30 * x[0], reshape=False),
    "rotate, planes": lambda x: ndimage.rotate(plane(x).reshape(3, 2, 6), 90, (2, 0)),
    "map_coordinates": lambda x: ndimage.map_coordinates(plane(x), points(x)),
}  # fmt: skip
THOROUGH = ("Pchip", "interp1d")
SLOW = (
    "splrep",
    "UnivariateSpline",
    "a surface from outside",
    "zoom, whole pixels",
    "affine_transform",
    "rotate, planes",
    "rotate, same shape",
)


@pytest.mark.parametrize("name", mostly_exhaustive(CALLS, CALLS.keys() - SLOW))
def test_value_and_slope(name):
    check_first_order(CALLS[name], X)


@pytest.mark.parametrize("name", mostly_exhaustive(CALLS, THOROUGH))
def test_second_order_batches_and_loops(name):
    if name == "rotate":  # the angle decides the shape, which the lanes of a batch must share
        with pytest.raises(fad.FadError, match=r"ndimage\.rotate"):
            fad.vmap(CALLS[name])(np.stack([X, 2 * X]))
    else:
        check_everywhere(CALLS[name], X, tolerance=1e-6)


@pytest.mark.parametrize(
    "mode", ["constant", "grid-constant", "nearest", "reflect", "mirror", "wrap", "grid-wrap"]
)
def test_map_coordinates_at_every_edge(mode):
    random = np.random.default_rng(0)
    at = np.concatenate(
        [
            random.uniform(-25, 30, (2, 60)),
            random.uniform(-2, 7, (2, 60)),
            np.tile(np.arange(-13, 14, 0.5), (2, 1)),
        ],
        1,
    )
    long = random.normal(size=200)

    def f(image, at):
        each = [ndimage.map_coordinates(image, at, order=k, mode=mode, cval=0.7) for k in range(6)]
        each += [ndimage.map_coordinates(long, 9 * at[:1], order=k, mode=mode) for k in (2, 5)]
        return [*each, ndimage.map_coordinates(image, at, mode=mode, prefilter=False)]

    for k, pair in enumerate(zip(fad.jit(f, backend="numpy")(IMAGE[:5], at), f(IMAGE[:5], at), strict=True)):
        np.testing.assert_allclose(*pair, atol=1e-11, err_msg=str(k))


def test_the_last_pixel_has_the_slope_before_it():
    sample = lambda at: ndimage.map_coordinates(X, at[None], order=1).sum()
    agree(fad.grad(sample, backend="numpy")(np.array([0.0, 5.0])), np.diff(X)[[0, -1]], 1e-15)


def test_a_table_with_a_nan_gives_nan():
    table = ip.interp1d(GRID, np.where(GRID > 2.5, np.nan, X), "cubic")
    assert np.isnan(table(1.0)) and np.isnan(fad.jit(lambda t: table(t), backend="numpy")(1.0))


def test_a_cubic_grid_is_the_exact_spline():
    exact = on_grid(X, "cubic_legacy", fill_value=None)
    agree(fad.jit(lambda x: on_grid(x, "cubic", fill_value=None), backend="numpy")(X), exact, 1e-12)


def test_compiled():
    loss = lambda x: sum(np.sum(CALLS[name](x) ** 2) for name in ("natural", "grid", "map_coordinates"))
    value, gradient = fad.value_and_grad(loss)(X)
    agree(value, loss(X), 1e-12)
    agree(gradient, fad.grad(loss, backend="numpy")(X), 1e-10)


def test_a_spline_is_returned_as_scipys_own():
    make = fad.jit(lambda x: ip.CubicSpline(GRID, x), backend="numpy")
    for x in (X, X * X):
        agree(make(x).roots(), ip.CubicSpline(GRID, x).roots(), 1e-12)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: ip.CubicSpline(x, GRID)(1.0), "increasing"),
        (lambda x: ip.interp1d(GRID, GRID)(1 / (x - 0.9)), "range"),
        (lambda x: ip.RegularGridInterpolator([GRID], GRID)(1 / (x - 0.9)), "out of bounds"),
    ],
)
def test_bad_values_raise_on_any_call(f, message):
    compiled = fad.jit(f, backend="numpy")
    compiled(GRID + 2)
    with pytest.raises(ValueError, match=message):
        compiled(X)

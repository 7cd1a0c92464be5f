"""A function of NumPy or SciPy without a traced form is differentiated through its source, or refused by name."""

import sys

import numpy as np
import pytest
from scipy import (
    cluster,
    fft,
    integrate,
    interpolate,
    linalg,
    ndimage,
    optimize,
    signal,
    sparse,
    spatial,
    special,
    stats,
)
from scipy.sparse import linalg as sparse_linalg

import fad

GRID = np.arange(6.0)
AT = np.array([0.3, 1.7, 4.2])
POINT = np.array([0.7, 1.9, 1.2, 2.8, 3.3, 2.1])


def matrix(x):
    return np.outer(x[:3], x[3:]) / 4 + np.diag([3.0, 5, 8])


def plane(x):
    return np.outer(x, x[::-1]) + np.eye(6)


CALLS = {
    "BSpline": lambda x: interpolate.BSpline(np.arange(10.0), x, 3)(AT + 2),
    "BSpline.at": lambda x: interpolate.BSpline(np.arange(10.0), POINT, 3)(x + 2),
    "PchipInterpolator": lambda x: interpolate.PchipInterpolator(GRID, x)(AT),
    "PchipInterpolator.at": lambda x: interpolate.PchipInterpolator(GRID, POINT)(x),
    "CubicSpline": lambda x: interpolate.CubicSpline(GRID, x)(AT),
    "CubicSpline.at": lambda x: interpolate.CubicSpline(GRID, POINT)(x),
    "CubicHermiteSpline": lambda x: interpolate.CubicHermiteSpline(GRID, x, POINT)(AT),
    "Akima1DInterpolator": lambda x: interpolate.Akima1DInterpolator(GRID, x)(AT),
    "PPoly": lambda x: interpolate.PPoly(x.reshape(2, 3), [0, 1, 2, 5])(AT),
    "BPoly": lambda x: interpolate.BPoly(x.reshape(2, 3), [0, 1, 2, 5])(AT),
    "make_interp_spline": lambda x: interpolate.make_interp_spline(GRID, x)(AT),
    "UnivariateSpline": lambda x: interpolate.UnivariateSpline(GRID, x, s=0)(AT),
    "splrep": lambda x: interpolate.splev(AT, interpolate.splrep(GRID, x)),
    "interp1d": lambda x: interpolate.interp1d(GRID, x)(AT),
    "interp1d.cubic": lambda x: interpolate.interp1d(GRID, x, "cubic")(AT),
    "RegularGridInterpolator": lambda x: interpolate.RegularGridInterpolator((GRID, GRID), plane(x))(
        [[1.2, 3.4]]
    ),
    "RectBivariateSpline": lambda x: interpolate.RectBivariateSpline(GRID, GRID, plane(x))(AT, AT),
    "RBFInterpolator": lambda x: interpolate.RBFInterpolator(GRID[:, None], x)(AT[:, None]),
    "BarycentricInterpolator": lambda x: interpolate.BarycentricInterpolator(GRID, x)(AT),
    "KroghInterpolator": lambda x: interpolate.KroghInterpolator(GRID, x)(AT),
    "griddata": lambda x: interpolate.griddata(np.c_[GRID, POINT], x, [[2.0, 2.0]]),
    "fsolve": lambda x: optimize.fsolve(lambda y: y * y - x, np.ones(6)),
    "fsolve.args": lambda x: optimize.fsolve(lambda y, p: y * y - p, 1.0, args=(x[0],)),
    "root": lambda x: optimize.root(lambda y: y * y - x, np.ones(6)).x,
    "brentq": lambda x: optimize.brentq(lambda y: y * y - x[0], 0, 4),
    "bisect": lambda x: optimize.bisect(lambda y: y * y - x[0], 0, 4),
    "root_scalar": lambda x: optimize.root_scalar(lambda y: y * y - x[0], bracket=(0, 4)).root,
    "fixed_point": lambda x: optimize.fixed_point(lambda y: np.cos(y) * x[0], 0.5),
    "minimize": lambda x: optimize.minimize(lambda y: (y[0] - x[0]) ** 2, [0.0]).x,
    "minimize.bounded": lambda x: optimize.minimize(lambda y: (y[0] - x[0]) ** 2, [0.0], bounds=[(-5, 5)]).x,
    "minimize_scalar": lambda x: optimize.minimize_scalar(lambda y: np.cosh(y - x[0])).x,
    "fminbound": lambda x: optimize.fminbound(lambda y: np.cosh(y - x[0]), 0, 3),
    "least_squares": lambda x: optimize.least_squares(lambda y: y * GRID - x, [1.0]).x,
    "curve_fit": lambda x: optimize.curve_fit(lambda t, a: a * t, GRID, x)[0],
    "nnls": lambda x: optimize.nnls(matrix(x), AT)[0],
    "linprog": lambda x: optimize.linprog([-1.0], [[1.0]], x[:1]).x,
    "rosen": lambda x: optimize.rosen(x),
    "quad": lambda x: integrate.quad(lambda t: np.exp(-x[0] * t), 0, 1)[0],
    "quad.limit": lambda x: integrate.quad(np.exp, 0, x[0])[0],
    "fixed_quad": lambda x: integrate.fixed_quad(lambda t: np.exp(-x[0] * t), 0, x[1])[0],
    "odeint": lambda x: integrate.odeint(lambda y, t: -x[0] * y, [1.0], AT),
    "simpson": lambda x: integrate.simpson(x**2, x=GRID),
    "cumulative_trapezoid": lambda x: integrate.cumulative_trapezoid(x**2, GRID),
    "eigvals": lambda x: np.sort(np.linalg.eigvals(matrix(x)).real),
    "eig": lambda x: np.sort(np.linalg.eig(matrix(x))[0].real),
    "roots": lambda x: np.sort(np.abs(np.roots(x))),
    "rfft": lambda x: np.abs(np.fft.rfft(x)),
    "fftshift": lambda x: np.fft.fftshift(x) * GRID,
    "polydiv": lambda x: np.polydiv(x, AT)[0],
    "chebfit": lambda x: np.polynomial.chebyshev.chebfit(GRID, x, 2),
    "histogram2d": lambda x: np.histogram2d(GRID, POINT, 2, weights=x)[0] * [1, 2],
    "emath.sqrt": lambda x: np.emath.sqrt(x),
    "setxor1d": lambda x: np.setxor1d(x, AT),
    "sqrtm": lambda x: linalg.sqrtm(matrix(x)),
    "logm": lambda x: linalg.logm(matrix(x)),
    "schur": lambda x: linalg.schur(matrix(x))[0],
    "lu": lambda x: linalg.lu(matrix(x))[2],
    "polar": lambda x: linalg.polar(matrix(x))[1],
    "hankel": lambda x: linalg.hankel(x),
    "solve_banded": lambda x: linalg.solve_banded((1, 1), np.stack([x, x + 9, x]), GRID),
    "solve_toeplitz": lambda x: linalg.solve_toeplitz(x[:3], AT),
    "solve_continuous_lyapunov": lambda x: linalg.solve_continuous_lyapunov(matrix(x), np.eye(3)),
    "dgemv": lambda x: linalg.blas.dgemv(1.0, matrix(x), AT),
    "dct": lambda x: fft.dct(x),
    "lfilter": lambda x: signal.lfilter([1, 0.5], [1, 0.2], x),
    "convolve": lambda x: signal.convolve(x, AT),
    "fftconvolve": lambda x: signal.fftconvolve(x, AT),
    "convolve2d": lambda x: signal.convolve2d(plane(x), np.eye(2)),
    "savgol_filter": lambda x: signal.savgol_filter(x, 5, 2),
    "detrend": lambda x: signal.detrend(x) ** 2,
    "medfilt": lambda x: signal.medfilt(x),
    "gaussian_filter": lambda x: ndimage.gaussian_filter(x, 1.0) ** 2,
    "gaussian_filter.sigma": lambda x: ndimage.gaussian_filter(POINT, x[0]) ** 2,
    "map_coordinates": lambda x: ndimage.map_coordinates(POINT, x[None]),
    "center_of_mass": lambda x: ndimage.center_of_mass(x)[0],
    "csr_matrix": lambda x: sparse.csr_matrix(matrix(x)) @ AT,
    "diags": lambda x: sparse.diags(x) @ GRID,
    "spsolve": lambda x: sparse_linalg.spsolve(sparse.csc_matrix(plane(POINT)), x),
    "cg": lambda x: sparse_linalg.cg(np.diag(POINT), x, rtol=1e-12)[0],
    "KDTree": lambda x: spatial.KDTree(x.reshape(3, 2)).query([0.0, 0.0])[0],
    "ConvexHull": lambda x: spatial.ConvexHull(x.reshape(3, 2)).volume,
    "Rotation": lambda x: spatial.transform.Rotation.from_rotvec(x[:3]).apply(AT),
    "cosine": lambda x: spatial.distance.cosine(x, GRID),
    "linkage": lambda x: cluster.hierarchy.linkage(x.reshape(3, 2))[:, 2],
    "jv": lambda x: special.jv(1, x),
    "gammainc": lambda x: special.gammainc(2, x),
    "lambertw": lambda x: special.lambertw(x).real,
    "zeta": lambda x: special.zeta(x + 1),
    "skew": lambda x: stats.skew(x),
    "zscore": lambda x: stats.zscore(x) * GRID,
    "entropy": lambda x: stats.entropy(x),
    "pearsonr": lambda x: stats.pearsonr(x, GRID)[0],
    "linregress": lambda x: stats.linregress(GRID, x).slope,
    "gaussian_kde": lambda x: stats.gaussian_kde(x)(AT),
    "wasserstein_distance": lambda x: stats.wasserstein_distance(x, AT),
    "norm.fit": lambda x: stats.norm.fit(x)[1],
    "gamma.ppf": lambda x: stats.gamma.ppf(0.3, x),
}

QUICK = "BSpline BSpline.at PchipInterpolator PchipInterpolator.at fsolve root curve_fit eigvals KDTree jv rosen".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.exhaustive) for name in CALLS]
)
@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning", "ignore::fad.GradientWarning")
def test_a_call_is_right_or_is_refused_at_the_users_line(name, capfd, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    total = lambda x: np.sum(CALLS[name](x))
    try:
        gradient = fad.grad(total, backend="numpy")(POINT.copy())
    except fad.UnsupportedError as error:
        assert error.what.startswith("fad cannot trace ") and error.source[0] == __file__
        assert "errstate" not in str(error) and "Tracer" not in str(error)
    else:
        expected = [(total(POINT + step) - total(POINT - step)) / 2e-5 for step in 1e-5 * np.eye(6)]
        np.testing.assert_allclose(gradient, expected, 1e-5, 1e-4)
    assert capfd.readouterr().err == "" and sys.excepthook is sys.__excepthook__


@pytest.mark.parametrize("name", ["BPoly", "linkage"])
def test_a_refusal_names_what_the_user_called(name):
    with pytest.raises(fad.UnsupportedError, match=rf"^fad cannot trace [\w.]*{name}\.\n"):
        fad.grad(lambda x: np.sum(CALLS[name](x)))(POINT)


def test_a_librarys_own_complaint_about_plain_values_is_kept():
    with pytest.raises(ValueError, match="strictly increasing"):
        fad.grad(lambda x: x * interpolate.PchipInterpolator(-GRID, POINT)(0.5))(1.0)

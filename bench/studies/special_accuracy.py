"""Errors of special functions, their gradients and their Hessians against mpmath.

python -m bench.studies.special_accuracy [--backend numpy] [name ...]
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy import special, stats

import fad


class Case(NamedTuple):
    function: Callable
    exact: Callable
    points: list  # each has a number for each argument


def lower_gamma(a, x):
    return mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def upper_gamma(a, x):
    with mp.extradps(int(max(x - a - a * mp.log(x / a), 0) / 2) + 15):
        return 1 - lower_gamma(a, x)


def lower_beta(a, b, x):
    """By the continued fraction of DLMF 8.17.22, since mpmath's own series is slow for large shapes."""
    if x * (a + b + 2) > a + 1:
        return 1 - lower_beta(b, a, 1 - x)
    fraction, c, d = mp.mpf(1), mp.mpf(1), mp.mpf(0)
    for n in itertools.count(1):
        m = n // 2
        term = x * (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) / ((a + n - 1) * (a + n))
        c, d = 1 + term / c, 1 / (1 + term * d)
        fraction *= c * d
        if n % 2 and abs(c * d - 1) < 100 * mp.eps:
            return x**a * (1 - x) ** b / (a * mp.beta(a, b) * fraction)


def student(df, t):
    tail = lower_beta(df / 2, mp.mpf(0.5), df / (df + t * t)) / 2
    return tail if t < 0 else 1 - tail


def inverse(probability, estimate):
    """By the secant method over logarithms, from SciPy's estimate."""

    def exact(*arguments):
        *shapes, q = arguments
        start = mp.mpf(estimate(*map(float, arguments)))
        miss = lambda u: mp.log(probability(*shapes, start * mp.exp(u)) / q)
        return start * mp.exp(mp.findroot(miss, (0, 1e-14), tol=mp.mpf(10) ** -50, verify=False))

    return exact


def spherical(bessel, n):
    return lambda x: mp.sqrt(mp.pi / (2 * x)) * bessel(n + 0.5, x)


def faddeeva(z):
    return mp.exp(-z * z) * mp.erfc(-1j * z)


def voigt(x, sigma, gamma):
    return faddeeva(mp.mpc(x, gamma) / (sigma * mp.sqrt(2))).real / (sigma * mp.sqrt(2 * mp.pi))


def along(function, exact, direction, *points):
    """A complex function on a ray, as the real function Re + Im of the distance."""
    total = lambda f: lambda r: (lambda w: w.real + w.imag)(f(r * direction))
    return Case(total(function), total(exact), list(points))


def of_order(function, exact, order, *points):
    return Case(lambda x: function(order, x), lambda x: exact(order, x), list(points))


def logarithm(exact):
    return lambda *arguments: mp.log(exact(*arguments))


LOWER = [
    (1e-3, 1e-100),
    (0.01, 0.6),
    (0.5, 1e-8),
    (1, 0.99),
    (2, 1.5),
    (3, 5),
    (9.5, 9.4),
    (50, 1e-3),
    (2e4, 1.99e4),
]
UPPER = [(1e-6, 0.3), (1e-3, 1), (0.5, 600), (1, 1.01), (2, 2.5), (3, 0.4), (40, 300), (2e4, 2.1e4)]
BETA = [
    (1e-3, 0.02, 1e-50), (0.5, 0.7, 0.3), (1, 1, 0.6), (2, 3, 0.9), (0.2, 1e6, 1e-7), (1e6, 2.5, 1 - 1e-4),
    (30, 12, 1e-6), (500, 0.01, 0.9), (4e3, 6e3, 0.395), (4e3, 6e3, 0.3),
]  # fmt: skip
STUDENT = [(0.3, -1e6), (1, -2), (2, -1e-3), (4, 1.2), (30, -1e5), (1e3, -20), (1e3, -1.5)]
FISHER = [(0.5, 3, 1e-9), (2.5, 4, 1.5), (10, 300, 0.1), (400, 7, 3)]
ORDERS = [
    (0.01, 1e-6),
    (0.3, 0.05),
    (0.6, 1e-12),
    (1.4, 2),
    (0.02, 10),
    (-2.3, 1.5),
    (3.2, 18),
    (2.4, 300),
    (40.3, 1),
    (150.2, 90),
]
WAVES = [1e-7, 0.3, 1.9, 2.1, 17, 300]
CARLSON = [(1, 1, 1), (1e-12, 2, 0.3), (0.4, 1e20, 3), (5, 0.1, 1e-9)]
AMPLITUDES = [(1e-3, 0.3), (0.9, 1e-9), (1.5, 0.999), (-8, 0.6), (2, -50)]

CASES = {
    "j0": Case(special.j0, mp.j0, WAVES),
    "j1": Case(special.j1, mp.j1, WAVES),
    "y0": Case(special.y0, lambda x: mp.bessely(0, x), WAVES),
    "y1": Case(special.y1, lambda x: mp.bessely(1, x), WAVES),
    "jv": of_order(special.jv, mp.besselj, 2.3, *WAVES),
    "yv": of_order(special.yv, mp.bessely, 0.3, *WAVES),
    "yn": of_order(special.yn, mp.bessely, 3, *WAVES),
    "k1": Case(special.k1, lambda x: mp.besselk(1, x), WAVES),
    "k0e": Case(special.k0e, lambda x: mp.besselk(0, x) * mp.exp(x), WAVES),
    "iv": Case(special.iv, mp.besseli, ORDERS),
    "kv": Case(special.kv, mp.besselk, ORDERS),
    "ive": Case(special.ive, lambda v, x: mp.besseli(v, x) * mp.exp(-x), ORDERS),
    "kve": Case(special.kve, lambda v, x: mp.besselk(v, x) * mp.exp(x), ORDERS),
    "spherical_jn": Case(lambda x: special.spherical_jn(2, x), spherical(mp.besselj, 2), WAVES),
    "spherical_yn": Case(lambda x: special.spherical_yn(0, x), spherical(mp.bessely, 0), WAVES),
    "spherical_in": Case(lambda x: special.spherical_in(1, x), spherical(mp.besseli, 1), WAVES),
    "spherical_kn": Case(lambda x: special.spherical_kn(3, x), spherical(mp.besselk, 3), WAVES),
    "gammainc": Case(special.gammainc, lower_gamma, LOWER),
    "gammaincc": Case(special.gammaincc, upper_gamma, UPPER),
    "gammaincinv": Case(
        special.gammaincinv, inverse(lower_gamma, special.gammaincinv), [(0.05, 0.3), (2, 0.9), (30, 1e-100)]
    ),
    "gammainccinv": Case(
        special.gammainccinv, inverse(upper_gamma, special.gammainccinv), [(0.5, 1e-100), (300, 0.4)]
    ),
    "betainc": Case(special.betainc, lower_beta, BETA),
    "betaincinv": Case(
        special.betaincinv, inverse(lower_beta, special.betaincinv), [(0.3, 2.5, 0.2), (40, 7.5, 1e-80)]
    ),
    "gamma.logcdf": Case(lambda a, x: stats.gamma.logcdf(x, a), logarithm(lower_gamma), [*LOWER, (2, 40)]),
    "gamma.logsf": Case(lambda a, x: stats.gamma.logsf(x, a), logarithm(upper_gamma), [*UPPER[1:], (9, 0.1)]),
    "beta.logsf": Case(
        lambda a, b, x: stats.beta.logsf(x, a, b),
        lambda a, b, x: mp.log(lower_beta(b, a, 1 - x)),
        [(2.5, 90, 0.99), (0.5, 3.5, 0.01)],
    ),
    "t.cdf": Case(lambda df, t: stats.t.cdf(t, df), student, STUDENT),
    "t.logcdf": Case(lambda df, t: stats.t.logcdf(t, df), logarithm(student), STUDENT),
    "t.ppf": Case(
        lambda df, q: stats.t.ppf(q, df), inverse(student, special.stdtrit), [(3, 1e-30), (12, 0.975)]
    ),
    "f.cdf": Case(
        lambda m, n, x: stats.f.cdf(x, m, n),
        lambda m, n, x: lower_beta(m / 2, n / 2, m * x / (m * x + n)),
        FISHER,
    ),
    "poisson.logsf": Case(
        lambda mu: stats.poisson.logsf(7, mu), lambda mu: mp.log(lower_gamma(8, mu)), [1e-20, 6, 40]
    ),
    "binom.cdf": Case(
        lambda p: stats.binom.cdf(7, 60, p), lambda p: lower_beta(53, 8, 1 - p), [0.01, 0.1, 0.999]
    ),
    "expi": Case(special.expi, mp.ei, [-600, -1, 1e-30, 2, 600]),
    "exp1": Case(special.exp1, mp.e1, [1e-30, 2, 600]),
    "lambertw": Case(lambda x: special.lambertw(x).real, mp.lambertw, [-0.36, -1e-20, 1, 1e100]),
    "lambertw, k=-1": Case(
        lambda x: special.lambertw(x, -1).real, lambda x: mp.lambertw(x, -1), [-0.36, -1e-100]
    ),
    "ellipk": Case(special.ellipk, mp.ellipk, [-1e10, -1, 1e-12, 0.5, 1 - 1e-12]),
    "ellipe": Case(special.ellipe, mp.ellipe, [-1e10, -1, 1e-12, 0.5, 1 - 1e-12]),
    "ellipkinc": Case(special.ellipkinc, mp.ellipf, AMPLITUDES),
    "ellipeinc": Case(special.ellipeinc, mp.ellipe, AMPLITUDES),
    "elliprf": Case(special.elliprf, mp.elliprf, CARLSON),
    "elliprd": Case(special.elliprd, mp.elliprd, CARLSON),
    "elliprj": Case(special.elliprj, mp.elliprj, [(1, 1, 1, 1), (1e-6, 2, 0.3, 50), (4, 1e6, 3, 1e-3)]),
    "airy, Ai": Case(lambda x: special.airy(x)[0], mp.airyai, [-50, -1, 1e-3, 3, 90]),
    "airy, Bi'": Case(lambda x: special.airy(x)[3], lambda x: mp.airybi(x, 1), [-50, -1, 1e-3, 3, 90]),
    "zeta": Case(special.zeta, mp.zeta, [-61.3, -3, -0.3, -0.2, 0.5, 1 + 1e-9, 2, 40]),
    "zeta, Hurwitz's": Case(special.zeta, mp.zeta, [(1.001, 0.01), (2.5, 3), (3.5, 1e6), (20, 12)]),
    "hyp1f1": Case(
        lambda x: special.hyp1f1(0.7, 2.2, x), lambda x: mp.hyp1f1(0.7, 2.2, x), [-1e4, -3, 0.1, 500]
    ),
    "hyp2f1": Case(
        lambda x: special.hyp2f1(0.7, 1.25, 2.2, x),
        lambda x: mp.hyp2f1(0.7, 1.25, 2.2, x),
        [-1e6, -0.8, 0.1, 0.999],
    ),
    "wofz": along(special.wofz, faddeeva, 0.75 + 0.5j, -9, -1, 0.01, 2, 7, 7.5, 1e4),
    "voigt_profile": Case(
        special.voigt_profile,
        voigt,
        [(0.3, 1, 0.5), (-4, 1, 1e-3), (9, 1, 0.1), (10, 1, 1e-12), (1e4, 0.5, 2), (1, 1e-3, 2)],
    ),
}


@functools.cache
def exact_orders(name):
    """The values, gradients and Hessians at a case's points, by central differences in 76 digits."""
    _, exact, points = CASES[name]
    orders = [], [], []
    with mp.workdps(76):
        for point in np.array(points, float).reshape(len(points), -1):
            steps = [abs(mp.mpf(x)) * mp.mpf(10) ** -15 * min(1, abs(1 - x) * 1e3 or 1) for x in point]
            at = functools.cache(
                lambda *moves, p=point, h=steps: (
                    exact(*(x + m * s for x, m, s in zip(p, moves, h, strict=True))).real
                )
            )
            units = np.eye(len(point), dtype=int)
            f = lambda moves, at=at: at(*moves.tolist())
            bend = lambda u, f=f: f(u) + f(-u) - 2 * f(0 * u)
            mixed = lambda u, v, bend=bend: (
                bend(u) if (u == v).all() else (bend(u + v) - bend(u) - bend(v)) / 2
            )
            pairs = list(zip(units, steps, strict=True))
            orders[0].append(f(0 * units[0]))
            orders[1].append([(f(u) - f(-u)) / (2 * h) for u, h in pairs])
            orders[2].append([[mixed(u, v) / (h * k) for v, k in pairs] for u, h in pairs])
    return [np.array(order, float) for order in orders]


def errors(name, backend):
    """For each order, the relative error of every component at every point. It is absolute where 0 is exact."""
    function, _, points = CASES[name]
    scalar = lambda point: function(*point)
    orders = lambda point: (scalar(point), fad.grad(scalar)(point), fad.hessian(scalar)(point))
    found = fad.jit(fad.vmap(orders), backend=backend)(np.array(points, float).reshape(len(points), -1))
    relative = lambda x, exact: abs(x - exact) / np.where(exact == 0, 1, abs(exact))
    return list(map(relative, found, exact_orders(name)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    for name in options.names:
        worst = [error.reshape(len(error), -1).max(1) for error in errors(name, options.backend)]
        print(
            f"{name:16}",
            *(f"{e.max():.0e} at {CASES[name].points[e.argmax()]!s:22}" for e in worst),
            flush=True,
        )


if __name__ == "__main__":
    main()

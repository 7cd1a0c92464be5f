"""The operator table's rows for linear algebra and SciPy. Size 3 is computed inline and size 6 by LAPACK."""

import functools

import numpy as np
import scipy.linalg
from scipy import special, stats

POSITIVE = {"low": 0.2, "high": 3.0}
UNIT = {"low": 0.05, "high": 0.95}
COUNTS = np.array([0, 1, 2, 5, 7])


def regular(a):
    """Well conditioned, and in need of row exchanges."""
    n = a.shape[-1]
    return a + (2 * n * np.roll(np.eye(n), 1, axis=0)).astype(a.dtype)


def definite(a):
    """Not symmetric, so that it matters which triangle is read. Its eigenvalues lie well apart."""
    n = a.shape[-1]
    return a + np.diag(2.0 * n + 5 * np.arange(n)).astype(a.dtype)


def joined(arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


def summed(*names):
    return lambda *args: sum(getattr(special, name)(*args) for name in names)


def double(x):
    """SciPy's distributions compute partly in their parameters' dtype."""
    return x.astype(np.float64)


def systems(row, n):
    square, linalg = (n, n), np.linalg
    return [
        row(f"solve {n}", lambda a, b: linalg.solve(regular(a), b), (2, n, n), (n, 2)),
        row(f"inv {n}", lambda a: linalg.inv(regular(a)), square),
        row(f"slogdet {n}", lambda a: joined(linalg.slogdet(regular(a))), square),
        row(f"det {n}", linalg.det, (2, n, n)),
        row(f"cholesky {n}", lambda a: linalg.cholesky(definite(a)), (2, n, n)),
        row(
            f"solve_triangular {n}",
            lambda a, b: scipy.linalg.solve_triangular(definite(a), b, trans="T"),
            square,
            (n, 5),
        ),
        row(
            f"cho_solve {n}",
            lambda a, b: scipy.linalg.cho_solve(scipy.linalg.cho_factor(definite(a)), b),
            square,
            (n,),
        ),
    ]


def from_scipy(row):
    """Special functions whose values come from its compiled code."""
    slow = functools.partial(row, is_slow=True)
    return [
        row(
            "Bessel, whole orders",
            lambda x: summed("j0", "j1", "y0", "y1")(x) + special.jv(2, x) + special.yn(3, x),
            (9,),
            **POSITIVE,
        ),
        slow(
            "Bessel, modified",
            lambda x: summed("k0", "k1", "k0e", "k1e")(x) + special.kn(2, x),
            (9,),
            **POSITIVE,
        ),
        slow("Bessel, any order", lambda x: summed("jv", "yv", "jve", "yve")(0.75, x), (9,), **POSITIVE),
        slow("iv and kve", summed("iv", "kve"), (9,), (9,), **POSITIVE),
        slow("ive and kv", summed("ive", "kv"), (3, 1), (5,), **POSITIVE),
        row(
            "Bessel, spherical",
            lambda x: summed(*(f"spherical_{k}n" for k in "jyik"))(COUNTS % 3, x),
            (5,),
            **POSITIVE,
        ),
        slow("incomplete gamma", summed("gammainc", "gammainccinv"), (9,), (9,), **UNIT),
        slow("incomplete beta", summed("betaincc", "betaincinv"), (9,), (), (9,), low=0.3, high=0.8),
        slow(
            "t and F",
            lambda x, n: special.stdtr(n, x - 1) + special.fdtrc(n, 2 * n, x),
            (9,),
            (9,),
            **POSITIVE,
        ),
        slow(
            "exponential integrals",
            lambda x: (
                summed("expi", "exp1", "wrightomega")(x) + special.expn(COUNTS, x) + special.lambertw(x).real
            ),
            (5,),
            **POSITIVE,
        ),
        row(
            "airy, sici and fresnel",
            lambda x: joined([*special.airy(x), *special.sici(x), *special.shichi(x), *special.fresnel(x)]),
            (9,),
            **POSITIVE,
        ),
        slow("complete elliptic", summed("ellipk", "ellipe", "ellipkm1"), (9,), **UNIT),
        slow(
            "incomplete elliptic",
            lambda u, m: summed("ellipkinc", "ellipeinc")(5 * u, m) + sum(special.ellipj(5 * u, m)),
            (9,),
            (9,),
            **UNIT,
        ),
        slow(
            "Carlson's",
            lambda x, y: special.elliprg(x, y, 1) + special.elliprj(x, 2, 1, y) + special.elliprc(x, -y),
            (9,),
            (9,),
            **POSITIVE,
        ),
        slow("zeta", lambda s, q: special.zeta(1 + s, q) + special.zetac(-s), (9,), (9,), **POSITIVE),
        slow(
            "hypergeometric",
            lambda x: (
                special.hyp0f1(2.5, x)
                + summed("hyp1f1", "hyperu")(0.5, 1.5, x)
                + special.hyp2f1(1, 2, 3.5, -x)
            ),
            (9,),
            **UNIT,
        ),
        slow(
            "Faddeeva's",
            lambda x, s: (
                special.voigt_profile(4 * x, s, s * x)
                + summed("dawsn", "erfi")(x)
                + special.wofz(x + 1j * s).imag
            ),
            (9,),
            (9,),
            **POSITIVE,
        ),
    ]


def rows(row):
    linalg = np.linalg
    return [
        *systems(row, 3),
        *systems(row, 6),
        row(
            "lu_solve",
            lambda a, b: scipy.linalg.lu_solve(scipy.linalg.lu_factor(regular(a)), b),
            (5, 5),
            (5,),
        ),
        row("eigh", lambda a: joined(linalg.eigh(definite(a), "U")), (2, 5, 5)),
        row("eigvalsh", linalg.eigvalsh, (3, 3)),
        row("tall svd", lambda a: joined(linalg.svd(a, full_matrices=False)), (2, 5, 3)),
        row("wide svd", lambda a: joined(linalg.svd(a)), (3, 4)),
        row("svdvals", linalg.svdvals, (4, 6)),
        row("tall qr", lambda a: joined(linalg.qr(a, "complete")), (2, 5, 4)),
        row("wide qr", lambda a: joined(linalg.qr(a)), (3, 5)),
        row("pinv", linalg.pinv, (3, 5)),
        row("lstsq", lambda a, b: joined(linalg.lstsq(a, b)[:2]), (7, 3), (7,)),
        row("norm", lambda a: linalg.norm(a) * linalg.norm(a, 3, axis=0) + linalg.norm(a, 1), (5, 6)),
        row("matrix_power", lambda a: linalg.matrix_power(a, 5), (3, 3)),
        row("expm", scipy.linalg.expm, (5, 5)),
        row("error functions", summed("erf", "erfc", "erfcx", "ndtr", "log_ndtr"), (9,)),
        row("inverse error functions", summed("erfinv", "ndtri", "logit", "entr"), (9,), **UNIT),
        row("expit", summed("expit", "log_expit", "softplus", "exprel"), (9,)),
        row("gamma functions", summed("gamma", "gammaln", "digamma"), (9,), **POSITIVE),
        row(
            "beta functions", summed("betaln", "beta", "xlogy", "xlog1py", "rel_entr"), (9,), (9,), **POSITIVE
        ),
        row("bessel functions", summed("i0", "i1e"), (9,)),
        *from_scipy(row),
        row("logsumexp", lambda x: special.logsumexp(x, axis=1) + special.logsumexp(x), (5, 7)),
        row("softmax", lambda x: special.softmax(x, axis=0) + special.log_softmax(x, axis=1), (5, 7)),
        row(
            "densities",
            lambda x, s: stats.norm.logpdf(double(x), 1, double(s)) + stats.t.logpdf(1.5, 9 * double(s)),
            (9,),
            (9,),
            **POSITIVE,
        ),
    ]

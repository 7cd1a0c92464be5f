"""Where no derivative is asked for, a call gives the library's own value or error, or is refused."""

import numpy as np
import pytest

import fad
from tests.support import bodies

UNDIFFERENTIATED = """
return linalg.toeplitz(m), linalg.circulant(m)
return distance.pdist(m.T, "cosine"), distance.cdist(m.T.copy(), m.T, "correlation")
linalg.blas.daxpy(m[1], v); return m
a = np.ma.array(v); a[1] = 7; return m
a = np.arange(4); np.add.at(a, [0, 2, 2], -abs(v[:3]) - 0.5); return a
a = np.ones(4, np.uint8); np.maximum.at(a, [0], (v[:1] < 9) * 256); return a
return np.var(9 * m, dtype=int), np.mean(9 * m, 0, out=np.zeros(4, int)), np.trim_zeros(np.pad(m, 1))
return (v[0] - np.inf) ** 0.5, (v - np.inf) ** 0.5, v[0] * math.ldexp(v[1] * 1e-300, 1030)
return v * pow(int(9 * v[0]), 5, 7), v * float(fractions.Fraction(v[0]) + 1) * float(decimal.Decimal(v[1]))
"""


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("body", UNDIFFERENTIATED.strip().splitlines())
def test_values_alone(body):
    bodies.check(body)


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("a = np.zeros(2, int); a[0] = v[0] * np.nan", ValueError),
        ("a = np.zeros(2, np.uint8); a[0] = float(v[0]) + 1000", OverflowError),
        ("del v[0]", ValueError),
        ("[1, 2] + float(v[0])", TypeError),
        ("m.T.reshape(-1, copy=False)", ValueError),
        ("m.ravel('Z')", ValueError),
        ("np.concatenate([v, v], out=np.zeros(8, int))", TypeError),
    ],
)
def test_errors_are_numpys(body, error):
    function = bodies.function_of(body)
    for version in (function, fad.jit(function, backend="numpy")):
        with pytest.raises(error):
            version(bodies.POINTS[0].copy())


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return (m.T + 1).ravel('K')", "layout"),
        ("a = linalg.cholesky(m @ m.T); a.ravel()[1] = 9; return a", "layout"),
        ("a = np.einsum('ij,kj->ki', m, m); a.ravel()[1] = 9; return a", "layout"),
        ("a = np.ones(2); s = sparse.csr_array((a, [0, 1], [0, 1, 2])); a[:] = v[:2]; s @ m[:2]", "object"),
        ("a = np.ones(2); p = np.poly1d(a); a[0] = v[0]; return p(1.0)", "object"),
        ("a = np.ma.array(v); v[0] = 5; return a.sum()", "object"),
        ("p = np.poly1d([1.0, 2]); p.coeffs[int(v[0] > 9) :][0] = 5; return p(1.0)", "does not track"),
        ("return v.base is m", "base"),
        ("return v.ctypes.data", "ctypes"),
        ("return as_strided(v, (40,))", "as_strided"),
        ("memoryview(v)[0] = 1.0", "memoryview"),
        ("for x in np.nditer(m, op_flags=['readwrite']): x[...] = 2 * x", "view"),
    ],
)
def test_what_cannot_be_followed_is_refused(body, message):
    with pytest.raises(fad.FadError, match=message) as caught:
        fad.jit(bodies.function_of(body), backend="numpy")(bodies.POINTS[0].copy())
    assert caught.value.source.file == "<cell>" and caught.value.advice


def test_an_item_beyond_int64_is_pythons_int():
    g = fad.jit(lambda v: (np.uint64(2**63) + (v[0] > 0)).item(), backend="numpy")
    assert [int(g(sign * np.ones(2))) for sign in (1, -1)] == [2**63 + 1, 2**63]

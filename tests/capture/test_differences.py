"""Corners of NumPy and Python where a trace once gave something else: layouts, real calls, stored objects, output."""

import contextlib
import io
import warnings

import numpy as np
import pytest

import fad
from tests.support.cells import assert_same, cell, compare, differences

IMPORTS = """
import decimal, fractions, io, contextlib, sys
from numpy.lib.stride_tricks import as_strided
from scipy import linalg, sparse
from scipy.spatial import distance
"""
POINTS = np.random.default_rng(0).normal(size=(2, 3, 4))


def function_of(body):
    return cell(IMPORTS + "def f(m):\n v = m[0]\n " + body.replace("; ", "\n "))["f"]


def check(body, backend="numpy"):
    """Results, and what is left in the argument, are the plain function's."""
    function = function_of(body)
    compiled = fad.jit(function, backend=backend)
    for point in POINTS:
        actual, expected = point.copy(), point.copy()
        with np.errstate(all="ignore"):
            assert_same((compiled(actual), actual), (function(expected), expected))
    return function


TRACED = """
return m.ravel("f"), m.reshape(4, 3, order="f"), m.ravel(None), np.exp(m, order=None)
return m.T.ravel("K"), m.T.ravel("A"), m[::-1].T.ravel("K"), np.eye(3, 4, order="F").ravel("K") * v[0]
a = np.zeros((3, 4), order="F"); a[:] = m; a.ravel()[1] = 9; a.T.ravel()[2] = 8; return a, a.ravel("K")
a = np.add(m.T, 1, order="C"); b = np.add(m, 1, order="F"); a.ravel()[1] = b.ravel()[1] = 9; return a, b
a = m.T @ m; a.ravel()[::5] += v; return a
a = np.linalg.matrix_power(m[:, :3], 1); a *= 2; return a
a = np.float64(v); a[0] = 3; return a
a = b = copy.copy(v[0]); a += 1; return a, b
a = b = np.tensordot(v, v, 1); a += 1; return b, np.squeeze(v[0]), np.flip(v[0]), v[0].reshape(())
return as_strided(m[1], (2, 3), (-16, m.strides[0] // 4)) * 1, as_strided(v, (2, 2)) * 1
as_strided(m, (3,), (40,))[:] *= 2; return m
a = [1.0]; a += v; return a, v[0] * (float(v[0]) == [1, 2])
return linalg.hankel(v, m[1])
return np.maximum.reduce([v, m[1]]), np.hypot.reduce([v, m[2]]), np.hypot.reduce(m[:1]), np.add.outer([v[0], 1], [2, v[1]])
return v == None, v != "auto", np.sort(v, order=None), np.array(v, like=None)
return np.vectorize(lambda x: max(0, x))(9 * m[2]), np.apply_along_axis(lambda x: max(0, 9 * x[0]), 0, m)
return np.linalg.pinv(m, rtol=0.6), np.linalg.lstsq(m, m[:, 0] ** 2, 0.6)[0], linalg.pinv(m, atol=1.0)
"""


@pytest.mark.filterwarnings("error::fad.PerformanceWarning")
@pytest.mark.parametrize("body", TRACED.strip().splitlines())
def test_values_and_gradients(body):
    function = check(body)

    def loss(m):
        leaves = fad.tree.leaves(function(m * 1))
        return sum(np.ravel(x) @ np.cos(np.arange(x.size)) for x in leaves)

    gradient = fad.grad(loss, backend="numpy")(POINTS[0])
    np.testing.assert_allclose(gradient, differences(loss, POINTS[0]), rtol=1e-5, atol=1e-6)


def test_layouts_in_native_code():
    lines = TRACED.strip().splitlines()
    for body in (lines[2], lines[9], lines[10]):
        check(body, "cpu")


def test_a_truncated_pseudo_inverse_has_second_derivatives():
    loss = lambda m: np.sum(np.sin(np.linalg.pinv(m, rtol=0.6)))
    fad.testing.check_grads(loss, (POINTS[0],), order=2)


def test_a_cutoff_that_drops_nothing_stays_finite_at_repeated_singular_values():
    gradient = fad.grad(lambda m: np.trace(np.linalg.pinv(m, rtol=0.1)), backend="numpy")
    np.testing.assert_allclose(gradient(2 * np.eye(3)), -np.eye(3) / 4)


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
    check(body)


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
    function = function_of(body)
    for version in (function, fad.jit(function, backend="numpy")):
        with pytest.raises(error):
            version(POINTS[0].copy())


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
        ("return (np.uint64(2**63) + (v[0] > 0)).item()", "int64"),
    ],
)
def test_what_cannot_be_followed_is_refused(body, message):
    with pytest.raises(fad.FadError, match=message) as caught:
        fad.jit(function_of(body), backend="numpy")(POINTS[0].copy())
    assert caught.value.source.file == "<cell>" and caught.value.advice


def test_an_array_that_overlaps_itself_is_not_updated():
    def function(a):
        a[0, 1] += 1
        return a[1, 0]

    with pytest.raises(fad.UnsupportedError, match="share memory"):
        fad.jit(function, backend="numpy")(np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8)))


# ---- Captured state

OBJECT = "s = types.SimpleNamespace(a=np.ones(3), b=np.ones(3), table=np.ones((3, 2)))\n"
STATE = {
    "arrays that become one": (
        "A, B = np.ones(3), np.ones(3)\nf = lambda x: x[0] * (1 + (A is B))",
        ["B = A", "B = A.copy()"],
    ),
    "lists that become one": ("A, B = [1], [1]\nf = lambda x: x[0] * (1 + (A is not B))", ["B = A"]),
    "a tuple as a default": ("T = 1, 2\ng = lambda t=T: t is T\nf = lambda x: x[0] * g()", ["T = 1, 3"]),
    "equal ranges": ("R = range(0, 3, 2)\nf = lambda x: x[0] * R.stop", ["R = range(0, 4, 2)"]),
    "a longer deque": (
        "D = collections.deque([1.0, 2.0], 2)\ndef f(x):\n D.append(5.0)\n return x[0] * sum(D)",
        ["D = collections.deque([1.0, 2.0], 3)"],
    ),
    "another factory": (
        "D = collections.defaultdict(float)\nf = lambda x: x[0] * D.pop('k', D['k'])",
        ["D.default_factory = lambda: 3.0"],
    ),
    "vectorize": ("g = np.vectorize(lambda v: v)\nf = lambda x: g(x).sum()", ["g.pyfunc = lambda v: v * v"]),
    "numba's loop": (
        "import numba\ng = numba.vectorize(['f8(f8)'])(lambda v: 0 if v < 1 else v)\nf = lambda x: g(x) @ x + g(2)",
        [],
    ),
    "numba's signature": (
        "import numba\ng = numba.njit('i8(f8)')(lambda v: 3 * v)\nf = lambda x: g(x[0]) * x[1]",
        [],
    ),
    "two stored views": (
        OBJECT + "def f(x):\n before, y = s.b @ x, np.ones(3) * 2\n s.a, s.b = y[:], y[::-1]\n return before",
        ["s.a[0] = 5"],
    ),
    "a stored row": (
        OBJECT + "def f(x):\n s.row = s.table[np.argmax(x)]\n return x @ s.table[:, 0]",
        ["s.row[0] = 5"],
    ),
    "a stored generator": (
        OBJECT + "s.k = 1.0\ndef f(x):\n s.draws = np.random.default_rng(0)\n return x[0] * s.k",
        ["s.k = s.draws.random()"] * 2,
    ),
    "a stored closure": (
        OBJECT
        + "s.k = 1.0\ndef f(x):\n seen = []\n s.g = lambda: seen.append(0) or len(seen)\n return x[0] * s.k",
        ["s.k = s.g()"] * 2,
    ),
}


@pytest.mark.parametrize(("source", "changes"), STATE.values(), ids=STATE)
def test_captured_state(source, changes):
    compare(source, changes)


@pytest.mark.parametrize("transform", [fad.jit, fad.grad])
def test_an_argument_may_be_another(transform):
    compiled, a = transform(lambda x, y: x[0] * (2 if x is y else 1), backend="numpy"), np.ones(1)
    with pytest.warns(fad.PerformanceWarning, match="`is`"):
        assert [compiled(a, y).item() for y in (a.copy(), a, a[:])] == [1, 2, 1]


def test_a_view_of_a_changed_dict_is_refused():
    world = cell("D = {'k': 1.0}\nV = D.values()\ndef f(x):\n D['k'] += 1\n return x * sum(V)")
    with pytest.raises(fad.UnsupportedError, match="changed"):
        fad.jit(world["f"], backend="numpy")(1.0)


OUTPUT = """
print("a", v[0]); sys.stdout.write("b"); print("c")
text = io.StringIO(); print(v, file=text); print(len(text.getvalue()))
with contextlib.redirect_stdout(io.StringIO()): print(v)
with np.printoptions(precision=1): print(v)
rows = [[1], {"k": [v]}]; print(rows); rows[0].append(2); rows[1]["k"].clear()
box = types.SimpleNamespace(k=v[0]); print(box); box.k = 3
"""


@pytest.mark.parametrize("body", OUTPUT.strip().splitlines())
def test_output_is_that_of_its_moment(body):
    def printed(function):
        with contextlib.redirect_stdout(io.StringIO()) as text, warnings.catch_warnings(action="ignore"):
            for point in POINTS:
                function(point)
        return text.getvalue()

    function = function_of(body)
    assert printed(fad.jit(function, backend="numpy")) == printed(function)


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
def test_printing_to_a_file_that_the_function_opens(tmp_path):
    name = str(tmp_path / "log")

    def function(x):
        with open(name, "a") as log:
            print(x[0], file=log)
        return x @ x

    gradient = fad.grad(function, backend="numpy")
    assert [gradient(np.array([x])).item() for x in (1.5, 2.5)] == [3, 5]
    assert (tmp_path / "log").read_text() == "1.5\n2.5\n"

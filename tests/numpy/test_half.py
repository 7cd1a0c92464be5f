"""float16 and bfloat16, from NumPy's functions to machine code."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from ml_dtypes import bfloat16

import fad
from tests.backends.cuda.test_operators import compiled
from tests.support.cuda import needs_extra, program_of, why_no_gpu
from tests.support.operators.table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
halves = pytest.mark.parametrize("half", [np.float16, bfloat16])


@pytest.fixture(params=["numpy", "cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "gpu" and why_no_gpu():
        pytest.skip(why_no_gpu())
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", str(int(request.param == "emulator")))
    return request.param if request.param in ("numpy", "cpu") else "cuda"


def every(half):
    return np.arange(2**16, dtype=np.uint16).view(half)


def draw(half, *shape, seed=0):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype(half)


def assert_same(found, expected):
    for x, y in zip(fad.tree.leaves(found), fad.tree.leaves(expected), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        x, y = np.asarray(x).astype(float), np.asarray(y).astype(float)
        np.testing.assert_array_equal(x, y)
        np.testing.assert_array_equal(np.signbit(x) & (x == 0), np.signbit(y) & (y == 0))


def assert_close(found, expected, half, units=4):
    x, y = np.asarray(found).astype(complex), np.asarray(expected).astype(complex)
    size = np.max(np.abs(y[np.isfinite(y)]), initial=0)
    np.testing.assert_allclose(x, y, rtol=0, atol=units * float(ml_dtypes.finfo(half).eps) * size)


@halves
def test_every_value_widens_and_every_tie_rounds_as_in_numpy(half, backend):
    x = every(half)
    ties = (x.astype(float)[1:] + x.astype(float)[:-1]) / 2
    ties = np.concatenate([ties, [65519.99, 65520, 3.3961e38, 3.3962e38, 1e300, -1e-300, np.nan]])
    singles = ties.astype(np.float32)
    near = [np.concatenate([t, np.nextafter(t, np.inf), np.nextafter(t, -np.inf)]) for t in (ties, singles)]
    counts = np.arange(-70_000, 70_000, 7)
    f = lambda x, *wide: (x.astype(np.float32), x.astype(bool), *(y.astype(half) for y in wide))
    assert_same(fad.jit(f, backend=backend)(x, *near, counts), f(x, *near, counts))


@halves
def test_neighbours_of_every_value(half):
    f = lambda x, y: (np.nextafter(x, y), np.nextafter(x, -y), np.nextafter(x, 0), np.spacing(x))
    x, y = every(half), np.full(2**16, np.inf, half)
    assert_same(fad.jit(f, backend="numpy")(x, y), f(x, y))


@halves
def test_each_operation_rounds_as_in_numpy(half, backend):
    def f(x, y, s, at):
        z = (x * y + 0.1) / (np.sqrt(abs(y)) + s) - x**2
        z[::3] += y[::3]
        np.add.at(z, at, x[at])
        return (
            z,
            np.cumsum(z),
            np.where(x > y, z, 1.5)[at],
            np.sort(z),
            z.max(),
            z * np.float32(3),
            half(s * 3),
        )

    arguments = draw(half, 37), draw(half, 37, seed=1), half(0.3), np.array([3, 3, 36, 0, 3])
    assert_same(fad.jit(f, backend=backend)(*arguments), f(*arguments))


@halves
def test_long_sums_are_carried_wide(half):
    x = np.ones((70_000, 2), half)
    total, mean, spread = fad.jit(lambda x: (x[:4096].sum(0), x.mean(), np.var(x * np.array([0, 2], half))))(
        x
    )
    assert_same((total, mean, spread), (np.full(2, 4096, half), half(1), half(1)))


@halves
def test_results_have_the_librarys_dtypes(half):
    def f(a):
        return (
            a @ a,
            np.dot(a, a),
            np.clip(a, 0.0, 1.0),
            np.linalg.norm(a),
            scipy.special.erf(a),
            np.fft.rfft(a),
        )

    a = draw(half, 6, 6)
    for found, expected in zip(fad.jit(f, backend="numpy")(a), f(a), strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected, half)


@pytest.mark.exhaustive
@halves
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_operator(half, row):
    try:
        expected = row.function(*row.arguments(half))
    except TypeError:
        pytest.skip("NumPy has no loop for it")
    found = fad.jit(row.function, backend="numpy")(*row.arguments(half))
    assert found.dtype == expected.dtype
    assert_close(found, expected, half, 6)


@halves
def test_views_and_destinations_are_written_through(half):
    def f(a):
        np.einsum("ii->i", a)[1:] *= 2
        np.matmul(a[1:, 1:].copy(), np.eye(3, dtype=half)[::-1], out=a[:3, :3])
        np.clip(a[0], 0, 1, out=a[0])

    found, expected = draw(half, 4, 4), draw(half, 4, 4)
    fad.jit(f, backend="numpy")(found)
    f(expected)
    assert_same(found, expected)


@needs_extra
@halves
def test_nvidias_compiler_takes_it(half):
    f = fad.grad(lambda w, at, s: np.sum(np.cumsum(np.tanh(w[at] * s), 0).astype(float)))
    assert ".entry" in compiled(program_of(f, draw(half, 50, 8), np.arange(5000) % 50, half(2)))[0]


def test_what_numpy_refuses_is_refused():
    with pytest.raises(fad.DTypeError, match="float16"):
        fad.jit(np.linalg.inv)(np.eye(2, dtype=np.float16))


@halves
def test_gradient_through_a_loop_a_branch_and_lookups(half, backend):
    def loss(w, xs):
        def step(h, x):
            return fad.cond(x[0] > 0, lambda: np.tanh(np.dot(h, w) + x), lambda: h * w[2]), h[1]

        h, seen = fad.scan(step, xs[0], xs)
        return np.sum(h * h) + np.sum(seen) + w[np.array([1, 1])].sum()

    w, xs = draw(half, 6, 6) / 4, draw(half, 5, 6, seed=1)
    found = fad.grad(loss, backend=backend)(w, xs)
    assert found.dtype == half
    assert_close(found, fad.grad(loss, backend="numpy")(w.astype(float), xs.astype(float)), half)


@halves
def test_the_gradient_of_what_every_step_reads_is_summed_wide(half, backend):
    def loss(w, xs):
        own, total = w.astype(half), np.float32(0)
        for x in xs:
            if x > 0:
                total += own.T[int(x), 0] + fad.checkpoint(np.multiply)(own[1, 1], x)
        return total

    xs = np.ones(4096, half)
    for w in (np.ones((2, 2), half), np.ones((2, 2), np.float32)):
        assert_same(fad.grad(loss, backend=backend)(w, xs), np.array([[0, 4096], [0, 4096]], w.dtype))


@halves
def test_every_transformation(half):
    x, options = draw(half, 5), {"backend": "numpy"}
    wide, f = x.astype(float), lambda x: np.sum(np.sin(x))
    results = [
        (fad.vmap(fad.grad(np.sin), **options)(x), np.cos(wide)),
        (fad.jvp(np.sin, (x,), (x,), **options)[1], np.cos(wide) * wide),
        (fad.vjp(np.sin, x, **options)[1](x)[0], np.cos(wide) * wide),
        (fad.jacobian(np.sin, **options)(x), np.diag(np.cos(wide))),
        (fad.hessian(f, **options)(x), np.diag(-np.sin(wide))),
        (fad.hvp(fad.checkpoint(f), **options)(x, x), -np.sin(wide) * wide),
    ]
    for found, expected in results:
        assert found.dtype == half
        assert_close(found, expected, half, 1)


@halves
def test_pythons_loops_captured_arrays_and_varying_lengths(half):
    scale = draw(half, 40)

    def f(x):
        total = half(0)
        for i in range(40):
            total = total + scale[i] * x[0] if scale[i] > 0 else total * 0.5
        return (
            total,
            x[x > 0] * float(ml_dtypes.finfo(x.dtype).eps),
            np.zeros(2, half) + isinstance(total, half),
        )

    compiled = fad.jit(f)
    for n in range(20, 26):
        scale[n] = 1
        assert_same(compiled(draw(half, n, seed=n)), f(draw(half, n, seed=n)))


def test_a_float32_parameter_gets_a_float32_gradient_through_halves():
    x = draw(bfloat16, 9)
    found = fad.grad(lambda w: np.sum(w.astype(bfloat16) * x))(np.ones(9, np.float32))
    assert_same(found, x.astype(np.float32))


def test_numba_is_refused_by_name():
    with pytest.raises(fad.UnsupportedError, match="numba has no float16"):
        fad.jit(lambda x: x + 1).as_numba(np.ones(2, np.float16))


@halves
def test_nan_to_num_replaces_what_numpy_replaces(half):
    x = np.array([np.inf, -np.inf, np.nan, 1], half)
    assert_same(fad.jit(np.nan_to_num, backend="numpy")(x), np.nan_to_num(x))

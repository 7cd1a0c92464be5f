"""Solvers, sparse matrices, splines, filters, rotations, attention in blocks and sparse rows on the device."""

import numpy as np
import pytest
from scipy import integrate, interpolate, ndimage, optimize, signal, sparse, special
from scipy.spatial.transform import Rotation

import fad
from tests.backends.cuda.test_operators import compiled
from tests.support.cuda import assert_same, case, found_in, needs_extra, normal, program_of

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
TIMES = np.linspace(0, 2, 7)
KNOTS, POINTS = np.arange(9.0) ** 1.2, np.linspace(0.1, 11, 30)
PATTERN = sparse.random_array((40, 9), density=0.3, format="coo", rng=0)


def reaction(t, y, p):
    return -p[: len(y)] * y + 0.3 * np.roll(y, 1) * np.cos(t * p[-1])


def solved(method, size=2, **options):
    return lambda p: (
        integrate.solve_ivp(reaction, (0, 2), np.ones(size), method, TIMES, args=(p,), **TIGHT, **options).y
    )


def until_half(p):
    event = lambda t, y, p: y[0] - 0.5
    event.terminal = True
    return integrate.solve_ivp(reaction, (0, 9), np.ones(2), events=event, args=(p,), **TIGHT).t_events[0][0]


def sparse_products(p):
    a = sparse.csr_array((PATTERN.data * p[PATTERN.col], PATTERN.coords), PATTERN.shape)
    return a.T @ np.sin(a @ p) + (a.T @ a + sparse.diags_array(p)).sum(0)


def rotations(p):
    turn = Rotation.from_rotvec(p.reshape(3, 3)) * Rotation.from_euler("xyz", p[:3])
    return (
        turn.inv().apply(p[3:6]) + turn.as_rotvec() + Rotation.from_matrix(turn.as_matrix()).as_euler("zyx")
    )


PROGRAMS = {
    "RK45": solved("RK45"),
    "DOP853": solved("DOP853", 6),
    "Radau": solved("Radau"),
    "Radau with LU": solved("Radau", 6),
    "events": until_half,
    "odeint": lambda p: integrate.odeint(reaction, np.ones(2), TIMES, (p,), tfirst=True, **TIGHT),
    "brentq": lambda p: optimize.brentq(lambda x: x**3 + p[0] * x - p[1], 0, 9),
    "newton": lambda p: optimize.newton(lambda x: x**3 + p[0] * x - p[1], 1.0, tol=1e-13),
    "sparse": sparse_products,
    "CubicSpline": lambda p: interpolate.CubicSpline(KNOTS, p)(POINTS + p[0]),
    "B-spline": lambda p: interpolate.BSpline(np.arange(-3.0, 10) * 2, p, 3)(POINTS, 1),
    "Pchip": lambda p: interpolate.PchipInterpolator(KNOTS, p)(POINTS),
    "lfilter": lambda p: signal.lfilter(p[:3], np.array([4, p[3], p[4]]), np.sin(POINTS * p[5])),
    "sosfiltfilt": lambda p: signal.sosfiltfilt(signal.butter(4, 0.3, output="sos"), np.outer(p, POINTS)),
    "gaussian_filter": lambda p: ndimage.gaussian_filter(np.sin(np.outer(p, POINTS)), 1.5),
    "rotations": rotations,
}
QUICK = {"sparse", "lfilter"}
P = 1 + normal(9) / 5


def loss_of(name):
    return lambda p: np.sum(np.sin(PROGRAMS[name](p)))


@pytest.mark.parametrize(
    ("name", "where"),
    [
        case(name, where, always=name in QUICK and where == "one block")
        for name in PROGRAMS
        for where in ("one block", "grid")
    ],
)
def test_values_are_scipys_and_slopes_their_differences(device, request, name, where):
    if where == "grid":
        request.getfixturevalue("whole_grid")
    loss, direction = loss_of(name), normal(9, seed=1)
    function = fad.value_and_grad(loss)
    value, slope = function(fad.to_device(P))
    assert function.cache_info().traces == 1, "a failed check has had the call interpreted"
    assert float(value) == pytest.approx(loss(P), rel=1e-6)
    difference = (loss(P + 1e-4 * direction) - loss(P - 1e-4 * direction)) / 2e-4
    assert np.asarray(slope) @ direction == pytest.approx(difference, rel=1e-4)


@needs_extra
@pytest.mark.parametrize(
    "name", [case(name, always=False) for name in ("RK45", "Radau with LU", "brentq", "CubicSpline")]
)
def test_they_compile(name):
    compiled(program_of(fad.value_and_grad(loss_of(name)), P))


def test_the_members_of_a_batch_of_root_finders_run_side_by_side(device):
    function = fad.vmap(lambda c: optimize.brentq(lambda x: x**3 - c, 0, 9))
    cubes = 1 + np.abs(normal(600))
    assert max(kernel.block.extent for kernel in found_in(program_of(function, cubes))) > 1
    np.testing.assert_allclose(function(fad.to_device(cubes)), np.cbrt(cubes), 1e-11)
    cubes[300] = -1
    with pytest.raises(ValueError, match="different signs"):
        function(fad.to_device(cubes))


@pytest.mark.exhaustive
def test_an_ensemble_of_adaptive_solves(device):
    rates = 1 + normal(40, 9) / 5
    found = fad.vmap(loss_of("RK45"))(fad.to_device(rates))
    np.testing.assert_allclose(found, [*map(loss_of("RK45"), rates)], 1e-6)


@pytest.mark.parametrize("place", ["cuda", case("cpu", always=False)])
def test_a_sparse_jacobian_is_scipys_matrix_on_the_host(device, whole_grid, place):
    x = normal(300)
    function = fad.jacobian(lambda x: x[1:] * np.sin(x[:-1]), sparse=True, backend="cuda")
    expected = sparse.diags_array([x[1:] * np.cos(x[:-1]), np.sin(x[:-1])], offsets=[0, 1], shape=(299, 300))
    assert_same(function(fad.to_device(x, place)).toarray(), expected.toarray())


@pytest.mark.parametrize("where", [case(where, always=False) for where in ("one block", "grid")])
def test_attention_in_blocks(device, request, where):
    if where == "grid":
        request.getfixturevalue("whole_grid")

    def written_out(q, k, v):
        return special.softmax(np.where(np.tri(270, dtype=bool), q @ k.mT / np.sqrt(5), -np.inf), axis=-1) @ v

    blocked = lambda *args: fad.nn.scaled_dot_product_attention(*args, is_causal=True)
    args = [normal(2, 270, 5, seed=k) for k in range(3)]
    found, expected = (
        fad.value_and_grad(lambda args, f=f: np.sum(np.sin(f(*args))), backend=backend)(args)
        for f, backend in ((blocked, "cuda"), (written_out, "numpy"))
    )
    assert_same(found, expected, 100)


@pytest.mark.parametrize("where", ["one block", case("grid", always=False)])
def test_a_buffers_sparse_rows(device, request, where):
    if where == "grid":
        request.getfixturevalue("whole_grid")
    backward = fad.backward(lambda table, ids: np.sum(fad.nn.embedding(ids, table) ** 2), donate=True)
    opt, expected = fad.optim.sgd(0.01), normal(900, 7)
    table = fad.to_device(expected)
    state, buf = opt.init(table), fad.GradBuffer.like(table, sparse=True)
    for batches in np.random.default_rng(0).integers(0, 900, (2, 2, 600)):
        for ids in batches:
            _, buf = backward(buf, table, fad.to_device(ids))
        slope = 2 * np.bincount(batches.ravel(), minlength=900)[:, None] * expected
        assert_same(fad.to_host(buf).grads, slope)
        table, state, buf = opt.step(table, state, buf, donate=True)
        expected = expected - 0.01 * slope
    assert_same(table, expected)

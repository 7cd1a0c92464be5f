"""NumPy's and SciPy's functions whose work depends on a length: solvers, tables, paddings, counts and segments."""

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial

import fad
from tests.sizes.test_transformations import assert_differentiated
from tests.support.cuda import case

pytestmark = pytest.mark.usefixtures("guard_bytes")
RANDOM = np.random.default_rng(0)


def gaussian_process(w, x):
    kernel = np.exp(-np.sum((x[:, None] - x) ** 2 * w[0] ** 2, -1)) + np.eye(len(x))
    factor = np.linalg.cholesky(kernel)
    return scipy.linalg.cho_solve((factor, True), x[:, 0]) + np.log(np.diag(factor))


def general_systems(w, x):
    a = x @ w @ x.T / 9 + np.roll(np.eye(len(x)), 1, 0) * 3
    sign, size = np.linalg.slogdet(a)
    return np.linalg.solve(a, x) + scipy.linalg.inv(a)[:, :3] * sign * size + np.linalg.det(a / 3)


def stacks(w, x):
    a = x[:, :, None] * x[:, None] + w @ w.T + np.eye(3)
    solved = np.linalg.solve(a, x[..., None])[..., 0] + np.linalg.solve(w, x.T).T
    return solved + np.linalg.eigvalsh(a) + np.linalg.cholesky(a)[:, 2] * np.linalg.slogdet(a)[1][:, None]


def fits(w, x):
    solution, squares, _, values = np.linalg.lstsq(x @ w, np.sin(x[:, 0]))
    return solution + squares + values + np.polyfit(x[:, 0], x[:, 1], 2) + (np.vander(x[:, 2], 3) @ w).mean(0)


def tables(w, x):
    knots = np.sort(x[:, 0])
    return np.interp(w, knots, x[:, 1]) + np.searchsorted(knots, w) + np.partition(x, 2, axis=0)[2]


def paddings(w, x):
    return sum(np.pad(x @ w, ((2, 45), (1, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric"))


def edits(w, x):
    longer = np.insert(np.delete(x, -2, axis=0), 3, w[:2], axis=0)
    return longer * np.insert(x[:, 0], len(x), 1.0)[:, None] + np.array_split(x, 3)[1].sum(0)


def spectra(w, x):
    return abs(np.fft.rfft(x @ w)).sum(0) + abs(np.fft.fft(x[:, 0], 24))[:2]


def distances(w, x):
    return scipy.spatial.distance.pdist(x @ w) + max(x[:, 0]) * min(x[:, 1])


def segments(w, x):
    starts = np.flatnonzero(x[:, 0] > 0)
    return np.add.reduceat(x @ w, starts) + np.maximum.reduceat(x, starts)


FUNCTIONS = [
    gaussian_process,
    general_systems,
    stacks,
    fits,
    tables,
    paddings,
    edits,
    spectra,
    distances,
    segments,
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("where", ["numpy", case("cpu", always=False)])
def test_one_program_serves_all_lengths(function, where):
    assert_differentiated(function, RANDOM.normal(size=(3, 3)), [(n, 3) for n in (20, 21, 25, 17, 32)], where)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: np.repeat(x, k),
        lambda x, k: np.bincount(k * 2, x),
        lambda x, k: np.add.reduceat(x, np.sort(k)),
        lambda x, k: np.minimum.reduceat(x, np.sort(k)),
        lambda x, k: np.stack([piece.sum() for piece in np.split(x, k[:2])]),
    ],
)
def test_counts_and_positions_that_keep_changing(function):
    compiled, x = fad.jit(function, backend="numpy"), RANDOM.normal(size=8)
    for counts in (
        [1, 2, 0, 1, 1, 1, 1, 0],
        [3, 5, 0, 0, 0, 1, 1, 1],
        [0, 4, 3, 1, 2, 1, 0, 1],
        [6, 0, 0, 0, 2, 0, 0, 1],
    ):
        np.testing.assert_allclose(compiled(x, np.array(counts)), function(x, np.array(counts)))
    assert compiled.cache_info().traces == 3


def observed_parts(p, rows):
    covariance, total = np.outer(p, p) + np.eye(len(p)), 0.0
    for row in rows:
        seen = row > -0.5
        block, residual = covariance[np.ix_(seen, seen)], row[seen] - p[seen]
        total += residual @ np.linalg.solve(block, residual) + np.linalg.slogdet(block)[1]
    return total


def left_out(p, rows):
    total = 0.0
    for i in range(len(rows)):
        rest = np.delete(rows, i, axis=0)
        near = rest[rest[:, 0] < rows[i, 1] + 2]
        total += np.linalg.lstsq(near * p, np.sin(near[:, 2]))[0][0]
    return total


def smoothed_segments(p, rows):
    total = 0.0
    for i in range(len(rows)):
        part = rows[: i + 1, 0]
        for _ in range(40):
            part = np.sin(part + p[0])
        total += max(part) + np.interp(p[1], np.arange(i + 1) - 5, part)
    return total


def absorbed(p, rows):
    places, speeds, total = rows.copy(), rows[:, 0] * p[0], 0.0
    for _ in range(60):
        places += 0.03 * speeds[:, None] + 0.01 * p
        inside = np.sum(places**2, axis=1) < 5
        total += speeds[~inside].sum()
        places, speeds = places[inside], speeds[inside]
        if len(places) < 5:
            break
    return total + places.mean() * len(speeds)


def clipped(p, rows):
    values, previous = rows @ p, rows[:, 0]
    for k in range(40):
        previous = values
        if k % 3 == 0 and values.std() > 0.1:
            values = values[abs(values - values.mean()) < 2 * values.std()]
        else:
            values = np.sin(values) * 1.3
    return values @ values + previous[-1]


def chosen_once(p, rows):
    total = 0.0
    for row in rows:
        part = p[p > p.min()] if row[0] > 0 else 2 * p[p < p.max()]
        total += np.sin(total + part[0])
    return total + part.sum()


@pytest.mark.parametrize(
    ("function", "where"),
    [(f, "numpy") for f in (observed_parts, left_out, smoothed_segments, absorbed, clipped, chosen_once)]
    + [(absorbed, "cpu")],
)
def test_inside_a_rolled_loop(function, where):
    compiled, (p, direction) = fad.value_and_grad(function, backend=where), RANDOM.normal(size=(2, 3))
    rows = RANDOM.normal(size=(36, 3))
    rows[3] = -1
    value, gradient = compiled(p, rows)
    np.testing.assert_allclose(value, function(p, rows))
    slope = (function(p + 1e-6 * direction, rows) - function(p - 1e-6 * direction, rows)) / 2e-6
    np.testing.assert_allclose(gradient @ direction, slope, rtol=1e-5)
    assert all(verdict.reason is None for verdict in compiled._variants[0].loops)


def test_an_array_that_each_step_shortens():
    def total(x):
        kept, result = x.copy(), 0.0
        for _ in range(6):
            kept = kept[kept > -1] - 0.3
            result += kept.sum()
        return result

    x = np.linspace(-1.45, 1.05, 6)
    value, gradient = fad.value_and_grad(total, backend="numpy")(x)
    np.testing.assert_allclose(value, total(x))
    np.testing.assert_allclose(gradient, [0, 1, 2, 4, 6, 6])


def test_the_slack_of_a_short_operand_meets_no_infinity():
    function = lambda x, v: np.correlate(x, v[v > 0])
    arguments = np.array([1.0, 2.0, np.inf]), np.array([1.0, -1.0])
    np.testing.assert_array_equal(fad.jit(function, backend="numpy")(*arguments), [1, 2, np.inf])

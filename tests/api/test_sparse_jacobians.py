"""Sparse Jacobians and Hessians: their values, their patterns and their sweeps."""

import functools

import numpy as np
import pytest
from scipy import integrate, ndimage, optimize, sparse

import fad
from fad.transforms.sparsity import colouring
from tests.support.derivatives import agree, slope

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

X = np.random.default_rng(0).uniform(0.5, 1.5, 12)
EDGES, MASK = np.array([[0, 3], [3, 7], [7, 0], [5, 11]]), np.arange(16) % 4 > 0
LINKS = np.stack([np.arange(220), (7 * np.arange(220) + 1) % 240], 1)
MATRIX = sparse.random_array((9, 12), density=0.2, rng=0).tocsr()


def stencil(x):
    u = np.pad(x.reshape(3, 4), 1)
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - np.exp(u[1:-1, 1:-1])


def by_elements(x):
    r = np.zeros(len(x))
    for i in range(len(x)):
        r[i] = x[i] ** 2 if i == 0 else x[i] * x[i - 1]
    return r


def flows(x, edges=EDGES):
    r = np.zeros(12)
    np.add.at(r, edges[:, 0], np.sin(x[edges[:, 0]] - x[edges[:, 1]]))
    return r


def masked(x):
    u = np.ones(16)
    u[MASK] = x
    return (u * np.roll(u, 1))[MASK]


def until_small(x):
    return fad.while_loop(lambda v: np.max(v) > 0.1, lambda v: v * v[::-1] / 3, x)


@fad.custom_jvp
def swapped_rule(x):
    return x


swapped_rule.defjvp(lambda primals, tangents: (primals[0], tangents[0][::-1]))

EXACT = {
    "stencil": stencil,
    "a Python loop": by_elements,
    "a compiled loop": lambda x: fad.fori_loop(
        1, 12, lambda i, r: np.where(np.arange(12) == i, x[i] * x[i - 1], r), x
    ),
    "scan": lambda x: fad.scan(lambda last, now: (now, last * now), 1.0, x)[1],
    "while": until_small,
    "indices from outside": flows,
    "a mask from outside": masked,
    "a full row": lambda x: np.append(x * x, x @ x),
    "a full column": lambda x: x[1:] * x[0],
    "cumsum": lambda x: np.cumsum(x.reshape(4, 3), 0) ** 2,
    "a constant matrix": lambda x: (np.eye(12) + np.eye(12, k=3)) @ x**2,
    "a sparse matrix": lambda x: MATRIX @ np.tanh(x),
    "blocks": lambda x: np.linalg.solve(x.reshape(3, 2, 2) + 2 * np.eye(2), np.ones(2)),
    "convolution": lambda x: np.convolve(x * x, [1.0, 2.0, 3.0]),
    "an image filter": lambda x: ndimage.laplace(x.reshape(3, 4) ** 2),
    "nothing": lambda x: np.ones(3),
}


def by_differences(f, x):
    return np.stack([np.ravel(slope(f, x, unit)) for unit in np.eye(x.size)], 1)


@pytest.mark.parametrize("name", EXACT)
def test_the_pattern_has_what_it_needs_and_no_more(name):
    expected = by_differences(EXACT[name], X)
    for transform in (fad.jacobian, fad.jacfwd, fad.jacrev):
        found = transform(EXACT[name], sparse=True, backend="numpy")(X)
        assert type(found) is sparse.csr_array and found.has_canonical_format
        agree(found.toarray(), expected, 1e-8)
        assert found.nnz == np.count_nonzero(abs(expected) > 1e-9)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sort(x) ** 2,
        lambda x: np.where(x > 1, x, x[::-1]),
        lambda x: x[np.argmax(x)] * x,
        lambda x: abs(np.fft.fft(x)),
    ],
)
def test_the_pattern_holds_at_other_points(f):
    jacobian = fad.jacobian(f, sparse=True, backend="numpy")
    for x in (X, 2 - X):
        agree(jacobian(x).toarray(), by_differences(f, x), 1e-8)


def by_pixels(x):
    u, r = x.reshape(15, 16), np.zeros((15, 16))
    for i in range(15):
        for j in range(16):
            if i == 0 or j == 15:
                r[i, j] = u[i, j] ** 2
            else:
                r[i, j] += u[i - 1, j] * u[i, j + 1]
    return r.ravel()


def by_links(x):
    r, total = np.zeros(240), 0.0
    for k, link in enumerate(LINKS):
        r[link] -= np.sin(x[link[::-1]])
        total += x[k // 20] ** 2
    return np.append(r, total)


def by_recurrence(x):
    r = x * x
    for i in range(3, 240):
        r[i] += 0.9 * r[i - 3] * (i % 30 > 2)
    return r


def through_a_buffer(x):
    r, buffer = np.zeros(240), np.zeros(2)
    for i in range(239):
        buffer[:1], buffer[1] = x[i], x[i + 1]
        r[i] = buffer[0] * buffer[1]
    return r


@pytest.mark.parametrize("f", [by_pixels, by_links, by_recurrence, through_a_buffer])
def test_the_pattern_of_a_long_loop(f):
    x = np.linspace(0.5, 1.5, 240)
    expected = np.stack([f(x + 1e-6 * unit) - f(x - 1e-6 * unit) for unit in np.eye(240)], 1) / 2e-6
    found = fad.jacobian(f, sparse=True, backend="numpy")(x)
    agree(found.toarray(), expected, 1e-7)
    assert found.nnz == np.count_nonzero(expected)


def test_a_custom_rule_sets_the_pattern():
    agree(fad.jacobian(swapped_rule, sparse=True, backend="numpy")(X).toarray(), np.eye(12)[::-1], 0)


def test_new_indices_give_a_new_pattern(backend):
    jacobian = fad.jacobian(flows, sparse=True, backend=backend)
    for edges in (EDGES, 11 - EDGES):
        agree(jacobian(X, edges).toarray(), by_differences(functools.partial(flows, edges=edges), X), 1e-8)


def test_each_call_gives_a_matrix_of_its_own():
    jacobian = fad.jacobian(lambda x: (stencil(x), x.sum()), has_aux=True, sparse=True)
    first, aux = jacobian(X)
    first.data[:], first.indices[:] = 0, 0
    first.eliminate_zeros()
    agree(jacobian(X)[0].toarray(), by_differences(stencil, X), 1e-8)
    assert aux == pytest.approx(X.sum())


def rosenbrock_by_terms(x):
    total = 0.0
    for i in range(len(x) - 1):
        total += 100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2
    return total


@pytest.mark.parametrize("f", [optimize.rosen, rosenbrock_by_terms])
def test_a_hessian(f):
    x = np.linspace(0.5, 1.5, 210)
    found = fad.hessian(f, sparse=True, backend="numpy")(x)
    agree(found.toarray(), optimize.rosen_hess(x), 1e-13)
    assert found.nnz == 628


def test_an_arrow_takes_two_colours():
    f = lambda x: np.sum(np.sin(x[1:] * x[0]))
    found = fad.hessian(f, sparse=True, backend="numpy")(X)
    agree(found.toarray(), by_differences(fad.grad(f, backend="numpy"), X), 1e-8)
    assert colouring.by_stars(found).max() == 1


def test_stars_recover_any_symmetric_matrix():
    half = sparse.random_array((60, 60), density=0.05, rng=1)
    matrix = (half + half.T).tocsr()
    agree(
        fad.hessian(lambda x: 0.5 * x @ (matrix @ x), sparse=True, backend="numpy")(np.ones(60)).toarray(),
        matrix.toarray(),
        1e-14,
    )


def test_it_serves_scipys_solvers():
    residual = lambda x: stencil(x).ravel() + 2 - 4 * x
    assert optimize.least_squares(residual, X, fad.jacobian(residual, sparse=True)).cost < 1e-12
    decay = lambda t, y: -y * y
    jac = fad.jacobian(decay, 1, sparse=True, backend="numpy")
    agree(integrate.solve_ivp(decay, (0, 1), X, "BDF", jac=jac, rtol=1e-7).y[:, -1], X / (1 + X), 1e-4)


def test_a_newton_step_is_differentiated():
    def step(x):
        return sparse.linalg.spsolve(fad.jacobian(stencil, sparse=True)(x) - 9 * sparse.eye(12), x).sum()

    agree(fad.grad(step, backend="numpy")(X), by_differences(step, X)[0], 1e-8)


def test_trees_are_refused():
    with pytest.raises(fad.ArgumentError, match="one array"):
        fad.jacobian(lambda x: [x, x], sparse=True)(X)


def test_a_hessian_through_a_custom_rule_is_not_taken_to_be_symmetric():
    reversal = fad.custom_vjp(lambda x: x)
    reversal.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    hessian = fad.hessian(lambda x: np.sum(reversal(x[:1]) * x[1:]), sparse=True, backend="numpy")
    np.testing.assert_equal(hessian(np.ones(3)).toarray(), [[0, -1, -1], [1, 0, 0], [1, 0, 0]])


@pytest.mark.parametrize("width", [20, 21, 23])
def test_a_five_point_stencil_takes_five_colours(width):
    line = lambda n: sparse.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(n, n))
    pattern = sparse.csr_array(sparse.kronsum(line(width), line(17)).toarray() != 0)
    colours = colouring.by_columns(pattern)
    assert colours.max() == 4 and (pattern @ np.eye(5)[colours]).max() == 1

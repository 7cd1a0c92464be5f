"""Linear algebra beyond the operator table: singular points, errors, options, edge shapes and higher orders."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from numpy import linalg
from scipy.spatial import distance

import fad
from tests.support import bodies
from tests.support.operators.scipy import definite, joined, regular

random = np.random.default_rng(0)
WIDE, SQUARE, OTHER, TALL, STACK, VECTOR, RIGHT = (
    random.normal(size=shape) for shape in [(3, 5), (5, 5), (5, 5), (7, 5), (2, 3, 5, 5), (5,), (2, 5, 3)]
)
POSITIVE = definite(SQUARE)


def assert_same(actual, expected, tolerance=1e-11):
    pairs = zip(fad.tree.leaves(actual), fad.tree.leaves(expected), strict=True)
    for a, e in ((np.asarray(a), np.asarray(e)) for a, e in pairs):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)


def gradient_by_differences(function, x, step=1e-6):
    basis = np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + step * e) - function(x - step * e) for e in basis], x.shape) / (2 * step)


def minors(a):
    """Cofactors by their definition."""
    cofactor = lambda i, j: (-1) ** (i + j) * linalg.det(np.delete(np.delete(a, i, 0), j, 1))
    return np.array([[cofactor(i, j) for j in range(len(a))] for i in range(len(a))])


CALLS = {
    "solve for a vector": (linalg.solve, STACK, VECTOR),
    "solve with one matrix": (linalg.solve, SQUARE, RIGHT),
    "solve in integers": (linalg.solve, np.array([[0, 2], [3, 1]]), np.array([4, 5])),
    "one by one": (
        lambda a: [linalg.inv(a), linalg.det(a), linalg.cholesky(a), *linalg.qr(a)],
        np.array([[4.0]]),
    ),
    "empty": (
        lambda a: [linalg.inv(a), linalg.det(a), *linalg.slogdet(a), linalg.cholesky(a), *linalg.eigh(a)],
        np.zeros((0, 0)),
    ),
    "empty stack": (lambda a: [linalg.inv(a), linalg.det(a), *linalg.svd(a)], np.zeros((0, 5, 5))),
    "no columns": (
        lambda a: [*linalg.svd(a), *linalg.qr(a), linalg.pinv(a), linalg.norm(a)],
        np.zeros((3, 0)),
    ),
    "singular slogdet": (linalg.slogdet, np.ones((5, 5))),
    "upper cholesky": (lambda a: linalg.cholesky(a, upper=True), POSITIVE),
    "full svd": (linalg.svd, TALL),
    "very tall svd": (lambda a: linalg.svd(a, full_matrices=False), random.normal(size=(40, 3))),
    "hermitian svd": (lambda a: linalg.svd(a, hermitian=True), SQUARE),
    "complete qr": (lambda a: [*linalg.qr(a, "complete"), linalg.qr(a, "r")], TALL),
    "deficient lstsq": (linalg.lstsq, TALL[:, [0, 1, 1]], TALL[:, 3:]),
    "wide lstsq": (linalg.lstsq, WIDE, VECTOR[:3]),
    "ranks": (lambda a: [linalg.matrix_rank(a), linalg.matrix_rank(a, 1.5)], TALL[:, [0, 1, 1]]),
    "cond": (lambda a: [linalg.cond(a, p) for p in (None, -2, 1, "fro")], SQUARE),
    "powers": (lambda a: [linalg.matrix_power(a, n) for n in (-2, 0, 1)], POSITIVE),
    "multi_dot": (lambda *arrays: linalg.multi_dot(arrays), VECTOR[:3], WIDE, SQUARE, TALL.T),
    "tensors": (
        lambda a, b: [linalg.tensorinv(a), linalg.tensorsolve(a, b)],
        random.normal(size=(2, 3, 3, 2)),
        WIDE[:2, :3],
    ),
    "vector norms": (lambda x: [linalg.norm(x, p, 1, True) for p in (0, 1, 2, -1.5, np.inf, -np.inf)], WIDE),
    "matrix norms": (
        lambda x: [linalg.norm(x, p, (2, 0)) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)],
        RIGHT,
    ),
    "standard norms": (lambda x: [linalg.vector_norm(x, ord=1), linalg.matrix_norm(x, keepdims=True)], RIGHT),
    "structures": (
        lambda a, b: [
            scipy.linalg.solve(a, b, lower, assume_a=structure)
            for structure in (None, "pos", "sym", "diagonal", "tridiagonal", "upper triangular")
            for lower in (False, True)
        ],
        POSITIVE,
        VECTOR,
    ),
    "transposed systems": (
        lambda a, b: [
            scipy.linalg.solve(a, b, transposed=True),
            scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b, 1),
        ],
        SQUARE,
        WIDE.T,
    ),
    "triangles": (
        lambda a, b: [
            scipy.linalg.solve_triangular(a, right, *flags)
            for flags in itertools.product([0, 1], repeat=3)
            for right in (b.T, b.T.copy(), b[0])
        ],
        POSITIVE,
        WIDE,
    ),
    "many right-hand sides": (
        lambda a, b: [scipy.linalg.solve_triangular(a, right) for right in (b.T, b.T.copy())],
        POSITIVE,
        random.normal(size=(450, 5)),
    ),
    "scipy's factors": (
        lambda a: [
            scipy.linalg.inv(a),
            scipy.linalg.pinvh(a),
            scipy.linalg.det(a),
            scipy.linalg.cholesky(a),
            *scipy.linalg.lu_factor(a[::-1]),
            *scipy.linalg.eigh(a),
            *scipy.linalg.eigh(a, lower=False, driver="evd"),
            scipy.linalg.eigvalsh(a, subset_by_index=[1, 2]),
        ],
        POSITIVE,
    ),
    "generalised eigh": (lambda a, b: scipy.linalg.eigh(a, b), OTHER, POSITIVE),
    "scipy's tall factors": (
        lambda a: [*scipy.linalg.svd(a), *scipy.linalg.qr(a), scipy.linalg.pinv(a), scipy.linalg.svdvals(a)],
        TALL,
    ),
    "scipy's lstsq": (lambda a, b: scipy.linalg.lstsq(a, b), TALL, TALL[:, 0] ** 2),
    "scipy's norm": (
        lambda x: [scipy.linalg.norm(x * scale) / scale for scale in (1, 1e200, 1e-200)],
        VECTOR,
    ),
    "expm at several scales": (
        lambda a: scipy.linalg.expm(a),
        np.stack([0 * SQUARE, SQUARE, 9 * (SQUARE - SQUARE.T)]),
    ),
    "distances": (
        lambda a, b: [
            *(
                distance.cdist(a, b, metric)
                for metric in ("euclidean", "sqeuclidean", "cityblock", "chebyshev")
            ),
            distance.pdist(a, "minkowski", p=3),
            distance.squareform(distance.pdist(a)),
            distance.squareform(distance.cdist(b, b)),
        ],
        TALL,
        WIDE,
    ),
    "special matrices": (
        lambda a, v: [
            scipy.linalg.block_diag(a, v, 2),
            scipy.linalg.toeplitz(v, a[0]),
            scipy.linalg.circulant(v),
        ],
        WIDE,
        VECTOR,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_match_the_plain_call(name, backend):
    function, *arguments = CALLS[name]
    assert_same(fad.jit(function, backend=backend)(*arguments), function(*arguments))


def test_large_stack_on_threads():
    stack = definite(random.normal(size=(300, 12, 12)))
    function = lambda a: [linalg.inv(a), *linalg.eigh(a), *linalg.svd(a), *linalg.qr(a)]
    assert_same(fad.jit(function)(stack), function(stack), 1e-9)


# ---- Singular points


@pytest.mark.parametrize(
    "a",
    [
        np.array([[2.0, 6], [1, 3]]),
        np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 5]]),
        SQUARE[[0, 1, 2, 2], :4],
        np.eye(11, k=1),  # every pivot is 0, yet one cofactor is not
        np.zeros((5, 5)),
    ],
    ids=lambda a: str(len(a)),
)
def test_gradient_of_det_at_singular_matrices(a, backend):
    assert_same(fad.grad(lambda x: linalg.det(x), backend=backend)(a), minors(a))


def test_second_derivative_of_det_at_a_singular_matrix(backend):
    a = SQUARE[[0, 1, 2, 2, 2]]
    along = lambda x: np.sum(fad.grad(lambda y: linalg.det(y))(x) * OTHER)
    expected = gradient_by_differences(lambda x: np.sum(minors(x) * OTHER), a)
    assert np.abs(expected).max() > 0.1
    assert_same(fad.grad(along, backend=backend)(a), expected, 1e-6)


@pytest.mark.parametrize("order", [None, 1, 3, np.inf])
def test_norm_has_gradient_zero_at_zero(order, backend):
    gradient = fad.grad(
        lambda x: linalg.norm(x, order) ** 2 + linalg.norm(x, order) + 2 * x[0], backend=backend
    )
    assert_same(gradient(np.zeros(2)), np.array([2.0, 0]))


@pytest.mark.parametrize("order", ["fro", "nuc", 2])
def test_matrix_norm_has_gradient_zero_at_zero(order):
    assert not fad.grad(lambda x: linalg.norm(x, order))(np.zeros((2, 3))).any()


def test_coincident_points_add_nothing_to_the_gradient_of_distances():
    gradient = fad.grad(lambda x: np.sum(distance.cdist(x, x)))
    assert_same(gradient(np.array([[0.0, 0], [3, 4]])), np.array([[-1.2, -1.6], [1.2, 1.6]]))


def test_squared_norm_has_its_curvature_at_zero():
    slope = fad.grad(lambda x: linalg.norm(x) ** 2)
    assert_same(fad.grad(lambda x: slope(x)[0])(np.zeros(2)), np.array([2.0, 0]))


@pytest.mark.parametrize(
    ("function", "factor"),
    [
        (lambda a: np.sum(linalg.eigh(a).eigenvalues ** 2), 2),
        (lambda a: np.sum(np.log(linalg.svd(a).S)), 1),
        (lambda a: np.sum(linalg.pinv(a) ** 2), -2),
    ],
    ids=["eigh", "svd", "pinv"],
)
def test_gradients_are_finite_at_repeated_values(function, factor, backend):
    assert_same(fad.grad(function, backend=backend)(np.eye(5)), factor * np.eye(5))


def test_pinv_of_a_deficient_matrix():
    function = lambda x: np.sum(np.sin(linalg.pinv(x @ x.T, 1e-9)))
    assert_same(fad.grad(function)(WIDE.T), gradient_by_differences(function, WIDE.T), 1e-6)


# ---- Errors


@pytest.mark.parametrize("n", [2, 6])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: linalg.solve(a, a[0]), "Singular"),
        (lambda a: linalg.cholesky(a), "not positive definite"),
        (lambda a: scipy.linalg.solve_triangular(a - np.ones(a.shape), a), "Singular"),
    ],
    ids=["solve", "cholesky", "solve_triangular"],
)
def test_failed_factorisation_raises_and_leaves_the_function_usable(function, message, n, backend):
    compiled, good = fad.jit(function, backend=backend), 1 + np.eye(n)
    compiled(good)
    with pytest.raises(linalg.LinAlgError, match=message) as caught:
        compiled(np.ones((n, n)))
    assert isinstance(caught.value, fad.LinAlgError) and "test_linalg.py" in str(caught.value)
    assert_same(compiled(good), function(good))


def test_the_function_may_catch_the_error(backend):
    def function(a):
        try:
            return np.sum(linalg.cholesky(a))
        except linalg.LinAlgError:
            return -np.sum(a)

    compiled = fad.jit(function, backend=backend)
    for a in (POSITIVE, -POSITIVE, 2 * POSITIVE):
        assert_same(compiled(a), function(a))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda a: linalg.inv(a[1:]), linalg.LinAlgError, r"square.*\(4, 5\)"),
        (lambda a: linalg.solve(a, a[1:]), ValueError, "does not fit"),
        (lambda a: linalg.svd(a * np.inf), linalg.LinAlgError, "did not converge"),
        (lambda a: linalg.norm(a, 3), ValueError, "Invalid norm order"),
        (lambda a: scipy.linalg.cho_factor(a * np.nan), ValueError, "infs or NaNs"),
        (fad.grad(lambda a: scipy.linalg.qr(a, pivoting=True)[0].sum()), fad.UnsupportedError, "pivoting"),
        (fad.grad(lambda a: linalg.svd(a[:, :2]).U.sum()), fad.UnsupportedError, "full_matrices=False"),
    ],
)
def test_bad_input(function, error, message):
    with pytest.raises(error, match=message):
        fad.jit(function)(SQUARE)


def test_leading_vectors_of_a_full_svd_have_a_derivative():
    function = lambda a: np.sum(linalg.svd(a).U[:, :2] ** 3) + np.sum(linalg.svd(a.T).Vh[1])
    assert_same(fad.grad(function)(TALL[:, :3]), gradient_by_differences(function, TALL[:, :3]), 1e-6)


# ---- Structure


def tiny_work(a):
    return np.sum(joined([linalg.solve(regular(a), a), linalg.cholesky(definite(a)), linalg.det(a)]))


def test_a_program_uses_one_pool_of_threads():
    kernel = lambda x: np.exp(-(np.subtract.outer(x, x) ** 2)) + np.eye(len(x))
    x = np.linspace(0, 50, 300)
    factored = lambda x: np.sum(linalg.cholesky(kernel(x)))
    has_threads = lambda f: any(k.threaded for k in fad.explain(fad.grad(f), x).kernels)
    assert has_threads(lambda x: np.sum(kernel(x))) and not has_threads(factored)
    step = 1e-6 * np.sin(x)
    np.testing.assert_allclose(
        fad.grad(factored)(x) @ step, (factored(x + step) - factored(x - step)) / 2, 1e-5
    )


def test_tiny_matrices_call_no_library():
    called = lambda n: {name for name in ("getrf", "potrf", "trsm") if name in report(n)}
    report = lambda n: str(fad.explain(fad.grad(tiny_work), SQUARE[:n, :n]))
    assert not called(4)
    assert len(called(5)) == 3


def test_a_truncated_pseudo_inverse_has_second_derivatives():
    loss = lambda m: np.sum(np.sin(np.linalg.pinv(m, rtol=0.6)))
    fad.testing.check_grads(loss, (bodies.POINTS[0],), order=2)


def test_a_cutoff_that_drops_nothing_stays_finite_at_repeated_singular_values():
    gradient = fad.grad(lambda m: np.trace(np.linalg.pinv(m, rtol=0.1)), backend="numpy")
    np.testing.assert_allclose(gradient(2 * np.eye(3)), -np.eye(3) / 4)

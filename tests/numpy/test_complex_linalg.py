"""Complex linear algebra, general eigenvalues, matrix functions and matrix equations, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as nl

import fad
from tests.support.complex import (
    assert_close,
    assert_gradient,
    assert_higher_orders,
    assert_same_values,
    draw,
)
from tests.support.cuda import EXHAUSTIVE

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning", "error::fad.GradientWarning")


def dagger(a):
    return a.conj().T


def positive(a):
    return a @ dagger(a) + np.eye(len(a))


def shifted(a):
    """With all its eigenvalues on the right."""
    return a + 6 * np.eye(len(a))


def care(solver):
    return lambda a, b, q: solver(a / 2, b, positive(q), positive(dagger(b)))


SQUARE, TALL, WIDE = (5, 5), (5, 3), (3, 5)
FACTORS = {
    "solve": (nl.solve, SQUARE, TALL),
    "tiny solve": (nl.solve, (3, 3), (3,)),
    "real matrix, complex side": (lambda a, b: nl.solve(a.real, b), SQUARE, (5,)),
    "inv": (nl.inv, (2, 5, 5)),
    "det": (lambda a: (nl.det(a), nl.det(a[:3, :3])), SQUARE),
    "slogdet": (nl.slogdet, SQUARE),
    "cholesky": (lambda a: nl.cholesky(positive(a) + np.triu(a, 1)), SQUARE),
    "tiny cholesky": (lambda a: nl.cholesky(positive(a), upper=True), (3, 3)),
    "eigh": (nl.eigh, SQUARE),
    "upper eigh": (lambda a: nl.eigh(a, "U"), (3, 3)),
    "SciPy's eigh": (lambda a: [x * x for x in sl.eigh(a, lower=False)], SQUARE),  # rounding picks the signs
    "general eigh": (lambda a, b: sl.eigh(a + dagger(a), positive(b)), SQUARE, SQUARE),
    "svd": (nl.svd, SQUARE),
    "tall svd": (lambda a: nl.svd(a, full_matrices=False), TALL),
    "wide svd": (lambda a: nl.svd(a, full_matrices=False), (2, 7)),
    "qr": (nl.qr, TALL),
    "wide qr": (nl.qr, WIDE),
    "pinv": (nl.pinv, WIDE),
    "lstsq": (lambda a, b: nl.lstsq(a, b)[:2], TALL, (5,)),
    "norms": (
        lambda a: [*(nl.norm(a, k) for k in (None, 1, 2, "nuc")), nl.norm(a[0], 3), sl.norm(a[0])],
        TALL,
    ),
    "cond": (lambda a: (nl.cond(a), nl.cond(a, 1)), SQUARE),
    "matrix_power": (lambda a: nl.matrix_power(a, -2), (3, 3)),
    "solve_triangular": (lambda a, b: [sl.solve_triangular(shifted(a), b, t) for t in "NTC"], SQUARE, TALL),
    "structures": (
        lambda a, b: [sl.solve(positive(a) + np.tril(a, -1), b, assume_a=k) for k in ("sym", "her", "pos")],
        SQUARE,
        TALL,
    ),
    "cho_solve": (lambda a, b: sl.cho_solve(sl.cho_factor(positive(a)), b), SQUARE, (5,)),
    "lu_solve": (lambda a, b: [sl.lu_solve(sl.lu_factor(a), b, t) for t in range(3)], SQUARE, TALL),
    "pinvh": (lambda a: sl.pinvh(a + dagger(a), lower=False), (3, 3)),
    "toeplitz": (lambda c: (sl.toeplitz(c), sl.circulant(c), sl.block_diag(c, c)), (4,)),
    "expm": (lambda a: [sl.expm(2 * a[:n, :n]) for n in (2, 4, 5)], SQUARE),
}
FUNCTIONS = {
    "eig": (nl.eig, SQUARE),
    "eigvals": (lambda a: (np.max(abs(nl.eigvals(a))), sl.eigvals(a)), SQUARE),
    "SciPy's eig": (sl.eig, (3, 3)),
    "roots": (np.roots, (6,)),
    "sqrtm": (lambda a: sl.sqrtm(shifted(a)), SQUARE),
    "logm": (lambda a: sl.logm(shifted(a)), (3, 3)),
    "fractional_matrix_power": (lambda a, t: sl.fractional_matrix_power(positive(a), t.real), (3, 3), ()),
    "polar": (lambda a: (sl.polar(a), sl.polar(a, "left")), TALL),
    "sylvester": (sl.solve_sylvester, SQUARE, (3, 3), TALL),
    "lyapunov": (sl.solve_continuous_lyapunov, (3, 3), (3, 3)),
    "discrete lyapunov": (
        lambda a, q: [sl.solve_discrete_lyapunov(a / 4, q, way) for way in (None, "bilinear")],
        (3, 3),
        (3, 3),
    ),
    "continuous riccati": (care(sl.solve_continuous_are), (3, 3), (3, 2), (3, 3)),
    "discrete riccati": (care(sl.solve_discrete_are), (3, 3), (3, 2), (3, 3)),
    "riccati with e and s": (
        lambda a, b: sl.solve_discrete_are(a / 2, b, positive(a), np.eye(2), shifted(a) / 6, b / 9, False),
        (3, 3),
        (3, 2),
    ),
}
CASES = [
    pytest.param(function, shapes, kind, id=f"{name}-{kind.__name__}")
    for cases, kinds in ((FACTORS, [complex]), (FUNCTIONS, [complex, float]))
    for name, (function, *shapes) in cases.items()
    for kind in kinds
]
each_case = pytest.mark.parametrize(("function", "shapes", "kind"), CASES)


def exhaustive(test):
    return EXHAUSTIVE[0](EXHAUSTIVE[1](test))


def arguments(shapes, kind):
    random = np.random.default_rng(3)
    return [np.asarray(draw(random, *shape, kind=kind)) for shape in shapes]


@each_case
def test_values_and_gradients(function, shapes, kind):
    assert_same_values(function, arguments(shapes, kind), tolerance=1e-10)
    assert_gradient(function, arguments(shapes, kind))


@exhaustive
@each_case
def test_forward_mode_second_order_and_batches(function, shapes, kind):
    assert_higher_orders(function, arguments(shapes, kind), tolerance=1e-5)


@exhaustive
@each_case
def test_compiled(function, shapes, kind):
    assert_gradient(function, arguments(shapes, kind), "cpu")


def test_every_routine_compiled():
    def f(a):
        factors = nl.eigh(a), sl.eigh(a), nl.svd(a), nl.qr(a[:, :3], "complete"), nl.cholesky(positive(a))
        return factors, nl.solve(a, a.T), nl.eig(a), nl.eig(a.real), sl.sqrtm(a)

    assert_same_values(f, arguments([SQUARE], complex), "cpu", 1e-10)


def test_single_precision():
    def f(a):
        return (
            nl.inv(a),
            nl.eigvalsh(a),
            nl.slogdet(a),
            nl.svdvals(a),
            nl.norm(a),
            sl.sqrtm(a),
            sl.expm(a),
            nl.eigvals(a),
        )

    assert_same_values(f, [arguments([(3, 3)], complex)[0].astype(np.complex64)], tolerance=1e-5)


@pytest.mark.parametrize(
    "matrix",
    [np.eye(3), np.diag([2.0, 2, 5]), np.array([[3.0, 1, 0], [0, 3, 1], [0, 0, 3]])],
    ids=["identity", "repeated", "defective"],
)
@pytest.mark.parametrize(
    "function",
    [
        sl.sqrtm,
        sl.logm,
        lambda a: sl.fractional_matrix_power(a, -0.3).real,
        sl.polar,
        lambda a: sl.polar(a * 1j),
    ],
    ids=["sqrtm", "logm", "power", "polar", "complex polar"],
)
def test_matrix_functions_at_repeated_eigenvalues(function, matrix):
    assert_gradient(function, [matrix])


def test_a_function_of_a_hermitian_matrix_at_repeated_eigenvalues():
    def f(a):
        w, v = nl.eigh(a)
        return (v * np.exp(1j * w)) @ dagger(v)

    assert_gradient(f, [np.diag([1, 1, 2 + 0j])])


def test_the_dtype_follows_the_eigenvalues():
    compiled = fad.jit(lambda a: (nl.eigvals(a), sl.sqrtm(a), sl.logm(a)), backend="numpy")
    for a in ([[2.0, 1], [1, 3]], [[2.0, 1], [-1, 3]], [[-2.0, 1], [1, 3]]):
        expected = compiled.__wrapped__(np.array(a))
        assert [x.dtype for x in compiled(np.array(a))] == [x.dtype for x in expected]
        assert_close(compiled(np.array(a)), expected, 1e-12)
    with pytest.raises(fad.DTypeError, match="negative eigenvalue"):
        fad.vmap(sl.sqrtm, backend="numpy")(-np.eye(2)[None])


def test_roots_have_derivatives_by_zero_coefficients():
    """(x - 1) x, moved by a cubic and a constant term."""
    slopes = fad.jacobian(np.roots, backend="numpy")(np.array([0.0, 1, -1, 0]))
    assert_close(slopes, np.array([[-1, -1, -1, -1], [0, 0, 0, 1.0]]), 1e-12)


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: np.sum(nl.eigvals(a).real ** 2), [[1.0, 1], [0, 1]]),
        (lambda a: nl.eig(a)[1][0, 1].real, [[1.0, 0], [0, 1]]),
    ],
    ids=["defective", "repeated"],
)
def test_derivatives_of_eig_that_fad_cannot_find_are_nan_with_a_warning(f, a):
    with pytest.warns(fad.GradientWarning, match="defective"):
        assert np.isnan(fad.grad(f, backend="numpy")(np.array(a))).any()


def test_a_riccati_equation_without_a_solution_is_refused():
    with pytest.raises(nl.LinAlgError, match="Riccati"):
        fad.jit(sl.solve_continuous_are, backend="numpy")(np.eye(2), np.zeros((2, 1)), np.eye(2), np.eye(1))


@pytest.mark.parametrize(("kind", "where"), [(float, "cpu"), (complex, "numpy")])
def test_generalised_eigenvalues(kind, where):
    arguments = list(draw(np.random.default_rng(4), 2, 5, 5, kind=kind))
    assert_same_values(sl.eig, arguments, tolerance=1e-9)

    def f(a, b):
        w, v = sl.eig(a, b)
        return w, abs(v)

    assert_gradient(f, arguments, where)
    if kind is complex:
        assert_higher_orders(sl.eigvals, arguments, tolerance=1e-5)
        with pytest.warns(fad.GradientWarning, match="phase"):
            fad.grad(lambda a: sl.eig(a, arguments[1])[1][0, 0].real, backend="numpy")(arguments[0])


def test_modes_of_a_structure_have_the_signs_of_the_plain_call():
    f = lambda k: sl.eig(np.diag(k) + np.eye(3, k=1) + np.eye(3, k=-1), np.diag([1.0, 2, 3]) + 0.1)
    assert_gradient(f, [np.array([4.0, 3, 7])])
    with pytest.raises(fad.UnsupportedError, match="singular second matrix"):
        fad.grad(lambda a: sl.eigvals(a, np.diag([1.0, 0]))[0].real, backend="numpy")(np.eye(2))

"""Sparse matrices with traced entries, and their solvers, against SciPy."""

import numpy as np
import pytest
from scipy import linalg
from scipy import sparse as sp
from scipy.sparse import linalg as sla

import fad
from tests.support.derivatives import agree, check_everywhere, check_first_order, mostly_exhaustive, slope

pytestmark = pytest.mark.filterwarnings(
    "error::fad.PerformanceWarning", "ignore::scipy.sparse.SparseEfficiencyWarning"
)

X = np.array([0.9, 1.7, 0.4, 1.2, 2.1, 0.6])
ROWS, COLUMNS = np.array([2, 0, 1, 0, 3, 2]), np.array([1, 0, 3, 0, 2, 2])  # one place comes twice
DENSE, VECTOR = np.arange(16.0).reshape(4, 4) % 5 - 1, np.array([1.0, -2.0, 0.5, 3.0])
OUTSIDE, FREE = sp.csr_array(DENSE + 7 * np.eye(4)), np.array([1, 2, 4, 5])
FACTORS, SOLVE = sla.splu(OUTSIDE.tocsc()), sla.factorized(OUTSIDE.tocsc())
FILTER = sp.csc_matrix(np.eye(6) + np.eye(6, k=1))
EXACT = {"atol": 1e-14, "btol": 1e-14}
FILTER_SUMS = FILTER.sum(1)
KINDS = [
    getattr(sp, f"{name}_{family}")
    for name in ("csr", "csc", "coo", "dia", "bsr", "lil", "dok")
    for family in ("array", "matrix")
]


def made(x, kind=sp.csr_array):
    return kind(sp.coo_array((x, (ROWS, COLUMNS)), shape=(4, 4)))


def chain(x):
    return sp.diags_array([-x[1:], 2 * x + 3, -x[1:]], offsets=[-1, 0, 1], format="csc")


def grid(x):
    return (sp.kron(chain(x[:3]), sp.eye(2)) + sp.kron(sp.eye(3), chain(x[4:]))).tocsc()


def skewed(x):
    return (grid(x) + sp.diags(x[:2], 4)).tocsc()


def finite_elements(x):
    nodes = np.stack([np.arange(6), (np.arange(6) + 1) % 6], 1)
    values = (x[:, None] * np.array([1.0, -1, -1, 1])).ravel()
    K = sp.coo_matrix((values, (np.repeat(nodes, 2, 1).ravel(), np.tile(nodes, 2).ravel()))).tocsc()
    u = np.zeros(6)
    u[FREE] = sla.spsolve(K[FREE, :][:, FREE], VECTOR)
    return u


def assembled(x, kind):
    K = kind((7, 7))
    for e in range(5):
        for i in (0, 1):
            for j in (0, 1):
                K[e + i, e + j] += x[e] * (2 if i == j else -1)
    K[np.ix_([5, 6], [5, 6])] += x[5] * np.array([[2.0, -1], [-1, 2]])
    K[0, :] = 0
    K[0, 0] = 1
    return sla.spsolve(K.tocsr(), np.ones(7))


def edited(x):
    A = made(x)
    B = A.T
    A.data *= 2
    A[0, 0] = x[1] ** 2
    A *= x[2]
    C = OUTSIDE.copy()
    C.setdiag(x[:4])
    C[1, 1] = 0
    return (B + C).toarray()


def held(x):
    """Not symmetric, yet CG solves it while the first value is 0."""
    A = grid(x).tolil()
    A[0, :] = 0
    A[0, 0] = 1
    return A.tocsr()


def operator(x):
    return sla.LinearOperator((6, 6), lambda v: (2 * x + 3) * v - np.roll(v, 1) - np.roll(v, -1), dtype=float)


def modes(*args, **options):
    w, v = sla.eigsh(*args, **options)
    return v * v * w


def band(x):
    return np.stack([x, x * x + 9, -x, np.sin(x)])


EXPRESSIONS = (
    """
A; A.T; A.copy(); -A; abs(A); A * 2; x[0] * A; A / x[1]; A + A.T; A - OUTSIDE; OUTSIDE - A; A + DENSE; DENSE - A
A + 0; A @ A; A * A; A ** 2; A @ OUTSIDE; A @ VECTOR; x[:4] @ A; A @ DENSE; DENSE @ A; A.dot(x[:4]); A.multiply(A.T)
A.multiply(x[:4]); A.multiply(DENSE); A.power(2); A.maximum(OUTSIDE); A.sum(); A.sum(0); A.sum(axis=1); A.mean(1)
A.diagonal(); A.diagonal(-1); A.trace(); A.toarray(); A.todense(); A.tocsr(); A.tocsc(); A.tocoo(); A.todia()
A.tolil(); A.todok(); A.astype(np.float32); A.reshape(2, 8); A * 1j; A > 0.5; sp.kron(A, OUTSIDE)
sp.kron(DENSE, A, format="csr"); sp.kronsum(A, A); sp.hstack([A, OUTSIDE]); sp.vstack([A, A], format="csc")
sp.bmat([[A, None], [OUTSIDE, A]]); sp.block_diag([A, DENSE]); sp.tril(A); sp.triu(A, 1); sp.csr_matrix(A)
A.count_nonzero(); sla.norm(A); A.tocsr()[1:, ::2]; A.tocsr()[[2, 0, 0]]; A.tocsr()[0, 0]; A.tolil()[[0, 2], [0, 1]]
A.tocsc()[:, 1]; A.tocsr()[VECTOR > 0]; A.tocsr().sqrt(); np.asarray(A.sum(1)).ravel(); A.shape; sp.issparse(A)
A.minimum(-A.T); A != A.T; A < OUTSIDE; sp.block_diag([x[0], A]); A.multiply([x[0], 1, 2, x[1]])
sum([A, A]); sla.norm(A, 1); sla.norm(A, axis=1); np.abs(A); np.sum(A)
""".replace("\n", ";")
    .strip(";")
    .split(";")
)


@pytest.mark.parametrize("kind", mostly_exhaustive(KINDS, [sp.coo_matrix]))
def test_each_result_has_scipys_class_and_value(kind):
    scope = dict(globals())
    exec(f"def f(x, kind):\n A = made(x, kind)\n return [{', '.join(EXPRESSIONS)}]", scope)
    compiled = fad.jit(scope["f"], backend="numpy")
    for x in (X, X[::-1].copy()):
        for text, found, expected in zip(EXPRESSIONS, compiled(x, kind), scope["f"](x, kind), strict=True):
            assert type(found) is type(expected), text
            found, expected = (y.toarray() if sp.issparse(y) else np.asarray(y) for y in (found, expected))
            np.testing.assert_allclose(found, expected, 1e-6, 1e-14, err_msg=text, strict=True)


CALLS = {
    "finite elements": finite_elements,
    "products": lambda x: (made(x) @ made(x * x, sp.csc_array) + OUTSIDE * x[0]) @ x[:4],
    "diagonals": lambda x: x @ sp.diags([x[1:], x[2:] ** 2], [-1, 2]),
    "spdiags": lambda x: sp.spdiags(band(x), [0, 1, -2, 3], 6, 6).tocsr() @ x,
    "compressed": lambda x: sp.csc_matrix((x, [0, 2, 1, 0, 1, 2], [0, 2, 3, 6])) * x[:3],
    "from dense": lambda x: sp.csr_array(np.outer(x - 0.9, x)) @ x,
    "laplacian": lambda x: (sp.diags(1 / made(x, sp.csr_matrix).sum(1).A1) @ made(x)).toarray(),
    "lil": lambda x: assembled(x, sp.lil_matrix),
    "dok": lambda x: assembled(x, sp.dok_array),
    "edited": edited,
    "entries": lambda x: (made(x) + OUTSIDE).data * (made(x) + OUTSIDE).indices,
    "spsolve": lambda x: sla.spsolve(skewed(x), np.outer(x, VECTOR)),
    "spsolve, three diagonals": lambda x: sla.spsolve(sp.diags([3 * x[1:], x - 0.9, x[1:] ** 2], [-1, 0, 1]), x),
    "spsolve, complex": lambda x: sla.spsolve(skewed(x) + 1j * sp.diags(x), x + 1j),
    "spsolve, sparse side": lambda x: sla.spsolve(OUTSIDE, made(x)).toarray(),
    "splu": lambda x: sla.splu(skewed(x), "NATURAL").solve(x * x, "T"),
    "factorized": lambda x: (solve := sla.factorized(skewed(x)))(solve(x)),
    "factors from outside": lambda x: FACTORS.solve(x[:4] ** 2) * SOLVE(x[2:]),
    "constant factors": lambda x: sla.splu(sp.csc_array(np.eye(6) + np.eye(6, k=2))).solve(x * x),
    "lower": lambda x: sla.spsolve_triangular(sp.tril(skewed(x), format="csr"), x),
    "upper, unit": lambda x: sla.spsolve_triangular(sp.triu(skewed(x), format="csr"), x, False, unit_diagonal=True),
    "inv": lambda x: sla.inv(skewed(x)).toarray(),
    "cg": lambda x: sla.cg(grid(x), x * x, x, rtol=1e-13, M=sp.diags(1 / grid(x).diagonal()))[0],
    "cg, operator": lambda x: sla.cg(operator(x), x, rtol=1e-13)[0],
    "cg, a fixed value": lambda x: sla.cg(held(x), x * (np.arange(6) > 0), rtol=1e-13)[0],
    "minres, a fixed value": lambda x: sla.minres(held(x), x * (np.arange(6) > 0), rtol=1e-13)[0],
    "gmres, spilu": lambda x: sla.gmres(A := skewed(x), x, rtol=1e-13, M=sla.LinearOperator((6, 6), sla.spilu(A).solve))[0],
    "lgmres, gcrotmk": lambda x: sla.lgmres(skewed(x), x, rtol=1e-13)[0] * sla.gcrotmk(skewed(x), x, rtol=1e-13)[0],
    "lists": lambda x: sp.diags([[x[0]] * 5, [x[1], 2.0] * 3], [1, 0]) @ sp.coo_array(([*x[:2]], ([0, 5], [1, 0]))) @ x[:2],
    "a filter": lambda x: np.asarray(FILTER * x[np.newaxis].T / FILTER_SUMS)[:, 0],
    "gmres": lambda x: sla.gmres(skewed(x), x, rtol=1e-13, restart=6)[0],
    "gmres, operator": lambda x: sla.gmres(sla.aslinearoperator(skewed(x)), x, rtol=1e-13)[0],
    "bicgstab, dense": lambda x: sla.bicgstab(skewed(x).toarray(), x, rtol=1e-13)[0],
    "minres, shifted": lambda x: sla.minres(grid(x), x, rtol=1e-13, shift=x[0])[0],
    "qmr": lambda x: sla.qmr(skewed(x), x, rtol=1e-13)[0],
    "qmr, preconditioned": lambda x: sla.qmr(
        skewed(x), x, rtol=1e-13, M1=sla.aslinearoperator(FILTER), M2=sla.aslinearoperator(sp.diags(x))
    )[0],
    "lsqr": lambda x: sla.lsqr(skewed(x)[:, :4], x, **EXACT)[0],
    "lsqr, wide, with a start": lambda x: sla.lsqr(skewed(x)[:4], x[:4], x0=x * x, **EXACT)[0],
    "lsqr, of low rank": lambda x: sla.lsqr(np.outer(x, x[:4] ** 2) + np.outer(x[::-1], VECTOR), x**3, **EXACT)[0],
    "lsmr, damped and complex": lambda x: sla.lsmr(
        (skewed(x) + 1j * sp.diags(x))[:4], x[:4] + 1j, x[0], x0=x + 0j, maxiter=40, **EXACT
    )[0],
    "lsmr, operator": lambda x: sla.lsmr(sla.aslinearoperator(skewed(x)[:, :4]), x, maxiter=40, **EXACT)[0],
    "expm": lambda x: sla.expm(skewed(x) / -3).toarray(),
    "expm_multiply": lambda x: sla.expm_multiply(-skewed(x), x),
    "expm_multiply, at times": lambda x: sla.expm_multiply(1j * skewed(x).toarray(), np.outer(x, VECTOR), x[2], x[1], 3),
    "expm_multiply, operator": lambda x: sla.expm_multiply(sla.aslinearoperator(-skewed(x)), x, traceA=-60.0),
    "expm_multiply, sparse": lambda x: sla.expm_multiply(-skewed(x), FILTER).toarray(),
    "eigenvalues": lambda x: sla.eigsh(grid(x), 2, which="SA", return_eigenvectors=False),
    "eigenvectors": lambda x: modes(grid(x), 2, sp.diags(x).tocsc(), 0.0),
    "eigenvectors, operator": lambda x: modes(operator(x), 1),
    "solve_banded": lambda x: linalg.solve_banded((2, 1), band(x), np.outer(x, VECTOR)),
    "tridiagonal": lambda x: linalg.solve_banded((1, 1), np.stack([x, x - 0.9, 3 * x]), x * x),
    "solveh_banded": lambda x: linalg.solveh_banded(band(x)[1:], x, lower=True) + linalg.solveh_banded(band(x)[:2], x),
    "cholesky_banded": lambda x: np.vstack([linalg.cholesky_banded(band(x)[1:], lower=True), linalg.cholesky_banded(
        np.stack([1j * x, x, x + 9])
    )]),
    "cho_solve_banded": lambda x: linalg.cho_solve_banded((band(x)[:2], False), x),
}  # fmt: skip
THOROUGH = ("finite elements", "tridiagonal", "cg, operator", "eigenvectors", "lsqr, of low rank")


@pytest.mark.parametrize("name", CALLS)
def test_value_and_slope(name):
    check_first_order(CALLS[name], X)


@pytest.mark.parametrize("name", mostly_exhaustive(CALLS, THOROUGH))
def test_second_order_batches_and_loops(name):
    check_everywhere(CALLS[name], X)


@pytest.mark.parametrize(
    "name",
    [
        "finite elements",
        "spsolve, complex",
        "spsolve, three diagonals",
        "solve_banded",
        "gmres",
        "eigenvectors",
    ],
)
def test_compiled(name):
    loss = lambda x: np.sum(abs(CALLS[name](x)) ** 2)
    value, gradient = fad.value_and_grad(loss)(X)
    agree(value, loss(X), 1e-12)
    agree(gradient, fad.grad(loss, backend="numpy")(X), 1e-10)


def test_one_factor_serves_a_loop_and_its_reverse(monkeypatch):
    def loss(x):
        A = skewed(x)
        return fad.fori_loop(0, 20, lambda _, u: sla.spsolve(A, u + x), x).sum()

    gradient, calls, splu = fad.grad(loss), [], sla.splu
    gradient(X)
    monkeypatch.setattr(sla, "splu", lambda *args, **options: calls.append(1) or splu(*args, **options))
    gradient(2 * X)
    assert len(calls) == 1


def test_a_new_pattern_is_traced_again():
    f = lambda x, rows: sp.coo_array((x, (rows, COLUMNS)), shape=(4, 4)).tocsr() @ x[:4]
    compiled = fad.jit(f, backend="numpy")
    for rows in (ROWS, ROWS[::-1].copy(), ROWS):
        agree(compiled(X, rows), f(X, rows), 1e-14)


def test_entries_that_scipy_would_drop_are_not_shown():
    count = lambda x: (made(x) - made(X)).nnz * x.sum()
    assert fad.jit(count, backend="numpy")(X * [1, 1, 2, 1, 1, 1]) == pytest.approx(7.3)
    agree(fad.grad(count, backend="numpy")(X * [1, 1, 2, 1, 1, 1]), np.ones(6), 0)
    with pytest.raises(fad.UnsupportedError, match="left out"):
        fad.grad(lambda x: (made(x) - made(X)).data.mean(), backend="numpy")(X)
    assert fad.jit(lambda x: made(x) - made(X), backend="numpy")(X).nnz == 0


def test_failures_are_scipys(backend):
    singular = lambda x: sp.diags([x[1:] * 0, x - 0.9], [1, 0], format="csc")
    with pytest.warns(sla.MatrixRankWarning):
        assert np.isnan(fad.jit(lambda x: sla.spsolve(singular(x), x), backend=backend)(X)).all()
    solve = fad.jit(lambda x: sla.splu(singular(x)).solve(x), backend=backend)
    solve(X + 1)
    with pytest.raises(RuntimeError, match="singular"):
        solve(X)
    with pytest.raises(np.linalg.LinAlgError):
        fad.jit(lambda x: linalg.solveh_banded(np.stack([9 * x, x]), x), backend=backend)(X)


def test_an_unconverged_solve_gives_no_quiet_gradient():
    f = lambda x: sla.cg(grid(x), x, maxiter=1)
    x, info = fad.jit(f, backend="numpy")(X)
    assert info == 1 and np.allclose(x, f(X)[0])
    with pytest.warns(fad.GradientWarning, match="not converged"):
        assert np.isnan(fad.grad(lambda x: f(x)[0].sum(), backend="numpy")(X)).all()


@pytest.mark.parametrize("solver", [sla.lsqr, sla.lsmr, sla.qmr, sla.minres])
@pytest.mark.parametrize("size", [0, 1])
def test_a_solver_that_stops_at_once_has_the_whole_derivative(solver, size):
    a = np.diag([1.0, 2, 4])
    found = fad.jacobian(lambda b: solver(sp.csr_array(a), b)[0], backend="numpy")(np.array([size, 0.0, 0]))
    agree(found, np.linalg.inv(a), 1e-9)


def test_an_exponential_has_its_derivative_at_zero():
    agree(fad.jacobian(lambda t: sla.expm_multiply(OUTSIDE * t, VECTOR))(0.0), OUTSIDE @ VECTOR, 1e-13)
    found = fad.jacobian(lambda v: sla.expm_multiply(OUTSIDE, v), backend="numpy")(np.zeros(4))
    agree(found, linalg.expm(OUTSIDE.toarray()), 1e-13)


@pytest.mark.parametrize("solver", [sla.lsqr, sla.lsmr])
def test_least_squares_report_as_scipy_does(solver):
    f = lambda x: solver(skewed(x)[:, :4], x, 0.1, 1e-6, 1e-6, 1e8, 2)
    for ours, theirs in zip(fad.jit(f)(X), f(X), strict=True):
        agree(ours, theirs, 1e-12)
    with pytest.warns(fad.GradientWarning, match="not converged"):
        assert np.isnan(fad.grad(lambda x: f(x)[0].sum(), backend="numpy")(X)).all()
    with pytest.raises(fad.UnsupportedError, match="no derivative"):
        fad.grad(lambda x: f(x)[3], backend="numpy")(X)


def test_least_squares_with_a_false_adjoint_give_no_quiet_gradient():
    a = sla.LinearOperator(
        (4, 2), lambda v: DENSE[:, :2] @ v, lambda u: (DENSE[:, :2] + 0.01).T @ u, dtype=float
    )
    f = lambda b: sla.lsqr(a, b)[0].sum()
    agree(fad.jit(f, backend="numpy")(VECTOR), f(VECTOR), 1e-12)
    with pytest.warns(fad.GradientWarning, match="adjoint"):
        assert np.isnan(fad.grad(f, backend="numpy")(VECTOR)).all()


def test_a_callback_sees_the_steps_and_changes_no_derivative():
    def f(x, steps):
        """The start is the solution, so no step leads to it."""
        solution = sla.cg(grid(x), grid(X) @ X, X, rtol=1e-13, callback=lambda _: steps.append(1))[0]
        return sla.cg(grid(x), solution, rtol=1e-13, callback=lambda _: steps.append(1))[0].sum()

    found, expected = [], []
    f(X, expected)
    with pytest.warns(fad.PerformanceWarning, match="callback"):
        gradient = fad.grad(lambda x: f(x, found), backend="numpy")
        agree(gradient(X) @ X, slope(lambda x: f(x, []), X, X), 1e-8)
        assert found == expected
        gradient(X)

    def by_a_step(x):
        steps = []
        sla.cg(grid(x), x, callback=steps.append)
        return steps[0].sum()

    with pytest.raises(fad.UnsupportedError, match="steps that cg reports"):
        fad.grad(by_a_step, backend="numpy")(X)


def test_a_repeated_eigenvalue_gives_no_quiet_gradient():
    f = lambda x: sla.eigsh(sp.block_diag([chain(x), chain(X)]).tocsc(), 1)[1][0, 0] ** 2
    with pytest.warns(fad.GradientWarning, match="repeated"):
        assert np.isnan(fad.grad(f, backend="numpy")(X)).all()


def test_a_function_with_no_form_gives_its_value_and_refuses_a_derivative():
    f = lambda x: sla.spsolve_triangular(made(x), VECTOR).sum()
    with pytest.raises(ValueError, match="other side"):
        fad.jit(f, backend="numpy")(X)
    g = lambda x: sla.spilu(skewed(x)).solve(x).sum()
    with pytest.raises(fad.UnsupportedError, match="spilu"):
        fad.grad(g, backend="numpy")(X)
    h = lambda x: sla.splu(skewed(x)).U.diagonal().prod()
    with pytest.warns(fad.PerformanceWarning, match=r"SuperLU\.U"):
        agree(fad.jit(h, backend="numpy")(X), h(X), 1e-13)
    with pytest.raises(fad.UnsupportedError, match=r"SuperLU\.U"):
        fad.grad(h, backend="numpy")(X)


def test_a_matrix_from_before_a_loop_cannot_change_inside_it():
    def f(x):
        A = made(x)
        return fad.fori_loop(0, 3, lambda _, t: (A.setdiag(t), t + A.sum())[1], 0.0)

    with pytest.raises(fad.UnsupportedError, match="changed inside"):
        fad.jit(f, backend="numpy")(X)


def test_opaque_code_gets_scipys_own_matrix():
    f = lambda x: fad.opaque(lambda A, B: A.nnz + B[0, 0])(made(x) - made(X), made(x, sp.lil_array))
    assert fad.jit(f, backend="numpy")(X * [1, 1, 2, 1, 1, 1]) == pytest.approx(1 + X[1] + X[3])


def test_a_matrix_is_kept_on_an_object():
    class Model:
        def assemble(self, x):
            self.K = skewed(x)
            return self.K.sum()

    model = Model()
    compiled = fad.jit(model.assemble, backend="numpy")
    for x in (X, 2 * X):
        compiled(x)
        agree(model.K.toarray(), skewed(x).toarray(), 1e-14)


@pytest.mark.parametrize("solver", [sla.lsqr, sla.lsmr])
@pytest.mark.parametrize("options", [{}, {"x0": np.ones(2, np.float32)}], ids=len)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # in SciPy's lsmr
def test_least_squares_give_the_types_of_scipy(solver, options):
    a, one = DENSE[:, :2].astype(np.float32), np.float32(1)  # which a Python number does not promote
    f = lambda b: [one * x for x in solver(a, b, **options)]
    b = VECTOR.astype(np.float32)
    for ours, theirs in zip(fad.jit(f, backend="numpy")(b), f(b), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)

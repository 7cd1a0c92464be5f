"""np.matrix, made, captured or from a sparse matrix, against NumPy."""

import types

import numpy as np
import pytest
from scipy import linalg, sparse

import fad
from tests.support.derivatives import agree, check_first_order

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

X = np.array([0.9, 1.7, 0.4])
OUTSIDE = np.array([[4.0, 1, 0], [1, 5, 2], [0, 2, 7]]).view(np.matrix)
EXPRESSIONS = """
M * M; M * 2; x * M; M * x[:, None]; M @ M; M ** 2; M / x; x - M; -M; M > 1; M.T; M.H; M.I; M.A1; M[1]; M[:, 1]; M[1, 1]
M[M > 1]; M[:, x.argmax()]; M.sum(); M.mean(0); M.max(axis=1); M.std(); M.argmin(0); M.cumsum(); M.diagonal(); M.dot(x)
M[:, 0].squeeze(); M.ravel(); M.astype(np.float32); M.tolist(); list(M)[1]; np.sum(M, 1); np.max(M); np.sin(M)
np.multiply(M, x); np.dot(M, x); np.dot(x, M); np.vstack([M, x]); np.trace(M); np.diag(M); np.linalg.inv(M)
np.linalg.solve(M, x); np.linalg.solve(M, M.T); np.linalg.eigvalsh(M); abs(np.linalg.eigh(M)[1]); linalg.expm(M)
np.asarray(M); np.where(M > 1, M, 0); OUTSIDE * M; x * OUTSIDE; x / OUTSIDE.sum(1); x / sparse.eye(3).sum(1); written(M, x)
np.matrix([[1, x[0]], [0, 1]]).I; np.matrix(x) * M; np.matrix(M, np.float32); np.bmat([[M, M]]); M.trace(); shared(x)
np.kron(np.matrix(np.eye(2)), np.eye(2)) * x[0]
""".replace("\n", ";").strip(";").split(";")  # fmt: skip


def made(x):
    return sparse.csr_matrix(np.outer(x, x) + np.eye(3)).todense()


def written(M, x):
    M = M.copy()
    M[:, 0] = x[:, None]
    M[1] += x
    M[2, 2] = x[0]
    M *= OUTSIDE
    return M


def shared(x):
    a = np.zeros((2, 2))
    np.asmatrix(a).fill(x[0])
    np.asmatrix(a)[0, 1] = x[1]
    np.matrix(a)[1, 1] = x[2]
    return a


@pytest.mark.filterwarnings("error::fad.PerformanceWarning")
def test_each_result_has_numpys_class_and_value():
    scope = globals() | {"linalg": linalg}
    exec(f"def f(x):\n M = made(x)\n return [{', '.join(EXPRESSIONS)}]", scope)
    compiled = fad.jit(scope["f"], backend="numpy")
    for x in (X, X[::-1].copy()):
        for text, found, expected in zip(EXPRESSIONS, compiled(x), scope["f"](x), strict=True):
            assert type(found) is type(expected), text
            np.testing.assert_allclose(
                np.asarray(found), np.asarray(expected), 1e-6, 1e-14, err_msg=text, strict=True
            )


def test_a_derivative():
    check_first_order(lambda x: np.asarray(written(made(x), x).I.mean(0)), X)


def test_a_captured_matrix_is_read_on_every_call():
    weights = OUTSIDE.copy()
    gradient = fad.grad(lambda x: (x * weights).sum(), backend="numpy")
    for _ in range(2):
        agree(gradient(X), weights.A.sum(1), 1e-15)
        weights *= 2


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
def test_any_other_use_gives_the_value_and_refuses_a_derivative():
    agree(fad.grad(lambda x: x[0] * OUTSIDE.take([4])[0, 0], backend="numpy")(X), [5, 0, 0], 0)
    with pytest.raises(fad.UnsupportedError, match="matrix"):
        fad.grad(lambda x: made(x).take([1])[0, 0], backend="numpy")(X)


def test_a_matrix_goes_round_a_loop_and_is_kept_on_an_object():
    def f(x):
        u = made(x).sum(1)
        for _ in range(40):
            u = u - 0.01 * OUTSIDE * u
        state.u = u
        return u.sum()

    state = types.SimpleNamespace()
    compiled = fad.jit(f, backend="numpy")
    for x in (X, 2 * X):
        total, expected = f(x), state.u
        agree(compiled(x), total, 1e-13)
        assert type(state.u) is np.matrix and state.u is not expected
        agree(state.u, expected.A, 1e-13)

"""Linear algebra on the device, against NumPy and SciPy. These sizes need no library."""

import numpy as np
import pytest
import scipy.linalg

import fad
from fad.schedule.gpu.statements import Factorisation, LibraryCall, Substitution
from tests.backends.cuda.test_operators import compiled
from tests.support.complex import assert_close, draw
from tests.support.cuda import case, found_in, needs_extra, normal, program_of


def numbers(dtype, *shape):
    return draw(np.random.default_rng(shape), *shape) if dtype is complex else normal(*shape)


def eliminations(a, b):
    positive = a @ a.conj().mT + np.eye(a.shape[-1])
    return (
        np.linalg.solve(a, b),
        np.linalg.solve(a.mT, b[..., :1]),
        np.linalg.det(a),
        np.linalg.cholesky(positive),
    )


def check_eliminations(dtype, shape, with_slopes):
    args = numbers(dtype, *shape, shape[-1]), numbers(dtype, *shape, 6)
    loss = lambda *args: sum(np.sum(np.log1p(abs(x) ** 2)) for x in eliminations(*args))
    both = lambda *args: (eliminations(*args), fad.grad(loss, (0, 1))(*args) if with_slopes else ())
    values, slopes = fad.jit(both, backend="cuda")(*args)
    assert_close(values, eliminations(*args), 1e-9)
    if with_slopes:
        assert_close(slopes, fad.grad(loss, (0, 1), backend="numpy")(*args), 1e-8)


def check_factors(dtype, n):
    def factors(a, b):
        solve = scipy.linalg.solve_triangular
        return (
            scipy.linalg.lu_factor(a),
            solve(a + 9, b, lower=True),
            solve(a / n, b, unit_diagonal=True, trans="T"),
        )

    args = numbers(dtype, n, n), numbers(dtype, n, 3)
    assert_close(fad.jit(factors, backend="cuda")(*args), factors(*args), 1e-8)


def check_errors(dtype, n):
    def regular_first(function, bad, message):
        compiled, good = fad.jit(function, backend="cuda"), np.stack([np.eye(n, dtype=dtype)] * 3)
        compiled(good)
        with pytest.raises(np.linalg.LinAlgError, match=message):
            compiled(np.stack([good[0], bad, good[0]]))

    singular = numbers(dtype, n, n)
    singular[:, 2] = 0
    assert fad.jit(np.linalg.det, backend="cuda")(singular) == 0
    regular_first(np.linalg.inv, singular, "Singular matrix")
    regular_first(np.linalg.cholesky, np.diag(3.0 - np.arange(n)), "minor of order 4")


@pytest.mark.parametrize(
    ("dtype", "shape", "slopes"),
    [(float, (37, 9), False), (complex, (7,), False)]
    + [
        case(dtype, shape, True, always=False)
        for dtype in (float, complex)
        for shape in ((7,), (37, 9), (2, 3, 5), (1500, 5), (3, 50), (70,))
    ],
)
def test_solves_determinants_and_cholesky(device, request, dtype, shape, slopes):
    if len(shape) > 1:
        request.getfixturevalue("whole_grid")
    check_eliminations(dtype, shape, slopes)


@pytest.mark.parametrize("dtype", [float, case(complex, always=False)])
def test_pivots_are_lapacks_and_errors_numpys(device, dtype):
    check_factors(dtype, 11)
    check_errors(dtype, 6)


def test_complex_divisions_neither_overflow_nor_underflow(device):
    a, b = numbers(complex, 2, 6, 6) * np.array([1e200, 1e-200])[:, None, None], numbers(complex, 2, 6, 1)
    np.testing.assert_allclose(fad.jit(np.linalg.solve, backend="cuda")(a, b), np.linalg.solve(a, b), 1e-10)


def test_libraries_take_large_matrices_and_teams_take_many_small_ones():
    calls = lambda *shape: [
        type(call)
        for call in found_in(
            program_of(np.linalg.inv, np.ones(shape) + np.eye(shape[-1]), libraries=True), LibraryCall
        )
    ]
    assert calls(200, 200) == [Factorisation, Substitution, Substitution]
    assert calls(20, 20) == calls(200, 100, 100) == []


@pytest.mark.parametrize("name", ["eigh", "svd", "qr", "cholesky"])
def test_a_missing_library_is_named(name):
    with pytest.raises(
        fad.UnsupportedError, match=r"needs cuSOLVER[\s\S]*test_linalg[\s\S]*'\.\[cusolver\]'"
    ):
        program_of(lambda a: getattr(np.linalg, name)(a), np.eye(700 if name == "cholesky" else 9))


def test_other_routines_are_refused_by_name():
    with pytest.raises(fad.UnsupportedError, match="the routine dgeev"):
        program_of(np.linalg.eigvals, np.eye(9), libraries=True)


@needs_extra
@pytest.mark.parametrize("dtype", [case(dtype, always=False) for dtype in (float, complex)])
def test_they_compile(dtype):
    function = lambda a: (np.linalg.inv(a), np.linalg.cholesky(a), np.linalg.eigh(a), np.linalg.svd(a))
    compiled(program_of(function, np.stack([np.eye(20, dtype=dtype)] * 99), libraries=True))

"""Sparse matrices that Python loops fill, entry by entry or through lists."""

import numpy as np
import pytest
from scipy import sparse as sp

import fad
from tests.support.derivatives import agree, check_everywhere, check_first_order, mostly_exhaustive

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

N = 36
X = np.linspace(0.5, 1.5, N)
ELEMENT = np.array([[1.0, -1.0], [-2.0, 3.0]])
PAIRS = np.stack([np.arange(N), (7 * np.arange(N) + 3) % N], 1)
TWICE = np.stack([np.arange(N) // 2, np.arange(N) // 3], 1)  # the first pairs name one place twice


def by_entries(x, kind=sp.lil_matrix):
    K = kind((N, N))
    K[0, 3] = 5 * x[0]
    for e, pair in enumerate(PAIRS):
        for a in range(2):
            for b in range(2):
                K[pair[a], pair[b]] += x[e] ** 2 * ELEMENT[a, b]
    K[1, :] = 0
    K[1, 1] = 1
    return K


def by_blocks(x, kind=sp.lil_array):
    K = kind((N, N))
    for e in range(N - 1):
        K[e : e + 2, e : e + 2] += x[e] * ELEMENT
        K[np.ix_(TWICE[e], TWICE[e])] -= np.sin(x[e]) * ELEMENT
    return K


def by_rows(x):
    K = sp.lil_array(np.ones((N, N)))
    for i in range(N):
        if i % 7 == 0:
            K[i, :] = 0
            K[i, i] = 1.0
        else:
            K[i, [i - 1, i]] = x[i - 1 : i + 1] ** 2
            K[-i, 0] = K[-i, 0] + x[i]
    return K


def by_values(x):
    K = sp.lil_array((N, N), dtype=complex)
    for i in range(N):
        if x[i] > 0.77:
            K[i, N - 1 - i] = 1j * x[i] ** 2
    return K


def through_lists(x):
    rows, columns, values = [], [], []
    for e, (i, j) in enumerate(PAIRS):
        rows += [i, i]
        columns += [i, j]
        values += [x[e] ** 2, -x[e]]
    return sp.csr_matrix((values, (rows, columns)), shape=(N, N))


def reading(x):
    K = sp.lil_array((N, N))
    for i in range(1, N):
        K[i, i] = x[i] - 0.5 * K[i - 1, i - 1]
    return K


def reading_one_place(x):
    K, total = sp.lil_array((N, N)), 0.0
    for i in range(N):
        total += K[3, 3] + K.sum()
        K[i, i] = x[i] ** 2
    return K * total


def in_each_step(x):
    for _ in range(40):
        K = sp.lil_array((N, N))
        for i in range(N - 1):
            K[i, i + 1] += x[i]
        x = x - 0.01 * (K @ x + through_lists(x) @ x)
    return sp.diags_array(x)


def moving_pattern(x):
    for t in range(6):
        K = sp.lil_array((N, N))
        for i in range(N):
            K[i, (i + t) % N] += x[i]
        x = x - 0.1 * (K @ x)
    return sp.diags_array(x)


ROLLED = {
    "entries": by_entries,
    "entries, dok": lambda x: by_entries(x, sp.dok_array),
    "blocks": by_blocks,
    "blocks, matrix": lambda x: by_blocks(x, sp.lil_matrix),
    "rows": by_rows,
    "values": by_values,
    "lists": through_lists,
    "in each step": in_each_step,
}
UNROLLED = {"reading": reading, "reading one place": reading_one_place, "moving pattern": moving_pattern}


def dense(name):
    f = (ROLLED | UNROLLED)[name]
    return lambda x: f(x).toarray()


@pytest.mark.parametrize("name", mostly_exhaustive([*ROLLED, *UNROLLED], ("blocks", "rows", "reading")))
def test_value_and_slope(name):
    check_first_order(dense(name), X)


@pytest.mark.parametrize("name", mostly_exhaustive(["blocks", "lists"], ()))
def test_second_order_batches_and_loops(name):
    check_everywhere(dense(name), X)


@pytest.mark.parametrize("name", mostly_exhaustive(ROLLED, ["blocks"]))
def test_the_loop_is_compiled(name):
    compiled = fad.jit(ROLLED[name])
    for x in (X, X[::-1].copy()):
        found, expected = compiled(x), ROLLED[name](x)
        assert type(found) is type(expected) and found.nnz == expected.nnz
        agree(found.toarray(), expected.toarray(), 1e-14)
    report = str(fad.explain(compiled, X))
    assert "is rolled" in report
    assert report.count("unrolled") == report.count("unrolled, because it is short")


def test_a_matrix_of_constants_stays_scipys_own():
    def f(x):
        K = sp.lil_array((N, N))
        for i in range(N):
            K[i, i // 2] = i + 1.0
        return x * K.data[3][0]

    agree(fad.jit(f, backend="numpy")(X), 4 * X, 0)


def test_an_index_out_of_range_raises():
    def f(x, pairs):
        K = sp.lil_array((N, N))
        for e, (i, j) in enumerate(pairs):
            K[i, j] += x[e]
        return K.sum()

    with pytest.raises(IndexError):
        fad.jit(f, backend="numpy")(X, PAIRS + 1)

"""Masks, integers and arguments that give a function other sizes on each call."""

import numpy as np
import pytest

import fad

pytestmark = pytest.mark.usefixtures("guard_bytes")
RANDOM = np.random.default_rng(0)


def traces(compiled):
    return compiled.cache_info().traces


def test_a_cutoff_compiles_once(backend):
    def energy(x):
        r2 = np.sum((x[:, None] - x) ** 2, axis=-1)
        return np.sum(1 / r2[(r2 < 2.0) & (r2 > 0)])

    compiled = fad.value_and_grad(energy, backend=backend)
    for scale in (1, 0.1, 2, 1000):
        x = RANDOM.normal(size=(12, 3)) * scale
        d = x[:, None] - x
        r2 = np.sum(d**2, axis=-1) + 9 * np.eye(12)
        value, gradient = compiled(x)
        np.testing.assert_allclose(value, energy(x))
        np.testing.assert_allclose(gradient, np.sum(-4 * d * ((r2 < 2) / r2**2)[..., None], axis=1))
    assert traces(compiled) == 1


def test_results_have_their_true_shapes(backend):
    def function(x):
        y, chosen = x.copy(), x[:, 0] > 0
        y[chosen] = np.cumsum(y[chosen], axis=0)
        count = len(x[chosen])
        rows, columns = np.nonzero(x > 1)
        values, counts = np.unique(np.round(x), return_counts=True)
        return (
            x[chosen],
            x.T[:, chosen],
            y,
            rows,
            columns,
            values,
            counts,
            np.arange(count),
            np.ones((2, count)),
        )

    compiled = fad.jit(function, backend=backend)
    for shift in (0, 0.5, 9, -9):
        x = RANDOM.normal(size=(9, 3)) + shift
        for actual, expected in zip(compiled(x), function(x), strict=True):
            np.testing.assert_allclose(actual, expected, strict=True)
            assert actual.flags.c_contiguous
    assert traces(compiled) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty_selections_behave_as_in_numpy():
    x, positive = np.arange(1.0, 8), lambda x: x[x > 0]
    summary = fad.jit(lambda x: (positive(x).sum(), positive(x).prod(), positive(x).mean()), backend="numpy")
    np.testing.assert_equal(summary(-x), (0, 1, np.nan))
    for function, error in (
        (lambda x: positive(x).max(), ValueError),
        (lambda x: positive(x)[0], IndexError),
    ):
        compiled = fad.jit(function, backend="numpy")
        assert compiled(x) == function(x)
        with pytest.raises(error):
            compiled(-x)


def test_lengths_that_disagree_raise_and_one_broadcasts(capsys):
    def function(x):
        print("called")
        return x[x > 0] * x[x < 0]

    compiled = fad.jit(function, backend="numpy")
    np.testing.assert_equal(compiled(np.array([1.0, 2, -3, -4, 0, 0])), [-3, -8])
    np.testing.assert_equal(compiled(np.array([1.0, 2, 3, -4, 0, 0])), [-4, -8, -12])
    with pytest.raises(ValueError, match=r"broadcast together with shapes \(3,\) and \(2,\)"):
        compiled(np.array([1.0, 2, 3, -4, -5, 0]))
    assert capsys.readouterr().out == "called\n" * 3


def test_slack_stays_out_of_gradients_without_strong_zeros():
    def loss(w, x):
        return np.sum(np.log(x[x[:, 0] > 0] @ w) * w[0, 0])

    w, x = RANDOM.uniform(1, 2, (6, 7)), RANDOM.uniform(1, 2, (9, 6)) * np.sign(np.arange(9) - 3.5)[:, None]
    with fad.options(strong_zero=False):
        gradient = fad.grad(loss, backend="numpy")(w, x)
    expected = x[4:].T @ (w[0, 0] / (x[4:] @ w))
    expected[0, 0] += np.sum(np.log(x[4:] @ w))
    np.testing.assert_allclose(gradient, expected)


def test_all_pairs_of_a_few_take_little_room():
    def spread(x):
        few = x[x > 0.9999]
        return np.sum(np.sort(np.abs(few[:, None] - few), axis=1)[:, -1])

    x = RANDOM.uniform(size=200_000)
    assert fad.explain(fad.jit(spread), x).scratch_bytes < 2**23
    np.testing.assert_allclose(fad.jit(spread, backend="numpy")(x), spread(x))


def test_an_integer_that_keeps_changing_becomes_a_size(backend):
    def function(x, k):
        return np.concatenate([x[k:], np.zeros(k)]) + np.arange(k).sum()

    compiled, x = fad.jit(function, backend=backend), np.arange(20.0)
    for k in (3, 4, 5, 0, 9, 16, 12):
        np.testing.assert_array_equal(compiled(x, k), function(x, k))
    assert traces(compiled) == 3
    with pytest.raises(ValueError, match="negative"):
        compiled(x, -1)


def likelihood(w, x, y):
    z = x @ w
    return np.sum(np.logaddexp(0, z) - y * z) / len(y)


def data(rows):
    return RANDOM.normal(size=(rows, 5)), RANDOM.integers(2, size=rows)


def test_an_argument_compiles_once_for_each_doubling(backend):
    compiled, w = fad.value_and_grad(likelihood, (0, 1), backend=backend), RANDOM.normal(size=5)
    for rows in (40, 50, 33, 64, 47, 65, 128, 99, 60):
        x, y = data(rows)
        x = np.asfortranarray(x) if rows == 99 else x
        value, (by_w, by_x) = compiled(w, x, y)
        residuals = (1 / (1 + np.exp(-x @ w)) - y) / rows
        np.testing.assert_allclose(value, likelihood(w, x, y))
        np.testing.assert_allclose(by_w, residuals @ x)
        np.testing.assert_allclose(by_x, np.outer(residuals, w), strict=True)
    assert traces(compiled) == 4
    assert "up to 64" in str(fad.explain(compiled, w, *data(45)))
    with pytest.raises(ValueError, match="broadcast"):
        compiled(w, data(45)[0], data(46)[1])


def test_few_shapes_and_the_option_compile_exactly():
    compiled, w = fad.grad(likelihood, backend="numpy"), np.ones(5)
    for rows in (40, 50, 40):
        compiled(w, *data(rows))
        assert "trim" not in fad.explain(compiled, w, *data(rows)).tape
    with fad.options(dynamic_shapes=False):
        for rows in range(41, 46):
            compiled(w, *data(rows))
        assert "take" not in fad.explain(fad.jit(lambda x: x[x > 0]), w).tape
    assert traces(compiled) == 7


def test_what_needs_an_exact_length_falls_back_and_explain_says_where():
    def function(x):
        return np.prod(np.linalg.svdvals(np.outer(x, x) + np.eye(len(x))))

    compiled = fad.jit(function, backend="numpy")
    for n in range(5, 12):
        x = RANDOM.normal(size=n)
        np.testing.assert_allclose(compiled(x), 1 + x @ x)
    assert any("np.eye(len(x))" in note for note in fad.explain(compiled, x).notes)


def test_an_argument_that_is_updated_keeps_its_exact_length(backend):
    def function(x, total):
        total += x.sum()
        x *= 2

    compiled, total = fad.jit(function, backend=backend), np.zeros(1)
    for n in range(5, 9):
        x = np.ones(n)
        compiled(x, total)
        np.testing.assert_equal(x, np.full(n, 2.0))
    assert total == 26


def test_an_update_shows_in_an_argument_of_varying_length_that_shares_its_memory(backend):
    def function(x, head):
        head += 1
        return x.sum()

    compiled = fad.jit(function, backend=backend)
    assert [compiled(np.zeros(n), np.zeros(2)) for n in range(5, 9)] == [0] * 4
    x = np.zeros(9)
    assert compiled(x, x[7:]) == 2


def test_python_sees_lengths_as_ints():
    def function(x):
        n, width = x.shape
        assert isinstance(n, int) and isinstance(len(x), int) and isinstance(x.size, int)
        return x[n // 2 :].sum() / np.sqrt(n * width) + x[-1, 0] * (n > 22) + x[: int(0.8 * n)].mean()

    compiled = fad.jit(function, backend="numpy")
    for n in range(17, 33):
        x = RANDOM.normal(size=(n, 2))
        np.testing.assert_allclose(compiled(x), function(x))
    assert traces(compiled) == 3


def test_backward_accumulates_batches_of_many_sizes():
    backward, w = fad.backward(likelihood, backend="numpy"), RANDOM.normal(size=5)
    buffer, batches = fad.GradBuffer.like(w, reduction="mean"), [data(rows) for rows in range(20, 27)]
    for x, y in batches:
        _, buffer = backward(buffer, w, x, y, weight=len(y))
    x, y = map(np.concatenate, zip(*batches, strict=True))
    np.testing.assert_allclose(buffer.grads, (1 / (1 + np.exp(-x @ w)) - y) @ x / len(y))
    assert traces(backward) == 3


def test_a_sum_over_a_selection_moves_nothing_together():
    def loss(w, x):
        chosen = x[:, 0] > 0
        return np.mean(np.sqrt(np.sum((np.log(x[chosen]) * w) ** 2, axis=1)) * x[:, 1][chosen])

    w, x = RANDOM.normal(size=6), RANDOM.uniform(1, 2, (9, 6)) * np.sign(np.arange(9) - 3.5)[:, None]
    assert "take" not in fad.explain(fad.grad(loss), w, x).tape
    with fad.options(strong_zero=False):
        gradient = fad.grad(loss, backend="numpy")(w, x)
    logs = np.log(x[4:])
    np.testing.assert_allclose(gradient, (x[4:, 1] / np.linalg.norm(logs * w, axis=1)) @ logs**2 * w / 5)


def test_a_length_is_returned_as_a_python_int():
    count, (rows,) = fad.jit(lambda x: (len(x[x > 1]), x[x > 2].shape), backend="numpy")(np.arange(6))
    assert (type(count), count, type(rows), rows) == (int, 4, int, 3)

"""Sorting at each of its sizes, and the cost of the tapes that composite functions give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fad
from fad.ops.contract import Contract
from fad.tape import Type
from fad.trace.inputs import Inputs
from fad.trace.trace import Trace
from fad.transforms.vjp import forward


@pytest.mark.parametrize("n", [2, 64, 65, 5000])
def test_argsort_is_stable_with_nans_last(n, backend):
    random = np.random.default_rng(n)
    x = random.normal(size=(2, n)) * 10.0 ** random.integers(-30, 30, (2, n))
    x[:, ::2] = random.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 5e-324], x[:, ::2].shape)
    bits = random.integers(-(2**63), 2**63, n)
    arrays = [x, x[0].astype(np.float32), bits, bits.astype(np.int8), bits.astype(np.uint64), bits > 0]
    function = lambda arrays: [np.argsort(a[..., ::-1], stable=True) for a in arrays]
    for actual, expected in zip(fad.jit(function, backend=backend)(arrays), function(arrays), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("width", [3, 40])
def test_long_convolutions_and_their_gradients(width, backend):
    x, v, w = (np.random.default_rng(n).normal(size=n) for n in (700, width, 699 + width))
    value, gradients = fad.value_and_grad(lambda x, v: np.convolve(x, v) @ w, (0, 1), backend=backend)(x, v)
    np.testing.assert_allclose(value, np.convolve(x, v) @ w)
    np.testing.assert_allclose(gradients[0], np.correlate(w, v))
    np.testing.assert_allclose(gradients[1], np.correlate(w, x))


@given(st.lists(st.text("abcde", max_size=3), min_size=1, max_size=6), st.permutations("abcde"), st.data())
def test_any_einsum_matches_numpy(terms, letters, data):
    output = [letter for letter in letters[: data.draw(st.integers(0, 5))] if letter in "".join(terms)]
    subscripts = ",".join(terms) + "->" + "".join(output)
    sizes, random = dict(zip("abcde", (2, 3, 1, 5, 6), strict=True)), np.random.default_rng(0)
    arrays = [random.normal(size=[sizes[letter] for letter in term]) for term in terms]
    function = lambda *arrays: np.einsum(subscripts, *arrays)
    np.testing.assert_allclose(fad.jit(function, backend="numpy")(*arrays), function(*arrays), atol=1e-11)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from(["full", "same", "valid"]))
def test_any_correlation_is_bilinear(n, m, mode):
    x, v = np.arange(n) + 2.0, np.arange(m) ** 2 + 1.0
    function = lambda x, v: np.correlate(x, v, mode)
    by_x, by_v = fad.jacrev(function, (0, 1), backend="numpy")(x, v)
    np.testing.assert_array_equal(by_x.T, [function(unit, v) for unit in np.eye(n)])
    np.testing.assert_array_equal(by_v.T, [function(x, unit) for unit in np.eye(m)])


def test_searches_and_sorts_run_inside_a_compiled_loop(backend):
    def loss(levels, steps):
        def step(y, shift):
            force = np.interp(y, np.linspace(-3, 3, 7), levels) + np.median(y) + np.quantile(y, 0.3)
            counts = np.bincount(np.argsort(y) // 2, y, minlength=4)
            return np.roll(y, shift) + 0.1 * np.convolve(force, counts, "same"), None

        return np.sum(fad.scan(step, np.sin(np.arange(6.0)), steps)[0] ** 2)

    levels, steps = np.cos(np.arange(7.0)), np.array([1, -2, 9])
    expected = [(loss(levels + h, steps) - loss(levels - h, steps)) / 2e-6 for h in 1e-6 * np.eye(7)]
    np.testing.assert_allclose(fad.grad(loss, backend=backend)(levels, steps), expected, atol=1e-7)


def equations_of(function, *shapes):
    """Those of the function and of its reverse sweep."""
    trace = Trace()
    with trace.running():
        inputs = Inputs(trace)
        result = function(*[inputs.add(np.ones(shape)) for shape in shapes]).atom
        tape = trace.finish([result])[0]
        shares = forward(tape, tape.inputs, [True] * len(shapes)).reverse([trace.new_input(result.type)])
        return trace.finish([result, *shares])[0].equations


def largest_array(equations):
    return max(var.size for equation in equations for var in equation.outputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: np.convolve(x, v, "same"),
        lambda x, v: np.interp(x, np.cumsum(v), v),
        lambda x, v: np.pad(x, len(v), "reflect") * np.median(v),
        lambda x, v: np.logaddexp.accumulate(v) * np.roll(x, len(v))[0],
    ],
)
def test_tapes_do_not_grow_with_the_data(function):
    small, large = equations_of(function, 400, 100), equations_of(function, 40_000, 10_000)
    assert len(large) < 2.2 * len(small)
    assert largest_array(large) <= 60_000


def test_einsum_multiplies_in_a_cheap_order():
    chain = lambda a, b, v: np.einsum("ij,jk,k->i", a, b, v)
    equations = equations_of(chain, (50, 50), (50, 50), 50)
    assert largest_array(equations) == 50 * 50
    assert not any(isinstance(e.op, Contract) for e in equations)


def test_einsum_uses_matrix_products():
    equations = equations_of(lambda q, k: np.einsum("bqhd,bkhd->bhqk", q, k), (2, 30, 3, 8), (2, 40, 3, 8))
    products = [e.outputs[0].type for e in equations if isinstance(e.op, Contract)]
    assert len(products) == 3 and products[0] == Type((2, 3, 30, 40), np.dtype(float))


def test_a_traced_shift_or_quantile_does_not_trace_again(backend):
    function = lambda x, shift, q: np.roll(x, shift) * np.quantile(x, q) + np.linspace(0, q, 5)
    compiled, x = fad.jit(function, backend=backend), np.array([3.0, 1, 4, 1, 5])
    for shift, q in [(1, 0.3), (-7, 0.9)]:
        np.testing.assert_allclose(compiled(x, shift, q), function(x, shift, q))
    assert compiled.cache_info().traces == 1


def test_sizes_that_depend_on_values_follow_them(backend):
    function = lambda i: (np.bincount(i), np.unique(i), np.repeat(i, i), np.delete(i, i[0]))
    compiled = fad.jit(function, backend=backend)
    for i in np.array([[1, 2, 2], [0, 5, 1], [1, 2, 2]]):
        for actual, expected in zip(compiled(i), function(i), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)

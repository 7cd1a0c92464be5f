"""Where matrix products write, what is packed ahead of a loop, and which kernels keep their threads."""

import numpy as np
import pytest

import fad
from tests.nn.test_images import whole_numbers


def buffers_for(reason, function, *args):
    return [line for line in fad.explain(function, *args).buffers if reason in line]


PARTS = {  # a parameter's shape, and a matrix of 24 x 19 in it
    "columns": ((24, 50), lambda w: w[:, 7:26]),
    "transposed rows": ((40, 24), lambda w: w[2:40:2].T),
    "rows upwards": ((30, 19), lambda w: w[26:2:-1]),
    "of a vector": ((1000,), lambda w: w[5:461].reshape(24, 19)),
    "of a stack": ((3, 24, 19), lambda w: w[1]),
}


@pytest.mark.parametrize("name", PARTS)
def test_the_gradient_of_a_part_of_a_parameter_is_added_in_place(name):
    shape, part = PARTS[name]
    w, x, c = whole_numbers(*shape), whole_numbers(11, 24), whole_numbers(11, 19)
    backward, buf = fad.backward(lambda w, x, c: np.sum(x @ part(w) * c), donate=True), fad.GradBuffer.like(w)
    assert fad.explain(backward, buf, w, x, c).scratch_bytes < 4 * 24 * 19
    for _ in range(2):
        _, buf = backward(buf, w, x, c)
    expected = np.zeros_like(w)
    part(expected)[:] = 2 * x.T @ c
    np.testing.assert_array_equal(buf.grads, expected)


def assigned(a, b):
    out = np.zeros((3, 5, 9, 11), a.dtype)
    out[1] = a @ b
    out[2, :, ::-1] += a @ (2 * b)
    return out


def read_again(a, b):
    out, product = np.ones((3, 9, 11), a.dtype), a[0] @ b[0]
    out[1] += product
    return out, product.max()


def operand_overwritten(a, b):
    own, out = a[0] + 1, np.ones((3, 9, 11), a.dtype)
    product = own @ b[0]
    own[2] = 7
    out[1] += product
    return out, own


def over_its_operand(a, b):
    own = np.concatenate([a[0], a[1], a[2]])
    own[3:12] += own[:9] @ b[0, :, :7]
    return own


def at_a_place_from_data(a, b):
    out = np.zeros((7, 9, 11), a.dtype)
    for k in range(len(a)):
        out[a[k, 0, 0].astype(int) + 3] += a[k] @ b[k]
    return out


@pytest.mark.parametrize(
    "f",
    [
        assigned,
        read_again,
        operand_overwritten,
        over_its_operand,
        at_a_place_from_data,
        lambda a, b: np.concatenate([a @ b, (2 * a) @ b, a @ (3 * b)], axis=2),
        lambda a, b: (a @ b).transpose(2, 0, 1).copy(),
        lambda a, b: (a @ b).transpose(1, 2, 0).copy(),
        lambda a, b: (a @ b).sum(axis=0),
    ],
)
def test_products_whose_results_are_moved(f):
    a, b = whole_numbers(5, 9, 7), whole_numbers(5, 7, 11)
    np.testing.assert_equal(fad.jit(f)(a, b), f(a, b))


def recurrence(w, h, xs):
    return np.sum(fad.scan(lambda h, x: (np.tanh(h @ w.T + x),) * 2, h, xs)[1])


@pytest.mark.parametrize(("units", "packed"), [(21, 1), (101, 2)])
def test_a_loops_weights_are_packed_once(units, packed):
    rng = np.random.default_rng(0)
    w, h, xs = (
        rng.normal(size=(units, units)) / units,
        rng.normal(size=(5, units)),
        rng.normal(size=(9, 5, units)),
    )
    gradient = fad.grad(recurrence, (0, 1))
    assert len(buffers_for("packed", gradient, w, h, xs)) == packed
    for found, expected in zip(
        gradient(w, h, xs), fad.grad(recurrence, (0, 1), backend="numpy")(w, h, xs), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_an_operand_that_a_loop_changes_is_not_packed_ahead():
    def f(w, xs):
        return fad.scan(lambda w, x: (np.roll(w, 1, 0), x @ w.T), w, xs)[1]

    w, xs = whole_numbers(20, 20), whole_numbers(6, 5, 20)
    np.testing.assert_array_equal(fad.jit(f)(w, xs), [x @ np.roll(w, k, 0).T for k, x in enumerate(xs)])


def threaded(f, *args):
    return [kernel.threaded for kernel in fad.explain(fad.jit(f), *args).kernels]


def test_a_cheap_kernel_between_serial_ones_stays_with_their_data():
    cheap, dear = (
        (lambda x: (x * 3 + 1) * (x - 2) * (x + 5) / 7 + x),
        (lambda x: np.sin(np.exp(np.sin(x))) ** x),
    )
    between = lambda middle: lambda x: np.cumsum(middle(np.cumsum(x)).reshape(-1, 2).T.copy())
    cached, uncached = np.ones(100_000), np.ones(1_000_000)
    assert not any(threaded(between(cheap), cached))
    assert any(threaded(cheap, cached))
    assert any(threaded(between(dear), cached))
    assert any(threaded(between(cheap), uncached))

"""Loops, branches, batches, layers and products over the axis of an argument whose length varies."""

import numpy as np
import pytest

import fad
from fad import nn

pytestmark = pytest.mark.usefixtures("guard_bytes")
RANDOM = np.random.default_rng(0)
WIDTH = 8
KEY = fad.random.key(3)


def scanned(w, x):
    step = lambda h, row: (np.tanh(h @ w + row), h * row)
    (first, ys), (last, zs) = (fad.scan(step, x[0], x, reverse=reverse) for reverse in (False, True))
    return ys + zs * first * last


def scanned_beside(w, x):
    return fad.scan(lambda h, row: (np.sin(h + row), h * w[0, 0]), x[:, 0], x.T)[1]


def carried(w, x):
    return fad.fori_loop(0, len(x), lambda i, h: np.tanh(h * x[i, 1] + x @ w[0]), np.zeros(len(x)))


def branched(w, x):
    return fad.cond(x[0, 0] > 0, lambda x: np.exp(x) @ w, lambda x: x - x.mean(0), x)


def mapped(w, x):
    return fad.vmap(lambda row: np.log(np.sum(np.exp(w @ row))))(x) + fad.vmap(np.sort, 1, 1)(x)[:, 0]


def attended(w, x):
    q = nn.layer_norm(nn.linear(x, w), WIDTH).reshape(-1, 2, 4).transpose(1, 0, 2)
    return nn.dropout(nn.scaled_dot_product_attention(q, q, q, is_causal=True), 0.3, key=KEY)


def classified(w, x):
    logits = nn.batch_norm(x @ w, None, None, training=True)[0]
    return nn.cross_entropy(logits, np.argmax(x, axis=1)) + nn.softmax(logits, 0) + nn.log_softmax(logits, 0)


def recurrent(w, x):
    weights = np.concatenate([w, w.T, -w])
    return nn.gru(x[:, None], None, weights, weights)[0]


def convolved(w, x):
    images = nn.conv2d(x.reshape(-1, 1, 2, 4), w[:4, :4].reshape(4, 1, 2, 2), w[0, :4], padding=1)
    return nn.max_pool2d(images, 2).sum((1, 2, 3)) + np.convolve(x[:, 0], w[0, :3], "same")


def rearranged(w, x):
    y = np.diff(np.roll(x, 2, axis=0), axis=0, prepend=0) * np.linspace(0, w[0, 0], len(x))[:, None]
    return np.concatenate([np.repeat(y.T.ravel(), 2), np.median(y, axis=0), np.diag(np.tril(y @ y.T))])


def linearised(w, x):
    residuals = lambda v: np.tanh(x @ v)[x[:, 0] > -1]
    slope = fad.jvp(lambda x: np.cumsum(np.sin(x), 0), (x,), (x @ w,))[1]
    return np.cov(slope.T) + fad.jacfwd(residuals)(w[0]).sum(0) * fad.jacrev(residuals)(w[1]).sum(0)


def assert_differentiated(function, w, shapes, backend):
    loss = lambda w, x: np.sum(np.sin(function(w, x)))
    compiled = fad.value_and_grad(loss, (0, 1), backend=backend)
    for shape in shapes:
        x = RANDOM.normal(size=shape)
        dw, dx = RANDOM.normal(size=w.shape), RANDOM.normal(size=shape)
        value, (by_w, by_x) = compiled(w, x)
        np.testing.assert_allclose(value, loss(w, x))
        slope = (loss(w + 1e-6 * dw, x + 1e-6 * dx) - loss(w - 1e-6 * dw, x - 1e-6 * dx)) / 2e-6
        np.testing.assert_allclose(np.sum(by_w * dw) + np.sum(by_x * dx), slope, rtol=1e-4, atol=1e-5)
    assert compiled.cache_info().traces == 3, fad.explain(compiled, w, x).notes


@pytest.mark.parametrize(
    ("function", "where"),
    [(f, "numpy") for f in (scanned, scanned_beside, carried, branched, mapped, attended, classified)]
    + [(f, "numpy") for f in (recurrent, convolved, rearranged)]
    + [(scanned, "cpu")],
)
def test_one_program_serves_all_lengths(function, where):
    shapes = [(n, WIDTH) for n in (20, 21, 25, 17, 32)]
    assert_differentiated(function, RANDOM.normal(size=(WIDTH, WIDTH)) / 3, shapes, where)


def test_large_products_use_only_the_lengths():
    def function(w, x):
        y = x @ w
        return (y @ y.mT) @ y / 1000

    shapes = [(2, n, 70) for n in (130, 131, 203, 129, 256)]
    assert_differentiated(function, RANDOM.normal(size=(70, 150)) / 10, shapes, "cpu")


def test_jacobians_and_tangents():
    compiled, w = fad.jit(linearised, backend="numpy"), RANDOM.normal(size=(WIDTH, WIDTH)) / 3
    for n in (20, 21, 25, 17, 32):
        x = RANDOM.normal(size=(n, WIDTH))
        kept = x[x[:, 0] > -1]
        first, second = ((1 - np.tanh(kept @ v) ** 2) @ kept for v in w[:2])
        expected = np.cov(np.cumsum(np.cos(x) * (x @ w), 0).T) + first * second
        np.testing.assert_allclose(compiled(w, x), expected)
    assert compiled.cache_info().traces == 3


def test_pythons_own_loop_over_an_argument_whose_length_varies():
    def function(w, x):
        level, out = 0.0, np.zeros(len(x))
        for i in range(len(x)):
            level = 0.9 * level + np.tanh(x[i] @ w[0])
            out[i] = level + x[:i, 1] @ x[:i, 2]
        return out

    shapes = [(n, WIDTH) for n in (200, 201, 250, 129, 256)]
    assert_differentiated(function, RANDOM.normal(size=(WIDTH, WIDTH)) / 3, shapes, "numpy")

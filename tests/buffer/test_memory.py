"""With a donated buffer, backward adds in place and keeps no second copy of the gradients."""

import re
import tracemalloc

import numpy as np
import pytest

import fad
from fad import GradBuffer

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(256, 256)) / 16, RNG.normal(size=(6, 256))
LOSSES = {
    "x @ w": (lambda w, x: np.sum((x @ w) ** 2), 2 * X.T @ X @ W),
    "x @ w.T": (lambda w, x: np.sum((x @ w.T) ** 2), 2 * W @ X.T @ X),
    "w @ vector": (lambda w, x: np.sum((w @ x[0]) ** 2), 2 * np.outer(W @ X[0], X[0])),
    "penalty": (lambda w, x: np.sum((x @ w) ** 2) + np.sum(w * w), 2 * X.T @ X @ W + 2 * W),
    "penalty and w.T": (lambda w, x: np.sum((x @ w.T) ** 2) + np.sum(w * w), 2 * W @ X.T @ X + 2 * W),
    "lookup and penalty": (
        lambda w, x: np.sum(w[np.array([3, 9, 3])]) + np.sum(w * w),
        np.bincount([3, 9, 3], minlength=256)[:, None] + 2 * W,
    ),
}


@pytest.mark.parametrize("keywords", [{}, {"weight": 3}], ids=["unweighted", "traced weight"])
@pytest.mark.parametrize("name", LOSSES)
def test_no_second_copy_of_the_gradient(name, keywords):
    (loss, gradient), buf = LOSSES[name], GradBuffer.like(W).accumulate(W)
    backward, memory = fad.backward(loss, donate=True), fad.tree.leaves(buf)[0]
    assert fad.explain(backward, buf, W, X, **keywords).scratch_bytes < W.nbytes / 8
    _, buf = backward(buf, W, X, **keywords)
    assert fad.tree.leaves(buf)[0] is memory
    np.testing.assert_allclose(buf.grads, W + keywords.get("weight", 1) * gradient, atol=1e-10)


@pytest.mark.parametrize("keywords", [{}, {"weight": 3}], ids=["unweighted", "traced weight"])
def test_an_embedding_lookup_touches_only_its_rows(keywords):
    backward = fad.backward(lambda table, ids: np.sum(np.tanh(table[ids])), donate=True)
    tables = [np.zeros((rows, 8), np.float32) for rows in (10_000, 1_000_000)]
    small, large = (fad.explain(backward, GradBuffer.like(t), t, np.arange(32), **keywords) for t in tables)
    assert small.scratch_bytes == large.scratch_bytes < 4096
    extents = {int(n) for kernel in large.kernels for n in re.findall(r" < (\d+).*:$", kernel.text, re.M)}
    assert len(small.kernels) == len(large.kernels) and 0 < max(extents) <= 32 * 8


def test_a_mean_buffer_is_filled_in_place_too():
    (loss, gradient), buf = LOSSES["x @ w"], GradBuffer.like(W, reduction="mean").accumulate(W)
    backward, memory = fad.backward(loss, donate=True), fad.tree.leaves(buf)[0]
    assert fad.explain(backward, buf, W, X, weight=3).scratch_bytes < W.nbytes / 8
    _, buf = backward(buf, W, X, weight=3)
    assert fad.tree.leaves(buf)[0] is memory
    np.testing.assert_allclose(buf.grads, (W + 3 * gradient) / 4, atol=1e-10)


def test_memory_does_not_grow_with_the_number_of_micro_batches():
    backward = fad.backward(LOSSES["x @ w"][0], donate=True)
    _, buf = backward(GradBuffer.like(W), W, X, weight=6)
    tracemalloc.start()
    try:
        for _ in range(300):
            _, buf = backward(buf, W, X, weight=6)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < W.nbytes / 8 and buf.count == 301

    @fad.jit(donate_argnums=0)
    def window(buf, w, batches):
        return fad.scan(lambda buf, x: (backward(buf, w, x)[1], None), buf, batches)[0]

    few, many = (fad.explain(window, buf, W, np.stack([X] * n)).scratch_bytes for n in (8, 200))
    assert few == many < W.nbytes / 8

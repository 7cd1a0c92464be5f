"""Attention beyond its options: dropout, masks at the extremes, other derivatives, and memory."""

import numpy as np
import pytest
from scipy import special

import fad
from fad import nn

attend = nn.scaled_dot_product_attention
KEY = fad.random.key(3)


def operands(length, heads=2, features=3, dtype=np.float64):
    return list(np.random.default_rng(0).normal(size=(3, heads, length, features)).astype(dtype))


def written_out(q, k, v, bias=0.0, p=0.0):
    weights = special.softmax(q @ k.mT / np.sqrt(q.shape[-1]) + bias, axis=-1)
    return nn.dropout(weights, p, key=KEY) @ v


def assert_same(first, second):
    fad.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-11), first, second)


@pytest.mark.parametrize("length", [9, 260])
def test_dropout_drops_the_weights_that_nn_dropout_would(length, backend):
    own = lambda qkv, p, key: np.sum(np.sin(attend(*qkv, dropout_p=p, dropout_key=key)))
    expected = fad.value_and_grad(lambda qkv: np.sum(np.sin(written_out(*qkv, p=0.3))), backend="numpy")
    assert_same(
        fad.value_and_grad(own, backend=backend)(operands(length), 0.3, KEY), expected(operands(length))
    )
    assert_same(attend(*operands(length), None, 0.3, dropout_key=KEY), written_out(*operands(length), p=0.3))


@pytest.mark.parametrize("length", [9, 260])
def test_a_row_masked_with_the_least_float_is_a_mean_and_one_masked_with_false_is_zero(length):
    q, k, v = operands(length)
    mask = np.arange(length)[:, None] > np.zeros(length)
    slope = fad.grad(lambda v, mask: attend(q, k, v, mask)[:, 0].sum(), backend="numpy")
    assert_same(slope(v, np.where(mask, 0, np.finfo(float).min)), np.full(v.shape, 1 / length))
    assert not slope(v, mask).any() and not attend(q, k, v, mask)[:, 0].any()


def test_blocks_of_lengths_that_vary():
    own = fad.grad(lambda x: np.sum(attend(*x, is_causal=True) ** 2), backend="numpy")
    plain = fad.grad(lambda x, future: np.sum(written_out(*x, future) ** 2), backend="numpy")
    for n in range(270, 276):
        assert_same(own(operands(n, 1)), plain(operands(n, 1), np.triu(np.full((n, n), -np.inf), 1)))


def test_blocks_in_forward_mode_to_second_order_and_under_vmap():
    qkv, future = operands(260, 1), np.triu(np.full((260, 260), -np.inf), 1)
    own, plain = lambda x: attend(*x, is_causal=True), lambda x: written_out(*x, future)
    for derived in (
        lambda f: fad.jvp(f, (qkv,), (qkv[::-1],), backend="numpy"),
        lambda f: fad.hvp(lambda x: np.sum(f(x) ** 2), backend="numpy")(qkv, qkv[::-1]),
        lambda f: fad.vmap(fad.grad(lambda x: np.sum(f(x) ** 2)), backend="numpy")(operands(260)),
    ):
        assert_same(derived(own), derived(plain))


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_gradient_needs_memory_linear_in_the_length(is_causal):
    slope = fad.grad(lambda qkv: np.sum(attend(*qkv, is_causal=is_causal) ** 2))
    assert fad.explain(slope, operands(4096, 4, 32, np.float32)).scratch_bytes < 24e6


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1}, {"weight": np.ones(5000, np.float32)}], ids=lambda x: "".join(x)
)
def test_cross_entropy_keeps_one_copy_of_the_logits(options):
    h, w, labels = np.ones((256, 8), np.float32), np.ones((5000, 8), np.float32), np.zeros(256, int)
    step = fad.value_and_grad(lambda p: nn.cross_entropy(nn.linear(*p), labels, **options))
    logits = h @ w.T
    assert fad.explain(step, (h, w, w[:, 0].copy())).scratch_bytes < 1.1 * logits.nbytes
    direct = fad.value_and_grad(lambda x: nn.cross_entropy(x, labels, **options))
    assert fad.explain(direct, logits).scratch_bytes < 0.1 * logits.nbytes


def test_logits_that_are_still_needed_are_not_overwritten_by_their_gradient():
    rng = np.random.default_rng(0)
    h, w, labels = rng.normal(size=(16, 8)), rng.normal(size=(5000, 8)), np.arange(16)

    def loss(h, is_returned):
        logits = h @ w.T
        return nn.cross_entropy(logits, labels), logits if is_returned else logits.argmax(1)

    expected = (special.softmax(h @ w.T, 1) - np.eye(16, 5000)) @ w / 16
    assert_same(fad.grad(loss, has_aux=True)(h, True), (expected, h @ w.T))
    assert_same(fad.grad(loss, has_aux=True)(h, False), (expected, (h @ w.T).argmax(1)))

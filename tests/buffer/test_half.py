"""Training in float16 and bfloat16: layers, buffers, optimisers, files and torch."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fad
from fad import nn
from tests.numpy.test_half import assert_close, assert_same, draw, halves


@halves
@pytest.mark.parametrize("dtype", [None, np.float32])
@pytest.mark.parametrize("sparse", [False, True])
def test_weights_need_not_fit_the_dtype(half, dtype, sparse):
    w, rows = np.ones((4, 2), half), np.array([1, 3])
    b = fad.backward(lambda w, c: np.sum(w[rows] * c), backend="numpy")
    buf = fad.GradBuffer.like(w, reduction="mean", dtype=dtype, sparse=sparse)
    for c, weight in ((0.125, 70_000), (0.25, 210_000)):
        buf = b(buf, w, half(c), weight=weight)[1]
    buf = buf.accumulate(np.zeros_like(w), 280_000)
    assert buf.grads.dtype == (dtype or half)
    assert_close(buf.grads, np.outer([0, 1, 0, 1], [0.109375] * 2), half, 2)
    moved = fad.optim.sgd(1.0).step(w, fad.optim.sgd(1.0).init(w), buf.clip(10.0))[0]
    assert moved.dtype == half
    assert_close(moved, 1 - np.outer([0, 1, 0, 1], [0.109375] * 2), half, 1)


@halves
def test_adam_keeps_gradients_whose_squares_a_half_would_lose(half, tmp_path):
    w, opt = np.ones(3, half), fad.optim.adam(0.25)
    buf = fad.GradBuffer.like(w).accumulate(np.array([1e-4, -1e-4, 0], half))
    saved = w, opt.init(w), buf, half(2)
    fad.save(tmp_path / "run", saved)
    for like in (None, saved):
        *run, number = fad.load(tmp_path / "run", like=like)
        moved, state, _ = opt.step(*run)
        assert_same((moved, number), (np.array([0.75, 1.25, 1], half), half(2)))
        assert [x.dtype for x in state[1]] == [np.float32] * 2


def test_a_foreign_files_bfloat16_is_widened_unless_like_has_it(tmp_path):
    from safetensors.numpy import save_file

    tensors = {"w": draw(bfloat16, 3)}
    save_file(tensors, tmp_path / "foreign")
    assert_same(fad.load(tmp_path / "foreign", like=tensors), tensors)
    assert_same(fad.load(tmp_path / "foreign")["w"], tensors["w"].astype(np.float32))


LAYERS = {
    "linear": lambda xp, x: xp.linear(x, x[0, 0]),
    "conv2d": lambda xp, x: xp.conv2d(x, x[..., :3, :3]),
    "gelu": lambda xp, x: xp.gelu(x),
    "softmax": lambda xp, x: xp.softmax(x, -1)[..., 0],
    "attention": lambda xp, x: xp.scaled_dot_product_attention(x, x, x),
    "avg_pool2d": lambda xp, x: xp.avg_pool2d(x, 2),
    "mse_loss": lambda xp, x: xp.mse_loss(x[0] * 16, x[1]),
}


@halves
@pytest.mark.parametrize("name", LAYERS)
def test_layers_against_torch(half, name):
    torch = pytest.importorskip("torch")
    x = draw(half, 2, 2, 6, 6)
    tensor = torch.tensor(x.astype(float), requires_grad=True)
    expected = LAYERS[name](torch.nn.functional, tensor)
    torch.sin(expected / 1024).sum().backward()
    value = LAYERS[name](nn, x)
    slope = fad.grad(lambda x: np.sin(LAYERS[name](nn, x) / 1024).sum() * 64, backend="numpy")(x)
    assert value.dtype == slope.dtype == half
    assert_close(value, expected.detach(), half, 1)
    assert_close(slope, tensor.grad * 64, half)


@halves
def test_masks_class_weights_and_running_statistics_leave_the_dtype_alone(half):
    x, key = draw(half, 4, 3, 3), fad.random.key(0)
    y, statistics = nn.batch_norm(x, np.zeros(3, np.float32), np.ones(3, half), training=True)
    assert [s.dtype for s in statistics] == [np.float32, half]
    assert_close(statistics[0], 0.1 * x.astype(float).mean((0, 2)), half, 1)
    results = [
        y,
        nn.scaled_dot_product_attention(x, x, x, np.zeros((3, 3))),
        nn.cross_entropy(x[0], np.arange(3), weight=np.ones(3)),
        nn.binary_cross_entropy_with_logits(x, np.ones(x.shape)),
        nn.dropout(x, np.float32(0.5), key=key),
    ]
    assert {result.dtype for result in results} == {np.dtype(half)}


@halves
@pytest.mark.parametrize("sparse", [False, True])
def test_a_row_that_is_looked_up_often_gets_every_term(half, sparse):
    w, b = np.zeros((3, 2), half), fad.backward(lambda w: np.sum(nn.embedding(np.ones(4096, int), w)))
    buf = b(fad.GradBuffer.like(w, sparse=sparse), w)[1]
    assert_same(buf.grads, np.outer([0, 4096, 0], [1, 1]).astype(half))


def test_so_it_does_when_the_number_of_lookups_varies():
    slope = fad.grad(lambda w, rows: np.sum(w[rows]), backend="numpy")
    for count in range(512, 560, 8):
        assert slope(np.zeros(2, bfloat16), np.ones(count, int))[1] == count


@halves
def test_random_numbers_are_those_of_float32_rounded(half):
    key = fad.random.key(0)
    for name in ("uniform", "normal", "exponential", "gumbel"):
        sample = getattr(fad.random, name)
        assert_same(sample(key, 9, half), sample(key, 9, np.float32).astype(half))
    assert nn.init.linear(key, 2, 3, dtype=half)["w"].dtype == half


@halves
def test_both_bridges_to_torch(half, monkeypatch):
    torch = pytest.importorskip("torch")
    x, dtype = draw(half, 5), getattr(torch, np.dtype(half).name)
    tensor = torch.tensor(x.astype(float), dtype=dtype, requires_grad=True)
    result = fad.to_torch(lambda x: x * x)(tensor)
    result.sum().backward()
    assert result.dtype == dtype
    assert torch.equal(result, tensor * tensor) and torch.equal(tensor.grad, 2 * tensor)
    assert_same(fad.grad(lambda x: fad.from_torch(torch.square)(x).sum())(x), 2 * x)
    assert_same(fad.jit(lambda x: -x)(tensor.detach()), -x)
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    assert torch.equal(torch.from_dlpack(fad.to_device(x)), tensor)

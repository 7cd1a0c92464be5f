"""fad inside torch's autograd, and torch inside fad's."""

import subprocess
import sys

import numpy as np
import pytest

import fad
from fad import nn

torch = pytest.importorskip("torch")
RANDOM = np.random.default_rng(0)


def tensor(*shape, grad=True, dtype=torch.float64):
    return torch.tensor(RANDOM.normal(size=shape), dtype=dtype, requires_grad=grad)


def layer(params, x, power=2):
    x -= 1  # which must not reach the caller's tensor
    y = np.tanh(nn.linear(x, **params))
    return {"y": y**power, "total": y.sum(), "best": y.argmax(), "name": "layer"}


def test_to_torch_passes_gradcheck_and_gradgradcheck():
    bridged, b = fad.to_torch(layer), tensor(2, grad=False)

    def f(w, x):
        result = bridged({"w": w, "b": b}, x, power=3)
        assert result["name"] == "layer" and not result["best"].requires_grad
        return result["y"], result["total"]

    inputs = tensor(2, 3), tensor(4, 3)
    torch.testing.assert_close(f(*inputs)[0], torch.tanh((inputs[1] - 1) @ inputs[0].T + b) ** 3)
    assert torch.autograd.gradcheck(f, inputs) and torch.autograd.gradgradcheck(f, inputs)


def test_complex_gradients_and_strided_tensors_are_torchs():
    z = tensor(3, 2, dtype=torch.complex128)
    turned = fad.to_torch(lambda z: np.exp(z * 1j))
    assert torch.autograd.gradcheck(lambda z: turned(z.conj().T), z)


def test_lengths_that_vary():
    f = fad.to_torch(lambda x: np.sin(np.cumsum(x[x > -1])))
    for x in map(tensor, range(20, 27)):
        own, theirs = f(x), x[x > -1].cumsum(0).sin()
        torch.testing.assert_close(*(torch.autograd.grad(y, x, theirs.detach()) for y in (own, theirs)))


def test_the_graph_is_not_cut_and_nothing_is_recorded_without_grad():
    w, f = torch.ones(3, requires_grad=True), fad.to_torch(lambda h: (h * h).sum())
    (w.sum() + f(2 * w)).backward()
    assert w.grad.tolist() == [9, 9, 9] and not f(w.detach()).requires_grad
    with torch.no_grad():
        assert f(w) == 3 and not f(w).requires_grad


def test_inputs_are_kept_by_torch_and_not_copied():
    w, x = tensor(50, 60, grad=False), tensor(2, 60)
    y = fad.to_torch(lambda w, x: np.sin(x @ w.T))(w, x)
    assert sum(residual.size for residual in y.grad_fn.outcome[2]) <= 100
    w += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_the_gradient_is_that_of_the_call_that_was_made():
    scale, x = np.ones(2), tensor(2)
    y = fad.to_torch(lambda x: np.sum(x * x * scale))(x)
    scale *= 3
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], 2 * x)
    with pytest.raises(fad.UnsupportedError, match="another result"):
        torch.autograd.grad(y, x, create_graph=True)


def test_from_torch_to_second_order_in_both_modes_and_under_vmap(backend):
    def in_torch(params, x, labels, *, smoothing):
        logits = x.mul_(2) @ params["w"].T
        return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing), logits.argmax(1)

    labels, (w, x) = np.array([1, 0, 1]), RANDOM.normal(size=(2, 3, 4))
    bridged = fad.from_torch(in_torch)
    theirs = lambda w, x: bridged({"w": np.sin(w)}, x, labels, smoothing=0.1)[0]
    own = lambda w, x: nn.cross_entropy(2 * x @ np.sin(w).T, labels, label_smoothing=0.1)
    for derived in (
        lambda f: f(w, x),
        lambda f: fad.value_and_grad(f, (0, 1), backend=backend)(w, x),
        lambda f: fad.hvp(f, backend=backend)(w, x, x),
        lambda f: fad.vmap(fad.grad(f), (None, 0), backend=backend)(w, np.stack([x, w])),
    ):
        fad.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-10), derived(theirs), derived(own))


def test_from_torch_repeats_its_random_numbers_in_the_reverse_sweep():
    dropout = fad.from_torch(torch.nn.functional.dropout)
    slope = fad.grad(lambda x: ((y := dropout(x, p=0.5)).sum(), y), has_aux=True)
    (first, kept), (second, _) = slope(np.ones(64)), slope(np.ones(64))
    assert np.array_equal(first, kept) and not np.array_equal(first, second)


def test_from_torch_differentiates_by_a_float_or_refuses():
    assert fad.grad(fad.from_torch(torch.sin))(1.0) == pytest.approx(np.cos(1))
    elu = fad.from_torch(torch.nn.functional.elu)
    with pytest.raises(fad.UnsupportedError, match="closes over"):
        fad.grad(lambda alpha: elu(-np.ones(2), alpha=alpha).sum())(1.0)


def test_fad_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, fad; assert 'torch' not in sys.modules"], check=True)

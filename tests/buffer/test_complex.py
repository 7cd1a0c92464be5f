"""Complex parameters in buffers, optimisers and files."""

import numpy as np
import pytest

import fad
from fad import GradBuffer, optim
from tests.support.complex import assert_close, draw

RANDOM = np.random.default_rng(0)
PARAMS = {"z": draw(RANDOM, 3), "w": RANDOM.normal(size=3), "unused": np.complex64(1j)}
TARGETS = draw(RANDOM, 2, 3)


def loss(params, target):
    return np.sum(abs(params["z"] * params["w"] - target) ** 2)


def gradient(target):
    z, w = PARAMS["z"], PARAMS["w"]
    return {"z": 2 * (z * w - target) * w, "w": 2 * ((z * w - target) * z.conj()).real}


def filled(backend="numpy", **options):
    buf, backward = GradBuffer.like(PARAMS, **options).zero(True), fad.backward(loss, backend=backend)
    for weight, target in zip((1.0, 3.0), TARGETS, strict=True):
        _, buf = backward(buf, PARAMS, target, weight=weight)
    return buf


def test_a_buffer_averages_measures_and_clips(backend):
    buf = filled(backend, reduction="mean")
    mean = fad.tree.map(lambda a, b: (a + 3 * b) / 4, *map(gradient, TARGETS))
    norm = np.linalg.norm([mean["z"], mean["w"]])
    assert buf.grads["unused"] is None
    assert buf.is_finite()
    assert not buf.accumulate({**PARAMS, "z": np.full(3, complex(0, np.inf))}).is_finite()
    assert_close(buf.norm(), norm, 1e-13)
    assert_close((buf + buf).clip(0.5).grads["z"], mean["z"] * 0.5 / norm, 1e-6)


def test_a_wide_buffer_widens_complex_leaves_too():
    buf = GradBuffer.like(np.complex64(1j), dtype=np.float64).accumulate(np.complex64(1j))
    assert buf.accumulate(np.complex64(2**-30 * 1j)).grads == 1j + 2**-30 * 1j


def test_sparse_rows(backend):
    table = draw(RANDOM, 400, 20)
    backward = fad.backward(lambda table, ids: np.sum(abs(table[ids]) ** 2), backend=backend)
    _, buf = backward(GradBuffer.like(table, sparse=True), table, np.array([3, 7, 3]))
    expected = 2 * table * np.bincount([3, 7, 3], minlength=400)[:, None]
    assert_close([buf.grads, buf.norm()], [expected, np.linalg.norm(expected)], 1e-13)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: GradBuffer.like(1.0).accumulate(1j),
        lambda: GradBuffer.like(1j).accumulate(1j, 1j),
        lambda: GradBuffer.like(1j).scale(1j),
        lambda: GradBuffer.like(1.0, dtype=complex),
        lambda: fad.backward(abs)(GradBuffer.like(1.0), 1j),
        lambda: optim.sgd().update(1.0, optim.sgd().init(1.0), 1j),
        lambda: optim.sgd(1j),
    ],
)
def test_no_imaginary_part_is_dropped(mistake):
    with pytest.raises(fad.FadError):
        mistake()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {"weight_decay": 0.1}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_optimisers_follow_torch(name, options):
    torch = pytest.importorskip("torch")
    f = lambda z: (abs(z * z - 1j) ** 2).sum()
    z, theirs = PARAMS["z"], torch.tensor(PARAMS["z"], requires_grad=True)
    opt, peer = (
        getattr(optim, name.lower())(0.01, **options),
        getattr(torch.optim, name)([theirs], 0.01, **options),
    )
    state, buf, backward = opt.init(z), GradBuffer.like(z), fad.backward(f, backend="numpy")
    for _ in range(5):
        z, state, buf = opt.step(z, state, backward(buf, z)[1])
        peer.zero_grad()
        f(theirs).backward()
        peer.step()
    assert_close(z, theirs.detach().numpy(), 1e-12)


def test_a_file_gives_everything_back(tmp_path):
    numbers = [
        TARGETS.T,
        TARGETS[:0],
        TARGETS.astype("c8"),
        TARGETS[0, 0],
        np.array(1j),
        complex(-0.0, np.inf),
    ]
    saved = {"numbers": numbers, "buf": filled(), "state": optim.adam().init(PARAMS)}
    fad.save(tmp_path / "run", saved)
    for like in (None, saved):
        loaded = fad.load(tmp_path / "run", like=like)
        assert repr(loaded["numbers"]) == repr(numbers)
        assert repr(loaded["buf"].grads) == repr(saved["buf"].grads)
        assert repr(loaded["state"].moments) == repr(saved["state"].moments)
    fad.save(tmp_path / "run", TARGETS)
    with pytest.raises(fad.FadError, match="does not match"):
        fad.load(tmp_path / "run", like=TARGETS.real)

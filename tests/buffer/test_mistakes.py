"""The training mistakes that get a GradientWarning, and the correct loops that must not. pytest makes it an error."""

import pickle

import numpy as np
import pytest

import fad
from fad import GradBuffer, GradientWarning, Mode, optim

HEAD, BODY = {"head": True, "body": False}, {"head": False, "body": True}
START = {"head": np.float64(0), "body": np.float64(0)}
SGD = optim.sgd(1.0)
either_way = pytest.mark.parametrize("wrap", [lambda f: f, fad.jit], ids=["eager", "jit"])


def both(p):
    return p["head"] + p["body"]


# ---- Tied leaves


@either_way
@pytest.mark.parametrize("make", [GradBuffer.like, SGD.init], ids=["like", "init"])
@pytest.mark.parametrize("view", [lambda e: e, np.transpose, lambda e: e[1:]], ids=["same", "T", "slice"])
def test_tied_leaves(wrap, make, view):
    e = np.ones((3, 2))
    with pytest.warns(GradientWarning, match=r"(?s)\['emb'\] and \['head'\] share memory.*test_mistakes"):
        wrap(lambda p: make(p))({"bias": np.ones(2), "emb": e, "head": view(e)})


def test_leaves_that_are_tied_inside_a_trace():
    with pytest.warns(GradientWarning, match="share memory"):
        fad.jit(lambda e: GradBuffer.like([h := 2 * e, h.T]))(np.ones((3, 2)))


@either_way
def test_leaves_that_are_not_tied(wrap):
    def make(e):
        interleaved, equal, number = [e[:, 0], e[:, 1]], [2 * e, 2 * e, e.copy(), e], e[0, 0]
        modes, only = [Mode.FROZEN, Mode.FROZEN, Mode.ACCUMULATE], [False, False, True]
        untrained = GradBuffer.like([e, e, 1.0], mode=modes), SGD.init([e, e, 1.0], only)
        return [GradBuffer.like(p) for p in (interleaved, equal, [number, number, e[:0], e[:0]])], untrained

    assert [len(buf.grads) for buf in wrap(make)(np.ones((3, 2)))[0]] == [2, 4, 4]


def test_one_array_may_be_the_gradient_of_two_leaves():
    params, g = [np.ones(2), np.ones(2)], np.ones(2)
    assert not np.any(SGD.update(params, SGD.init(params), [g, g])[0])


# ---- Carried gradients


def training(how, **options):
    """Three steps of the head alone, on a loss that gives the body a gradient too."""
    backward = fad.backward(both, donate=True)

    def step(params, state, buf):
        return SGD.step(params, state, backward(buf, params)[1].clip(1.0, only=HEAD))

    def repeated(step):
        return lambda *run: step(*step(*step(*run)))

    train = {
        "eager": repeated(step),
        "each step": repeated(fad.jit(step)),
        "unrolled": fad.jit(lambda *run: repeated(step)(*run)[:1]),
        "loop": fad.jit(lambda *run: fad.fori_loop(0, 3, lambda i, run: step(*run), run)[:1]),
    }[how]
    return train(START, SGD.init(START, **options), GradBuffer.like(START))[0]


@pytest.mark.parametrize("how", ["eager", "each step", "unrolled", "loop"])
def test_a_carried_gradient_that_is_added_to(how):
    with pytest.warns(GradientWarning, match=r"(?s)carried past.*test_mistakes.*carry=True") as seen:
        training(how, only=HEAD)
    assert len(seen) == 1
    assert training(how, only=HEAD, carry=True) == pytest.approx({"head": -3, "body": 0}, rel=1e-5)


def carried(state=None):
    state = SGD.init(START, only=HEAD) if state is None else state
    return SGD.step(START, state, GradBuffer.like(START).accumulate({"head": 1.0, "body": 1.0}))[2]


@either_way
@pytest.mark.parametrize(
    "add",
    [
        lambda buf: fad.backward(both)(buf, START),
        lambda buf: buf.accumulate({"head": 1.0, "body": 1.0}, skip_nonfinite=True),
        lambda buf: buf + buf.zero().accumulate({"head": 1.0, "body": 1.0}),
    ],
    ids=["backward", "accumulate", "+"],
)
def test_every_way_of_adding_names_the_leaf(wrap, add):
    with pytest.warns(GradientWarning, match=r"at \['body'\] was carried"):
        wrap(add)(carried())


def test_a_carried_gradient_that_nothing_is_added_to():
    ones = {"head": 1.0, "body": 1.0}
    assert carried().zero().accumulate(ones).grads == ones
    assert carried().with_mode(Mode.OVERWRITE).accumulate(ones).grads == ones
    assert carried().accumulate({"head": 1.0, "body": None}).grads == ones
    assert fad.backward(lambda p: p["head"])(carried(), START)[1].grads == ones
    assert carried().accumulate(ones, weight=0).grads == {"head": 0, "body": 1}


@either_way
def test_two_optimisers_that_step_one_after_the_other(wrap):
    @wrap
    def step(params, first, second, buf):
        params, first, buf = SGD.step(params, first, fad.backward(both)(buf, params)[1])
        params, second, buf = SGD.step(params, second, buf)
        return params, first, second, buf

    run = START, SGD.init(START, HEAD), SGD.init(START, BODY), GradBuffer.like(START, reduction="mean")
    assert step(*step(*step(*run)))[0] == {"head": -3, "body": -3}


@either_way
def test_a_gan_on_one_buffer(wrap):
    critic = fad.backward(lambda p: p["head"] * (1 - fad.stop_gradient(p["body"])))
    generator = fad.backward(lambda p: p["head"] * p["body"])

    @wrap
    def step(params, d_state, g_state, buf, zeroes):
        params, d_state, buf = SGD.step(params, d_state, critic(buf, params)[1])
        params, g_state, buf = SGD.step(params, g_state, generator(buf, params)[1])
        return params, d_state, g_state, buf.zero() if zeroes else buf, zeroes

    start = lambda: (START, SGD.init(START, HEAD), SGD.init(START, BODY), GradBuffer.like(START))
    assert step(*step(*start(), True))[0] == {"head": -1, "body": 2}
    with pytest.warns(GradientWarning, match="carried past"):
        step(*step(*start(), False))


def test_files_and_pickles_keep_what_is_carried_and_what_is_meant(tmp_path):
    def saved(tree):
        fad.save(tmp_path / "run", tree)
        return fad.load(tmp_path / "run")

    ones = {"head": 1.0, "body": 1.0}
    for restore in (saved, lambda x: pickle.loads(pickle.dumps(x)), lambda x: fad.tree.map(np.copy, x)):
        assert carried(restore(SGD.init(START, HEAD, carry=True))).accumulate(ones).grads["body"] == 2
        with pytest.warns(GradientWarning, match="carried past"):
            restore(carried()).accumulate(ones)


# ---- Nothing to train


@either_way
@pytest.mark.parametrize(
    "use", [lambda b, o: b.zero(only=o), lambda b, o: b.clip(1.0, o), lambda b, o: b.norm(o)]
)
def test_only_picks_no_leaf(wrap, use):
    with pytest.warns(GradientWarning, match="picks no leaf"):
        wrap(use)(GradBuffer.like(START), lambda path: path == "head")


@either_way
def test_every_leaf_is_frozen(wrap):
    for fill in (lambda buf: fad.backward(both)(buf, START), lambda buf: buf.accumulate(START)):
        with pytest.warns(GradientWarning, match="every leaf of this buffer is frozen"):
            wrap(fill)(GradBuffer.like(START, mode=Mode.FROZEN))


# ---- torch's graph


@pytest.mark.parametrize("transform", [fad.jit, fad.grad])
def test_a_tensor_that_torch_is_recording(transform):
    torch = pytest.importorskip("torch")
    f, w = transform(lambda h: (h * h).sum()), torch.ones(2, requires_grad=True)
    f(w.detach())
    with torch.no_grad():
        f(w)
    with pytest.warns(GradientWarning, match=r"(?s)requires grad.*f\(2 \* w\).*fad.to_torch") as seen:
        for _ in range(3):
            f(2 * w)
    assert len(seen) == 1

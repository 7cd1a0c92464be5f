"""Settings for each leaf, donated steps, states that know their rule, and frozen integer leaves."""

import copy
import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest

import fad
from fad import GradBuffer, Mode, optim

PARAMS = {"body": {"w": np.array([1.0, -2.0]), "b": np.array([3.0])}, "head": np.array([0.5, 4.0])}


@pytest.mark.parametrize(
    ("name", "theirs"), [("sgd", "SGD"), ("adam", "Adam"), ("adamw", "AdamW"), ("rmsprop", "RMSprop")]
)
def test_trees_of_settings_are_torchs_parameter_groups(name, theirs):
    torch = pytest.importorskip("torch")
    tensors = fad.tree.map(lambda x: torch.tensor(x, requires_grad=True), PARAMS)
    settings = zip(fad.tree.leaves(tensors), (0.01, 0.01, 0.1), (0, 0.3, 0.2), strict=True)
    reference = getattr(torch.optim, theirs)(
        [{"params": [p], "lr": r, "weight_decay": d} for p, r, d in settings]
    )
    opt = getattr(optim, name)(
        {"body": 0.01, "head": lambda step: 0.1}, weight_decay={"body": {"w": 0.3, "b": 0}, "head": 0.2}
    )
    params, state = PARAMS, opt.init(PARAMS)
    for _ in range(5):
        params, state = opt.update(params, state, fad.tree.map(np.cos, params))
        reference.zero_grad()
        sum(p.sin().sum() for p in fad.tree.leaves(tensors)).backward()
        reference.step()
    fad.tree.map(lambda own, p: np.testing.assert_allclose(own, p.detach(), 1e-12), params, tensors)


def test_decay_by_path_and_a_tree_of_rates_for_one_step():
    opt = optim.sgd(weight_decay=lambda path: 0 if path[-1] == "b" else 0.5)
    zeros = fad.tree.map(np.zeros_like, PARAMS)
    params, _ = opt.update(PARAMS, opt.init(PARAMS), zeros, lr={"body": 1.0, "head": 0.5})
    np.testing.assert_equal(params, {"body": {"w": [0.5, -1], "b": [3]}, "head": [0.375, 3]})
    for lr, error, words in (
        ({"head": 1}, fad.TreeError, "not a prefix"),
        ({"body": None, "head": 1}, fad.ArgumentError, "None"),
    ):
        with pytest.raises(error, match=words):
            opt.update(PARAMS, opt.init(PARAMS), zeros, lr=lr)
    with pytest.raises(fad.ArgumentError, match="weight_decay must be"):
        optim.adam(weight_decay={"body": -1, "head": 0})


def test_a_callable_model_of_rates_is_no_schedule():
    model = dataclasses.make_dataclass("Model", ["w", "b"], namespace={"__call__": lambda self, x: x})
    opt = optim.sgd(model(optim.cosine(1.0, 9), 0.5), weight_decay=model(1, 0))
    assert opt.update(model(2.0, 2.0), opt.init(model(2.0, 2.0)), model(1.0, 1.0))[0] == model(-1, 1.5)


def test_a_donated_step_is_the_same_step_in_the_same_memory():
    opt, params = optim.adamw(0.1), {"w": np.ones((500, 500)), "b": 1.0}
    fill = lambda buf: buf.accumulate({"w": np.full((500, 500), 2.0), "b": -1.0})
    given = params, opt.init(params), fill(GradBuffer.like(params, reduction="mean"))
    expected = opt.step(*copy.deepcopy(given))
    params, state, buf = opt.step(*given, donate=True)
    np.testing.assert_equal(fad.tree.leaves((params, state, buf)), fad.tree.leaves(expected))
    with pytest.raises(fad.StaleGradientError, match="donated to step"):
        given[2].norm()
    params, state, buf = opt.step(params, state, fill(buf), donate=True)
    buf = fill(buf)
    tracemalloc.start()
    params, state, buf = opt.step(params, state, buf, donate=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and np.shares_memory(params["w"], given[0]["w"])
    assert (
        fad.explain(fad.jit(opt.step, donate_argnums=(0, 1, 2)), params, state, fill(buf)).scratch_bytes
        < 10_000
    )
    assert opt.step(params, state, fill(buf), donate=True, keep=True)[2].grads["b"] == -1


def test_a_state_is_refused_by_another_rule(tmp_path):
    state = optim.adam().init(PARAMS)
    fad.save(tmp_path / "state", state)
    others = fad.tree.map(np.copy, state), pickle.loads(pickle.dumps(state)), fad.load(tmp_path / "state")
    rmsprop = optim.rmsprop(momentum=0.9)
    for each in (optim.adamw(0.5).update(PARAMS, state, PARAMS)[1], *others):
        assert isinstance(each, optim.State)
        with pytest.raises(fad.ArgumentError, match=r"made by adam, .* to rmsprop with momentum"):
            rmsprop.update(PARAMS, each, PARAMS)
    with pytest.raises(fad.ArgumentError, match="made by centered rmsprop"):
        rmsprop.update(PARAMS, optim.rmsprop(centered=True).init(PARAMS), PARAMS)
    with pytest.raises(fad.TreeError, match="a state of adam"):
        fad.load(tmp_path / "state", rmsprop.init(PARAMS))
    assert rmsprop.update(PARAMS, optim.State(*state), PARAMS)[1].steps[-1] == 1


def test_frozen_integer_leaves(tmp_path):
    params = {"codes": np.array([3, -1], np.int8), "heads": 2, "scale": np.ones(2, np.float32)}
    mode = lambda path: Mode.ACCUMULATE if path == ("scale",) else Mode.FROZEN
    opt, buf = optim.sgd(1.0), GradBuffer.like(params, mode=mode, dtype=np.float64)
    _, buf = fad.backward(lambda p: np.sum((p["codes"] * p["scale"]).reshape(p["heads"], -1)))(buf, params)
    fad.save(tmp_path / "buf", buf)
    buf = fad.load(tmp_path / "buf", buf)
    by_tree, _ = opt.update(params, opt.init(params), buf.grads)
    for moved in (by_tree, opt.step(params, opt.init(params), buf)[0]):
        np.testing.assert_equal(moved, {**params, "scale": np.float32([-2, 2])}, strict=True)
    for thawed in (lambda: GradBuffer.like(params), lambda: buf.with_mode(Mode.ACCUMULATE)):
        with pytest.raises(fad.DTypeError, match=r"int8\[2\] at \['codes'\], which has no gradient"):
            thawed()


def test_errors_of_update_name_their_cause():
    params = {"w": np.ones(2)}
    state = fad.optim.adam().init(params)
    with pytest.raises(fad.ShapeError, match="made by adam, and its moments mean something else to sgd"):
        fad.optim.sgd().update(params, state, params)
    with pytest.raises(fad.ShapeError, match=r"the parameter tree holds float64\[2\]") as caught:
        fad.optim.adam().update(params, state, {"w": np.ones(3)})
    assert "buffer" not in str(caught.value).lower()

"""The public interface with backend="cuda" and with device arrays."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fad
from fad.backends.cuda import blas, toolkit
from fad.examples import cifar10
from tests.support.cuda import assert_same, needs_extra, normal, why_no_gpu


def run_python(*arguments, **settings):
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0", **settings}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def is_on_device(tree):
    return all(isinstance(leaf, fad.DeviceArray) for leaf in fad.tree.leaves(tree))


def test_trees_move_both_ways(device):
    tree = {"a": normal(3, 4).T, "b": (np.float32(2), np.arange(0), np.array(True)), "c": 1.5, "d": "text"}
    moved = fad.to_device(tree, "cuda")
    assert is_on_device([moved["a"], moved["b"]]) and (moved["c"], moved["d"]) == (1.5, "text")
    for back in (fad.to_host(moved), fad.to_device(pickle.loads(pickle.dumps(copy.deepcopy(moved))), "cpu")):
        assert fad.tree.map(type, back) == fad.tree.map(type, tree)
        assert_same(back, tree, 0)
    with pytest.raises(fad.ArgumentError, match="no device 'gpu'"):
        fad.to_device(tree, "gpu")
    with pytest.raises(fad.DTypeError, match="datetime64"):
        fad.to_device(np.ones(2, "M8[s]"))


def test_a_device_array_is_sliced_and_read(device):
    x = normal(5, 2)
    y = fad.to_device(x)
    assert (y.shape, y.dtype, y.ndim, y.size, len(y)) == ((5, 2), np.float64, 2, 10, 5)
    assert_same([y[1:-1], y[-1], y[9:], y[1:][2][1], *y], [x[1:-1], x[-1], x[9:], x[1:][2][1], *x], 0)
    assert float(y[0][0]) == x[0, 0] and f"{y[0][0]:.2f}" == f"{x[0, 0]:.2f}" and "cuda:0" in repr(y)
    for key in (5, slice(None, None, 2), (0, 1), [0]):
        with pytest.raises(fad.IndexingError):
            y[key]
    with pytest.raises(fad.ShapeError):
        float(y)


def test_results_are_where_the_inputs_are(device):
    f = lambda x, c: np.sum(np.tanh(x * c) ** 2)
    x, follows, forced = normal(37), fad.value_and_grad(f), fad.value_and_grad(f, backend="cuda")
    expected = follows(x, 2.0)
    for _ in range(2):
        for function in (follows, forced, fad.value_and_grad(f, backend="numpy")):
            on_host, on_device = function(x, 2.0), function(fad.to_device(x), 2.0)
            assert list(map(type, on_host)) == [np.float64, np.ndarray] and is_on_device(on_device)
            assert_same([on_host, on_device], [expected, expected])
    assert_same(forced(x, 3.0), follows(x, 3.0))
    assert forced.cache_info().compiles + forced.cache_info().disk_hits == 1


def test_transformations_take_device_arrays(device):
    f = lambda x: np.sum(np.sin(x) * np.cumsum(x))

    def results(x, v):
        value, pullback = fad.vjp(f, x)
        return (
            fad.jvp(f, (x,), (v,)),
            pullback(value),
            fad.hessian(f)(x),
            fad.hvp(f)(x, v),
            fad.vmap(np.cos)(x),
        )

    args = normal(7), normal(7, seed=1)
    found = results(*fad.to_device(args))
    assert is_on_device(found)
    assert_same(found, results(*args))


def test_mixed_places_are_refused(device):
    add, x = fad.jit(lambda p, y: p["w"] + y), normal(3)
    with pytest.raises(
        fad.DeviceError, match=r"argument 0\['w'\] is on cuda:0, but argument 1, .* is on the host"
    ):
        add({"w": fad.to_device(x)}, x)
    with pytest.raises(fad.DeviceError, match="back end is 'cpu'"):
        fad.jit(np.sin, backend="cpu")(fad.to_device(x))
    assert is_on_device(fad.jit(np.add, backend="cuda")(fad.to_device(x), x))


def test_captured_arrays_are_read_on_every_call(device):
    state = {"host": normal(3), "device": fad.to_device(normal(3, seed=1))}
    function = fad.jit(lambda x: x * state["host"] + state["device"])
    for seed in range(3):
        state["host"] += 1
        state["device"] = fad.to_device(normal(3, seed=seed))
        assert_same(function(fad.to_device(np.ones(3))), state["host"] + normal(3, seed=seed))
    assert function.cache_info().traces == 1


def test_donation_and_updates_in_place(device):
    x = fad.to_device(np.arange(4.0))
    reverse = fad.jit(lambda a, b: a + b[::-1], donate_argnums=0)
    assert_same(reverse(x, x), np.full(4, 3.0))
    assert reverse(x, x.copy()) is x

    def bump(a, b):
        a[1:] += b[:-1]

    for place in (np.array, fad.to_device):
        a = place(np.ones(4))
        fad.jit(bump, backend="cuda")(a, place(np.arange(4.0)))
        assert_same(a, np.array([1.0, 1, 2, 3]))
    with pytest.raises(fad.UnsupportedError, match="same memory"):
        fad.jit(bump)(a, a)


@pytest.mark.parametrize("where", ["one block", "grid"])
def test_checks_and_guards(device, request, where):
    if where == "grid":
        request.getfixturevalue("whole_grid")

    @fad.jit
    def counted(counts, rows):
        np.add.at(counts, rows, 1.0 if rows[0] < 5 else 2.0)

    counts = fad.to_device(np.zeros(300))
    for rows in ([1, 1], [7, 7], [1, 2], [7, -1]):
        counted(counts, fad.to_device(np.repeat(rows, 50)))
    with pytest.raises(fad.IndexingError, match=r"300[\s\S]*np.add.at"):
        counted(counts, fad.to_device(np.repeat([1, 300], 50)))
    assert_same(counts, np.bincount([1, 2, 7, 299], [150.0, 50, 300, 100]))
    assert counted.cache_info().traces <= 3

    chase = fad.jit(
        lambda x, links: fad.while_loop(lambda c: c[0] >= 0, lambda c: (links[c[0]], c[1] + x), (0, x))
    )
    with pytest.raises(fad.IndexingError, match="77"):
        chase(counts, fad.to_device(np.array([1, 2, 77])))
    assert_same(chase(counts, fad.to_device(np.array([1, -1, 77])))[1], 3 * np.asarray(counts))


def test_accumulate_step_and_zero(device, whole_grid):
    loss = lambda p, x, y: fad.nn.cross_entropy(np.tanh(x @ p["w"]) * p["gain"], y)

    def trained(place):
        params = fad.to_device({"w": normal(13, 11), "gain": np.float64(2)}, place)
        opt, backward = fad.optim.adam(0.1), fad.backward(loss, donate=True)
        state, buf = opt.init(params), fad.GradBuffer.like(params, reduction="mean")
        for step in range(3):
            for weight in (1, 0, 3):
                data = fad.to_device((normal(37, 13, seed=step + weight), np.arange(37) % 11), place)
                value, buf = backward(buf, params, *data, weight=weight)
            assert (buf.count, buf.weight) == (3, 4)
            spent, (params, state, buf) = buf, opt.step(params, state, buf)
        with pytest.raises(fad.StaleGradientError):
            backward(spent, params, *data)
        with pytest.raises(fad.EmptyGradientError):
            opt.step(params, state, buf)
        return fad.tree.leaves((value, params, state, buf))

    found = trained("cuda")
    assert is_on_device([leaf for leaf in found if leaf is not None])
    assert_same(found, trained("cpu"), 100)


def test_a_buffer_on_the_device_has_the_same_methods(device, tmp_path):
    def used(place):
        grads = fad.to_device({"a": normal(5), "b": normal(2, 3)}, place)
        buf = fad.GradBuffer.like(grads).zero(set_to_none=True).accumulate({**grads, "b": None}, 2.0)
        assert buf.grads["b"] is None and buf.is_finite() is True and "weight 2" in repr(buf)
        both = (
            (buf + buf.copy().accumulate(grads))
            .clip(1.0)
            .with_mode({"a": fad.Mode.FROZEN, "b": fad.Mode.ACCUMULATE})
        )
        fad.save(tmp_path / "buffer", both)
        copies = (
            pickle.loads(pickle.dumps(both)),
            fad.to_device(fad.load(tmp_path / "buffer", like=both), place),
        )
        moved = fad.to_host(both)
        taken, zeroed = both.take()
        with pytest.raises(fad.StaleGradientError):
            moved.copy()
        return fad.tree.leaves([buf.norm(), taken["b"], zeroed, *(copy.grads["b"] for copy in copies)])

    found = used("cuda")
    assert is_on_device(found)
    assert_same(found, used("cpu"))


def test_random_bits_are_those_of_the_cpu(device):
    draw = lambda key: (fad.random.uniform(key, (1001,)), fad.random.split(key))
    assert_same(fad.jit(draw)(fad.to_device(fad.random.key(3))), draw(fad.random.key(3)), 0)


def test_threads_share_a_function(device):
    function, found = fad.jit(lambda x, c: np.cumsum(x * c)), {}
    work = lambda c: found.update({c: [function(fad.to_device(np.ones(99)), c)[-1].item() for _ in range(9)]})
    threads = [threading.Thread(target=work, args=(float(c),)) for c in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {c: [99 * c] * 9 for c in range(4)}


def test_running_out_of_memory(device):
    with pytest.raises(fad.OutOfMemoryError, match="cuda:0 has no room"):
        fad.jit(lambda x: np.broadcast_to(x, (2**45, 8)) + 1)(fad.to_device(np.ones(8)))


def test_the_cifar10_example_trains_alike_on_a_device(device, tmp_path, capsys):
    for name, count in (("data_batch_1", 6), ("test_batch", 3)):
        records = np.random.default_rng(count).integers(0, 256, (count, 3073), np.uint8)
        records[:, 0] %= 10
        records.tofile(tmp_path / f"{name}.bin")
    weights = []
    for place in ("cuda", "cpu"):
        options = ["--epochs", "1", "--batch-size", "3", "--device", place]
        cifar10.main([str(tmp_path), *options, "--checkpoint", str(tmp_path / place)])
        params = cifar10.initial_parameters(fad.random.key(0))
        run = fad.load(tmp_path / place, like=cifar10.Run(None, params, cifar10.opt.init(params), 0, None))
        weights.append((run.params, run.state.moments))
    assert_same(*weights, 10)
    assert capsys.readouterr().out.count("test accuracy") == 2


@needs_extra
def test_explain_gives_ptx_without_a_gpu(monkeypatch):
    monkeypatch.setattr(blas.LIBRARY, "functions", object())
    function = fad.grad(lambda w, x: np.sum(np.tanh(x @ w) ** 2))
    report = fad.explain(
        function, np.ones((300, 300), np.float32), np.ones((999, 300), np.float32), backend="cuda"
    )
    assert "cublas(" in str(report) and "threads" in str(report) and report.scratch_bytes >= 4 * 999 * 300
    texts = report.ptx(cc=(8, 0))
    assert [".target sm_80" in text for text in texts] == ["cublas(" not in k.text for k in report.kernels]
    with pytest.raises(fad.ArgumentError, match="no PTX"):
        fad.explain(fad.jit(np.sin), 1.0).ptx()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(toolkit.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(fad.DeviceError, match=r"pip install '\.\[cuda\]'"):
        toolkit.require_extra()


@needs_extra
def test_a_missing_driver_is_named():
    if why_no_gpu() is None:
        pytest.skip("this machine has a GPU")
    with pytest.raises(fad.DeviceError, match=r"NVIDIA driver[\s\S]*NUMBA_ENABLE_CUDASIM=1"):
        fad.jit(np.sin, backend="cuda")(1.0)


def test_importing_leaves_cuda_alone_and_the_simulator_takes_numbas_arrays():
    script = """
import sys, numpy as np, fad
assert not [name for name in sys.modules if name.startswith(("cuda", "numba.cuda", "numba_cuda"))]
from numba import cuda
print(np.from_dlpack(fad.grad(lambda x: np.sum(x**2))(cuda.to_device(np.arange(3.0)))))
"""
    assert run_python("-c", script, NUMBA_ENABLE_CUDASIM="1") == "[0. 2. 4.]\n"


@needs_extra
@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="builds a stand-in for libcuda.so"
)
def test_the_host_code_against_a_fake_driver():
    checks = Path(__file__).with_name("host_checks.py")
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", str(checks))

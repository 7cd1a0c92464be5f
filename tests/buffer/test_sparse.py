"""Sparse leaves: they read as dense ones do, step as torch's sparse gradients do, and cost only their rows."""

import itertools
import pickle
import warnings

import numpy as np
import pytest

import fad
from fad import GradBuffer, Mode, nn

RANDOM = np.random.default_rng(0)
PARAMS = {"table": RANDOM.normal(size=(300, 20)), "w": RANDOM.normal(size=20)}
SPARSE = {"table": True, "w": False}
BATCHES = [RANDOM.integers(0, 300, size=(5, 80)) for _ in range(3)]


def loss(params, ids):
    return np.sum(np.sin(nn.embedding(ids, params["table"], padding_idx=7) @ params["w"]))


GRADS = [fad.grad(loss, backend="numpy")(PARAMS, ids[:1]) for ids in BATCHES]
SPOILT = {**GRADS[0], "table": np.where(GRADS[2]["table"] != 0, np.nan, 0)}


def assert_same(first, second):
    fad.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-11, 1e-13), first, second)


def readings(buf):
    a = buf.accumulate(GRADS[0], 2.0).accumulate(SPOILT, skip_nonfinite=True).accumulate(SPOILT, 0.0)
    a = a.accumulate(GRADS[1], 1e50)
    b = buf.accumulate(GRADS[2], 0.5)
    mapped = fad.tree.map(lambda g: np.maximum(g, 0.1), b)
    frozen = b.with_mode(Mode.FROZEN).with_mode(Mode.ACCUMULATE)
    results = a, a + b, b + buf, b.scale(-3), b.clip(0.5), b.zero(only=SPARSE), b.zero().accumulate(GRADS[0])
    numbers = b.norm(), b.norm(SPARSE), b.is_finite() * 1.0, b.accumulate(SPOILT).is_finite() * 1.0
    return [each.grads for each in (*results, mapped, frozen, b.copy(), b)], numbers


@pytest.mark.parametrize(
    ("reduction", "mode"), [("sum", Mode.ACCUMULATE), ("mean", Mode.ACCUMULATE), ("mean", Mode.OVERWRITE)]
)
@pytest.mark.parametrize("how", ["plain", "numpy", pytest.param("cpu", marks=pytest.mark.exhaustive)])
def test_every_method_reads_as_for_a_dense_leaf(reduction, mode, how):
    make = lambda sparse: GradBuffer.like(PARAMS, reduction=reduction, mode=mode, sparse=sparse)
    run = readings if how == "plain" else fad.jit(readings, backend=how)
    assert_same(run(make(SPARSE)), readings(make(None)))


USES = {
    "lookups": lambda t, ids: (
        t[ids].sum() + t[ids[0] - 300, 3].prod() + (t[5] * t[2:4]).sum() + t[ids[0, 0], 1]
    ),
    "the whole table": lambda t, ids: t[ids].sum() + np.sum(t[:, 0] * t.T),
    "a loop": lambda t, ids: fad.scan(lambda c, i: (np.sin(c + t[i].sum()), None), 0.0, ids[0])[0],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}], ids=["plain", "skipping"])
def test_backward_adds_what_it_adds_to_a_dense_leaf(use, options):
    backward = fad.backward(USES[use], donate=True, backend="numpy" if options else "cpu")
    buf, slope = (
        GradBuffer.like(PARAMS["table"], reduction="mean", sparse=True),
        fad.grad(USES[use], backend="numpy"),
    )
    for ids, weight in zip(BATCHES, (1.0, 0.0, 3.0), strict=True):
        _, buf = backward(buf, PARAMS["table"], ids, weight=weight, **options)
    assert_same(buf.grads, (slope(PARAMS["table"], BATCHES[0]) + 3 * slope(PARAMS["table"], BATCHES[2])) / 4)


def test_batches_of_many_sizes():
    backward, buf = fad.backward(loss, donate=True), GradBuffer.like(PARAMS, sparse=SPARSE)
    ids = BATCHES[0].ravel()
    for start, stop in itertools.pairwise(np.cumsum([0, *range(33, 42)])):
        _, buf = backward(buf, PARAMS, ids[start:stop])
    assert_same(buf.grads, fad.grad(loss, backend="numpy")(PARAMS, ids[:stop]))


def test_adam_is_torchs_sparse_adam():
    torch = pytest.importorskip("torch")
    table, w = (torch.tensor(PARAMS[name], requires_grad=True) for name in ("table", "w"))
    theirs = torch.optim.SparseAdam([table], 0.1, eps=1e-3), torch.optim.Adam([w], 0.1, eps=1e-3)
    opt, params, backward = (
        fad.optim.adam(0.1, eps=1e-3),
        fad.tree.map(np.copy, PARAMS),
        fad.backward(loss, donate=True),
    )
    state, buf = opt.init(params), GradBuffer.like(params, sparse=SPARSE)
    for window in (BATCHES[:2], BATCHES[2:], BATCHES[:1]):
        for ids in window:
            _, buf = backward(buf, params, ids)
            torch.nn.functional.embedding(torch.tensor(ids), table, 7, sparse=True).matmul(
                w
            ).sin().sum().backward()
        params, state, buf = opt.step(params, state, buf, donate=True)
        for each in theirs:
            each.step()
            each.zero_grad()
    assert_same(params, {"table": table.detach().numpy(), "w": w.detach().numpy()})
    assert_same(fad.tree.leaves(buf), fad.tree.leaves(GradBuffer.like(params, sparse=SPARSE)))


def test_momentum_and_decay_reach_only_the_rows_with_a_gradient():
    opt, table = fad.optim.sgd(1.0, momentum=0.5, weight_decay=0.25), np.ones((3, 1))
    state, buf = opt.init(table), GradBuffer.like(table, sparse=True)
    for row in (0, 1):
        table, state, buf = opt.step(table, state, buf.accumulate(np.eye(3)[:, [row]]), set_to_none=True)
    assert table.tolist() == [[-0.25], [-0.25], [1]] and buf.grads is None


def test_no_kernel_of_a_whole_step_passes_over_the_table():
    params, opt = (
        {"table": np.zeros((100_003, 16), np.float32), "w": np.ones(16, np.float32)},
        fad.optim.adam(),
    )

    def train(params, state, buf, ids):
        _, buf = fad.backward(loss)(buf, params, ids, weight=ids[0, 0] + 1)
        return opt.step(params, state, buf.clip(1.0))

    buf = GradBuffer.like(params, reduction="mean", sparse=SPARSE)
    report = fad.explain(fad.jit(train, donate_argnums=(0, 1, 2)), params, opt.init(params), buf, BATCHES[0])
    assert report.scratch_bytes < 200_000
    assert not any(
        f" < {size}:" in kernel.text for kernel in report.kernels for size in (100_003, 100_004, 1_600_048)
    )


def test_a_dense_use_of_a_large_sparse_table_warns():
    table = np.zeros((2**16, 16), np.float32)
    explain = lambda f: fad.explain(
        fad.backward(f), GradBuffer.like(table, sparse=True), table, backend="numpy"
    )
    with pytest.warns(fad.PerformanceWarning, match="look through all of its rows"):
        explain(lambda t: np.sum(t * t))
    with warnings.catch_warnings(action="error"):
        explain(lambda t: np.sum(t[[1, 5]] ** 2))


def test_files_and_pickles_hold_just_the_rows_and_restore_every_bit(tmp_path):
    empty = GradBuffer.like(PARAMS, sparse=SPARSE)
    frozen = GradBuffer.like(PARAMS, mode={"table": Mode.FROZEN, "w": Mode.ACCUMULATE}, sparse=SPARSE)
    for buf in (empty.accumulate(GRADS[1]).accumulate(GRADS[0]), empty, empty.zero(set_to_none=True), frozen):
        fad.save(tmp_path / "buf", buf)
        assert (tmp_path / "buf").stat().st_size < PARAMS["table"].nbytes / 2
        for again in (
            fad.load(tmp_path / "buf"),
            fad.load(tmp_path / "buf", empty),
            pickle.loads(pickle.dumps(buf)),
        ):
            np.testing.assert_equal(fad.tree.leaves(again), fad.tree.leaves(buf))
            assert repr(again) == repr(buf)


def test_a_sparse_leaf_cannot_be_added_to_a_dense_one():
    with pytest.raises(fad.ArgumentError, match=r"\['table'\] one holds sparse float64"):
        GradBuffer.like(PARAMS, sparse=SPARSE) + GradBuffer.like(PARAMS)

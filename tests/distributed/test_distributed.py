"""fad.distributed, in jobs of two ranks. Run as a script, this file is the program of each rank."""

import os
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest

import fad
from fad import GradBuffer, Mode, distributed

# Unlike the default mpiexec, this launcher listens on no network interface.
LAUNCHER = shutil.which("mpiexec.gforker", path=os.path.dirname(sys.executable)) or shutil.which(
    "mpiexec.gforker"
)
needs_mpi = pytest.mark.skipif(LAUNCHER is None, reason="needs the mpich wheel")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(11, 4)), RNG.normal(size=11)


def loss(params, x, y):
    return np.mean((x @ params["w"] + params["b"] - y) ** 2)


def uneven_shards_train_as_one_batch(rank):
    params = distributed.broadcast({"w": np.full(4, float(rank)), "b": 0.0})
    opt, backward = fad.optim.sgd(0.1), fad.backward(loss, donate=True)
    state, buf = opt.init(params), GradBuffer.like(params, reduction="mean")
    w, b = np.zeros(4), 0.0
    for cut in (3, 3, 11):  # at the last step, rank 1 has nothing
        rows = slice(cut, None) if rank else slice(cut)
        if len(X[rows]):
            _, buf = backward(buf, params, X[rows], Y[rows], weight=len(X[rows]))
        spent, (params, state, buf) = buf, opt.step(params, state, distributed.allreduce(buf))
        error = X @ w + b - Y
        w, b = w - 0.2 * X.T @ error / 11, b - 0.2 * error.mean()
    np.testing.assert_allclose([*params["w"], params["b"]], [*w, b], rtol=1e-12)
    with pytest.raises(fad.StaleGradientError):
        spent.copy()


def flags_and_reports_add(rank):
    params = {key: np.ones((2, 3), np.float32) for key in ("both", "one", "neither", "frozen")}
    buf = GradBuffer.like(params, mode=lambda path: Mode.FROZEN if path == ("frozen",) else Mode.ACCUMULATE)
    grads = {**params, "neither": None, "one": params["one"] if rank else None}
    buf = buf.zero(set_to_none=True).accumulate(grads, 1 + rank)
    total = distributed.allreduce(
        buf.accumulate({**grads, "both": np.full((2, 3), np.nan)}, skip_nonfinite=True)
    )
    np.testing.assert_equal(total.grads, {"both": 3, "one": 2, "neither": None, "frozen": None})
    assert (total.count, total.skipped, total.weight, total.grads["one"].dtype) == (2, 2, 3, np.float32)


def sparse_rows_add(rank):
    table = np.zeros((6, 2))
    gradients = [np.outer(rows, [1, 2]) for rows in ([0, 1, 0, 0, 4, 0], [0, 0, 0, 2, -4, 0])]
    empty = GradBuffer.like(table, reduction="mean", sparse=True)
    total = distributed.allreduce(empty.accumulate(gradients[rank]))
    np.testing.assert_equal(total.grads, sum(gradients) / 2)
    decaying = fad.optim.sgd(1.0, weight_decay=1.0)  # a row whose sum is 0 has a gradient all the same
    assert decaying.step(table + 1, decaying.init(table), total)[0][:, 0].tolist() == [1, -0.5, 1, -1, 0, 1]
    assert not distributed.allreduce(empty).grads.any()


def complex_gradients_add(rank):
    params = distributed.broadcast([np.array([1j + rank]), np.complex64(2j + rank)])
    buf = GradBuffer.like(params, reduction="mean").accumulate([x * 1j**rank for x in params])
    np.testing.assert_equal(distributed.allreduce(buf).grads, [[-0.5 + 0.5j], -1 + 1j])


def disagreement_is_refused_on_every_rank(rank):
    like, spent = GradBuffer.like, GradBuffer.like(1.0).accumulate(1.0)
    spent.take()
    for first, second, words in [
        (like({"w": np.ones((2, 3))}), like({"w": np.ones((3, 2))}), r"float64\[3, 2\].*\['w'\]"),
        (like({"w": 1.0}), like({"v": 1.0}), r"\['v'\]"),
        (like([1.0]), like([1.0, 1.0]), "no further leaf"),
        (like(1.0), like(np.float32(1)), "float32"),
        (like(1.0), like(1.0, reduction="mean"), "mean"),
        (like(np.ones(2)), like(np.ones(2), sparse=True), "sparse"),
        (like(1.0), like(1.0, mode=Mode.FROZEN), "FROZEN"),
        (like(1.0), like(1.0, mode=Mode.OVERWRITE), "rank 1.*OVERWRITE"),
        (like(1.0), spent, "rank 1.*spent"),
        (1.0, like(1.0), "rank 0.*GradBuffer"),
    ]:
        with pytest.raises(fad.FadError, match=words):
            distributed.allreduce(second if rank else first)
    with pytest.raises(fad.DistributedError, match="allreduce"):
        distributed.broadcast(1.0) if rank else distributed.allreduce(like(1.0))
    with pytest.raises(fad.DistributedError, match="root"):
        distributed.broadcast(1.0, root=rank)


def broadcast_sends_any_tree(rank):
    buf = GradBuffer.like(1.0).accumulate(4.0)
    tree = distributed.broadcast({"x": X.T, "n": 3, "buf": buf} if rank else None, root=1)
    assert np.array_equal(tree["x"], X.T) and tree["x"].flags.writeable and not np.shares_memory(tree["x"], X)
    assert (tree["n"], tree["buf"].grads) == (3, 4)
    own = lambda: rank
    assert distributed.broadcast([rank, own]) == [0, own]


def no_message_exceeds_the_limit(rank):
    from mpi4py import MPI

    sizes = []

    class Measuring(MPI.Intracomm):
        def Bcast(self, data, root):
            sizes.append(data.nbytes)
            super().Bcast(data, root)

        def Allreduce(self, sent, received):
            sizes.append(sent.nbytes)
            super().Allreduce(sent, received)

    comm, x = Measuring(MPI.COMM_WORLD), np.arange(1001.0).reshape(7, 143)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "_PIECE", 1000)
        assert np.array_equal(distributed.broadcast(x if rank else None, 1, comm), x)
        assert np.array_equal(distributed.allreduce(GradBuffer.like(x).accumulate(x), comm).grads, 2 * x)
    assert max(sizes) == 1000 and sum(sizes) > 2 * x.nbytes


def tiny_weights_keep_their_ratio(rank):
    buf = GradBuffer.like(np.float32(0), reduction="mean")
    buf = buf.accumulate(np.float32(4 * rank), weight=3e-50 if rank else 1e-50)
    assert distributed.allreduce(buf).grads == pytest.approx(3)


def a_communicator_limits_the_sum(rank):
    from mpi4py import MPI

    buf = GradBuffer.like(1.0).accumulate(1.0 + rank)
    assert [distributed.allreduce(buf, comm).grads for comm in (MPI.COMM_SELF, MPI.COMM_WORLD)] == [
        1 + rank,
        3,
    ]


def works():
    assert distributed.size() == 2
    for check in (
        uneven_shards_train_as_one_batch,
        flags_and_reports_add,
        sparse_rows_add,
        complex_gradients_add,
        disagreement_is_refused_on_every_rank,
        broadcast_sends_any_tree,
        no_message_exceeds_the_limit,
        tiny_weights_keep_their_ratio,
        a_communicator_limits_the_sum,
    ):
        check(distributed.rank())
    print("passed")


def raises():
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank:
        raise KeyError("no such shard")
    distributed.allreduce(GradBuffer.like(1.0))


def leaves_early():
    if distributed.rank():
        sys.exit(3)
    distributed.allreduce(GradBuffer.like(1.0))


def job(name):
    command = [LAUNCHER, "-n", "2", sys.executable, __file__, name]
    environment = {**os.environ, "MPIEXEC_TIMEOUT": "100", "NUMBA_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90, check=False)


@needs_mpi
def test_two_ranks():
    result = job("works")
    assert (result.returncode, result.stdout.count("passed")) == (0, 2), result.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("name", "words"), [("raises", "no such shard"), ("leaves_early", "rank 1 is exiting")]
)
def test_a_rank_that_fails_ends_the_job(name, words):
    result = job(name)
    assert result.returncode != 0 and words in result.stderr


def test_a_lone_process_needs_no_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # so that importing it fails
    buf = GradBuffer.like(1.0).accumulate(2.0)
    assert (distributed.rank(), distributed.size(), distributed.broadcast([1])) == (0, 1, [1])
    assert distributed.allreduce(buf).take()[0] == 2
    with pytest.raises(fad.StaleGradientError):
        distributed.allreduce(buf)
    with pytest.raises(fad.ArgumentError, match="root"):
        distributed.broadcast(1, root=1)
    with pytest.raises(fad.UnsupportedError, match="compiled"):
        fad.jit(lambda buf: distributed.allreduce(buf))(buf.zero())


def test_a_launched_process_without_mpi4py_does_not_train_alone(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(fad.DistributedError, match="`mpi` extra"):
        distributed.size()


@pytest.mark.parametrize(
    "launcher",
    [
        "SLURM_PROCID=1 SLURM_NTASKS=4",
        "SLURM_PROCID=0 SLURM_NTASKS=4",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4",
    ],
)
def test_tasks_that_mpi_has_not_connected_do_not_train_alone(launcher, monkeypatch):
    for setting in launcher.split():
        monkeypatch.setenv(*setting.split("="))
    alone = types.SimpleNamespace(COMM_WORLD=types.SimpleNamespace(rank=0, size=1))
    monkeypatch.setattr(distributed, "_mpi", lambda: alone)
    for call in (distributed.rank, distributed.size, lambda: distributed.allreduce(GradBuffer.like(1.0))):
        with pytest.raises(fad.DistributedError, match="one of 4 processes"):
            call()


@pytest.mark.parametrize(
    "launcher",
    [
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1",
        "SLURM_JOB_ID=7 SLURM_NTASKS=4",
    ],
    ids=["batch script", "step of one task", "allocation"],
)
def test_a_lone_process_in_a_slurm_job_needs_no_mpi(launcher, monkeypatch):
    for setting in launcher.split():
        monkeypatch.setenv(*setting.split("="))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert (distributed.rank(), distributed.size()) == (0, 1)


if __name__ == "__main__":
    {"works": works, "raises": raises, "leaves_early": leaves_early}[sys.argv[1]]()

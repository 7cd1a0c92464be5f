"""The CIFAR-10 example, on generated files in its format and, where FAD_TEST_DATA holds it, on the real data."""

import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fad
from fad.examples import cifar10
from fad.examples.cifar10_data import RECORD_BYTES, read

OPTIONS = "--batch-size", "3", "--accumulate", "2"  # 25 images leave one rank of two without a last share


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    for name, count in (("data_batch_1", 15), ("data_batch_3", 10), ("test_batch", 5)):
        records = random.integers(0, 256, (count, RECORD_BYTES), np.uint8)
        records[:, 0] %= 10
        records.tofile(tmp_path / "data" / f"{name}.bin")
    return tmp_path / "data"


def main(*arguments):
    cifar10.main([str(argument) for argument in arguments])


def in_new_process(*arguments, launcher=()):
    command = [*launcher, sys.executable, "-m", "fad.examples.cifar10", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_the_reader_gives_channels_then_rows_then_columns(folder):
    training, test = read(folder)
    raw = (folder / "data_batch_3.bin").read_bytes()[RECORD_BYTES:]
    assert training.pixels.shape == (25, 3, 32, 32) and len(test.labels) == 5
    assert training.labels[16] == raw[0] and training.pixels[16, 2, 5, 7] == raw[1 + 2 * 1024 + 5 * 32 + 7]


def replaced(name, make):
    def spoil(folder):
        (folder / name).unlink()
        make(folder / name)

    return spoil


def pickled(folder):
    for k in (1, 3):
        (folder / f"data_batch_{k}.bin").rename(folder / f"data_batch_{k}")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: [path.unlink() for path in folder.glob("data*")], "holds no training file"),
        (pickled, "the Python version"),
        (lambda folder: (folder / "test_batch.bin").unlink(), r"test_batch\.bin is missing"),
        (replaced("test_batch.bin", pathlib.Path.mkdir), "not a regular file"),
        (replaced("data_batch_1.bin", pathlib.Path.touch), "has 0 bytes"),
        (lambda folder: os.truncate(folder / "data_batch_3.bin", 5000), "5,000 bytes, so it is cut short"),
        (lambda folder: os.truncate(folder / "data_batch_3.bin", 10**6 * RECORD_BYTES), "too large"),
        (replaced("data_batch_1.bin", lambda path: path.write_bytes(b"x" * RECORD_BYTES)), "label 120"),
    ],
)
def test_bad_folders_are_explained(folder, spoil, words):
    spoil(folder)
    with pytest.raises(SystemExit, match=rf"(?s){words}.*3,073 bytes.*cs\.toronto\.edu/~kriz/cifar\.html"):
        main(folder)


def test_an_interrupted_run_resumes_bit_for_bit_in_a_new_process(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cifar10, "REPORT_IMAGES", 12)
    main(folder, *OPTIONS, "--epochs", 2, "--checkpoint", tmp_path / "whole")
    last_line = capsys.readouterr().out.splitlines()[-1]

    def interrupt(text):
        if text.startswith("epoch 2/2"):
            raise KeyboardInterrupt

    monkeypatch.setattr(cifar10, "say", interrupt)
    arguments = folder, *OPTIONS, "--epochs", 2, "--checkpoint", tmp_path / "resumed"
    with pytest.raises(SystemExit, match="resumes"):
        main(*arguments)
    lines = in_new_process(*arguments)
    assert (
        "after 1.48 epochs" in lines[1] and lines[-1] == last_line and last_line.startswith("test accuracy: ")
    )
    whole, resumed = (weights_and_momenta(tmp_path / name) for name in ("whole", "resumed"))
    assert whole.tobytes() == resumed.tobytes()


def weights_and_momenta(path):
    params = cifar10.initial_parameters(fad.random.key(0))
    run = fad.load(path, like=cifar10.Run(None, params, cifar10.opt.init(params), 0, None))
    return np.concatenate([np.ravel(leaf) for leaf in fad.tree.leaves((run.params, run.state))])


def test_checkpoints_of_other_runs_are_refused_and_kept(folder, tmp_path):
    path = tmp_path / "run"
    main(folder, *OPTIONS, "--epochs", 1, "--checkpoint", path)
    with pytest.raises(SystemExit, match="--seed 0, not 1"):
        main(folder, *OPTIONS, "--seed", 1, "--checkpoint", path)
    path.write_text("some notes")
    with pytest.raises(SystemExit, match="safetensors"):
        main(folder, *OPTIONS, "--checkpoint", path)
    assert path.read_text() == "some notes"


def test_two_ranks_equal_one(folder, tmp_path):
    pytest.importorskip("mpi4py")
    launcher = shutil.which(
        "mpiexec.gforker", path=os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    )
    if launcher is None:
        pytest.skip("needs mpiexec.gforker, from the mpich wheel")
    main(folder, *OPTIONS, "--epochs", 1, "--checkpoint", tmp_path / "one")
    lines = in_new_process(
        folder, *OPTIONS, "--epochs", 1, "--checkpoint", tmp_path / "two", launcher=(launcher, "-n", "2")
    )
    assert "2 rank" in lines[0] and [line.startswith("test accuracy") for line in lines] == [
        False,
        False,
        True,
    ]
    np.testing.assert_allclose(
        weights_and_momenta(tmp_path / "two"), weights_and_momenta(tmp_path / "one"), atol=1e-5
    )


def test_the_loss_is_plotted(folder, tmp_path):
    pytest.importorskip("matplotlib")
    main(folder, *OPTIONS, "--epochs", 2, "--plot", tmp_path / "loss.svg")
    assert "training loss" in (tmp_path / "loss.svg").read_text()


def test_four_epochs_reach_42_percent(capsys):
    if "FAD_TEST_DATA" not in os.environ:
        pytest.skip("set FAD_TEST_DATA to the folder that holds cifar-10-batches-bin")
    main(pathlib.Path(os.environ["FAD_TEST_DATA"]) / "cifar-10-batches-bin", "--epochs", 4)
    assert float(capsys.readouterr().out.split()[-1].removesuffix("%")) >= 42

"""The ODE fit and the sampler find the parameters that made their data, and every example checks its options."""

import re
import sys

import numpy as np
import pytest

import fad
from fad.examples import cifar10, digits, fit_ode, hmc, waveform


def test_fit_ode(tmp_path, capsys):
    fit_ode.main(["--plot", str(tmp_path / "fit.png")])
    found, true = np.array(re.findall(r"(\S+) \(true (\S+)\)", capsys.readouterr().out), float).T
    np.testing.assert_allclose(found, true, rtol=0.05)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_waveform(tmp_path, capsys):
    waveform.main(["--iterations", "4", "--plot", str(tmp_path / "models.png")])
    first, *_, last = map(float, re.findall(r"off by (\d\.\d+)", capsys.readouterr().out))
    assert last < 0.8 * first and (tmp_path / "models.png").read_bytes().startswith(b"\x89PNG")


def test_hmc_finds_the_weights(capsys):
    hmc.main(["--draws", "1000"])
    rows = re.findall(r"(\S+) \+- (\S+) \(true (\S+)\)", capsys.readouterr().out)
    mean, spread, true = np.array(rows, float).T
    assert len(rows) == 3 and np.all(np.abs(mean - true) < 3 * spread) and spread.max() < 0.3


def test_hmc_samples_a_known_gaussian():
    density = fad.value_and_grad(lambda x: -np.sum(((x - 1) / np.array([0.5, 2.0])) ** 2) / 2).as_numba(
        np.zeros(2)
    )
    draws, _ = hmc.sample(density, np.zeros(2), 20_000, 0.3, 10, np.random.default_rng(0))
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [[1, 1], [0.5, 2]], atol=0.06)


@pytest.mark.parametrize(
    ("example", "arguments", "words"),
    [
        (hmc, "--seed -1", "--seed: must be from 0"),
        (hmc, "--draws 9", "--draws: must be from 10"),
        (digits, "--epochs 0", "--epochs: must be from 1"),
        (digits, "--epochs many", "invalid integer value"),
        (fit_ode, "--seed -1", "--seed: must be from 0"),
        (fit_ode, "--plot missing/fit.png", "a folder that exists"),
        (fit_ode, "--plot fit", "a .png, .svg or .pdf file"),
        (fit_ode, "--plot fit.png", "pip install matplotlib"),
        (cifar10, "data --checkpoint .", "must be a file"),
        (cifar10, f"data --seed {2**63}", "--seed: must be from 0"),
        (cifar10, f"data --batch-size {2**32} --accumulate {2**32}", "too large"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(example, arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        example.main(arguments.split())
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out

"""What the CUDA tests share: the choice of device, the comparison with the interpreter, and views of a schedule."""

import dataclasses
import functools
import importlib.util
import os

import numpy as np
import pytest

import fad
from fad.backends.cuda import driver, toolkit
from fad.loops.exprs import Buffer, apply, load
from fad.loops.index import ZERO
from fad.loops.statements import Store, walk, with_blocks
from fad.schedule.gpu import pipeline
from fad.schedule.gpu.statements import Barrier, Kernel
from fad.schedule.gpu.teams import Team

needs_extra = pytest.mark.skipif(
    importlib.util.find_spec("numba_cuda") is None or toolkit.is_simulated(),
    reason="needs the `cuda` extra, and NUMBA_ENABLE_CUDASIM unset",
)


EXHAUSTIVE = (
    pytest.mark.exhaustive,
    pytest.mark.skipif(os.environ.get("FAD_EXHAUSTIVE") != "1", reason="set FAD_EXHAUSTIVE=1"),
)


def case(*values, always):
    return pytest.param(*values, marks=() if always else EXHAUSTIVE)


@functools.cache
def why_no_gpu():
    try:
        driver.current_number()
    except fad.DeviceError as error:
        return error.what
    return None


@pytest.fixture
def simulator(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def plain_device(request, monkeypatch):
    if request.param == "gpu" and why_no_gpu():
        pytest.skip(why_no_gpu())
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1" if request.param == "emulator" else "0")
    return request.param


@pytest.fixture
def device(request, plain_device):
    if plain_device == "emulator":
        request.getfixturevalue("interleaved")


@pytest.fixture
def whole_grid(monkeypatch):
    """Schedules small nests as large ones are, rather than all together on one block."""
    monkeypatch.setattr(pipeline, "ONE_BLOCK_WORK", 0)


@pytest.fixture
def interleaved(monkeypatch):
    """The emulator runs a thread that waits for nobody to its end. This makes those of a warp take turns instead.

    They change over between reading and writing, so a race among them shows, and so does a missing atomic.
    """

    def in_turns(statement, own):
        if type(statement) is not Store:
            return [
                with_blocks(statement, [[t for s in b for t in in_turns(s, own)] for b in statement.blocks])
            ]
        if not statement.combine or statement.buffer in own:
            return [statement] + [Barrier()] * (statement.buffer not in own)
        buffer = statement.buffer
        own.append(held := Buffer(1, buffer.dtype, "held"))
        value = apply("cast", buffer.dtype, statement.value)
        total = apply(statement.combine, buffer.dtype, load(buffer, statement.index), value)
        written = dataclasses.replace(statement, value=load(held, ZERO), combine=None)
        return [Store(held, ZERO, total, when=statement.when), Barrier(), written]

    def finished(team, body, plainly=Team._finished):
        kernel = plainly(team, body)
        if kernel.team > 1 or kernel.thread.extent == 1:
            return kernel
        own = list(kernel.local)
        body = tuple(turn for statement in kernel.body for turn in in_turns(statement, own))
        return dataclasses.replace(kernel, body=body, local=tuple(own))

    monkeypatch.setattr(Team, "_finished", finished)


def assert_same(actual, expected, slack=1, name=""):
    """Floats agree to a tolerance that follows their dtype and the largest finite element."""
    assert fad.tree.flatten(actual)[1] == fad.tree.flatten(expected)[1]
    for found, wanted in zip(fad.tree.leaves(actual), fad.tree.leaves(expected), strict=True):
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(found, wanted, name)
            continue
        tolerance = slack * (3e-5 if wanted.dtype == np.float32 else 1e-11)
        scale = np.max(np.abs(wanted), initial=1e-3, where=np.isfinite(wanted))
        np.testing.assert_allclose(found, wanted, tolerance, tolerance * scale, err_msg=name)


def assert_agrees(function, *args, slack=1):
    """On the device as on the interpreter."""
    expected = fad.jit(function, backend="numpy")(*args)
    assert_same(fad.jit(function, backend="cuda")(*args), expected, slack)


def program_of(function, *args, libraries=False):
    compiled = function if hasattr(function, "trace") else fad.jit(function)
    return pipeline.gpu_program(compiled.trace(args, {}).job, lambda name: libraries)


def found_in(program, kind=Kernel):
    return [statement for statement in walk(program.body) if isinstance(statement, kind)]


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)

"""Measures one workload with several tools, each in its own process, taking turns."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.harness.tools import PEERS, TOOLS
from bench.workloads.by_hand import GRADIENTS
from bench.workloads.standard import Workload

ROUNDS = 5


@dataclass
class Timing:
    steady: float = 0.0  # the median, in seconds
    first_cold: float = 0.0  # the first call, with an empty cache
    first_warm: float = 0.0  # the same in a second process
    start_warm: float = 0.0  # from before that process's imports to its first result
    peak_bytes: int = 0  # of the whole process


@dataclass
class Result:
    name: str
    scale: float
    threads: int
    target: float
    timings: dict[str, Timing] = field(default_factory=dict)

    @property
    def fastest_peer(self) -> str | None:
        return min(
            (tool for tool in self.timings if tool in PEERS),
            key=lambda t: self.timings[t].steady,
            default=None,
        )

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over fad's."""
        peer = self.fastest_peer
        return (
            self.timings[peer].steady / self.timings["fad"].steady if peer and "fad" in self.timings else None
        )


def cores() -> list[int]:
    return (
        sorted(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else list(range(os.cpu_count() or 1))
    )


def tools_for(workload: Workload, wanted: Sequence[str]) -> list[str]:
    installed = [tool for tool in wanted if all(map(importlib.util.find_spec, TOOLS[tool][1]))]
    left_out = {"torch.compile": workload.is_long_loop, "by hand": workload.name not in GRADIENTS}
    return [tool for tool in installed if not left_out.get(tool)]


def process_options(threads: int, cache: str) -> dict[str, Any]:
    """For a subprocess that keeps to some cores, and compiles into a cache of its own."""
    settings = dict.fromkeys(["NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
    settings |= {"FAD_CACHE_DIR": f"{cache}/fad", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch"}
    settings |= {
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    settings |= {"JAX_PLATFORMS": "cpu", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    pin = (lambda: os.sched_setaffinity(0, cores()[:threads])) if hasattr(os, "sched_setaffinity") else None
    return {"env": os.environ | settings, "preexec_fn": pin}


class _Worker:
    """It is stopped between its turns, since an idle thread pool spins."""

    def __init__(self, tool: str, workload: Workload, scale: float, threads: int, cache: str) -> None:
        command = [sys.executable, "-m", "bench.harness.worker", tool, workload.name, str(scale)]
        pipe = subprocess.PIPE
        self.process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, **process_options(threads, cache)
        )
        self.tool = tool
        self.first = self._answer()

    def _answer(self) -> dict[str, Any]:
        line = self.process.stdout.readline()
        if not line:
            raise SystemExit(f"{self.tool} failed; its error is above.")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def run(self, seconds: float) -> dict[str, Any]:
        self.process.send_signal(signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)
        return self._answer()


@contextlib.contextmanager
def _worker(*arguments: Any) -> Iterator[_Worker]:
    worker = _Worker(*arguments)
    try:
        yield worker
    finally:
        worker.process.kill()
        worker.process.wait()


def _compare(workload: Workload, scale: float, workers: Sequence[_Worker]) -> None:
    leaves = workload.make_inputs(scale)[0]
    is_narrow = (next(iter(leaves.values())) if isinstance(leaves, dict) else leaves).dtype == np.float32
    tolerance = (
        1e-2 if workload.optimiser else 1e-4 if is_narrow else 1e-9
    )  # a float32 update is mostly rounding
    reference = workers[0]
    for worker in workers[1:]:
        for part in ("value", "sketch"):
            own, other = np.array(reference.first[part]), np.array(worker.first[part])
            if not np.linalg.norm(own - other) <= tolerance * np.linalg.norm(other):
                raise SystemExit(
                    f"{workload.name}: {reference.tool} and {worker.tool} disagree: {own} and {other}."
                )


def measure(
    workload: Workload,
    tools: Sequence[str],
    scale: float,
    threads: int,
    seconds: float,
    with_starts: bool = True,
) -> Result:
    """Without `with_starts` each tool is started once, and its first call is not reported."""
    result = Result(workload.name, scale, threads, workload.target)
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        workers = []
        for tool in tools:
            result.timings[tool] = timing = Timing()
            if with_starts:
                with _worker(tool, workload, scale, threads, cache) as cold:
                    timing.first_cold = cold.first["first"]
            workers.append(stack.enter_context(_worker(tool, workload, scale, threads, cache)))
            if with_starts:
                timing.first_warm, timing.start_warm = (
                    workers[-1].first["first"],
                    workers[-1].first["from_start"],
                )
        _compare(workload, scale, workers)
        turns = [[worker.run(seconds / ROUNDS) for worker in workers] for _ in range(ROUNDS)]
    for tool, own in zip(tools, zip(*turns, strict=True), strict=True):
        result.timings[tool].steady = statistics.median(sample for turn in own for sample in turn["samples"])
        result.timings[tool].peak_bytes = own[-1]["peak"]
    return result

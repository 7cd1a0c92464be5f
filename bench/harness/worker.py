"""One tool on one workload, in a process of its own: `python -m bench.harness.worker TOOL WORKLOAD SCALE`.

It prints a line of JSON on its first calls. Then, for each line of input that gives a number of
seconds, it runs for that long and prints the times.
"""

from __future__ import annotations

import importlib
import json
import sys
import time
from typing import Any

import numpy as np

from bench.harness.memory import peak_bytes
from bench.harness.tools import TOOLS, Unit
from bench.workloads.extra import EXTRA
from bench.workloads.standard import STANDARD

WORKLOADS = {workload.name: workload for workload in STANDARD + EXTRA}


def _flat(result: Any) -> np.ndarray:
    if isinstance(result, dict):
        result = [result[name] for name in sorted(result)]
    if isinstance(result, list | tuple):
        return np.concatenate([_flat(item) for item in result])
    return np.array(result.detach().numpy() if hasattr(result, "detach") else result, np.float64).ravel()


def _sketch(vector: np.ndarray) -> list[float]:
    """A few random projections, on which two long vectors agree only if they agree themselves."""
    weighted = np.random.default_rng(1).normal(size=len(vector)) * vector
    return [float(np.sum(weighted[k::16])) for k in range(16)]


def _samples(unit: Unit, seconds: float) -> list[float]:
    """Seconds a call, each from a batch of calls that takes about two milliseconds or more."""
    samples, batch, end = [], 1, time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples) < 3:
        start = time.perf_counter()
        for _ in range(batch):
            unit()
        elapsed = time.perf_counter() - start
        if elapsed < 2e-3:
            batch *= 2
        else:
            samples.append(elapsed / batch)
    return samples


def main(tool: str, name: str, scale: str) -> None:
    workload, (build, modules) = WORKLOADS[name], TOOLS[tool]
    inputs = workload.make_inputs(float(scale))
    before = _flat(inputs[0])
    started = time.perf_counter()
    for module in modules:
        importlib.import_module(module)
    imported = time.perf_counter()
    unit = build(workload, *inputs)
    built = time.perf_counter()
    unit()
    called = time.perf_counter()
    value, arrays = unit()  # a second step, which also shows that the optimiser's state is right
    moved = _flat(arrays) - before if workload.optimiser else _flat(arrays)
    report = {"first": called - built, "from_start": called - started, "imports": imported - started}
    print(json.dumps(report | {"value": float(_flat(value)[0]), "sketch": _sketch(moved)}), flush=True)
    for line in sys.stdin:
        print(json.dumps({"samples": _samples(unit, float(line)), "peak": peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

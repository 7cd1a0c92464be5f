"""Times the real models. Each tool has a process of its own, and they run one after another, to fit in memory."""

from __future__ import annotations

import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.harness import report
from bench.harness.measure import Result, Timing, process_options
from bench.harness.memory import peak_bytes
from bench.harness.tools import TOOLS
from bench.real.models import MODELS
from bench.real.tools import LEFT_OUT, STEPS

_LEAST_STEPS = 3


def _work(tool: str, name: str, seconds: float, threads: int) -> dict[str, Any]:
    """On one thread the clock is the processor's, which other processes disturb less."""
    clock, model = time.process_time if threads == 1 else time.perf_counter, MODELS[name]
    step, losses, times = STEPS[tool](model, *model.inputs()), [], []
    while len(times) <= _LEAST_STEPS or sum(times[1:]) < seconds:
        start = clock()
        losses.append(step())
        times.append(clock() - start)
    timing = {"steady": statistics.median(times[1:]), "first_cold": times[0], "peak_bytes": peak_bytes()}
    return {"timing": timing, "losses": losses[: _LEAST_STEPS + 1]}


def measure(name: str, tools: Sequence[str], threads: int, seconds: float) -> Result:
    result, losses = Result(name, 1, threads, MODELS[name].target), {}
    for tool in (tool for tool in tools if (tool, name) not in LEFT_OUT):
        command = [sys.executable, "-m", __spec__.name, tool, name, str(seconds), str(threads)]
        with tempfile.TemporaryDirectory() as cache:
            output = subprocess.run(
                command, check=True, stdout=subprocess.PIPE, **process_options(threads, cache)
            )
        answer = json.loads(output.stdout)
        result.timings[tool], losses[tool] = Timing(**answer["timing"]), answer["losses"]
        if not np.allclose(
            losses[tool], next(iter(losses.values())), rtol=3e-2 if MODELS[name].in_bfloat16 else 1e-3, atol=0
        ):
            raise SystemExit(f"{name}: the tools disagree on the first losses: {losses}.")
    return result


def main(names: Sequence[str], wanted: Sequence[str], threads: int, seconds: float) -> list[Result]:
    tools = [tool for tool in wanted if tool in STEPS and all(map(importlib.util.find_spec, TOOLS[tool][1]))]
    print(f"\nMedian time a step on {threads} thread{'s' * (threads > 1)}, first step, and peak memory:\n")
    print(report.header("Model", *tools, "Ratio", "Target"), flush=True)
    cell = lambda t: f"{report.duration(t.steady)}, {t.first_cold:.1f} s, {t.peak_bytes / 1e6:,.0f} MB"
    results = []
    for name in names:
        results.append(measure(name, tools, threads, seconds))
        print(report.steady_row(results[-1], tools, cell), flush=True)
    return results


if __name__ == "__main__":
    print(json.dumps(_work(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))))

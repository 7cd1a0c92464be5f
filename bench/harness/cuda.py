"""`python -m bench --device cuda [NAME...]`: workloads of a GPU's size, beside JAX and torch.compile.

A workload that memory bounds is also set against the limit: the time that a copy within the device
takes to move as many bytes as its inputs and its gradient have. That is done both for calls that are each
waited for, as all others are, and for calls queued one behind another, where the host's time is hidden.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import report
from bench.harness.tools import TOOLS, Unit
from bench.harness.worker import _flat, _samples, _sketch
from bench.workloads.standard import STANDARD, Library, Workload

GPU_TOOLS = ("fad", "jax", "torch.compile")
BANDWIDTH_GOAL = 0.8
COPIED_BYTES = 2**30
QUEUED = 20
ENSEMBLE_STEPS = 50  # few enough for torch.compile to unroll


def elementwise(lib: Library) -> Any:
    xp = lib.xp
    return lambda x, y: xp.sum(xp.tanh(x) ** 2 * y)


def rows(lib: Library) -> Any:
    xp = lib.xp

    def loss(x: Any) -> Any:
        top = xp.amax(x, axis=1, keepdims=True)
        return xp.mean(xp.log(xp.sum(xp.exp(x - top), axis=1, keepdims=True)) + top)

    return loss


def columns(lib: Library) -> Any:
    xp = lib.xp
    return lambda gain, x: xp.mean(xp.tanh(x * gain) ** 2)


def ensemble(lib: Library) -> Any:
    """Lotka-Volterra by RK4, with four rates for each lane."""
    xp, scan, h = lib.xp, lib.scan, 0.05

    def loss(rates: Any, start: Any, observed: Any) -> Any:
        def slope(y: Any) -> Any:
            return xp.stack([y[0] * (rates[0] - rates[1] * y[1]), y[1] * (rates[2] * y[0] - rates[3])])

        def step(y: Any, seen: Any) -> Any:
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + h / 2 * k2)
            k4 = slope(y + h * k3)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return y, (y[0] - seen) ** 2

        return xp.sum(scan(step, start, observed)[1])

    return loss


def _uniform(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.random(shape, np.float32) + np.float32(0.5)


def _resized(name: str, new_name: str, size: int) -> Workload:
    return dataclasses.replace(next(w for w in STANDARD if w.name == name), name=new_name, size=size)


MEMORY_BOUND = [
    Workload("elementwise", elementwise, lambda r, n: (_uniform(r, n), _uniform(r, n)), 2**26),
    Workload("rows", rows, lambda r, n: (r.standard_normal((n, 1000), np.float32),), 2**16),
    Workload("columns", columns, lambda r, n: (_uniform(r, 1000), _uniform(r, n, 1000)), 2**16),
    _resized("rosenbrock_1m", "rosenbrock_32m", 2**25),
    _resized("logistic", "logistic_2m", 2**21),
]
OTHERS = [
    Workload(
        "ensemble",
        ensemble,
        lambda r, n: (_uniform(r, 4, n), _uniform(r, 2, n), _uniform(r, ENSEMBLE_STEPS)),
        2**18,
    ),
    _resized("pairs", "pairs_8k", 2**13),
    _resized("mlp_wide", "mlp_8k", 2**13),
    _resized("lenet_64", "lenet_1k", 2**10),
]
WORKLOADS = {workload.name: workload for workload in MEMORY_BOUND + OTHERS}


def _unit(
    tool: str, workload: Workload, inputs: Any
) -> tuple[Unit, Callable[[Any], Any], Callable[[Any], Any]]:
    """The timed unit with its inputs on the GPU, and functions that wait for a result and bring it to the host."""
    build = TOOLS[tool][0]
    if tool == "jax":
        return build(workload, *inputs), lambda result: None, lambda result: result  # its unit waits
    if tool == "fad":
        import fad

        return build(workload, *fad.to_device(inputs)), fad.DeviceArray.block_until_ready, fad.to_host
    import torch

    torch.set_default_device("cuda")
    fetch = lambda result: result.cpu() if torch.is_tensor(result) else [leaf.cpu() for leaf in result]
    return build(workload, *inputs), lambda result: torch.cuda.synchronize(), fetch


def _work(tool: str, name: str, scale: float, seconds: float) -> dict[str, Any]:
    """In a process of the tool's own, since JAX takes most of a GPU's memory for itself."""
    workload = WORKLOADS[name]
    inputs = workload.make_inputs(scale)
    before = _flat(inputs[0]) if workload.optimiser else 0
    unit, wait, fetch = _unit(tool, workload, inputs)
    unit()
    value, arrays = unit()
    answer = {"value": [float(_flat(fetch(value))[0])], "sketch": _sketch(_flat(fetch(arrays)) - before)}

    def time_of(calls: int) -> float:
        def several() -> None:
            for _ in range(calls - 1):
                unit()
            wait(unit()[0])

        return statistics.median(_samples(several, seconds)) / calls

    if tool == "fad" and workload in MEMORY_BOUND:
        answer |= {"queued": time_of(QUEUED), "bytes": inputs[0].nbytes + sum(x.nbytes for x in inputs)}
    return answer | {"steady": time_of(1)}


def _bandwidth(scale: float, seconds: float) -> float:
    """Bytes read and written each second by a copy within the device."""
    import fad

    source = fad.to_device(np.zeros(max(1, round(COPIED_BYTES * min(scale, 1))), np.uint8))
    return 2 * source.nbytes / statistics.median(_samples(lambda: source.copy().block_until_ready(), seconds))


def _in_process(tool: str, name: str, scale: float, seconds: float) -> Any:
    command = [sys.executable, "-m", "bench.harness.cuda", tool, name, str(scale), str(seconds)]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"JAX_PLATFORMS": "cuda"})
    if done.returncode:
        raise SystemExit(f"{tool} failed on {name}; its error is above. --tools can leave it out.")
    return json.loads(done.stdout.splitlines()[-1])


def _compare(name: str, results: dict[str, Any]) -> None:
    (first, own), *others = results.items()
    for tool, other in others:
        for part in ("value", "sketch"):
            # The peers round float32 products and convolutions to TF32 by default.
            tolerance = 5e-2 if WORKLOADS[name].optimiser else 1e-3
            if not np.linalg.norm(np.subtract(own[part], other[part])) <= tolerance * np.linalg.norm(
                other[part]
            ):
                raise SystemExit(f"{name}: {first} and {tool} disagree: {own[part]} and {other[part]}.")


def main(
    names: Sequence[str], wanted: Sequence[str], scales: Sequence[float], seconds: float, path: str | None
) -> None:
    import fad

    for name in set(names) - set(WORKLOADS):
        raise SystemExit(f"There is no GPU workload {name!r}; choose from {', '.join(WORKLOADS)}.")
    tools = [t for t in GPU_TOOLS if t in wanted and all(map(importlib.util.find_spec, TOOLS[t][1]))]
    try:
        is_simulated = fad.to_device(np.zeros(1)).device.is_simulated
    except fad.DeviceError as error:
        raise SystemExit(f"{error.what}\n{error.advice}") from None
    if is_simulated:
        tools = ["fad"]
        print("These are times of the simulator, which say nothing about a GPU.")
    figures = []
    for scale in scales:
        bandwidth = _bandwidth(scale, seconds)
        fad.release_device_memory()
        print(
            f"\nAt {scale:g} times the usual size. A copy within the device moves {bandwidth / 1e9:.0f} GB/s.\n"
        )
        print(
            report.header("Workload", *tools, "Ratio", f"Of the limit (goal {BANDWIDTH_GOAL:.0%})", "Queued"),
            flush=True,
        )
        for name in names or WORKLOADS:
            results = {tool: _in_process(tool, name, scale, seconds) for tool in tools}
            _compare(name, results)
            times = {tool: result["steady"] for tool, result in results.items()}
            peers = [time for tool, time in times.items() if tool != "fad"]
            ratio, shares = "", ["", ""]
            if "fad" in times and peers:
                ratio = f"{min(peers) / times['fad']:.2f}x" + " (a loss)" * (min(peers) < times["fad"])
            if "fad" in times and WORKLOADS[name] in MEMORY_BOUND:
                own = results["fad"]
                shares = [f"{own['bytes'] / bandwidth / own[way]:.0%}" for way in ("steady", "queued")]
            print(report.row([name, *map(report.duration, times.values()), ratio, *shares]), flush=True)
            figures.append({"name": name, "scale": scale, "seconds": times, "copy_bytes_a_second": bandwidth})
    if path:
        Path(path).write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    print(json.dumps(_work(sys.argv[1], sys.argv[2], *map(float, sys.argv[3:]))))

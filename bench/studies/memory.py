"""Memory and time of accumulating gradients: `python -m bench.studies.memory`. Linux only, since it reads /proc.

Each case runs in a new process. Its peak is the growth of resident memory from just before the
first call, with the program compiled and the parameters and buffer already in memory.
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import fad
from bench.harness.memory import peak_bytes, reset_peak, status_bytes

WIDTH, BATCH, EMBEDDING = 2048, 8, 64
LOOKUPS = 32
MB = 1e6


def dense(w: np.ndarray, x: np.ndarray) -> Any:
    return np.mean(np.tanh(x @ w) ** 2)


def transposed(w: np.ndarray, x: np.ndarray) -> Any:
    return np.mean(np.tanh(x @ w.T) ** 2)


def penalised(w: np.ndarray, x: np.ndarray) -> Any:
    return dense(w, x) + 1e-4 * np.sum(w * w)


def lookup(table: np.ndarray, ids: np.ndarray) -> Any:
    return np.mean(np.tanh(table[ids]) ** 2)


@dataclass(frozen=True)
class Case:
    name: str
    loss: Callable[..., Any]
    shape: tuple[int, int] = (WIDTH, WIDTH)
    calls: int = 20
    donate: bool = True
    keywords: dict[str, Any] = field(default_factory=dict)


def cases() -> Iterator[Case]:
    for calls in (1, 20, 400):
        yield Case("`x @ w`", dense, calls=calls)
    yield Case("`x @ w`, traced weight", dense, keywords={"weight": BATCH})
    yield Case("`x @ w.T`", transposed)
    yield Case("`x @ w.T`, traced weight", transposed, keywords={"weight": BATCH})
    yield Case("`x @ w` and an L2 penalty", penalised)
    yield Case("`x @ w`, `skip_nonfinite`", dense, keywords={"skip_nonfinite": True})
    yield Case("`x @ w`, not donated", dense, donate=False)
    for rows in (10_000, 1_000_000):
        yield Case(f"{LOOKUPS} rows of {rows:,}", lookup, (rows, EMBEDDING), 1000, keywords={"weight": BATCH})


def measure(case: Case) -> str:
    """One row of the table."""
    rng = np.random.default_rng(0)
    params = rng.standard_normal(case.shape, np.float32) / 64
    if case.loss is lookup:
        batch: np.ndarray = rng.integers(case.shape[0], size=LOOKUPS)
    else:
        batch = rng.standard_normal((BATCH, WIDTH), np.float32)
    buf = fad.GradBuffer.like(params, reduction="mean").accumulate(params)  # so that its pages are resident
    backward = fad.backward(case.loss, donate=case.donate)
    scratch = fad.explain(backward, buf, params, batch, **case.keywords).scratch_bytes
    backward.compile(buf, params, batch, **case.keywords)

    reset_peak()
    before, times = status_bytes("VmRSS"), []
    for _ in range(case.calls):
        started = time.perf_counter()
        _, buf = backward(buf, params, batch, **case.keywords)
        times.append(time.perf_counter() - started)
    growth = peak_bytes() - before

    sizes = (f"{size / MB:.1f}" for size in (params.nbytes, scratch, growth))
    return " | ".join(["", case.name, f"{case.calls:,}", *sizes, f"{1e6 * min(times):,.1f}", ""]).strip()


def main() -> None:
    if sys.platform != "linux":
        sys.exit("bench.studies.memory reads peak memory from /proc, which only Linux has.")
    print("| Loss | Micro-batches | Gradient, MB | Scratch, MB | Peak growth, MB | Fastest call, µs |")
    print("|---|--:|--:|--:|--:|--:|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for row in pool.map(measure, cases()):
            print(row, flush=True)


if __name__ == "__main__":
    main()

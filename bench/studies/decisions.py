"""Memory and time of a first call that branches on a long loop's values: `python -m bench.studies.decisions`.

Each case runs in a new process, and its peak is that of the whole process.
"""

from __future__ import annotations

import concurrent.futures
import math
import multiprocessing
import time
from typing import Any

import numpy as np

import fad
from bench.harness.memory import peak_bytes

STEPS, SIZE = 100, 500_000
TESTS = "none", "isfinite at the end", "math.sqrt at the end", "isfinite at every step"


def heat(u: np.ndarray, test: str) -> Any:
    for _ in range(STEPS):
        u = u + 0.1 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
        if test == "isfinite at every step" and not np.isfinite(u).all():
            raise ValueError
    if test == "isfinite at the end" and not np.isfinite(u).all():
        raise ValueError
    return math.sqrt(u @ u) if test == "math.sqrt at the end" else u @ u


def measure(test: str) -> str:
    """One row of the table."""
    u = np.linspace(0, 1, SIZE)
    started = time.process_time()
    with fad.options(disk_cache=False):
        fad.jit(heat)(u, test)
    return f"| {test} | {peak_bytes() / 1e6:.0f} | {time.process_time() - started:.1f} |"


def main() -> None:
    print("| Test | Peak, MB | CPU seconds |\n|---|--:|--:|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for row in pool.map(measure, TESTS):
            print(row, flush=True)


if __name__ == "__main__":
    main()

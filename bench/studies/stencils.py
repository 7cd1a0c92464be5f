"""Chains of stencils beside JAX: `taskset -c 0 python -m bench.studies.stencils [NAME...]`.

Times are of `value_and_grad`, the least of several, in the process's time. The error is the largest
difference from JAX's gradient, as a share of its largest element. It needs glibc.
"""

from __future__ import annotations

import ctypes
import functools
import statistics
import sys
import time
import timeit

import jax
import numba
import numpy as np

import fad
from bench.harness.report import duration, header, row
from bench.workloads.stencils import STENCILS

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_timed = functools.partial(timeit.timeit, number=1, timer=time.process_time)


def _ratio(name: str, shape: tuple[int, ...]) -> float:
    loss, *_, dtype = STENCILS[name]
    arrays = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    x, data = arrays
    theirs = list(map(jax.numpy.asarray, arrays))
    own = fad.value_and_grad(lambda x, data: loss(np, x, data))
    peer = jax.jit(jax.value_and_grad(functools.partial(loss, jax.numpy)))
    calls = lambda: own(x, data), lambda: jax.block_until_ready(peer(*theirs))
    first = [_timed(call) for call in calls]
    actual, expected = (np.asarray(call()[1]) for call in calls)
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    rounds: list[list[float]] = []
    while len(rounds) < 3 or np.sum(rounds) < 0.3:
        rounds.append([_timed(call) for call in calls])
    mine, others = np.min(rounds, 0)
    grid = f"{np.dtype(dtype)}{list(shape)}"
    times = map(duration, (*first, mine, others))
    print(row([name, grid, f"{error:.0e}", *times, f"{others / mine:.1f}x"]), flush=True)
    return float(others / mine)


def main() -> None:
    # malloc keeps its memory, or JAX would spend most of its time on page faults in its large temporaries.
    for option, value in {_M_TRIM_THRESHOLD: 2**31 - 1, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1}.items():
        ctypes.CDLL(None).mallopt(option, value)
    numba.set_num_threads(1)
    jax.config.update("jax_enable_x64", True)
    print(header("Program", "Grid", "Error", "fad, first call", "JAX, first call", "fad", "JAX", "Ratio"))
    with fad.options(disk_cache=False):
        for size in ("small", "large"):
            ratios = [_ratio(name, getattr(STENCILS[name], size)) for name in sys.argv[1:] or STENCILS]
            print(row([f"Geometric mean, {size}", *[""] * 6, f"{statistics.geometric_mean(ratios):.1f}x"]))


if __name__ == "__main__":
    main()

"""What the reverse of a loop nest costs, and what a memory limit costs: `python -m bench.studies.nests [NAME...]`.

The cost is the time of `value_and_grad` over that of the value alone by `numba.njit`, both on one thread.
"""

from __future__ import annotations

import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

import fad
from bench.harness.memory import peak_bytes, reset_peak
from bench.harness.report import duration, header, row
from bench.workloads.nests import NESTS


def best(*calls: Callable[[], Any]) -> list[float]:
    """They take turns, so that a noisy moment strikes all of them."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 50 and np.sum(rounds) < 1.5):
        rounds.append([timeit.timeit(call, number=1, timer=time.thread_time) for call in calls])
    return list(np.min(rounds, 0))


def megabytes(g: Any, *args: Any) -> float:
    """The scratch memory, and what one call adds to the process for its results and growing stacks. It needs glibc."""
    g(*args)
    for program in g._programs._loaded.values():
        program.code.release()
    reset_peak()
    before = peak_bytes()
    g(*args)
    return (peak_bytes() - before + fad.explain(g, *args).scratch_bytes) / 1e6


def _measured(name: str, scale: int) -> tuple[float, float, float, float]:
    """The first call, njit's value, the cost and the megabytes."""
    ported, plain, *args = NESTS[name](scale)
    g, value = fad.value_and_grad(ported), numba.njit(plain)
    first = timeit.timeit(lambda: g(*args), number=1)
    np.testing.assert_allclose(g(*args)[0], value(*args), 1e-9)
    alone, both = best(lambda: value(*args), lambda: g(*args))
    return first, alone, both / alone, megabytes(g, *args)


def _cost(name: str) -> float:
    first, alone, *figures = *_measured(name, 1), *_measured(name, 10)[2:]
    print(row([name, duration(first), duration(alone), *(f"{x:.2f}" for x in figures)]), flush=True)
    return figures[0]


def _wave_within(steps: int, limit: int) -> None:
    ported, _, *args = NESTS["wave"](steps / 600)
    free, limited = fad.grad(ported), fad.grad(ported)

    def within() -> Any:
        with fad.options(memory_limit=limit):
            return limited(*args)

    expected = free(*args)
    difference = np.abs(within() - expected).max() / np.abs(expected).max()
    with_limit, without = best(within, lambda: free(*args))
    with fad.options(memory_limit=limit):
        cells = f"{with_limit / without:.2f}", f"{difference:.0e}", f"{megabytes(limited, *args):.1f}"
    print(row([f"{steps:,}", f"{limit / 1e6:.0f}", *cells]), flush=True)


def main() -> None:
    numba.set_num_threads(1)
    names = sys.argv[1:] or [*NESTS, "limits"]
    print(header("Nest", "First call", "njit's value", "Cost", "MB", "Cost at ten times the work", "MB"))
    costs = [_cost(name) for name in names if name in NESTS]
    if costs:
        print(f"\nGeometric mean of the costs: {statistics.geometric_mean(costs):.2f}")
    if "limits" in names:
        print("\n" + header("Steps of wave", "Limit, MB", "Time over no limit's", "Difference", "MB"))
        _wave_within(600, 16_000_000)
        _wave_within(20_000, 200_000_000)


if __name__ == "__main__":
    main()

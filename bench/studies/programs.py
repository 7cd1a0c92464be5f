"""Unchanged programs with loops, against `numba.njit`: `python -m bench.studies.programs [NAME...]`.

The cost is the time of `value_and_grad` over that of the value alone by numba, both on one thread. The error is that of
one directional derivative, against central differences of numba's value. The first call is made with the cache off.
"""

from __future__ import annotations

import statistics
import sys
import time
import timeit
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

import fad
from bench.harness.report import duration, header, row
from bench.studies.nests import best, megabytes
from bench.workloads.programs import PROGRAMS, PYTHON_ONLY


def _first_call(g: Any, args: Sequence[Any]) -> str:
    return duration(timeit.timeit(lambda: g(*args), number=1, timer=time.process_time))


def _measure(name: str) -> float:
    f, x, *data = PROGRAMS[name]()
    g, value = fad.value_and_grad(f), f if name in PYTHON_ONLY else numba.njit(f)
    first = _first_call(g, (x, *data))
    found, gradient = g(x, *data)
    np.testing.assert_allclose(found, value(x, *data), 1e-9)
    direction = np.abs(x) * np.random.default_rng(1).normal(size=x.shape)
    slope = (value(x + 1e-7 * direction, *data) - value(x - 1e-7 * direction, *data)) / 2e-7
    error = abs(np.sum(gradient * direction) / slope - 1)
    g(x + 0.01 * direction, *data)  # other values take other branches
    alone, both = best(lambda: value(x, *data), lambda: g(x, *data))
    compiles, memory = g.cache_info().compiles, megabytes(g, x, *data)
    larger, *more = PROGRAMS[name](4)
    cost = f"{both / alone:.2f}" if name not in PYTHON_ONLY else f"1/{alone / both:.0f} of Python's"
    cells = first, _first_call(fad.value_and_grad(larger), more), str(compiles), f"{error:.0e}"
    print(row([name, *cells, duration(alone), cost, f"{memory:.1f}"]), flush=True)
    return both / alone


def main(names: Sequence[str] = ()) -> None:
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    columns = "First call", "At four times the work", "Compiles", "Error", "njit's value", "Cost", "MB"
    print(header("Program", *columns))
    with fad.options(disk_cache=False):
        measured = {name: _measure(name) for name in names or PROGRAMS}
    if costs := [cost for name, cost in measured.items() if name not in PYTHON_ONLY]:
        print(
            f"\nCosts: {statistics.geometric_mean(costs):.2f} in the geometric mean, and {max(costs):.2f} at worst."
        )
    numba.set_num_threads(threads)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Checks and times the programs from twenty fields: `python -m bench.studies.fields [--scale S] [NAME...]`.

Times are the process's, on one thread and with the disk cache off. The error is that of one directional derivative,
against central differences of the compiled value, which is first compared with the plain function's.
"""

from __future__ import annotations

import argparse
import functools
import time
import timeit

import numba
import numpy as np

import fad
from bench.harness.report import duration, header, row
from bench.workloads.fields import PROGRAMS

_timed = functools.partial(timeit.timeit, number=1, timer=time.process_time)


def _measure(name: str, scale: float) -> bool:
    f, x, *data = PROGRAMS[name](scale)
    g, expected = fad.value_and_grad(f), []
    plain = _timed(lambda: expected.append(f(x, *data)))
    first = _timed(lambda: g(x, *data))
    value, gradient = g(x, *data)
    step = 1e-7 * np.abs(x).mean() * np.random.default_rng(1).normal(size=x.shape)
    slope = (g(x + step, *data)[0] - g(x - step, *data)[0]) / 2
    error = abs(np.sum(gradient * step) / slope - 1)
    is_right = bool(np.isclose(value, expected[0], 1e-9, 0) and error < 1e-4)
    later = min(_timed(lambda: g(x, *data)) for _ in range(3))
    times = map(duration, (plain, first, later))
    print(
        row([name, "yes" if is_right else "NO", f"{error:.0e}", *times, str(g.cache_info().traces)]),
        flush=True,
    )
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PROGRAMS)}")
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    numba.set_num_threads(1)
    print(header("Program", "Right", "Error", "Plain, first call", "fad, first call", "fad, later", "Traces"))
    with fad.options(disk_cache=False):
        verdicts = [_measure(name, options.scale) for name in options.names or PROGRAMS]
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()

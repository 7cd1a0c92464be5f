"""How compile time, run time and memory grow with a loop's length: `python -m bench.studies.loops`."""

from __future__ import annotations

import time
import timeit
from typing import Any

import numpy as np

import fad
from bench.harness.report import duration, header, row


def plain(x: Any, steps: range) -> Any:
    y = x[0]
    for _ in steps:
        y = y + 0.01 * np.sin(y * x[1]) - 0.001 * y
    return y


def scanned(x: Any, steps: range) -> Any:
    return fad.scan(lambda y, _: (y + 0.01 * np.sin(y * x[1]) - 0.001 * y, None), x[0], None, len(steps))[0]


def checkpointed(x: Any, steps: range) -> Any:
    side = range(round(len(steps) ** 0.5))
    block = fad.checkpoint(lambda y, _: (scanned(np.stack([y, x[1]]), side), None))
    return fad.scan(block, x[0], None, len(side))[0]


def one_element(x: Any, picks: Any) -> Any:
    def step(v: Any, i: Any) -> tuple[Any, None]:
        v[i] = 0.5 * v[i] * v[i - 1] + 0.1
        return v, None

    return np.sum(fad.scan(step, x, picks)[0])


def _measure(f: Any, *args: Any) -> tuple[float, float, int]:
    g = fad.grad(f)
    started = time.perf_counter()
    g.compile(*args)
    compiling = time.perf_counter() - started
    return (
        compiling,
        min(timeit.repeat(lambda: g(*args), number=1, repeat=7)),
        fad.explain(g, *args).scratch_bytes,
    )


def main() -> None:
    x = np.array([0.3, 0.7])
    _measure(scanned, x, range(3))  # the process's own start-up
    print(header("Gradient of", "Steps", "Compile", "Run", "Scratch bytes"))
    for f, lengths in (
        (plain, (100, 10**4, 10**6)),
        (scanned, (100, 10**4, 10**6)),
        (checkpointed, (10**4, 10**6)),
    ):
        for steps in lengths:
            compiling, running, scratch = _measure(f, x, range(steps))
            print(
                row([f.__name__, f"{steps:,}", duration(compiling), duration(running), f"{scratch:,}"]),
                flush=True,
            )
    print("\n" + header("One element a step, of an array of", "Time a step, both sweeps"))
    for size in (1000, 1_000_000):
        picks = np.random.default_rng(0).integers(1, 1000, 2_000_000)
        short, long = (_measure(one_element, np.ones(size), picks[:n])[1] for n in (1_000_000, 2_000_000))
        print(row([f"{size:,}", f"{(long - short) * 1e3:.1f} ns"]))


if __name__ == "__main__":
    with fad.options(disk_cache=False):
        main()

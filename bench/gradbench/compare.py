"""`python -m bench.gradbench.compare`: times the evals in fad, six of them in JAX too, and prints a Markdown table."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.gradbench import inputs
from bench.gradbench.evals import EVALS
from bench.harness.report import row
from fad import tree

Tool = Callable[[Any], Any]  # sends a request to a worker, and gives its answer

IN_JAX = "lse", "llsq", "gmm", "kmeans", "ode", "lstm"
NAMES = *IN_JAX, "ba", "ht", "det", "particle", "saddle"
ROUNDS = 5
TOLERANCE = 1e-9

# Sizes that are compared before the timed ones. At the largest size, all of ode's gradient is 0.
ALSO_CHECKED = {"ode": {"n": 50, "s": 100}}


@contextlib.contextmanager
def _worker(name: str, cores: Sequence[int]) -> Iterator[Tool]:
    """The process is stopped between its turns, since an idle pool of threads spins."""
    threads = dict.fromkeys(["NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(len(cores)))
    with tempfile.TemporaryDirectory() as empty_cache:
        process: Any = subprocess.Popen(
            [sys.executable, "-m", "bench.gradbench.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | threads | {"FAD_CACHE_DIR": empty_cache, "JAX_PLATFORMS": "cpu"},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )

        def ask(request: Any) -> Any:
            process.send_signal(signal.SIGCONT)
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                raise SystemExit(f"{name} failed; its error is above.") from None
            process.send_signal(signal.SIGSTOP)
            return answer

        try:
            yield ask
        finally:
            process.kill()
            process.wait()


def agree(own: Any, other: Any) -> bool:
    """Whether each array of two results is the same to TOLERANCE of its norm. A NaN agrees with nothing."""
    close = lambda a, b: a.shape == b.shape and np.linalg.norm(a - b) <= TOLERANCE * np.linalg.norm(b)
    return all(tree.leaves(tree.map(close, own, other)))


def _prepare(tools: Sequence[Tool], module: str, function: str, sizes: dict[str, int]) -> Sequence[float]:
    """Has the tools compile a function and, if there are two, compares their answers. Gives their compile times."""
    given = getattr(inputs, module)(np.random.default_rng(0), **sizes)
    seconds = [ask((module, function, given)) for ask in tools]
    if len(tools) > 1 and not agree(*(results := [ask("result") for ask in tools])):
        raise SystemExit(f"fad and JAX disagree on {module}'s {function}:\n{results[0]}\n{results[1]}")
    return seconds


def _row(tools: Sequence[Tool], module: str, function: str, seconds: float) -> str:
    compiling = [f"{t:.2f}" for t in _prepare(tools, module, function, {})]
    turns = [[ask(seconds / ROUNDS) for ask in tools] for _ in range(ROUNDS)]
    own, *peers = (statistics.median(t for turn in tool for t in turn) for tool in zip(*turns, strict=True))
    beside = [f"{peers[0] * 1e3:.2f}", f"{peers[0] / own:.2f}"] if peers else ["", ""]
    return row([module, function, f"{own * 1e3:.2f}", *beside, *compiling, *[""] * (not peers)])


def main() -> None:
    if not hasattr(os, "sched_getaffinity"):
        raise SystemExit("The comparison needs Linux, to hold both tools to the same cores.")
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m bench.gradbench.compare", description=__doc__)
    parser.add_argument("--evals", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--cores", type=int, default=1, help="for each tool (default: 1, as in GradBench)")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timed runs for each tool and function")
    options = parser.parse_args()
    if not 1 <= options.cores <= len(cores) or not options.seconds > 0:
        parser.error(f"--cores must be from 1 to {len(cores)}, and --seconds above 0")
    if not importlib.util.find_spec("jax"):
        parser.error("JAX is not installed; run `pip install jax`")

    cores = cores[-options.cores :]
    with _worker("fad", cores) as own, _worker("jax", cores) as peer:
        for module in set(options.evals) & set(ALSO_CHECKED):
            for function in EVALS[module]:
                _prepare([own, peer], module, function, ALSO_CHECKED[module])
        print("| Eval | Function | fad, ms | JAX, ms | JAX / fad | fad compiles, s | JAX compiles, s |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for module in options.evals:
            for function in EVALS[module]:
                print(
                    _row([own, peer] if module in IN_JAX else [own], module, function, options.seconds),
                    flush=True,
                )


if __name__ == "__main__":
    main()

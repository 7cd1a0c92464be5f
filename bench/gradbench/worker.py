"""One tool's process in a comparison. It reads pickled requests, and writes a pickled answer to each."""

import functools
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.gradbench.evals import EVALS
from fad import tree

# On one core, processor time leaves out whatever else the machine is doing.
CLOCK = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter


def compiled(tool: str, module: str, function: str, given: Any) -> Callable[[], Any]:
    call = EVALS[module][function](given)
    if tool == "jax":
        from bench.gradbench import in_jax

        return in_jax.compiled(module, function, call.args)
    call.function.compile(*call.args)
    return functools.partial(call.function, *call.args)


def samples(run: Callable[[], Any], seconds: float) -> list[float]:
    times: list[float] = []
    while seconds > 0:
        started = CLOCK()
        run()
        times.append(CLOCK() - started)
        seconds -= times[-1]
    return times


def main(tool: str) -> None:
    requests: Any = sys.stdin.buffer
    answers = sys.stdout.buffer
    sys.stdout = sys.stderr
    answer: Any
    while requests.peek(1):
        match pickle.load(requests):
            case (module, function, given):
                started = CLOCK()
                run = compiled(tool, module, function, given)
                answer = CLOCK() - started
                run()  # which touches its memory for the first time
            case "result":
                answer = tree.map(np.asarray, run())
            case seconds:
                answer = samples(run, seconds)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main(sys.argv[1])

"""The steps from a function to a variant, each called alone."""

import numpy as np

from fad.runtime.fast_path.function import fast_path
from fad.runtime.fast_path.signature import MISS
from fad.runtime.tracing import Definition, job_for, trace_call
from fad.tape.interpreter import run


def _step(x, y):
    y += 1
    return {"sum": x + y, "total": np.sum(x)}


def _traced(donated=()):
    return trace_call(Definition(_step, "step", frozenset(donated)), (np.ones(3), np.ones(3)), {})


def test_a_tape_gives_the_results_and_then_the_updated_arguments():
    outputs = run(_traced().tape, [np.arange(3.0), np.zeros(3)])
    assert [np.asarray(x).tolist() for x in outputs] == [[1, 2, 3], 3, [1, 1, 1]]


def test_a_job_puts_results_in_donated_and_updated_inputs():
    assert job_for(_traced()).aliases == (None, None, 1)
    assert job_for(_traced(donated=[0])).aliases == (0, None, 1)


def test_a_fast_path_rebuilds_the_result_or_misses():
    call = fast_path(_traced(), lambda outcome: None)
    runner, load = lambda x, y: (x + y, 7, y), lambda: ()
    assert call((2, 3), {}, runner, load) == {"sum": 5, "total": 7}
    assert call((2,), {}, runner, load) is MISS
    assert call((2, 3), {}, lambda x, y: None, load) is MISS

"""Finds where a float32 computation goes on in float64 only because of a scalar."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from fad.errors import Source
from fad.ops.contract import Contract
from fad.ops.elementwise import Cast
from fad.tape import FLOAT, Atom, Tape

LARGE = 4096  # elements. Below this, the wider dtype costs a microsecond or so


def costly_widening(tape: Tape, lines: Container[Source]) -> Source | None:
    """The first of `lines` whose float64 result is returned, or leads to more work on large float64 arrays.

    Work does not count if a float64 array from outside takes part, which would have widened it anyway.
    """
    return next(filter(None, (_first_in(inner, lines) for inner in tape.walk())), None)


def _first_in(tape: Tape, lines: Container[Source]) -> Source | None:
    is_array = lambda x: x.dtype == FLOAT and x.size > 1 and x.fill is None
    is_large = lambda x: x.dtype == FLOAT and x.size >= LARGE
    doubles: set[Atom] = set(filter(is_array, tape.inputs))
    casts: dict[Atom, Source] = {}
    results: dict[Atom, Source] = {}  # of the operations that take the casts
    for equation in tape.equations:
        op, inputs, source = equation.op, equation.inputs, equation.source
        large = list(filter(is_large, equation.outputs))
        if any(x in doubles or (x.depth < 0 and is_array(x)) for x in inputs):
            doubles.update(filter(is_array, equation.outputs))
        elif isinstance(op, Cast) and inputs[0].dtype == np.float32 and source and source in lines:
            casts.update(dict.fromkeys(large, source))
        elif (line := next((results[x] for x in inputs if x in results), None)) and (
            large or op.subtapes or isinstance(op, Contract)
        ):
            return line
        elif line := next((casts[x] for x in inputs if x in casts), None):
            results.update(dict.fromkeys(large, line))
    return next((results[x] for x in tape.outputs if x in results), None)

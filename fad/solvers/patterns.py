"""Which elements of a solver's function depend on which elements of its last argument."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fad.errors import UnsupportedError, logging_refusals
from fad.solvers.base import Solver
from fad.solvers.functions import Function
from fad.tape import Atom, emit, subtape
from fad.transforms.sparsity.pattern import pattern_of


class Pattern(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray

    def matrix(self, size: int) -> Any:
        from scipy import sparse  # slow to import

        return sparse.csr_array((np.ones(self.rows.size, bool), tuple(self)), shape=(size, size))


def jacobian_pattern(f: Function, known: Sequence[np.ndarray | None], most: int) -> Pattern | None:
    """`known` has the values of some first parameters. Gives None if the search takes more than `most` entries."""
    types = [x.type for x in (*f.tape.inputs, f.tape.inputs[-1])]
    along = lambda *xs: [f.tangent(xs[:-1], [*[None] * (len(xs) - 2), xs[-1]])]
    with logging_refusals():
        try:
            # Inside a wrapper, the analysis computes from the known inputs whatever else it asks for.
            wrapper = Solver(subtape(along, types)[0])
            tape = subtape(lambda *xs: emit(wrapper, *xs), types)[0]
            values: dict[Atom, np.ndarray | None] = dict(zip(tape.inputs, known, strict=False))
            starts, columns = pattern_of(tape, lambda x, _: values.get(x), most)
        except UnsupportedError:
            return None
    return Pattern(np.repeat(np.arange(starts.size - 1), np.diff(starts)), columns)


def is_diagonal(f: Function) -> bool:
    found = jacobian_pattern(f, (), 4 * f.result.size + 10**5)
    return found is not None and bool(np.all(found.rows == found.columns))

"""Emits factorisations and solvers on ragged matrices, or on a ragged stack of them.

A matrix is continued with ones on its diagonal, which changes neither its factors nor its determinant.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from fad import ops
from fad.ops.linalg.matrices import offset
from fad.ops.linalg.orthogonal import Eigh
from fad.ops.linalg.square import LU, Determinant, LogDeterminant, Solve
from fad.ops.linalg.triangular import Cholesky, TriangularSolve
from fad.ops.table import equal
from fad.tape import Atom, Primitive, Shape, emit
from fad.tape.sizes import Size, as_atom, capacity, ragged
from fad.trace.sizes.padding import common, fit, rule, trimmed

_MOST_ROWS = 64  # the work is that for the capacity, and it grows with the cube


def _continued(x: Atom, shape: Shape, rest: Atom) -> Atom:
    data = fit(x, shape)
    tests = [ops.iota(data.shape, d) < as_atom(n) for d, n in enumerate(shape) if type(n) is Size]
    return ops.where(functools.reduce(operator.and_, tests), data, ops.cast(rest, x.dtype)) if tests else data


@rule(LU, Cholesky, Eigh, Determinant, LogDeterminant, Solve, TriangularSolve)
def _square(op: Primitive, *inputs: Atom) -> Sequence[Atom] | None:
    """The inputs are square matrices, then perhaps pivots, and for a solver the right-hand sides."""
    lead, is_solver = inputs[0].ndim - 2, isinstance(op, Solve | TriangularSolve)
    front = common(*(x.shape[:lead] for x in inputs))
    (n,) = common(inputs[0].shape[-1:], *(x.shape[lead : lead + 1] for x in inputs))
    if type(n) is Size and (capacity(n) > _MOST_ROWS or isinstance(op, Eigh)):
        return None
    rows, whole = ops.iota((capacity(n),)), (*front, n, inputs[-1].shape[-1] if is_solver else n)
    # Equal eigenvalues in the slack would send the derivative the long way round.
    spare = ops.where(equal(offset(rows.shape * 2), 0), rows * int(isinstance(op, Eigh)) + 1, 0)
    operands = [
        _continued(x, (*front, n, n), spare) if x.ndim == lead + 2 else _continued(x, (*front, n), rows)
        for x in inputs[: len(inputs) - is_solver]
    ]
    operands += [trimmed(fit(inputs[-1], whole), whole, fill=0)] if is_solver else []
    return [
        ragged(trimmed(y, whole[: y.ndim]) if y.is_inexact else y, whole[: y.ndim])
        for y in emit(op, *operands)
    ]

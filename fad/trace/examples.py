"""Values that a traced expression can take, also inside loops and batches, where it has no single one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fad.ops.check import Failed
from fad.tape import Atom, Type, Var
from fad.tape.dtypes import dtype_kind
from fad.trace.demand import OnDemand
from fad.trace.trace import this_trace


def examples(atoms: Sequence[Atom]) -> list[np.ndarray]:
    """Those of this call's first step and first lane. An input that has no such value is given a harmless one."""
    trace = this_trace()
    if all(atom.depth <= 0 for atom in atoms) and not _unknown_inputs(atoms, trace.values):
        return [trace.peek(atom) for atom in atoms]
    values = OnDemand(trace.values.compiled)
    values.update(trace.values)

    def demand(wanted: Sequence[Atom]) -> list[np.ndarray]:
        for var in _unknown_inputs(wanted, values):
            start = trace.starts.get(var)
            if start is None or start.type.is_dynamic or not start.size:
                values[var] = _harmless(var.type)
            else:
                (first,) = demand([start])
                values[var] = first if first.ndim == var.ndim else first[0, ...]
        return [values.demand(atom) for atom in wanted]

    try:
        return demand(atoms)
    except Failed as failure:
        raise failure.error() from None


def _unknown_inputs(atoms: Sequence[Atom], known: OnDemand) -> list[Var]:
    found, pending, seen = [], list(atoms), set[Atom]()
    while pending:
        var = pending.pop()
        if isinstance(var, Var) and var not in seen and var not in known:
            seen.add(var)
            pending += var.operands
            found += [] if var.equation else [var]
    return found


def _harmless(type: Type) -> np.ndarray:
    """Positive floats, in matrices that are positive definite."""
    shape = (0,) * len(type.shape) if type.is_dynamic else type.shape
    if dtype_kind(type.dtype) not in "fc":
        return np.zeros(shape, type.dtype)
    is_square = len(shape) >= 2 and shape[-1] == shape[-2]
    return np.asarray(np.full(shape, 0.5) + (np.eye(shape[-1]) if is_square else 0), type.dtype)

"""The CPU's form of each kind of routine, found by the routine's type."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from llvmlite import ir

from fad.loops.statements import Call, Routine


@functools.singledispatch
def form(routine: Routine, b: ir.IRBuilder, call: Call, pointers: Sequence[ir.Value]) -> None:
    """Emits one call, given a pointer to each of its regions, and then its limits.

    Modules that `routines` imports register the forms.
    A routine that may fail is emitted into a function whose int32 result is the program's status.
    """
    raise NotImplementedError(routine)

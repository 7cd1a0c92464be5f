"""Keeps a program to one pool of threads.

OpenBLAS's threads spin long after a call, and its next call waits for every one of them, so fad's
workers would only compete with them. Small LAPACK calls are kept below the size at which OpenBLAS uses its pool,
and a program with large ones leaves fad's alone.
"""

from __future__ import annotations

import dataclasses
import math

from fad.loops.statements import Block, Call, walk
from fad.ops.contract import Matmul
from fad.ops.linalg.triangular import TriangularSolve

WORTH_A_STALL = 500_000_000  # the work for which a kernel takes fad's threads even so
_WORTH_LIBRARY_THREADS = 100_000_000  # of a matrix product


def columns_per_solve(n: int, k: int) -> int:
    """How many of a triangular system's k right-hand sides to pass to BLAS at a time."""
    width = (TriangularSolve.library_threads_from - 1) // n // 8 * 8
    return min(width, k) if width else k


def _wakes_library(call: Call) -> bool:
    if (least := call.routine.library_threads_from) is None:
        return False
    shape = call.outputs[0].shape
    if isinstance(call.routine, TriangularSolve):
        shape = shape[0], columns_per_solve(*shape)
    return min(shape) > 1 and math.prod(shape) >= least


def wakes_library(block: Block) -> bool:
    return any(isinstance(s, Call) and _wakes_library(s) for s in walk(block))


def product_beside_library(call: Call) -> Call:
    """A large matrix product takes the library's threads, which are awake already."""
    assert isinstance(call.routine, Matmul)
    routine = dataclasses.replace(call.routine, by_library=call.work >= _WORTH_LIBRARY_THREADS)
    return dataclasses.replace(call, routine=routine)

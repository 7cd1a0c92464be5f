"""Keeps a program to one pool of threads.

OpenBLAS's threads spin long after a call, and its next call waits for every one of them, so fad's
workers would only compete with them. Small LAPACK calls are kept below the size at which OpenBLAS uses its pool,
and a program with large ones leaves fad's alone.
"""

from __future__ import annotations

import dataclasses
import math

from fad.loops.statements import Block, Call, walk

WORTH_A_STALL = 500_000_000  # the work for which a kernel takes fad's threads even so
_WORTH_LIBRARY_THREADS = 100_000_000  # of a matrix product

# From about this many elements in its first output, a routine wakes OpenBLAS's threads.
_WAKES = {
    "trsm": 1024,
    "gesdd": 1024,
    "syevd": 2500,
    "syevr": 2500,
    "geqrf": 4096,
    "potrf": 128**2,
    "getrf": 128**2,
}


def columns_per_solve(n: int, k: int) -> int:
    """How many of a triangular system's k right-hand sides to pass to BLAS at a time."""
    width = (_WAKES["trsm"] - 1) // n // 8 * 8
    return min(width, k) if width else k


def _wakes_library(call: Call) -> bool:
    shape = call.outputs[0].shape
    if call.routine == "trsm":
        shape = shape[0], columns_per_solve(*shape)
    return min(shape) > 1 and math.prod(shape) >= _WAKES[call.routine]


def wakes_library(block: Block) -> bool:
    return any(isinstance(s, Call) and s.routine in _WAKES and _wakes_library(s) for s in walk(block))


def product_beside_library(call: Call) -> Call:
    """A large matrix product takes the library's threads, which are awake already."""
    return (
        dataclasses.replace(call, routine="library_matmul") if call.work >= _WORTH_LIBRARY_THREADS else call
    )

"""det: a determinant by expansion in minors, whose factorial cost is the point.

The recursion runs while tracing, and each level is one loop. So the program is short, though it takes ell! steps.
"""

from typing import Any

import numpy as np

import fad
from bench.gradbench.call import Call, floats


def expand(matrix: np.ndarray) -> np.ndarray:
    if len(matrix) == 1:
        return matrix[0, 0]
    total, sign = 0.0, 1.0
    for j in range(len(matrix)):
        total += sign * matrix[0, j] * expand(np.delete(matrix[1:], j, axis=1))
        sign = -sign
    return total


def determinant(entries: np.ndarray, ell: int) -> np.ndarray:
    return expand(entries.reshape(ell, ell))


def arguments(given: Any) -> tuple[Any, ...]:
    return *floats(given, "A"), given["ell"]


FUNCTIONS = {
    "primal": lambda given: Call(fad.jit(determinant), arguments(given)),
    "gradient": lambda given: Call(fad.grad(determinant), arguments(given)),
}

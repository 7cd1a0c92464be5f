"""llsq: the squared error of a polynomial that is fitted to the sign function."""

from typing import Any

import numpy as np

import fad
from bench.gradbench.call import Call, floats


def squared_error(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    total = 0.0
    for point in t:
        fit = 0.0
        for coefficient in x[::-1]:
            fit = fit * point + coefficient
        total += (np.sign(point) - fit) ** 2
    return total / 2


def arguments(given: Any) -> tuple[Any, ...]:
    # The points are an argument, so that no compiler can work out their powers ahead of the timed call.
    n = given["n"]
    return *floats(given, "x"), -1 + 2 * np.arange(n) / (n - 1)


FUNCTIONS = {
    "primal": lambda given: Call(fad.jit(squared_error), arguments(given)),
    "gradient": lambda given: Call(fad.grad(squared_error), arguments(given)),
}

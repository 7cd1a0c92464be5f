"""ode: classical Runge-Kutta steps through a chain of linear equations."""

from typing import Any

import numpy as np

import fad
from bench.gradbench.call import Call, floats


def solve(x: np.ndarray, steps: int) -> np.ndarray:
    h = 2 / steps

    def slope(y: np.ndarray) -> np.ndarray:
        return np.concatenate([x[:1], x[1:] * y[:-1]])

    y = np.zeros_like(x)
    for _ in range(steps):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        k4 = slope(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return y


def last(x: np.ndarray, steps: int) -> np.ndarray:
    return solve(x, steps)[-1]


def arguments(given: Any) -> tuple[Any, ...]:
    return *floats(given, "x"), given["s"]


FUNCTIONS = {
    "primal": lambda given: Call(fad.jit(solve), arguments(given)),
    "gradient": lambda given: Call(fad.grad(last), arguments(given)),
}

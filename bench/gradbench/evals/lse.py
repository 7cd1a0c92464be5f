"""lse: log-sum-exp, built from max, exp and sum."""

import numpy as np

import fad
from bench.gradbench.call import Call, floats


def log_sum_exp(x: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    top = np.max(x, axis=-1)
    return top + np.log(np.sum(np.exp(x - top[..., None]), axis=-1))


FUNCTIONS = {
    "primal": lambda given: Call(fad.jit(log_sum_exp), floats(given, "x")),
    "gradient": lambda given: Call(fad.grad(log_sum_exp), floats(given, "x")),
}

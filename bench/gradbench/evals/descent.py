"""The optimiser of particle and saddle: gradient descent that doubles and halves its step."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import fad

Function = Callable[..., Any]
Mode = Callable[[Function], Function]  # from a function to its gradient

TOLERANCE = 1e-5
MODES: dict[str, Mode] = {"f": fad.jacfwd, "r": fad.grad}
MODE_PAIRS = {a + b: (MODES[a], MODES[b]) for a, b in itertools.product(MODES, repeat=2)}  # outer, inner


def argmin(f: Function, x: np.ndarray, gradient: Mode) -> np.ndarray:
    value, slope = f(x), gradient(f)(x)
    rate, successes = 1e-5, 0
    while np.linalg.norm(slope) > TOLERANCE:
        if successes == 10:
            rate, successes = 2 * rate, 0
        proposal = x - rate * slope
        if np.linalg.norm(x - proposal) <= TOLERANCE:
            break
        proposed = f(proposal)
        if proposed < value:
            x, value, slope = proposal, proposed, gradient(f)(proposal)
            successes += 1
        else:
            rate, successes = rate / 2, 0
    return x


def argmax(f: Function, start: np.ndarray, gradient: Mode) -> np.ndarray:
    return argmin(lambda x: -f(x), start, gradient)

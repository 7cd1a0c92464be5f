"""lstm: the loss of a stacked LSTM with diagonal weights that predicts the bits of the next character."""

import itertools
from typing import Any

import numpy as np
from scipy.special import expit

import fad
from bench.gradbench.call import Call, floats


def layer(params: np.ndarray, state: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (weight, bias), (hidden, cell) = params, state
    forget = expit(v * weight[0] + bias[0])
    admit = expit(hidden * weight[1] + bias[1])
    emit = expit(v * weight[2] + bias[2])
    change = np.tanh(hidden * weight[3] + bias[3])
    cell = cell * forget + admit * change
    return emit * np.tanh(cell), cell


def loss(main: np.ndarray, extra: np.ndarray, state: np.ndarray, sequence: np.ndarray) -> np.ndarray:
    bits = sequence.shape[1]
    layers = main.reshape(-1, 2, 4, bits)
    w_in, w_out, b_out = extra
    state, total = state.reshape(-1, 2, bits).copy(), 0.0
    for given, following in itertools.pairwise(sequence):
        v = given * w_in
        for j, params in enumerate(layers):
            state[j] = layer(params, state[j], v)
            v = state[j, 0]
        y = v * w_out + b_out
        total += np.sum(following * (y - np.log(2 + np.sum(np.exp(y)))))
    return -total / sequence[1:].size


def gradient(*args: np.ndarray) -> np.ndarray:
    return np.concatenate([part.ravel() for part in fad.grad(loss, argnums=(0, 1))(*args)])


def arguments(given: Any) -> tuple[Any, ...]:
    return floats(given, "main_params", "extra_params", "state", "sequence")


FUNCTIONS = {
    "objective": lambda given: Call(fad.jit(loss), arguments(given)),
    "jacobian": lambda given: Call(fad.jit(gradient), arguments(given)),
}

"""Initial parameters: whole layers as PyTorch makes them by default, and weights by the usual schemes.

Weights have shape (outputs, inputs, ...). A layer is a dict of its function's keywords, as in
`nn.linear(x, **layer)`. As in PyTorch, the default dtype is float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import random
from fad.errors import ShapeError
from fad.numpy.protocol.operands import Array, choice, converted, pair, setting, sizes, whole
from fad.tape import Shape

__all__ = [
    "conv2d",
    "embedding",
    "gru",
    "kaiming_normal",
    "kaiming_uniform",
    "linear",
    "lstm",
    "xavier_normal",
    "xavier_uniform",
]

_RELU_GAIN = math.sqrt(2)


def _layer(key: Array, shape: Shape, bias: bool, dtype: Any) -> dict[str, Array]:
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    shapes = {"w": shape, "b": shape[:1]} if bias else {"w": shape}
    keys = random.split(key)
    return {
        name: random.uniform(keys[k], shapes[name], dtype, -bound, bound) for k, name in enumerate(shapes)
    }


def linear(
    key: Array, inputs: int, outputs: int, *, bias: bool = True, dtype: Any = np.float32
) -> dict[str, Array]:
    """`w` and `b` as torch.nn.Linear has them: uniform within 1 / sqrt(inputs)."""
    return _layer(key, (whole(outputs, "outputs", 1), whole(inputs, "inputs", 1)), bias, dtype)


def conv2d(
    key: Array,
    inputs: int,
    outputs: int,
    size: int | Sequence[int],
    *,
    groups: int = 1,
    bias: bool = True,
    dtype: Any = np.float32,
) -> dict[str, Array]:
    """`w` and `b` as torch.nn.Conv2d has them: uniform within 1 / sqrt(the size of one filter)."""
    inputs, outputs, groups = (
        whole(inputs, "inputs", 1),
        whole(outputs, "outputs", 1),
        whole(groups, "groups", 1),
    )
    if inputs % groups or outputs % groups:
        raise ShapeError(
            f"{inputs} input and {outputs} output channels cannot be split into {groups} groups."
        )
    return _layer(key, (outputs, inputs // groups, *pair(size, "size", 1)), bias, dtype)


def embedding(key: Array, rows: int, features: int, *, dtype: Any = np.float32) -> Array:
    """The weight as torch.nn.Embedding has it: standard normal."""
    return random.normal(key, (whole(rows, "rows", 1), whole(features, "features", 1)), dtype)


def _recurrent(key: Array, gates: int, inputs: int, units: int, bias: bool, dtype: Any) -> dict[str, Array]:
    inputs, units = whole(inputs, "inputs", 1), whole(units, "units", 1)
    columns: dict[str, Shape] = {"w_ih": (inputs,), "w_hh": (units,)}
    columns |= {"b_ih": (), "b_hh": ()} if bias else {}
    keys, bound = random.split(key, 4), 1 / math.sqrt(units)
    return {
        name: random.uniform(keys[k], (gates * units, *columns[name]), dtype, -bound, bound)
        for k, name in enumerate(columns)
    }


def lstm(
    key: Array, inputs: int, units: int, *, bias: bool = True, dtype: Any = np.float32
) -> dict[str, Array]:
    """`w_ih`, `w_hh`, `b_ih` and `b_hh` as torch.nn.LSTM has them: uniform within 1 / sqrt(units)."""
    return _recurrent(key, 4, inputs, units, bias, dtype)


def gru(
    key: Array, inputs: int, units: int, *, bias: bool = True, dtype: Any = np.float32
) -> dict[str, Array]:
    """`w_ih`, `w_hh`, `b_ih` and `b_hh` as torch.nn.GRU has them: uniform within 1 / sqrt(units)."""
    return _recurrent(key, 3, inputs, units, bias, dtype)


def _scaled(
    key: Array, shape: Sequence[int], dtype: Any, gain: float, mode: str | None, is_normal: bool
) -> Array:
    """Weights whose variance is gain ** 2 over the fan of this `mode`, or over the mean of the two fans."""
    shape = sizes(shape, "shape", 1)
    if len(shape) < 2:
        raise ShapeError(f"weights have shape (outputs, inputs, ...), not {shape}.")
    fans = {"fan_in": math.prod(shape[1:]), "fan_out": shape[0] * math.prod(shape[2:])}
    fan = sum(fans.values()) / 2 if mode is None else fans[choice(mode, "mode", list(fans))]
    unit = random.normal(key, shape, dtype) if is_normal else random.uniform(key, shape, dtype, -1, 1)
    return unit * converted(setting(gain, "gain") * math.sqrt((1 if is_normal else 3) / fan), unit.dtype)


def kaiming_uniform(
    key: Array,
    shape: Sequence[int],
    dtype: Any = np.float32,
    *,
    gain: float = _RELU_GAIN,
    mode: str = "fan_in",
) -> Array:
    """Uniform, with variance gain ** 2 over "fan_in" or "fan_out". The default gain suits `relu`."""
    return _scaled(key, shape, dtype, gain, mode, is_normal=False)


def kaiming_normal(
    key: Array,
    shape: Sequence[int],
    dtype: Any = np.float32,
    *,
    gain: float = _RELU_GAIN,
    mode: str = "fan_in",
) -> Array:
    """Normal, with variance gain ** 2 over "fan_in" or "fan_out". The default gain suits `relu`."""
    return _scaled(key, shape, dtype, gain, mode, is_normal=True)


def xavier_uniform(key: Array, shape: Sequence[int], dtype: Any = np.float32, *, gain: float = 1.0) -> Array:
    """Uniform, with variance gain ** 2 over the mean of the two fans."""
    return _scaled(key, shape, dtype, gain, None, is_normal=False)


def xavier_normal(key: Array, shape: Sequence[int], dtype: Any = np.float32, *, gain: float = 1.0) -> Array:
    """Normal, with variance gain ** 2 over the mean of the two fans."""
    return _scaled(key, shape, dtype, gain, None, is_normal=True)

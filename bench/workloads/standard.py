"""The workloads. Each is written once, against a `Library`, and every tool runs the same formula."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Library:
    """What a loss may call: an array namespace, and the few things that each library spells its own way."""

    xp: Any
    scan: Callable[..., Any]
    relu: Callable[..., Any]
    sigmoid: Callable[..., Any]
    conv2d: Callable[..., Any]
    max_pool2d: Callable[..., Any]
    cross_entropy: Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    """The timed unit is a training step if there is an optimiser, and else the value and gradient."""

    name: str
    loss: Callable[[Library], Callable[..., Any]]  # of (params, *data)
    inputs: Callable[..., tuple[Any, ...]]  # of (random, size): (params, *data)
    size: int  # what --scale multiplies
    target: float = 1.0
    optimiser: str | None = None
    is_long_loop: bool = False  # which torch.compile would unroll for minutes

    def make_inputs(self, scale: float) -> tuple[Any, ...]:
        return self.inputs(np.random.default_rng(0), max(1, round(self.size * scale)))


def _f32(random: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return (scale * random.normal(size=shape)).astype(np.float32)


def _dense_layers(random: np.random.Generator, *widths: int) -> Arrays:
    params = {}
    for k, (m, n) in enumerate(itertools.pairwise(widths)):
        params[f"w{k}"], params[f"b{k}"] = _f32(random, m, n, scale=m**-0.5), _f32(random, n, scale=0.1)
    return params


def _dense(lib: Library, p: Any, x: Any, layers: int) -> Any:
    for k in range(layers):
        x = (lib.relu(x) if k else x) @ p[f"w{k}"] + p[f"b{k}"]
    return x


def linear(lib: Library) -> Any:
    xp = lib.xp
    return lambda p, x, y: xp.sum((x @ p["w0"] + p["b0"] - y) ** 2)


def mlp(layers: int) -> Any:
    return lambda lib: lambda p, x, y: lib.cross_entropy(_dense(lib, p, x, layers), y)


def mlp_inputs(*widths: int) -> Any:
    return lambda random, n: (
        _dense_layers(random, *widths),
        _f32(random, n, widths[0]),
        random.integers(10, size=n),
    )


def lenet(lib: Library) -> Any:
    def loss(p: Any, x: Any, y: Any) -> Any:
        for k in "01":
            x = lib.max_pool2d(lib.relu(lib.conv2d(x, p["k" + k], p["c" + k])), 2)
        return lib.cross_entropy(_dense(lib, p, x.reshape(x.shape[0], -1), 3), y)

    return loss


def lenet_inputs(random: np.random.Generator, n: int) -> tuple[Any, ...]:
    params = _dense_layers(random, 400, 120, 84, 10)
    for k, (inner, outer) in enumerate([(3, 6), (6, 16)]):
        params[f"k{k}"] = _f32(random, outer, inner, 5, 5, scale=(25 * inner) ** -0.5)
        params[f"c{k}"] = _f32(random, outer, scale=0.1)
    return params, _f32(random, n, 3, 32, 32), random.integers(10, size=n)


def rosenbrock(lib: Library) -> Any:
    xp = lib.xp
    return lambda x: xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(lib: Library) -> Any:
    xp = lib.xp

    def loss(w: Any, x: Any, y: Any) -> Any:
        z = x @ w
        return xp.mean(xp.log1p(xp.exp(z)) - y * z)

    return loss


def pairs(lib: Library) -> Any:
    xp = lib.xp

    def loss(x: Any) -> Any:
        d2 = xp.sum((x[:, None] - x[None]) ** 2, axis=2)
        return xp.sum(1 / (d2 + 0.5) ** 6 - 1 / (d2 + 0.5) ** 3)

    return loss


ODE_STEP = 0.01


def ode(lib: Library) -> Any:
    xp, scan = lib.xp, lib.scan

    def loss(rates: Any, start: Any, observed: Any) -> Any:
        def slope(y: Any) -> Any:
            return xp.stack(
                [rates[0] * y[0] - rates[1] * y[0] * y[1], rates[2] * y[0] * y[1] - rates[3] * y[1]]
            )

        def step(y: Any, seen: Any) -> Any:
            k1 = slope(y)
            k2 = slope(y + ODE_STEP / 2 * k1)
            k3 = slope(y + ODE_STEP / 2 * k2)
            k4 = slope(y + ODE_STEP * k3)
            y = y + ODE_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return y, xp.sum((y - seen) ** 2)

        return xp.sum(scan(step, start, observed)[1])

    return loss


def gru(lib: Library) -> Any:
    xp, scan, sigmoid = lib.xp, lib.scan, lib.sigmoid

    def loss(p: Any, start: Any, xs: Any) -> Any:
        units = start.shape[1]

        def step(h: Any, x: Any) -> Any:
            a, b = x @ p["w"] + p["b"], h @ p["u"]
            reset = sigmoid(a[:, :units] + b[:, :units])
            keep = sigmoid(a[:, units : 2 * units] + b[:, units : 2 * units])
            h = (1 - keep) * xp.tanh(a[:, 2 * units :] + reset * b[:, 2 * units :]) + keep * h
            return h, h

        return xp.mean(scan(step, start, xs)[1] ** 2)

    return loss


def gru_inputs(random: np.random.Generator, n: int) -> tuple[Any, ...]:
    params = {
        "w": _f32(random, 16, 96, scale=0.25),
        "u": _f32(random, 32, 96, scale=0.18),
        "b": _f32(random, 96, scale=0.1),
    }
    return params, np.zeros((8, 32), np.float32), _f32(random, n, 8, 16)


STANDARD = [
    Workload(
        "linear_adam",
        linear,
        lambda r, n: (_dense_layers(r, 4, 3), _f32(r, n, 4), _f32(r, n, 3)),
        1,
        3,
        "adam",
    ),
    Workload("mlp_small", mlp(2), mlp_inputs(64, 128, 10), 32, 2.5, "adam"),
    Workload("mlp_wide", mlp(3), mlp_inputs(784, 512, 512, 10), 256, 1, "momentum"),
    Workload("lenet_4", lenet, lenet_inputs, 4, 3, "momentum"),
    Workload("lenet_64", lenet, lenet_inputs, 64, 2, "momentum"),
    Workload("rosenbrock_100", rosenbrock, lambda r, n: (r.uniform(-1, 1, n),), 100, 4),
    Workload("rosenbrock_1m", rosenbrock, lambda r, n: (r.uniform(-1, 1, n),), 1_000_000, 3),
    Workload(
        "logistic",
        logistic,
        lambda r, n: (r.normal(size=32) / 6, r.normal(size=(n, 32)), r.integers(2, size=n) * 1.0),
        100_000,
        1.2,
    ),
    Workload("pairs", pairs, lambda r, n: (r.uniform(0, 10, (n, 3)),), 1000, 5),
    Workload(
        "ode",
        ode,
        lambda r, n: (np.array([1.1, 0.4, 0.1, 0.4]), np.array([10.0, 5.0]), r.uniform(1, 10, (n, 2))),
        1000,
        50,
        is_long_loop=True,
    ),
    Workload("gru", gru, gru_inputs, 100, 3, is_long_loop=True),
]

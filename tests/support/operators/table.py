"""The operator table: one row for each operation, which every test of values and derivatives runs over."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.operators import nn, numpy, scipy


@dataclass(frozen=True)
class Row:
    name: str
    function: Callable
    shapes: tuple
    low: float = -2.0
    high: float = 2.0
    is_slow: bool = False  # to compile, so that only an exhaustive run does

    def arguments(self, dtype=np.float64, seed=0):
        random = np.random.default_rng([zlib.crc32(self.name.encode()), seed])
        return [random.uniform(self.low, self.high, shape).astype(dtype) for shape in self.shapes]


def row(name, function, *shapes, **limits):
    return Row(name, function, shapes, **limits)


def unary(name, **limits):
    return row(name, getattr(np, name), (19,), **limits)


def binary(name, **limits):
    return row(name, getattr(np, name), (5, 1), (11,), **limits)


def assigned(key, combine=None):
    def function(x, v):
        y = x * 1
        y[key] = v if combine is None else combine(y[key], v)
        return y * x

    return function


def added_at(x, v):
    y = x * 1
    np.add.at(y, (slice(None), [2, 0, 2]), v)
    return y * x


POSITIVE = {"low": 0.2, "high": 3.0}
UNIT = {"low": -0.9, "high": 0.9}
PICKS = np.array([[3, 0], [-1, 3]])

ROWS = [
    *map(
        unary,
        ["negative", "positive", "absolute", "fabs", "square", "sign", "floor", "ceil", "trunc", "rint"],
    ),
    *map(
        unary,
        [
            "exp",
            "exp2",
            "expm1",
            "sin",
            "cos",
            "arctan",
            "sinh",
            "cosh",
            "tanh",
            "arcsinh",
            "deg2rad",
            "rad2deg",
        ],
    ),
    *(unary(name, **POSITIVE) for name in ["sqrt", "cbrt", "log", "log2", "log10", "log1p", "reciprocal"]),
    *(unary(name, **UNIT) for name in ["tan", "arcsin", "arccos", "arctanh"]),
    unary("arccosh", low=1.2, high=4.0),
    *map(
        binary,
        ["add", "subtract", "multiply", "maximum", "minimum", "hypot", "arctan2", "logaddexp", "copysign"],
    ),
    *map(binary, ["remainder", "fmod", "floor_divide"]),
    *(binary(name, **POSITIVE) for name in ["divide", "power"]),
    row("whole powers", lambda x: x**2 + x**3 - x**-2 + x**0 + x**7.0, (9,), **POSITIVE),
    row("half powers", lambda x: x**0.5 + x**-1.5 + x**2.5 + 2**x + x**0.3, (9,), **POSITIVE),
    row("comparisons", lambda x, y: x * ((x > y) | (x <= -1)) + y * ~(x >= 1) * (x != y), (9,), (9,)),
    row("where", lambda x, y: np.where(x > y, x * y, np.sin(y)), (5, 1), (7,)),
    row("clip", lambda x: np.clip(x, -1, 0.5) + x.clip(min=0), (21,)),
    row("round", lambda x: np.round(x, 1) * x, (9,)),
    row("astype", lambda x: x.astype(np.int32).astype(x.dtype) * x, (9,)),
    row("sum", lambda x: np.sum(x * x), (7, 9)),
    row("sum of rows", lambda x: x.sum(axis=-1, keepdims=True) * x, (7, 9)),
    row("sum of columns", lambda x: np.sum(x * x, axis=0), (7, 9)),
    row("sum of axes", lambda x: np.sum(x * x, axis=(0, 2)), (3, 5, 6)),
    row("sum where", lambda x: np.sum(x * x, where=x > 0, initial=1.0), (17,)),
    row("mean", lambda x: x.mean(axis=1) * np.mean(x), (6, 3)),
    row("max", lambda x: np.max(x, axis=1) + x.max(), (6, 11)),
    row("min", lambda x: np.min(x, axis=0, keepdims=True), (6, 11)),
    row("prod", lambda x: np.prod(x, axis=0) + x.prod(), (5, 3)),
    row("argmax", lambda x: x[np.arange(6), np.argmax(x, axis=1)] * x.ravel()[x.argmin()], (6, 7)),
    row(
        "any and all",
        lambda x: x * np.any(x > 1, axis=0) + x * np.all(x > -1.5, axis=1, keepdims=True),
        (5, 6),
    ),
    row("cumsum", lambda x: np.cumsum(x * x, axis=0) + np.cumsum(x).reshape(x.shape), (6, 7)),
    row("cumprod", lambda x: np.cumprod(x, axis=1), (3, 7)),
    row("running max", lambda x: np.maximum.accumulate(x) * x, (12,)),
    row("ufunc methods", lambda x, y: np.add.reduce(np.multiply.outer(x, y)), (5,), (6,)),
    row(
        "reshape",
        lambda x: np.sin(x).reshape(6, -1) * x.T.reshape(6, 5) + x.reshape((6, 5), order="F"),
        (3, 10),
    ),
    row(
        "transpose",
        lambda x: np.transpose(x, (2, 0, 1)) * np.moveaxis(x, -1, 0) + x.swapaxes(0, 2).mT,
        (3, 5, 6),
    ),
    row("squeeze", lambda x: np.expand_dims(x.squeeze(), (0, 2)) ** 2, (5, 1, 3)),
    row("broadcast_to", lambda x: np.broadcast_to(x * x, (6, 5, 7)), (5, 1)),
    row("flip", lambda x: np.flip(x, 1) * x, (5, 9)),
    row("concatenate", lambda x, y: np.concatenate([x, y * y, x], axis=1), (5, 3), (5, 7)),
    row("stack", lambda x, y: np.stack([x, y * x], axis=-1), (9,), (9,)),
    row("stack of scalars", lambda x: np.stack([x[0] * x[1], x[2], x[1] * 2]), (3,)),
    row("slices", lambda x: x[1:] * x[:-1] + x[:0:-1], (23,)),
    row("strided slices", lambda x: x[::2, 1::3] * x[::-2, None, 2::3].sum(1), (7, 18)),
    row(
        "stencil",
        lambda u: u[1:-1, 1:-1] * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]),
        (9, 21),
    ),
    row("integer indices", lambda x: x[2] * x[-1, 0] + x[..., 1, :], (5, 6)),
    row("array index", lambda x: x[PICKS] ** 2, (5, 9)),
    row("inner array index", lambda x: x[:, PICKS] ** 2, (5, 9)),
    row("separated indices", lambda x: x[PICKS, :, [1, 0]] ** 2, (5, 6, 2)),
    row("take", lambda x: np.take(x, PICKS, axis=1) * x.take(4), (3, 5)),
    row("assign slice", assigned(np.s_[1:-1]), (19,), (17,)),
    row("assign column", assigned(np.s_[:, 2], np.multiply), (6, 7), (6,)),
    row("assign strided", assigned(np.s_[::-3], np.add), (19,), ()),
    row("assign repeated indices", assigned([4, 1, 4]), (6, 5), (3, 5)),
    row("add.at", added_at, (5, 6), (5, 3)),
    row("matmul", np.matmul, (9, 7), (7, 19)),
    row("tiny matmul", np.matmul, (2, 3), (3, 2)),
    row("thin matmul", np.matmul, (21, 3), (3, 2)),
    row("matrix times vector", np.matmul, (11, 19), (19,)),
    row("vector times matrix", np.matmul, (11,), (11, 19)),
    row("inner product", np.matmul, (19,), (19,)),
    row("transposed matmul", lambda a, b: a.T @ b.T, (7, 9), (6, 7)),
    row("batched matmul", np.matmul, (2, 1, 5, 6), (3, 6, 7)),
    row("stack times matrix", np.matmul, (3, 5, 6), (6, 7)),
    row("dot", np.dot, (2, 5), (3, 5, 6)),
    *numpy.rows(row),
    *scipy.rows(row),
    *nn.rows(row),
]
ROWS = [row for row in ROWS if os.environ.get("FAD_EXHAUSTIVE") == "1" or not row.is_slow]

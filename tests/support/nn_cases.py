"""The calls on which fad.nn is compared with torch.nn.functional. `m` is either, and `c` makes it a constant."""

import math

import numpy as np

NAN, INF = math.nan, math.inf
LABELS = [2, 0, -100, 3, 3]


def numbers(*shape, seed=0):
    """Scattered over [-2, 2) by exact arithmetic, so that they are the same everywhere."""
    k = np.arange(math.prod(shape)) + 101 * (seed + 1)
    return (k * k * 7919 % 1009 / 256 - 2).reshape(shape)


def case(function, *inputs):
    """An input is an array's elements, or a tuple for the shape of one."""
    return function, [
        numbers(*x, seed=k) if isinstance(x, tuple) else np.array(x, float) for k, x in enumerate(inputs)
    ]


def cotangent(shape):
    return numbers(*shape, seed=9)


def softmax_along_1(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


EDGES = [-30.0, -1.5, -0.0, 0.0, 0.25, 30.0]
TIES = np.round(numbers(1, 2, 5, 6) / 2)
SPECIAL_IMAGE = [
    [
        [
            [1, NAN, -INF, -INF, 0, 0],
            [NAN, 2, -INF, -INF, 0, 0],
            [-1, -2, 3, INF, -1, NAN],
            [-1, 0, INF, 3, 0, 5],
        ]
    ]
]

CASES = {
    "relu": case(lambda m, c, x: m.relu(x), [*EDGES, NAN, INF, -INF]),
    "sigmoid": case(lambda m, c, x: m.sigmoid(x), [*EDGES, -1000, 1000, NAN]),
    "gelu": case(lambda m, c, x: m.gelu(x), [*EDGES, NAN]),
    "gelu by tanh": case(lambda m, c, x: m.gelu(x, approximate="tanh"), [*EDGES, NAN]),
    "softmax": case(lambda m, c, x: m.softmax(x, dim=0), (3, 4)),
    "softmax of extremes": case(lambda m, c, x: m.softmax(x, -1), [[1000, 999, -INF], [-1000, -1001, -1002]]),
    "log_softmax": case(lambda m, c, x: m.log_softmax(x, 1), (2, 3, 2)),
    "log_softmax of extremes": case(lambda m, c, x: m.log_softmax(x, -1), [[1000, 0, -INF], [NAN, 0, 1]]),
    "linear": case(lambda m, c, x, w, b: m.linear(x, w, b), (2, 2, 3), (4, 3), (4,)),
    "linear of a vector": case(lambda m, c, x, w: m.linear(x, w), (3,), (4, 3)),
    "embedding": case(lambda m, c, w: m.embedding(c([[3, 0], [3, 1]]), w), (5, 3)),
    "embedding with padding": case(lambda m, c, w: m.embedding(c([4, 0, 4, 1]), w, padding_idx=-1), (5, 3)),
    "layer_norm": case(
        lambda m, c, x, w, b: m.layer_norm(x, (2, 3), w, b, eps=0.1), (3, 2, 3), (2, 3), (2, 3)
    ),
    "layer_norm far from 0": case(lambda m, c, x: m.layer_norm(x, [5]), numbers(2, 5) + 64),
    "batch_norm in training": case(
        lambda m, c, x, w, b: m.batch_norm(x, c([0.5, -1.0]), c([2.0, 0.25]), w, b, True, 0.3, 0.01),
        (3, 2, 2, 2),
        (2,),
        (2,),
    ),
    "batch_norm in use": case(
        lambda m, c, x, w: m.batch_norm(x, c([0.5, -1.0]), c([2.0, 0.25]), w), (3, 2), (2,)
    ),
    "mse_loss": case(lambda m, c, x, y: m.mse_loss(x, y), (3, 2), (3, 2)),
    "mse_loss summed": case(lambda m, c, x, y: m.mse_loss(x, y, reduction="sum"), (3,), (3,)),
    "mse_loss unreduced": case(lambda m, c, x, y: m.mse_loss(x, y, reduction="none"), (3,), (3,)),
    "cross_entropy": case(lambda m, c, x: m.cross_entropy(x, c(LABELS)), (5, 4)),
    "cross_entropy of one sample": case(lambda m, c, x: m.cross_entropy(x, c(1)), [1000, 998, -INF]),
    "cross_entropy by pixel": case(
        lambda m, c, x: m.cross_entropy(x, c([[0, 1], [2, 1]]), reduction="none", ignore_index=1), (2, 3, 2)
    ),
    "cross_entropy of nothing": case(lambda m, c, x: m.cross_entropy(x, c([-100, -100])), (2, 3)),
    "cross_entropy weighted and smoothed": case(
        lambda m, c, x: m.cross_entropy(x, c(LABELS), weight=c([1, 2, 0.5, 3]), label_smoothing=0.2), (5, 4)
    ),
    "cross_entropy of probabilities": case(
        lambda m, c, x, p: m.cross_entropy(x, p), (2, 3, 2), softmax_along_1(numbers(2, 3, 2, seed=4))
    ),
    "cross_entropy of weighted and smoothed probabilities": case(
        lambda m, c, x, p: m.cross_entropy(x, p, weight=c([1, 2, 0.5]), label_smoothing=0.2, reduction="sum"),
        (2, 3),
        softmax_along_1(numbers(2, 3, seed=4)),
    ),
    "conv2d": case(lambda m, c, x, w, b: m.conv2d(x, w, b), (2, 2, 4, 5), (3, 2, 3, 2), (3,)),
    "conv2d with everything": case(
        lambda m, c, x, w, b: m.conv2d(x, w, b, (2, 3), (1, 2), (1, 2), 2), (1, 4, 4, 5), (2, 2, 2, 3), (2,)
    ),
    "conv2d of the same size": case(
        lambda m, c, x, w: m.conv2d(x, w, padding="same"), (1, 4, 5), (2, 1, 2, 4)
    ),
    "conv2d with one window": case(lambda m, c, x, w, b: m.conv2d(x, w, b), (2, 2, 2, 3), (3, 2, 2, 3), (3,)),
    "max_pool2d with ties": case(lambda m, c, x: m.max_pool2d(x, 2), TIES),
    "max_pool2d overlapping": case(lambda m, c, x: m.max_pool2d(x, (3, 2), (2, 1), 1), TIES - 3),
    "max_pool2d of special values": case(lambda m, c, x: m.max_pool2d(x, 2), SPECIAL_IMAGE),
    "max_pool2d of relu": case(lambda m, c, x: m.max_pool2d(m.relu(x), 2, padding=1), SPECIAL_IMAGE),
    "avg_pool2d": case(lambda m, c, x: m.avg_pool2d(x, (3, 2), (2, 1), 1), (2, 4, 3)),
    "avg_pool2d without the padding": case(
        lambda m, c, x: m.avg_pool2d(x, 3, 2, 1, count_include_pad=False), (1, 1, 4, 5)
    ),
    "avg_pool2d with one window": case(lambda m, c, x: m.avg_pool2d(x, (2, 3)), (2, 2, 2, 3)),
}

"""The models, each one formula over a tool's layers. Weights are random, so nothing is downloaded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Arrays = dict[str, Any]
VOCABULARY, WIDTH, HEADS, LAYERS = 50257, 768, 12, 6
STAGES = [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]  # channels and stride


@dataclass(frozen=True)
class Model:
    loss: Callable[[Any, Arrays, Arrays], Any]  # of a tool's layers, the trained arrays and the others
    inputs: Callable[[], tuple[Arrays, Arrays]]
    optimiser: str | None  # "adamw" clips first. None times the value and gradient
    target: float
    in_bfloat16: bool = False  # each tool may round the operands of products and convolutions


class _Draws:
    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 0.02) -> np.ndarray:
        x = self.generator.standard_normal(shape, np.float32)
        x *= scale
        return x

    def norm(self, name: str, width: int) -> Arrays:
        return {f"{name}.w": np.ones(width, np.float32), f"{name}.b": np.zeros(width, np.float32)}


def gpt2_inputs(batch: int, length: int, rank: int = 0) -> tuple[Arrays, Arrays]:
    draw, adapters = _Draws(), {}
    weights = {
        "words": draw.normal(VOCABULARY, WIDTH),
        "places": draw.normal(1024, WIDTH),
        **draw.norm("last", WIDTH),
    }
    for k in range(LAYERS):
        weights |= draw.norm(f"{k}.first", WIDTH) | draw.norm(f"{k}.second", WIDTH)
        for name, inputs, outputs in (("qkv", 1, 3), ("out", 1, 1), ("wide", 1, 4), ("narrow", 4, 1)):
            weights[f"{k}.{name}.w"] = draw.normal(inputs * WIDTH, outputs * WIDTH)
            weights[f"{k}.{name}.b"] = draw.normal(outputs * WIDTH)
        adapters |= {f"{k}.qkv.down": draw.normal(WIDTH, rank), f"{k}.qkv.up": draw.normal(rank, 3 * WIDTH)}
    tokens, labels = draw.generator.integers(0, VOCABULARY, (2, batch, length))
    data = {"tokens": tokens, "labels": labels.ravel()}
    return (adapters, weights | data) if rank else (weights, data)


def gpt2(m: Any, trained: Arrays, given: Arrays) -> Any:
    p, (batch, length) = given | trained, given["tokens"].shape
    norm = lambda name, x: m.layer_norm(x, (WIDTH,), p[f"{name}.w"], p[f"{name}.b"])

    def dense(name: str, x: Any) -> Any:
        y = x @ p[f"{name}.w"] + p[f"{name}.b"]
        return y + x @ p[f"{name}.down"] @ p[f"{name}.up"] if f"{name}.up" in p else y

    x = (m.embedding(p["tokens"], p["words"]) + p["places"][:length]).reshape(-1, WIDTH)
    for k in range(LAYERS):
        qkv = dense(f"{k}.qkv", norm(f"{k}.first", x)).reshape(batch, length, 3, HEADS, -1)
        seen = m.scaled_dot_product_attention(
            *(qkv[:, :, i].swapaxes(1, 2) for i in range(3)), is_causal=True
        )
        x = x + dense(f"{k}.out", seen.swapaxes(1, 2).reshape(-1, WIDTH))
        x = x + dense(f"{k}.narrow", m.gelu(dense(f"{k}.wide", norm(f"{k}.second", x)), approximate="tanh"))
    return m.cross_entropy(norm("last", x) @ p["words"].T, p["labels"])


def resnet_inputs() -> tuple[Arrays, Arrays]:
    draw, before = _Draws(), 64
    conv = lambda name, o, c, n: {
        name: draw.normal(o, c, n, n, scale=(2 / (c * n * n)) ** 0.5),
        **draw.norm(name, o),
    }
    weights = conv("stem", 64, 3, 7) | {"head.w": draw.normal(512, 1000), "head.b": draw.normal(1000)}
    for k, (channels, stride) in enumerate(STAGES):
        weights |= conv(f"{k}.a", channels, before, 3) | conv(f"{k}.b", channels, channels, 3)
        weights |= conv(f"{k}.skip", channels, before, 1) if stride > 1 else {}
        before = channels
    return weights, {"images": draw.normal(8, 3, 112, 112, scale=1), "labels": np.arange(8)}


def resnet(m: Any, p: Arrays, given: Arrays) -> Any:
    def conv(name: str, x: Any, stride: int) -> Any:
        y = m.conv2d(x, p[name], None, stride, p[name].shape[-1] // 2)
        return m.batch_norm(y, p[f"{name}.w"], p[f"{name}.b"])

    x = m.max_pool2d(m.relu(conv("stem", given["images"], 2)), 3, 2, 1)
    for k, (_, stride) in enumerate(STAGES):
        y = conv(f"{k}.b", m.relu(conv(f"{k}.a", x, stride)), 1)
        x = m.relu(y + (conv(f"{k}.skip", x, stride) if stride > 1 else x))
    return m.cross_entropy(x.mean((2, 3)) @ p["head.w"] + p["head.b"], given["labels"])


def lstm_inputs() -> tuple[Arrays, Arrays]:
    draw = _Draws()
    weights = {name: draw.normal(1024, 256, scale=0.05) for name in ("w_ih", "w_hh")}
    weights |= {name: draw.normal(1024) for name in ("b_ih", "b_hh")}
    return weights, {name: draw.normal(64, 32, 256, scale=1) for name in ("x", "y")}


def lstm(m: Any, p: Arrays, given: Arrays) -> Any:
    return ((m.lstm(given["x"], p["w_ih"], p["w_hh"], p["b_ih"], p["b_hh"]) - given["y"]) ** 2).mean()


def table_inputs() -> tuple[Arrays, Arrays]:
    draw = _Draws()
    data = {"pairs": draw.generator.integers(0, 10**6, (2, 1024)), "ratings": draw.normal(1024, scale=1)}
    return {"table": draw.normal(10**6, 64, scale=0.1)}, data


def table(m: Any, p: Arrays, given: Arrays) -> Any:
    rows = m.sparse_embedding(given["pairs"], p["table"])
    return (((rows[0] * rows[1]).sum(-1) - given["ratings"]) ** 2).mean()


def top_inputs() -> tuple[Arrays, Arrays]:
    return {"scores": _Draws().normal(64, VOCABULARY, scale=1)}, {}


def top(m: Any, p: Arrays, given: Arrays) -> Any:
    return (m.top(p["scores"], 50) ** 2).mean()


MODELS = {
    "gpt2": Model(gpt2, functools.partial(gpt2_inputs, 4, 64), "adamw", 1.3),
    "gpt2_lora": Model(gpt2, functools.partial(gpt2_inputs, 4, 64, 8), "adamw", 1.2),
    "gpt2_1024": Model(gpt2, functools.partial(gpt2_inputs, 1, 1024), "adamw", 1.3),
    "resnet18": Model(resnet, resnet_inputs, "sgd", 1.5),
    "lstm": Model(lstm, lstm_inputs, "adamw", 1.3),
    "table": Model(table, table_inputs, "sparse adam", 2),
    "top_k": Model(top, top_inputs, None, 1),
    "gpt2_lora_bfloat16": Model(gpt2, functools.partial(gpt2_inputs, 4, 64, 8), "adamw", 1.2, True),
    "resnet18_bfloat16": Model(resnet, resnet_inputs, "sgd", 1, True),
}

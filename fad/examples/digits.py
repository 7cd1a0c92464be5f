"""Trains a small net on scikit-learn's handwritten digits, with gradients accumulated over micro-batches."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import fad
from fad.examples.options import at_least

Params = dict[str, Any]

HIDDEN = 128
MICRO_BATCH = 16
BATCH = 4 * MICRO_BATCH


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 images of 8x8 pixels from 0 to 1, and their labels. They ship with scikit-learn."""
    try:
        from sklearn import datasets
    except ImportError:
        sys.exit(
            "This example reads its digits from scikit-learn, which is missing: pip install scikit-learn"
        )
    pixels, labels = datasets.load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels


def initial_parameters(rng: np.random.Generator) -> Params:
    def layer(inputs: int, outputs: int) -> Params:
        weights = rng.standard_normal((inputs, outputs), np.float32) * math.sqrt(2 / inputs)
        return {"w": weights, "b": np.zeros(outputs, np.float32)}

    return {"hidden": layer(64, HIDDEN), "output": layer(HIDDEN, 10)}


def logits(params: Params, images: np.ndarray) -> np.ndarray:
    hidden = np.maximum(images @ params["hidden"]["w"] + params["hidden"]["b"], 0)
    return hidden @ params["output"]["w"] + params["output"]["b"]


def loss(params: Params, images: np.ndarray, labels: np.ndarray) -> Any:
    return fad.nn.cross_entropy(logits(params, images), labels)


def pieces(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def train(
    images: np.ndarray, labels: np.ndarray, epochs: int, rng: np.random.Generator, device: str = "cpu"
) -> Params:
    params = fad.to_device(initial_parameters(rng), device)
    opt = fad.optim.adamw(fad.optim.cosine(1e-2, steps=epochs * math.ceil(len(images) / BATCH)))
    state, buf = opt.init(params), fad.GradBuffer.like(params, reduction="mean")
    backward = fad.backward(loss, donate=True)

    for epoch in range(1, epochs + 1):
        started, total = time.perf_counter(), 0.0
        order = rng.permutation(len(images))
        xs, ys = fad.to_device((images[order], labels[order]), device)
        for x, y in zip(pieces(xs, BATCH), pieces(ys, BATCH), strict=True):
            # Weighted by their sizes, the micro-batches give the batch's mean gradient even if one is short.
            for micro in zip(pieces(x, MICRO_BATCH), pieces(y, MICRO_BATCH), strict=True):
                value, buf = backward(buf, params, *micro, weight=len(micro[0]))
                total += float(value) * len(micro[0])
            params, state, buf = opt.step(params, state, buf)
        milliseconds = 1000 * (time.perf_counter() - started)
        print(
            f"epoch {epoch:2}/{epochs}   loss {total / len(images):.4f}   {milliseconds:6.1f} ms", flush=True
        )
    return fad.to_host(params)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fad.examples.digits", description=__doc__)
    add = parser.add_argument
    add("--epochs", type=at_least(1), default=30, help="passes over the training images (default 30)")
    add("--seed", type=at_least(0), default=0, help="for the split, the weights and the order (default 0)")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    options = parser.parse_args(arguments)

    images, labels = load_digits()
    rng = np.random.default_rng(options.seed)
    held_out, training = np.split(rng.permutation(len(images)), [len(images) // 5])
    print(
        f"Training on {len(training)} digits and holding out {len(held_out)}. The first epoch compiles.",
        flush=True,
    )
    try:
        params = train(images[training], labels[training], options.epochs, rng, options.device)
    except fad.FadError as error:
        sys.exit(str(error))
    predictions = np.argmax(logits(params, images[held_out]), axis=1)
    print(f"held-out accuracy: {np.mean(predictions == labels[held_out]):.2%}")


if __name__ == "__main__":
    main()

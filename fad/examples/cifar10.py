"""Trains a LeNet on CIFAR-10. Under mpiexec, the ranks share each batch."""

from __future__ import annotations

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numba
import numpy as np

import fad
from fad import distributed, nn
from fad.examples.cifar10_data import CLASSES, DataError, Images, read
from fad.examples.options import at_least, output_file, plot_file

Params = dict[str, dict[str, Any]]

REPORT_IMAGES = 2500  # about this many images lie between two reports, and two checkpoints
TEST_BATCH = 250


def initial_parameters(key: np.ndarray) -> Params:
    keys = fad.random.split(key, 5)
    return {
        "conv1": nn.init.conv2d(keys[0], 3, 6, 5),
        "conv2": nn.init.conv2d(keys[1], 6, 16, 5),
        "dense1": nn.init.linear(keys[2], 16 * 5 * 5, 120),
        "dense2": nn.init.linear(keys[3], 120, 84),
        "output": nn.init.linear(keys[4], 84, CLASSES),
    }


def logits(params: Params, pixels: np.ndarray) -> np.ndarray:
    x = pixels.astype(np.float32) / 127.5 - 1
    x = nn.max_pool2d(nn.relu(nn.conv2d(x, **params["conv1"])), 2)
    x = nn.max_pool2d(nn.relu(nn.conv2d(x, **params["conv2"])), 2)
    x = nn.relu(nn.linear(x.reshape(len(x), -1), **params["dense1"]))
    x = nn.relu(nn.linear(x, **params["dense2"]))
    return nn.linear(x, **params["output"])


def loss(params: Params, pixels: np.ndarray, labels: np.ndarray) -> Any:
    return nn.cross_entropy(logits(params, pixels), labels)


opt = fad.optim.sgd(0.001, momentum=0.9)
backward = fad.backward(loss, donate=True)


@fad.jit(donate_argnums=(0, 1, 2))
def update(params: Params, state: Any, buf: fad.GradBuffer) -> Any:
    return opt.step(params, state, buf)


@fad.jit
def count_correct(params: Params, pixels: np.ndarray, labels: np.ndarray) -> Any:
    return np.sum(np.argmax(logits(params, pixels), axis=1) == labels)


@dataclass
class Run:
    """What a checkpoint holds. The order of the images follows from the seed and the epoch."""

    settings: dict[str, int]
    params: Params
    state: Any
    seen: int  # images, over all epochs
    history: Any  # a row for each report: epochs done, and the mean loss since the report before


def say(text: str) -> None:
    if distributed.rank() == 0:
        print(text, flush=True)


def pieces(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def own_share(rows: Any) -> Any:
    return rows[distributed.rank() :: distributed.size()]


def batches_of(data: Images, batches: Sequence[np.ndarray], params: Params) -> Iterator[tuple[Any, Any]]:
    """The pixels and labels of each batch. If the parameters are on a GPU, all go there in one copy."""
    rows, device = np.concatenate([*batches, np.arange(0)]), fad.tree.leaves(params)[0].device
    pixels, labels = data.pixels[rows], data.labels[rows]
    if device != "cpu":
        pixels, labels = fad.to_device((pixels, labels), device)
    for start, stop in itertools.pairwise(itertools.accumulate(map(len, batches), initial=0)):
        yield pixels[start:stop], labels[start:stop]


def sum_over_ranks(number: float) -> float:
    return sum(distributed.broadcast(number, root) for root in range(distributed.size()))


def started_run(options: argparse.Namespace, images: int) -> Run:
    """The checkpoint's run if there is one, or else a new one."""
    settings = {
        "--seed": options.seed,
        "--batch-size": options.batch_size,
        "--accumulate": options.accumulate,
    }
    settings["training images"] = images
    params = initial_parameters(fad.random.fold_in(fad.random.key(options.seed), 0))
    run = Run(settings, params, opt.init(params), 0, None)
    if options.checkpoint is None or not options.checkpoint.exists():
        run.history = np.zeros((0, 2))
        return run
    run = fad.load(options.checkpoint, like=run)
    for name, wanted in settings.items():
        if run.settings[name] != wanted:
            sys.exit(
                f"{options.checkpoint} is from a run with {name} {run.settings[name]}, not {wanted}.\n"
                "Resume with the same settings and data, or name another checkpoint file."
            )
    say(f"Resuming from {options.checkpoint} after {run.seen / images:.2f} epochs.")
    return run


def train_on(run: Run, data: Images, rows: np.ndarray, batch_size: int, accumulate: int) -> float:
    """Steps through these images, and gives their mean loss."""
    buf, total = fad.GradBuffer.like(run.params, reduction="mean"), 0.0
    is_shared = distributed.size() > 1
    shares = [own_share(batch) for batch in pieces(rows, batch_size)]
    batches = batches_of(data, shares, run.params)
    for _ in range(0, len(shares), accumulate):
        for pixels, labels in itertools.islice(batches, accumulate):
            # Weighted by their sizes, uneven batches and shares still give the window's mean gradient.
            if len(labels):
                value, buf = backward(buf, run.params, pixels, labels, weight=len(labels))
                total += float(value) * len(labels)
        run.params, run.state, buf = update(
            run.params, run.state, distributed.allreduce(buf) if is_shared else buf
        )
    return sum_over_ranks(total) / len(rows)


def train(run: Run, data: Images, options: argparse.Namespace) -> None:
    images, window = len(data.labels), options.batch_size * options.accumulate
    while run.seen < options.epochs * images:
        epoch, done = divmod(run.seen, images)
        order = fad.random.permutation(fad.random.fold_in(fad.random.key(options.seed), epoch + 1), images)
        for rows in pieces(order[done:], window * math.ceil(REPORT_IMAGES / window)):
            started = time.perf_counter()
            mean_loss = train_on(run, data, rows, options.batch_size, options.accumulate)
            rate = len(rows) / (time.perf_counter() - started)
            run.seen += len(rows)
            run.history = np.vstack([run.history, [run.seen / images, mean_loss]])
            if options.checkpoint and distributed.rank() == 0:
                fad.save(options.checkpoint, run)
            share = run.seen / images - epoch
            say(
                f"epoch {epoch + 1}/{options.epochs} {share:5.0%}   loss {mean_loss:.4f}   {rate:7,.0f} images/s"
            )


def accuracy(params: Params, data: Images) -> float:
    batches = own_share(pieces(np.arange(len(data.labels)), TEST_BATCH))
    correct = sum(int(count_correct(params, *batch)) for batch in batches_of(data, batches, params))
    return sum_over_ranks(correct) / len(data.labels)


def plot(history: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xlabel": "epoch", "ylabel": "training loss", "title": "LeNet on CIFAR-10"}
    )
    axes.plot(*history.T, marker=".")
    figure.savefig(path)
    say(f"Plotted the loss in {path}.")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fad.examples.cifar10", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="holds CIFAR-10's binary files")
    add("--epochs", type=at_least(1), default=4, help="passes over the training images (default 4)")
    add("--batch-size", type=at_least(1), default=4, help="images in a batch, over all ranks (default 4)")
    add("--accumulate", type=at_least(1), default=1, help="batches in an optimiser step (default 1)")
    add("--seed", type=at_least(0), default=0, help="for the weights and the order (default 0)")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--checkpoint", type=output_file, metavar="FILE", help="saved as it goes, and resumed if it exists")
    add("--plot", type=plot_file, metavar="FILE", help="draws the loss in a .png, .svg or .pdf file")
    options = parser.parse_args(arguments)
    if options.batch_size * options.accumulate >= 2**63:
        parser.error("--batch-size times --accumulate is too large")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    ranks, threads = distributed.size(), numba.get_num_threads()
    if "NUMBA_NUM_THREADS" not in os.environ:  # ranks on one machine share its cores
        numba.set_num_threads(max(threads // ranks, 1))
    try:
        training, test = read(options.folder)
        say(f"Training on {len(training.labels):,} images with {ranks} rank(s). The first steps compile.")
        run = distributed.broadcast(
            started_run(options, len(training.labels)) if distributed.rank() == 0 else None
        )
        run.params, run.state = fad.to_device((run.params, run.state), options.device)
        train(run, training, options)
        if options.plot and distributed.rank() == 0:
            plot(run.history, options.plot)
        say(f"test accuracy: {accuracy(run.params, test):.2%}")
    except (DataError, fad.FadError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(
            "Interrupted." + (" The same command resumes from the checkpoint." if options.checkpoint else "")
        )
    finally:
        numba.set_num_threads(threads)


if __name__ == "__main__":
    main()

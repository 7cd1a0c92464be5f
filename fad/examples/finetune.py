"""Fine-tunes a GPT-2 model on a text file, with LoRA or in all of its weights."""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import itertools
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import fad
from fad import nn, random
from fad.examples import gpt2
from fad.examples.gpt2 import Config, ModelError, Weights
from fad.examples.options import at_least, output_file, positive

PADDING = -100  # the label that cross_entropy leaves out
MAX_NORM = 1.0
TOP_K = 40
_RECIPE = "lora", "lr", "batch_size", "accumulate", "max_length", "seed"  # what a resumed run must share


class TextError(Exception):
    """The text cannot be trained on."""


def loss(trained: Weights, frozen: Weights, config: Config, tokens: Any, labels: Any) -> Any:
    return nn.cross_entropy(gpt2.logits(frozen | trained, config, tokens), labels, axis=-1)


backward = fad.backward(loss, donate=True)


def optimiser(lr: float) -> fad.optim.Optimiser:
    is_plain = lambda name: name.endswith(".bias") or "ln_" in name
    return fad.optim.adamw(lr, weight_decay=lambda path: 0 if is_plain(path[0]) else 0.01)


@fad.jit(donate_argnums=(1, 2, 3))
def update(opt: fad.optim.Optimiser, trained: Weights, state: Any, buf: fad.GradBuffer) -> Any:
    return opt.step(trained, state, buf.clip(MAX_NORM))


@fad.jit
def next_token(weights: Weights, config: Config, tokens: Any, place: Any, key: Any) -> Any:
    scores = nn.linear(gpt2.features(weights, config, tokens[None])[0, place], weights["wte.weight"])
    count = min(TOP_K, len(scores))
    best = np.argpartition(scores, -count)[-count:]
    return best[random.categorical(key, scores[best])]


def sample(weights: Weights, config: Config, prompt: Sequence[int], count: int, key: np.ndarray) -> list[int]:
    """The prompt and up to `count` more tokens. Attention is causal, so one length serves all steps."""
    tokens = np.array([config.end, *prompt, *[config.end] * count])
    for place in range(len(prompt), len(tokens) - 1):
        tokens[place + 1] = next_token(weights, config, tokens, place, random.fold_in(key, place))
        if tokens[place + 1] == config.end:
            return tokens[1 : place + 1].tolist()
    return tokens[1:].tolist()


# ---- The text


def read_paragraphs(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise TextError(
            f"{path} is not UTF-8 text, from byte {error.start:,} on. Save it as UTF-8."
        ) from None
    paragraphs = [stripped for part in re.split(r"\n\s*\n", text) if (stripped := part.strip())]
    if not paragraphs:
        raise TextError(f"{path} is empty, so there is nothing to train on.")
    return paragraphs


def cut(paragraphs: Sequence[Sequence[int]], end: int, length: int) -> list[np.ndarray]:
    """Examples of up to `length` predictions. Neighbours share a token, so that every one is predicted once."""
    framed = (np.array([end, *tokens, end]) for tokens in paragraphs)
    return [
        tokens[start : start + length + 1] for tokens in framed for start in range(0, len(tokens) - 1, length)
    ]


def padded(examples: Sequence[np.ndarray], most: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, and the label that follows each. Lengths go up in powers of two, so that few are compiled."""
    length = min(max(2 ** math.ceil(math.log2(max(map(len, examples)) - 1)), 16), most)
    tokens, labels = np.zeros((len(examples), length), int), np.full((len(examples), length), PADDING)
    for row, example in enumerate(examples):
        tokens[row, : len(example) - 1], labels[row, : len(example) - 1] = example[:-1], example[1:]
    return tokens, labels


def batches(
    examples: Sequence[np.ndarray], options: argparse.Namespace, step: int
) -> Iterator[tuple[Any, Any]]:
    """The batches from a step on, without end. Their order follows from the seed."""
    first, skipped = divmod(step * options.accumulate * options.batch_size, len(examples))
    key = random.fold_in(random.key(options.seed), 0)
    epochs = (
        random.permutation(random.fold_in(key, epoch), len(examples)) for epoch in itertools.count(first)
    )
    order = itertools.islice(itertools.chain.from_iterable(epochs), skipped, None)
    while True:
        yield padded([examples[k] for k in itertools.islice(order, options.batch_size)], options.max_length)


# ---- Training


@dataclass
class Run:
    """What a checkpoint holds."""

    settings: dict[str, Any]
    trained: Weights
    state: Any
    losses: Any  # of each step so far


def started_run(
    options: argparse.Namespace, weights: Weights, config: Config, examples: Sequence[np.ndarray]
) -> Run:
    """The checkpoint's run if there is one, or else a new one."""
    digest = lambda arrays: hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:12]
    settings = {f"--{name.replace('_', '-')}": getattr(options, name) for name in _RECIPE}
    settings |= {
        "the model": digest(x.ravel()[:1000] for x in weights.values()),
        "the text": digest(examples),
    }
    if options.checkpoint and options.checkpoint.exists():
        saved = fad.load(options.checkpoint, Run(dict.fromkeys(settings), None, None, None))  # type: ignore[arg-type]
        for name, wanted in settings.items():
            if saved.settings[name] != wanted:
                sys.exit(
                    f"{options.checkpoint} is from a run with {name} {saved.settings[name]}, not {wanted}.\n"
                    "Resume with the same settings, model and text, or name another checkpoint file."
                )
        print(f"Resuming from {options.checkpoint} after {len(saved.losses)} steps.")
        return saved
    key = random.fold_in(random.key(options.seed), 1)
    trained = gpt2.adapters(weights, config, options.lora, key) if options.lora else dict(weights)
    return Run(settings, trained, optimiser(options.lr).init(trained), np.zeros(0))


def train(
    run: Run, frozen: Weights, config: Config, examples: Sequence[np.ndarray], options: argparse.Namespace
) -> None:
    from tqdm import tqdm

    opt, buf, done = (
        optimiser(options.lr),
        fad.GradBuffer.like(run.trained, reduction="mean"),
        len(run.losses),
    )
    data = batches(examples, options, done)
    with tqdm(range(done, options.steps), initial=done, total=max(options.steps, done), unit="step") as bar:
        for step in bar:
            total = 0.0
            for tokens, labels in itertools.islice(data, options.accumulate):
                # Weighted by their tokens, batches of any length give the gradient of the mean over all tokens.
                count = np.sum(labels != PADDING)
                value, buf = backward(buf, run.trained, frozen, config, tokens, labels, weight=count)
                total += value * count
            if not math.isfinite(total):
                sys.exit(f"The loss is {total} at step {step + 1}. Start again with a lower --lr.")
            run.losses = np.append(run.losses, total / buf.weight)
            run.trained, run.state, buf = update(opt, run.trained, run.state, buf)
            bar.set_postfix(loss=f"{np.mean(run.losses[-10:]):.3f}", refresh=False)
            if options.checkpoint and (step + 1 == options.steps or (step + 1) % options.save_every == 0):
                fad.save(options.checkpoint, run)


def finetune(options: argparse.Namespace) -> Run:
    paragraphs = read_paragraphs(options.text)
    weights, config, tokenizer = gpt2.load(options.model)
    prompt, positions = (
        tokenizer.encode(options.prompt, add_special_tokens=False).ids,
        len(weights["wpe.weight"]),
    )
    if max(options.max_length, len(prompt) + options.sample + 1) > positions:
        sys.exit(
            f"{options.model} takes {positions} tokens at most: lower --max-length, --sample or the prompt's length."
        )
    encoded = tokenizer.encode_batch(paragraphs, add_special_tokens=False)
    examples = cut([paragraph.ids for paragraph in encoded], config.end, options.max_length)

    def show(title: str, weights: Weights) -> None:
        if options.sample:
            key = random.fold_in(random.key(options.seed), 2)
            print(
                f"{title}:\n{tokenizer.decode(sample(weights, config, prompt, options.sample, key))}\n",
                flush=True,
            )

    run = started_run(options, weights, config, examples)
    show("Before", weights)
    frozen = weights if options.lora else {}
    del weights
    print(
        f"Training {sum(x.size for x in run.trained.values()):,} weights on {sum(len(x) - 1 for x in examples):,} tokens. "
        "The first steps compile.",
        flush=True,
    )
    train(run, frozen, config, examples, options)
    show("After", frozen | run.trained)
    print(f"loss: {run.losses[0]:.4f} at the first step, {run.losses[-1]:.4f} at the last")
    return run


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fad.examples.finetune", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, metavar="TEXT_FILE", help="UTF-8, with blank lines between its paragraphs")
    add(
        "--model", default="distilbert/distilgpt2", help="a folder or a name on the hub (default %(default)s)"
    )
    add("--lora", type=at_least(0), default=8, metavar="RANK", help="0 trains all weights (default 8)")
    add(
        "--steps",
        type=at_least(1),
        default=100,
        help="of the optimiser, a resumed run's included (default 100)",
    )
    add("--lr", type=positive, help="the learning rate (default 1e-3 with LoRA, and 5e-5 without)")
    add("--batch-size", type=at_least(1), default=2, help="paragraphs in a batch (default 2)")
    add("--accumulate", type=at_least(1), default=2, help="batches in a step (default 2)")
    add(
        "--max-length",
        type=at_least(1),
        default=64,
        help="tokens, after which a paragraph is cut (default 64)",
    )
    add("--seed", type=at_least(0), default=0, help="for the order, the adapters and the samples (default 0)")
    add("--checkpoint", type=output_file, metavar="FILE", help="saved as it goes, and resumed if it exists")
    add("--save-every", type=at_least(1), default=20, metavar="STEPS", help="(default 20)")
    add("--prompt", default="", help="how the samples start")
    add("--sample", type=at_least(0), default=40, metavar="TOKENS", help="in each sample (default 40)")
    options = parser.parse_args(arguments)
    options.lr = options.lr or (1e-3 if options.lora else 5e-5)
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if missing := [
        name for name in ("huggingface_hub", "tokenizers", "tqdm") if not importlib.util.find_spec(name)
    ]:
        sys.exit(
            f'This example needs {" and ".join(missing)}. In fad\'s folder, run: pip install ".[finetune]"'
        )
    try:
        finetune(options)
    except (TextError, ModelError, fad.FadError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(
            "Interrupted." + (" The same command resumes from the checkpoint." if options.checkpoint else "")
        )


if __name__ == "__main__":
    main()

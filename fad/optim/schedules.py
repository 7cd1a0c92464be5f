"""Learning rates as functions of the step number. None branches on it, so one program serves every step."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import capture, tree
from fad.errors import ArgumentError

Schedule = Callable[[Any], Any]


def in_range(name: str, value: Any, below: float = np.inf) -> Any:
    """A hyperparameter as a Python float, which never widens the arrays that it meets."""
    if not (tree.is_numeric(value) and np.size(value) == 1 and np.isrealobj(value) and 0 <= value < below):
        bound = f" and below {below}" if below < np.inf else ""
        raise ArgumentError(f"{name} must be a finite number of 0 or more{bound}, not {value!r}.")
    return value.item() * 1.0 if hasattr(value, "item") else float(value)


def checked_rate(lr: float | Schedule) -> float | Schedule:
    if isinstance(lr, dict | list | tuple) or getattr(lr, "size", 1) > 1:
        raise ArgumentError(
            f"an optimiser takes the learning rate first, not {tree.describe(lr)}.",
            "The parameters go to its init.",
        )
    return lr if callable(lr) else in_range("lr, unless it is a function of the step number,", lr)


def _count(name: str, value: Any, least: int) -> int:
    try:
        if (count := operator.index(value)) >= least:
            return count
    except TypeError:
        pass
    raise ArgumentError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def _number(rate: Any) -> Any:
    """One rate as a Python float, for the same reason. An array of steps gives an array."""
    return rate if np.ndim(rate) else rate.item()


@dataclass(frozen=True)
class _Warmup:
    lr: float | Schedule
    steps: int

    def __call__(self, step: Any) -> Any:
        later = _number(np.maximum(step - self.steps, 0))
        rate = capture.call(self.lr, later) if callable(self.lr) else self.lr
        return _number(rate * np.minimum((step + 1) / max(self.steps, 1), 1.0))


def warmup(lr: float | Schedule, steps: int) -> Schedule:
    """Rises in `steps` equal increments to `lr`. If that is a schedule, it then starts from its own step 0."""
    return _Warmup(checked_rate(lr), _count("steps", steps, 0))


@dataclass(frozen=True)
class _Cosine:
    lr: float
    steps: int
    final: float

    def __call__(self, step: Any) -> Any:
        angle = np.pi * np.minimum(step / self.steps, 1.0)
        return _number(self.final + (self.lr - self.final) * (1 + np.cos(angle)) / 2)


def cosine(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """Falls along half a cosine from `lr` at step 0 to `final` at step `steps`, and stays there."""
    return _Cosine(in_range("lr", lr), _count("steps", steps, 1), in_range("final", final))


@dataclass(frozen=True)
class _StepDecay:
    lr: float
    steps: int | tuple[int, ...]
    gamma: float

    def __call__(self, step: Any) -> Any:
        drops: Any
        if isinstance(self.steps, tuple):
            drops = sum(np.where(step >= milestone, 1, 0) for milestone in self.steps)
        else:
            drops = step // self.steps
        return _number(self.lr * np.power(self.gamma, drops))


def step_decay(lr: float, steps: int | Sequence[int], gamma: float = 0.1) -> Schedule:
    """Multiplies `lr` by `gamma` every `steps` steps or, given a sequence, at each of those steps."""
    if isinstance(steps, Sequence | np.ndarray):
        when: int | tuple[int, ...] = tuple(_count("each of steps", milestone, 0) for milestone in steps)
    else:
        when = _count("steps", steps, 1)
    return _StepDecay(in_range("lr", lr), when, in_range("gamma", gamma))

"""The arithmetic of each optimiser."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fad.errors import ArgumentError
from fad.optim.optimiser import Optimiser, Rule
from fad.optim.schedules import in_range

NAMES = (  # that a file may record
    *(f"{kind}{more}" for kind in ("sgd", "rmsprop", "centered rmsprop") for more in ("", " with momentum")),
    "adam",
    "adam with amsgrad",
)


@dataclass(frozen=True)
class _Sgd(Rule):
    momentum: float
    nesterov: bool

    @property
    def moments(self) -> int:
        return 1 if self.momentum else 0

    @property
    def name(self) -> str:
        return "sgd" + " with momentum" * bool(self.momentum)

    def apply(
        self, p: Any, g: Any, moments: Sequence[Any], lr: Any, decay: float, *factors: Any
    ) -> tuple[Any, Sequence[Any]]:
        g = g + decay * p if decay else g
        if not self.momentum:
            return p - lr * g, ()
        velocity = self.momentum * moments[0] + g
        return p - lr * (g + self.momentum * velocity if self.nesterov else velocity), (velocity,)


def sgd(lr: Any = 1e-3, *, momentum: float = 0, nesterov: bool = False, weight_decay: Any = 0) -> Optimiser:
    """Stochastic gradient descent.

    In every optimiser, `lr` is a number, a function of the step number from 0, or a prefix tree of those.
    `weight_decay` is a number, a prefix tree of them, or a function of a leaf's path.
    """
    if nesterov and not momentum:
        raise ArgumentError("nesterov needs a momentum above 0.")
    return Optimiser(_Sgd(in_range("momentum", momentum), bool(nesterov)), lr, weight_decay)


@dataclass(frozen=True)
class _Adam(Rule):
    betas: tuple[float, float]
    eps: float
    amsgrad: bool
    decoupled: bool
    corrects_eps: bool = False  # torch's SparseAdam adds eps before it corrects the bias

    @property
    def moments(self) -> int:
        return 3 if self.amsgrad else 2

    @property
    def name(self) -> str:
        return "adam" + " with amsgrad" * self.amsgrad

    @property
    def for_rows(self) -> Rule:
        return replace(self, corrects_eps=True)

    def factors(self, steps: Any) -> Sequence[Any]:
        return 1 / (1 - self.betas[0] ** steps), 1 / np.sqrt(1 - self.betas[1] ** steps)

    def apply(
        self, p: Any, g: Any, moments: Sequence[Any], lr: Any, decay: float, *factors: Any
    ) -> tuple[Any, Sequence[Any]]:
        first, second = self.betas
        if decay and self.decoupled:
            p = p * (1 - lr * decay)
        elif decay:
            g = g + decay * p
        mean = first * moments[0] + (1 - first) * g
        square = second * moments[1] + (1 - second) * (g * g)
        kept = (mean, square, np.maximum(moments[2], square)) if self.amsgrad else (mean, square)
        eps = self.eps * factors[1] if self.corrects_eps else self.eps
        return p - (lr * factors[0]) * (mean / (np.sqrt(kept[-1]) * factors[1] + eps)), kept


def _adam(betas: Any, eps: float, amsgrad: bool, decoupled: bool) -> _Adam:
    if not isinstance(betas, tuple | list | np.ndarray) or len(betas) != 2:
        raise ArgumentError(f"betas must be two numbers, not {betas!r}.")
    first, second = (in_range("each of betas", beta, below=1) for beta in betas)
    return _Adam((first, second), in_range("eps", eps), bool(amsgrad), decoupled)


def adam(
    lr: Any = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Any = 0,
    amsgrad: bool = False,
) -> Optimiser:
    """Adam, with any weight decay added to the gradient."""
    return Optimiser(_adam(betas, eps, amsgrad, decoupled=False), lr, weight_decay)


def adamw(
    lr: Any = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Any = 1e-2,
    amsgrad: bool = False,
) -> Optimiser:
    """Adam, with weight decay that shrinks the parameters directly."""
    return Optimiser(_adam(betas, eps, amsgrad, decoupled=True), lr, weight_decay)


@dataclass(frozen=True)
class _RmsProp(Rule):
    alpha: float
    eps: float
    momentum: float
    centered: bool

    @property
    def moments(self) -> int:
        return 1 + self.centered + bool(self.momentum)

    @property
    def name(self) -> str:
        return "centered " * self.centered + "rmsprop" + " with momentum" * bool(self.momentum)

    def apply(
        self, p: Any, g: Any, moments: Sequence[Any], lr: Any, decay: float, *factors: Any
    ) -> tuple[Any, Sequence[Any]]:
        g = g + decay * p if decay else g
        variance = self.alpha * moments[0] + (1 - self.alpha) * (g * g)
        kept = [variance]
        if self.centered:
            mean = self.alpha * moments[1] + (1 - self.alpha) * g
            variance = variance - mean * mean
            kept.append(mean)
        direction = g / (np.sqrt(variance) + self.eps)
        if self.momentum:
            direction = self.momentum * moments[-1] + direction
            kept.append(direction)
        return p - lr * direction, kept


def rmsprop(
    lr: Any = 1e-2,
    *,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: Any = 0,
    momentum: float = 0,
    centered: bool = False,
) -> Optimiser:
    """RMSprop. With `centered` it divides by the gradient's deviation instead of its root mean square."""
    numbers = {"alpha": alpha, "eps": eps, "momentum": momentum}
    checked = {name: in_range(name, value) for name, value in numbers.items()}
    return Optimiser(_RmsProp(**checked, centered=bool(centered)), lr, weight_decay)

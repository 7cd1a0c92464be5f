"""Optimisers with the updates and defaults of torch.optim, as pure functions of an explicit state."""

from fad.optim.optimiser import Optimiser
from fad.optim.rules import adam, adamw, rmsprop, sgd
from fad.optim.schedules import cosine, step_decay, warmup
from fad.optim.state import State

__all__ = ["Optimiser", "State", "adam", "adamw", "cosine", "rmsprop", "sgd", "step_decay", "warmup"]

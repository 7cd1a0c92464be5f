"""Connectionist temporal classification: the likelihood of a sequence of labels, over all of its alignments."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad.api.loops import scan
from fad.api.rules import stop_gradient
from fad.errors import ArgumentError, IndexingError, ShapeError
from fad.nn.losses import reduced
from fad.nn.recurrent import checked_lengths
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import Array, array, check, converted, floats, integers, whole
from fad.tape import INDEX
from fad.trace.lifting import has_tracer, lift


def _log_sum(*terms: Array) -> Array:
    """log(sum(exp(terms))). Where all are -inf, so is the result, and its derivative is 0."""
    top = stop_gradient(np.max(np.stack(terms), axis=0))
    is_empty = top == -np.inf
    total = sum(np.exp(term - np.where(is_empty, 0, top)) for term in terms)
    return top + np.log(np.where(is_empty, 1, total))


def _rows(targets: Array, lengths: Any, batch: int, steps: int) -> tuple[Array, Array]:
    """The targets with a row for each sequence, and their lengths. No more labels than steps can be aligned."""
    if targets.ndim not in (1, 2) or (targets.ndim == 2 and len(targets) != batch):
        raise ShapeError(
            f"targets must have shape ({batch}, labels), or be joined in one vector, not {targets.shape}."
        )
    lengths = converted(checked_lengths(lengths, "target_lengths", batch, targets.shape[-1]), INDEX)
    if targets.ndim == 2:
        return targets[:, :steps], lengths
    total = np.sum(lengths)
    fault = lambda bad: ShapeError(
        f"target_lengths add up to {bad:.0f}, but there are {len(targets)} targets."
    )
    check(total == len(targets), total, fault)
    places = (np.cumsum(lengths) - lengths)[:, None] + np.arange(min(steps, len(targets)))
    targets = lift(targets) if has_tracer(places) else targets
    return targets[np.minimum(places, len(targets) - 1)], lengths


def _earlier(x: Array, by: int) -> Array:
    return np.pad(x, ((0, 0), (by, 0)), constant_values=-np.inf)[:, :-by]


def _log_likelihoods(log_probs: Array, labels: Array, frames: Array, lengths: Array, blank: int) -> Array:
    """The forward algorithm, over states that put a blank before, between and after the labels."""
    places = np.arange(2 * labels.shape[1] + 1)
    states = np.where(places % 2, np.pad(labels, ((0, 0), (0, 1)))[:, places // 2], blank)
    may_skip = (places % 2 == 1) & (states != np.roll(states, 2, axis=1))
    if has_tracer([log_probs, states, frames]):
        log_probs = lift(log_probs)
    emitted = np.take_along_axis(log_probs, states[None], axis=2)

    def step(alpha: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        scores, goes_on = row
        arriving = _log_sum(alpha, _earlier(alpha, 1), np.where(may_skip, _earlier(alpha, 2), -np.inf))
        return np.where(goes_on[:, None], arriving + scores, alpha), None

    start = np.broadcast_to(np.where(places == 0, 0, -np.inf), states.shape).astype(log_probs.dtype)
    alpha, _ = scan(step, start, (emitted, np.arange(len(log_probs))[:, None] < frames))
    ends = (np.max(np.where(places == 2 * lengths[:, None] - k, alpha, -np.inf), axis=1) for k in (0, 1))
    return _log_sum(*ends)


@in_single
def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """Minus the log-likelihood of `targets`, given `log_probs` of shape (time, batch, classes).

    The targets are padded rows, or joined in one vector. "mean" first divides each loss by its target's length.
    """
    (log_probs,), targets = floats({"log_probs": log_probs}), converted(integers(targets, "targets"), INDEX)
    if log_probs.ndim == 2:  # one sequence
        frames, lengths = (array(n, "a length").reshape(-1) for n in (input_lengths, target_lengths))
        one = log_probs[:, None], targets.reshape(1, targets.size), frames, lengths
        return ctc_loss(*one, blank, reduction, zero_infinity).reshape(())[()]
    if log_probs.ndim != 3:
        raise ShapeError(f"log_probs must have shape (time, batch, classes), not {log_probs.shape}.")
    (steps, batch, classes), blank = log_probs.shape, whole(blank, "blank")
    if not 0 <= blank < classes:
        raise ArgumentError(f"blank must be one of the {classes} classes, not {blank}.")
    frames = checked_lengths(input_lengths, "input_lengths", batch, steps)
    labels, lengths = _rows(targets, target_lengths, batch, steps)
    labels = np.where(np.arange(labels.shape[1]) < lengths[:, None], labels, blank)
    fault = lambda bad: IndexingError(f"label {bad:.0f} is out of range for {classes} classes.")
    check((labels >= 0) & (labels < classes), labels, fault)
    with np.errstate(all="ignore"):
        losses = -_log_likelihoods(log_probs, labels, frames, lengths, blank)
        if zero_infinity:
            losses = np.where(losses == np.inf, 0, losses)
        if reduction == "mean":
            losses = losses / converted(np.maximum(lengths, 1), losses.dtype)
        return reduced(losses, reduction, batch)

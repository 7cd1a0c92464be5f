"""One layer of torch's LSTM or GRU, over sequences of shape (time, batch, features)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad.api.loops import scan
from fad.errors import ArgumentError, ShapeError
from fad.nn.activations import sigmoid
from fad.nn.layers import check_shapes, linear
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import Array, check, floats, integers
from fad.trace.lifting import has_tracer, lift

# From the input's share of the gates, the state's share and the state, to the next state.
Cell = Callable[..., tuple[Array, ...]]


def checked_lengths(lengths: Any, name: str, batch: int, most: int) -> Array:
    """One integer from 0 to `most` for each sequence of a batch."""
    lengths = integers(lengths, name)
    check_shapes((batch,), "with one length for each sequence", **{name: lengths})
    fault = lambda bad: ArgumentError(f"{name} must be from 0 to {most}, not {bad:.0f}.")
    check((lengths >= 0) & (lengths <= most), lengths, fault)
    return lengths


def _check_layer(name: str, gates: int, x: Array, w_ih: Array, w_hh: Array, **biases: Array) -> None:
    if x.ndim != 3:
        raise ShapeError(
            f"{name} takes x of shape (time, batch, features), not {x.shape}.",
            "One sequence is passed as x[:, None].",
        )
    if w_hh.ndim != 2 or len(w_hh) != gates * w_hh.shape[1]:
        raise ShapeError(f"{name} takes w_hh of shape ({gates} * units, units), not {w_hh.shape}.")
    reason = f"for {w_hh.shape[1]} units and x of shape {x.shape}"
    check_shapes((len(w_hh), x.shape[2]), reason, w_ih=w_ih)
    check_shapes((len(w_hh),), reason, **biases)


def _run(
    name: str,
    gates: int,
    cell: Cell,
    state: dict[str, Array],
    lengths: Any,
    x: Array,
    weights: Sequence[Array],
) -> tuple[Array, tuple[Array, ...]]:
    required = {"x": x, "w_ih": weights[0], "w_hh": weights[1]}
    x, w_ih, w_hh, b_ih, b_hh, *start = floats(required, b_ih=weights[2], b_hh=weights[3], **state)
    _check_layer(name, gates, x, w_ih, w_hh, b_ih=b_ih, b_hh=b_hh)
    shape = x.shape[1], w_hh.shape[1]
    check_shapes(shape, "which is (batch, units),", **dict(zip(state, start, strict=True)))
    is_real = None
    if lengths is not None:
        lengths = checked_lengths(lengths, "lengths", x.shape[1], len(x))
        is_real = (np.arange(len(x))[:, None] < lengths)[..., None]
        x = np.where(is_real, x, 0)  # padding may hold anything

    def step(before: tuple[Array, ...], row: tuple[Array, Array]) -> tuple[tuple[Array, ...], Array]:
        given, goes_on = row
        recalled = before[0] @ w_hh.T
        after = cell(given, recalled if b_hh is None else recalled + b_hh, *before)
        if goes_on is None:
            return after, after[0]
        kept = tuple(np.where(goes_on, new, old) for new, old in zip(after, before, strict=True))
        return kept, np.where(goes_on, after[0], 0)

    first = [np.zeros(shape, x.dtype) if part is None else part for part in start]
    with np.errstate(all="ignore"):
        last, outputs = scan(
            step, tuple(map(lift, first) if has_tracer(x) else first), (linear(x, w_ih, b_ih), is_real)
        )
    return outputs, last


def _lstm_cell(given: Array, recalled: Array, h: Array, c: Array) -> tuple[Array, ...]:
    enter, forget, candidate, leave = np.split(given + recalled, 4, axis=1)
    c = sigmoid(forget) * c + sigmoid(enter) * np.tanh(candidate)
    return sigmoid(leave) * np.tanh(c), c


def _gru_cell(given: Array, recalled: Array, h: Array) -> tuple[Array, ...]:
    (reset_x, update_x, new_x), (reset_h, update_h, new_h) = (
        np.split(a, 3, axis=1) for a in (given, recalled)
    )
    candidate = np.tanh(new_x + sigmoid(reset_x + reset_h) * new_h)
    return (candidate + sigmoid(update_x + update_h) * (h - candidate),)


@in_single
def lstm(
    x: Array,
    state: tuple[Array, Array] | None,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array = None,
    b_hh: Array = None,
    *,
    lengths: Array = None,
) -> tuple[Array, tuple[Array, Array]]:
    """(outputs, (h, c)) of an LSTM, from the state (h, c) or from zeros. The gates are in torch's order: i, f, g, o.

    Past its length, a sequence's outputs are zeros and its state stays as it is.
    """
    if not (state is None or (isinstance(state, tuple | list) and len(state) == 2)):
        raise ArgumentError("an LSTM's state is a pair (h, c), or None for zeros.")
    h, c = state or (None, None)
    outputs, (h, c) = _run("lstm", 4, _lstm_cell, {"h": h, "c": c}, lengths, x, (w_ih, w_hh, b_ih, b_hh))
    return outputs, (h, c)


@in_single
def gru(
    x: Array,
    state: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array = None,
    b_hh: Array = None,
    *,
    lengths: Array = None,
) -> tuple[Array, Array]:
    """(outputs, h) of a GRU, from the state h or from zeros. The gates are in torch's order: r, z, n.

    Past its length, a sequence's outputs are zeros and its state stays as it is.
    """
    outputs, (h,) = _run("gru", 3, _gru_cell, {"state": state}, lengths, x, (w_ih, w_hh, b_ih, b_hh))
    return outputs, h

"""Checks what convolution and pooling have in common: windows that slide over the axes after (batch, channels)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fad.errors import ArgumentError, ShapeError
from fad.numpy.protocol.operands import Array, pair, sizes
from fad.ops.convolution import Slide

Sizes = int | Sequence[int]
AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}
STILL = Slide(1, 1)  # a sequence is an image of one row
_KINDS = {1: "sequence", 2: "image", 3: "volume"}
_LARGEST = 2**30  # routines number the places of a row, and the taps of a window, in 32 bits


def for_each_axis(value: Any, name: str, least: int, rank: int) -> tuple[int, ...]:
    """One int for all axes, or one for each."""
    if rank == 2:
        return pair(value, name, least)
    values = sizes(value, name, least)
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} must be an int, or one for each of ({AXES[rank]}), not {values}.")
    return values * (rank // len(values))


def check_input(x: Array, function: str, rank: int) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{function} takes {_KINDS[rank]}s of shape (batch, channels, {AXES[rank]}) or "
            f"(channels, {AXES[rank]}), not {x.shape}.",
            "Add the missing axes with x[:, None], or reshape x."
            if x.ndim <= rank
            else "Reshape x, or use fad.vmap.",
        )
    if 0 in x.shape[-rank:]:
        lacking = "rows or columns" if rank == 2 else "elements"
        raise ShapeError(f"{function} cannot take {_KINDS[rank]}s without {lacking}, as in shape {x.shape}.")


def check_fit(slides: Sequence[Slide], function: str) -> None:
    padded = [s.before + s.size + s.after for s in slides]
    spans = [(s.taps - 1) * s.dilation + 1 for s in slides]
    if any(s.count < 1 for s in slides):
        raise ShapeError(
            f"{function}'s window spans {'x'.join(map(str, spans))}, "
            f"but the {_KINDS[len(slides)]} is only {'x'.join(map(str, padded))} with its padding.",
            f"Use a smaller window or more padding, and check that x is (batch, channels, {AXES[len(slides)]}).",
        )
    if max(*padded, math.prod(s.taps for s in slides)) > _LARGEST:
        raise ShapeError(f"{function} takes padded sides and windows of at most {_LARGEST:,} elements.")


def slide(size: int, taps: int, stride: int, before: int, after: int, dilation: int = 1) -> Slide:
    """A stride past the end and a dilation of one tap mean nothing, so they are made small."""
    return Slide(size, taps, min(stride, before + size + after), before, after, dilation if taps > 1 else 1)

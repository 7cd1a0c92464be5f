"""Carries a tree from one step of a loop to the next, in plain Python and in a trace.

Either way a loop owns its carry: the body may update it in place or spend a buffer in it, and `init` stays as it was.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import tree
from fad.trace.agreement import check_plain
from fad.trace.copies import fresh
from fad.trace.spendable import Spendable
from fad.trace.trace import active_trace

CARRY_NAMES = "the initial carry", "the carry that the body returns"
CARRIED = "carried into a loop's next step"


def buffers_in(value: Any) -> list[Spendable]:
    return [node for node in tree.flatten(value, tree.is_sealed)[0] if isinstance(node, Spendable)]


def check_unspent(value: Any, use: str) -> Any:
    for buffer in buffers_in(value):
        buffer._check_unspent(use)
    return value


def with_own_marks(rebuilt: Any, others: Sequence[Spendable] = ()) -> Any:
    """Makes the buffers in a tree that has just been built independent. They may hold the values of `others`."""
    buffers = buffers_in(rebuilt)
    for buffer, other in zip(buffers, others or buffers, strict=True):
        buffer._detach(other._sparse)
        buffer._audited()
        if not active_trace():
            buffer._release()
    return rebuilt


class PlainCarry:
    """Its `value` shares no array with anything but the value before it."""

    def __init__(self, init: Any) -> None:
        self.value = with_own_marks(fresh(check_unspent(init, CARRIED)))
        self._leaves, self._structure = tree.flatten(self.value)

    def advance(self, returned: Any) -> None:
        leaves = check_plain(self._structure, self._leaves, check_unspent(returned, CARRIED), CARRY_NAMES)
        pairs = zip(leaves, self._leaves, strict=True)
        self._leaves = [x.copy() if isinstance(x, np.ndarray) and x is not was else x for x, was in pairs]
        self.value = with_own_marks(self._structure.unflatten(self._leaves))

"""Decides, from a function's earlier traces, which sizes the next one leaves to run time."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from fad.backends.cuda.array import DeviceArray
from fad.errors import Source
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import Extent, Size, capacity, reduced
from fad.trace.inputs import Inputs
from fad.trace.sizes.symbols import LEAST_CAPACITY, Policy, Sizes, next_capacity

_EXACT_LENGTHS = 2  # of one axis, compiled as they are
_NEAR = 4  # a length that differs by this factor from all others would share a program with none of them
_MOST_TRIES = 3  # to let an axis vary that the function then needs exactly


def may_vary(leaf: Any) -> bool:
    """Whether an argument is of a kind that can have a length at run time."""
    return type(leaf) in (np.ndarray, DeviceArray) and dtype_kind(leaf.dtype) in "biufc"


class ArgumentAxis(NamedTuple):
    argument: str
    ndim: int
    axis: int


class History:
    """One function's."""

    def __init__(self) -> None:
        self.lengths: dict[ArgumentAxis, set[int]] = {}
        self.failures: collections.Counter[ArgumentAxis] = collections.Counter()
        self.integers: dict[Source | None, set[tuple[int, ...]]] = {}  # by line, those that were made sizes
        self.fallbacks: list[Source | None] = []  # the lines that last kept an argument's length from varying
        self.traces, self.needs_real_lists = 0, False

    def learn(self, attempt: Attempt) -> None:
        self.traces += 1
        self.needs_real_lists |= attempt.needs_real_lists
        for axis, length in attempt.lengths.items():
            self.lengths.setdefault(axis, set()).add(length)
        self.failures.update(attempt.excluded)
        self.fallbacks = attempt.fallbacks if attempt.excluded else self.fallbacks
        for line, values in attempt.integers.items():
            if len(known := self.integers.setdefault(line, set())) < _EXACT_LENGTHS:
                known.add(tuple(values))


class Attempt:
    """The traces for one call. Each that fails leaves less to run time. Without a history, nothing is left."""

    def __init__(self, history: History | None) -> None:
        self.history = history
        self.lengths: dict[ArgumentAxis, int] = {}
        self.integers: dict[Source | None, list[int]] = {}
        self.excluded: set[ArgumentAxis] = set()
        self.fallbacks: list[Source | None] = []
        self.notes: list[str] = []
        self.needs_real_lists = False
        self._varying: dict[ArgumentAxis, Extent] = {}
        self._shared: dict[Any, Extent] = {}

    def begin(self) -> Policy:
        self._varying, self._shared = {}, {}
        if self.history is None:
            return Policy()
        lines = {line for line, seen in self.history.integers.items() if len(seen) >= _EXACT_LENGTHS}
        is_barred = self.needs_real_lists or self.history.needs_real_lists
        return Policy(True, lines, self.history.traces >= _EXACT_LENGTHS and not is_barred)

    def varying_axes(self, argument: str, array: np.ndarray) -> dict[int, Any]:
        """For each, a key that it shares with the axes that have always had its length."""
        found = {}
        for d, length in enumerate(array.shape) if self.history else ():
            assert self.history is not None
            self.lengths[axis := ArgumentAxis(argument, array.ndim, d)] = length
            others = self.history.lengths.get(axis, set()) - {length}
            is_barred = axis in self.excluded or self.history.failures[axis] >= _MOST_TRIES
            is_near = any(n < _NEAR * length and length < _NEAR * n for n in others)
            if len(others) >= _EXACT_LENGTHS and is_near and length > 1 and not is_barred:
                found[d] = length, frozenset(others)
        return found

    def bracket(self, length: int) -> tuple[int, int]:
        """The least and the greatest length that the program for this one serves."""
        high = next_capacity(length)
        return 2 if high == LEAST_CAPACITY else high // 2 + 1, high

    def shared(self, key: Any) -> Extent | None:
        return self._shared.get(key)

    def note(self, axis: ArgumentAxis, key: Any, size: Extent) -> None:
        self._varying[axis] = self._shared[key] = size

    def holds(self, inputs: Inputs) -> bool:
        """After a trace: whether all that was left to run time could stay so. If not, the next leaves less."""
        sizes = inputs.trace.sizes
        self.needs_real_lists |= inputs.trace.volatile is not None  # such a trace cannot be made again
        fixed = {axis for axis, size in self._varying.items() if type(reduced(size)) is not Size}
        self.fallbacks += [line for line in sizes.fallbacks if line not in self.fallbacks]
        if sizes.may_retry and inputs.is_ragged_written:
            return self.give_up(None)
        if fixed and sizes.may_retry:
            self.excluded |= fixed
            return False
        self.integers, self.notes = sizes.fixed_at, self._described()
        self._varying, self._shared = {}, {}  # they hold the trace
        return True

    def fail(self, sizes: Sizes, line: Source | None) -> None:
        """After an error, the next trace leaves less to run time."""
        if not sizes.has_lists:
            self.give_up(line)
            return
        self.fallbacks += [line] if line else []
        self.needs_real_lists = True

    def give_up(self, line: Source | None) -> bool:
        self.fallbacks += [line] if line else []
        self.excluded |= self._varying.keys()
        self.history = None
        return False

    def _described(self) -> list[str]:
        notes = [
            f"Axis {axis.axis} of {axis.argument} has its length at run time, up to {capacity(size):,}."
            for axis, size in self._varying.items()
        ]
        for line in self.fallbacks or (self.history.fallbacks if self.history else []):
            where = f", at\n{line.quoted()}" if line else "."
            notes.append(
                f"A length that may vary is needed exactly, so each value has a program of its own{where}"
            )
        return notes


class AnyLength(Attempt):
    """For a program that cannot be followed by another. It lets the first axes of some lengths vary, up to `most`."""

    def __init__(self, lengths: Collection[int], most: int) -> None:
        super().__init__(History())
        self._chosen, self.most = lengths, most

    def varying_axes(self, argument: str, array: np.ndarray) -> dict[int, Any]:
        is_barred = self.history is None or ArgumentAxis(argument, array.ndim, 0) in self.excluded
        return {0: len(array)} if array.ndim and len(array) in self._chosen and not is_barred else {}

    def bracket(self, length: int) -> tuple[int, int]:
        return 1, self.most

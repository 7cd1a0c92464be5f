"""Sets of columns, known by number, so that an array of sets is an array of integers that NumPy can move about."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fad.errors import UnsupportedError

MAX_MEMBERS = 2**27  # of all sets together


def _distinct(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys, kind="stable")  # they come in sorted runs
    return keys[np.append(True, keys[1:] != keys[:-1])[: keys.size]]


def _stored(array: np.ndarray, start: int, values: np.ndarray) -> np.ndarray:
    if start + values.size > array.size:
        array = np.concatenate([array[:start], np.empty(start + values.size, array.dtype)])
    array[start : start + values.size] = values
    return array


class Sets:
    """Set 0 is empty, and set j + 1 has column j alone."""

    def __init__(self, columns: int, most: int | None = None) -> None:
        self._most = most or MAX_MEMBERS
        self._width, self._count = max(columns, 1), columns + 1
        self._members, self._starts = np.arange(columns), np.append(0, np.arange(columns + 1))

    def sizes(self, sets: np.ndarray) -> np.ndarray:
        return self._starts[sets + 1] - self._starts[sets]

    def members(self, sets: np.ndarray) -> np.ndarray:
        """Of each set of a vector in turn, in increasing order."""
        sizes = self.sizes(sets)
        if self._starts[self._count] + sizes.sum() > self._most:
            raise UnsupportedError(
                f"this derivative is not sparse: finding its pattern takes more than {self._most:,} entries.",
                "Leave out sparse=True, or take products with it by fad.jvp or fad.hvp.",
            )
        return self._members[
            np.repeat(self._starts[sets] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        ]

    def grouped(self, groups: np.ndarray, sets: np.ndarray, count: int) -> np.ndarray:
        """For each of `count` groups, the union of the sets that are put in it."""
        is_filled = sets > 0
        groups, sets = np.divmod(_distinct(groups[is_filled] * self._count + sets[is_filled]), self._count)
        result = np.zeros(count, np.int64)
        result[groups] = sets
        is_mixed = np.bincount(groups, minlength=count) > 1
        if is_mixed.any():
            result[is_mixed] = self._joined(groups[is_mixed[groups]], sets[is_mixed[groups]], is_mixed)
        return result

    def _joined(self, groups: np.ndarray, sets: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        columns = self.members(sets)
        owners, columns = np.divmod(
            _distinct(np.repeat(groups, self.sizes(sets)) * self._width + columns), self._width
        )
        end, first = self._starts[self._count], self._count
        ends = end + np.cumsum(np.bincount(owners, minlength=wanted.size)[wanted])
        self._members, self._starts = (
            _stored(self._members, end, columns),
            _stored(self._starts, first + 1, ends),
        )
        self._count += ends.size
        return np.arange(first, self._count)

    def union(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Element by element."""
        result, differ = np.array(np.maximum(a, b)), (a != b) & (np.minimum(a, b) > 0)
        if differ.any():
            sides = [np.broadcast_to(x, result.shape)[differ] for x in (a, b)]
            places = np.arange(sides[0].size)
            result[differ] = self._joined(np.append(places, places), np.append(*sides), places >= 0)
        return result

    def reduced(self, sets: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """The union along some axes, which are kept with length 1."""
        shape = [1 if d in axes else n for d, n in enumerate(sets.shape)]
        groups = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), sets.shape)
        return self.grouped(groups.ravel(), sets.ravel(), math.prod(shape)).reshape(shape)

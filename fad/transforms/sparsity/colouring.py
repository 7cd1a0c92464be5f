"""Greedy colourings of a pattern. All columns of one colour are found in one sweep.

A set of colours is an int with one bit for each.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def _lowest_free(taken: int) -> int:
    return ~taken & (taken + 1)


def _numbers(bits: list[int]) -> np.ndarray:
    return np.array([bit.bit_length() - 1 for bit in bits], np.int64)


def by_columns(pattern: Any) -> np.ndarray:
    """Columns that meet in a row get different colours."""
    csc = pattern.tocsc()
    rows, starts, in_row, bits = csc.indices.tolist(), csc.indptr.tolist(), [0] * csc.shape[0], []
    for j in range(csc.shape[1]):
        own, taken = rows[starts[j] : starts[j + 1]], 0
        for i in own:
            taken |= in_row[i]
        bits.append(bit := _lowest_free(taken))
        for i in own:
            in_row[i] |= bit
    return _numbers(bits)


def by_stars(pattern: Any) -> np.ndarray:
    """For a symmetric CSR pattern. Of two neighbours, the one with the lower colour is the other's only such neighbour.

    So each entry can be read from its own row or from its mirror image, and a full row costs one colour.
    """
    others, starts, size = pattern.indices.tolist(), pattern.indptr.tolist(), pattern.shape[0]
    bits, around = [0] * size, [0] * size
    for j in np.argsort(-np.diff(pattern.indptr), kind="stable").tolist():
        own, taken = [i for i in others[starts[j] : starts[j + 1]] if i != j], 0
        for i in own:
            taken |= bits[i] | (around[i] & (bits[i] - 1))
        bits[j] = bit = _lowest_free(taken)
        for i in own:
            around[i] |= bit
    return _numbers(bits)

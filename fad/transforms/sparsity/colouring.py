"""Colourings of a pattern. All columns of one colour are found in one sweep.

A set of colours is an int with one bit for each.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

_MOST_TURNS, _MOST_TRIALS = 27, 12


def _lowest_free(taken: int) -> int:
    return ~taken & (taken + 1)


def _numbers(bits: list[int]) -> np.ndarray:
    return np.array([bit.bit_length() - 1 for bit in bits], np.int64)


def _in_turns(pattern: Any) -> np.ndarray | None:
    """Colours that repeat along a grid's lines, shifted from line to line, if as few do as the fullest row has entries.

    Greed gives a five-point stencil seven.
    """
    rows, columns = (index.astype(np.int64) for index in pattern.tocoo().coords)
    if not rows.size or (count := int((entries := np.bincount(rows)).max())) > _MOST_TURNS:
        return None
    fullest = np.sort(columns[rows == entries.argmax()])
    trials = (
        (pitch, shift)
        for pitch in np.unique(abs(fullest - fullest[count // 2])).clip(1).tolist()
        for shift in range(count)
        if len(set(((fullest + fullest // pitch * shift) % count).tolist())) == count
    )
    every = np.arange(pattern.shape[1])
    for pitch, shift in itertools.islice(trials, _MOST_TRIALS):
        colours = (every + every // pitch * shift) % count
        if np.bincount(rows * count + colours[columns]).max() == 1:
            return colours
    return None


def by_columns(pattern: Any) -> np.ndarray:
    """Columns that meet in a row get different colours."""
    if (colours := _in_turns(pattern)) is not None:
        return colours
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

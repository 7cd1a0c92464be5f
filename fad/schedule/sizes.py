"""Arithmetic for cutting work into blocks."""

from __future__ import annotations

LINE_BYTES = 64  # of the caches
FIRST_CACHE_BYTES = 32 * 1024
PAGE_BYTES = 4096
STEPPED_TILE = 16  # iterations of a kernel that go through their serial steps side by side


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def even_block(size: int, largest: int, multiple: int = 1) -> int:
    """The smallest block, in whole `multiple`s, that cuts `size` into as few blocks as `largest` does."""
    units = ceil_div(size, multiple)
    return ceil_div(units, ceil_div(units, max(largest // multiple, 1))) * multiple


def power_of_two_below(limit: int) -> int:
    """The greatest that is no more than `limit`, or 1."""
    return 1 << max(limit, 1).bit_length() - 1

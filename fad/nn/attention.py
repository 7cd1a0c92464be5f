"""Scaled dot-product attention. Long sequences are taken in blocks, so memory is linear in their length."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fad import ops, random
from fad.api.custom import custom_vjp
from fad.api.loops import fori_loop, scan
from fad.api.rules import stop_gradient
from fad.errors import ArgumentError, DTypeError, ShapeError
from fad.nn.activations import normalised_exp
from fad.numpy.protocol.core import common_shape
from fad.numpy.protocol.half import in_single_but
from fad.numpy.protocol.operands import Array, array, check, converted, floats, number, setting
from fad.schedule.sizes import ceil_div
from fad.tape import Shape
from fad.trace.lifting import has_tracer, lift, wrap

_BLOCK = 128  # queries and keys in a block, whose scores then stay in the cache
_WHOLE = 256  # with up to this many queries or keys, keeping all weights is linear too, and spares a product
_LANES = 16


class _Dropout(NamedTuple):
    key: Array
    keep: Array  # a probability

    def factors(self, positions: Array, dtype: np.dtype) -> Array:
        """What `nn.dropout` would multiply the weights at these row-major positions by."""
        is_kept = random.fractions_at(self.key, positions) < converted(self.keep, np.float32)
        return np.where(is_kept, converted(1 / self.keep, dtype), 0)


@dataclass(frozen=True)
class _Grid:
    """The shape of all scores, and what hides some of them."""

    batch: Shape
    queries: int
    keys: int
    is_causal: bool

    def masked(self, scores: Array, mask: Array, rows: Array, columns: Array) -> Array:
        """The scores of the queries `rows` for the keys `columns`, with -inf where they are hidden."""
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        return np.where(columns <= rows[:, None], scores, -np.inf) if self.is_causal else scores

    def positions(self, rows: Array, columns: Array) -> Array:
        heads = _counting(rows, math.prod(self.batch)).reshape(*self.batch, 1, 1)
        return (heads * self.queries + rows[:, None]) * self.keys + columns


def _whole(grid: _Grid, q: Array, k: Array, v: Array, mask: Array, dropout: _Dropout | None) -> Array:
    rows, columns = (_counting(q, n) for n in (grid.queries, grid.keys))
    scores = grid.masked(q @ k.mT, mask, rows, columns)
    top = stop_gradient(np.max(scores, axis=-1, keepdims=True))
    is_blind = top == -np.inf
    weights = normalised_exp(np.where(is_blind, 0, scores - top), (scores.ndim - 1,))
    if dropout:
        weights = weights * dropout.factors(grid.positions(rows, columns), q.dtype)
    return np.where(is_blind, 0, weights @ v)


def _counting(model: Array, n: int) -> Array:
    """`np.arange(n)`, traced if the model is, so that what is made of it is not stored as a constant."""
    return wrap(ops.iota((n,))) if has_tracer(model) else np.arange(n)


# ---- In blocks


def _block_size(length: int) -> int:
    """The blocks of an axis are equal, and as nearly full as whole vectors allow."""
    return ceil_div(ceil_div(length, ceil_div(length, _BLOCK)), _LANES) * _LANES


def _split(x: Array, axis: int = -2) -> Array:
    """`x` with its blocks along a new first axis. The last block is filled with zeros."""
    axis %= x.ndim
    length = x.shape[axis]
    if length == 1:  # an axis of a mask that is broadcast
        return x[None]
    size = _block_size(length)
    padded = np.pad(x, [(0, -length % size if d == axis else 0) for d in range(x.ndim)])
    return np.moveaxis(padded.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)


def _joined(blocks: Array, length: int, axis: int = -2) -> Array:
    """The reverse of `_split`."""
    axis %= blocks.ndim - 1
    x = np.moveaxis(blocks, 0, axis)
    x = x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return x[(slice(None),) * axis + (slice(length),)]


class _Blocks:
    """What both sweeps do with block i of the queries and block j of the keys."""

    def __init__(self, grid: _Grid, k: Array, v: Array, mask: Array, dropout: _Dropout | None) -> None:
        self.grid, self.dropout = grid, dropout
        self.height, self.width = _block_size(grid.queries), _block_size(grid.keys)
        self.k, self.v = _split(k), _split(v)
        self.mask = None if mask is None else _split(_split(mask, -1))

    def reach(self, i: Array) -> Array:
        """How many blocks of keys the queries can see."""
        if not self.grid.is_causal:
            return len(self.k)
        return np.minimum(((i + 1) * self.height - 1) // self.width + 1, len(self.k))

    def in_mask(self, i: Array, j: Array) -> tuple[Array, Array]:
        assert self.mask is not None
        return i if self.mask.shape[0] > 1 else 0, j if self.mask.shape[1] > 1 else 0

    def _places(self, i: Array, j: Array) -> tuple[Array, Array]:
        return i * self.height + np.arange(self.height), j * self.width + np.arange(self.width)

    def scores(self, q: Array, i: Array, j: Array) -> Array:
        rows, columns = self._places(i, j)
        mask = None if self.mask is None else self.mask[self.in_mask(i, j)]
        scores = self.grid.masked(q @ self.k[j].mT, mask, rows, columns)
        return np.where(columns < self.grid.keys, scores, -np.inf) if self.grid.keys % self.width else scores

    def dropped(self, x: Array, i: Array, j: Array) -> Array:
        if not self.dropout:
            return x
        return x * self.dropout.factors(self.grid.positions(*self._places(i, j)), x.dtype)


def _finite(top: Array) -> Array:
    return np.where(top == -np.inf, 0, top)


def _forward(
    grid: _Grid, dropout: _Dropout | None, q: Array, k: Array, v: Array, mask: Array
) -> tuple[Array, tuple[Any, ...]]:
    """The result, and each query's greatest score and the reciprocal of its sum of exponentials below that.

    Those two are kept apart, because their log-sum-exp would lose the sum beside a mask of -1e30.
    """
    blocks = _Blocks(grid, k, v, mask, dropout)

    def queries(_: None, row: tuple[Array, Array]) -> tuple[None, Any]:
        i, own = row

        def keys(j: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, mixed = so_far
            scores = blocks.scores(own, i, j)
            new_top = stop_gradient(np.maximum(top, np.max(scores, axis=-1, keepdims=True)))
            powers, shrink = np.exp(scores - _finite(new_top)), np.exp(top - _finite(new_top))
            total = total * shrink + np.sum(powers, axis=-1, keepdims=True)
            return new_top, total, mixed * shrink + blocks.dropped(powers, i, j) @ blocks.v[j]

        column = np.zeros_like(own[..., :1])
        start = column - np.inf, column, np.zeros_like(own, shape=(*own.shape[:-1], v.shape[-1]))
        top, total, mixed = fori_loop(0, blocks.reach(i), keys, start)
        is_blind = top == -np.inf
        share = np.where(is_blind, 0, 1 / np.where(is_blind, 1, total))
        return None, (np.where(is_blind, 0, mixed * share), _finite(top), share)

    rows = _split(q)
    _, (mixed, tops, shares) = scan(queries, None, (np.arange(len(rows)), rows))
    return _joined(mixed, grid.queries), (q, k, v, mask, mixed, tops, shares)


def _summed_to(x: Array, shape: Shape) -> Array:
    return np.sum(x, axis=tuple(d for d, n in enumerate(shape) if n != x.shape[d]), keepdims=True)


def _reverse(grid: _Grid, dropout: _Dropout | None, saved: Any, cotangent: Array) -> tuple[Array, ...]:
    """Computes each block of weights again."""
    q, k, v, mask, mixed, tops, shares = saved
    blocks = _Blocks(grid, k, v, mask, dropout)
    is_bias = mask is not None and mask.dtype != bool

    def queries(totals: Any, row: tuple[Array, ...]) -> tuple[Any, Array]:
        i, own, d_mixed, result, top, share = row
        mean = np.sum(d_mixed * result, axis=-1, keepdims=True)

        def keys(j: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
            d_own, d_k, d_v, d_mask = so_far
            weights = np.exp(blocks.scores(own, i, j) - top) * share
            d_scores = weights * (blocks.dropped(d_mixed @ blocks.v[j].mT, i, j) - mean)
            d_v[j] += blocks.dropped(weights, i, j).mT @ d_mixed
            d_k[j] += d_scores.mT @ own
            if is_bias:
                d_mask[blocks.in_mask(i, j)] += _summed_to(d_scores, d_mask.shape[2:])
            return d_own + d_scores @ blocks.k[j], d_k, d_v, d_mask

        d_own, *totals = fori_loop(0, blocks.reach(i), keys, (np.zeros_like(own), *totals))
        return totals, d_own

    start = [
        np.zeros_like(blocks.k),
        np.zeros_like(blocks.v),
        np.zeros_like(blocks.mask) if is_bias else None,
    ]
    rows = np.arange(len(mixed)), _split(q), _split(cotangent), mixed, tops, shares
    (d_k, d_v, d_mask), d_q = scan(queries, start, rows)
    if is_bias:
        d_mask = _joined(_joined(d_mask, mask.shape[-2]), mask.shape[-1], -1)
    return _joined(d_q, grid.queries), _joined(d_k, grid.keys), _joined(d_v, grid.keys), d_mask


@custom_vjp(nondiff_argnums=(0, 1))
def attention(grid: _Grid, dropout: _Dropout | None, q: Array, k: Array, v: Array, mask: Array) -> Array:
    return _forward(grid, dropout, q, k, v, mask)[0]


attention.defvjp(_forward, _reverse)

# ---- Arguments


def _with_heads_of(query: Array, x: Array, name: str) -> Array:
    if min(query.ndim, x.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ShapeError(
            f"with enable_gqa, the heads of the {name} must divide those of the query, "
            f"but their shapes are {x.shape} and {query.shape}.",
            "Both are (batch, heads, length, features).",
        )
    return np.repeat(x, query.shape[-3] // x.shape[-3], axis=-3)


def _batch_shape(q: Array, k: Array, v: Array) -> Shape:
    try:
        return common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    except ShapeError:
        raise ShapeError(
            f"the leading axes of the query {q.shape}, key {k.shape} and value {v.shape} do not agree.",
            "They are (batch, heads, length, features). For fewer heads of keys, pass enable_gqa=True.",
        ) from None


def _checked_mask(mask: Array, grid: _Grid, dtype: np.dtype) -> Array:
    mask, shape = array(mask, "attn_mask"), (*grid.batch, grid.queries, grid.keys)
    if mask.dtype.kind in "iu":
        raise DTypeError(
            f"attn_mask must be bools, or floats to add to the scores, not {mask.dtype}.",
            "For a mask of ones and zeros, pass mask != 0.",
        )
    if mask.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise ShapeError(
            f"attn_mask of shape {mask.shape} cannot be broadcast to the scores' shape {shape}.",
            "A mask of padding, of shape (batch, keys), is passed as mask[:, None, None, :].",
        )
    mask = mask.reshape((1,) * (len(shape) - mask.ndim) + mask.shape)
    return mask if mask.dtype == bool else converted(mask, dtype)


def _checked_dropout(p: Any, key: Array) -> _Dropout | None:
    p = setting(p, "dropout_p", 1)
    if key is None:
        fault = lambda bad: ArgumentError(
            f"dropout_p is {bad:g}, but there is no key to draw with.",
            "Pass a new dropout_key for each call.",
        )
        check(p == 0, p, fault)
    return None if key is None or (not has_tracer(p) and p == 0) else _Dropout(random.checked_key(key), 1 - p)


@in_single_but("attn_mask")
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    dropout_key: Array = None,
) -> Array:
    """softmax(query @ key.mT * scale) @ value, for operands of shape (batch, heads, length, features).

    `attn_mask` is true where a query may see a key, or holds floats that are added to the scores.
    A query that sees no key gives zeros. `scale` is 1 / sqrt(features) by default.
    """
    q, k, v = floats({"query": query, "key": key, "value": value})
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            f"the query {q.shape}, key {k.shape} and value {v.shape} do not fit together.",
            "They are (..., queries, features), (..., keys, features) and (..., keys, any number).",
        )
    if enable_gqa:
        k, v = _with_heads_of(q, k, "key"), _with_heads_of(q, v, "value")
    grid = _Grid(_batch_shape(q, k, v), q.shape[-2], k.shape[-2], bool(is_causal))
    mask = None if attn_mask is None else _checked_mask(attn_mask, grid, q.dtype)
    dropout = _checked_dropout(dropout_p, dropout_key)
    q = q * converted(number(1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale, "scale"), q.dtype)
    if has_tracer([q, mask, dropout]):
        q, k, v, mask = (None if x is None else lift(x) for x in (q, k, v, mask))
    q, k, v = (np.broadcast_to(x, grid.batch + x.shape[-2:]) for x in (q, k, v))
    if not (v.size and grid.queries):
        return q @ k.mT @ v  # zeros, or nothing
    with np.errstate(all="ignore"):
        if min(grid.queries, grid.keys) <= _WHOLE or not q.size:
            return _whole(grid, q, k, v, mask, dropout)
        return attention(grid, dropout, q, k, v, mask)

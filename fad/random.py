"""Counter-based random numbers: pure functions of a key, with the same bits plain, interpreted and compiled.

A key is an array of two uint32. Keys, splits and raw bits are those of JAX's default generator.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, RangeError, ShapeError
from fad.numpy.protocol.core import axis_number, common_shape
from fad.numpy.protocol.half import in_single
from fad.numpy.protocol.operands import Array, array, check, converted, floats, integers, sizes, whole
from fad.ops.threefry import WORD, Threefry
from fad.tape import Shape, emit
from fad.tape.dtypes import HALVES, SINGLE, named
from fad.trace.lifting import has_tracer, lift, wrap
from fad.trace.tracer import Tracer

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "exponential",
    "fold_in",
    "gumbel",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

Sizes = int | Sequence[int]
_FLOATS = "float64", "float32", "float16", "bfloat16"  # the last two are drawn as float32, and rounded

_BEND = 10.0  # of the values tried, this one makes the series of the normal quantile shortest


def checked_key(key: Any) -> Array:
    if not hasattr(key, "dtype") or (key := array(key, "the key")).dtype != WORD:
        shown = f"an array of {key.dtype}" if getattr(key, "ndim", 0) else f"{key!r:.60}"
        raise DTypeError(
            f"a key is an array of two uint32, not {shown}.", "Make one with fad.random.key(seed)."
        )
    if key.shape != (2,):
        raise ShapeError(
            f"a key has shape (2,), not {key.shape}.",
            "Pick one of several keys with keys[i], or use fad.vmap.",
        )
    return key


def _checked_dtype(dtype: Any, *allowed: str) -> np.dtype:
    try:
        name = named(allowed[0] if dtype is None else dtype).name
    except TypeError:
        name = f"{dtype!r:.60}"
    if name not in allowed:
        raise DTypeError(f"dtype must be {' or '.join(allowed)}, not {name}.")
    return named(name)


def _words(number: Any, name: str) -> tuple[Array, Array]:
    """The high and the low word of an integer, in two's complement."""
    if type(number) is int and not -(2**63) <= number < 2**64:
        raise RangeError(f"{name} is {number}, which does not fit 64 bits.")
    number = array(number, name)
    if number.ndim or number.dtype.kind not in "iu":
        raise DTypeError(f"{name} must be one integer, not {number.dtype}{list(number.shape)}.")
    return _halves(number)


def _halves(numbers: Array) -> tuple[Array, Array]:
    return converted(converted(numbers, np.uint64) >> 32, WORD), converted(numbers, WORD)


def _threefry(key: Array, high: Array, low: Array) -> Sequence[Array]:
    words = key[0], key[1], high, low
    if not has_tracer(words):
        return Threefry().evaluate(*words)
    return [wrap(word) for word in emit(Threefry(), *(ops.broadcast(lift(x).atom, low.shape) for x in words))]


def _blocks(key: Any, shape: Shape) -> Sequence[Array]:
    """Two random words for each element, whose counter is its row-major position."""
    key, size = checked_key(key), math.prod(shape)
    counters = (wrap(ops.iota((size,))) if isinstance(key, Tracer) else np.arange(size)).reshape(shape)
    high, low = _halves(counters)
    return _threefry(key, high if size > 2**32 else WORD.type(0), low)


def _shape_for(shape: Sizes | None, **parameters: Array) -> Shape:
    common = common_shape(*(x.shape for x in parameters.values()))
    chosen = common if shape is None else sizes(shape, "shape")
    if common_shape(common, chosen) != chosen:
        raise ShapeError(f"{' and '.join(parameters)} of shape {common} cannot be broadcast to {chosen}.")
    return chosen


def key(seed: Any) -> Array:
    """The key of an integer seed of up to 64 bits."""
    return np.stack(_words(seed, "the seed"))


def split(key: Array, num: Sizes = 2) -> Array:
    """`num` independent keys, along the first axis. Do not draw from a key that has been split."""
    return np.stack(_blocks(key, sizes(num, "num")), axis=-1)


def fold_in(key: Array, data: Any) -> Array:
    """An independent key for each integer `data`, such as a step number: the one that `split` has at that position."""
    return np.stack(_threefry(checked_key(key), *_words(data, "data")))


def bits(key: Array, shape: Sizes = (), dtype: Any = np.uint64) -> Array:
    """Uniform random uint64 or uint32."""
    dtype = _checked_dtype(dtype, "uint64", "uint32")
    high, low = _blocks(key, sizes(shape, "shape"))
    return high ^ low if dtype == WORD else (converted(high, dtype) << 32) | converted(low, dtype)


def _as_fractions(words: Array, dtype: np.dtype) -> Array:
    """Multiples of the dtype's epsilon in [0, 1). No step rounds."""
    places = np.finfo(dtype).nmant
    numerators = words >> (8 * dtype.itemsize - places)
    return converted(converted(numerators, f"i{dtype.itemsize}"), dtype) * 2.0**-places


def _fractions(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    return _as_fractions(bits(key, shape, f"u{dtype.itemsize}"), dtype)


def fractions_at(key: Array, positions: Array) -> Array:
    """Some of the numbers that `uniform` draws in float32, by their row-major positions."""
    high, low = _threefry(key, *_halves(positions))
    return _as_fractions(high ^ low, np.dtype(np.float32))


def uniform(
    key: Array, shape: Sizes | None = None, dtype: Any = np.float64, low: Array = 0.0, high: Array = 1.0
) -> Array:
    """Uniform numbers in [low, high), up to rounding. Without a shape it is that of the bounds."""
    dtype = _checked_dtype(dtype, *_FLOATS)
    if dtype in HALVES:
        return converted(uniform(key, shape, SINGLE, low, high), dtype)
    low, high = (converted(bound, dtype) for bound in floats({"low": low, "high": high}))
    shape = _shape_for(shape, low=low, high=high)
    check(
        low <= high,
        low - high,
        lambda gap: ArgumentError(f"low must not exceed high, but low - high is {gap:g}."),
    )
    return _fractions(key, shape, dtype) * (high - low) + low


def _bent(level: Array) -> Array:
    return _BEND / (level + _BEND)


@functools.cache
def _quantile_series(dtype: np.dtype) -> tuple[list[float], float]:
    """The standard normal quantile of (1 + u) / 2, over u, as a polynomial in t; and `least`.

    t is `_bent(-log(1 - u ** 2))`, stretched from [least, 1] to [-1, 1]. Unlike `erfinv`, this
    needs no iteration and runs wholly in vector lanes.
    """
    from scipy import special  # slow to import, and needed only here

    least = _bent(-math.log(np.finfo(dtype).eps))

    def ratio(t: Array) -> Array:
        level = _BEND / (least + (t + 1) * (1 - least) / 2) - _BEND
        u = np.sqrt(-np.expm1(-level))
        return (
            math.sqrt(2) * np.where(u < 0.5, special.erfinv(u), special.erfcinv(np.exp(-level) / (1 + u))) / u
        )

    series = np.polynomial.chebyshev.chebinterpolate(ratio, 13 if dtype.itemsize == 4 else 32)
    return np.polynomial.chebyshev.cheb2poly(series).tolist(), least


def normal(key: Array, shape: Sizes = (), dtype: Any = np.float64) -> Array:
    """Standard normal numbers, by inverting the distribution function."""
    dtype = _checked_dtype(dtype, *_FLOATS)
    if dtype in HALVES:
        return converted(normal(key, shape, SINGLE), dtype)
    return _quantiles(2 * _fractions(key, sizes(shape, "shape"), dtype) - (1 - np.finfo(dtype).epsneg))


def _quantiles(u: Array) -> Array:
    coefficients, least = _quantile_series(u.dtype)
    t = (_bent(-np.log((1 - u) * (1 + u))) - least) * (2 / (1 - least)) - 1
    return u * functools.reduce(lambda total, coefficient: total * t + coefficient, reversed(coefficients))


@in_single
def bernoulli(key: Array, p: Array = 0.5, shape: Sizes | None = None) -> Array:
    """Bools that are true with probability `p`. Without a shape it is that of `p`."""
    (p,) = floats({"p": p})
    check((p >= 0) & (p <= 1), p, lambda bad: ArgumentError(f"p must be from 0 to 1, not {bad:g}."))
    return _fractions(key, _shape_for(shape, p=p), p.dtype) < p


def exponential(key: Array, shape: Sizes = (), dtype: Any = np.float64) -> Array:
    """Exponential numbers of mean 1."""
    dtype = _checked_dtype(dtype, *_FLOATS)
    if dtype in HALVES:
        return converted(exponential(key, shape, SINGLE), dtype)
    return -np.log1p(-_fractions(key, sizes(shape, "shape"), dtype))


def gumbel(key: Array, shape: Sizes = (), dtype: Any = np.float64) -> Array:
    """Standard Gumbel numbers."""
    dtype = _checked_dtype(dtype, *_FLOATS)
    if dtype in HALVES:
        return converted(gumbel(key, shape, SINGLE), dtype)
    return -np.log(-np.log(_fractions(key, sizes(shape, "shape"), dtype) + np.finfo(dtype).tiny))


@in_single
def categorical(
    key: Array, logits: Array, axis: int = -1, shape: Sizes | None = None, replace: bool = True
) -> Array:
    """Class numbers with the probabilities softmax(logits, axis). `shape` may add axes before the logits' others.

    Without `replace`, the draws along those added axes all differ.
    """
    (logits,) = floats({"logits": logits})
    axis = axis_number(whole(axis, "axis"), logits.ndim)
    classes, batch = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    shape = _shape_for(shape, logits=np.broadcast_to(0.0, batch))
    front, batch = shape[: len(shape) - len(batch)], shape[len(shape) - len(batch) :]
    needed = 1 if replace else math.prod(front)
    if classes < needed:
        raise ShapeError(f"{needed} distinct classes cannot be drawn from logits of shape {logits.shape}.")
    each = (*batch[:axis], classes, *batch[axis:])
    if replace:
        return np.argmax(gumbel(key, front + each, logits.dtype) + logits, axis=len(front) + axis)
    order = np.argsort(-(gumbel(key, each, logits.dtype) + logits), axis=axis, kind="stable")
    return np.moveaxis(order, axis, 0)[:needed].reshape(shape)


def randint(key: Array, shape: Sizes, minval: Array, maxval: Array, dtype: Any = np.int64) -> Array:
    """Integers from `minval` up to but not including `maxval`. The bounds may be arrays."""
    dtype = _checked_dtype(dtype, *(f"{sign}int{size}" for size in (64, 32, 16, 8) for sign in ("", "u")))
    low, high = (converted(integers(*bound), np.int64) for bound in ((minval, "minval"), (maxval, "maxval")))
    shape, limits = _shape_for(shape, minval=low, maxval=high), np.iinfo(dtype)
    low, last = np.maximum(low, limits.min), np.minimum(high - 1, min(limits.max, 2**63 - 1))
    # Twice the bits that the range needs make the bias of a remainder negligible.
    word = np.dtype(np.uint64) if dtype.itemsize == 8 else WORD
    with np.errstate(all="ignore"):
        span = converted(np.where(last < low, 0, last - low) + 1, word)
        upper, lower = (bits(own, shape, word) for own in split(key))
        modulus = np.maximum(span, 1)  # a span of every word has wrapped to 0
        carry = np.square(word.type(1 << 4 * word.itemsize) % modulus) % modulus
        offset = np.where(span == 0, lower, (upper % modulus * carry + lower % modulus) % modulus)
        return converted(converted(offset, np.int64) + np.minimum(low, min(limits.max, 2**63 - 1)), dtype)


def permutation(key: Array, x: Array) -> Array:
    """The rows of `x` in a random order. An int stands for `np.arange` of it."""
    x, key = array(x, "x"), checked_key(key)
    rows = x if x.ndim else np.arange(whole(x, "the length", 0))
    # Each sort has 32 bits an element. There are enough sorts to make a tie in all of them unlikely.
    for _ in range(max(math.ceil(3 * math.log(max(len(rows), 1)) / math.log(2**32 - 1)), 1)):
        key, own = split(key)
        order = np.argsort(bits(own, len(rows), WORD), kind="stable")
        rows = (lift(rows) if isinstance(order, Tracer) else rows)[order]
    return rows

"""Random numbers in rolled loops. They are drawn beforehand, in the order that the steps would draw them."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import ops
from fad.capture.calls.numba import randomness
from fad.capture.rolling.effects import streams
from fad.capture.rolling.state import Scope, is_rolled_throughout, scope, scopes
from fad.capture.state import kinds, origins
from fad.capture.state.values import mapped
from fad.capture.state.watcher import Watcher
from fad.errors import UnsupportedError
from fad.tape import Const, constant
from fad.tape.dtypes import NUMBERS
from fad.tape.types import INLINE_CONSTANT
from fad.trace.lifting import wrap
from fad.trace.trace import suspended
from fad.trace.tracer import Kind, Tracer

# One call of these for many numbers gives the same as many calls.
_IN_BULK = origins.names(
    "exponential normal random random_sample standard_exponential standard_normal uniform"
)
_NO_DRAWS = origins.names("seed set_state setstate shuffle spawn")
_MOST_BYTES = 2**32


@dataclass
class _Draw:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    table: (
        np.ndarray
    )  # a row for each time that it is reached, which is filled before the outermost loop is emitted
    count: int
    home: Scope | None  # the step or the arm that has made the generator
    done: int = 0


def draw(watcher: Watcher, function: Any, args: Any, kwargs: Any) -> Any:
    """Stands for a call of a generator's method, inside loops that take all of a known number of steps."""
    around, name = list(scopes())[::-1], function.__name__
    home = watcher.seeded.get(id(function.__self__))
    home, around = (home, around[around.index(home) + 1 :]) if home in around else (None, around)
    if not is_rolled_throughout():
        streams.refuse()
    is_varied = type(function.__self__) is random.Random and name == "choice"
    is_varied = is_varied and len(set(map(type, args[0] if args else kwargs["seq"]))) > 1
    if name in _NO_DRAWS or "out" in kwargs or is_varied:
        raise UnsupportedError(f"it calls a random generator's {name}.")
    args, kwargs = mapped(
        lambda x: x.assumed(f"an argument of {name}") if type(x) is Tracer else x, (args, kwargs)
    )
    key, open_streams = id(function.__self__), watcher.rolling.streams
    if key not in open_streams and any(x.counter is None or x.least != x.most for x in around):
        streams.begin(watcher, function, args, kwargs, around)
    if key in open_streams:
        return streams.draw(watcher, open_streams[key], function, args, kwargs)
    with suspended():
        rewind = _rewinder(function.__self__)
        example = function(*args, **kwargs)
        rewind()
    if type(example) not in NUMBERS and not kinds.is_loadable(example):
        raise UnsupportedError(f"it draws {kinds.describe(example)}.")
    row, count = np.asarray(example), math.prod(x.least for x in around)
    if count * row.nbytes > _MOST_BYTES:
        raise UnsupportedError("its random draws are too many to be made beforehand.")
    table = np.zeros((max(count, INLINE_CONSTANT + 1), *row.shape), row.dtype)
    around[-1].draws.append(_Draw(function, copy.deepcopy(args), copy.deepcopy(kwargs), table, count, home))
    position: Any = constant(0)
    for x in around:
        position = position * x.least + x.counter
    kind = (
        Kind.ARRAY
        if type(example) is np.ndarray
        else Kind.NUMBER
        if type(example) in NUMBERS
        else Kind.SCALAR
    )
    return wrap(ops.gather(Const(table, table.shape), [position], [0]), kind)


def are_ready(watcher: Watcher, inner: Scope, is_sure: bool) -> bool:
    """If not, the loop may end early, and its step has to be traced again to draw from streams."""
    each = list(_each(inner.draws))
    if len({x.home for x in each}) > 1:
        raise UnsupportedError("it draws from generators that are made in different loops.")
    is_ready = True
    for x in each:
        if not is_sure and id(x.function.__self__) not in watcher.rolling.streams:
            streams.begin(watcher, x.function, x.args, x.kwargs, [*list(scopes())[::-1], inner])
        is_ready &= id(x.function.__self__) not in watcher.rolling.streams
    return is_ready


def _each(entries: Sequence[Any]) -> Iterator[_Draw]:
    for entry in entries:
        yield from [entry] if isinstance(entry, _Draw) else _each(entry[1])


def _make(entries: Sequence[Any]) -> None:
    for entry in entries:
        if isinstance(entry, _Draw):
            entry.table[entry.done] = entry.function(*entry.args, **entry.kwargs)
            entry.done += 1
        else:
            for _ in range(entry[0]):
                _make(entry[1])


def _rewinder(generator: Any) -> Callable[[], None]:
    if isinstance(generator, randomness.Generator):
        return generator.rewinder()
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state(legacy=False))


@contextlib.contextmanager
def drawn(watcher: Watcher, inner: Scope) -> Iterator[None]:
    """Around the emission of a loop, which may run it to learn a length. A loop that is given up has drawn nothing."""
    entry, around = (inner.least, inner.draws), scope()
    is_outermost = bool(inner.draws) and next(_each([entry])).home is around
    with contextlib.ExitStack() as undo:
        if is_outermost:
            for x in _each([entry]):
                undo.callback(_rewinder(x.function.__self__))
            _fill(watcher, entry)
        yield
        undo.pop_all()
    if inner.draws and around and not is_outermost:
        around.draws.append(entry)


def _fill(watcher: Watcher, entry: Any) -> None:
    each = list(_each([entry]))
    if any(id(x.function.__self__) not in watcher.seeded for x in each):
        watcher.only_this_call("it draws from a random generator that it did not seed itself")
    first = each[0]
    is_numpys = isinstance(first.function.__self__, np.random.Generator | np.random.RandomState)
    is_plain = (
        first.table.ndim == 1
        and not first.kwargs
        and len(first.args) <= 2 * (first.function.__name__ in ("normal", "uniform"))
    )
    if len(each) == 1 and is_numpys and is_plain and first.function.__name__ in _IN_BULK:
        first.table[: first.count] = first.function(*first.args, size=first.count)
    else:
        with suspended():
            watcher.unaudited(_make, [entry])

"""Random draws whose number depends on values. If all are of one kind, a loop takes them from a stream made beforehand.

The generator then stays where it was, so nothing may draw from it after the loop.
"""

from __future__ import annotations

import copy
import functools
import math
import random
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from fad import ops
from fad.capture.calls import seeding
from fad.capture.rolling.heap import Snapshot
from fad.capture.rolling.state import Scope
from fad.capture.state.watcher import Watcher
from fad.errors import UnsupportedError
from fad.ops import table
from fad.tape import Atom, building, constant
from fad.trace.lifting import wrap
from fad.trace.trace import require, suspended
from fad.trace.tracer import Kind
from fad.trace.views import Cell

_SPARE = 8  # times what the first line that draws could need
_LONGEST = 2**22
_UNBOUNDED = 2**20

# Each gives the standard distribution, a shift, a scale and the size.
_KINDS: dict[str, Any] = {
    "random": lambda size=None: ("random", 0.0, 1.0, size),
    "random_sample": lambda size=None: ("random", 0.0, 1.0, size),
    "rand": lambda *size: ("random", 0.0, 1.0, size or None),
    "uniform": lambda low=0.0, high=1.0, size=None: ("random", low, high - low, size),
    "standard_normal": lambda size=None: ("standard_normal", 0.0, 1.0, size),
    "randn": lambda *size: ("standard_normal", 0.0, 1.0, size or None),
    "normal": lambda loc=0.0, scale=1.0, size=None: ("standard_normal", loc, scale, size),
    "standard_exponential": lambda size=None: ("standard_exponential", 0.0, 1.0, size),
    "exponential": lambda scale=1.0, size=None: ("standard_exponential", 0.0, scale, size),
}


@dataclass
class Stream:
    generator: Any
    kind: str
    numbers: Atom
    taken: Cell


def refuse() -> NoReturn:
    raise UnsupportedError("the number of random draws that it makes depends on values.")


def _standard(function: Any, args: Any, kwargs: Any) -> tuple[str, float, float, Any]:
    try:
        kind, shift, scale, size = _KINDS[function.__name__](*args, **kwargs)
    except (KeyError, TypeError):
        refuse()
    if not all(isinstance(x, int | float) and math.isfinite(x) for x in (shift, scale)) or scale < 0:
        refuse()
    return kind, float(shift), float(scale), size


def _bits(generator: Any) -> np.random.BitGenerator:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator


def begin(watcher: Watcher, function: Any, args: Any, kwargs: Any, around: list[Scope]) -> None:
    """Makes a generator's stream. The loops around see that it has moved, and so trace their steps again."""
    generator, trace = function.__self__, watcher.trace
    kind, _, _, size = _standard(function, args, kwargs)
    if watcher.seeded.get(id(generator)) is not trace or trace.volatile or around[0].counter is None:
        refuse()
    is_kept = id(generator) in Snapshot(watcher, ()).seen  # in captured state, which outlasts the call
    if (
        is_kept
        or seeding.is_global(generator)
        or type(generator) is random.Random
        or any(_bits(x.generator) is _bits(generator) for x in watcher.rolling.streams.values())
    ):
        refuse()
    most = math.prod(x.most for x in around) * int(np.prod(size or 1))
    count = _UNBOUNDED if math.isinf(most) else int(min(max(_SPARE * most, 1), _LONGEST))
    with suspended():
        numbers = getattr(copy.deepcopy(generator), kind)(count)
    with building(trace):
        watcher.rolling.streams[id(generator)] = Stream(generator, kind, constant(numbers), Cell(constant(0)))


def _exhausted(_: float) -> Exception:
    return UnsupportedError(
        "a loop makes more random draws than fad has made for it.",
        "Draw enough before the loop, and index them.",
    )


def draw(watcher: Watcher, stream: Stream, function: Any, args: Any, kwargs: Any) -> Any:
    kind, shift, scale, size = _standard(function, args, kwargs)
    if kind != stream.kind:
        refuse()
    shape = () if size is None else np.empty(size, bool).shape
    start, count, length = stream.taken.read(()), math.prod(shape), stream.numbers.size
    watcher.rolling.has_gaps = True
    require(start + count <= length, _exhausted)
    stream.taken.write((), start + count)
    places = table.minimum(start + ops.reshape(ops.iota((count,)), shape) if shape else start, length - 1)
    numbers = ops.gather(stream.numbers, [places], [0])
    found = numbers if (shift, scale) == (0, 1) else numbers * scale + shift
    return wrap(found, Kind.NUMBER if size is None else Kind.ARRAY)


def _state(generator: Any) -> str:
    is_new = isinstance(generator, np.random.Generator)
    with np.printoptions(threshold=2**20):
        return repr(generator.bit_generator.state if is_new else generator.get_state(legacy=False))


def _is_at(generator: Any, state: str) -> bool:
    return _state(generator) == state


def end(watcher: Watcher, source: Any, is_rolled: bool) -> None:
    """After the outermost loop."""
    rolling = watcher.rolling
    ended, rolling.streams = rolling.streams.values(), {}
    for stream in ended if is_rolled else ():
        rolling.note_use(stream.generator)
        is_unused = functools.partial(_is_at, stream.generator, _state(stream.generator))
        rolling.leave_behind(stream.generator, is_unused, source)

"""Sends the builtins that go through many items, or that test traced values, to their versions in `inlined`."""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
import operator
from collections.abc import Callable
from typing import Any

from fad.capture.rolling.iteration import inlined, sequences, sorting
from fad.capture.rolling.iteration.generators import is_fresh
from fad.capture.rolling.iteration.sequences import Span
from fad.capture.rolling.lists import stacked
from fad.capture.rolling.lists.stacked import StandIn
from fad.capture.rolling.state import SHORT, Outgrown, scope
from fad.capture.rolling.values import forms
from fad.capture.state.kinds import MISSING
from fad.capture.state.watcher import Watcher, active_watcher
from fad.ops.movement import StopGradient
from fad.trace.lifting import has_tracer, wrap
from fad.trace.tracer import Tracer

_VERSIONS: dict[int, Callable[..., Any]] = {}  # each gives a function of `inlined` and its arguments, or None


def _version(*functions: Any) -> Callable[[Any], Any]:
    def register(version: Any) -> Any:
        _VERSIONS.update({id(function): functools.partial(version, function) for function in functions})
        return version

    return register


def call(watcher: Watcher, function: Any, args: Any, kwargs: Any) -> Any:
    """MISSING if the builtin itself is to run, as it is for any arguments that it would reject."""
    is_index = getattr(function, "__name__", "") == "index" and type(getattr(function, "__self__", 0)) in (
        list,
        tuple,
    )
    if is_index and scope() and len(args) == 1 and not kwargs and has_tracer([args[0], *function.__self__]):
        return inlined.call(watcher, inlined.index, function.__self__, args[0])
    is_extend = (
        getattr(function, "__name__", "") == "extend" and type(getattr(function, "__self__", 0)) is list
    )
    if is_extend and len(args) == 1 and not kwargs and stacked.is_uncounted(args[0]):
        return inlined.call(watcher, inlined.extended, function.__self__, args[0])
    if scope() and kwargs.keys() <= {"key", "reverse"}:
        if function is sorted and len(args) == 1:
            return sorting.in_order(watcher, args[0], **kwargs)
        items = getattr(function, "__self__", None)
        if type(items) is list and function.__name__ == "sort" and not args:
            if (ordered := sorting.in_order(watcher, items, **kwargs)) is MISSING:
                return MISSING
            items[:] = ordered
            return None
    version = _VERSIONS.get(id(function))
    found = version and version(args, kwargs)
    return inlined.call(watcher, *found) if found else MISSING


class Compared:
    """A tuple with traced items, as an operand of a comparison."""

    def __init__(self, watcher: Watcher, items: tuple[Any, ...]) -> None:
        self.watcher, self.items = watcher, items

    def by(self, name: str, other: Any) -> Any:
        operation, other = getattr(operator, name), other.items if type(other) is Compared else other
        if type(other) is not tuple:
            return operation(self.items, other)
        if_unequal = {"eq": False, "ne": True}.get(name)
        return inlined.call(self.watcher, inlined.compared, self.items, other, operation, if_unequal)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Compared, f"__{_name}__", lambda self, other, name=_name: self.by(name, other))


def operand(watcher: Watcher, value: tuple[Any, ...]) -> Any:
    differs = lambda x: type(x) is Tracer and not x.shape and x.atom.depth > 0
    return Compared(watcher, value) if scope() and any(map(differs, value)) else value


def is_long(items: Any) -> bool:
    """Whether a loop over these may be worth rolling."""
    if is_fresh(items) or type(items) is Span:
        return True
    if type(items) is Tracer and not items.shape:
        return False
    sequence = sequences.of_collection(items) or sequences.described(items, [])
    return sequence is not None and (sequence.length.fill is None or sequence.length.fill > SHORT)


@_version(map, filter, itertools.starmap, itertools.takewhile)
def _applying(function: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or len(args) < 2 or not callable(args[0]) or not all(map(is_long, args[1:])):
        return None
    if len(args) > 2:
        return (inlined.mapped_together, args[0], args[1:]) if function is map else None
    versions: Any = {map: inlined.mapped, filter: inlined.filtered, itertools.starmap: inlined.starred}
    return versions.get(function, inlined.taken_while), *args


@_version(enumerate)
def _enumerate(_: Any, args: Any, kwargs: Any) -> Any:
    given = (*args, *kwargs.values(), 0)
    is_usual = args and len(given) <= 3 and kwargs.keys() <= {"start"} and type(given[1]) is int
    return (inlined.numbered, *given[:2]) if is_usual and is_fresh(args[0]) else None


@_version(zip)
def _zip(_: Any, args: Any, kwargs: Any) -> Any:
    if len(args) != 2 or any(kwargs.values()) or kwargs.keys() - {"strict"}:
        return None
    for version, (items, others) in ((inlined.beside, args), (inlined.behind, args[::-1])):
        if is_fresh(items) and type(others) in (Tracer, list, tuple) and is_long(others) and len(others):
            return version, *args
    return None


@_version(itertools.repeat)
def _repeat(_: Any, args: Any, kwargs: Any) -> Any:
    is_counted = len(args) == 2 and not kwargs and type(args[1]) is int and args[1] > SHORT
    return (inlined.repeated, *args) if is_counted else None


@_version(itertools.islice)
def _islice(_: Any, args: Any, kwargs: Any) -> Any:
    is_usual = 2 <= len(args) <= 4 and all(x is None or (type(x) is int and x >= 0) for x in args[1:])
    if kwargs or not is_usual or not is_long(args[0]):
        return None
    ends = slice(*args[1:])
    start, step = ends.start or 0, 1 if ends.step is None else ends.step
    is_short = ends.stop is not None and ends.stop - start <= SHORT
    return None if is_short or not step else (inlined.sliced, args[0], start, ends.stop, step)


@_version(itertools.chain)
def _chain(_: Any, args: Any, kwargs: Any) -> Any:
    return (inlined.chained, args) if not kwargs and any(map(is_long, args)) else None


@_version(itertools.accumulate)
def _accumulate(_: Any, args: Any, kwargs: Any) -> Any:
    if (
        not 0 < len(args) <= 2 - ("func" in kwargs)
        or kwargs.keys() - {"func", "initial"}
        or not is_long(args[0])
    ):
        return None
    function, start = args[1] if args[1:] else kwargs.get("func"), kwargs.get("initial")
    return (
        inlined.accumulated,
        args[0],
        operator.add if function is None else function,
        start,
        start is not None,
    )


@_version(functools.reduce)
def _reduce(_: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or len(args) not in (2, 3) or not is_long(args[1]):
        return None
    return inlined.reduced, *args[:2], args[-1] if args[2:] else None, len(args) == 3


@_version(min, max)
def _extreme(function: Any, args: Any, kwargs: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if kwargs.keys() != {"key"} or kwargs["key"] is None or type(items) not in (list, tuple) or not items:
        return None
    return (inlined.best, items, kwargs["key"], function is min, ()) if scope() else None


@_version(bisect.bisect_left, bisect.bisect_right)
def _bisect(function: Any, args: Any, kwargs: Any) -> Any:
    if (
        kwargs
        or len(args) != 2
        or not scope()
        or not issubclass(type(args[0]), list | tuple | Tracer | StandIn)
    ):
        return None
    return inlined.bisected, *args, function is bisect.bisect_left


def _for_comparing(item: Any) -> Any:
    """Without its derivative. The search for an item's place would look like one that misses a derivative."""
    if type(item) is tuple:
        return tuple(map(_for_comparing, item))
    is_float = type(item) is Tracer and item.atom.is_float
    return wrap(StopGradient(None)(item.atom), item.kind) if is_float else item


@_version(heapq.heappush, heapq.heappop, heapq.heapreplace, heapq.heappushpop)
def _heap(function: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or len(args) != 1 + (function is not heapq.heappop) or not scope():
        return None
    heap, *given = args
    if type(heap) is list and has_tracer([*given, *heap]):
        watcher: Any = active_watcher()
        raise Outgrown(heap, forms.generalised(watcher, (*given, *heap)[0]), len(given), shrinks=True)
    if not isinstance(heap, StandIn):
        return None
    if function is heapq.heappush:
        return inlined.pushed, *args, _for_comparing
    return inlined.popped, heap, tuple(given), function is heapq.heappushpop, _for_comparing

"""Builtins whose loops and tests are in C, written again in Python. They run as part of the line that calls them."""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any

from bytecode import Bytecode, Instr
from bytecode.instr import InstrLocation

from fad.capture.bytecode import rewrite
from fad.capture.state.watcher import Watcher
from fad.errors import Source, user_source

_NOWHERE = Source("<fad>", 1, "builtin")
_NAMESPACE = {"__builtins__": builtins}  # so the functions below can use nothing else of this module


@functools.lru_cache(maxsize=1024)
def _moved(code: types.CodeType, source: Source) -> types.FunctionType:
    program = Bytecode.from_code(code)
    program.filename, program.first_lineno, program.name = source
    for item in program:
        if isinstance(item, Instr):
            item.location = InstrLocation(source.line, source.line, None, None)
    return types.FunctionType(rewrite.hooked(program.to_code(), False), _NAMESPACE)


def call(watcher: Watcher, function: Callable[..., Any], *args: Any) -> Any:
    return call_at(watcher, user_source(), function, *args)


def call_at(watcher: Watcher, source: Source | None, function: Callable[..., Any], *args: Any) -> Any:
    return watcher.unaudited(_moved, function.__code__, source or _NOWHERE)(*args)


def truth(value: Any) -> bool:
    return bool(value)


def switch(itself: Any, code: Any, low: int, high: int, run: Any) -> Any:
    if high - low == 1:
        return run(low)
    middle = (low + high) // 2
    if code < middle:
        return itself(itself, code, low, middle, run)
    return itself(itself, code, middle, high, run)


def branched(code: Any, count: int, run: Callable[[int], Any]) -> Any:
    """`run(code)`, with an arm for each value of the code."""
    itself = _moved(switch.__code__, user_source() or _NOWHERE)
    return itself(itself, code, 0, count, run)


def nest(itself: Any, ends: Any, at: tuple[Any, ...], run: Any) -> None:
    if len(at) == len(ends):
        run(at)
    else:
        for k in range(*ends[len(at)]):
            itself(itself, ends, (*at, k), run)


def nested(ends: Any, run: Callable[[tuple[Any, ...]], None]) -> None:
    """Runs each index of a box, given the ends of its ranges."""
    itself = _moved(nest.__code__, user_source() or _NOWHERE)
    itself(itself, ends, (), run)


# ---- Iterators


def mapped(function: Any, items: Any) -> Any:
    for item in items:
        yield function(item)


def mapped_together(function: Any, parts: Any) -> Any:
    for items in zip(*parts):  # noqa: B905
        yield function(*items)


def starred(function: Any, items: Any) -> Any:
    for item in items:
        yield function(*item)


def filtered(test: Any, items: Any) -> Any:
    for item in items:
        if test(item):
            yield item


def taken_while(test: Any, items: Any) -> Any:
    for item in items:
        if not test(item):
            return
        yield item


def numbered(items: Any, number: int) -> Any:
    for item in items:
        yield number, item
        number += 1


def sliced(items: Any, start: int, stop: Any, step: int) -> Any:
    """For a `stop` beyond `start`, or None."""
    position = -1
    for item in items:
        position += 1
        if position >= start and (position - start) % step == 0:
            yield item
        if stop is not None and position + 1 >= stop:
            return


def beside(items: Any, others: Any) -> Any:
    """`zip` of a generator and a sequence."""
    k = 0
    for item in items:
        if k >= len(others):
            return
        yield item, others[k]
        k = k + 1


def behind(others: Any, items: Any) -> Any:
    """Likewise with the sequence first, which must not be empty."""
    k, other = 0, others[0]
    for item in items:
        yield other, item
        k = k + 1
        if k >= len(others):
            return
        other = others[k]


def elements(array: Any, indices: Any) -> Any:
    for index in indices:
        yield index, array[index]


def repeated(item: Any, count: int) -> Any:
    for _ in range(count):
        yield item


def chained(parts: Any) -> Any:
    for part in parts:
        for item in part:  # noqa: UP028
            yield item


def accumulated(items: Any, function: Any, total: Any, has_total: bool) -> Any:
    if has_total:
        yield total
    for item in items:
        total = function(total, item) if has_total else item
        has_total = True
        yield total


# ---- Results


def reduced(function: Any, items: Any, total: Any, has_total: bool) -> Any:
    for item in items:
        total = function(total, item) if has_total else item
        has_total = True
    if not has_total:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def first(items: Any, default: tuple[Any, ...]) -> Any:
    is_first = True  # without a way back to its head, Python would compile no loop
    for item in items:
        if is_first:
            return item
    if not default:
        raise StopIteration
    return default[0]


def best(items: Any, key: Any, is_least: bool, default: tuple[Any, ...]) -> Any:
    """`min` or `max` of a sequence."""
    if not len(items):
        if not default:
            raise ValueError("min() or max() of an empty sequence")
        return default[0]
    found = items[0]
    record = found if key is None else key(found)
    for k in range(1, len(items)):
        item = items[k]
        score = item if key is None else key(item)
        if score < record if is_least else score > record:
            found, record = item, score
    return found


def compared(a: Any, b: Any, operation: Any, if_unequal: bool | None) -> Any:
    """Two tuples. `if_unequal` is the result of `==` or `!=` once two items differ."""
    result, is_open = operation(len(a), len(b)), True
    for x, y in zip(a, b):  # noqa: B905  # a `return` would be one block for all the items, whose types differ
        if is_open and not (x is y or x == y):
            result, is_open = operation(x, y) if if_unequal is None else if_unequal, False
    return result


def index(items: Any, wanted: Any) -> int:
    for k in range(len(items)):
        if items[k] is wanted or items[k] == wanted:
            return k
    raise ValueError("the value is not in the sequence")


def pushed(heap: Any, item: Any, key_of: Any) -> None:
    """`heapq.heappush`. This and `popped` compare the same items as heapq, so they leave the same list."""
    at, key = len(heap), key_of(item)
    heap.append(item)
    while at > 0 and key < heap[(at - 1) // 2]:
        heap[at] = heap[(at - 1) // 2]
        at = (at - 1) // 2
    heap[at] = item


def popped(heap: Any, given: tuple[Any, ...], may_keep: bool, key_of: Any) -> Any:
    """`heappop`, or with an item `heapreplace`, or if that `may_keep` its place outside `heappushpop`."""
    item = given[0] if given else heap.pop()
    if ((may_keep or not given) and not heap) or (may_keep and not heap[0] < item):
        return item
    least, at, size, key = heap[0], 0, len(heap), key_of(item)
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and not heap[child] < heap[child + 1]:
            child += 1
        heap[at], at = heap[child], child
    while at > 0 and key < heap[(at - 1) // 2]:
        heap[at] = heap[(at - 1) // 2]
        at = (at - 1) // 2
    heap[at] = item
    return least


def taken(cursor: Any, default: tuple[Any, ...]) -> Any:
    """`next`."""
    if cursor.has_more():
        return cursor.take()
    if not default:
        raise StopIteration
    return default[0]


def extended(items: Any, more: Any) -> None:
    for item in more:
        items.append(item)


def entry_or(ledger: Any, key: Any, default: Any) -> Any:
    """`dict.get`."""
    return ledger.existing(key) if ledger.has(key) else default


def bisected(items: Any, x: Any, is_left: bool) -> Any:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if not items[middle] < x if is_left else x < items[middle]:
            high = middle
        else:
            low = middle + 1
    return low

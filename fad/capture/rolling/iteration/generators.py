"""Runs a generator that has not begun as a function, whose `yield` hands each item to what consumes it.

So its loops are rolled like any others. The consumer may be a builtin such as `sum`, or the body of a `for` loop.
"""

from __future__ import annotations

import functools
import gc
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fad.capture.bytecode.blocks import Loop
from fad.capture.bytecode.resumable import FOLD, TOTAL, Resumable, free, resumable
from fad.capture.bytecode.rewrite import Entry, is_hooked
from fad.capture.rolling import frames
from fad.capture.rolling.heap import Place
from fad.capture.rolling.iteration import sequences
from fad.capture.rolling.lists.stacked import StandIn
from fad.capture.rolling.loops import begin_step, exhausted
from fad.capture.rolling.paths import FALSE, Paths, slots_at
from fad.capture.rolling.state import REUSED
from fad.capture.state.kinds import MISSING
from fad.capture.state.values import canonical
from fad.capture.state.watcher import Watcher
from fad.errors import Source, user_source
from fad.tape import current
from fad.trace.lifting import lift, wrap
from fad.trace.tracer import Kind

if TYPE_CHECKING:
    from fad.capture.rolling.frames import Frame

_FEW = 8  # items, which Python takes faster from an expression


@dataclass(frozen=True)
class Fold:
    add: Callable[[Any, Any], Any]
    stops_at: bool | None = None  # the total that settles the result, for `any` and `all`
    owns_start: bool = False  # nothing else holds the first total
    held: tuple[Any, ...] = ()  # what `add` changes


def plan_of(entry: Entry) -> Resumable | None:
    if entry.resumable is None:
        entry.resumable = resumable(entry) or False
    return entry.resumable or None


def may_branch(watcher: Watcher, entry: Entry) -> bool:
    return current().depth > 0 or (watcher.rolling.policy.compiles_branches and not entry.in_library)


def is_fresh(items: Any) -> bool:
    """Whether this is a generator that could be folded."""
    if type(items) is not types.GeneratorType or not is_hooked(items.gi_code):
        return False
    return items.gi_code.co_consts[-2] is not None and inspect.getgeneratorstate(items) == inspect.GEN_CREATED


def _is_wanted(watcher: Watcher, entry: Entry, given: dict[str, Any]) -> bool:
    if ".0" not in given:
        return entry.has_loop and not entry.in_library
    source = given[".0"]  # an iterator, but from Python 3.15 the collection itself
    source = iter(source) if issubclass(type(source), StandIn | sequences.Span) else source
    sequence = sequences.of_collection(source) or sequences.described(source, [])
    is_long = sequence is not None and (sequence.length.fill is None or sequence.length.fill > _FEW)
    is_nest = sum(x.name == "FOR_ITER" for x in entry.items if hasattr(x, "name")) > 1
    may_restart = (
        sequence is not None or hasattr(type(source), "__next__") or type(source).__module__ == "builtins"
    )
    is_worthwhile = (is_long or is_nest or is_fresh(source)) and not entry.in_library
    return may_restart and (may_branch(watcher, entry) or is_worthwhile)


def folded(watcher: Watcher, items: Any, fold: Fold, start: Any, source: Source | None = None) -> Any:
    """The total after all items. MISSING if Python had better run the generator."""
    if not is_fresh(items):
        return MISSING
    rolling, code, entry = watcher.rolling, items.gi_code, items.gi_code.co_consts[-2]
    rolling.note_use(items)
    given = {name: items.gi_frame.f_locals[name] for name in entry.arguments}
    if not _is_wanted(watcher, entry, given) or (plan := watcher.unaudited(plan_of, entry)) is None:
        return MISSING
    source = source or user_source()
    is_older = any(id(items) in snapshot.seen for snapshot in rolling.snapshots)
    if plan.catches or is_older or rolling.forbidden.get(source) == REUSED:
        return MISSING
    function = next(
        x for x in gc.get_referents(items) if type(x) is types.FunctionType and x.__code__ is code
    )
    given |= zip(map(free, code.co_freevars), function.__closure__ or (), strict=True)
    if fold.stops_at is None:
        items.close()
    else:
        rolling.leave_behind(items, functools.partial(is_fresh, items), source)
    frame = frames.Frame(watcher, plan, function.__globals__, entry.in_library)
    if type(start) is list and fold.owns_start:
        rolling.new_lists[id(start)] = start, frame, current()
    return frame.run(given | {FOLD: fold, TOTAL: start})


def looped_over(frame: Frame, loop: Loop, paths: Paths) -> Paths | None:
    """Runs a `for` loop's body from inside its generator. Meanwhile cells hold the variables, and where it is left."""
    header = loop.header
    if not loop.is_for or len(paths.flags) > 1 or frame.plan.catches or frame.in_library:
        return None
    items = paths.values[header, loop.iterator]
    if not is_fresh(items) or frame.watcher.trace.volatile:  # which could not be traced again
        return None
    if any(paths.values.get(name) is items for name in header.live):
        return None
    exits = sorted(
        {x for block in loop.blocks for x in block.successors} - loop.blocks, key=lambda x: x.order
    )
    exits = [block for block in exits if not block.is_doomed or block is header.target]
    variables = {slot: Place(types.CellType(), "cell_contents") for slot in slots_at([header, *exits])}
    flags = {block: types.CellType(False) for block in exits}

    def put(paths: Paths) -> None:
        live = paths.live()
        for slot, place in variables.items():
            place.put(live.get(slot, MISSING))

    def values() -> dict[Any, Any]:
        return dict.fromkeys(frame.plan.variables, MISSING) | {s: x.get() for s, x in variables.items()}

    def step(_: Any, item: Any) -> Any:
        end = begin_step(frame, loop, Paths.at(header, values()), item)
        put(end)
        for block, cell in flags.items():
            cell.cell_contents = _number(end.flags.get(block, FALSE))
        return _number(~end.flags.get(header, FALSE))

    put(Paths.at(header, paths.values | {(header, loop.iterator): None}))
    held = (*(place.holder for place in variables.values()), *flags.values())
    is_left = folded(frame.watcher, items, Fold(step, True, held=held), False, header.source)
    if is_left is MISSING:
        return None
    after = Paths({block: lift(cell.cell_contents).atom for block, cell in flags.items()}, values())
    return exhausted(loop, after, ~lift(is_left).atom)


def _number(flag: Any) -> Any:
    return canonical(wrap(flag, Kind.NUMBER))

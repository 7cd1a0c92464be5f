"""The hooks that hand a call to the driver, and those that only resumable code has."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from typing import Any

from fad.capture.bytecode import operators
from fad.capture.bytecode.resumable import free
from fad.capture.bytecode.rewrite import Site, hook
from fad.capture.rolling.effects.managers import Managed
from fad.capture.rolling.frames import Frame, traced_truth
from fad.capture.rolling.iteration import generators, sequences
from fad.capture.rolling.iteration.generators import Fold, folded, may_branch
from fad.capture.rolling.lists import ledgers
from fad.capture.rolling.state import scope
from fad.capture.rolling.values import cases
from fad.capture.rolling.values.choices import Choice
from fad.capture.state.kinds import MISSING
from fad.capture.state.values import OPERANDS, canonical
from fad.capture.state.watcher import Watcher, active_watcher
from fad.errors import UnboundError
from fad.tape import INDEX
from fad.trace.lifting import wrap
from fad.trace.trace import require
from fad.trace.tracer import Kind, Tracer


@hook
def is_driven(site: Site) -> bool:
    watcher, entry = active_watcher(), site.name
    if watcher is None or not ((entry.has_loop and not entry.in_library) or may_branch(watcher, entry)):
        return False
    return watcher.unaudited(generators.plan_of, entry) is not None


@hook
def drive(site: Site, *values: Any) -> Any:
    watcher, entry = active_watcher(), site.name
    assert watcher is not None
    given = dict(zip([*entry.arguments, *map(free, entry.code.co_freevars)], values, strict=True))
    return Frame(watcher, entry.resumable, sys._getframe(2).f_globals, entry.in_library).run(given)


# ---- Generators


def _appended(total: Any, item: Any) -> Any:
    total.append(item)
    return total


def collected(watcher: Watcher, items: Any) -> Any:
    """A list in place of a generator that is about to be used up. Anything else stays as it is."""
    found = folded(watcher, items, Fold(_appended, owns_start=True), [])
    return items if found is MISSING else found


def summed(watcher: Watcher, items: Any, start: Any) -> Any:
    return folded(watcher, items, Fold(functools.partial(operators.binary, watcher, "add")), start)


def tested(watcher: Watcher, items: Any, stops_at: bool) -> Any:
    """`any` or `all`."""
    return folded(watcher, items, Fold(lambda _, item: truth(None, item), stops_at), not stops_at)


@hook
def fold(site: Site, item: Any, total: Any, how: Fold) -> Any:
    return how.add(total, item)


@hook
def is_settled(site: Site, total: Any, how: Fold) -> Any:
    return False if how.stops_at is None else total if how.stops_at else negated(site, total)


# ---- Truth values


@hook
def truth(site: Site | None, value: Any) -> Any:
    if type(value) is Choice:
        return cases.truth(value)
    watcher = active_watcher()
    atom = watcher and traced_truth(watcher, value)
    return canonical(wrap(atom, Kind.NUMBER)) if atom else bool(value)


@hook
def contains(site: Site, item: Any, container: Any) -> Any:
    watcher = active_watcher()
    if watcher and watcher.rolling.has_choices and (cases.among(item) or type(container) is Choice):
        found = cases.contains(watcher, container, item)
        return negated(site, found) if site.name else found
    if watcher and (place := cases.key_among(watcher, container, item, only_asks=True)) is not None:
        found = wrap(place.code < len(place.options) - 1, Kind.NUMBER)
        return negated(site, found) if site.name else found
    if issubclass(type(container), ledgers.Ledger):
        return negated(site, container.has(item)) if site.name else container.has(item)
    if type(container) in (dict, set, collections.defaultdict) and not container and ledgers.differs(item):
        return site.name
    if watcher and (type(container) is not set or type(item) is tuple):
        ledgers.ask_for(watcher, container, item)
    is_whole = type(item) is Tracer and item.kind is not Kind.ARRAY and item.dtype == INDEX
    if is_whole and type(container) is range and scope() and sequences.of_collection(container):
        low, high = sorted((container[0], container[-1])) if container else (1, 0)
        found = truth(site, (low <= item) & (item <= high) & ((item - low) % container.step == 0))
        return negated(site, found) if site.name else found
    is_traced = watcher and type(item) is Tracer and not item.shape and traced_truth(watcher, item)
    if (
        is_traced
        and type(container) in (tuple, list, set, frozenset)
        and set(map(type, container)) <= OPERANDS
    ):
        matches = (item == other for other in container)
        found = truth(site, functools.reduce(operator.or_, matches, False))
        return negated(site, found) if site.name else found
    return (item in container) != site.name


@hook
def negated(site: Site, value: Any) -> Any:
    found = truth(site, value)
    return wrap(~found.atom, Kind.NUMBER) if type(found) is Tracer else not found


# ---- Variables


@hook
def bound(site: Site, value: Any, flag: Any) -> Any:
    what = f"cannot access local variable {site.name!r} where it is not associated with a value"
    if value is MISSING or flag is False:
        raise UnboundLocalError(what)
    if flag is not True:
        require(flag.atom, lambda _: UnboundError(what))
    return value


@hook
def make_cell(site: Site, value: Any) -> types.CellType:
    return types.CellType() if value is MISSING else types.CellType(value)


def _unbound(variable: Any) -> NameError:
    if type(variable).__name__ == "CellVar":
        return UnboundLocalError(
            f"cannot access local variable {variable.name!r} where it is not associated with a value"
        )
    return NameError(
        f"cannot access free variable {variable.name!r} where it has no value", name=variable.name
    )


@hook
def read_cell(site: Site, cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise _unbound(site.name) from None


@hook
def write_cell(site: Site, *operands: Any) -> None:
    *value, cell = operands
    if value:
        cell.cell_contents = value[0]
    else:
        read_cell(site, cell)
        del cell.cell_contents


@hook
def explicit_super(site: Site, kind: types.CellType, instance: Any) -> Any:
    def call(*arguments: Any) -> Any:
        return super(*(arguments or (kind.cell_contents, instance.cell_contents if site.name else instance)))

    return call


# ---- The stack


@hook
def iterator(site: Site, value: Any) -> Any:
    return iter(value)


@hook
def new_list(site: Site, items: list[Any]) -> list[Any]:
    if (inner := scope()) and (watcher := active_watcher()):
        watcher.rolling.new_lists[id(items)] = items, watcher.rolling.frame, inner
    return items


@hook
def collect(site: Site, item: Any, items: Any) -> None:
    items.append(item)


@hook
def collect_member(site: Site, item: Any, members: Any) -> None:
    if watcher := active_watcher():
        ledgers.ask_for(watcher, members, item, None)
    members.add(item)


@hook
def collect_entry(site: Site, key: Any, value: Any, mapping: Any) -> None:
    if watcher := active_watcher():
        ledgers.ask_for(watcher, mapping, key, value)
    mapping[key] = value


@hook
def managed(site: Site, manager: Any) -> Any:
    watcher = active_watcher()
    is_manager = all(hasattr(type(manager), name) for name in ("__enter__", "__exit__"))
    return Managed(watcher.rolling, manager) if watcher and is_manager else manager

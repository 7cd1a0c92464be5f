"""The Python state that functions made during a trace can reach through their closures.

`capture` watches what comes from outside the trace. This is the rest: the traced function's own variables,
containers and objects. It matters where Python does not run as it would without a trace: a loop's body runs
once, both branches run, and a custom rule runs later.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fad.capture.rolling.heap import Contents, are_same, contents_of, fingerprint, held_by_iterator, refill
from fad.capture.state import origins, watcher
from fad.capture.state.kinds import dict_of, has_dict
from fad.errors import UnsupportedError
from fad.tape import Atom, Const, current
from fad.trace.methods import BoundCompiled
from fad.trace.spendable import Spendable, Standing
from fad.trace.tracer import Tracer
from fad.trace.views import Cell

_COLLECTIONS = (list, set, collections.deque)
_LEAVES = frozenset({int, float, complex, bool, str, type(None)})


def _holds(holder: Any, contents: Contents) -> bool:
    return are_same(contents_of(holder), contents)


class Reach:
    """What `roots` can reach, as it is now."""

    def __init__(self, *roots: Any) -> None:
        self._holders: list[tuple[Any, Contents, str]] = []
        self._cells: dict[Cell, tuple[Atom, int]] = {}
        self._iterators: list[tuple[Any, Any, str]] = []
        self._buffers: list[Standing] = []
        watching, seen = watcher.active_watcher(), set()
        pending = [(root, "") for root in roots]
        while watching and pending:
            value, name = pending.pop()
            key = id(value)
            if not (key in seen or key in watching.captured or key in watching.holders):
                seen.add(key)
                pending += self._visit(value, name, watching.is_owned(value))
        # The values that belong to a loop's step, a branch or a lane, and so do not outlast it.
        self._local = [
            cell for cell, (atom, _) in self._cells.items() if cell.scope.parent and type(atom) is not Const
        ]
        self.atoms = [self._cells[cell][0] for cell in self._local]

    def _visit(self, value: Any, name: str, is_owned: bool) -> Iterable[tuple[Any, str]]:
        """Notes a value, and gives what it holds, each with the name of the variable that leads to it."""
        kind = type(value)
        inside: Any = ()
        if kind is Tracer:
            if not value.pending and value.cell.scope.is_open:
                self._cells[value.cell] = value.cell.value, value.cell.version
        elif kind is types.FunctionType and is_owned:
            defaults = [(value.__defaults__, name), (value.__kwdefaults__, name)]
            return [*zip(value.__closure__ or (), value.__code__.co_freevars, strict=True), *defaults]
        elif issubclass(kind, Spendable):
            self._buffers.append(Standing.of(value))
            inside = value._arrays
        elif issubclass(kind, tuple):
            inside = value
        elif kind is types.MethodType:
            inside = value.__func__, value.__self__
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            inside = (value.__self__,)
        elif kind is functools.partial:
            inside = value.func, value.args, value.keywords
        elif kind is BoundCompiled:
            inside = value._bound
        elif hasattr(kind, "__next__") and origins.of(kind) in (
            origins.Origin.STRUCTURAL,
            origins.Origin.FAD,
        ):
            self._iterators.append((value, fingerprint(value), name))
            inside = held_by_iterator(value)
        elif origins.of(kind) is origins.Origin.FAD:  # a transformed function, or a pullback
            own = getattr(value, "__dict__", {})
            inside = [own.get(key) for key in ("__wrapped__", "_rules", "_residuals")]
        elif issubclass(kind, (types.CellType, dict, *_COLLECTIONS)) or (is_owned and _is_record(kind)):
            found = contents_of(value)
            self._holders.append((value, found, name))
            inside = [*found, *found.values()] if isinstance(found, dict) else list(found)
            inside += [dict_of(value)] if issubclass(kind, (dict, *_COLLECTIONS)) and has_dict(kind) else []
        elif issubclass(kind, frozenset):
            inside = list(value)
        return [(item, name) for item in inside if type(item) not in _LEAVES]

    def undo_changes(self) -> None:
        """Puts back the contents of variables, containers and objects."""
        for holder, contents, _ in self._holders:
            if not _holds(holder, contents) and (contents or type(holder) is not types.CellType):
                refill(holder, contents)

    def check_unchanged(self, inside: str, advice: str) -> None:
        changed = [name for holder, contents, name in self._holders if not _holds(holder, contents)]
        changed += [name for iterator, position, name in self._iterators if fingerprint(iterator) != position]
        if changed:
            what = f"`{changed[0]}`, a variable of the function around it," if changed[0] else "an object"
            raise UnsupportedError(f"{what} is changed inside {inside}.", advice)

    def undo_spending(self) -> list[Standing]:
        """Gives the standing of the buffers that have been spent or donated since, and puts the old one back."""
        changed = [Standing.of(old.value) for old in self._buffers if not old.is_current]
        for old in self._buffers:
            old.restore()
        return changed

    # ---- Going back

    @contextlib.contextmanager
    def restored(self, atoms: Sequence[Atom]) -> Iterator[None]:
        """Puts everything back as it was, for a block. `atoms` take the places of `self.atoms`."""
        # A variable that had no value yet, such as a helper that is defined further down, keeps its present one.
        self._holders = [
            (x, old, name) for x, old, name in self._holders if old or type(x) is not types.CellType
        ]
        changed = [
            (holder, old, contents_of(holder)) for holder, old, _ in self._holders if not _holds(holder, old)
        ]
        present = [(cell, cell.value, cell.version, cell.scope, cell.read_only) for cell in self._cells]
        try:
            for holder, old, _ in changed:
                refill(holder, old)
            for cell, (atom, version) in self._cells.items():
                cell.value, cell.version, cell.read_only = atom, version, True
                cell.scope = current() if cell.scope.parent else cell.scope
            for cell, atom in zip(self._local, atoms, strict=True):
                cell.value, cell.scope = atom, current()
            yield
        finally:
            for holder, _, now in changed:
                refill(holder, now)
            for cell, value, version, scope, read_only in present:
                cell.value, cell.version, cell.scope, cell.read_only = value, version, scope, read_only


def _is_record(kind: type) -> bool:
    """A library's objects may fill caches of their own."""
    return kind is types.SimpleNamespace or origins.of(kind) is origins.Origin.USER

"""The Python state that functions made during a trace can reach through their closures.

`capture` watches what comes from outside the trace. This is the rest: the traced function's own variables,
containers and objects. It matters where Python does not run as it would without a trace: a loop's body runs
once, both branches run, and a custom rule runs later.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fad.capture.state import origins, watcher
from fad.capture.state.kinds import fields_of
from fad.errors import UnsupportedError
from fad.tape import Atom, Const, current
from fad.trace.methods import BoundCompiled
from fad.trace.spendable import Spendable, Standing
from fad.trace.tracer import Tracer
from fad.trace.views import Cell

_COLLECTIONS = (list, set, collections.deque)
_LEAVES = frozenset({int, float, complex, bool, str, type(None)})


def _contents(holder: Any) -> tuple[Any, ...]:
    """For a mapping or an object, the keys and then the values."""
    if type(holder) is types.CellType:
        with contextlib.suppress(ValueError):
            return (holder.cell_contents,)
        return ()
    if isinstance(holder, _COLLECTIONS):
        return tuple(holder)
    mapping = holder if isinstance(holder, dict) else fields_of(holder)
    return *mapping, *mapping.values()


def _fill(holder: Any, contents: tuple[Any, ...]) -> None:
    pairs = zip(contents, contents[len(contents) // 2 :], strict=False)
    if type(holder) is types.CellType:
        holder.cell_contents = contents[0]
    elif isinstance(holder, dict):
        holder.clear()
        holder.update(dict(pairs))
    elif isinstance(holder, _COLLECTIONS):
        holder.clear()
        holder.update(contents) if isinstance(holder, set) else holder.extend(contents)
    else:
        for name in fields_of(holder):
            object.__delattr__(holder, name)
        for name, value in pairs:
            object.__setattr__(holder, name, value)


def _holds(holder: Any, contents: tuple[Any, ...]) -> bool:
    now = _contents(holder)
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def _position(iterator: Any) -> Any:
    """Changes when a builtin iterator advances, or else that of an iterator inside it does."""
    if type(iterator) is itertools.count:
        return repr(iterator)
    frame = getattr(iterator, "gi_frame", None)
    return (
        operator.length_hint(iterator),
        frame and frame.f_lasti,
        [id(x) for x in gc.get_referents(iterator)],
    )


class Reach:
    """What `roots` can reach, as it is now."""

    def __init__(self, *roots: Any) -> None:
        self._holders: list[tuple[Any, tuple[Any, ...], str]] = []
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
        inside: Sequence[Any] = ()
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
        elif kind is types.BuiltinMethodType:
            inside = (value.__self__,)
        elif kind is functools.partial:
            inside = value.func, value.args, value.keywords
        elif kind is BoundCompiled:
            inside = value._bound
        elif origins.of(kind) is origins.Origin.FAD:  # a transformed function, or a pullback
            own = getattr(value, "__dict__", {})
            inside = [own.get(key) for key in ("__wrapped__", "_rules", "_residuals")]
        elif issubclass(kind, (types.CellType, dict, *_COLLECTIONS)) or (is_owned and _is_record(kind)):
            inside = _contents(value)
            self._holders.append((value, inside, name))
        elif hasattr(kind, "__next__") and origins.of(kind) is origins.Origin.STRUCTURAL:
            self._iterators.append((value, _position(value), name))
            inside = [x for x in gc.get_referents(value) if type(x) is tuple or hasattr(type(x), "__next__")]
        return [(item, name) for item in inside if type(item) not in _LEAVES]

    def undo_changes(self) -> None:
        """Puts back the contents of variables, containers and objects."""
        for holder, contents, _ in self._holders:
            if not _holds(holder, contents) and (contents or type(holder) is not types.CellType):
                _fill(holder, contents)

    def check_unchanged(self, inside: str, advice: str) -> None:
        changed = [name for holder, contents, name in self._holders if not _holds(holder, contents)]
        changed += [name for iterator, position, name in self._iterators if _position(iterator) != position]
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
            (holder, old, _contents(holder)) for holder, old, _ in self._holders if not _holds(holder, old)
        ]
        present = [(cell, cell.value, cell.version, cell.scope, cell.read_only) for cell in self._cells]
        try:
            for holder, old, _ in changed:
                _fill(holder, old)
            for cell, (atom, version) in self._cells.items():
                cell.value, cell.version, cell.read_only = atom, version, True
                cell.scope = current() if cell.scope.parent else cell.scope
            for cell, atom in zip(self._local, atoms, strict=True):
                cell.value, cell.scope = atom, current()
            yield
        finally:
            for holder, _, now in changed:
                _fill(holder, now)
            for cell, value, version, scope, read_only in present:
                cell.value, cell.version, cell.scope, cell.read_only = value, version, scope, read_only


def _is_record(kind: type) -> bool:
    """A library's objects may fill caches of their own."""
    return kind is types.SimpleNamespace or origins.of(kind) is origins.Origin.USER

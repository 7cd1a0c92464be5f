"""Loops over a Series or a DataFrame of numbers, and rows that are picked by a loop's counter."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fad.capture.pandas import queries, series
from fad.capture.pandas.labelled import Labelled
from fad.capture.pandas.queries import ask, numbers_of
from fad.capture.rolling.iteration.sequences import Sequence, Walk
from fad.capture.state.attributes import Member
from fad.capture.state.kinds import MISSING
from fad.capture.state.values import canonical
from fad.capture.state.watcher import Watcher
from fad.tape import Atom
from fad.trace.lifting import lift, wrap
from fad.trace.trace import require
from fad.trace.tracer import Kind, Tracer


@dataclass
class _Rows(Sequence):
    values: Tracer
    row: Callable[[Any], Any]

    @property
    def length(self) -> Atom:
        return lift(canonical(self.values.shape[0])).atom

    def item(self, watcher: Watcher, step: Atom) -> Any:
        return self.row(canonical(wrap(step, Kind.NUMBER)))


def _column(watcher: Watcher, frame: Labelled, name: Any) -> Any:
    return ask(watcher, Member("__getitem__", True), frame, name)


def _is_numbered(value: Any) -> bool:
    index = value.index
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def _indexed(indexer: Any) -> Any:
    return indexer.obj


def _row(watcher: Watcher, frame: Labelled, values: Any, position: Any) -> Any:
    if values.ndim == 1:
        return canonical(values[position])
    title = position if type(position) is int else None
    return series.computed(values[position].copy(), series.axes_of(watcher, frame)[1:], title)


def iterator(watcher: Watcher, name: str, x: Labelled, /, *args: Any, **kwargs: Any) -> Any:
    """For `__iter__` of a Series, and for `itertuples` and `iterrows`. MISSING for any other method."""
    kind = x.plain_type.__name__
    if (name, kind) == ("__iter__", "Series") and (values := series.values_of(watcher, x)) is not None:
        return Walk(watcher, _Rows(values, lambda k: canonical(values[k].item())))  # type: ignore[index]
    if (name, kind) == ("iterrows", "DataFrame") and not (args or kwargs) and id(x) in watcher.names:
        table = series.values_of(watcher, x)
        if table is None or not ask(watcher, _is_numbered, x):
            return MISSING
        return Walk(watcher, _Rows(table, lambda k: (k, _row(watcher, x, table, k))))
    if name != "itertuples" or kind != "DataFrame" or args or kwargs.keys() - {"index"} or x.real is None:
        return MISSING
    has_index = kwargs.get("index", True)
    if id(x) not in watcher.names or type(has_index) is not bool or not x.real.columns.is_unique:
        return MISSING
    if (has_index and not ask(watcher, _is_numbered, x)) or (labels := queries.items(watcher, x)) is MISSING:
        return MISSING
    names = list(labels)
    columns = [ask(watcher, numbers_of, _column(watcher, x, label)) for label in names]
    if not columns or any(column is None for column in columns):
        return MISSING
    record: Any = collections.namedtuple("Pandas", ["Index"] * has_index + names, rename=True)  # type: ignore[misc]
    row = lambda k: tuple.__new__(record, [k] * has_index + [canonical(c[k].item()) for c in columns])
    return Walk(watcher, _Rows(columns[0], row))


def _is_counter(key: Any) -> bool:
    return type(key) is Tracer and key.kind is not Kind.ARRAY and key.dtype.kind == "i" and key.atom.depth > 0


def picked(watcher: Watcher, x: Labelled, key: Any) -> Any:
    """`x[k]`, `x.iloc[k]`, `x.loc[k, name]` and their kin, for a `k` that differs between steps."""
    kind = x.plain_type.__name__
    position, *rest = key if type(key) is tuple and key else (key,)
    is_indexer, by_label = kind.endswith("Indexer"), not kind.startswith("_i")
    if not _is_counter(position) or id(x) not in watcher.names or not (is_indexer or kind == "Series"):
        return MISSING
    x = ask(watcher, _indexed, x) if is_indexer else x
    if rest:
        if len(rest) > 1 or x.real.ndim < 2 or type(rest[0]) is not (str if by_label else int):
            return MISSING
        iloc = ask(watcher, Member("iloc", False), x)
        x = _column(watcher, x, rest[0]) if by_label else _column(watcher, iloc, (slice(None), rest[0]))
    values = series.values_of(watcher, x)
    if values is None or (values.ndim > 1 and (rest or "At" in kind)):
        return MISSING
    if by_label:
        if not ask(watcher, _is_numbered, x):
            return MISSING
        is_there = (position >= 0) & (position < canonical(values.shape[0]))
        require(lift(is_there).atom, lambda label: KeyError(int(label)), position.atom)
    return _row(watcher, x, values, position)

"""Generates the Python that rebuilds a call's result, and repeats what the function did to its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fad import tree
from fad.capture.pandas.labelled import Labelled
from fad.capture.state.script import listed
from fad.errors import Source, UnsupportedError
from fad.numpy.protocol.operators import is_masked
from fad.runtime.signature import Signature, contents, instance
from fad.trace.lifting import lift
from fad.trace.spendable import Mark, Spendable, spent_here
from fad.trace.trace import this_trace
from fad.trace.tracer import Kind, Tracer


def _refill(node: Any, new: Any) -> None:
    if hasattr(type(node), "__dataclass_fields__"):
        items, structure = tree.children(new)
        for name, item in zip(structure.entries(), items, strict=True):
            object.__setattr__(node, name, item)
    else:
        node.clear()
        node.update(new) if isinstance(node, dict) else node.extend(new)


def _check_apart(written: Any, given: Any, captured_written: Any = (), captured: Any = ()) -> None:
    changed, seen = set(map(id, (*written, *captured_written))), set(map(id, captured))
    for node in given:
        if id(node) in changed and id(node) in seen:
            raise UnsupportedError(
                f"a {type(node).__name__} that is an argument is changed while the function also reaches it "
                "by another name.",
                "Use it through one name only, or pass a copy of it.",
            )
        seen.add(id(node))


class Results:
    """Adds to the text of a signature, after the function has run."""

    def __init__(self, signature: Signature, caller: Source | None) -> None:
        self._signature, self.text, self._caller = signature, signature.text, caller
        self.tracers: list[Tracer] = []  # the program's results
        self._changed: set[str] = set()  # the variables whose containers the function has changed
        self._new_marks: dict[int, str] = {}

    def _result(self, tracer: Tracer) -> str:
        self.tracers.append(tracer)
        return f"r{len(self.tracers) - 1}"

    def kept(self, tracer: Tracer) -> str:
        """An expression for a value that the function stores. An argument's array is the caller's own."""
        signature = self._signature
        for i, name in enumerate(signature.leaves):
            if (
                signature.inputs.items[i].tracer is tracer
                and tracer.kind is Kind.ARRAY
                and i not in signature.donated
            ):
                return name
        return self._result(tracer)

    def refuse_shared(self, captured: Callable[[set[type], set[type]], Any]) -> None:
        """The trace has a copy for each name of a container, so one that it changes may have no second name."""
        mutable = [
            (name, copy) for name, copy, *_ in self._signature.containers if not isinstance(copy, tuple)
        ]
        changed = [(name, copy) for name, copy in mutable if name in self._changed]
        kinds, changed_kinds = ({type(copy) for _, copy in pairs} for pairs in (mutable, changed))
        fetch = captured(kinds, changed_kinds)
        if fetch or (changed and len(mutable) > 1):
            written, given = (listed([name for name, _ in pairs]) for pairs in (changed, mutable))
            others = f"*{self.text.constant(fetch)}({listed(self._signature.watched)})" if fetch else ""
            self.text.lines.append(f"{self.text.constant(_check_apart)}(({written}), ({given}), {others})")

    def build(self, node: Any, keep_arguments: bool = False) -> str:
        """An expression for a traced tree. Its arrays become results of the program."""
        text, kind = self.text, type(node)
        if keep_arguments and id(node) in self._signature.names:
            return self._signature.names[id(node)]
        if isinstance(node, Tracer | np.ndarray):
            return self._result(lift(node))
        if isinstance(node, Spendable):
            node._check_owned()
            arrays = listed([self.build(array) for array in node._arrays])
            built = f"{text.constant(kind._make)}({text.constant(node._layout)}, ({arrays}), {self._mark(node._mark)})"
            return f"{built}._audited(){'._release()' * node._sparse}"
        if kind is Labelled:
            this_trace().only_this_call(f"it returns a {node.plain_type.__name__}")
            return text.constant(node.plain(to_show=True))
        if is_masked(node):
            raise UnsupportedError("fad cannot return a masked array.", "Return its .filled(value) instead.")
        if tree.children(node)[1].is_leaf():
            return text.constant(node)
        return self._container(node, keep_arguments)

    def _container(self, node: Any, keep_arguments: bool) -> str:
        text, kind = self.text, type(node)
        shape, values = contents(node)
        items = [self.build(value, keep_arguments) for value in values]
        if isinstance(shape, tuple):
            entries = listed(f"{text.constant(key)}: {item}" for key, item in zip(shape, items, strict=True))
            mapping = f"{{{entries}}}"
            return mapping if kind is dict else f"{text.constant(instance)}({text.constant(kind)}, {mapping})"
        if kind in (list, tuple):
            return f"[{listed(items)}]" if kind is list else f"({listed(items)})"
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            return f"{text.constant(tuple.__new__)}({text.constant(kind)}, ({listed(items)}))"
        return f"{text.constant(shape.unflatten)}(({listed(items)}))"

    def _spent(self, mark: Mark) -> str:
        """An expression for a mark's content. If it names the line of this call, it is to name that of each call."""
        spent, constant = mark[0], self.text.constant
        if spent is None or spent.source != self._caller:
            return constant(spent)
        return f"{constant(spent_here)}({constant(spent.by)}, {spent.donated})"

    def _mark(self, mark: Mark) -> str:
        """The caller's own mark if a result shares an argument's, and else a new one."""
        for given in self._signature.buffers:
            if mark is given.mark and given.name not in self._signature.donated_nodes:
                return f"{given.name}._mark"
        new = f"[{self._spent(mark)}]"
        if id(mark) in self._new_marks:
            return self._new_marks[id(mark)]
        self._new_marks[id(mark)] = f"m{len(self._new_marks)}"
        return f"({self._new_marks[id(mark)]} := {new})"

    def effects(self) -> list[str]:
        """Statements that repeat what the function did to its arguments' containers and marks."""
        lines = []
        for name, copy, shape, values in self._signature.containers:
            now, present = contents(copy)
            if now != shape or any(a is not b for a, b in zip(values, present, strict=True)):
                self._changed.add(name)
                lines.append(f"{self.text.constant(_refill)}({name}, {self._container(copy, True)})")
        for given in self._signature.buffers:
            if given.is_spent_now:
                lines.append(f"{given.name}._mark[0] = {self._spent(given.mark)}")
            if given.copy._mark is not given.mark:  # donated to a function that this one called
                lines.append(f"{given.name}._mark = [{self._spent(given.copy._mark)}]")
        return lines

    def guard_marks(self) -> None:
        """Spending a buffer spends those that share its mark, so the trace holds only if the same ones do."""
        for a, b in itertools.combinations(self._signature.buffers, 2):
            if a.mark is b.mark:
                self.text.miss_if(f"{a.name}._mark is not {b.name}._mark")
            elif a.is_spent_now or b.is_spent_now:
                self.text.miss_if(f"{a.name}._mark is {b.name}._mark")

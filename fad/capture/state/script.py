"""Straight-line Python that is generated to check a call and captured state, and to repeat side effects.

No key, name or value of the user's enters the text: each is a numbered constant or attribute.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fad.capture.state.references import References


def listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)


class Listing(NamedTuple):
    """The text of a generated function, whose globals are its constants."""

    source: str
    attributes: Mapping[str, str]  # the real name for each that stands in the text


class Script:
    """The reads of one trace, in order. Each puts a value in a variable, or tests one."""

    def __init__(self, arguments: Sequence[Any] = (), miss: Any = None) -> None:
        """The generated functions take `arguments` first, and return `miss` where a guard fails."""
        self.parameters = {id(value): f"p{n}" for n, value in enumerate(arguments)}
        self._header = listed(f"p{n}" for n in range(len(arguments)))
        self.lines: list[str] = []
        self.values: dict[str, Any] = {}  # of the variables, on the call that is traced
        self.references = References()
        self._constants: dict[str, Any] = {}
        self._miss, self._numbers = miss, itertools.count()
        self._attributes: dict[str, str] = {}
        self._fetches: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def attribute(self, owner: str, name: str) -> str:
        """An expression for an attribute. `function` puts the real name into the compiled code."""
        placeholder = f"n{len(self._attributes)}"
        self._attributes[placeholder] = str.__str__(name)  # code takes no subclass, such as a StrEnum
        return f"{owner}.{placeholder}"

    def variable(self, expression: str, value: Any) -> str:
        name = f"v{len(self.values)}"
        self.values[name], self._fetches[name] = value, expression
        self.lines.append(f"{name} = {expression}")
        return name

    def unpacked(self, source: str, count: int) -> list[str]:
        """New variables for the items of `source`."""
        names = [f"a{next(self._numbers)}" for _ in range(count)]
        self.lines.append(f"({listed(names)}) = {source}")
        return names

    def miss_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return MISS")

    def guard(self, condition: str) -> None:
        self.miss_if(f"not ({condition})")

    def hold(self, value: Any) -> None:
        """Makes the function miss if `value` is gone, and keep it alive while it runs."""
        self.lines.append(self.constant(value))

    def found(self, source: str, value: Any) -> None:
        """Notes that a guard requires `value` at `source`, so that the code need not keep it alive."""
        if source not in self._constants:
            self.references.add_captured(value)

    def loader(self, hidden: Sequence[str]) -> Callable[..., tuple[Any, ...] | None]:
        body = [*self.lines, f"return ({listed(hidden)})"]
        # Anything may have taken the place of what the trace saw, so any error is a failed guard.
        return self.function("", ["try:", *(f"    {line}" for line in body), "except Exception: return MISS"])

    def fetches_for(self, lines: Sequence[str], as_traced: bool) -> list[str]:
        """The assignments of the variables that `lines` use: afresh, or to the values that the trace saw."""
        needed, fetches = set(re.findall(r"\bv\d+", " ".join(lines))), []
        for name in reversed(self._fetches):
            if name in needed:
                expression = self.constant(self.values[name]) if as_traced else self._fetches[name]
                needed.update(re.findall(r"\bv\d+", expression))
                fetches.append(f"{name} = {expression}")
        return fetches[::-1]

    def function(self, header: str, lines: Sequence[str]) -> Callable[..., Any]:
        namespace = {name: self._constants[name] for name in re.findall(r"\bc\d+", " ".join(lines))}
        fetches = self.references.weaken(namespace)
        source = "\n    ".join([f"def call({self._header}{header}):", *fetches, *lines])
        namespace["MISS"] = self._miss
        exec(compile(source, "<fad generated>", "exec"), namespace)
        run = namespace.pop("call")
        names = tuple(self._attributes.get(name, name) for name in run.__code__.co_names)
        run.__code__ = run.__code__.replace(co_names=names)
        run.listing = Listing(source, self._attributes)
        return run

"""A function with a custom rule, and the rule itself, become opaque where they cannot be traced."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import capture, tree
from fad.capture.calls import opaque
from fad.capture.state.watcher import active_watcher
from fad.errors import EscapedTracerError, logging_refusals
from fad.runtime.compiled import name_of
from fad.runtime.conditions import Untraceable
from fad.runtime.typed import Function
from fad.tape import Maybe, Type, current
from fad.tape.dtypes import dtype_kind
from fad.trace.flat import Flat

REFUSED: Any = object()


def attempt(function: Function, *args: Any) -> Any:
    """The traced result, or REFUSED. An attempt that has left traces behind makes the whole trace start again."""
    watcher, builder = active_watcher(), current()
    if watcher is None:
        return function(*args)
    trace, code = watcher.trace, getattr(function, "__code__", type(function))
    if code in trace.untraceable:
        return REFUSED
    start, before = len(builder.equations), (watcher.effects, trace.volatile)
    with logging_refusals() as refused:
        try:
            result = capture.call(function, *args)
            if not refused:
                return result
        except Exception as error:
            if not refused or isinstance(error, EscapedTracerError):
                raise
    if (watcher.effects, trace.volatile) != before:
        raise Untraceable(code)
    builder.forget_from(start)
    return REFUSED


def called(function: Function, args: Sequence[Any], rule: Function | None = None, **options: Any) -> Any:
    """The opaque call of a function, or of one that stands in for a `rule`."""
    watcher, name = active_watcher(), name_of(rule or function)
    assert watcher is not None
    refusal = (
        f"fad cannot trace {name}, so it can give no derivative beyond that of the custom rule.",
        "Call the untraceable code through a function with a custom rule of its own.",
    )
    return opaque.call(watcher, function, args, {}, name, refusal=refusal, **options)


@dataclass(frozen=True)
class _Expected:
    """The tree that a rule has to return."""

    structure: tree.Structure
    types: dict[int, Type]  # of the leaves that have a derivative, by position
    names: tuple[str, str]

    def numbers(self, function: Function, *args: Any) -> list[np.ndarray]:
        leaves = tree.leaves_like(self.structure, function(*args), *self.names)
        return [
            np.zeros(*type) if leaves[place] is None else np.asarray(leaves[place], type.dtype)
            for place, type in self.types.items()
        ]


def linear_rule(
    function: Function, args: Sequence[Any], rule: Function, model: Flat, names: tuple[str, str]
) -> list[Maybe]:
    """The derivatives of `model` that an opaque function gives. It is linear in its last argument."""
    types = {
        place: x.type
        for place, x in zip(model.places, model.numbers, strict=True)
        if dtype_kind(x.dtype) in "fc"
    }
    numbers = functools.partial(_Expected(model.structure, types, names).numbers)
    like = [np.broadcast_to(np.zeros((), type.dtype), type.shape) for type in types.values()]
    found = iter(called(numbers, [function, *args], rule, like=like, linear=args[-1]))
    return [next(found).atom if place in types else None for place in model.places]

"""Checks that two trees which must be interchangeable are: a loop's carries, or the results of two branches."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fad import ops, tree
from fad.errors import DTypeError, ShapeError, TreeError
from fad.tape import BOOL, Atom
from fad.tape.dtypes import yields_to
from fad.tape.sizes import agree
from fad.trace.flat import Flat, traced
from fad.trace.lifting import convert, wrap
from fad.trace.statics import static_key
from fad.trace.tracer import Kind

Names = tuple[str, str]


def _mismatch(names: Names, where: str, first: Any, second: Any) -> Exception:
    kind = ShapeError if np.shape(first) != np.shape(second) else DTypeError
    return kind(
        f"{names[0]} and {names[1]} differ at {where}: the one is {tree.describe(first)} "
        f"and the other {tree.describe(second)}.",
        "Give them the same shape and dtype, for example with np.zeros or .astype.",
    )


def agreed(own: Flat, other: Flat, names: Names) -> Flat:
    """`own`, with its Python numbers converted to what `other` has in their places. Unchanged if there are none."""
    tree.check_same(other.structure, own.structure, *names)
    numeric = set(own.places) & set(other.places)
    for place, (a, b) in enumerate(zip(own.leaves, other.leaves, strict=True)):
        if place not in numeric and static_key(a) != static_key(b):
            where = tree.show_path(own.structure.paths()[place])
            raise TreeError(
                f"{names[0]} and {names[1]} differ at {where}: {a!r} and {b!r}.", "Only numbers may change."
            )
    numbers = list(own.numbers)
    for k, (a, b) in enumerate(zip(own.numbers, other.numbers, strict=True)):
        if not agree(a.shape, b.shape):
            raise _mismatch(names, own.path(k), a, b)
        if a.kind is Kind.NUMBER and yields_to(a.dtype, b.dtype):
            if (a.dtype, a.kind) != (b.dtype, b.kind):
                numbers[k] = wrap(convert(a, b.dtype), b.kind)
        elif a.dtype != b.dtype and not (b.kind is Kind.NUMBER and yields_to(b.dtype, a.dtype)):
            raise _mismatch(names, own.path(k), a, b)
    return (
        own
        if all(a is b for a, b in zip(numbers, own.numbers, strict=True))
        else dataclasses.replace(own, numbers=numbers)
    )


def check_plain(structure: tree.Structure, leaves: list[Any], other: Any, names: Names) -> list[Any]:
    """The same demands outside a trace, of a tree that is already taken apart. Gives the other's leaves."""
    others = tree.leaves_like(structure, other, names[1], names[0])
    for place, (a, b) in enumerate(zip(leaves, others, strict=True)):
        if tree.is_numeric(a) and tree.is_numeric(b):
            is_typed = hasattr(a, "dtype") and hasattr(b, "dtype")
            if getattr(a, "shape", ()) != getattr(b, "shape", ()) or (is_typed and a.dtype != b.dtype):
                raise _mismatch(names, tree.show_path(structure.paths()[place]), a, b)
    return others


def check_key_order(first: Any, second: Any, names: Names, path: tree.Path = ()) -> None:
    """For two trees that match. Python can see the order of a dict, and a trace has to settle on one."""
    if isinstance(first, dict) and list(first) != list(second):
        raise TreeError(
            f"{names[0]} and {names[1]} have their keys in different orders at {tree.show_path(path)}: "
            f"{list(first)} and {list(second)}.",
            "Build both dicts in the same order.",
        )
    ours, level = tree.children(first)
    if not (level.is_leaf() or tree.is_sealed(first)):
        for key, a, b in zip(level.entries(), ours, tree.children(second)[0], strict=True):
            check_key_order(a, b, names, (*path, key))


def traced_truth(value: Any, what: str) -> Atom:
    test = traced(value) if tree.is_numeric(value) or isinstance(value, bool) else None
    if test is None or test.size != 1:
        raise ShapeError(
            f"{what} must be one truth value, not {tree.describe(value)}.", "Use np.any or np.all."
        )
    return ops.cast(ops.reshape(test.atom, ()), BOOL)

"""A tree as named tensors and a description in JSON."""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
import pathlib
from typing import Any

import numpy as np

from fad import tree
from fad.buffer.contents import Leaf
from fad.buffer.gradbuffer import GradBuffer
from fad.buffer.layout import Mode
from fad.buffer.ledger import CARRIED, EMPTY, FRESH, NOTHING, SKIPPED, TAKEN
from fad.errors import DTypeError
from fad.optim.state import Origin, State, origin_of
from fad.tape.dtypes import dtype_kind
from fad.trace.leaves import as_host
from fad.tree import Path

SEEN = {NOTHING: "nothing", SKIPPED: "skipped", TAKEN: "taken"}
HELD = {EMPTY: "nothing", FRESH: "fresh", CARRIED: "carried"}
_CONTAINERS: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    collections.deque: "deque",
    dict: "dict",
    collections.defaultdict: "dict",
    collections.OrderedDict: "ordered dict",
    State: "optimiser state",
    GradBuffer: "buffer",
}


def container_kind(value: Any) -> str | None:
    """None for a leaf."""
    if type(value) in _CONTAINERS:
        return _CONTAINERS[type(value)]
    if isinstance(value, State) and origin_of(value) != Origin():
        return _CONTAINERS[State]
    if tree.children(value)[1].is_leaf():
        return None
    return "record" if dataclasses.is_dataclass(value) or hasattr(value, "_fields") else "custom"


def fields_of(record: Any) -> list[str]:
    return list(record._fields) if hasattr(record, "_fields") else tree.children(record)[1].entries()


def dotted(path: Path) -> str:
    """A tensor's name, in the style of PyTorch's state_dict."""
    return ".".join(map(str, path)).encode(errors="backslashreplace").decode() or "value"


def static(value: Any, path: Path) -> Any:
    """A dict's key, or a leaf that is not an array."""
    match value:
        case Mode():
            return {"kind": "mode", "value": value.value}
        case enum.Enum():
            return {"kind": "enum", "class": type(value).__name__, "name": value.name}
        case np.generic() if dtype_kind(value.dtype) in "biufcSU":
            return static(value.item(), path)
        case None | bool() | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else {"kind": "float", "value": repr(value)}
        case complex():
            return {"kind": "complex", "parts": [static(value.real, path), static(value.imag, path)]}
        case bytes():
            return {"kind": "bytes", "value": value.hex()}
        case pathlib.PurePath():
            return {"kind": "path", "value": str(value)}
        case np.dtype() if dtype_kind(value) in "biufc":
            return {"kind": "dtype", "value": value.name}
        case tuple():
            return {"kind": "tuple", "items": [static(item, path) for item in value]}
        case set() | frozenset():
            kind = "set" if isinstance(value, set) else "frozenset"
            return {"kind": kind, "items": sorted((static(item, path) for item in value), key=repr)}
        case _ if callable(value) and hasattr(value, "__name__"):
            return {"kind": "function", "name": value.__name__}
    raise DTypeError(
        f"the tree holds a {type(value).__name__} at {tree.show_path(path)}, which cannot be saved.",
        "Save its contents as arrays, numbers and strings, in dicts, lists, tuples or dataclasses.",
    )


class Encoder:
    """`node` gives a description, and leaves the arrays that it names in `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}

    def node(self, value: Any, path: Path) -> Any:
        if isinstance(value, Leaf):
            return self._gradient(value, path)
        match kind := container_kind(value):
            case None:
                return self._leaf(value, path)
            case "buffer":
                return self._buffer(value, path)
            case "dict" | "ordered dict":
                keys = [static(key, path) for key in value]
                return {"kind": kind, "keys": keys, "items": self._items(value.values(), value, path)}
            case "optimiser state":
                steps, moments = self._items(value, value._fields, path)
                rule, carry = origin_of(value)
                return {"kind": kind, "steps": steps, "moments": moments, "carry": carry, "rule": rule}
        items, structure = tree.children(value)
        keys = fields_of(value) if kind == "record" else structure.entries()
        node = {"kind": kind, "items": self._items(items, keys, path)}
        if kind == "record":
            return {**node, "class": type(value).__name__, "fields": keys}
        return {**node, "maxlen": value.maxlen} if kind == "deque" else node

    def _items(self, values: Any, keys: Any, path: Path) -> list[Any]:
        return [self.node(value, (*path, key)) for value, key in zip(values, keys, strict=True)]

    def _leaf(self, value: Any, path: Path) -> Any:
        if not tree.is_numeric(value) or type(value) in (int, float, complex):
            return static(value, path)
        value = as_host(value, f"the leaf at {tree.show_path(path)}")
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return {"kind": kind, "tensor": self._tensor(value, path)}

    def _tensor(self, array: Any, path: Path) -> Any:
        """Its name. safetensors has no complex128, so that is stored as pairs of floats, and the name says so."""
        if np.asarray(array).dtype.name == "complex128":
            pairs = np.require(array, np.complex128, "C")[..., None].view(np.float64)
            return {"pairs": self._tensor(pairs, path)}
        name = dotted(path)
        while name in self.tensors or name == "__metadata__":
            name = f"{name}#{len(self.tensors)}"
        self.tensors[name] = np.asarray(array)
        return name

    def _buffer(self, buffer: GradBuffer, path: Path) -> Any:
        buffer._check_unspent("saved")
        contents = buffer._contents()
        return {
            "kind": "buffer",
            "reduction": contents.reduction,
            "weight": static(contents.weight, path),
            "count": contents.count,
            "skipped": contents.skipped,
            "unit": contents.unit,
            "leaves": self.node(contents.leaves, path),
        }

    def _gradient(self, leaf: Leaf, path: Path) -> Any:
        rows = {} if leaf.rows is None else {"rows": self._tensor(leaf.rows, (*path, "rows"))}
        return rows | {
            "kind": "gradient",
            "shape": list(leaf.type.shape),
            "dtype": leaf.type.dtype.name,
            "mode": leaf.mode.value,
            "weight": static(leaf.weight, path),
            "seen": SEEN[leaf.seen],
            "held": HELD[leaf.held],
            "present": leaf.is_present,
            "tensor": None if leaf.total is None else self._tensor(leaf.total, path),
        }

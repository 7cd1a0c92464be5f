"""A tree from its description, checked against `like`. Nothing is imported or called by a name in the file."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import json
import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fad import tree
from fad.buffer.contents import Contents, Leaf
from fad.buffer.gradbuffer import GradBuffer
from fad.buffer.layout import Mode, Slot, has_rows, is_integer
from fad.errors import ArgumentError, DTypeError, FadError, ShapeError, TreeError
from fad.optim import rules
from fad.optim.state import Origin, State, made_by, origin_of
from fad.storage.encoding import HELD, SEEN, container_kind, dotted, fields_of, static
from fad.storage.files import File
from fad.tape import Type
from fad.tape.dtypes import dtype_kind, is_bfloat16, named
from fad.trace.copies import fresh
from fad.trace.leaves import as_host
from fad.tree import Path

MAX_FIELDS = 10_000  # over all the classes that are made to stand in for the user's
_SAME = "Pass a `like` with the tree, shapes and dtypes of what was saved."
_SEEN = {word: code for code, word in SEEN.items()}
_HELD = {word: code for code, word in HELD.items()}
_DTYPES = {"bfloat16", *(np.dtype(code).name for code in "?bhiqBHIQefdFD")}


@functools.lru_cache(maxsize=1024)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """A named tuple keeps a record's leaves in their order, on which an optimiser's state relies."""
    return collections.namedtuple(name if name.isidentifier() else "Record", fields, rename=True)


def _check_type(file: File, saved: Any, like: Any, path: Path) -> None:
    """`saved` and `like` are numbers, arrays or Types."""
    python_numbers = type(saved) in (int, float) and type(like) in (int, float)
    if like is None or python_numbers:
        return
    found, wanted = _type_of(saved), _type_of(like)
    # A Python number is weakly typed, as where `best = min(best, loss)` starts from inf.
    is_weak = not {type(saved), type(like)}.isdisjoint((int, float, complex))
    kinds = {dtype_kind(found.dtype), dtype_kind(wanted.dtype)}
    if found != wanted and not (
        is_weak and found.shape == wanted.shape and (kinds in ({"f"}, {"c"}) or kinds <= {"i", "u"})
    ):
        raise (DTypeError if found.shape == wanted.shape else ShapeError)(
            f"{file.path} does not match `like` at {tree.show_path(path)}:\n"
            f"the file holds {found} and `like` has {wanted}.",
            _SAME,
        )


def _type_of(value: Any) -> Type:
    if isinstance(value, Type):
        return value
    array = np.asarray(
        value if isinstance(value, np.ndarray | np.generic | int) else as_host(value, "`like`")
    )
    return Type(array.shape, array.dtype.newbyteorder("="))


def _foreign(array: np.ndarray, like: Any) -> np.ndarray:
    """Another program's bfloat16 becomes float32, unless `like` asks for it as it is."""
    is_widened = is_bfloat16(array.dtype) and (like is None or not is_bfloat16(_type_of(like).dtype))
    return array.astype(np.float32) if is_widened else array


def plain(file: File, like: Any, strict: bool) -> Any:
    """The tensors of a file that fad did not write: as a dict, or in the tree of `like` by their dotted names."""
    if like is None:
        return {name: _foreign(file.take(name), None) for name in sorted(file.unread)}
    leaves, structure = tree.flatten(like)
    paths = structure.paths()
    places = {dotted(paths[place]): place for place, leaf in enumerate(leaves) if tree.is_numeric(leaf)}
    if (strict and file.unread != set(places)) or len(places) != sum(map(tree.is_numeric, leaves)):
        only_file, only_like = sorted(file.unread - set(places)), sorted(set(places) - file.unread)
        raise TreeError(
            f"{file.path} does not match `like`: only the file has {only_file[:8]}, and only `like` {only_like[:8]}.",
            "Each array in `like` needs a tensor of its own, named by its path with dots between the keys. "
            "To load those that match, pass strict=False.",
        )
    for name, place in places.items():
        array = _foreign(file.take(name), leaves[place]) if name in file.unread else fresh(leaves[place])
        _check_type(file, array, leaves[place], paths[place])
        leaves[place] = array
    return structure.unflatten(leaves)


class Decoder:
    """Walks the description and `like` together. A `like` of None matches anything."""

    def __init__(self, file: File, strict: bool) -> None:
        self._file, self._is_strict = file, strict
        self._classes: set[tuple[str, tuple[str, ...]]] = set()
        self._fields = 0
        self._in_buffer = False

    def whole(self, node: Any, like: Any) -> Any:
        value = self._node(node, like, ())
        if self._file.unread and (self._is_strict or like is None):
            raise self._file.damaged(f"its tree has no place for the tensor {min(self._file.unread)!r}")
        return value

    def _invalid(self, path: Path) -> FadError:
        return self._file.damaged(f"the description of its tree is not valid at {tree.show_path(path)}")

    def _mismatch(self, saved: str, wanted: str, path: Path) -> FadError:
        return TreeError(
            f"{self._file.path} does not match `like` at {tree.show_path(path)}:\n"
            f"the file holds {saved} and `like` has {wanted}.",
            _SAME,
        )

    def _needs_like(self, saved: str, path: Path) -> FadError:
        return ArgumentError(
            f"{self._file.path} holds {saved} at {tree.show_path(path)}, which only your program can supply.",
            "Pass like=, a tree that has it in that place.",
        )

    def _node(self, node: Any, like: Any, path: Path) -> Any:
        match node:
            case {"kind": "dict" | "ordered dict" as kind, "keys": list(keys), "items": list(items)}:
                self._check_kind(kind, like, path)
                return self._mapping(kind, keys, items, like, path)
            case {"kind": "list" | "tuple" | "deque" | "custom" as kind, "items": list(items)}:
                self._check_kind(kind, like, path)
                return self._sequence(node, items, like, path)
            case {"kind": "record", "class": str(name), "fields": list(fields), "items": list(items)}:
                self._check_kind("record", like, path)
                return self._record(name, fields, items, like, path)
            case {"kind": "optimiser state", "steps": steps, "moments": moments}:
                self._check_kind("optimiser state", like, path)
                with self._strictly():
                    fields = self._items([steps, moments], like, State._fields, path)
                return made_by(self._origin(node, like, path), *fields)
            case {"kind": "buffer"} if not self._in_buffer:
                self._check_kind("buffer", like, path)
                with self._strictly():
                    return self._buffer(node, like, path)
            case {"kind": "gradient"} if self._in_buffer:
                return self._gradient(node, like, path)
        return self._leaf(node, like, path)

    @contextlib.contextmanager
    def _strictly(self) -> Iterator[None]:
        """A buffer or a state counts its leaves together, so it cannot be loaded in part."""
        before, self._is_strict = self._is_strict, True
        yield
        self._is_strict = before

    def _origin(self, node: Any, like: Any, path: Path) -> Origin:
        rule, wanted = node.get("rule"), origin_of(like)
        if rule not in (None, *rules.NAMES):
            raise self._invalid(path)
        if rule and wanted.rule and rule != wanted.rule:
            raise self._mismatch(f"a state of {rule}", f"one of {wanted.rule}", path)
        return Origin(rule or wanted.rule, node.get("carry") is True or wanted.carries)

    def _matching(
        self, saved: dict[Any, Any], likes: Sequence[Any], keys: Sequence[Any], path: Path
    ) -> list[Any]:
        """For each of `like`'s children, the file's if it has one, and else a copy."""
        return [
            fresh(like) if saved.get(key) is None else self._node(saved[key], like, (*path, key))
            for key, like in zip(keys, likes, strict=True)
        ]

    def _check_kind(self, kind: str, like: Any, path: Path) -> None:
        if like is not None and (isinstance(like, Slot) or container_kind(like) != kind):
            shown = "named tuple or dataclass" if kind == "record" else kind
            raise self._mismatch(f"{'an' if shown[0] == 'o' else 'a'} {shown}", _described(like), path)

    def _items(
        self, nodes: list[Any], likes: Sequence[Any] | None, keys: Sequence[Any], path: Path
    ) -> list[Any]:
        rows = zip(nodes, [None] * len(nodes) if likes is None else likes, keys, strict=True)
        return [self._node(node, like, (*path, key)) for node, like, key in rows]

    def _mapping(self, kind: str, key_nodes: list[Any], items: list[Any], like: Any, path: Path) -> Any:
        own = {json.dumps(static(key, path)): key for key in like or ()}
        keys = [own[text] if (text := json.dumps(k)) in own else self._key(k, path) for k in key_nodes]
        saved = dict.fromkeys(keys)
        if not len(saved) == len(keys) == len(items):
            raise self._invalid(path)
        if like is None:
            pairs = zip(keys, self._items(items, None, keys, path), strict=True)
            return dict(pairs) if kind == "dict" else collections.OrderedDict(pairs)
        made = like.copy()
        if not self._is_strict:
            values = self._matching(
                dict(zip(keys, items, strict=True)), list(like.values()), list(like), path
            )
            made.update(zip(like, values, strict=True))
            return made
        if saved.keys() != like.keys():
            only_file, only_like = [k for k in saved if k not in like], [k for k in like if k not in saved]
            raise self._mismatch(f"the extra keys {only_file[:8]}", f"the extra keys {only_like[:8]}", path)
        if kind == "ordered dict" and keys != list(like):
            raise self._mismatch(f"the keys {keys[:8]}", "them in another order", path)
        made.clear()
        made.update(zip(keys, self._items(items, [like[key] for key in keys], keys, path), strict=True))
        return made

    def _sequence(self, node: Any, items: list[Any], like: Any, path: Path) -> Any:
        kind, positions = node["kind"], range(len(items))
        if like is not None:
            likes, structure = tree.children(like)
            if not self._is_strict:
                return structure.unflatten(
                    self._matching(dict(enumerate(items)), likes, range(len(likes)), path)
                )
            if len(likes) != len(items):
                raise self._mismatch(f"a {kind} of {len(items)}", f"one of {len(likes)}", path)
            return structure.unflatten(self._items(items, likes, positions, path))
        if kind == "custom":
            raise self._needs_like("a container of a registered class", path)
        values, maxlen = self._items(items, None, positions, path), node.get("maxlen")
        if kind != "deque":
            return values if kind == "list" else tuple(values)
        if maxlen is not None and not (_is_count(maxlen) and maxlen >= len(values)):
            raise self._invalid(path)
        return collections.deque(values, maxlen)

    def _record(self, name: str, fields: list[str], items: list[Any], like: Any, path: Path) -> Any:
        if len(fields) != len(items) or not all(type(field) is str for field in fields):
            raise self._invalid(path)
        if like is not None:
            likes, structure = tree.children(like)
            if not self._is_strict:
                saved = dict(zip(fields, items, strict=True))
                return structure.unflatten(self._matching(saved, likes, fields_of(like), path))
            if fields_of(like) != fields:
                raise self._mismatch(
                    f"a {name} of {fields}", f"a {type(like).__name__} of {fields_of(like)}", path
                )
            return structure.unflatten(self._items(items, likes, fields, path))
        if (signature := (name, tuple(fields))) not in self._classes:
            self._classes.add(signature)
            self._fields += len(fields) + 1
        if self._fields > MAX_FIELDS:
            raise self._needs_like("one of very many classes", path)
        try:
            kind = _stand_in(*signature)
        except (ValueError, SyntaxError):
            raise self._invalid(path) from None
        return kind(*self._items(items, None, fields, path))

    def _leaf(self, node: Any, like: Any, path: Path) -> Any:
        match node:
            case {"kind": "array" | "scalar" as kind, "tensor": name}:
                array = self._tensor(name, path)
                value = array if kind == "array" else array[()]
            case _:
                value = self._static(node, like, path)
        if like is None:
            return value
        if container_kind(like) is not None or tree.is_numeric(like) != tree.is_numeric(value):
            raise self._mismatch(tree.describe(value), _described(like), path)
        if tree.is_numeric(value):
            _check_type(self._file, value, like, path)
        return value

    def _tensor(self, name: Any, path: Path) -> np.ndarray:
        match name:
            case str():
                return self._file.take(name)
            case {"pairs": str(name)}:
                pairs = self._file.take(name)
                if pairs.dtype == np.float64 and pairs.shape[-1:] == (2,):
                    return pairs.view(np.complex128).reshape(pairs.shape[:-1])
        raise self._invalid(path)

    def _key(self, node: Any, path: Path) -> Any:
        match node:
            case {"kind": "tuple", "items": list(items)}:
                return tuple(self._key(item, path) for item in items)
            case {"kind": "set"}:
                raise self._invalid(path)
        return self._static(node, None, path)

    def _static(self, node: Any, like: Any, path: Path) -> Any:
        match node:
            case None | bool() | str() | int() | float():
                return node
            case {"kind": "float", "value": "inf" | "-inf" | "nan" as value}:
                return float(value)
            case {
                "kind": "complex",
                "parts": [float() | {"kind": "float"}, float() | {"kind": "float"}] as parts,
            }:
                return complex(*(self._static(part, None, path) for part in parts))
            case {"kind": "mode", "value": "accumulate" | "overwrite" | "frozen" as value}:
                return Mode(value)
            case {"kind": "bytes", "value": str(value)} if _is_hexadecimal(value):
                return bytes.fromhex(value)
            case {"kind": "path", "value": str(value)}:
                return pathlib.Path(value)
            case {"kind": "dtype", "value": str(value)} if value in _DTYPES:
                return named(value)
            case {"kind": "set" | "frozenset" as kind, "items": list(items)}:
                return (set if kind == "set" else frozenset)(self._key(item, path) for item in items)
            case {"kind": "enum", "class": str(kind), "name": str(name)}:
                if not isinstance(like, enum.Enum) or name not in type(like).__members__:
                    raise self._needs_like(f"{kind}.{name}", path)
                return type(like)[name]
            case {"kind": "function", "name": str(name)}:
                if like is None:
                    raise self._needs_like(f"the function {name}", path)
                if getattr(like, "__name__", None) != name:
                    raise self._mismatch(
                        f"the function {name}", getattr(like, "__name__", _described(like)), path
                    )
                return like
        raise self._invalid(path)

    def _weight(self, node: Any, path: Path) -> float:
        weight = self._static(node, None, path)
        if type(weight) is not float or not weight >= 0:
            raise self._invalid(path)
        return weight

    def _buffer(self, node: Any, like: GradBuffer | None, path: Path) -> GradBuffer:
        reduction, count, skipped = node.get("reduction"), node.get("count"), node.get("skipped")
        if reduction not in ("sum", "mean") or not (_is_count(count) and _is_count(skipped)):
            raise self._invalid(path)
        layout = None if like is None else like._layout
        if layout is not None and layout.reduction != reduction:
            raise self._mismatch(f"a {reduction!r} buffer", f"a {layout.reduction!r} one", path)
        self._in_buffer = True
        leaves = self._node(node.get("leaves"), layout and layout.tree_of(layout.slots), path)
        self._in_buffer = False
        kinds = {type(leaf) for leaf in tree.flatten(leaves, lambda x: isinstance(x, Leaf))[0]}
        if kinds - {type(None)} != {Leaf}:
            raise self._invalid(path)
        weight, unit = self._weight(node.get("weight"), path), self._weight(node.get("unit", 1.0), path)
        if not 0 < unit < math.inf or (reduction == "sum" and unit != 1):
            raise self._invalid(path)
        return GradBuffer._assemble(*Contents(leaves, reduction, weight, count, skipped, unit).parts())

    def _gradient(self, node: Any, like: Any, path: Path) -> Leaf:
        match node:
            case {
                "shape": list(shape),
                "dtype": str(dtype),
                "mode": "accumulate" | "overwrite" | "frozen" as mode,
                "seen": "nothing" | "skipped" | "taken" as seen,
                "present": bool(is_present),
                "tensor": name,
            } if _is_shape(shape) and dtype in _DTYPES:
                type = Type(tuple(shape), named(dtype))
            case _:
                raise self._invalid(path)
        if like is not None and not isinstance(like, Slot):
            raise self._mismatch(f"a gradient of {type}", _described(like), path)
        _check_type(self._file, type, like and like.type, path)
        total = None if name is None else self._tensor(name, path)
        is_missing = total is None and is_present and mode != "frozen"
        rows = self._rows(node["rows"], type, path) if "rows" in node else None
        stored = type if rows is None else Type((len(rows), *type.shape[1:]), type.dtype)
        if is_missing or (total is not None and (not is_present or _type_of(total) != stored)):
            raise self._invalid(path)
        if is_integer(type) and (mode != "frozen" or total is not None or rows is not None):
            raise self._invalid(path)
        held = node.get("held", "fresh" if total is not None and total.any() else "nothing")
        if held not in HELD.values():
            raise self._invalid(path)
        weight = self._weight(node.get("weight"), path)
        return Leaf(type, Mode(mode), total, weight, _SEEN[seen], is_present, _HELD[held], rows)

    def _rows(self, name: Any, type: Type, path: Path) -> np.ndarray:
        if not isinstance(name, str) or not has_rows(type):
            raise self._invalid(path)
        rows = self._file.take(name)
        is_valid = rows.ndim == 1 and rows.dtype.kind == "i" and np.all((rows >= 0) & (rows < type.shape[0]))
        if not is_valid or len(np.unique(rows)) < len(rows):
            raise self._invalid(path)
        return rows


def _described(like: Any) -> str:
    return f"a gradient of {like.type}" if isinstance(like, Slot) else tree.describe(like)


def _is_hexadecimal(text: str) -> bool:
    return not len(text) % 2 and set(text) <= set("0123456789abcdef")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**53


def _is_shape(shape: list[Any]) -> bool:
    return len(shape) <= 64 and all(map(_is_count, shape)) and math.prod(n or 1 for n in shape) < 2**53

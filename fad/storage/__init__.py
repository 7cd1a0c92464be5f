"""Saving and loading trees, as safetensors files whose metadata describes the tree. docs/buffers.md has the format."""

from __future__ import annotations

import json
import os
from typing import Any

from fad.errors import ArgumentError, FadError, FileFormatError, UnsupportedError
from fad.storage import files
from fad.storage.decoding import Decoder, plain
from fad.storage.encoding import Encoder
from fad.trace.trace import active_trace

__all__ = ["load", "save"]

VERSION = 2
MAX_NODES = 500_000  # bounds the memory that parsing a description can take


def _is_oversized(description: str) -> bool:
    return description.count("{") + description.count("[") > MAX_NODES


def _checked_path(path: Any, name: str) -> str:
    if active_trace():
        raise UnsupportedError(f"fad.{name} cannot run inside a compiled function.", "Call it outside.")
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"fad.{name} takes a file's path first, not a {type(path).__name__}.")
    return os.fsdecode(path)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a tree of arrays, plain values, optimiser states and buffers. An earlier file is replaced atomically."""
    file, encoder = _checked_path(path, "save"), Encoder()
    try:
        description = json.dumps(encoder.node(tree, ()), separators=(",", ":"), allow_nan=False)
    except RecursionError:
        raise ArgumentError("this tree contains itself, or is nested too deeply to be saved.") from None
    if _is_oversized(description):
        raise ArgumentError(f"this tree has too many parts to be saved in {file}.", files.FEWER_LEAVES)
    files.write(file, encoder.tensors, {"fad.version": str(VERSION), "fad.tree": description})


def load(path: str | os.PathLike[str], like: Any = None, *, strict: bool = True) -> Any:
    """The tree that `save` wrote, or a dict of the tensors in any other safetensors file. It runs no code.

    The file must match `like` in tree, shapes and dtypes, and takes its classes and functions from it.
    `None` anywhere in `like` matches anything. Unless `strict`, what only the file has is ignored, and what
    only `like` has is copied from it.
    """
    with files.reading(_checked_path(path, "load")) as file:
        version, description = file.metadata.get("fad.version"), file.metadata.get("fad.tree")
        if version is None and description is None:
            return plain(file, like, strict)
        if version is None or description is None or _is_oversized(description):
            raise file.damaged("the description of its tree is incomplete or too large")
        if version not in map(str, range(1, VERSION + 1)):
            raise FileFormatError(
                f"{file.path} is in version {version[:20]} of fad's format, and this release reads up to {VERSION}.",
                "Upgrade fad to load it.",
            )
        try:
            return Decoder(file, strict).whole(json.loads(description), like)
        except FadError:
            raise
        except (ValueError, RecursionError):
            raise file.damaged("the description of its tree cannot be parsed") from None

"""safetensors files: writing one atomically, and reading one with errors that name the cause."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from fad.errors import ArgumentError, DTypeError, FileFormatError, OutOfMemoryError
from fad.storage.replacing import replacing
from fad.tape.dtypes import bfloat16

MAX_HEADER = 100_000_000  # bytes, which is safetensors' own limit
MAX_HEADER_WRITTEN = 16 * 2**20  # what every reader of version 1 accepts
FEWER_LEAVES = "Put long lists of numbers or of small arrays into one array."
_SIZE_FIELD = 8
_STORED_AS = {
    "BOOL": "u1",
    "BF16": "<u2",
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive, such as torch.save and np.savez write",
    b"\x93NUMPY": "a .npy file",
    b"\x89HDF": "an HDF5 file",
    b"\x80": "a pickle",
}


def _header_size(path: str) -> int:
    with open(path, "rb") as stream:
        return int.from_bytes(stream.read(_SIZE_FIELD), "little")


def write(path: str, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """The path always holds a whole file."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with replacing(path) as partial:
        try:
            # safetensors takes an array's memory as it lies, whatever the strides.
            save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and is unchanged: {error}") from None
        if _header_size(partial) > MAX_HEADER_WRITTEN:
            raise ArgumentError(f"this tree has too many parts to be saved in {path}.", FEWER_LEAVES)


class _Entry(NamedTuple):
    dtype: str
    shape: list[int]
    start: int


def _entries(handle: Any, start: int) -> Iterator[tuple[str, _Entry]]:
    """Tensors lie end to end, and the first number in a dtype's name is its width in bits."""
    for name in handle.offset_keys():
        tensor = handle.get_slice(name)
        entry = _Entry(tensor.get_dtype(), tensor.get_shape(), start)
        yield name, entry
        bits = re.search(r"\d+", entry.dtype)
        start += math.prod(entry.shape) * (int(bits[0]) if bits else 8) // 8


class File:
    """An open file whose tensors are known to fill it exactly. Each is read when it is asked for.

    NumPy does that reading, since safetensors panics if it cannot have the memory.
    """

    def __init__(self, path: str, stream: Any, handle: Any, header: int) -> None:
        self.path, self._stream = path, stream
        self.metadata: Mapping[str, str] = handle.metadata() or {}
        self._entries = dict(_entries(handle, _SIZE_FIELD + header))
        self.unread = set(self._entries)

    def damaged(self, cause: str) -> FileFormatError:
        return _damaged(self.path, cause)

    def take(self, name: str) -> np.ndarray:
        """No tensor is given twice, so a tree cannot take more memory than its file warrants."""
        if name not in self.unread:
            raise self.damaged(f"the tensor {name!r} is missing, or is used twice")
        self.unread.remove(name)
        dtype, shape, start = self._entries[name]
        if dtype not in _STORED_AS:
            raise DTypeError(
                f"{self.path} holds {name!r} as {dtype}, which NumPy has no dtype for.",
                "Convert it to float32 before saving it.",
            )
        try:
            array = np.empty(shape, _STORED_AS[dtype])
        except (ValueError, OverflowError) as error:
            raise self.damaged(f"the tensor {name!r} has an impossible shape ({error})") from None
        self._stream.seek(start)
        if self._stream.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:
            raise self.damaged(f"it is truncated, from the tensor {name!r} on")
        if dtype == "BF16":
            return array.view(bfloat16())
        return array.astype(bool) if dtype == "BOOL" else array


def _damaged(path: str, cause: str) -> FileFormatError:
    return FileFormatError(f"{path} is damaged: {cause}.", "Copy it again, or go back to an earlier file.")


def _checked_header_size(path: str, stream: IO[bytes]) -> int:
    """Refuses a foreign file or an oversized header from the first bytes alone."""
    start, size = stream.read(_SIZE_FIELD + 1), os.fstat(stream.fileno()).st_size
    if len(start) <= _SIZE_FIELD:
        raise _damaged(path, f"it is truncated to {size} bytes, or is not a safetensors file")
    if not start.endswith(b"{"):
        looks = [f": it looks like {what}" for magic, what in _FOREIGN.items() if start.startswith(magic)]
        raise FileFormatError(
            f"{path} is not a safetensors file{''.join(looks)}.",
            "fad.load reads what fad.save or safetensors wrote. From PyTorch, use safetensors.torch.save_file.",
        )
    header = int.from_bytes(start[:_SIZE_FIELD], "little")
    if _SIZE_FIELD + header > size:
        raise _damaged(path, f"it is truncated inside its header, at {size:,} of {header:,} bytes")
    if header > MAX_HEADER:
        raise FileFormatError(
            f"{path} has a header of {header:,} bytes, and the limit of the safetensors format is {MAX_HEADER:,}.",
            "Split its tensors among several files.",
        )
    return header


def _check_room_to_parse(stream: IO[bytes], header: int) -> None:
    """Raises MemoryError where Rust would abort the process. A JSON member takes it a few hundred bytes."""
    members = stream.read(header).count(b":")
    np.empty(5 * header + 400 * members, np.uint8)


def _first_cut(path: str) -> str | None:
    """The name of the first tensor that reaches beyond the end of the file."""
    header = _header_size(path)
    if header > 2**22:  # not worth the memory that parsing may take
        return None
    with open(path, "rb") as stream:
        text = stream.read(_SIZE_FIELD + header)[_SIZE_FIELD:]
    room = os.path.getsize(path) - _SIZE_FIELD - header
    try:
        entries = json.loads(text).items()
        ends = ((entry["data_offsets"][1], name) for name, entry in entries if name != "__metadata__")
        return min((end, name) for end, name in ends if end > room)[1]
    except (ValueError, TypeError, LookupError, RecursionError):
        return None


def _opened(path: str, stream: IO[bytes]) -> File:
    from safetensors import SafetensorError, safe_open

    header = _checked_header_size(path, stream)
    _check_room_to_parse(stream, header)
    try:
        handle = safe_open(path, "numpy")
    except SafetensorError as error:
        cut = _first_cut(path)
        cause = f"its header is inconsistent ({str(error)[:200]})"
        raise _damaged(
            path, cause if cut is None else f"it is truncated, from the tensor {cut!r} on"
        ) from None
    with handle:
        return File(path, stream, handle, header)


@contextlib.contextmanager
def reading(path: str) -> Iterator[File]:
    try:
        while True:
            with open(path, "rb") as stream:
                file = _opened(path, stream)
                # Otherwise a save came between the two openings, and the header is another file's.
                if os.path.samestat(os.fstat(stream.fileno()), os.stat(path)):
                    yield file
                    return
    except MemoryError:
        raise OutOfMemoryError(
            f"there is not enough memory to load {path}, which has {os.path.getsize(path):,} bytes.",
            "Free some memory, or raise the process's limit.",
        ) from None

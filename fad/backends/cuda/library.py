"""One of NVIDIA's optional libraries, called directly so that its work can be captured into a graph."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fad.errors import DeviceError, OutOfMemoryError

_NOT_INITIALISED = 1  # how cuBLAS and cuSOLVER report a lack of memory for a new handle


@dataclass(eq=False)
class Library:
    title: str
    signatures: Mapping[str, Sequence[Any]]  # every function returns a status
    no_memory: int  # the status for that

    @functools.cached_property
    def functions(self) -> Any:
        """None if the library is not installed."""
        try:
            from cuda import pathfinder

            found = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(self.title.lower()).abs_path)
            for name, parameters in self.signatures.items():
                getattr(found, name).argtypes = parameters
        except (ImportError, RuntimeError, OSError, AttributeError):
            return None
        return found

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.functions, name)(*arguments)
        if status == self.no_memory or (status == _NOT_INITIALISED and "Create" in name):
            raise OutOfMemoryError(
                f"the GPU has no memory left for {self.title}.", "Drop arrays that are no longer needed."
            )
        if status:
            raise DeviceError(f"{self.title}'s {name} failed with status {status}.")

    def new(self, name: str) -> ctypes.c_void_p:
        """The handle that a function creates."""
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle))
        return handle

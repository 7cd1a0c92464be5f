"""What the back end asks of a GPU, and the pool that its memory comes from.

All work goes to one stream, CUDA's legacy default, in the order of the calls. So memory may be handed
out again as soon as Python drops it, even while kernels that use it are still to run.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fad.errors import OutOfMemoryError
from fad.schedule.gpu.statements import LibraryCall

LEGACY_STREAM = 1  # its number in the driver, in DLPack and in __cuda_array_interface__

Launcher = Callable[[int, int, Sequence[int]], None]  # takes blocks, threads and the kernel's arguments
Caller = Callable[[Sequence[int]], None]  # takes the addresses of a library call's inputs and outputs
Cache = Callable[[str, Callable[[], bytes]], bytes]  # gives what is stored under a key, or makes it


class Allocation:
    """Device memory, which goes back to its pool with this object."""

    __slots__ = ("_device", "address", "is_exported", "nbytes")

    def __init__(self, device: Device, address: int, nbytes: int) -> None:
        self._device, self.address, self.nbytes = device, address, nbytes
        self.is_exported = False  # another library has seen it, and may be using it on another stream

    def __del__(self) -> None:
        (self._device._exported if self.is_exported else self._device._free)[self.nbytes].append(self.address)


class Device(abc.ABC):
    """Every method needs `with device.active()` around it."""

    number: int
    is_simulated = False

    def __init__(self, number: int) -> None:
        self.number = number
        self._lock = threading.RLock()
        self._free: dict[int, list[int]] = collections.defaultdict(list)  # addresses by size
        self._exported: dict[int, list[int]] = collections.defaultdict(list)

    def __repr__(self) -> str:
        return f"cuda:{self.number}"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._lock:
            yield

    def allocate(self, nbytes: int) -> Allocation:
        step = max(512, 1 << max(nbytes.bit_length() - 4, 0))
        size = max(nbytes + -nbytes % step, step)
        if self._free[size]:
            return Allocation(self, self._free[size].pop(), size)
        if self._exported[size]:
            address = self._exported[size].pop()
            self.wait_for_all_streams()
            return Allocation(self, address, size)
        found = self._reserve(size) if size < 2**63 else None
        if found is None:
            gc.collect()
            self.empty_pool()
            found = self._reserve(size) if size < 2**63 else None
        if found is None:
            raise OutOfMemoryError(
                f"{self} has no room for another {nbytes:,} bytes.",
                "Drop arrays that are no longer needed, donate arguments, or use smaller batches. "
                "fad.explain shows what a function stores.",
            )
        return Allocation(self, found, size)

    def empty_pool(self) -> None:
        unused = [
            a.pop()
            for pool in (self._free, self._exported)
            for a in list(pool.values())
            for _ in range(len(a))
        ]
        self.wait_for_all_streams()
        for address in unused:
            self._release(address)

    @abc.abstractmethod
    def _reserve(self, nbytes: int) -> int | None: ...

    @abc.abstractmethod
    def _release(self, address: int) -> None: ...

    @abc.abstractmethod
    def upload(self, target: int, source: np.ndarray) -> None:
        """`source` is contiguous, and may be changed once this returns."""

    @abc.abstractmethod
    def download(self, target: np.ndarray, source: int) -> None:
        """Waits for all earlier work."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abc.abstractmethod
    def load(self, module: str, names: Sequence[str], cache: Cache) -> dict[str, Launcher]:
        """Compiles NVVM IR. The code stays loaded for as long as any launcher lives."""

    def has_library(self, name: str) -> bool:
        return False

    def prepare(self, call: LibraryCall) -> Caller:
        """What the call needs, such as a plan, lasts as long as the result."""
        raise TypeError(f"{self} has no {call.library}")

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """A function that replays the launches of `work`, none of which has run. None if that cannot be had."""
        return None

    # The rest orders work among streams, which only a real device has.

    def wait_for_all_streams(self) -> None:
        return None

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work that the stream `earlier` has now."""
        return None

    def keep_until_done(self, owners: Any) -> None:
        """Keeps another library from reusing memory that the work so far still needs."""
        return None

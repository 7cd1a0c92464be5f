"""DeviceArray: an array in a GPU's memory, which other libraries can take without a copy."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from fad.backends.cuda import devices, dlpack
from fad.backends.cuda.device import LEGACY_STREAM, Allocation, Device
from fad.errors import DTypeError, IndexingError, ShapeError


class DeviceArray:
    """What `fad.to_device` and compiled functions give on a GPU. It is C-contiguous.

    Compute with it inside compiled functions. Outside them it can be sliced along its first axis,
    read with `float` or `np.asarray`, and handed on by DLPack or `__cuda_array_interface__`.
    """

    __slots__ = ("__weakref__", "_address", "_is_scalar", "_memory", "device", "dtype", "shape")
    __module__ = "fad"
    _is_on_gpu = True

    def __init__(
        self, device: Device, memory: Allocation, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0,
        is_scalar: bool = False,
    ) -> None:  # fmt: skip
        self.device, self._memory, self.shape, self.dtype = device, memory, shape, dtype
        self._address = memory.address + offset
        self._is_scalar = is_scalar  # on the host it would be a NumPy scalar

    @staticmethod
    def _empty(
        device: Device, shape: tuple[int, ...], dtype: np.dtype, is_scalar: bool = False
    ) -> DeviceArray:
        return DeviceArray(
            device, device.allocate(math.prod(shape) * dtype.itemsize), shape, dtype, 0, is_scalar
        )

    @staticmethod
    def _uploaded(device: Device, value: np.ndarray | np.generic) -> DeviceArray:
        dense = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        with device.active():
            array = DeviceArray._empty(device, dense.shape, dense.dtype, isinstance(value, np.generic))
            device.upload(array._address, dense)
        return array

    def _downloaded(self) -> Any:
        value = np.empty(self.shape, self.dtype)
        with self.device.active():
            self.device.download(value, self._address)
        return value[()] if self._is_scalar else value

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def copy(self) -> DeviceArray:
        with self.device.active():
            new = DeviceArray._empty(self.device, self.shape, self.dtype, self._is_scalar)
            self.device.copy(new._address, self._address, self.nbytes)
        return new

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> DeviceArray:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.device.number, self._downloaded())

    def block_until_ready(self) -> DeviceArray:
        """Waits for the device, as is needed before a clock is read."""
        with self.device.active():
            self.device.wait_for_all_streams()
        return self

    # ---- Views

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("an array without axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: int | slice) -> DeviceArray:
        if not self.shape or isinstance(key, bool) or not isinstance(key, int | np.integer | slice):
            raise _only_rows()
        try:
            picked = range(len(self))[key]
        except IndexError:
            raise IndexingError(f"index {key} is out of range for an axis of {len(self)}.") from None
        if isinstance(picked, range) and picked.step != 1:
            raise _only_rows()
        first, rows = (picked, ()) if isinstance(picked, int) else (picked.start, (len(picked),))
        offset = (
            self._address - self._memory.address + first * math.prod(self.shape[1:]) * self.dtype.itemsize
        )
        view = DeviceArray(
            self.device, self._memory, rows + self.shape[1:], self.dtype, offset, not rows + self.shape[1:]
        )
        return view if view.shape else view.copy()  # as NumPy's scalars are no views

    # ---- Reading, which waits for the device

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on a GPU cannot be read without a copy.")
        return np.asarray(self._downloaded(), dtype)

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"only an array of one element is a number, and this has shape {self.shape}.")
        return self._downloaded().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self._downloaded())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __eq__(self, other: Any) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: Any) -> Any:
        return np.asarray(self) != other

    def __format__(self, spec: str) -> str:
        return format(self._downloaded(), spec)

    def __repr__(self) -> str:
        values = np.array2string(np.asarray(self), separator=", ", prefix="DeviceArray(")
        return f"DeviceArray({values}, dtype={self.dtype}, device='{self.device}')"

    # ---- Other libraries

    def _interface(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self._address, False), "version": 3}

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.is_simulated:
            raise AttributeError("a simulated array is not in a GPU's memory")
        self._memory.is_exported = True
        data = self._address if self.size else 0, False
        return self._interface() | {"data": data, "strides": None, "stream": LEGACY_STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device.is_simulated else (dlpack.CUDA, self.device.number)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"this array is on {self.device}, and can be copied only to the host.")
            return dlpack.capsule_of_copy(np.asarray(self), max_version)
        array = self.copy() if copy else self
        array._memory.is_exported = True
        # None means the legacy stream, and so does the 0 that some libraries pass. -1 asks for no ordering.
        if stream is not None and int(stream) not in (0, -1):
            with self.device.active():
                self.device.order(LEGACY_STREAM, int(stream))
        return dlpack.capsule_for(
            array._interface(), array, self.__dlpack_device__(), max_version, bool(copy)
        )


def _only_rows() -> IndexingError:
    return IndexingError(
        "outside compiled code, a device array takes only an int or a slice without a step, along its first axis.",
        "Index it inside a function under fad.jit, or read it with fad.to_host.",
    )


def _restored(number: int, value: Any) -> DeviceArray:
    return DeviceArray._uploaded(devices.numbered(number), value)

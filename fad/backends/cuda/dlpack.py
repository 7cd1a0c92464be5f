"""Reads and makes DLPack capsules for device memory, by the layouts that dlpack.h fixes."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from fad.backends.cpython import capsule_address, capsule_name
from fad.tape.dtypes import bfloat16

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT = 4
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _opened(capsule: Any) -> tuple[_Tensor, bool]:
    """The tensor, and whether it is known to be writable."""
    address = capsule_address(capsule)
    if capsule_name(capsule) == b"dltensor":
        return _Tensor.from_address(address), False
    versioned = _Versioned.from_address(address)
    return versioned.tensor, not versioned.flags & _READ_ONLY


class Described(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements
    dtype: np.dtype | None  # None if NumPy has no such type
    is_writable: bool


def described(capsule: Any) -> Described:
    """The capsule stays unconsumed, so the memory is valid for as long as it lives."""
    tensor, is_writable = _opened(capsule)
    is_known = tensor.code in _KINDS and tensor.lanes == 1 and tensor.bits % 8 == 0
    dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}") if is_known else None
    return Described(
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        bfloat16() if (tensor.code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1) else dtype,
        is_writable,
    )


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__, self.owner = interface, owner


_IS_COPIED = 2


def _mark_copied(capsule: Any, max_version: Any) -> None:
    if max_version and max_version[0] >= 1:  # earlier capsules have no flags
        tensor, _ = _opened(capsule)
        _Versioned.from_address(ctypes.addressof(tensor) - _Versioned.tensor.offset).flags |= _IS_COPIED


def _capsule(array: np.ndarray, max_version: Any) -> Any:
    """NumPy exports no bfloat16, so it exports the bits, and the capsule is relabelled."""
    if array.dtype.kind != "V":
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(max_version=max_version)
    _opened(capsule)[0].code = _BFLOAT
    return capsule


def capsule_of_copy(copy: np.ndarray, max_version: Any) -> Any:
    """For a copy on the host, which is the consumer's alone."""
    capsule = _capsule(copy, max_version)
    _mark_copied(capsule, max_version)
    return capsule


def capsule_for(
    interface: dict[str, Any], owner: Any, device: tuple[int, int], max_version: Any, is_copy: bool
) -> Any:
    """NumPy makes it, from an array over the device's addresses that is never read, and so supplies its deleter."""
    capsule = _capsule(np.asarray(_Memory(interface, owner)), max_version)
    tensor, _ = _opened(capsule)
    tensor.device_type, tensor.device_number = device
    if 0 in interface["shape"]:
        tensor.data = 0
    if is_copy:
        _mark_copied(capsule, max_version)
    return capsule

"""Python's C API, through prototypes of fad's own: types set on `ctypes.pythonapi` would affect other libraries."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import binding

_NUMPY_SLOTS = {"PyArray_Scalar": 60, "PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182}


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_pointer = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def capsule_address(capsule: Any) -> int:
    return _pointer(capsule, capsule_name(capsule))


def address_of(name: str) -> int:
    """Of a function of Python's."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


type_slot = python_function("PyType_GetSlot", ctypes.c_size_t, ctypes.py_object, ctypes.c_int)


def link_python(symbols: Iterable[str]) -> None:
    """Gives LLVM those `symbols` that are "fad_" and the name of a function of Python's or NumPy's."""
    table = capsule_address(np._core._multiarray_umath._ARRAY_API)  # type: ignore[attr-defined]
    slots = ctypes.cast(table, ctypes.POINTER(ctypes.c_size_t))
    for name in (symbol.removeprefix("fad_") for symbol in symbols if symbol.startswith("fad_Py")):
        binding.add_symbol(
            f"fad_{name}", slots[_NUMPY_SLOTS[name]] if name in _NUMPY_SLOTS else address_of(name)
        )

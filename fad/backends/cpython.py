"""Python's C API, through prototypes of fad's own: types set on `ctypes.pythonapi` would affect other libraries."""

from __future__ import annotations

import ctypes
from typing import Any


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_pointer = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def capsule_address(capsule: Any) -> int:
    return _pointer(capsule, capsule_name(capsule))

"""Classes under numba's `jitclass`. A plain class with the same methods stands for each."""

from __future__ import annotations

import functools
from typing import Any


def _is_numbas(kind: type) -> bool:
    return str(kind.__module__).startswith("numba.experimental.jitclass")


def class_type_of(kind: type) -> Any:
    """numba's description of the class of an instance, whether that is real or was made in a trace. Else None."""
    if "_jit_class_" in vars(kind):
        return vars(kind)["_jit_class_"]
    return (
        vars(kind)["_numba_type_"].class_type if _is_numbas(kind) and "_numba_type_" in vars(kind) else None
    )


def is_boxed(kind: type) -> bool:
    """Whether instances keep their fields in numba's memory."""
    return "_numba_type_" in vars(kind) and _is_numbas(kind)


def is_jitclass(value: Any) -> bool:
    return isinstance(value, type) and _is_numbas(type(value))


@functools.cache
def twin(class_type: Any) -> type:
    members = dict(class_type.jit_methods)
    members |= {name: property(x.get("get"), x.get("set")) for name, x in class_type.jit_props.items()}
    members |= {name: staticmethod(x) for name, x in class_type.jit_static_methods.items()}
    module = class_type.jit_methods["__init__"].py_func.__module__
    return type(class_type.class_name, (), members | {"__module__": module, "_jit_class_": class_type})


def python_class(kind: type) -> type:
    """The class in which to look up the attributes of an instance."""
    return twin(class_type_of(kind)) if is_boxed(kind) else kind

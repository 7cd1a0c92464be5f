"""Whose code a function or a class is, which decides how far it is trusted."""

from __future__ import annotations

import enum
import functools
import os
import sys
import types
from typing import Any

import numpy as np

from fad.errors import FAD_FOLDER


class Origin(enum.Enum):
    USER = "rewritten and watched"
    FAD = "takes tracers, and reads nothing but its arguments"
    NUMERIC = "NumPy and SciPy"
    STRUCTURAL = "standard modules that handle a tracer like any other object"
    FOREIGN = "may read or change anything"


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # of a class's `__flags__`
_STANDARD = os.path.dirname(os.__file__) + os.sep


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_STRUCTURAL = names(
    "abc bisect builtins collections collections_abc contextlib copy copyreg dataclasses decimal "
    "enum fractions functools heapq inspect itertools numbers operator optree re string struct textwrap types typing "
    "warnings py_warnings pytest"
)
_NUMERIC = names("cmath math numpy scipy statistics")
# Packages that are mostly compiled code or global state, so that reading their source would gain nothing.
_FOREIGN = names(
    "IPython PIL astropy bytecode coverage cupy dask f2py h5py jax jaxlib llvmlite loguru matplotlib mpi4py mpmath "
    "numba pandas pint polars pyarrow pytest rich sklearn sympy tensorflow torch tqdm wandb xarray"
)


@functools.lru_cache(maxsize=4096)
def _origin(module: str, file: str | None) -> Origin:
    top = module.partition(".")[0]
    if top == "fad" and file is None:
        return Origin.FAD
    if file and file.startswith(FAD_FOLDER):
        return Origin.USER if file.startswith(FAD_FOLDER + "examples") else Origin.FAD
    # A user's own statistics.py is not the standard one.
    is_standard = top in sys.stdlib_module_names and (
        file is None or (file.startswith(_STANDARD) and "-packages" not in file) or not file.endswith(".py")
    )
    name = top.lstrip("_")
    if is_standard or top in ("numpy", "scipy", "optree", "_pytest"):
        if name in _NUMERIC:
            return Origin.NUMERIC
        return Origin.STRUCTURAL if name in _STRUCTURAL else Origin.FOREIGN
    if top.startswith("namedtuple_") and file is None:
        return Origin.STRUCTURAL
    return Origin.FOREIGN if name in _FOREIGN or name.startswith("cython") else Origin.USER


def of_namespace(namespace: dict[str, Any]) -> Origin:
    return _origin(str(namespace.get("__name__")), namespace.get("__file__"))


def module_name(thing: Any) -> str:
    """The module that defines a function, a method, a class or an instance's class. No user code is run."""
    kind = type(thing)
    if kind is types.FunctionType:
        return str(thing.__globals__.get("__name__"))
    if kind is types.MethodType:
        return module_name(thing.__func__)
    if issubclass(kind, type):
        return _module_of_class(thing)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return module_name(thing.__objclass__)
    if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        bound = thing.__self__
        if bound is None or issubclass(type(bound), types.ModuleType):
            return str(getattr(thing, "__module__", "builtins"))
        return module_name(bound if issubclass(type(bound), type) else type(bound))
    if kind is np.ufunc:  # one from np.frompyfunc may do anything
        return getattr(thing, "__module__", None) or (
            "" if "".join(thing.types)[:1] == "O" else "scipy.special"
        )
    if kind.__name__ == "fortran":  # from f2py, whose type names no module
        return "f2py"
    if kind is type(np.sum) or kind.__name__ == "cython_function_or_method":
        return str(thing.__module__)
    return module_name(kind)


def is_mutable(kind: type) -> bool:
    """Whether a class's attributes can be assigned, as those of a class written in Python can."""
    return bool(kind.__flags__ & _HEAP_TYPE) and not kind.__flags__ & _IMMUTABLE_TYPE


def _module_of_class(kind: type) -> str:
    name = type.__getattribute__(kind, "__module__")
    if type(name) is not str:
        return "_cython"
    if name == "builtins" and kind.__name__ == "SuperLU" and not is_mutable(kind):  # which names no module
        return "scipy.sparse.linalg"
    # A class that is made by `exec` or by a factory may claim a module that has never heard of it.
    if name in ("builtins", "types", "abc") and is_mutable(kind):
        return name if vars(sys.modules[name]).get(kind.__name__) is kind else "__main__"
    return name


def of(thing: Any) -> Origin:
    if type(thing) is types.FunctionType:
        return of_namespace(thing.__globals__)
    if thing is input or thing is breakpoint:
        return Origin.FOREIGN
    name = module_name(thing)
    return _origin(name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))

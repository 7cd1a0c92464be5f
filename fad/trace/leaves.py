"""Reads a numeric leaf of any library as a NumPy value, and says what type it has."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.errors import DTypeError, RangeError, user_source, warn_gradient
from fad.tape import INDEX, Type
from fad.tape.dtypes import bfloat16, checked_dtype
from fad.trace.tracer import Kind, Tracer

_ARITHMETIC = (
    *("array_ufunc", "array_function", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + stem for stem in ("add", "sub", "mul", "truediv", "pow", "matmul") for side in ("", "r", "i")),
)


class Transfers:
    to_host: Callable[[Any, str], Any]  # copies a GPU's array. The runtime sets it


def _has_own_arithmetic(kind: type) -> bool:
    if kind is np.ndarray or not issubclass(kind, np.ndarray):
        return False
    return any(getattr(kind, f"__{name}__") is not getattr(np.ndarray, f"__{name}__") for name in _ARITHMETIC)


def subclass_of(leaf: Any) -> type | None:
    """The class of an array that may have attributes or methods of its own."""
    return type(leaf) if isinstance(leaf, np.ndarray) and type(leaf) not in (np.ndarray, np.memmap) else None


def is_on_gpu(leaf: Any) -> bool:
    kind = type(leaf)
    if kind is np.ndarray or kind is float or kind is Tracer:
        return False
    if hasattr(kind, "_is_on_gpu") or hasattr(kind, "__cuda_ndarray__"):  # fad's own, and numba's
        return True
    if hasattr(kind, "__dlpack_device__"):
        with contextlib.suppress(BufferError, RuntimeError, ValueError):  # `as_host` says what is wrong
            return leaf.__dlpack_device__()[0] in (2, 13)  # CUDA's memory, plain and managed
        return False
    return hasattr(kind, "__cuda_array_interface__")


def from_dlpack(array: Any) -> np.ndarray:
    """NumPy's own refuses bfloat16, so that is read through its bits, or as JAX hands it out."""
    match str(getattr(array, "dtype", "")):
        case "torch.bfloat16":
            return np.from_dlpack(array.view(sys.modules["torch"].int16)).view(bfloat16())
        case "bfloat16":
            return np.asarray(array)
    return np.from_dlpack(array)


def as_host(leaf: Any, what: str = "an argument") -> Any:
    """A numeric leaf as a Python number, a NumPy scalar or a plain ndarray: a view, or a copy from a GPU."""
    kind = type(leaf)
    if kind is float or kind is complex:
        return leaf
    if kind is int:
        if not -(2**63) <= leaf < 2**63:
            raise RangeError(f"{what} is {leaf}, which does not fit an int64.", "Pass it as a float.")
        return leaf
    if is_on_gpu(leaf):
        return Transfers.to_host(leaf, what)
    if _has_own_arithmetic(kind) or hasattr(leaf, "_mask") or hasattr(leaf, "unit"):
        raise DTypeError(
            f"{what} is a {kind.__name__}, whose arithmetic is not that of a plain array.",
            "Pass np.asarray of it, and any mask as an array of its own.",
        )
    if not isinstance(leaf, np.ndarray | np.generic):
        if hasattr(leaf, "resolve_neg"):  # torch's DLPack export ignores a pending change of sign
            leaf = leaf.resolve_neg().resolve_conj()
        try:
            leaf = from_dlpack(leaf.detach() if hasattr(leaf, "detach") else leaf)
        except (BufferError, RuntimeError, TypeError) as error:
            shown = f"a {kind.__name__} of {getattr(leaf, 'dtype', 'unknown dtype')}"
            raise DTypeError(f"{what} is {shown} that NumPy cannot read: {error}") from None
    checked_dtype(np.asarray(leaf).dtype, what)
    return leaf if isinstance(leaf, np.generic) else np.asarray(leaf)


def warn_if_recorded(leaf: Any, what: str) -> None:
    """For a tensor in torch's graph, which ends where fad reads the tensor's memory."""
    torch = getattr(leaf, "requires_grad", False) and sys.modules.get("torch")
    if torch and isinstance(leaf, torch.Tensor) and torch.is_grad_enabled():
        warn_gradient(
            f"{what} is a torch tensor that requires grad, but torch's backward cannot see through this call.",
            "Wrap the function in fad.to_torch. If no gradient is to flow, pass tensor.detach() "
            "or call it under torch.no_grad().",
            user_source(),
        )


def kind_of(value: Any) -> Kind:
    if isinstance(value, np.ndarray):
        return Kind.ARRAY
    return Kind.SCALAR if isinstance(value, np.generic) else Kind.NUMBER


def type_of(value: Any) -> Type:
    """For what `as_host` returns."""
    if type(value) in (int, float, complex):
        return Type((), INDEX if type(value) is int else checked_dtype(type(value)))
    return Type(value.shape, checked_dtype(value.dtype))

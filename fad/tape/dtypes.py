"""The dtypes that fad computes in, their kinds and their promotion."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fad.errors import UnsupportedDTypeError

BOOL, INDEX, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
COMPLEX = np.dtype(np.complex128)
SINGLE, FLOAT16, BFLOAT16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
HALVES = frozenset({FLOAT16, BFLOAT16})  # only stored and moved: all arithmetic on them is float32's
NUMBERS = (bool, int, float, complex)  # Python's own, each able to stand for those before it


class Row(NamedTuple):
    number: type  # the Python type of one element
    total: np.dtype  # what sums and products are taken in


TABLE: dict[np.dtype, Row] = {
    BOOL: Row(bool, INDEX),
    **{np.dtype(f"int{bits}"): Row(int, INDEX) for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): Row(int, np.dtype(np.uint64)) for bits in (8, 16, 32, 64)},
    FLOAT16: Row(float, FLOAT16),
    BFLOAT16: Row(float, BFLOAT16),
    SINGLE: Row(float, SINGLE),
    FLOAT: Row(float, FLOAT),
    np.dtype(np.complex64): Row(complex, np.dtype(np.complex64)),
    COMPLEX: Row(complex, COMPLEX),
}
# NumPy has equal dtypes that are not one object, such as long and long long. This gives the table's own.
_CANONICAL = {spelling: dtype for dtype in TABLE for spelling in (dtype.newbyteorder(), dtype)}
LIMITS = {dtype: ml_dtypes.finfo(dtype) for dtype, row in TABLE.items() if row.number in (float, complex)}


def is_supported(dtype: np.dtype) -> bool:
    return dtype in _CANONICAL


def checked_dtype(dtype: Any, what: str = "an array") -> np.dtype:
    """The table's form of a dtype, in the machine's byte order."""
    dtype = np.dtype(dtype)
    if dtype not in _CANONICAL:
        raise UnsupportedDTypeError(
            f"{what} has dtype {dtype.name}, which fad does not support.",
            "fad computes in float64, float32, float16, bfloat16, complex128, complex64, the integer types and bool.",
        )
    return _CANONICAL[dtype]


def dtype_kind(dtype: np.dtype) -> str:
    """`dtype.kind`, but "f" for bfloat16 too, which NumPy files under raw bytes."""
    return "f" if dtype.type is ml_dtypes.bfloat16 else dtype.kind


def working(dtype: np.dtype) -> np.dtype:
    """The dtype that the arithmetic of this one is done in."""
    return SINGLE if dtype in HALVES else dtype


def yields_to(own: np.dtype, other: np.dtype) -> bool:
    """Whether a Python number of dtype `own` takes the other dtype, as an int takes float32."""
    return NUMBERS.index(TABLE[own].number) <= NUMBERS.index(TABLE[other].number)


def promote(kinds: Iterable[np.dtype | type]) -> np.dtype:
    """The common dtype by NumPy's rules. A Python type stands for a weakly typed number."""
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


def real_of(dtype: np.dtype) -> np.dtype:
    """That of a complex number's parts. Any other dtype is its own."""
    return _CANONICAL[np.dtype(f"f{dtype.itemsize // 2}")] if dtype.kind == "c" else dtype


def complex_of(dtype: np.dtype) -> np.dtype:
    return _CANONICAL[np.result_type(dtype, 1j)]

"""The dtypes that fad computes in, their kinds and their promotion.

Importing ml_dtypes takes as long as importing all of fad, so bfloat16 is known by its name until one is to be made.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fad.errors import UnsupportedDTypeError

BOOL, INDEX, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
COMPLEX = np.dtype(np.complex128)
SINGLE, FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)
NUMBERS = (bool, int, float, complex)  # Python's own, each able to stand for those before it


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def bfloat16() -> np.dtype:
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def named(dtype: Any) -> np.dtype:
    """`np.dtype`, which knows the name "bfloat16" only once ml_dtypes has been imported."""
    return bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)


class _Halves:
    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, np.dtype) and dtype.itemsize == 2 and dtype_kind(dtype) == "f"


HALVES = _Halves()  # only stored and moved: all arithmetic on them is float32's


class Row(NamedTuple):
    number: type  # the Python type of one element
    total: np.dtype  # what sums and products are taken in


class _Table(dict[np.dtype, Row]):
    def __missing__(self, dtype: np.dtype) -> Row:
        if not is_bfloat16(dtype):
            raise KeyError(dtype)
        return Row(float, dtype)


TABLE = _Table(
    {
        BOOL: Row(bool, INDEX),
        **{np.dtype(f"int{bits}"): Row(int, INDEX) for bits in (8, 16, 32, 64)},
        **{np.dtype(f"uint{bits}"): Row(int, np.dtype(np.uint64)) for bits in (8, 16, 32, 64)},
        FLOAT16: Row(float, FLOAT16),
        SINGLE: Row(float, SINGLE),
        FLOAT: Row(float, FLOAT),
        np.dtype(np.complex64): Row(complex, np.dtype(np.complex64)),
        COMPLEX: Row(complex, COMPLEX),
    }
)
# NumPy has equal dtypes that are not one object, such as long and long long. This gives the table's own.
_CANONICAL = {spelling: dtype for dtype in TABLE for spelling in (dtype.newbyteorder(), dtype)}


class Limits(NamedTuple):
    eps: float
    max: float
    smallest_subnormal: float


def float_limits(dtype: np.dtype) -> Limits:
    """As by `np.finfo`. That of ml_dtypes is Python that a trace could not watch."""
    if is_bfloat16(dtype):
        return Limits(2.0**-7, (2 - 2.0**-7) * 2.0**127, 2.0**-133)
    return Limits(*(float(getattr(np.finfo(dtype), name)) for name in Limits._fields))


def is_supported(dtype: np.dtype) -> bool:
    return dtype in _CANONICAL or is_bfloat16(dtype)


def checked_dtype(dtype: Any, what: str = "an array") -> np.dtype:
    """The table's form of a dtype, in the machine's byte order."""
    dtype = named(dtype)
    if dtype not in _CANONICAL:
        if is_bfloat16(dtype):
            return bfloat16()
        raise UnsupportedDTypeError(
            f"{what} has dtype {dtype.name}, which fad does not support.",
            "fad computes in float64, float32, float16, bfloat16, complex128, complex64, the integer types and bool.",
        )
    return _CANONICAL[dtype]


def dtype_kind(dtype: np.dtype) -> str:
    """`dtype.kind`, but "f" for bfloat16 too, which NumPy files under raw bytes."""
    return "f" if (kind := dtype.kind) == "V" and is_bfloat16(dtype) else kind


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

"""The switches of `fad.options`."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from fad.errors import ArgumentError


@dataclasses.dataclass(frozen=True)
class Options:
    debug_nans: bool = False
    strong_zero: bool = True
    disk_cache: bool = True
    memory_limit: int | None = None
    dynamic_shapes: bool = True
    matmul_precision: str = "float32"


# One object for each setting, so that a call's fast path compares them by identity.
_interned = {Options(): Options()}
current: ContextVar[Options] = ContextVar("fad.options", default=_interned[Options()])


@contextlib.contextmanager
def assigned(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def options(
    *,
    debug_nans: bool | None = None,
    strong_zero: bool | None = None,
    disk_cache: bool | None = None,
    memory_limit: float | None = None,
    dynamic_shapes: bool | None = None,
    matmul_precision: str | None = None,
) -> Iterator[None]:
    """Sets switches for this thread inside a `with` block. Those not named keep their values.

    debug_nans (False): raise at the line where a NaN first appears, in either sweep.
    strong_zero (True): in derivative rules, zero times anything is zero, even inf or NaN.
    disk_cache (True): keep compiled programs on disk for later processes.
    memory_limit (half of the machine's or container's memory): the bytes that a reverse sweep may save.
    dynamic_shapes (True): one program serves many lengths of an argument, and all that a mask selects.
    matmul_precision ("float32"): "bfloat16" lets float32 matrix products round their operands to that.
    """
    given = {
        "debug_nans": debug_nans,
        "strong_zero": strong_zero,
        "disk_cache": disk_cache,
        "dynamic_shapes": dynamic_shapes,
    }
    flags: dict[str, Any] = {k: bool(v) for k, v in given.items() if v is not None}
    changed = dataclasses.replace(current.get(), **flags)
    if memory_limit is not None:
        if (
            isinstance(memory_limit, bool)
            or not isinstance(memory_limit, numbers.Real)
            or not memory_limit >= 1
        ):
            raise ArgumentError(f"memory_limit must be a number of bytes, 1 or more, not {memory_limit!r}.")
        changed = dataclasses.replace(changed, memory_limit=int(min(memory_limit, 2**60)))
    if matmul_precision is not None:
        if not isinstance(matmul_precision, str) or matmul_precision not in ("float32", "bfloat16"):
            raise ArgumentError(
                f"matmul_precision must be 'float32' or 'bfloat16', not {matmul_precision!r}."
            )
        changed = dataclasses.replace(changed, matmul_precision=matmul_precision)
    with assigned(current, _interned.setdefault(changed, changed)):
        yield

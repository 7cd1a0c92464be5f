"""The compiled kernels in which SciPy's sparse products end, so that their Python can be traced through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fad.capture.state import origins
from fad.trace.lifting import lift
from fad.trace.tracer import FUNCTIONS


def _add_products(rows: Any, columns: Any, data: Any, x: Any, out: Any, width: int = 1) -> None:
    terms = lift(data)[:, None] * lift(x).reshape(-1, width)[columns]  # type: ignore[index]
    np.add.at(out.reshape(-1, width), rows, terms)


def _expanded(starts: Any, data: Any) -> Any:
    """For each stored entry, its row of a CSR matrix or its column of a CSC one."""
    return FUNCTIONS[np.searchsorted](lift(starts)[1:], FUNCTIONS[np.arange](len(data)), side="right")  # type: ignore[index]


def _csr(rows: int, columns: int, width: int, starts: Any, indices: Any, data: Any, x: Any, out: Any) -> None:
    _add_products(_expanded(starts, data), indices, data, x, out, width)


def _csc(rows: int, columns: int, width: int, starts: Any, indices: Any, data: Any, x: Any, out: Any) -> None:
    _add_products(indices, _expanded(starts, data), data, x, out, width)


def _dia(rows: int, columns: int, count: int, length: int, offsets: Any, data: Any, x: Any, out: Any) -> None:
    for offset, diagonal in zip(map(int, offsets), lift(data).reshape(count, length), strict=True):
        start, stop = max(offset, 0), min(rows + offset, columns, length)
        if start < stop:
            out[start - offset : stop - offset] += diagonal[start:stop] * x[start:stop]


_KERNELS: dict[str, Callable[..., None]] = {
    "csr_matvec": lambda rows, columns, *rest: _csr(rows, columns, 1, *rest),
    "csc_matvec": lambda rows, columns, *rest: _csc(rows, columns, 1, *rest),
    "csr_matvecs": _csr,
    "csc_matvecs": _csc,
    "coo_matvec": lambda count, *rest: _add_products(*rest),
    "dia_matvec": _dia,
}


def traced_form(function: Any) -> Callable[..., None] | None:
    is_kernel = origins.module_name(function) == "scipy.sparse._sparsetools"
    return _KERNELS.get(function.__name__) if is_kernel else None

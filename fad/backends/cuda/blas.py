"""Matrix products on cuBLAS, called directly so that they can be captured into a graph."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from fad.backends.cuda.device import Allocation
from fad.errors import DeviceError, OutOfMemoryError
from fad.schedule.gpu.products import leading
from fad.schedule.gpu.statements import Product

WORKSPACE_BYTES = (
    32 * 2**20
)  # what NVIDIA recommends for Hopper. With its own, cuBLAS would allocate in a capture.
_ALLOCATION_FAILED = 3

_MATRIX = (
    c_void_p,
    c_int,
    c_longlong,
)  # its address, leading dimension and distance to the next in the batch
_GEMM = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int)
_SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasSgemmStridedBatched": _GEMM,
    "cublasDgemmStridedBatched": _GEMM,
}


@functools.cache
def library() -> Any:
    """None if cuBLAS is not installed."""
    try:
        from cuda import pathfinder

        found = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        for name, parameters in _SIGNATURES.items():
            getattr(found, name).argtypes = parameters
    except (ImportError, RuntimeError, OSError, AttributeError):
        return None
    return found


def _call(name: str, *arguments: Any) -> None:
    status = getattr(library(), name)(*arguments)
    # Creating a handle reports a lack of memory as status 1, "not initialised".
    if status == _ALLOCATION_FAILED or (status == 1 and name == "cublasCreate_v2"):
        raise OutOfMemoryError(
            "the GPU has no memory left for cuBLAS.", "Drop arrays that are no longer needed."
        )
    if status:
        raise DeviceError(f"cuBLAS's {name} failed with status {status}.")


class Blas:
    """A handle in its default modes: scalars are read from the host at the call, and float32 is not rounded to TF32."""

    def __init__(self, workspace: Allocation) -> None:
        self._handle, self._workspace = c_void_p(), workspace
        self._stream: int | None = None
        _call("cublasCreate_v2", ctypes.byref(self._handle))

    def multiply(self, product: Product, addresses: Sequence[int], stream: int) -> None:
        if stream != self._stream:
            self._stream = None
            _call("cublasSetStream_v2", self._handle, stream)  # which also forgets the workspace
            _call("cublasSetWorkspace_v2", self._handle, self._workspace.address, WORKSPACE_BYTES)
            self._stream = stream
        order, matrices = [], []
        for region, address in zip((product.a, product.b, product.c), addresses, strict=True):
            layout = leading(region)
            assert layout is not None
            order.append(layout[0])
            matrices.append((address, layout[1], region.strides[0]))
        (count, m, n), k = product.c.shape, product.a.shape[2]
        # cuBLAS is column-major, so it sees a row-major c as its transpose, which is b' a'.
        first, second, m, n = (1, 0, n, m) if order[2] else (0, 1, m, n)
        is_single = product.c.buffer.dtype.itemsize == 4
        real = ctypes.c_float if is_single else ctypes.c_double
        _call(
            f"cublas{'S' if is_single else 'D'}gemmStridedBatched",
            self._handle,
            *(int(order[operand] != order[2]) for operand in (first, second)),
            *(m, n, k, ctypes.byref(real(1))),
            *(*matrices[first], *matrices[second], ctypes.byref(real(product.adds))),
            *(*matrices[2], count),
        )

"""Matrix products and triangular systems on cuBLAS."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p

import numpy as np

from fad.backends.cuda.device import Device
from fad.backends.cuda.library import Library
from fad.schedule.gpu.products import leading
from fad.schedule.gpu.statements import Product, Substitution

# What NVIDIA recommends for Hopper. With its own, cuBLAS would allocate in a capture.
_WORKSPACE_BYTES = 32 * 2**20
# Its address, its leading dimension, and the distance to the next in the batch.
_MATRIX = c_void_p, c_int, c_longlong
_GEMM = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int)
_TRSM = (c_void_p, *[c_int] * 6, c_void_p, c_void_p, c_int, c_void_p, c_int)
_LEFT = _PLAIN = 0  # CUBLAS_SIDE_LEFT and CUBLAS_OP_N

LIBRARY = Library(
    "cuBLAS",
    {
        "cublasCreate_v2": (c_void_p,),
        "cublasSetStream_v2": (c_void_p, c_void_p),
        "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
        "cublasSgemmStridedBatched": _GEMM,
        "cublasDgemmStridedBatched": _GEMM,
        "cublasDtrsm_v2": _TRSM,
        "cublasZtrsm_v2": _TRSM,
    },
    no_memory=3,
)


class Blas:
    """A handle in its default modes: scalars are read from the host at the call, and float32 is not rounded to TF32."""

    def __init__(self, device: Device) -> None:
        self._workspace, self._handle = device.allocate(_WORKSPACE_BYTES), LIBRARY.new("cublasCreate_v2")
        self._stream: int | None = None

    def _use(self, stream: int) -> None:
        if stream != self._stream:
            self._stream = None
            LIBRARY.call("cublasSetStream_v2", self._handle, stream)  # which also forgets the workspace
            LIBRARY.call("cublasSetWorkspace_v2", self._handle, self._workspace.address, _WORKSPACE_BYTES)
            self._stream = stream

    def substitute(self, call: Substitution, addresses: Sequence[int], stream: int) -> None:
        self._use(stream)
        regions = call.inputs + call.outputs
        count, n, columns, parts = regions[1].shape
        name, one = (
            f"cublas{'DZ'[parts - 1]}trsm_v2",
            np.ones(1, np.complex128),
        )  # aligned as cuDoubleComplex is
        flags = _LEFT, not call.is_lower, _PLAIN, call.unit
        for k in range(count):
            a, x = (
                address + 8 * k * region.strides[0]
                for address, region in zip(addresses, regions, strict=True)
            )
            LIBRARY.call(name, self._handle, *flags, n, columns, one.ctypes.data, a, n, x, n)

    def multiply(self, product: Product, addresses: Sequence[int], stream: int) -> None:
        self._use(stream)
        a, _, c = regions = product.inputs + product.outputs
        order, matrices = [], []
        for region, address in zip(regions, addresses, strict=True):
            layout = leading(region)
            assert layout is not None
            order.append(layout[0])
            matrices.append((address, layout[1], region.strides[0]))
        (count, m, n), k = c.shape, a.shape[2]
        # cuBLAS is column-major, so it sees a row-major c as its transpose, which is b' a'.
        first, second, m, n = (1, 0, n, m) if order[2] else (0, 1, m, n)
        is_single = c.buffer.dtype.itemsize == 4
        real = ctypes.c_float if is_single else ctypes.c_double
        LIBRARY.call(
            f"cublas{'S' if is_single else 'D'}gemmStridedBatched",
            self._handle,
            *(int(order[operand] != order[2]) for operand in (first, second)),
            *(m, n, k, ctypes.byref(real(1))),
            *(*matrices[first], *matrices[second], ctypes.byref(real(product.adds))),
            *(*matrices[2], count),
        )

"""A real GPU, through the CUDA driver. It shares the device's primary context with CuPy, torch and numba."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fad.backends.cuda import blas, fft, solver, toolkit
from fad.backends.cuda.device import LEGACY_STREAM, Cache, Caller, Device, Launcher
from fad.errors import DeviceError, OutOfMemoryError
from fad.schedule.gpu.statements import (
    CUBLAS,
    CUFFT,
    CUSOLVER,
    Factorisation,
    Fft,
    LibraryCall,
    Product,
    Substitution,
)

_WITHOUT_A_GPU = "Use backend='cpu', or set NUMBA_ENABLE_CUDASIM=1 to try the CUDA back end without a GPU."
LIBRARIES = {CUBLAS: blas.LIBRARY, CUFFT: fft.LIBRARY, CUSOLVER: solver.LIBRARY}
_T = TypeVar("_T")


def is_installed(library: str) -> bool:
    return LIBRARIES[library].functions is not None


@functools.cache
def _api() -> Any:
    toolkit.require_extra()
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"the NVIDIA driver cannot be loaded: {error}", _WITHOUT_A_GPU) from None
    if status:
        raise DeviceError(f"the NVIDIA driver finds no GPU that it can use ({status.name}).", _WITHOUT_A_GPU)
    _, supported = driver.cuDriverGetVersion()
    if supported // 1000 < driver.CUDA_VERSION // 1000:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {supported // 1000}, and the installed compiler is CUDA "
            f"{driver.CUDA_VERSION // 1000}'s.",
            f"Update the driver to one for CUDA {driver.CUDA_VERSION // 1000}.",
        )
    return driver


def _forked() -> DeviceError:
    return DeviceError("CUDA does not survive a fork.", "Start worker processes with the 'spawn' method.")


def _call(name: str, *arguments: Any) -> Any:
    """A driver function's result, if it has one."""
    status, *results = getattr(_api(), name)(*arguments)
    if status == _api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(
            f"the GPU has no memory left for {name}.", "Drop arrays that are no longer needed."
        )
    if (
        status == _api().CUresult.CUDA_ERROR_NOT_INITIALIZED
    ):  # cuInit succeeded, so that was in another process
        raise _forked()
    if status:
        raise DeviceError(f"the CUDA driver's {name} failed with {status.name}.")
    return results[0] if results else None


def current_number() -> int:
    """The device that another library has made current in this thread, or 0."""
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


class _Owned:
    """A handle of the driver's. A finaliser may run during a capture, so it only queues the release."""

    def __init__(self, gpu: Gpu, handle: Any, release: Callable[[Any], None]) -> None:
        self.handle = handle
        weakref.finalize(self, gpu._dropped.append, (release, handle))


class Gpu(Device):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        api, present = _api(), _call("cuDeviceGetCount")
        if number >= present:
            raise DeviceError(
                f"there is no cuda:{number}: this process sees {present} GPU{'s' * (present != 1)}."
            )
        device, attributes = _call("cuDeviceGet", number), api.CUdevice_attribute
        self.capability = (
            _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
            _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
        )
        self._context, self._process = _call("cuDevicePrimaryCtxRetain", device), os.getpid()
        self._stream = self._legacy = api.CUstream(LEGACY_STREAM)
        self._dropped: list[tuple[Callable[[Any], None], Any]] = []
        self._kept: collections.deque[tuple[Any, Any]] = collections.deque()  # until each one's event
        self._plans: weakref.WeakValueDictionary[fft.Layout, _Owned] = weakref.WeakValueDictionary()
        with self.active():
            # The legacy stream cannot be captured, and other threads' use of it would break a blocking one's capture.
            self._capturing = _call("cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            self._event = self._new_event()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise _forked()
        with self._lock:
            _call("cuCtxPushCurrent", self._context)
            try:
                self._tidy()
                yield
            finally:
                _api().cuCtxPopCurrent()

    def _tidy(self) -> None:
        if self._dropped:
            dropped = [self._dropped.pop(0) for _ in range(len(self._dropped))]
            _call("cuStreamSynchronize", self._legacy)  # a module's kernels may still be queued
            for release, handle in dropped:
                release(handle)
        while self._kept and _api().cuEventQuery(self._kept[0][0])[0] != _api().CUresult.CUDA_ERROR_NOT_READY:
            _call("cuEventDestroy", self._kept.popleft()[0])

    def number_of(self, address: int) -> int:
        """The device whose memory holds an address."""
        return int(
            _call(
                "cuPointerGetAttribute",
                _api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                address,
            )
        )

    # ---- Memory

    def _reserve(self, nbytes: int) -> int | None:
        try:
            return int(_call("cuMemAlloc", nbytes))
        except OutOfMemoryError:
            return None

    def _release(self, address: int) -> None:
        _call("cuMemFree", address)

    def empty_pool(self) -> None:
        self.wait_for_all_streams()
        self._tidy()  # dropped modules and graphs, and other libraries' arrays
        super().empty_pool()

    def _with_room(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Modules, libraries and launches take memory of their own, which the pool may be holding."""
        try:
            return work(*arguments)
        except OutOfMemoryError:
            if self._stream is self._capturing:
                raise
        gc.collect()
        self.empty_pool()
        return work(*arguments)

    def upload(self, target: int, source: np.ndarray) -> None:
        if source.nbytes:
            _call("cuMemcpyHtoD", target, source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, source: int) -> None:
        if target.nbytes:
            _call("cuMemcpyDtoH", target.ctypes.data, source, target.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            _call("cuMemcpyDtoDAsync", target, source, nbytes, self._stream)

    # ---- Kernels

    def load(self, module: str, names: Sequence[str], cache: Cache) -> dict[str, Launcher]:
        cc = self.capability
        key = f"sm {cc} {toolkit.version()} {hashlib.sha256(module.encode()).hexdigest()}"
        code = cache(key, lambda: toolkit.assemble(toolkit.to_ptx(module, cc), cc)[0])
        loaded = _Owned(
            self, self._with_room(_call, "cuModuleLoadData", code), functools.partial(_call, "cuModuleUnload")
        )
        return {
            name: functools.partial(
                self._launch,
                loaded,
                self._with_room(_call, "cuModuleGetFunction", loaded.handle, name.encode()),
            )
            for name in names
        }

    def _launch(self, module: _Owned, function: Any, blocks: int, threads: int, words: Sequence[int]) -> None:
        values = (ctypes.c_int64 * len(words))(*words)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        sizes = (blocks, 1, 1, threads, 1, 1, 0)  # the grid, the block, and no dynamic shared memory
        self._with_room(
            _call, "cuLaunchKernel", function, *sizes, self._stream, ctypes.addressof(pointers), 0
        )

    # ---- Libraries

    def has_library(self, name: str) -> bool:
        return is_installed(name)

    @functools.cached_property
    def _blas(self) -> blas.Blas:
        return self._with_room(blas.Blas, self)

    @functools.cached_property
    def _solver(self) -> solver.Solver:
        return self._with_room(solver.Solver, self)

    def _plan(self, layout: fft.Layout) -> _Owned:
        if (plan := self._plans.get(layout)) is None:
            release = functools.partial(fft.LIBRARY.call, "cufftDestroy")
            plan = self._plans[layout] = _Owned(self, self._with_room(fft.new_plan, layout), release)
        return plan

    def prepare(self, call: LibraryCall) -> Caller:
        match call:
            case Product():
                multiply = self._blas.multiply
                return lambda addresses: multiply(call, addresses, int(self._stream))
            case Substitution():
                substitute = self._blas.substitute
                return lambda addresses: substitute(call, addresses, int(self._stream))
            case Factorisation():
                return functools.partial(self._solver.factorise, call)
        assert isinstance(call, Fft)
        plan = self._plan(fft.Layout.of(call))
        return lambda addresses: fft.execute(plan.handle, call, addresses, int(self._stream))

    # ---- Graphs

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        api = _api()
        (status,) = api.cuStreamBeginCapture(
            self._capturing, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        if status:
            return None
        self._stream, is_whole = self._capturing, False
        try:
            with contextlib.suppress(DeviceError, OutOfMemoryError):
                work()
                is_whole = True
        finally:
            self._stream = self._legacy
            status, graph = api.cuStreamEndCapture(self._capturing)
        if status:
            return None
        status, executable = api.cuGraphInstantiate(graph, 0) if is_whole else (True, None)
        _call("cuGraphDestroy", graph)
        if status:
            return None
        owned = _Owned(self, executable, functools.partial(_call, "cuGraphExecDestroy"))
        return lambda: _call("cuGraphLaunch", owned.handle, self._legacy)

    # ---- Streams

    def _new_event(self) -> Any:
        return _call("cuEventCreate", _api().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)

    def wait_for_all_streams(self) -> None:
        _call("cuCtxSynchronize")

    def order(self, earlier: int, later: int) -> None:
        if earlier != later:
            _call("cuEventRecord", self._event, _api().CUstream(earlier))
            _call("cuStreamWaitEvent", _api().CUstream(later), self._event, 0)

    def keep_until_done(self, owners: Any) -> None:
        event = self._new_event()
        _call("cuEventRecord", event, self._legacy)
        self._kept.append((event, owners))

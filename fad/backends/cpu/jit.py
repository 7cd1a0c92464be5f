"""Turns an LLVM module into loaded machine code, with numba's code generator.

numba's Python front end is left out: loading its registries costs each process half a second, and
fad's programs arrive already typed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir
from numba.core import config
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen, get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

from fad.backends import signals
from fad.backends.llvm import half

RELEASE = "release"  # a module's function that frees what it keeps between calls, if it has one

# A child must not inherit LLVM from the middle of another thread's compile.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@contextlib.contextmanager
def _compiler() -> Iterator[None]:
    """Holds numba's lock, and puts off Python's signal handlers until the block ends.

    LLVM hands machine code over through ctypes callbacks. A KeyboardInterrupt raised in one is lost,
    and the code with it.
    """
    with signals.postponed(), global_compiler_lock:
        yield


@dataclass(frozen=True)
class Target:
    """What the generated code may assume of the processor."""

    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    fused_multiply_add: bool
    converts_float16: bool
    bfloat16_products: bool


@functools.cache
def target() -> Target:
    """The host, or the processor that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    cpu = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    has = set(features.split(","))
    x86 = binding.get_process_triple().startswith("x86")
    width = 64 if "+avx512f" in has else 32 if "+avx" in has else 16
    halves = {"+f16c", "+avx"} <= has or "+neon" in has, {"+avx512bf16", "+avx512vl", "+avx512f"} <= has
    return Target(cpu, features, width, 16 if x86 and width < 64 else 32, "+fma" in has or not x86, *halves)


class _Library(JITCodeLibrary):
    """One round of optimisation instead of numba's three: the code is already vectorised."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_interleaving = tuning.loop_unrolling = False
        passes = binding.create_pass_builder(self._codegen._tm, tuning)
        passes.getModulePassManager().run(self._final_module, passes)


class _Codegen(JITCPUCodegen):
    _library_class = _Library


class Code:
    """Loaded machine code. Its addresses are valid for as long as this object lives."""

    def __init__(self, library: Any) -> None:
        self._library = library
        address = self.address(RELEASE)
        self.release = ctypes.CFUNCTYPE(None)(address) if address else lambda: None
        if address:  # the library is an argument so that it outlasts the call
            weakref.finalize(self, lambda release, _: release(), self.release, library).atexit = False

    def address(self, name: str) -> int:
        with global_compiler_lock:
            return int(self._library.get_pointer_to_function(name))

    def to_bytes(self) -> bytes:
        with global_compiler_lock:
            _, _, (machine_code, bitcode) = self._library.serialize_using_object_code()
        return len(machine_code).to_bytes(8, "little") + machine_code + bitcode

    @staticmethod
    def from_bytes(data: bytes) -> Code:
        end = 8 + int.from_bytes(data[:8], "little")
        with _compiler():
            return Code(_Codegen("fad").unserialize_library(("fad", "object", (data[8:end], data[end:]))))


def new_module() -> ir.Module:
    module = (half.Module if target().converts_float16 else ir.Module)("fad")
    module.triple = binding.get_process_triple()
    return module


def compile_module(module: ir.Module) -> Code:
    # An engine for each module, so that dropping a program frees its code.
    with _compiler():
        library = _Codegen("fad").create_library("fad")
        library.enable_object_caching()
        library.add_ir_module(module)
        library.finalize()
    return Code(library)

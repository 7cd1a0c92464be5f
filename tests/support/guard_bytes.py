"""Runs programs with guard bytes around all of their memory, where malloc's padding would hide a stray store.

Inside `guarded()`, a program works on copies of its arguments and results, and its scratch, stack and growing
buffers lie apart. Memory that it has not written holds NaNs. That holds on the CPU and on the CUDA emulator.
"""

import contextlib
import ctypes
import dataclasses
from unittest import mock

import numpy as np
import pytest
from llvmlite import ir

import fad
from fad.backends.cpu import codegen, growing, native
from fad.backends.cuda.codegen import SCRATCH
from fad.backends.cuda.executable import Executable
from fad.backends.llvm import I64, VOID, i64
from fad.loops.exprs import Role
from fad.schedule import memory

GUARD = 256  # bytes: four of the widest vectors
_PATTERN, _UNWRITTEN = 0xA5, 0xFF
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t), ctypes.c_size_t, ctypes.c_size_t)

_faults = []
_growing = {}  # by address


def _at(address, nbytes):
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


class _Block:
    """New memory between guards, as far from a cache line's start as the address `like`."""

    def __init__(self, nbytes, what, like=0):
        self.what, self.whole = what, np.full(nbytes + 2 * GUARD + 64, _PATTERN, np.uint8)
        self.start = GUARD + (like - self.whole.ctypes.data) % 64
        self.address, self.data = self.whole.ctypes.data + self.start, self.whole[self.start :][:nbytes]
        self.data[:] = _UNWRITTEN

    def check(self):
        before, after = self.whole[: self.start], self.whole[self.start + len(self.data) :]
        if (before != _PATTERN).any() or (after != _PATTERN).any():
            _faults.append(f"a store outside {self.what}")


def _size_in_scratch(buffer):
    return memory.GROWING_SLOT if buffer.role is Role.GROWING else buffer.nbytes


def _apart(program):
    """Buffers still share memory over time where they had the same place and size."""
    places, offsets, end = {}, {}, GUARD
    for buffer, offset in program.offsets.items():
        size = _size_in_scratch(buffer)
        if (offset, size) not in places:
            places[offset, size] = end
            end += size + -size % 64 + GUARD
        offsets[buffer] = places[offset, size]
    return dataclasses.replace(program, offsets=offsets, scratch_bytes=end)


@contextlib.contextmanager
def _guarding(program, addresses, scratch):
    """The addresses of the arguments' copies. `scratch` is the memory that the program will use."""
    scratch[:] = _PATTERN
    is_guard = np.ones(len(scratch), bool)
    for buffer, offset in program.offsets.items():
        is_guard[offset : offset + _size_in_scratch(buffer)] = False
    scratch[~is_guard] = _UNWRITTEN
    pairs = [(b, a) for b, a in zip(program.arguments, addresses, strict=False) if isinstance(a, int)]
    copies = {buffer: _Block(buffer.nbytes, buffer.reason, address) for buffer, address in pairs}
    for buffer, address in pairs:
        copies[buffer].data[:] = _at(address, buffer.nbytes)
    try:
        yield [
            copies[b].address if b in copies else a
            for b, a in zip(program.arguments, addresses, strict=False)
        ]
    finally:
        written = frozenset().union(*(statement.written for statement in program.body))
        for buffer, address in pairs:
            copies[buffer].check()
            if buffer in written:
                _at(address, buffer.nbytes)[:] = copies[buffer].data
        if len(hit := np.flatnonzero(is_guard & (scratch != _PATTERN))):
            nearest = min(
                program.offsets, key=lambda b: abs(program.offsets[b] + b.nbytes - hit[0]), default=None
            )
            _faults.append(f"a store outside the scratch buffer {nearest}")


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)
def _free(address):
    if address:
        _growing.pop(address).check()


@ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
def _realloc(address, nbytes):
    block = _Block(nbytes, "a growing buffer")
    if address:
        block.data[: len(_growing[address].data)] = _growing[address].data
        _free(address)
    _growing[block.address] = block
    return block.address


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)
def _fill_guard(address):
    _at(address, GUARD)[:] = _PATTERN


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)
def _check_guard(address):
    if (_at(address, GUARD) != _PATTERN).any():
        _faults.append("a store outside a buffer on the stack")


def _call(b, callback, result, *arguments):
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(b.inttoptr(i64(ctypes.cast(callback, ctypes.c_void_p).value), kind.as_pointer()), arguments)


def _guard_heap(module):
    for name, callback in (("realloc", _realloc), ("free", _free)):
        if function := module.globals.get(name):
            function.linkage = "internal"
            function.attributes.add("nobuiltin")
            b = ir.IRBuilder(function.append_basic_block())
            result = _call(b, callback, function.return_value.type, *function.args)
            b.ret_void() if name == "free" else b.ret(result)


def _guard_stack(function):
    """Lengthens each array on the stack by a guard, which is checked when the function returns."""
    arrays = [i for i in function.blocks[0].instructions if isinstance(i, ir.AllocaInstr) and i.operands]
    returns = [block.terminator for block in function.blocks if isinstance(block.terminator, ir.Ret)]
    b = ir.IRBuilder()
    for array in arrays:
        (count,) = array.operands
        array.operands = (ir.Constant(count.type, count.constant + GUARD),)
        b.position_after(array)
        guard = b.ptrtoint(b.gep(array, [count]), I64)
        _call(b, _fill_guard, VOID, guard)
        for instruction in returns:
            b.position_before(instruction)
            _call(b, _check_guard, VOID, guard)


class _GuardedCode:
    """Stands where the native caller expects a program's code."""

    def __init__(self, code, program):
        self.code, self.program = code, program
        self.run, self.entry = _ENTRY(code.address(codegen.ENTRY)), _ENTRY(self._enter)

    def _enter(self, arguments, scratch, detail):
        count = len(self.program.arguments)
        with _guarding(self.program, arguments[:count], _at(scratch, self.program.scratch_bytes)) as copies:
            return self.run((ctypes.c_size_t * count)(*copies), scratch, detail)

    def address(self, name):
        return ctypes.cast(self.entry, ctypes.c_void_p).value

    def to_bytes(self):
        return b""


def _compile_job(job):
    program = native.cpu_program(job)
    module = codegen.generate(program)
    for function in module.functions:
        if function.blocks:
            _guard_stack(function)
    _guard_heap(module)
    compiled = native.Native.compile(module, program.scratch_bytes)
    return dataclasses.replace(compiled, code=_GuardedCode(compiled.code, program))


def _run_emulated(executable, arguments, plainly=Executable.run):
    if not executable.device.is_simulated:
        return plainly(executable, arguments)
    size = executable.program.scratch_bytes
    scratch = executable.device.allocate(size).address  # dropped at once, so the pool hands it out next
    with _guarding(executable.program, arguments, _at(scratch, size)) as copies:
        plainly(executable, copies)
        assert executable._words[SCRATCH] == scratch


@contextlib.contextmanager
def guarded():
    """Programs that are compiled in the block are guarded. It ends with an error if one of them strayed."""
    placed = memory.placed
    with (
        fad.options(disk_cache=False),
        mock.patch.object(memory, "placed", lambda *given: _apart(placed(*given))),
        mock.patch.object(growing, "KEPT_BYTES", 0),
        mock.patch.object(native, "compile_job", _compile_job),
        mock.patch.object(Executable, "run", _run_emulated),
    ):
        try:
            yield
        finally:
            found, _faults[:] = sorted(set(_faults)), []
            assert not found, "; ".join(found)


@pytest.fixture
def guard_bytes():
    with guarded():
        yield

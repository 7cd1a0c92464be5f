"""Runs kernels on the CPU, from the very NVVM IR that is compiled for a GPU.

libdevice becomes the C library, and a kernel whose threads wait for each other becomes a coroutine.
Blocks run one after another. Each warp runs as far as it can before the next one starts, and every
other block takes its threads backwards, so a missing barrier gives a wrong answer. A missing atomic does not.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

_SWAPS = (
    (r'target triple = ".*"', ""),
    (r" addrspace\(\d\)", ""),
    (r"= addrspacecast ", "= bitcast "),
    (r'declare .*@"llvm\.nvvm\..*', ""),
    (r'@"__nv_(\w+)"', r'@"\1"'),
    (r'call i32 @"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x"\(\)', r"load volatile i32, ptr @\1"),
    (r'call \w+ @"llvm\.nvvm\.atomic\.load\.add\.[\w.]+"\((.*)\)', r"atomicrmw fadd \1 monotonic"),
    (r"call void asm sideeffect .*", ""),
    (r"!nvvm\.annotations = .*", ""),
)
_WAITS = re.compile(
    r'  (?:(\S+) = )?call \w+ @"llvm\.nvvm\.(barrier0|bar\.warp\.sync|shfl\.sync\.bfly\.i32)"\((.*)\)'
)
_KERNEL = re.compile(r'define void @"((?:kernel|fill)\d+)"\(([^\n]*)\)\s*\{\nentry:\n(.*?)\n\}', re.DOTALL)

_PROLOGUE = """\
  %co.id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)
  %co.size = call i64 @llvm.coro.size.i64()
  %co.memory = call ptr @malloc(i64 %co.size)
  %co = call ptr @llvm.coro.begin(token %co.id, ptr %co.memory)
  %co.start = call i8 @llvm.coro.suspend(token none, i1 false)
  switch i8 %co.start, label %co.out [i8 0, label %co.body  i8 1, label %co.free]
co.body:
"""
_END = "call void" if binding.llvm_version_info[0] >= 22 else "%co.unused = call i1"
_EPILOGUE = f"""
co.last:
  %co.end = call i8 @llvm.coro.suspend(token none, i1 true)
  switch i8 %co.end, label %co.out [i8 0, label %co.free  i8 1, label %co.free]
co.free:
  call void @free(ptr %co.memory)
  br label %co.out
co.out:
  {_END} @llvm.coro.end(ptr %co, i1 false, token none)
  ret ptr %co
"""

# `launch` takes a function that runs a thread and returns null, or returns it as a suspended coroutine.
_RUNTIME = """
@tid = internal global i32 0
@ctaid = internal global i32 0
@backwards = internal global i1 false
@threads = internal global [1024 x ptr] zeroinitializer
@waiting = internal global [1024 x i1] zeroinitializer
@posted = internal global [1024 x i32] zeroinitializer

declare ptr @malloc(i64)
declare void @free(ptr)

define internal void @post(i32 %value) {
  %t = load volatile i32, ptr @tid
  %slot = getelementptr i32, ptr @posted, i32 %t
  store i32 %value, ptr %slot
  ret void
}

define internal i32 @collect(i32 %members, i32 %value, i32 %distance, i32 %clamp) {
  %t = load volatile i32, ptr @tid
  %other = xor i32 %t, %distance
  %slot = getelementptr i32, ptr @posted, i32 %other
  %found = load i32, ptr %slot
  %lane = and i32 %other, 31
  %moved = lshr i32 %members, %lane
  %is_member = trunc i32 %moved to i1
  %result = select i1 %is_member, i32 %found, i32 -1
  ret i32 %result
}

define internal void @wait_for_block() {
  %t = load volatile i32, ptr @tid
  %slot = getelementptr i8, ptr @waiting, i32 %t
  store i8 1, ptr %slot
  ret void
}

; Resumes each thread of a warp in turn, until all have ended or wait for the block.
define internal void @run_warp(i32 %first, i32 %count) {
entry:
  br label %each
each:
  %lane = phi i32 [0, %entry], [%following, %next], [0, %round]
  %moved = phi i1 [false, %entry], [%has_moved, %next], [false, %round]
  %is_backwards = load i1, ptr @backwards
  %mirror = select i1 %is_backwards, i32 31, i32 0
  %own = xor i32 %lane, %mirror
  %t = add i32 %first, %own
  %exists = icmp ult i32 %t, %count
  br i1 %exists, label %look, label %next
look:
  %slot = getelementptr ptr, ptr @threads, i32 %t
  %thread = load ptr, ptr %slot
  %flag = getelementptr i8, ptr @waiting, i32 %t
  %waits = load i8, ptr %flag
  %is_held = trunc i8 %waits to i1
  %is_gone = icmp eq ptr %thread, null
  %is_idle = or i1 %is_held, %is_gone
  br i1 %is_idle, label %next, label %resume
resume:
  store volatile i32 %t, ptr @tid
  call void @llvm.coro.resume(ptr %thread)
  %is_done = call i1 @llvm.coro.done(ptr %thread)
  br i1 %is_done, label %end, label %next
end:
  call void @llvm.coro.destroy(ptr %thread)
  store ptr null, ptr %slot
  br label %next
next:
  %has_moved = phi i1 [%moved, %each], [%moved, %look], [true, %resume], [true, %end]
  %following = add i32 %lane, 1
  %is_last = icmp eq i32 %following, 32
  br i1 %is_last, label %round, label %each
round:
  br i1 %has_moved, label %each, label %done
done:
  ret void
}

; Opens the block's barrier, and says whether any thread was waiting there.
define internal i1 @release(i32 %count) {
entry:
  br label %each
each:
  %t = phi i32 [0, %entry], [%following, %each]
  %any = phi i8 [0, %entry], [%seen, %each]
  %flag = getelementptr i8, ptr @waiting, i32 %t
  %waits = load i8, ptr %flag
  store i8 0, ptr %flag
  %seen = or i8 %any, %waits
  %following = add i32 %t, 1
  %more = icmp ult i32 %following, %count
  br i1 %more, label %each, label %done
done:
  %result = trunc i8 %seen to i1
  ret i1 %result
}

define void @launch(ptr %start, ptr %arguments, i32 %blocks, i32 %count) {
entry:
  br label %block
block:
  %left = phi i32 [%blocks, %entry], [%b, %finished]
  %b = sub i32 %left, 1
  store volatile i32 %b, ptr @ctaid
  %was_backwards = load i1, ptr @backwards
  %is_backwards = xor i1 %was_backwards, true
  store i1 %is_backwards, ptr @backwards
  br label %create
create:
  %t = phi i32 [0, %block], [%following, %create]
  store volatile i32 %t, ptr @tid
  %thread = call ptr %start(ptr %arguments)
  %slot = getelementptr ptr, ptr @threads, i32 %t
  store ptr %thread, ptr %slot
  %following = add i32 %t, 1
  %more = icmp ult i32 %following, %count
  br i1 %more, label %create, label %warp
warp:
  %first = phi i32 [0, %create], [%after, %warp], [0, %barrier]
  %last = sub i32 %count, 1
  %last_warp = and i32 %last, -32
  %mirrored = sub i32 %last_warp, %first
  %chosen = select i1 %is_backwards, i32 %mirrored, i32 %first
  call void @run_warp(i32 %chosen, i32 %count)
  %after = add i32 %first, 32
  %more_warps = icmp ult i32 %after, %count
  br i1 %more_warps, label %warp, label %barrier
barrier:
  %again = call i1 @release(i32 %count)
  br i1 %again, label %warp, label %finished
finished:
  %is_last = icmp eq i32 %b, 0
  br i1 %is_last, label %done, label %block
done:
  ret void
}
"""


def _as_coroutine(body: str) -> str:
    pauses = 0

    def pause() -> str:
        nonlocal pauses
        pauses += 1
        return (
            f"  %co.{pauses} = call i8 @llvm.coro.suspend(token none, i1 false)\n"
            f"  switch i8 %co.{pauses}, label %co.out [i8 0, label %co.on{pauses}  i8 1, label %co.free]\n"
            f"co.on{pauses}:\n"
        )

    def wait(found: re.Match[str]) -> str:
        result, kind, arguments = found.groups()
        if result is None:
            return "  call void @wait_for_block()\n" * (kind == "barrier0") + pause()
        value = arguments.split(", ")[1]
        return f"  call void @post({value})\n{pause()}  {result} = call i32 @collect({arguments})\n{pause()}"

    lines = _WAITS.sub(wait, body).replace("  ret void", "  br label %co.last").split("\n")
    slots = [line for line in lines if "= alloca " in line]
    return "\n".join([*slots, _PROLOGUE, *(line for line in lines if "= alloca " not in line), _EPILOGUE])


def _hosted_kernel(found: re.Match[str]) -> str:
    """The kernel, and a function that starts one of its threads from an array of arguments."""
    name, parameters, body = found.groups()
    if _WAITS.search(body):
        attribute, body = "presplitcoroutine", _as_coroutine(body)
    else:
        attribute, body = "", body.replace("  ret void", "  ret ptr null")
    kinds = ["ptr"] + ["i64"] * parameters.count(",")
    loads = "".join(
        f"  %p{k} = getelementptr i64, ptr %given, i32 {k}\n  %a{k} = load {kind}, ptr %p{k}\n"
        for k, kind in enumerate(kinds)
    )
    arguments = ", ".join(f"{kind} %a{k}" for k, kind in enumerate(kinds))
    return (
        f"define internal ptr @{name}.thread({parameters}) noinline {attribute} {{\nentry:\n{body}\n}}\n"
        f"define ptr @{name}(ptr %given) {{\n{loads}"
        f"  %thread = call ptr @{name}.thread({arguments})\n  ret ptr %thread\n}}"
    )


def for_the_host(module: str) -> str:
    module = re.sub(r"!\d+ = !\{ void \(.*", "", _KERNEL.sub(_hosted_kernel, module))
    for pattern, replacement in _SWAPS:
        module = re.sub(pattern, replacement, module)
    return module + _RUNTIME


_Launch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)


class Emulated:
    """A module of kernels, compiled for this processor. One thread at a time may launch them."""

    def __init__(self, module: str) -> None:
        with global_compiler_lock:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
                opt=0, jit=True
            )
            parsed = binding.parse_assembly(for_the_host(module))
            parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
            parsed.verify()
            passes = binding.create_pass_builder(
                machine, binding.create_pipeline_tuning_options(speed_level=0)
            )
            passes.getModulePassManager().run(parsed, passes)
            self._engine = binding.create_mcjit_compiler(parsed, machine)
            self._engine.finalize_object()
            self._launch = _Launch(self._engine.get_function_address("launch"))

    def kernel(self, name: str) -> Callable[[int, int, Sequence[int]], None]:
        """A function of the number of blocks, the threads in each, and the kernel's arguments."""
        with global_compiler_lock:
            start = self._engine.get_function_address(name)
        return lambda blocks, threads, words: self._launch(
            start, (ctypes.c_int64 * len(words))(*words), blocks, threads
        )

"""A stand-in for libcuda, which the real cuda.bindings loads and calls.

Memory is the host's and kernels run on the emulator. A stream does nothing until somebody waits for
it, so any ordering that the host code forgets gives a wrong answer.
"""

import collections
import ctypes
import itertools
import re
import subprocess
import traceback
import types
from ctypes import c_char_p, c_int, c_longlong, c_size_t, c_uint, c_void_p

import numpy as np

from fad.backends.cuda.emulator import Emulated

_SHIM = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, int *status) {
    *found = find(name);
    return 0;
}
"""
LEGACY = 1
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NOT_READY, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = (
    1, 2, 201, 600, 900, 901,
)  # fmt: skip
_NEEDS_NO_CONTEXT = "cuInit cuDriver cuDevice cuCtxGetCurrent cuCtxPush cuCtxSet cuGetError"
P = c_size_t  # any pointer or handle

_ENTRY_POINTS = {}


def entry(*parameters, name=None):
    def register(function):
        _ENTRY_POINTS[name or function.__name__] = function, parameters
        return function

    return register


def put(address, value, kind=c_size_t):
    kind.from_address(address).value = value


class Driver:
    def __init__(self, folder):
        (folder / "shim.c").write_text(_SHIM)
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "shim.c"]
        subprocess.run(command, cwd=folder, check=True)
        self._handles = itertools.count(0x1000, 16)
        self.objects, self.memory, self.contexts = {}, {}, []
        self.queues = collections.defaultdict(collections.deque)
        self.captures, self.faults = {}, []
        self.reset()
        self._callbacks = {name: self._callback(name, *found) for name, found in _ENTRY_POINTS.items()}
        address = lambda name: ctypes.cast(self._callbacks.get(name.decode()), c_void_p).value
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(address)
        self._library = ctypes.CDLL(str(folder / "libcuda.so.1"))
        c_void_p.in_dll(self._library, "find").value = ctypes.cast(self._find, c_void_p).value

    def reset(self):
        self.calls, self.copied, self.refused, self.room = collections.Counter(), [], {}, 2**30

    def _callback(self, name, function, parameters):
        def call(*arguments):
            self.calls[name] += 1
            try:
                if not (self.contexts or name.startswith(tuple(_NEEDS_NO_CONTEXT.split()))):
                    return INVALID_CONTEXT
                return function(self, *arguments) or 0 if name not in self.refused else self._refuse(name)
            except BaseException:
                self.faults.append(traceback.format_exc())
                return 999

        return ctypes.CFUNCTYPE(c_int, *parameters)(call)

    def _refuse(self, name):
        if name == "cuStreamEndCapture":
            self.captures.clear()
        return self.refused[name]

    def functions(self, library):
        """As `Library.functions` gives them, with fad's own idea of each signature."""
        cast = lambda name, parameters: ctypes.cast(
            self._callbacks[name], ctypes.CFUNCTYPE(c_int, *parameters)
        )
        return types.SimpleNamespace(**{name: cast(name, own) for name, own in library.signatures.items()})

    def new(self, value=None):
        handle = next(self._handles)
        self.objects[handle] = value
        return handle

    def enqueue(self, stream, work):
        stream = stream or LEGACY
        assert stream == LEGACY or stream in self.objects
        (self.captures[stream] if stream in self.captures else self.queues[stream]).append(work)

    def drain(self, stream, until=lambda: False):
        queue = self.queues[stream or LEGACY]
        while queue and not until():
            queue.popleft()()

    def check_inside(self, address, nbytes):
        assert any(0 <= address - start <= len(block) - nbytes for start, (block, _) in self.memory.items())

    # ---- Devices and contexts

    @entry(c_uint)
    def cuInit(self, flags):
        assert flags == 0

    @entry(P)
    def cuDriverGetVersion(self, out):
        put(out, 13000, c_int)

    @entry(P)
    def cuDeviceGetCount(self, out):
        put(out, 2, c_int)

    @entry(P, c_int)
    def cuDeviceGet(self, out, number):
        put(out, number, c_int)

    @entry(P, c_int, c_int)
    def cuDeviceGetAttribute(self, out, attribute, device):
        put(out, {75: 9}.get(attribute, 0), c_int)

    @entry(P, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, 0x100 + device)

    @entry(P)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    @entry(P)
    def cuCtxPopCurrent(self, out):
        put(out, self.contexts.pop())

    @entry(P)
    def cuCtxGetCurrent(self, out):
        put(out, self.contexts[-1] if self.contexts else 0)

    @entry(P)
    def cuCtxGetDevice(self, out):
        put(out, self.contexts[-1] - 0x100, c_int)

    @entry()
    def cuCtxSynchronize(self):
        assert not self.captures
        for stream in list(self.queues):
            self.drain(stream)

    # ---- Memory

    @entry(P, c_size_t)
    def cuMemAlloc(self, out, nbytes):
        if not 0 < nbytes <= self.room - sum(len(block) for block, _ in self.memory.values()):
            return OUT_OF_MEMORY if nbytes else INVALID_VALUE
        block = np.full(nbytes, 0xFF, np.uint8)
        self.memory[block.ctypes.data] = block, self.contexts[-1] - 0x100
        put(out, block.ctypes.data)

    @entry(P)
    def cuMemFree(self, address):
        assert not any(self.queues.values()), "freed while work is queued"
        del self.memory[address]

    @entry(P, c_int, P)
    def cuPointerGetAttribute(self, out, attribute, address):
        assert attribute == 9  # the device's ordinal
        found = [n for start, (block, n) in self.memory.items() if 0 <= address - start < len(block)]
        return put(out, found[0], c_int) if found else INVALID_VALUE

    def _copy_now(self, target, source, nbytes, on_device):
        self.check_inside(on_device, nbytes)
        self.drain(LEGACY)
        self.copied.append(nbytes)
        ctypes.memmove(target, source, nbytes)

    @entry(P, P, c_size_t)
    def cuMemcpyHtoD(self, target, source, nbytes):
        self._copy_now(target, source, nbytes, target)

    @entry(P, P, c_size_t)
    def cuMemcpyDtoH(self, target, source, nbytes):
        self._copy_now(target, source, nbytes, source)

    @entry(P, P, c_size_t, P)
    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self.check_inside(target, nbytes)
        self.check_inside(source, nbytes)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, nbytes))

    # ---- Kernels. A module's image is its NVVM IR.

    @entry(P, c_char_p)
    def cuModuleLoadData(self, out, image):
        put(out, self.new((image.decode(), Emulated(image.decode()))))

    @entry(P)
    def cuModuleUnload(self, module):
        assert not self.queues[LEGACY], "unloaded while work is queued"
        del self.objects[module]

    @entry(P, P, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        (text, emulated), name = self.objects[module], name.decode()
        count = re.search(rf'define void @"{name}"\((.*)\)', text)[1].count(",") + 1
        most = int(re.search(rf'@"{name}", !"maxntidx", i32 (\d+)', text)[1])
        put(out, self.new((module, emulated.kernel(name), count, most)))

    @entry(P, *[c_uint] * 7, P, P, P)
    def cuLaunchKernel(self, function, blocks, y, z, threads, v, w, shared, stream, parameters, extra):
        module, launch, count, most = self.objects[function]
        assert module in self.objects and (y, z, v, w, shared, extra) == (1, 1, 1, 1, 0, 0)
        assert 0 < blocks < 2**31 and 0 < threads <= most <= 1024 and 8 * count <= 4096
        words = [ctypes.c_int64.from_address(at).value for at in (P * count).from_address(parameters)]
        self.enqueue(stream, lambda: launch(blocks, threads, words))

    # ---- Streams, events and graphs

    @entry(P, c_uint)
    def cuStreamCreate(self, out, flags):
        assert flags == 1  # non-blocking
        put(out, self.new())

    @entry(P)
    def cuStreamSynchronize(self, stream):
        self.drain(stream)

    @entry(P, c_uint)
    def cuEventCreate(self, out, flags):
        put(out, self.new())

    @entry(P)
    def cuEventDestroy(self, event):
        del self.objects[event]

    @entry(P, P)
    def cuEventRecord(self, event, stream):
        reached = []
        self.objects[event] = stream, reached
        self.enqueue(stream, lambda: reached.append(True))

    @entry(P)
    def cuEventQuery(self, event):
        return 0 if self.objects[event][1] else NOT_READY

    @entry(P, P, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        other, reached = self.objects[event]
        self.enqueue(stream, lambda: self.drain(other, lambda: reached))

    @entry(P, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        if stream in (0, LEGACY) or stream in self.captures:
            return CAPTURE_UNSUPPORTED
        self.captures[stream] = []

    @entry(P, P)
    def cuStreamEndCapture(self, stream, out):
        put(out, self.new(self.captures.pop(stream)))

    @entry(P, P, c_longlong)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        put(out, self.new(list(self.objects[graph])))

    @entry(P)
    def cuGraphDestroy(self, graph):
        del self.objects[graph]

    @entry(P)
    def cuGraphExecDestroy(self, graph):
        del self.objects[graph]

    @entry(P, P)
    def cuGraphLaunch(self, graph, stream):
        for work in self.objects[graph]:
            self.enqueue(stream, work)

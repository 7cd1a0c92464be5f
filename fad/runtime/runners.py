"""Gets something that runs a variant's tape: the interpreter, or native code from a cache or the compiler."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import config
from fad.backends.cpu import native
from fad.backends.cuda.device import Device
from fad.backends.failure import NO_MEMORY, Failure
from fad.errors import ArgumentError, OutOfMemoryError
from fad.ops.check import Failed
from fad.runtime import disk
from fad.runtime.conditions import memory_limit
from fad.runtime.device.runner import DeviceRunner, Loaded
from fad.runtime.diagnostics import nans
from fad.runtime.variant import Runner, Variant
from fad.schedule.job import Job
from fad.tape import Tape
from fad.trace.demand import evaluate
from fad.trace.tracer import Kind
from fad.transforms.simplify import simplify

BACKENDS = ("cpu", "cuda", "numpy")


def checked_backend(backend: str | None) -> str | None:
    if backend is not None and backend not in BACKENDS:
        raise ArgumentError(
            f"there is no back end {backend!r}.", f"Choose one of {', '.join(map(repr, BACKENDS))}."
        )
    return backend


def interpreted(variant: Variant, as_traced: tuple[Tape, list[Any]] | None = None) -> Runner:
    """`as_traced` is a tape with its inputs, to be run in place of the simplified one."""
    job, kinds = variant.job, variant.result_kinds
    compiled = variant.compiled if as_traced else None
    interpret = (
        nans.run if config.current.get().debug_nans else functools.partial(evaluate, compiled=compiled)
    )

    def run(*inputs: Any) -> Any:
        arrays = [np.asarray(x, var.dtype) for x, var in zip(inputs, job.tape.inputs, strict=True)]
        try:
            results = [np.array(value, order="C") for value in interpret(*as_traced or (job.tape, arrays))]
        except Failed as failure:
            return Failure(
                next(n for n, check in enumerate(job.checks) if check is failure.check), failure.detail
            )
        except MemoryError:
            return Failure(NO_MEMORY)
        for j, alias in enumerate(job.aliases):
            if alias is not None:
                inputs[alias][...] = results[j]
                results[j] = inputs[alias]
        return tuple(
            value if kind is Kind.ARRAY else value[()] for value, kind in zip(results, kinds, strict=True)
        )

    return run


@dataclass
class CacheInfo:
    """How often a function was traced, compiled and loaded from disk, and the time spent on all three."""

    traces: int = 0
    compiles: int = 0
    disk_hits: int = 0
    compile_seconds: float = 0.0


def _cached(key: str, compile: Callable[[], native.Native], info: CacheInfo) -> native.Native:
    stored = disk.read(key)
    if stored is not None:
        info.disk_hits += 1
        return native.Native.from_bytes(stored)
    program = compile()
    info.compiles += 1
    disk.write(key, program.to_bytes())
    return program


@functools.cache
def fixed_code() -> native.Native:
    """Native code that is the same for all programs."""
    return _cached("fixed", native.compile_fixed_code, CacheInfo())


class Programs:
    """One function's native programs. Traces with the same tape share one."""

    def __init__(self, info: CacheInfo) -> None:
        self.info = info
        self._evaluated: native.Native | None = None
        self._loaded: weakref.WeakValueDictionary[str, native.Native] = weakref.WeakValueDictionary()
        self._on_devices: weakref.WeakValueDictionary[tuple[str, Device], Loaded] = (
            weakref.WeakValueDictionary()
        )
        # A trace goes with the objects that it is for, and the next such trace is likely to have the same tape.
        self._latest: collections.deque[Any] = collections.deque(maxlen=16)

    def program(self, job: Job) -> native.Native:
        program = self._loaded.get(job.digest)
        if program is None:
            program = self._loaded[job.digest] = _cached(
                job.digest, lambda: native.compile_job(job), self.info
            )
            self._latest.append(program)
        return program

    def device_runner(self, variant: Variant, device: Device) -> Runner:
        def cached(key: str, compile: Callable[[], bytes]) -> bytes:
            code = disk.read(key)
            self.info.disk_hits += code is not None
            if code is None:
                disk.write(key, code := compile())
            return code

        loaded = self._on_devices.get((variant.job.digest, device))
        if loaded is None:
            hits = self.info.disk_hits
            loaded = self._on_devices[variant.job.digest, device] = Loaded(variant.job, device, cached)
            self.info.compiles += self.info.disk_hits == hits
            self._latest.append(loaded)
        return DeviceRunner(variant, device, loaded)

    def evaluate(self, tape: Tape, inputs: Sequence[Any]) -> Sequence[np.ndarray]:
        """Runs a part of a trace. The program is kept, since a Python loop may ask for the same again."""
        job = Job(simplify(tape), (None,) * len(tape.outputs), room=memory_limit())
        self._evaluated = program = self.program(job)
        run = native.as_function(
            fixed_code(),
            program,
            job,
            [Kind.ARRAY] * len(inputs),
            [Kind.ARRAY] * len(tape.outputs),
        )
        outcome = run(
            *(np.require(x, var.dtype, ["C", "A"]) for x, var in zip(inputs, tape.inputs, strict=True))
        )
        if isinstance(outcome, tuple):
            return outcome
        if outcome.number == NO_MEMORY:
            raise OutOfMemoryError("a value that Python asks for needs more working memory than can be had.")
        raise Failed(job.checks[outcome.number], outcome.detail)

    def runner(self, variant: Variant) -> Runner:
        return native_runner(self.program(variant.job), variant)


def native_runner(program: native.Native, variant: Variant) -> Runner:
    kinds, ragged = [x.kind for x in variant.expected], [x.ragged for x in variant.expected]
    return native.as_function(fixed_code(), program, variant.job, kinds, variant.result_kinds, ragged)

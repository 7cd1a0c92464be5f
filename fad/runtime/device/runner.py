"""Runs a variant on a GPU: checks the inputs, puts them where the kernels can read them, and wraps the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad.backends.cuda import devices, views
from fad.backends.cuda.array import DeviceArray
from fad.backends.cuda.device import Cache, Device
from fad.backends.cuda.executable import Executable
from fad.backends.cuda.views import View
from fad.backends.failure import Failure
from fad.errors import DeviceError, FadError, OutOfMemoryError, UnsupportedError
from fad.runtime.variant import Expected, Runner, Variant
from fad.schedule.gpu.pipeline import gpu_program
from fad.schedule.job import Job
from fad.tape import Type
from fad.trace.inputs import overlaps
from fad.trace.leaves import is_on_gpu
from fad.trace.tracer import Kind


def device_for(variant: Variant, backend: str | None) -> Device | None:
    """Where a call runs, if on a GPU. Captured host arrays and single numbers may go along with device arrays."""
    if not variant.devices:
        return devices.numbered() if backend == "cuda" else None
    (first, device), names = next(iter(variant.devices.items())), variant.input_names
    if backend == "cpu":
        raise DeviceError(
            f"{names[first]} is on {device}, but the back end is 'cpu'.", "Move it with fad.to_host."
        )
    for i, expected in enumerate(variant.expected):
        other = variant.devices.get(i)
        is_stray = other is None and backend is None and expected.type.shape and i < variant.argument_count
        if is_stray or other not in (None, device):
            raise DeviceError(
                f"{names[first]} is on {device}, but {names[i]}, {expected.type}, is on {other or 'the host'}.",
                "Move them to one device with fad.to_device"
                + (", or pass backend='cuda' to have host arrays copied on every call." if is_stray else "."),
            )
    return device


class Loaded:
    """A job's kernels and constants on a device."""

    def __init__(self, job: Job, device: Device, cache: Cache) -> None:
        with device.active():
            self.executable = Executable(device, gpu_program(job, device.has_library), cache)
            self.constants = [
                DeviceArray._uploaded(device, constant.data) for constant in job.tape.data_constants()
            ]


class DeviceRunner:
    """Follows the protocol of `variant.Runner`. `loaded` is the kernels, or a runner to use on copies on the host."""

    def __init__(self, variant: Variant, device: Device, loaded: Loaded | Runner) -> None:
        self.device, self.loaded = device, loaded
        self.job, self.expected, self.kinds = variant.job, variant.expected, variant.result_kinds
        self.on_gpu, self.written, self.overlaps = set(variant.devices), variant.written, variant.overlaps
        self.names, self.donates = variant.input_names, bool(variant.donated)
        self.aliases = [alias for alias in self.job.aliases if alias is not None]

    def __call__(self, *leaves: Any, runner: Runner | None = None) -> Any:
        values = []
        for i, (leaf, expected) in enumerate(zip(leaves, self.expected, strict=True)):
            try:
                value = self._view(leaf, expected) if i in self.on_gpu else expected.host_value(leaf)
            except FadError:
                return None  # the next trace says which argument it is
            if value is None:
                return None
            values.append(value)
        if self.written:
            on_host = [i for i in self.written if i not in self.on_gpu]
            is_writable = lambda x: x.is_writable if isinstance(x, View) else x.flags.writeable
            if (
                not all(is_writable(values[i]) for i in self.written)
                or overlaps(values, on_host) != self.overlaps
            ):
                return None
        found = [value for value in values if type(value) is View]
        shared = self._shared_aliases(values)
        with self.device.active():
            try:
                if runner is None and isinstance(self.loaded, Loaded):
                    return self._run(self.loaded, values, shared)
                return self._run_on_host(runner or self.loaded, values)
            finally:
                views.hand_back(self.device, found)
                if any(values[i].stream is None for i in self.on_gpu.intersection(self.written)):
                    self.device.wait_for_all_streams()  # there is no telling where it will be read

    def _view(self, leaf: Any, expected: Expected) -> View | None:
        if type(leaf) is not DeviceArray and not is_on_gpu(leaf):
            return None
        view = views.view_of(leaf)
        kind = Kind.SCALAR if getattr(leaf, "_is_scalar", False) else Kind.ARRAY
        fits = (
            expected.fits(Type(view.shape, view.dtype))
            and kind is expected.kind
            and view.device is self.device
        )
        return view if fits and not (expected.is_dense and view.strides) else None

    def _shared_aliases(self, values: Sequence[Any]) -> set[int]:
        """The inputs that the program overwrites although another input shows some of the same memory."""
        shared: set[int] = set()
        if self.aliases:
            spans = sorted((*values[i].span, i) for i in self.on_gpu if 0 not in values[i].shape)
            end, last = 0, -1
            for start, stop, i in spans:
                if start < end:
                    shared.update((i, last))
                if stop > end:
                    end, last = stop, i
        for i in shared.intersection(self.written):
            raise UnsupportedError(
                f"{self.names[i]} is updated in place while another input on the GPU shows the same memory.",
                "Pass a copy of one of them.",
            )
        return shared.intersection(self.aliases)

    def _run(self, loaded: Loaded, values: Sequence[Any], shared: set[int]) -> Any:
        device, job = self.device, self.job
        copies: dict[int, DeviceArray] = {}
        arguments: list[int | np.ndarray] = []
        for i, value in enumerate(values):
            if type(value) is View:
                # A result is a DeviceArray, so it cannot live in another library's array that was donated.
                is_kept = type(value.owner) is not DeviceArray and i in self.aliases and i not in self.written
                if value.strides is None and i not in shared and not is_kept:
                    arguments.append(value.address)
                    continue
                copies[i] = views.gathered(value)
            else:
                value = np.asarray(value, self.expected[i].type.dtype)
                if value.size == 1 and value.dtype.kind != "c" and i not in self.aliases:
                    arguments.append(value)
                    continue
                copies[i] = DeviceArray._uploaded(device, value)
            arguments.append(copies[i]._address)
        arguments += [constant._address for constant in loaded.constants]
        results: list[Any] = []
        for atom, kind, alias in zip(job.tape.outputs, self.kinds, job.aliases, strict=True):
            if alias is None:
                results.append(DeviceArray._empty(device, atom.shape, atom.dtype, kind is not Kind.ARRAY))
                arguments.append(results[-1]._address)
            else:
                results.append(copies[alias] if alias in copies else values[alias].owner)
        try:
            loaded.executable.run(arguments)
        except Failure as failure:
            return failure.with_traceback(None)
        except OutOfMemoryError as error:
            note = "\nThe donated arguments may be lost." * self.donates
            raise OutOfMemoryError(error.what, error.advice + note) from None
        for i in self.written:
            if i in copies:
                self._write_back(values[i], copies[i])
        return tuple(results) if self.on_gpu else tuple(result._downloaded() for result in results)

    def _write_back(self, target: Any, new: DeviceArray) -> None:
        if type(target) is View:
            views.scatter(target, new)
        else:
            target[...] = new._downloaded()

    def _run_on_host(self, runner: Callable[..., Any] | Loaded, values: Sequence[Any]) -> Any:
        assert callable(runner)
        copies = [views.downloaded(x) if type(x) is View else x for x in values]
        outcome = runner(*(np.array(x, order="C") if isinstance(x, np.ndarray) else x for x in copies))
        if type(outcome) is not tuple:
            return outcome
        results = tuple(DeviceArray._uploaded(self.device, result) for result in outcome)
        for result, alias in zip(results, self.job.aliases, strict=True):
            if alias is not None and alias in self.written:
                self._write_back(values[alias], result)
        return results if self.on_gpu else outcome

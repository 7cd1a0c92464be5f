"""Moves trees between the host and a GPU."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.backends.cuda import devices, views
from fad.backends.cuda.array import DeviceArray
from fad.backends.cuda.device import Device
from fad.errors import ArgumentError, DeviceError, UnsupportedError
from fad.trace.leaves import Transfers, as_host, is_on_gpu
from fad.trace.spendable import Spendable
from fad.trace.trace import active_trace, suspended
from fad.tree import flatten, is_numeric, leaves, show_path


def _read(leaf: Any, what: str) -> Any:
    with suspended():  # or a trace would take the Python inside the driver's bindings for the function's own
        return views.downloaded(views.view_of(leaf, what))


Transfers.to_host = _read


def _named(device: str | Device) -> Device | None:
    if isinstance(device, Device):
        return device
    found = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if found is None:
        raise ArgumentError(f"there is no device {device!r}.", "Choose 'cpu', 'cuda' or 'cuda:N'.")
    return None if found[0] == "cpu" else devices.numbered(found[1] and int(found[1]))  # type: ignore[arg-type]


def _moved(value: Any, move: Callable[[Any, str], Any]) -> Any:
    if active_trace():
        raise UnsupportedError(
            "arrays cannot be moved inside a compiled function.", "Move them before the call."
        )
    found, structure = flatten(value, lambda node: isinstance(node, Spendable))

    def one(leaf: Any, path: Any) -> Any:
        what = f"the leaf at {show_path(path)}" if path else "the array"
        if isinstance(leaf, Spendable):
            leaf._check_owned()
            return leaf._with_arrays([move(array, what) for array in leaf._arrays])._release()
        return move(leaf, what) if is_numeric(leaf) and type(leaf) not in (int, float) else leaf

    return structure.unflatten(list(map(one, found, structure.paths())))


def to_device(tree: Any, device: str | Device = "cuda") -> Any:
    """A copy of a tree with its arrays on "cuda", "cuda:N" or "cpu". Python numbers and static leaves stay."""
    target = _named(device)
    if target is None:
        return to_host(tree)

    def move(leaf: Any, what: str) -> DeviceArray:
        view = views.view_of(leaf, what) if is_on_gpu(leaf) else None
        if view is None or view.device is not target:
            return DeviceArray._uploaded(target, as_host(leaf, what))
        with target.active():
            copy = views.gathered(view)
            views.hand_back(target, [view])
        return copy

    return _moved(tree, move)


def to_host(tree: Any) -> Any:
    """A copy of a tree with NumPy arrays for its arrays. It waits for the device."""

    def move(leaf: Any, what: str) -> Any:
        found = as_host(leaf, what)
        return (
            found
            if type(leaf) is DeviceArray or isinstance(found, np.generic)
            else np.array(found, order="C")
        )

    return _moved(tree, move)


def placed_like(value: Any, model: Any) -> Any:
    """A host tree, moved to the GPU that `model` is on, if it is on one."""
    found = {views.view_of(leaf).device for leaf in leaves(model) if is_on_gpu(leaf)}
    if len(found) > 1:
        shown = " and ".join(sorted(map(str, found)))
        raise DeviceError(
            f"the arrays are on different devices: {shown}.", "Move them to one with fad.to_device."
        )
    return to_device(value, found.pop()) if found and not active_trace() else value


def release_device_memory() -> None:
    """Gives the GPU memory that fad has pooled and is not using back to the driver."""
    for device in devices.opened():
        with device.active():
            device.empty_pool()

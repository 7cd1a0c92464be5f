"""The training mistakes that get a warning, such as tied leaves, a carried gradient, and a choice of no leaf."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import tree
from fad.backends.cuda.views import view_of
from fad.buffer.layout import Layout, Mode, Slot
from fad.buffer.rows import lookups
from fad.errors import user_source, warn_gradient, warn_slow
from fad.numpy.protocol import steps
from fad.ops import notice
from fad.tape import Atom
from fad.trace.leaves import as_host, is_on_gpu
from fad.trace.trace import suspended, this_trace
from fad.trace.tracer import Kind, Tracer
from fad.trace.views import Cell

_LARGE_TABLE = 2**20  # elements
_MAX_WORK = 10**6  # whether two strided views overlap is NP-hard to tell in general


def _warn(what: str, advice: str) -> None:
    with suspended():
        warn_gradient(what, advice, user_source())


def warn_if_none_picked(picked: Sequence[bool], method: str) -> None:
    if not any(picked):
        _warn(
            f"`only` picks no leaf, so {method} passes over all of them.",
            "A function given as `only` gets a leaf's path, a tuple of keys such as ('head', 'w').",
        )


def warn_if_all_frozen(layout: Layout) -> None:
    if all(slot.mode is Mode.FROZEN for slot in layout.slots):
        _warn(
            "every leaf of this buffer is frozen, so it takes no gradient and nothing is trained.",
            "A function given as `mode` gets a leaf's path, a tuple of keys such as ('head', 'w').",
        )


def warn_if_dense(layout: Layout, slot: Slot, gradient: Atom) -> None:
    if gradient.size >= _LARGE_TABLE and lookups(gradient) is None:
        with suspended():
            warn_slow(
                f"the leaf at {layout.path(slot)} is sparse, but each backward pass has to look through all of its rows.",
                "Use the leaf only by indexing it, and do that before any compiled loop or branch.",
                user_source(),
            )


# ---- Carried gradients


def _leak(gradient: str) -> tuple[str, str]:
    return (
        f"{gradient} was carried past the step of an optimiser whose `only` leaves it out, "
        "and has been added to again.",
        "Drop it after that step with buf.zero(), or freeze the leaf with fad.Mode.FROZEN. "
        "If it is meant to accumulate, make that optimiser's state with init(..., carry=True).",
    )


def report_leak(layout: Layout, leaked: Any) -> bool:
    """Warns of a ledger's `leaked`, or returns False if that is left until the buffer comes out of its trace.

    A trace that has a step which carries may never return its buffers, so it reports for them. Others
    do not, since a flag among the results would make every backward pass wait for the GPU.
    """
    if not isinstance(leaked, Tracer):
        _warn(*_leak(f"the gradient at {layout.path(layout.slots[int(leaked) - 1])}"))
        return True
    if this_trace().carries_gradients:
        notice.warn(*_leak("a gradient in this buffer"), user_source(), leaked.atom > 0)
    return this_trace().carries_gradients


# ---- Tied leaves


@dataclass(frozen=True)
class _Addresses:
    """A GPU's array as NumPy would see it, to compare addresses by. It is never read."""

    __array_interface__: dict[str, Any]


def _on_gpu(leaf: Any) -> np.ndarray:
    view = view_of(leaf)
    strides = view.strides and tuple(stride * view.dtype.itemsize for stride in view.strides)
    layout = {"shape": view.shape, "typestr": view.dtype.str, "strides": strides or None}
    return np.asarray(_Addresses({"version": 3, "data": (view.address or 1, True), **layout}))


def _traced(leaf: Tracer, bases: dict[Cell, np.ndarray]) -> np.ndarray | None:
    """The same view of this call's input, or of untouched memory that stands for the array."""
    cell, path, trace = leaf.cell, leaf.steps, this_trace()
    while cell.original is not None:
        cell, path = cell.original.cell, (*cell.original.steps, *path)
    if leaf.kind is not Kind.ARRAY or not all(map(steps.is_strided, path)):
        return None
    indices = [i for step in path if isinstance(step, steps.Picked) for i in step.indices]
    if any(i.depth > 0 for i in indices):
        return None
    if cell not in bases:
        is_input = cell.on_write is not None and not cell.version
        bases[cell] = trace.peek(cell.value) if is_input else np.empty(*cell.value.type)
    return steps.real_view(bases[cell], path, *(int(trace.peek(i)) for i in indices))


def _memory(leaf: Any, bases: dict[Cell, np.ndarray]) -> Any:
    if isinstance(leaf, Tracer):
        return _traced(leaf, bases)
    return _on_gpu(leaf) if is_on_gpu(leaf) else as_host(leaf)


def _overlapping(arrays: dict[int, np.ndarray]) -> Iterator[tuple[int, int]]:
    """In the order of their addresses, so that only arrays whose bounds meet are compared."""
    reaching: list[tuple[int, int]] = []
    for (start, end), place in sorted((np.lib.array_utils.byte_bounds(x), k) for k, x in arrays.items()):
        reaching = [(last, other) for last, other in reaching if last > start]
        for _, other in reaching:
            try:
                if np.shares_memory(arrays[place], arrays[other], max_work=_MAX_WORK):  # type: ignore[arg-type]
                    yield min(place, other), max(place, other)
            except np.exceptions.TooHardError:
                continue
        reaching.append((end, place))


def warn_if_tied(params: Any, is_trained: dict[int, bool]) -> None:
    """`is_trained` has each float leaf by its place. Two leaves that both stay as they are remain equal."""
    leaves, structure = tree.flatten(params)
    bases: dict[Cell, np.ndarray] = {}
    found = {place: _memory(leaves[place], bases) for place in is_trained}
    with suspended():
        arrays = {place: x for place, x in found.items() if isinstance(x, np.ndarray) and x.size}
        pair = next((p for p in _overlapping(arrays) if is_trained[p[0]] or is_trained[p[1]]), None)
    if pair:
        first, second = (tree.show_path(structure.paths()[place]) for place in pair)
        _warn(
            f"the parameters at {first} and {second} share memory, as tied weights do, but each leaf has "
            "a gradient and an update of its own, so they would be trained apart.",
            "To tie them, keep one leaf and use it twice in the loss. If they only start equal, give one a copy.",
        )

"""Fourier transforms on cuFFT."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from typing import NamedTuple

from fad.backends.cuda.library import Library
from fad.ops.fourier import Way
from fad.schedule.gpu.statements import Fft

_TYPES = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}
_DIRECTIONS = {Way.FORWARD: -1, Way.BACKWARD: 1}
_SIDE = c_void_p, c_int, c_int  # the length of a line, and the distances between elements and between lines

LIBRARY = Library(
    "cuFFT",
    {
        "cufftPlanMany": (c_void_p, c_int, c_void_p, *_SIDE, *_SIDE, c_int, c_int),
        "cufftSetStream": (c_int, c_void_p),
        "cufftDestroy": (c_int,),
    }
    | {f"cufftExec{kind}": (c_int, c_void_p, c_void_p, *[c_int] * (kind[0] == kind[2])) for kind in _TYPES},
    no_memory=2,
)


class Layout(NamedTuple):
    """What a plan is for. Distances count whole numbers, real or complex."""

    kind: str
    n: int
    lines: int
    sides: tuple[tuple[int, int, int], ...]

    @staticmethod
    def of(call: Fft) -> Layout:
        regions = call.inputs + call.outputs
        letters = "RC" if regions[0].buffer.dtype.itemsize == 4 else "DZ"
        sides = tuple((n, step // parts, apart // parts) for _, _, (_, n, parts), (apart, step, _) in regions)
        return Layout(
            "2".join(letters[x.shape[2] - 1] for x in regions), call.transform.n, regions[0].shape[0], sides
        )


def new_plan(layout: Layout) -> int:
    """It allocates its own workspace, so that running it allocates nothing."""
    plan = c_int()
    sides = (x for length, *distances in layout.sides for x in (ctypes.byref(c_int(length)), *distances))
    LIBRARY.call(
        "cufftPlanMany",
        ctypes.byref(plan),
        1,
        ctypes.byref(c_int(layout.n)),
        *sides,
        _TYPES[layout.kind],
        layout.lines,
    )
    return plan.value


def execute(plan: int, call: Fft, addresses: Sequence[int], stream: int) -> None:
    way = call.transform.way
    LIBRARY.call("cufftSetStream", plan, stream)
    direction = [_DIRECTIONS[way]] if way in _DIRECTIONS else []
    LIBRARY.call(f"cufftExec{Layout.of(call).kind}", plan, *addresses, *direction)

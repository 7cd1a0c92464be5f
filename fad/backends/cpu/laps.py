"""A stopwatch inside a program, for profiles. It reads the processor's counter, which takes tens of cycles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from fad.backends import llvm
from fad.backends.cpu.forms import form
from fad.backends.llvm import I64, i64
from fad.loops.statements import Call, Routine


@dataclass(frozen=True)
class Lap(Routine):
    """In the int64 array at `address`, adds the ticks since the last lap to `slot`. Element 0 holds the last reading."""

    address: int
    slot: int
    label = "lap"


@form.register
def emit(lap: Lap, b: ir.IRBuilder, call: Call, pointers: Sequence[ir.Value]) -> None:
    last, total = (b.inttoptr(i64(lap.address + 8 * k), I64.as_pointer()) for k in (0, lap.slot))
    now = llvm.call(b, "llvm.readcyclecounter", I64)
    b.store(b.add(b.load(total), b.sub(now, b.load(last))), total)
    b.store(now, last)

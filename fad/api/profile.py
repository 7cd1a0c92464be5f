"""Where a compiled function's time goes, by the user's lines."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.api.explain import Kernel, compiled_behind, cpu_kernels, kernel_of
from fad.backends.cpu import codegen, native
from fad.backends.cpu.jit import target
from fad.backends.cpu.laps import Lap
from fad.errors import Source, UnsupportedError
from fad.loops.printer import Printer
from fad.loops.statements import Block, Call, Statement, with_blocks
from fad.runtime.runners import native_runner
from fad.runtime.variant import Variant
from fad.schedule.cpu.pipeline import cpu_program

_SECONDS = 0.2  # a short function is run again for this long
_SHOWN = 20
_WAITING, _BETWEEN, _FIRST_KERNEL = 1, 2, 3  # slots of the stopwatch


@dataclass(frozen=True)
class Row:
    """The kernels that store results for the same lines, in either sweep, and their mean time in one call."""

    seconds: float
    lines: tuple[Source, ...]
    kernels: tuple[Kernel, ...] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class Profile:
    """Print it for the report. `seconds` is a whole call's, with the scalar code between the kernels."""

    name: str
    seconds: float
    runs: int
    rows: list[Row]  # the dearest first

    def __str__(self) -> str:
        scale, unit = next(((s, u) for s, u in ((1, "s"), (1e3, "ms")) if self.seconds * s >= 1), (1e6, "us"))
        figures = lambda seconds: f"{seconds * scale:9.3f} {unit} {seconds / (self.seconds or 1):4.0%}"
        lines = [f"{self.name} takes {self.seconds * scale:.3f} {unit}, as the mean of {self.runs:,} runs."]
        for row in self.rows[:_SHOWN]:
            head = f"{figures(row.seconds)} {len(row.kernels):4} kernel{'s' if len(row.kernels) > 1 else ' '}"
            quoted = [source.quoted() for source in row.lines] or ["  (no line of yours)"]
            lines += [head + quoted[0], *(" " * len(head) + more for more in quoted[1:])]
        if rest := self.rows[_SHOWN:]:
            lines.append(f"{figures(sum(row.seconds for row in rest))} in {len(rest)} more rows")
        lines.append(f"{figures(self.seconds - sum(row.seconds for row in self.rows))} between the kernels")
        return "\n".join(lines)

    __repr__ = __str__


def _lap(ticks: np.ndarray, slot: int) -> Call:
    return Call(Lap(ticks.ctypes.data, slot), (), (), 1)


def _timed(block: Block, slots: Mapping[Statement, int], ticks: np.ndarray) -> Block:
    result: list[Statement] = []
    for statement in block:
        if statement in slots:
            result += [_lap(ticks, _BETWEEN), statement, _lap(ticks, slots[statement])]
        else:
            result.append(with_blocks(statement, [_timed(inner, slots, ticks) for inner in statement.blocks]))
    return tuple(result)


def _with_stopwatch(variant: Variant) -> tuple[list[Statement], np.ndarray]:
    """Makes the variant run a program that adds up each kernel's ticks. It holds an address, so it is never cached."""
    program = cpu_program(variant.job, shares=False, has_bfloat16=target().bfloat16_products)
    (section,) = program.body
    kernels = cpu_kernels(program.body)
    ticks = np.zeros(_FIRST_KERNEL + len(kernels), np.int64)
    body = _timed(program.body, {kernel: _FIRST_KERNEL + k for k, kernel in enumerate(kernels)}, ticks)
    timed = with_blocks(section, [(_lap(ticks, _WAITING), *body, _lap(ticks, _BETWEEN))])
    module = codegen.generate(dataclasses.replace(program, body=(timed,)))
    variant.runner = native_runner(native.Native.compile(module, program.scratch_bytes), variant)
    return kernels, ticks


def profile(g: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Runs `g`'s program with a stopwatch around each kernel. Arguments are neither updated nor spent."""
    compiled, args = compiled_behind(g, args, "profile")
    call = compiled.traced_call(args, kwargs, assume_valid=False)
    inputs, variant = [item.value for item in call.signature.inputs.items], Variant(call)
    name = variant.definition.name
    if compiled.backend not in (None, "cpu") or variant.devices:
        raise UnsupportedError(
            f"fad.profile times the CPU back end, on which {name} does not run.",
            "Use NVIDIA's Nsight Systems for a GPU. fad.explain lists the kernels of any back end.",
        )
    kernels, ticks = _with_stopwatch(variant)
    changed = {*variant.written, *variant.job.aliases}

    def run() -> None:
        outcome = variant.run_converted(
            *(x.copy() if i in changed and hasattr(x, "copy") else x for i, x in enumerate(inputs))
        )
        if type(outcome) is not tuple:
            raise UnsupportedError(
                f"{name} cannot be profiled, since its program does not run to the end for these arguments.",
                "Call it to see why.",
            )

    run()  # which also touches its memory for the first time
    ticks[1:], started, runs = 0, time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _SECONDS or not runs:
        run()
        runs += 1
    seconds = ticks * (elapsed / ticks[1:].sum() / runs)
    groups: dict[tuple[Source, ...], list[tuple[Kernel, float]]] = {}
    printer = Printer()
    for statement, own in zip(kernels, seconds[_FIRST_KERNEL:].tolist(), strict=True):
        kernel = kernel_of(statement, printer)
        groups.setdefault(tuple(sorted(kernel.sources)), []).append((kernel, own))
    rows = [
        Row(sum(s for _, s in group), lines, tuple(k for k, _ in group)) for lines, group in groups.items()
    ]
    return Profile(name, float(seconds[_BETWEEN:].sum()), runs, sorted(rows, key=lambda row: -row.seconds))

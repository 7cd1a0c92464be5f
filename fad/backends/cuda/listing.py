"""A GPU program's kernels as text, for `explain`."""

from __future__ import annotations

from fad.backends.cuda import codegen, toolkit
from fad.loops.printer import Printer
from fad.loops.statements import Program, Statement
from fad.schedule.gpu.pipeline import launches
from fad.schedule.gpu.statements import (
    Atomic,
    Barrier,
    Factorisation,
    Grouped,
    Kernel,
    LibraryCall,
    Prefetch,
    Product,
    Shuffle,
    Strided,
)


class GpuPrinter(Printer):
    def _head(self, statement: Statement) -> str:
        match statement:
            case Kernel(_, block, thread, team, when=when):
                self._axes.update({block: "block", thread: "thread"})
                head = f"launch {block.extent} x {thread.extent} threads, in teams of {team}"
                return f"{head} if {self._expr(when)}:" if when else f"{head}:"
            case Strided(axis, _, _, limit, first=first, step=step):
                stop = f"min({axis.extent}, {self._index(limit)})" if limit else axis.extent
                ahead = f", loading for {statement.size} at a time" if isinstance(statement, Grouped) else ""
                return f"for {self._term(axis)} in range({self._index(first)}, {stop}, {step}){ahead}:"
            case Atomic():
                return f"atomic {super()._head(statement)}"
            case Prefetch(element):
                return f"prefetch {self._expr(element)}"
            case Barrier():
                return "barrier"
            case Shuffle(buffer, combine):
                return f"shuffle {combine} {self.buffer(buffer)}"
            case LibraryCall(inputs, outputs):
                results, operands = (", ".join(map(self._region, regions)) for regions in (outputs, inputs))
                sign = "+=" if isinstance(statement, Product) and statement.adds else "="
                routine = f".{statement.routine}" if isinstance(statement, Factorisation) else ""
                return f"{results} {sign} {statement.library}{routine}({operands})"
        return super()._head(statement)


def ptx(program: Program, cc: tuple[int, int]) -> list[str]:
    entries: dict[Statement, codegen.Entry] = {entry.kernel: entry for entry in codegen.entries(program)}
    return [
        f"// a call of {launch.library}"
        if isinstance(launch, LibraryCall)
        else toolkit.to_ptx(codegen.generate(program, [entries[launch]], fills=False), cc)
        for launch in launches(program.body)
    ]

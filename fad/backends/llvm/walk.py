"""The one walk over statements. A back end supplies its loops, its own statements, and how a program ends."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from llvmlite import ir

from fad.backends.llvm import i64
from fad.backends.llvm.arithmetic import operate
from fad.backends.llvm.scalars import Axes, Scalars
from fad.loops.statements import If, Loop, Require, Statement, Store
from fad.tape import INDEX


class Walk:
    """Emits statements into one function."""

    b: ir.IRBuilder

    def scalars(self, axes: Axes) -> Scalars:
        raise NotImplementedError

    def loop(self, loop: Loop, stop: ir.Value, scalars: Scalars) -> None:
        raise NotImplementedError

    def fail(self, status: int, details: Sequence[ir.Value]) -> None:
        raise NotImplementedError

    def block(self, block: Iterable[Statement], scalars: Scalars) -> None:
        for statement in block:
            if isinstance(statement, Store):
                scalars.store(statement)
                continue
            self.statement(statement, scalars)
            for buffer in statement.written:
                scalars.forget(buffer)

    def statement(self, statement: Statement, scalars: Scalars) -> None:
        b = self.b
        match statement:
            case Loop(axis, limit=limit):
                stop = i64(axis.extent)
                self.loop(
                    statement,
                    operate(b, "minimum", INDEX, scalars.index(limit), stop) if limit else stop,
                    scalars,
                )
            case If(test, yes, no):
                with b.if_else(scalars.value(test)) as branches:
                    for branch, block in zip(branches, (yes, no), strict=True):
                        with branch:
                            self.block(block, self.scalars(scalars.axes))
            case Require(test, number, details):
                values = [scalars.value(detail) for detail in details]
                with b.if_then(b.not_(scalars.value(test)), likely=False):
                    self.fail(number + 1, values)
            case _:
                raise TypeError(statement)

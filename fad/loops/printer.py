"""The loop IR as text."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from fad.loops.exprs import Apply, Buffer, Expr, Inside, Literal, Load, Position, Role
from fad.loops.index import Axis, Computed, Index, Quotient, Term
from fad.loops.statements import Call, If, Loop, Region, Require, Reserve, Statement, Store

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "equal": "=="}


class Printer:
    """Names buffers, axes and shared expressions in the order in which it meets them."""

    def __init__(self) -> None:
        self._buffers: dict[Buffer, str] = {}
        self._axes: dict[Axis, str] = {}
        self._shared: dict[Expr, str] = {}
        self._numbers = itertools.count()

    def buffer(self, buffer: Buffer) -> str:
        if buffer.role is Role.ARGUMENT:
            return buffer.reason
        return self._buffers.setdefault(buffer, f"b{len(self._buffers)}")

    def _term(self, term: Term) -> str:
        if isinstance(term, Axis):
            return self._axes.setdefault(term, f"i{len(self._axes)}")
        if isinstance(term, Computed):
            return self._expr(term.expr)
        return f"(({self._index(term.index)}) {'//' if isinstance(term, Quotient) else '%'} {term.divisor})"

    def _index(self, index: Index) -> str:
        parts = [self._term(term) if c == 1 else f"{c}*{self._term(term)}" for term, c in index.terms]
        return " + ".join(parts + [str(index.offset)] * bool(index.offset or not parts)).replace("+ -", "- ")

    def _expr(self, expr: Expr) -> str:
        match expr:
            case _ if expr in self._shared:
                return self._shared[expr]
            case Literal(_, number):
                return str(number)
            case Load(_, buffer, index, guarded):
                return f"{self.buffer(buffer)}[{self._index(index)}]{'?' * guarded}"
            case Position(_, index):
                return f"({self._index(index)})"
            case Inside(_, index, extent):
                return f"(0 <= {self._index(index)} < {extent})"
        assert isinstance(expr, Apply)
        operands = [self._expr(operand) for operand in expr.operands]
        if expr.name in _SYMBOLS:
            return f"({operands[0]} {_SYMBOLS[expr.name]} {operands[1]})"
        return f"{expr.dtype if expr.name == 'cast' else expr.name}({', '.join(operands)})"

    def _region(self, region: Region) -> str:
        return f"{self.buffer(region.buffer)}[{self._index(region.start)}: shape {region.shape}, strides {region.strides}]"

    def lines(self, block: tuple[Statement, ...], indent: str = "") -> Iterator[str]:
        exprs = [expr for statement in block for expr in statement.own_exprs()]
        nodes = {node for expr in exprs for node in (expr, *expr.nodes)}
        uses = collections.Counter([*exprs, *(child for node in nodes for child in node.children)])
        self._shared = {}
        for statement in block:
            for node in (n for expr in statement.own_exprs() for n in (*expr.nodes, expr)):
                if isinstance(node, Apply) and uses[node] > 1 and node not in self._shared:
                    text = self._expr(node)
                    self._shared[node] = f"t{next(self._numbers)}"
                    yield f"{indent}{self._shared[node]} = {text}"
            yield indent + self._head(statement)
            self._shared = {
                e: name for e, name in self._shared.items() if e.buffers.isdisjoint(statement.written)
            }
            for number, inner in enumerate(statement.blocks):
                yield from [f"{indent}else:"] * bool(number and inner)
                yield from self.lines(inner, indent + "  ")
                self._shared = {}

    def _head(self, statement: Statement) -> str:
        match statement:
            case Store(buffer, index, value, combine, guarded, _, when):
                operator = f"{_SYMBOLS.get(combine, combine)}=" if combine else "="
                text = f"{self.buffer(buffer)}[{self._index(index)}]{'?' * guarded} {operator} {self._expr(value)}"
                return f"{text} if {self._expr(when)}" if when else text
            case Loop(axis, _, order, limit, test):
                bounds = [str(axis.extent), *([self._index(limit)] if limit else [])]
                condition = f" while {self._expr(test)}" if test else ""
                return f"{order.value} {self._term(axis)} < {', '.join(bounds)}{condition}:"
            case If(test):
                return f"if {self._expr(test)}:"
            case Require(test):
                return f"require {self._expr(test)}"
            case Reserve(buffer, size):
                return f"reserve {self.buffer(buffer)}[{self._index(size)}]"
        assert isinstance(statement, Call)
        outputs, inputs = (
            ", ".join(map(self._region, regions)) for regions in (statement.outputs, statement.inputs)
        )
        return f"{outputs} = {statement.routine.label}({inputs})"

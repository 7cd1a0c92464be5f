"""Follows a differentiated value along a tape, through comparisons as well as through derivatives."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fad.errors import Source
from fad.ops import table
from fad.ops.elementwise import Cast, where
from fad.ops.movement import Broadcast, Mark, StopGradient
from fad.ops.notice import Notice
from fad.tape import BOOL, Atom, Equation, Tape
from fad.transforms.control.checkpoint import Checkpoint
from fad.transforms.control.cond import Cond
from fad.transforms.control.loop import Scan, Trips

SEARCH = 4  # this many comparisons, each of the outcome of the one before, are a search
MANY = 8  # a line that compares one value this often is in a loop

_ORDERINGS = (table.less, table.less_equal, table.sign, table.signbit)
_COMPARISONS = (*_ORDERINGS, table.equal, table.not_equal)
_ARITHMETIC = (table.add, table.subtract, table.multiply, table.divide)


class Ruled:
    """The tag of a Mark on the operand of a function with its own rule, whose body is not differentiated."""


def is_comparison(equation: Equation) -> bool:
    """Of floats. A sign or a truth value of one is a comparison with 0."""
    op = equation.op
    return (op in _COMPARISONS or (type(op) is Cast and op.dtype == BOOL)) and equation.inputs[0].is_float


def is_equality(equation: Equation) -> bool:
    """`x != x` asks for a NaN instead."""
    is_test = equation.op not in _ORDERINGS and is_comparison(equation)
    return is_test and len(set(equation.inputs)) == len(equation.inputs)


def has_comparison(tape: Tape) -> bool:
    return any(is_comparison(equation) for inner in tape.walk() for equation in inner.equations)


class Flow(NamedTuple):
    """How a value depends on the differentiated ones."""

    is_active: bool = False  # it has a derivative
    varies: bool = False  # between the steps of the innermost compiled loop
    depth: int = 0  # how many comparisons in a row, up to SEARCH, have chosen it
    source: Source | None = None  # their line
    target: Atom | None = None  # the active value that they all compared with
    entry: int = 0  # the least depth at which its derivative came in, if that is not 0
    met: Atom | None = None  # the active value that it came from

    def join(self, other: Flow) -> Flow:
        deeper = other if other.depth > self.depth else self
        return deeper._replace(
            is_active=self.is_active or other.is_active,
            varies=self.varies or other.varies,
            entry=min(self.entry or other.entry, other.entry or self.entry),
            met=self.met or other.met,
        )


_NONE = Flow()


class Analysis:
    """The flow of each variable of a tape.

    A search is told from a threshold on a state by what its comparisons hand on to each other. In a search
    that has no derivative, and the differentiated value comes in anew for each.
    """

    def __init__(self, tape: Tape, active: Sequence[bool]) -> None:
        self.tape, self.active = tape, active
        self.applicable: set[Equation] = set()  # the unarmed notices whose subjects are as they require
        # A derivative of a ramp is a step, so a tape that holds derivatives has steps that nobody wrote.
        self.has_derivatives = any(
            type(e.op) is Mark and type(e.op.tag) is not Ruled for t in tape.walk() for e in t.equations
        )
        self._uses: dict[tuple[Source | None, Atom], set[Equation]] = collections.defaultdict(set)
        self._repeated: set[Source | None] = set()  # the lines that compare one active value again and again
        self._known: dict[Hashable, list[Flow]] = {}
        self.flows = self._follow(tape, [Flow(flag) for flag in active])

    def searches(self, results: int) -> list[Source | None]:
        """The lines of the searches that the first outputs rest on."""
        return [flow.source for flow in self._results(results) if flow.depth == SEARCH]

    def switches(self, results: int) -> list[Source | None]:
        """Likewise for any comparison that a loop makes with the same active value."""
        return [flow.source for flow in self._results(results) if flow.source in self._repeated]

    def is_active(self, atom: Atom) -> bool:
        return self.flows.get(atom, _NONE).is_active

    def _results(self, count: int) -> Iterator[Flow]:
        return (self.flows.get(atom, _NONE) for atom in self.tape.outputs[:count] if atom.is_inexact)

    def _follow(self, tape: Tape, inputs: Sequence[Flow]) -> dict[Atom, Flow]:
        flows: dict[Atom, Flow] = dict(zip(tape.inputs, inputs, strict=True))
        halvings = _halvings(tape)
        for equation in tape.equations:
            given = [flows.get(atom, _NONE) for atom in equation.inputs]
            if given.count(_NONE) == len(given):
                continue
            found = self._outputs(equation, given)
            if equation in halvings and given[0].depth and (found[0].varies or len(halvings) >= 2 * SEARCH):
                found = [found[0]._replace(depth=SEARCH, source=given[0].source)]
            for var, flow in zip(equation.outputs, found, strict=True):
                # A search for an index has no derivative to miss.
                is_index = var.dtype.kind in "iu" and flow.depth
                flows[var] = flow._replace(depth=1, target=None) if is_index else flow
        return flows

    def _outputs(self, equation: Equation, given: list[Flow]) -> list[Flow]:
        op = equation.op
        if isinstance(op, Scan):
            return self._loop(op, given)
        if isinstance(op, Cond):
            sides = zip(*(self._inside(tape, given[1:]) for tape in op.subtapes), strict=True)
            return [given[0].join(yes).join(no) for yes, no in sides]
        if isinstance(op, Checkpoint):
            return self._inside(op.body, given)
        if isinstance(op, StopGradient) or (isinstance(op, Mark) and type(op.tag) is Ruled):
            return [Flow(varies=given[0].varies)]
        active = [flow.is_active for flow in given]
        if type(op) is Notice:
            if op.applies and op.applies(active[1:]):
                self.applicable.add(equation)
            return []
        flow = functools.reduce(Flow.join, given)
        if not flow.is_active:
            return [flow] * len(equation.outputs)
        # The active value that comes in here, if it is the same on every step.
        pairs = [(x, f) for x, f in zip(equation.inputs, given, strict=True) if f.is_active]
        met = next((f.met or x for x, f in pairs if f.met or not (f.depth or f.varies)), None)
        if is_comparison(equation):
            return [self._compared(equation, flow, met)]
        derived = flow._replace(entry=flow.entry or flow.depth, met=met if flow.depth else None)
        plain = flow._replace(is_active=False, entry=0, met=None)
        return [derived if own else plain for own in op.differentiable(active, equation.outputs)]

    def _compared(self, equation: Equation, flow: Flow, met: Atom | None) -> Flow:
        source = equation.source
        if met is not None:
            self._uses[source, met].add(equation)
            if flow.varies or len(self._uses[source, met]) >= MANY:
                self._repeated.add(source)
        goes_on = met is not None and (flow.source, flow.target) == (source, met)
        is_state = 0 < flow.entry < flow.depth
        depth = min(flow.depth + 1, SEARCH) if goes_on and not is_state else 1
        return Flow(False, flow.varies, depth, source, met)

    def _loop(self, op: Scan, given: list[Flow]) -> list[Flow]:
        consts, carry, xs = op.parts(given)
        stepping = lambda flows, varies: [flow._replace(varies=varies) for flow in flows]
        fixed, ys = stepping(consts, False), list[Flow]()
        # Activity settles within one pass for each carry, and a depth within SEARCH more.
        for _ in range(op.carries + SEARCH + 1):
            outputs = stepping(self._inside(op.body, fixed + stepping(carry + xs, True)), False)
            before, ys = carry, outputs[op.carries :]
            carry = [old.join(new) for old, new in zip(before, outputs, strict=False)]
            if carry == before:
                break
        control = carry[0] if op.length is Trips.WHILE else consts[0] if op.length is Trips.COUNTED else _NONE
        flows = stepping([flow.join(control) for flow in carry + ys], any(flow.varies for flow in given))
        floats = [k for k, atom in enumerate(op.body.outputs) if atom.is_inexact]
        if not self.has_derivatives and not any(flows[k].is_active for k in floats):
            inside = {e.source for tape in op.body.walk() for e in tape.equations if is_comparison(e)}
            for k in floats:
                if flows[k].source in self._repeated & inside:
                    flows[k] = flows[k]._replace(depth=SEARCH)
        return flows

    def _inside(self, tape: Tape, inputs: Sequence[Flow]) -> list[Flow]:
        key = (tape, *inputs)
        if key not in self._known:
            flows = self._follow(tape, inputs)
            self._known[key] = [flows.get(atom, _NONE) for atom in tape.outputs]
        return self._known[key]


def _is_made_of(atom: Atom, ends: tuple[Atom, Atom], steps: int = 4) -> bool:
    """Whether a few steps of arithmetic make this from the ends and from constants."""
    if atom in ends or atom.depth < 0:
        return True
    is_arithmetic = atom.op in _ARITHMETIC or isinstance(atom.op, Broadcast)
    return is_arithmetic and steps > 0 and all(_is_made_of(x, ends, steps - 1) for x in atom.operands)


def _halvings(tape: Tape) -> set[Equation]:
    """The pairs of choices that move one end of a bracket or the other to a point between them.

    They show a bisection even where the first bracket has a derivative, which is then not the root's.
    """
    found: set[Equation] = set()
    last: dict[Atom, tuple[Equation, Atom]] = {}  # by one operand: the choice, and its other operand
    for equation in tape.equations:
        if equation.op is where and equation.outputs[0].is_inexact:
            for middle, end in (equation.inputs[1:], equation.inputs[:0:-1]):
                twin, other = last.get(middle, (equation, end))
                is_between = middle.depth >= 0 and other is not end and _is_made_of(middle, (end, other))
                if is_between and not any(_is_made_of(middle, (x, x)) for x in (end, other)):
                    found |= {equation, twin}
                last[middle] = equation, end
    return found

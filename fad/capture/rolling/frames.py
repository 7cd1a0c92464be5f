"""Runs one call of a function block by block, and follows both ways where a test depends on a traced value."""

from __future__ import annotations

import math
import operator
import types
from typing import Any

from fad import ops
from fad.capture.bytecode.blocks import Block, Loop
from fad.capture.bytecode.resumable import Resumable
from fad.capture.rolling import branches, stepping
from fad.capture.rolling.effects import catching
from fad.capture.rolling.effects.managers import unwind
from fad.capture.rolling.iteration import inlined
from fad.capture.rolling.iteration.sequences import Span
from fad.capture.rolling.lists.stacked import StandIn
from fad.capture.rolling.paths import Paths
from fad.capture.rolling.state import scope, scopes
from fad.capture.rolling.values.choices import Choice
from fad.capture.state.kinds import MISSING
from fad.capture.state.watcher import Watcher
from fad.ops import table
from fad.tape import BOOL, Atom
from fad.tape.builder import keeping_source
from fad.trace.lifting import lift
from fad.trace.steering.watch import watch_branch, watch_start
from fad.trace.tracer import Tracer


def traced_truth(watcher: Watcher, value: Any, always: bool = False) -> Atom | None:
    """The truth of a value, where a branch on it is to be compiled. None where Python is to decide."""
    if issubclass(type(value), StandIn | Span):
        value = value.size()
    if type(value) is not Tracer or value.size != 1:
        return None
    atom = value.atom
    if atom.depth < 0 or not (
        atom.depth > 0 or always or scope() or watcher.rolling.policy.compiles_branches
    ):
        return None
    atom = ops.reshape(atom, ())
    return atom if atom.dtype == BOOL else table.not_equal(atom, 0)


def _watch(block: Block, truth: Atom, values: dict[Any, Any]) -> None:
    """Leaves notices of missed derivatives. A test that ends an iteration is suspect in its first step only."""
    step = next((around for around in scopes() if around.counter is not None), None)
    (yes, no), inside = block.outcomes, step.blocks if step else ()
    if yes.is_doomed or no.is_doomed:
        return
    if not (step and step.counter and block in inside and not (yes in inside and no in inside)):
        watch_branch(truth, block.source)
        return
    out, is_later = (no if yes in inside else yes), step.counter > 0
    goes_on = (truth if yes in inside else ~truth) | is_later
    held = (x.cell.value for name in out.live if type(x := values.get(name)) is Tracer)
    untouched = [lift(first).atom for x in held if (first := step.initial.get(x, MISSING)) is not MISSING]
    if untouched:
        watch_branch(goes_on, block.source)
        watch_start(goes_on, sorted(untouched, key=lambda x: getattr(x, "serial", 0)), block.source)


class Frame:
    def __init__(
        self, watcher: Watcher, plan: Resumable, namespace: dict[str, Any], in_library: bool
    ) -> None:
        self.watcher, self.rolling, self.plan, self.in_library = watcher, watcher.rolling, plan, in_library
        self._function = types.FunctionType(plan.code, namespace)
        self._variables = (
            operator.itemgetter(*plan.variables, *plan.variables[:1] * 2) if plan.variables else None
        )

    def run(self, given: dict[str, Any]) -> Any:
        plan, self.arguments = self.plan, list(given.values())
        self.rolling.catches |= plan.catches
        entered = len(self.rolling.managers)
        try:
            return self.advance(Paths.at(plan.entry, plan.initial | given), None, math.inf).values[
                plan.end, 0
            ]
        finally:
            unwind(self.rolling.managers, entered)

    def advance(self, paths: Paths, loop: Loop | None, limit: float) -> Paths:
        """Runs the blocks that come before `limit`, as far as they belong to the present step of `loop`."""
        while ready := self._ready(paths, loop, limit):
            first = ready[0]
            if len(paths.flags) == 1:
                paths = stepping.run(self, first.loop, paths) if first.loop else self.run_block(first, paths)
                continue
            # Neither arm runs a block that the other may reach, so that none is traced twice.
            stop = ready[1].order if ready[1:] else limit

            def otherwise(own: Paths, taken: Paths | None) -> Paths:
                meeting = self._ready(taken, loop, limit) if taken else []
                return self.advance(own, loop, meeting[0].order if meeting else limit) if taken else own

            paths = branches.fork(self, paths, first, lambda own: self.advance(own, loop, stop), otherwise)  # noqa: B023
        return paths

    def _ready(self, paths: Paths, loop: Loop | None, limit: float) -> list[Block]:
        ready = []
        for block in paths.flags:
            is_inside = loop is None or block.is_doomed or (block in loop.blocks and block is not loop.header)
            if is_inside and block.order < limit and block is not self.plan.end:
                ready.append(block)
        return sorted(ready, key=lambda block: block.order) if len(ready) > 1 else ready

    def run_block(self, block: Block, paths: Paths) -> Paths:
        if block.is_test:
            return self._test(block, paths.stack(block), paths) or self.execute(block, paths)
        is_caught = block.handlers and scope() and self.rolling.traces_handlers and block.is_under_except
        return catching.run_block(self, block, paths) if is_caught else self.execute(block, paths)

    def execute(self, block: Block, paths: Paths) -> Paths:
        """Has Python run the block."""
        plan, values, stack = self.plan, paths.values, paths.stack(block)
        count = len(plan.variables)
        variables = self._variables(values)[:count] if self._variables else ()
        caller, self.rolling.frame = self.rolling.frame, self
        try:
            following, *held = self._function(
                *plan.selectors[block], *variables, *stack, *[None] * (plan.depth - len(stack))
            )
        finally:
            self.rolling.frame = caller
        after = Paths.at(following, dict(zip(plan.variables, held, strict=False)))
        after.put_stack(following, held[count:])
        return after

    def _test(self, block: Block, stack: list[Any], paths: Paths) -> Paths | None:
        (yes, no), value = block.outcomes, stack[-1]
        if type(value) is Choice:
            value = inlined.call_at(self.watcher, block.source, inlined.truth, value)
        if type(value) is bool:
            paths = Paths.at(yes if value else no, paths.values)
            paths.put_stack(yes if value else no, stack)
            return paths
        if not issubclass(type(value), Tracer | StandIn | Span):
            return None
        is_entry = block.enters_while and not self.in_library
        with keeping_source() as builder:
            builder.source = builder.source if self.in_library else block.source
            truth = traced_truth(self.watcher, value, is_entry)
            if truth is None:
                return None
            _watch(block, truth, paths.values)
            paths = (
                Paths.at(yes, paths.values) if yes is no else Paths({yes: truth, no: ~truth}, paths.values)
            )
        paths.put_stack(yes, stack)
        paths.put_stack(no, stack)
        branches.note_test(self, paths, block, truth)
        loop = block.following and block.following.loop
        return stepping.run(self, loop, paths) if is_entry and loop else paths

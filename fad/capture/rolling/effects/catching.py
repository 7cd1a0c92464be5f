"""A `try` inside a rolled loop. Each check under it becomes a branch, on one arm of which Python meets the error.

A trial of the block finds the check's condition. The block then runs once for each outcome.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from fad import ops
from fad.capture.bytecode.blocks import Block
from fad.capture.rolling import branches
from fad.capture.rolling.heap import Snapshot
from fad.capture.rolling.paths import Paths
from fad.capture.rolling.state import Scope, scope
from fad.capture.rolling.trials import Trial
from fad.errors import UnsupportedError, logging_refusals
from fad.ops.check import Check
from fad.tape import Atom, current, emit, inline
from fad.tape.builder import close

if TYPE_CHECKING:
    from fad.capture.rolling.frames import Frame

_MOST_CHECKS = 8  # of one block. Each costs a trace of it, and any others fail the run


def run_block(frame: Frame, block: Block, paths: Paths, passed: int = 0) -> Paths:
    """Given that the first `passed` of the block's checks hold."""
    holds = _condition(frame, block, paths, passed) if passed < _MOST_CHECKS else None
    if holds is None:
        return frame.execute(block, paths)

    def fail(own: Paths) -> Paths:
        with _asked(passed, _fails_for_certain):
            return frame.execute(block, resumed(own, failing))

    def go_on(own: Paths, _: Paths | None = None) -> Paths:
        return run_block(frame, block, resumed(own, passing), passed + 1)

    def resumed(own: Paths, twin: Block) -> Paths:
        at_block = Paths.at(block, dict(own.values))
        at_block.put_stack(block, own.stack(twin))
        return at_block

    frame.rolling.handlers += 1
    failing, passing = dataclasses.replace(block), dataclasses.replace(block)
    parted = Paths({failing: ~holds, passing: holds}, dict(paths.values))
    for twin in parted.flags:
        parted.put_stack(twin, paths.stack(block))
    after = branches.fork(frame, parted, failing, fail, go_on)
    return go_on(after) if passing in after.flags else fail(after) if failing in after.flags else after


@contextlib.contextmanager
def _asked(number: int, fails: Callable[[Atom], bool]) -> Iterator[None]:
    """Lets `fails` decide one of the checks that the present scope meets."""
    inner, numbers = scope(), iter(range(number, -1, -1))
    assert inner
    outer, inner.fails = inner.fails, lambda holds: next(numbers, None) == 0 and fails(holds)
    try:
        yield
    finally:
        inner.fails = outer


def _condition(frame: Frame, block: Block, paths: Paths, number: int) -> Atom | None:
    """None if the block has no check of that number."""
    trial = Trial(Snapshot(frame.watcher, paths.live().values()), Scope(current()), block.source)
    found = []

    def note(holds: Atom) -> bool:
        whole = ops.reduce("minimum", holds)
        found.append(close((), list(trial.scope.equations), [whole]))
        return False

    try:
        with logging_refusals(), trial.running(), _asked(number, note):
            frame.execute(block, paths)
    except Exception:  # the block itself will raise it again
        if frame.rolling.fatal:
            raise
        return None
    finally:
        trial.close()
    if not found:
        return None
    start = len(current().equations)
    (holds,) = inline(*found[0])
    branches.confine(start)
    return holds


def _fails_for_certain(holds: Atom) -> bool:
    """This is the check that the trial saw, unless tracing the block again has gone another way."""
    emit(Check(False, _another_check), ~ops.reduce("minimum", holds))
    return True


def _another_check(_: float) -> Exception:
    return UnsupportedError("fad cannot tell which error a `try` catches here.", "Test with `if` instead.")

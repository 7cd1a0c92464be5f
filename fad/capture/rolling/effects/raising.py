"""An arm of a branch that always raises becomes a check, which raises the same when the program gets there."""

from __future__ import annotations

import dis
import itertools
from dataclasses import dataclass
from typing import Any

from fad.capture.bytecode.rewrite import is_hooked
from fad.capture.rolling.paths import FALSE
from fad.capture.rolling.state import Mismatch, Outgrown, TooLongToUnroll, scopes
from fad.capture.rolling.values import texts
from fad.capture.state.kinds import reachable
from fad.capture.state.watcher import Watcher
from fad.errors import FadError, RollingError, Source, UnsupportedError, is_library, logged_refusals
from fad.ops.check import Check
from fad.tape import emit
from fad.trace.tracer import Tracer

# Any other error may come of the tracing rather than of the program, unless a `raise` statement is behind it.
_OF_VALUES = (ArithmeticError, LookupError, NameError, ValueError)


def _origin(error: BaseException) -> tuple[Source | None, bool]:
    """The user's line, and whether it is a `raise` statement."""
    source, is_raised, link = None, False, error.__traceback__
    while link:
        code = link.tb_frame.f_code
        is_raised = is_hooked(code) and dis.opname[code.co_code[link.tb_lasti]] == "RAISE_VARARGS"
        if not is_library(code.co_filename) and link.tb_lineno:
            source = Source(code.co_filename, link.tb_lineno, code.co_name)
        link = link.tb_next
    return source, is_raised


def _may_wait(watcher: Watcher, error: BaseException) -> bool:
    """Whether a refusal can wait until the arm is reached. That is for loops that could not be unrolled."""
    is_final = watcher.rolling.fatal or isinstance(
        error, Outgrown | Mismatch | RollingError | TooLongToUnroll
    )
    return any(around.is_lenient for around in scopes()) and not is_final


def make_check(watcher: Watcher, error: Exception, test: Source | None) -> None:
    """Raises a refusal instead, if the error may not be the program's own."""
    source, is_raised = _origin(error)
    refusal = next(iter(logged_refusals()), error if isinstance(error, UnsupportedError) else None)
    if refusal is None and not (is_raised or isinstance(error, _OF_VALUES)):
        if isinstance(error, RecursionError):
            raise error
        refusal = UnsupportedError(f"a branch fails on traced values: {error}", "", source)
    if refusal is not None:
        if not _may_wait(watcher, refusal):
            watcher.rolling.untraceable = refusal
            raise refusal
        watcher.rolling.has_gaps = True
        logged_refusals().clear()
        next(scopes()).unshown.clear()
        error, source = refusal, refusal.source
    shown: list[Any] = []
    tracers: list[Tracer] = []
    for argument in error.args:
        filled, values = texts.taken_apart(watcher.rolling, argument) if type(argument) is str else (None, [])
        shown.append(filled if values else None)
        tracers += values
    error.__traceback__ = error.__context__ = None
    if any(type(x) is Tracer for x in reachable([error.args, vars(error)], watcher.captured)):
        raise UnsupportedError("it raises an exception that holds traced values.", "", source)
    numbers = list(itertools.takewhile(lambda x: not x.shape and x.dtype.kind != "c", tracers))
    fault = Raised(error, shown, [type(x.blank()) for x in numbers])
    chosen = numbers[: watcher.rolling.policy.detail + 1][-1:]
    emit(Check(False, fault, source or test), FALSE, *(x.atom for x in chosen))


@dataclass(frozen=True)
class Raised:
    """Makes an exception anew, from the values in its text. A run reports one, so each takes a run of its own."""

    error: Exception
    shown: list[Any]  # for each argument that is such a text, the function that fills it in
    kinds: list[type]

    def __call__(self, *values: float) -> Exception:
        if isinstance(self.error, FadError):
            return self.error
        numbers = (
            kind(x) for kind, x in zip(self.kinds, values, strict=False) if x == x or issubclass(kind, float)
        )
        fresh = type(self.error).__new__(type(self.error))
        vars(fresh).update(vars(self.error))
        fresh.args = tuple(
            show(numbers) if show else x for show, x in zip(self.shown, self.error.args, strict=True)
        )
        return fresh

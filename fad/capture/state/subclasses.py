"""Arguments of a subclass of ndarray, which the function gets as plain traced arrays.

The argument itself answers for its class and attributes. Whether an array that is computed from it has them
depends on each NumPy function and on `__array_finalize__`, so a question that would tell is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fad.capture.state.kinds import MISSING, class_entry
from fad.errors import UnsupportedError
from fad.numpy.protocol import steps
from fad.trace.tracer import Kind, Tracer

if TYPE_CHECKING:
    from fad.capture.state.watcher import Watcher


def argument(watcher: Watcher, value: Any) -> Any:
    """The caller's array, if `value` stands for an argument of a subclass, and else None."""
    if not watcher.inputs.subclassed or type(value) is not Tracer:
        return None
    given = watcher.inputs.given(value)
    return None if given is None else watcher.inputs.subclassed.get(given.var)


def refuse(attempt: str, real: Any) -> NoReturn:
    raise UnsupportedError(
        f"fad traces an argument of type {type(real).__name__} as a plain array, so it cannot trace {attempt}.",
        "Pass np.asarray of it, and its attributes as arguments of their own.",
    )


def check(watcher: Watcher, value: Any, attempt: str, differs: Callable[[Any], bool]) -> None:
    """Refuses if `value` may come from an argument that `differs` from a plain array."""
    if not watcher.inputs.subclassed or type(value) is not Tracer or value.kind is not Kind.ARRAY:
        return
    suspects = {var: real for var, real in watcher.inputs.subclassed.items() if differs(real)}
    pending, seen = [value.atom] if suspects else [], set()
    while pending:
        atom = pending.pop()
        if atom in suspects or atom.depth > 0:
            refuse(attempt, suspects.get(atom, next(iter(suspects.values()))))
        if atom.depth == 0 and atom not in seen:
            seen.add(atom)
            pending += atom.operands


def has_own(real: Any, name: str) -> bool:
    """Whether an array of a subclass has something other than a plain array has under this name."""
    kind, inherited = type(real), class_entry(np.ndarray, name)
    if name in getattr(real, "__dict__", ()) or class_entry(kind, name) is not inherited:
        return True
    return inherited is MISSING and class_entry(kind, "__getattr__") is not MISSING


def check_inherited(watcher: Watcher, value: Any, name: str) -> None:
    if watcher.inputs.subclassed:
        check(watcher, value, f"the use of its own {name} here", lambda real: has_own(real, name))


def converted(watcher: Watcher, result: Any) -> Any:
    """What a NumPy function gives. If that is the argument, NumPy may have given a view of another class."""
    return result if argument(watcher, result) is None else steps.permuted(result, range(result.ndim))

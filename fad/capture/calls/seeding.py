"""Seeds of NumPy's and Python's global generators. The draws are then constants, and each call leaves one state."""

from __future__ import annotations

import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from fad.capture.state.kinds import PYTHONS_GENERATOR
from fad.capture.state.watcher import Watcher
from fad.tape import Equation, current
from fad.trace.tracer import Kind, Tracer
from fad.transforms.control.callback import Callback

_NUMPYS: Any = np.random.random.__self__  # type: ignore[attr-defined]


def is_global(generator: Any) -> bool:
    return generator is _NUMPYS or generator is PYTHONS_GENERATOR


def _is_pythons_seed(function: Any) -> bool:
    return type(function) is types.MethodType and function == random.seed


def seeded_by(watcher: Watcher, function: Any, arguments: list[Any]) -> Any:
    """The global generator that this call gives a fixed seed, or None."""
    if len(arguments) != 1 or current() is not watcher.trace:
        return None
    seed = arguments[0]
    is_traced = type(seed) is Tracer and seed.kind is not Kind.ARRAY and seed.dtype.kind in "iu"
    if not (is_traced or isinstance(seed, int | np.integer)):
        return None
    return (
        _NUMPYS if function is np.random.seed else PYTHONS_GENERATOR if _is_pythons_seed(function) else None
    )


def note_unwatched(watcher: Watcher) -> None:
    """For Python code that runs on some calls only, or while the program does, and that may draw too."""
    if id(_NUMPYS) in watcher.seeded or id(PYTHONS_GENERATOR) in watcher.seeded:
        watcher.trace.only_this_call(
            "it seeds a global random generator, and calls code that fad does not trace"
        )


def _calls_python(equations: Iterable[Equation]) -> bool:
    return any(
        isinstance(e.op, Callback) or any(_calls_python(tape.equations) for tape in e.op.subtapes)
        for e in equations
    )


def finish(watcher: Watcher) -> None:
    seeded = [x for x in (_NUMPYS, PYTHONS_GENERATOR) if id(x) in watcher.seeded]
    if seeded and _calls_python(watcher.trace.equations):
        note_unwatched(watcher)
    for x in () if watcher.trace.volatile else seeded:
        restore, state = (
            (x.set_state, x.get_state(legacy=False)) if x is _NUMPYS else (x.setstate, x.getstate())
        )
        watcher.deferred.append((lambda restore=restore, state=state: restore(state), (), {}))

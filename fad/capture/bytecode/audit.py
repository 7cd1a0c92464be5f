"""Notices user code that runs unhooked during a trace, such as an `__eq__` that a dict calls.

What such code reads is unknown, so the function is then traced on every call. A debugger's or
coverage tool's trace function keeps getting its events.
"""

from __future__ import annotations

import contextlib
import dis
import gc
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from fad.capture.bytecode.rewrite import is_hooked
from fad.capture.state import origins
from fad.capture.state.kinds import describe
from fad.capture.state.origins import Origin
from fad.capture.state.watcher import Watcher, active_watcher
from fad.errors import Source, UnsupportedError

_trusted: dict[int, dict[str, Any]] = {}  # the namespaces of fad's own modules and of `bytecode`, by id
_INCIDENTAL = ("__del__", "__annotate__")  # from 3.14, annotations are evaluated once, when first read
_MACHINERY = (
    "importlib",
    "_frozen_importlib",
    "warnings",
    "_py_warnings",
    "linecache",
    "bytecode",
    "typing_extensions",
)


def _is_fads_question(frame: FrameType) -> bool:
    """Whether fad itself asks an object for something like its `__class__`, as `isinstance` does."""
    code = frame.f_code
    if code.co_name not in ("__getattribute__", "__getattr__") or not code.co_argcount or not frame.f_back:
        return False
    name = frame.f_locals.get(code.co_varnames[code.co_argcount - 1])
    asker = frame.f_back.f_globals
    return type(name) is str and name.startswith("__") and (id(asker) in _trusted or asker is vars(inspect))


def _is_machinery(frame: FrameType | None) -> bool:
    """Whether a frame runs for an import, a warning or a finaliser, rather than for the function's result."""
    if (
        frame
        and frame.f_back
        and frame.f_code.co_filename == "<string>"
        and "__name__" not in frame.f_globals
    ):
        return origins.of_namespace(frame.f_back.f_globals) is Origin.NUMERIC  # code that SciPy generated
    while frame is not None and not is_hooked(frame.f_code):
        if str(frame.f_globals.get("__name__")).startswith(_MACHINERY) or frame.f_code.co_name in _INCIDENTAL:
            return True
        if _is_fads_question(frame):
            return True
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"


def _examine(watcher: Watcher, frame: FrameType) -> None:
    code, origin = frame.f_code, origins.of_namespace(frame.f_globals)
    if origin is Origin.FAD or frame.f_globals.get("__package__") == "bytecode":
        _trusted[id(frame.f_globals)] = frame.f_globals
    elif origin is not Origin.USER:
        # A library's special method, which Python called on a captured object.
        if (
            code.co_name.startswith("__")
            and code.co_argcount
            and watcher.captured
            and active_watcher() is watcher
        ):
            first = frame.f_locals.get(code.co_varnames[0])
            if id(first) in watcher.captured and not _is_machinery(frame):
                watcher.only_this_call(f"it uses {describe(first)}, whose contents fad cannot watch")
    elif active_watcher() is watcher and not code.co_filename.startswith("<fad") and not _is_machinery(frame):
        source = Source(code.co_filename, code.co_firstlineno, code.co_name)
        watcher.trace.only_this_call(f"{code.co_qualname} is called in a way that fad cannot watch", source)
        watcher.expect_anything()
        names = {*code.co_names, *(("cell_contents",) if code.co_freevars else ())}
        with contextlib.suppress(UnsupportedError):  # the trace has logged it, and raises it when it ends
            watcher.note_effect(f"{code.co_qualname} is called in a way that fad cannot watch")
        with contextlib.suppress(UnsupportedError):
            watcher.refuse_pending(names.__contains__, code.co_qualname)


def _canary() -> None:
    pass


@contextlib.contextmanager
def auditing(watcher: Watcher) -> Iterator[None]:
    previous: Any = sys.gettrace()
    is_live = False

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal previous, is_live
        is_live = True
        if id(frame.f_globals) not in _trusted and not is_hooked(frame.f_code):
            _examine(watcher, frame)
        if previous is None:
            return None
        local = previous(frame, event, argument)
        if sys.gettrace() is not on_call:  # coverage puts itself back, and a debugger may step aside
            previous = sys.gettrace()
            sys.settrace(on_call)
        return local

    # A collection could run anybody's finalisers in the middle of the trace.
    collects = gc.isenabled()
    gc.disable()
    # From Python 3.12 on, each switch instruments the running code anew.
    watcher.is_audited = True
    watcher.pausable = on_call if previous is None and sys.version_info < (3, 12) else None
    sys.settrace(on_call)
    try:
        _canary()
        yield
    finally:
        watcher.is_audited, watcher.pausable = False, None
        is_whole = sys.gettrace() is on_call
        if is_whole:
            sys.settrace(previous)
        if collects:
            gc.enable()
        if not (is_live and is_whole):
            watcher.only_this_call("a debugger kept fad from watching it")

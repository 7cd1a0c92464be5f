"""Pauses Python's garbage collector while a function is compiled."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_pausers: set[int] = set()  # the threads that have switched it off


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A tape is many small objects that all stay alive. Python's collector took half the time of a long one."""
    if not gc.isenabled():
        yield
        return
    try:
        _pausers.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausers.discard(threading.get_ident())


def resume_in_child() -> None:
    if _pausers:
        _pausers.clear()
        gc.enable()

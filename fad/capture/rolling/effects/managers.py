"""`with` in a function that runs block by block. Each manager is left exactly once, whatever is tried and undone."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from fad.capture.rolling.state import Rolling
from fad.errors import UnsupportedError, logging_refusals
from fad.tape import current


class Managed:
    """Its methods are plain functions, for which Python leaves no empty entry on the stack."""

    def __init__(self, rolling: Rolling, manager: Any) -> None:
        self._open, self.manager, self._builder = rolling.managers, manager, current()

    def __enter__(self) -> Any:
        entered = type(self.manager).__enter__(self.manager)
        self._open.append(self)
        return entered

    def __exit__(self, *error: Any) -> Any:
        if current() is not self._builder:  # in an arm, of which there are two
            if (
                type(self.manager) is np.errstate
            ):  # compiled code is quiet anyway, so it may last a little longer
                return None
            raise UnsupportedError("it leaves a `with` block on some paths only.")
        unwind(self._open, self._open.index(self) + 1)
        self._open.pop()
        return type(self.manager).__exit__(self.manager, *error)


def unwind(managers: list[Managed], kept: int) -> None:
    """Leaves those that no block of the function is going to leave."""
    while len(managers) > kept:
        manager = managers.pop().manager
        with contextlib.suppress(Exception), logging_refusals():
            type(manager).__exit__(manager, None, None, None)

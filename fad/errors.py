"""fad's exceptions, and finding the user's line for their messages."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import optree


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    @staticmethod
    def of(frame: FrameType) -> Source:
        code = frame.f_code
        return Source(code.co_filename, frame.f_lineno, code.co_name)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def quoted(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"  {self} in {self.function}   {text}".rstrip()


FAD_FOLDER = os.path.dirname(__file__) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_SCIPY = os.path.join(os.path.dirname(_NUMPY[:-1]), "scipy") + os.sep
_LIBRARIES = (FAD_FOLDER, _NUMPY, _SCIPY, os.path.dirname(optree.__file__) + os.sep, "<fad")


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    if file.startswith(FAD_FOLDER + "examples"):
        return False
    return file.startswith(_LIBRARIES) or file.endswith(os.sep + "contextlib.py")


def user_frame() -> FrameType | None:
    """The innermost frame on the call stack that belongs neither to fad nor to a library that it calls."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_source() -> Source | None:
    frame = user_frame()
    return None if frame is None else Source.of(frame)


def _message(what: str, advice: str, source: Source | None) -> str:
    return "\n".join(part for part in (what, source and source.quoted(), advice) if part)


class FadError(Exception):
    """The base of fad's errors. A message says what happened, on which line, and what to do."""

    __module__ = "fad"

    def __init__(self, what: str, advice: str = "", source: Source | None = None) -> None:
        self.what, self.advice, self.source = what, advice, source or user_source()
        Exception.__init__(self, _message(what, advice, self.source))

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.what, self.advice, self.source)

    def __init_subclass__(cls) -> None:
        cls.__module__ = "fad"


class ShapeError(FadError, ValueError):
    """Shapes do not fit together."""


class LossError(ShapeError, TypeError):
    """The function to differentiate did not return one float."""


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis that the array does not have."""

    def __init__(self, what: str, advice: str = "", source: Source | None = None) -> None:
        super().__init__(what, advice, source)
        self.axis = self.ndim = None  # as in one of NumPy's that is made from a message


class TreeError(FadError, ValueError, TypeError):
    """Trees do not have the same structure."""


class DTypeError(FadError, TypeError):
    """A value's type or dtype cannot be used here."""


class ArgumentError(FadError, ValueError):
    """An argument's value is not valid."""


class IndexingError(FadError, IndexError):
    """An index is out of range or malformed."""


class DivisionError(FadError, ZeroDivisionError):
    """A Python number was divided by zero."""


class RangeError(FadError, OverflowError):
    """A Python number does not fit the type that has to hold it."""


class UnboundError(FadError, UnboundLocalError):
    """A variable is read on a path that has given it no value. Private."""


class LinAlgError(FadError, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or a factorisation did not converge."""


class SolverError(FadError, RuntimeError):
    """One of SciPy's solvers has failed, where SciPy raises a RuntimeError or returns shorter arrays."""


class NanError(FadError, FloatingPointError):
    """With `debug_nans`, a NaN reached a result."""


class OutOfMemoryError(FadError, MemoryError):
    """A program's working memory could not be had."""


class DeviceError(FadError, RuntimeError):
    """A GPU cannot be used, or arrays are not all in the same place."""


class StaleGradientError(FadError, RuntimeError):
    """A gradient buffer was used after it was spent or donated."""


class EmptyGradientError(FadError, RuntimeError):
    """An optimiser was stepped with a buffer that has taken nothing."""


class FileFormatError(FadError, ValueError):
    """A file is damaged, or is not one that fad can read."""


class DistributedError(FadError, ValueError, RuntimeError):
    """The ranks of an MPI job disagree, or MPI is not available."""


class _Refusals(threading.local):
    log: list[UnsupportedError] | None = None


_refusals = _Refusals()


@contextlib.contextmanager
def logging_refusals() -> Iterator[list[UnsupportedError]]:
    """Gives the list of each UnsupportedError that this thread makes in the block, whoever catches it."""
    outer, _refusals.log = _refusals.log, []
    try:
        yield _refusals.log
    finally:
        _refusals.log = outer


def logged_refusals() -> list[UnsupportedError]:
    """The list of the innermost such block."""
    return [] if _refusals.log is None else _refusals.log


class UnsupportedError(FadError, TypeError):
    """The plain function could do this, but fad cannot trace it.

    A trace logs these. If the user's `except` swallows one, the trace has left the
    plain function's path, so it is raised again when the trace ends.
    """

    def __init__(self, what: str, advice: str = "", source: Source | None = None) -> None:
        super().__init__(what, advice, source)
        logged_refusals().append(self)

    def __init_subclass__(cls, is_public: bool = False) -> None:
        """A private kind of refusal goes by the name of its first base, by which users can catch it."""
        super().__init_subclass__()
        if not is_public:
            shown = cls.__bases__[0]
            cls.__name__ = cls.__qualname__ = shown.__name__
            cls.__reduce__ = lambda self: shown(self.what, self.advice, self.source).__reduce__()  # type: ignore[method-assign]


class UnsupportedRangeError(RangeError, UnsupportedError):
    """Python's int would have held the number, so the user's `except OverflowError` must not hide this."""


class UnsupportedDivisionError(DivisionError, UnsupportedError):
    """A divisor is zero, but on this path it may be NumPy's, which raises nothing."""


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """An ndarray has this attribute, but a traced array does not."""


class UnsupportedDTypeError(UnsupportedError, DTypeError):
    """NumPy computes in this dtype, but fad does not."""


class RollingError(UnsupportedError):
    """Shows only afterwards that the loop or branch at `culprit` should have been left to Python. Private."""

    def __init__(self, what: str, culprit: Any = None, source: Source | None = None) -> None:
        self.culprit = culprit if isinstance(culprit, Source) else None
        advice = f"That comes of the loop or branch at {culprit}." if self.culprit else culprit or ""
        super().__init__(what, advice, source)


class EscapedTracerError(UnsupportedError, RuntimeError, is_public=True):
    """A traced value was used after its trace had ended."""


class PerformanceWarning(UserWarning):
    """The result is right, but it is computed much more slowly than it could be."""

    __module__ = "fad"


class GradientWarning(UserWarning):
    """The derivative of the code may not be that of the function it computes, or a training loop misuses a gradient."""

    __module__ = "fad"


def _place(source: Source | None) -> tuple[str, int]:
    return (source.file, source.line) if source else ("<fad>", 0)


def warn_slow(what: str, advice: str, source: Source | None) -> None:
    warnings.warn_explicit(_message(what, advice, source), PerformanceWarning, *_place(source))


_shown: dict[str, dict[Any, Any]] = {}  # by file, what Python's default filter has let through


def warn_as(category: type[Warning], message: str, source: Source | None) -> None:
    """Gives a library's warning at the user's line."""
    file, line = _place(source)
    warnings.warn_explicit(message, category, file, line, registry=_shown.setdefault(file, {}))


_ownerless: list[Any] = [None, set()]  # the warning filters, and what has been said under them


def warn_gradient(what: str, advice: str, source: Source | None, warned: set[Any] | None = None) -> None:
    """Warns once for a line and a cause. `warned` belongs to the function or optimiser that is concerned.

    A value such as a buffer has no lasting owner. Its record lasts as long as the filters do, like Python's own.
    """
    if warned is None:
        if _ownerless[0] is not warnings.filters:
            _ownerless[:] = warnings.filters, set()
        warned = _ownerless[1]
    if (source, advice) not in warned:
        file, line = _place(source)
        message = _message(what, advice, source)
        warnings.warn_explicit(message, GradientWarning, file, line, registry=_shown.setdefault(file, {}))
        warned.add((source, advice))  # not if a filter has made it an error, which every call must raise

"""Values that can be used up. A compiled call leaves the same marks on them as the plain function would."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self

from fad.errors import Source, StaleGradientError, is_library
from fad.tree import Sealed


class Spent(NamedTuple):
    by: str
    source: Source | None
    donated: bool = False

    def error(self, attempt: str) -> StaleGradientError:
        where = f" at\n{self.source.quoted()}\n" if self.source else " "
        if self.donated:
            what = f"this gradient buffer was donated to {self.by}{where}and then used again at"
            return StaleGradientError(what, "Use the buffer that the call returned, or donate buf.copy().")
        return StaleGradientError(
            f"this gradient buffer was spent by {self.by}{where}and still holds those gradients. It was then {attempt} at",
            f"Use the zeroed buffer that {self.by} returned, or call buf.zero(). To keep the gradients on purpose, "
            "step with keep=True or read buf.grads.",
        )


# One element: None, or how the value was used up. Values derived from one another share the list.
Mark = list[Spent | None]


# By call site, since finding a line is slow. Holding the code keeps its id from being reused.
_sites: dict[tuple[str, bool, int, int], tuple[Spent, CodeType]] = {}
_MAX_SITES = 1024
_OWN_FRAMES = 3  # at least: `spent_here`, its caller, and the compiled function's `__call__`


def spent_here(name: str, donated: bool) -> Spent:
    """For a value that the user's current line has given to the function `name`."""
    try:
        # The walk finds the user at any depth. It starts past the frames that every call has, to save time.
        frame: FrameType | None = sys._getframe(_OWN_FRAMES)
    except ValueError:  # the compiled function is a thread's first
        frame = None
    while frame is not None:
        code = frame.f_code
        site = name, donated, id(code), frame.f_lasti
        if known := _sites.get(site):
            return known[0]
        if not is_library(code.co_filename):
            spent = Spent(name, Source(code.co_filename, frame.f_lineno, code.co_name), donated)
            if len(_sites) < _MAX_SITES:
                _sites[site] = spent, code
            return spent
        frame = frame.f_back
    return Spent(name, None, donated)


class Spendable(Sealed):
    """A tree node of a static layout, arrays and a mark, in slots that generated code reads and sets."""

    __slots__ = ("_arrays", "_layout", "_mark", "_sparse", "_unclaimed")
    _arrays: tuple[Any, ...]
    _layout: Any
    _mark: Mark
    _sparse: bool  # some arrays may turn out to need no memory, once their values are known
    _unclaimed: None  # deleted by a call that it is donated to. That is atomic, so only one thread succeeds

    @classmethod
    def _make(
        cls, layout: Hashable, arrays: Sequence[Any], mark: Mark | None = None, sparse: bool = False
    ) -> Self:
        made = object.__new__(cls)
        made._layout, made._arrays, made._mark, made._sparse = layout, tuple(arrays), mark or [None], sparse
        made._unclaimed = None
        return made

    def _check_owned(self) -> None:
        spent = self._mark[0]
        if spent is not None and spent.donated:
            raise spent.error("used")

    def _check_unspent(self, attempt: str) -> None:
        if self._mark[0] is not None:
            raise self._mark[0].error(attempt)

    def _release(self) -> Self:
        """Gives up the memory of the arrays that need none."""
        return self

    def _audited(self) -> Self:
        """Warns of any mistake that compiled code has noted in the arrays."""
        return self


def claim(*donated: Spendable) -> None:
    """Reserves the arguments for this thread's call, or raises if another's has one of them."""
    for place, node in enumerate(donated):
        try:
            del node._unclaimed
        except AttributeError:
            if node not in donated[:place]:
                unclaim(*donated[:place])
                node._check_owned()
                raise StaleGradientError(
                    "this gradient buffer is being donated to a call on another thread, and was donated again at",
                    "Give each thread a buffer of its own, and add them with +.",
                ) from None


def unclaim(*donated: Spendable) -> None:
    """For a call that has written nothing."""
    for node in set(donated):
        node._unclaimed = None

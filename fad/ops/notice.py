"""The GradientWarnings that a traced function's calls will give: always, or where a traced condition holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fad.errors import GradientWarning, Source, user_source, warn_as, warn_gradient
from fad.ops.annotations import Annotation
from fad.tape import BOOL, Atom, Type, current, emit, full


class Concern(NamedTuple):
    """The parts of a GradientWarning, or of a library's own, which comes on every call."""

    what: str
    advice: str
    source: Source | None
    category: type[Warning] = GradientWarning

    def warn(self, warned: set[Any] | None) -> None:
        if self.category is GradientWarning:
            warn_gradient(self.what, self.advice, self.source, warned)
        else:
            warn_as(self.category, self.what, self.source)


@dataclass(eq=False)
class Notice(Annotation):
    """Makes a call warn if any element of its first input is true. Further inputs are what the concern is about.

    One that is not armed does nothing. It waits for a differentiation to find that it `applies`, given
    which of the further inputs have a derivative.
    """

    concern: Concern = field(repr=False)
    is_armed: bool
    applies: Callable[[Sequence[bool]], bool] | None = field(default=None, repr=False)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return ()  # `transforms.notices` has made results of the armed ones


def warn(what: str, advice: str, source: Source | None = None, where: Atom | None = None) -> None:
    """Gives a GradientWarning, once for a line and a compiled function, from a trace or a derivative rule.

    It comes on the first call in which any element of `where` is true, which costs no new trace and
    works inside loops, branches and batches too. The line is by default that of the equation at hand.
    """
    concern = Concern(what, advice, source or current().source or user_source())
    emit(Notice(concern, True), full(Type((), BOOL), True) if where is None else where)


def caution(category: type[Warning], message: str, where: Atom) -> None:
    """Gives a library's own warning on each call in which any element of `where` is true."""
    if where.fill is not False:
        emit(Notice(Concern(message, "", user_source(), category), True), where)

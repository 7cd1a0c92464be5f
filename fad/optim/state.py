"""An optimiser's state. Its class records the rule that made it, which every operation on trees keeps."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple


class State(NamedTuple):
    """An optimiser's state. Saved files hold these fields, and each rule's moments in their order."""

    steps: Any  # int64: each numeric leaf's number of steps so far, and then the optimiser's own
    moments: Any  # the parameters' tree, with a tuple of arrays for each leaf that is optimised and None for the others


class Origin(NamedTuple):
    """What `init` knew."""

    rule: str | None = (
        None  # None in a state that was put together by hand, or comes from a file of version 1
    )
    carries: bool = False


def origin_of(state: Any) -> Origin:
    return getattr(state, "_origin", Origin())


@functools.cache
def _state_class(origin: Origin) -> type[State]:
    members = {"__slots__": (), "_origin": origin, "__reduce__": lambda self: (made_by, (origin, *self))}
    return State if origin == Origin() else type("State", (State,), members)


def made_by(origin: Origin, steps: Any, moments: Any) -> State:
    return _state_class(origin)(steps, moments)

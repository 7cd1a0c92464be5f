"""Calls of solvers, whose traced forms call the user's functions themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fad.capture.state.values import canonical, inside, mapped
from fad.errors import UnsupportedError, user_source
from fad.ops.notice import Concern, Notice
from fad.tape import constant, emit
from fad.trace.tracer import Tracer


@dataclass(frozen=True)
class Solving:
    form: Callable[..., Any]
    has_traceable_source: bool  # which is tried if the form is refused

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return mapped(canonical, self.form(*args, **kwargs))

    def ways(self, name: str, args: Any, kwargs: Any, others: Sequence[Callable[[], Any]]) -> list[Any]:
        """The form, and then the `others`. Those differentiate the solver's steps, so they warn."""
        causes: list[str] = []

        def by_form() -> Any:
            try:
                return self(*args, **kwargs)
            except UnsupportedError as error:
                causes.append(error.what)
                raise

        def unrolled(way: Callable[[], Any]) -> Any:
            result = way()
            what = f"{name} is unrolled, so its derivative is that of its steps, and may be far from the solution's."
            concern = Concern(what, f"It has no compiled form here: {''.join(causes)}", user_source())
            found = inside(list(result.values()) if isinstance(result, dict) else result)
            emit(Notice(concern, False, any), constant(True), *(x.atom for x in found if type(x) is Tracer))
            return result

        return [by_form, *(functools.partial(unrolled, way) for way in others)]

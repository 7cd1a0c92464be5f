"""Lets a transformation be used as `@t`, as `@t(option=...)` and as `t(f, ...)`, and checks what it is given."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fad import tree
from fad.errors import DTypeError

_F = TypeVar("_F", bound=Callable[..., Any])


def check_callable(function: Any, taker: str, advice: str = "") -> None:
    if not callable(function):
        raise DTypeError(f"fad.{taker} needs a function, not {tree.describe(function)}.", advice)


def argument_numbers(value: Any, name: str) -> tuple[int, ...]:
    """One argument's number, or several."""
    items = tuple(value) if np.iterable(value) else (value,)
    if not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in items):
        raise DTypeError(
            f"{name} must be an int or a sequence of ints, not {value!r:.60}.",
            "Arguments are picked by their position, from 0.",
        )
    return tuple(map(int, items))


def checked_argnums(argnums: Any) -> int | tuple[int, ...]:
    """One number stays one, since it gives one derivative rather than a tuple."""
    numbers = argument_numbers(argnums, "argnums")
    return numbers if np.iterable(argnums) else numbers[0]


def decorator(transformation: _F) -> Callable[..., Any]:
    @functools.wraps(transformation)
    def flexible(*args: Any, **options: Any) -> Any:
        if not args and "f" not in options:
            return functools.partial(flexible, **options)
        function = args[0] if args else options["f"]
        check_callable(
            function, transformation.__name__, "Pass the function itself, and its options by keyword."
        )
        return transformation(*args, **options)

    return flexible

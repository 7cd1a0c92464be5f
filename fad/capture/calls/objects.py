"""Calls that make or take SciPy's objects with tracers inside: see fad.numpy.scipy.objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fad.capture.calls import untraced
from fad.capture.rolling.lists import entries
from fad.capture.state import attributes, origins
from fad.capture.state.kinds import fields_of, is_inert
from fad.capture.state.origins import Origin
from fad.capture.state.values import canonical, inside, mapped
from fad.capture.state.watcher import Watcher, active_watcher
from fad.errors import UnsupportedError
from fad.numpy.arrays import matrix_class
from fad.numpy.scipy import objects
from fad.tape import current
from fad.trace.tracer import REWRITE, Tracer, load_deferred


def _watcher() -> Watcher:
    watcher = active_watcher()
    assert watcher is not None
    return watcher


def _read(owner: Any, name: str) -> Any:
    return _watcher().materialised(attributes.load_generic(_watcher(), owner, name))


objects.Access.read, objects.Access.fields = _read, fields_of
objects.Access.own = lambda value: _watcher().own(value)
objects.Access.is_own = lambda value: id(value) not in _watcher().captured
objects.Access.method = lambda owner, name: _watcher().callee(attributes.load(_watcher(), owner, name))


def with_arrays(
    call: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any] | None:
    """For a call with an np.matrix among its arguments, which can be made with the array in its place."""
    if finish := matrix_class.finisher(function, args):
        args, kwargs = mapped(matrix_class.plain_array, (args, kwargs))
        return lambda: finish(call(function, *args, **kwargs))
    return None


def held_by(watcher: Watcher, values: list[Any]) -> list[Tracer]:
    return [
        x
        for value in values
        if id(value) in watcher.owned and (objects.is_object(value) or type(value) is np.poly1d)
        for x in objects.tracers_in(list(fields_of(value).values()))
    ]


def expose(watcher: Watcher, values: list[Any]) -> None:
    """Before code that is not hooked gets these, and may read any of their fields."""
    for value in values:
        if id(value) in watcher.owned and (check := objects.hook(objects.ON_READ, value)):
            check(value, "data")


class _Compared:
    """An operand of a comparison, which Python would otherwise hand to SciPy's own method."""

    def __init__(self, watcher: Watcher, value: Any) -> None:
        self.watcher, self.value = watcher, value

    def by(self, name: str, other: Any) -> Any:
        method = self.watcher.callee(getattr(self.value, name))
        return method(other.value if type(other) is _Compared else other)


for _name in ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"):
    setattr(_Compared, _name, lambda self, other, name=_name: self.by(name, other))


def compared(watcher: Watcher, value: Any) -> Any:
    return (
        _Compared(watcher, value)
        if objects.hook(objects.ON_READ, value) and objects.is_traced(value)
        else value
    )


def _is_constant(watcher: Watcher, value: Any) -> bool:
    if type(value) is Tracer:
        return watcher.trace.is_static(value.atom)
    if objects.is_object(value):
        return id(value) not in watcher.captured and not objects.is_traced(value)
    return type(value) is np.ndarray or (is_inert(value) and type(value) not in objects.ARRAYS)


def note_made(result: Any) -> Any:
    """Remembers in which loop or branch an object has been made, since only there may it change."""
    if objects.is_object(result):
        objects.remembered(("made in", id(result)), lambda: (result, current()))
    return result


def _before_change(watcher: Watcher, target: Any) -> None:
    scope = objects.home_of(target)
    if scope is not current() or scope is watcher.trace:
        watcher.note_effect("a sparse matrix from before is changed")


def _check_unshared(watcher: Watcher, target: Any) -> None:
    """A constant matrix gets new entries, which another that shares the old ones would not see."""
    data = vars(target).get("data")
    others = (x for x in watcher.owned.values() if x is not target and objects.is_object(x))
    if type(data) is np.ndarray and data.dtype != object:
        for theirs in (getattr(x, "__dict__", {}).get("data") for x in others):
            if type(theirs) is np.ndarray and np.may_share_memory(theirs, data):
                raise UnsupportedError(
                    "a traced value is written into a constant sparse matrix that shares its entries with another.",
                    "Write into a .copy() of it.",
                )


def traced_form(watcher: Watcher, function: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """None if there is no form, or if SciPy itself can do the work now."""
    if origins.of(function) is not Origin.NUMERIC:
        return None
    load_deferred()
    if (found := objects.lookup(function, args)) is None:
        return None
    form, arguments = found
    given, changes = inside((arguments, kwargs)), form in objects.MUTATORS
    if changes and id(arguments[0]) in watcher.captured:
        return None
    if entries.is_noted(watcher, function, arguments):
        result = entries.note(watcher, *arguments)  # a refusal here leaves no other way
        return lambda: result
    if any(entries.is_open(watcher, item) for item in given):
        raise UnsupportedError("it uses a sparse matrix while it fills it.")
    if changes:
        _before_change(watcher, arguments[0])
    if all(_is_constant(watcher, item) for item in given):
        return None
    watcher.refuse_stale(given)
    if changes:
        _check_unshared(watcher, arguments[0])

    def run() -> Any:
        try:
            return note_made(mapped(canonical, form(*arguments, **kwargs)))
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # from inside, not from the call
                raise
            name, complaint = untraced.shown(function), str(error).split("() ", 1)[-1]
            raise UnsupportedError(
                f"fad cannot trace {name} with these arguments: its traced form {complaint}.", REWRITE
            ) from None

    return run

"""SciPy's own objects with tracers among their fields: sparse matrices, splines and rotations.

They are instances of the real classes, so their properties and whatever else has no traced form run from SciPy's source.
"""

from __future__ import annotations

import enum
import hashlib
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from fad import ops
from fad.errors import ArgumentError, UnsupportedError
from fad.ops.check import Failed
from fad.tape import INDEX, Atom, Builder, Const, Equation, Var, constant
from fad.tape.builder import close
from fad.tape.sizes import exact
from fad.trace.demand import evaluate
from fad.trace.lifting import Array, constant_tracer, has_tracer, lift, wrap
from fad.trace.trace import Trace, require, this_trace
from fad.trace.tracer import REWRITE, Kind, Tracer

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

FORMS: dict[Any, Callable[..., Any]] = {}  # by function or class, or by a base class and a method's name
KINDS: list[type] = []  # the classes whose instances may hold tracers
ARRAYS: dict[type, Callable[[Any], Any]] = {}  # for stand-ins of subclasses of ndarray: the array itself
MUTATORS: set[Callable[..., Any]] = set()  # the forms that change their first argument
ON_READ: dict[type, Callable[[Any, str], None]] = {}  # called before other code reads an attribute
ON_EXIT: dict[type, Callable[[Any], None]] = {}  # called on the plain object that leaves a compiled function
ON_EDITS: dict[type, Callable[[Any, Tracer, Atom], None]] = {}  # puts in what a compiled loop has written

DELEGATE = "_delegate_to"  # from SciPy 1.18 on, a spline keeps its fields in this other object
_FEW = 16  # items of a list

_memory: weakref.WeakKeyDictionary[Trace, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Edit(enum.IntFlag):
    """How a loop has written an entry of a sparse matrix. The entry's flat position counts in units of PLACE."""

    ADDS = 1
    ZERO = 2  # the value is 0 whatever the arguments are
    FIRST = 4  # of the entries of one assignment
    PLACE = 8


class Access:
    """Objects may come from outside the trace, so capture sets these."""

    read: Callable[[Any, str], Any]  # an attribute
    fields: Callable[[Any], dict[str, Any]]  # all of an instance's own attributes, unwatched
    own: Callable[[Any], Any]  # notes that an object was made in the trace
    is_own: Callable[[Any], bool]
    method: Callable[[Any, str], Callable[..., Any]]  # to call as the traced function would


def form(*keys: Any, changes: bool = False) -> Callable[[_F], _F]:
    """Registers a traced form that takes or gives such objects. It serves where anything about the call is traced."""

    def register(body: _F) -> _F:
        FORMS.update(dict.fromkeys((getattr(key, "__func__", key) for key in keys), body))
        MUTATORS.update([body] if changes else [])
        return body

    return register


def methods(kind: type, names: str, changes: bool = False) -> Callable[[_F], _F]:
    """Likewise for methods and properties, however SciPy's subclasses override them."""
    return form(*((kind, name) for name in names.split()), changes=changes)


def lookup(function: Any, args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """The form of one of SciPy's callables, and its positional arguments."""
    if type(function) in (types.MethodType, types.BuiltinMethodType) and not inspect.ismodule(
        function.__self__
    ):
        function, args = getattr(function, "__func__", function), (function.__self__, *args)
    elif is_object(function):
        function, args = type(function).__call__, (function, *args)
    if isinstance(function, type | types.FunctionType) and function in FORMS:
        return FORMS[function], args
    if type(function) is np.ufunc and len(args) == 1 and is_object(args[0]):
        name = {"absolute": "__abs__", "negative": "__neg__"}.get(function.__name__, function.__name__)
        return _method_form(name, args)
    is_method = (
        "." in getattr(function, "__qualname__", "")
        and args
        and (is_object(args[0]) or is_immutable(args[0]))
    )
    return _method_form(function.__name__, args) if is_method else None


def _method_form(name: str, args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    keys = ((kind, name) for kind in type(args[0]).__mro__)
    return next(((FORMS[key], args) for key in keys if key in FORMS), None)


def is_object(value: Any) -> bool:
    return issubclass(type(value), tuple(KINDS))


def is_immutable(value: Any) -> bool:
    """Whether this is a compiled object of SciPy's that stays as it was made. It may precede its forms."""
    kind = type(value)
    return kind.__name__ in ("SuperLU", "cKDTree", "KDTree") and kind.__module__.startswith(
        ("scipy.", "builtins")
    )


def plain(kind: type, fields: dict[str, Any]) -> Any:
    """The real object that leaves a compiled function."""
    made: Any = kind.__new__(kind)  # type: ignore[call-overload]
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return finished(made)


def finished(made: _T) -> _T:
    """For an object whose tracers have been replaced by their values."""
    if finish := hook(ON_EXIT, made):
        finish(made)
    return made


def tracers_in(value: Any) -> Iterator[Tracer]:
    if type(value) is Tracer:
        yield value
    elif is_object(value) or type(value) in (list, tuple):
        for item in Access.fields(value).values() if is_object(value) else value:
            yield from tracers_in(item)


def is_traced(value: Any) -> bool:
    return is_object(value) and next(tracers_in(value), None) is not None


def hook(table: dict[type, _F], value: Any) -> _F | None:
    return next((table[kind] for kind in type(value).__mro__ if kind in table), None)


def field(owner: Any, name: str) -> Any:
    return Access.read(owner, name)


def with_fields(owner: _T, **values: Any) -> _T:
    """Sets fields of a new object, past any property. SciPy keeps some under a leading underscore."""
    present = Access.fields(owner)
    if present.get(DELEGATE) is not None:
        with_fields(present[DELEGATE], **values)
        return Access.own(owner)
    for name, value in values.items():
        object.__setattr__(owner, f"_{name}" if f"_{name}" in present else name, value)
    return Access.own(owner)


def refuse(what: str, advice: str = REWRITE) -> NoReturn:
    raise UnsupportedError(f"fad cannot trace {what}.", advice)


def refuse_options(name: str, **options: Any) -> None:
    for option, is_given in options.items():
        if is_given:
            refuse(f"{name} with this `{option}`")


# ---- Patterns: the integers that SciPy works on while the function is traced


def remembered(key: Any, make: Callable[[], _T]) -> _T:
    """One value for each key and trace."""
    known = _memory.setdefault(this_trace(), {})
    if key not in known:
        known[key] = make()
    return known[key]


def home_of(made: Any) -> Builder:
    """The loop, the branch or else the trace in which an object was made."""
    return remembered(("made in", id(made)), lambda: (made, this_trace()))[1]


def shared(value: np.ndarray) -> Const:
    """A constant. Equal ones are the same, so that a pattern is stored once, and work on it is not repeated."""
    digest = hashlib.blake2b(np.ascontiguousarray(value).reshape(-1).data).digest()
    return remembered((value.shape, value.dtype, digest), lambda: constant(value))


def positions(value: Any) -> Const:
    return shared(np.asarray(value, INDEX))


def _invariant(atom: Atom, purpose: str) -> np.ndarray | None:
    """Some result of an inner loop may be the same in every step of those around it, though its others are not."""
    equations, pending = set[Equation](), [atom]
    while pending:
        var = pending.pop()
        if isinstance(var, Var) and var.depth > 0 and var.equation and var.equation not in equations:
            equations.add(var.equation)
            pending += var.operands
    tape, free = close((), sorted(equations, key=lambda equation: equation.outputs[0].serial), [atom])
    trace = this_trace()
    if any(var.depth > 0 or trace.carries_derivative(var) for var in free):
        return None
    try:
        inputs = [fixed(wrap(var, Kind.ARRAY), purpose) for var in free]
        return np.array(evaluate(tape, inputs, trace.values.compiled)[0])
    except Failed:
        return None


def _is_whole(x: Any) -> bool:
    return isinstance(x, int | np.integer) or (type(x) is Tracer and not x.shape and x.dtype.kind in "iu")


def rank(x: Any) -> int:
    """np.ndim, which cannot look into a list of tracers."""
    if isinstance(x, list | tuple):
        return 1 + (rank(x[0]) if x else 0)
    return np.ndim(x)


def fixed(x: Any, purpose: str) -> Any:
    """`x` with plain copies in place of its tracers, under guards. It may carry no derivative."""
    if isinstance(x, slice):
        return slice(*fixed((x.start, x.stop, x.step), purpose))
    if type(x) is list and len(x) > _FEW and has_tracer(x) and _is_whole(x[0]) and _is_whole(x[-1]):
        return fixed(lift(x), purpose)  # one guard, where each item would have its own
    if type(x) in ARRAYS:
        return fixed(ARRAYS[type(x)](x), purpose)
    if type(x) in (list, tuple):
        return type(x)(fixed(item, purpose) for item in x)
    if type(x) is not Tracer:
        return x
    trace, atom = this_trace(), exact(x.atom)
    if atom.depth > 0 and (found := _invariant(atom, purpose)) is not None:
        return x.as_plain(found)
    if not x.shape or x.dtype.kind in "fc":
        return x.as_plain(np.array(x.assumed(purpose)))
    value = trace.peek(atom, purpose)
    if atom.depth == 0 and atom.size:
        trace.assume(ops.reduce("minimum", ops.table.equal(atom, shared(value))), purpose)
    return np.array(value)


def operand(x: Array) -> Any:
    """`x` as a traced array whose sizes are known."""
    x = ARRAYS[type(x)](x) if type(x) in ARRAYS else x
    x = lift(x) if has_tracer(x) else constant_tracer(np.asarray(x))
    is_ready = x.kind is Kind.ARRAY and exact(x.atom) is x.atom
    return x if is_ready else wrap(exact(x.atom), Kind.ARRAY)


def doubles(x: Array) -> Any:
    """Likewise, in float64 or complex128."""
    x = operand(x)
    return x.astype(complex if x.dtype.kind == "c" else float)


def fresh(x: Any) -> Tracer:
    """An array with memory of its own, even if it has no axes."""
    return wrap(x.atom, Kind.ARRAY)


def check(holds: Any, what: str) -> None:
    """On every call, for values that SciPy would reject."""
    require(lift(holds).atom, lambda _: ArgumentError(what))


def picked(values: Atom, index: np.ndarray) -> Atom:
    """Elements of a vector. Consecutive ones need no table."""
    flat = index.reshape(-1)
    start = int(flat[0]) if flat.size else 0
    if np.array_equal(flat, np.arange(start, start + flat.size)):
        return ops.reshape(ops.window(values, [range(start, start + flat.size)]), index.shape)
    return ops.gather(values, [positions(index)], [0])

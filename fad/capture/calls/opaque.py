"""Calls that stay calls: the running program makes them, with real arrays and numbers."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import tree
from fad.capture.state.closures import Template, template
from fad.capture.state.watcher import Watcher
from fad.errors import ShapeError, Source, UnsupportedError, user_source
from fad.ops.check import Check
from fad.tape import BOOL, Atom, Type, current, emit
from fad.tape.dtypes import dtype_kind
from fad.tape.sizes import exact
from fad.trace.examples import examples
from fad.trace.flat import Flat
from fad.trace.leaves import as_host, kind_of, type_of
from fad.trace.lifting import wrap
from fad.trace.statics import static_key
from fad.trace.trace import suspended
from fad.trace.tracer import Kind, Tracer
from fad.transforms.control.callback import Callback

GIVE_A_RULE = (
    "Give it one with fad.custom_vjp or fad.custom_jvp, or pass it fad.stop_gradient of its arguments."
)


class HoldsObject(UnsupportedError):
    """A result is neither a number, nor an array, nor the same on every call."""


@dataclass(frozen=True)
class _Number:
    type: Type
    kind: Kind


@dataclass(frozen=True)
class Layout:
    """A result without its numbers: how it is nested, and for each leaf a `_Number` or the leaf itself."""

    nesting: Any
    leaves: tuple[Any, ...]

    @staticmethod
    def of(result: Any) -> tuple[Layout, list[Any]]:
        """Also gives the numbers."""
        leaves: list[Any] = []
        nesting = _taken_apart(result, leaves)
        numbers = {k: _number(x) for k, x in enumerate(leaves) if tree.is_numeric(x) or type(x) is bool}
        shown = (numbers[k][1] if k in numbers else x for k, x in enumerate(leaves))
        return Layout(nesting, tuple(shown)), [value for value, _ in numbers.values()]

    @property
    def types(self) -> tuple[Type, ...]:
        return tuple(leaf.type for leaf in self.leaves if type(leaf) is _Number)

    def with_atoms(self, atoms: Sequence[Atom]) -> Any:
        rest = iter(atoms)
        leaves = (wrap(next(rest), x.kind) if type(x) is _Number else x for x in self.leaves)
        return _put_together(self.nesting, leaves)

    def fits(self, other: Layout) -> bool:
        """Whether a result with the `other` layout can be stored as one with this, and lose nothing."""

        def fit(own: Any, new: Any) -> bool:
            if type(own) is not _Number or type(new) is not _Number:
                return static_key(own) == static_key(new)
            is_number = new.kind is Kind.NUMBER and dtype_kind(own.type.dtype) in "fc"  # as in `return 0`
            is_alike = new.type.dtype == own.type.dtype or (is_number and new.type.dtype.kind != "c")
            return own.type.shape == new.type.shape and is_alike

        return self.nesting == other.nesting and all(map(fit, self.leaves, other.leaves))

    def __str__(self) -> str:
        return (
            ", ".join(str(x.type) if type(x) is _Number else f"{x!r:.40}" for x in self.leaves) or "nothing"
        )


def _number(leaf: Any) -> tuple[Any, _Number]:
    if type(leaf) is bool:
        return leaf, _Number(Type((), BOOL), Kind.NUMBER)
    value = leaf.blank() if type(leaf) is Tracer else as_host(leaf, "the result of an opaque call")
    return value, _Number(type_of(value), kind_of(value))


def _taken_apart(value: Any, leaves: list[Any]) -> Any:
    """Beside trees, this opens subclasses of dict, as SciPy's results are."""
    if type(value) is np.ndarray:
        leaves.append(value)
        return None
    items, structure = tree.children(value)
    if structure.is_leaf() and isinstance(value, dict):
        return (type(value), tuple(value)), [_taken_apart(item, leaves) for item in value.values()]
    if structure.is_leaf():
        leaves.append(value)
        return None
    return structure, [_taken_apart(item, leaves) for item in items]


def _put_together(nesting: Any, leaves: Iterator[Any]) -> Any:
    if nesting is None:
        return next(leaves)
    node, items = nesting[0], [_put_together(inner, leaves) for inner in nesting[1]]
    if type(node) is not tuple:
        return node.unflatten(items)
    record = dict.__new__(node[0])  # its `__init__` may take anything
    record.update(zip(node[1], items, strict=True))
    return record


@dataclass(frozen=True, eq=False)
class _Call:
    """A function of plain arrays, one for each tracer that the call can reach."""

    label: str
    parts: Template  # of the function, its arguments and its keywords
    kinds: Sequence[Kind]
    orders: Sequence[str]
    source: Source | None

    def __call__(self, arrays: Sequence[np.ndarray]) -> Any:
        plain = [
            np.asarray(x, order=order) if kind is Kind.ARRAY else x[()] if kind is Kind.SCALAR else x.item()  # type: ignore[call-overload]
            for x, kind, order in zip(arrays, self.kinds, self.orders, strict=True)
        ]
        function, args, kwargs = self.parts.filled(plain)
        with suspended():
            return function(*args, **kwargs)

    def checked(self, layout: Layout) -> Callable[..., Sequence[Any]]:
        def run(*arrays: np.ndarray) -> Sequence[Any]:
            found, numbers = Layout.of(self(arrays))
            if not layout.fits(found):
                raise ShapeError(
                    f"{self.label} has returned {found}, where it returned {layout} when it was traced.",
                    "The shapes and dtypes of its results may depend only on those of its arguments.",
                    self.source,
                )
            return numbers

        return run

    def flagged(self, layout: Layout, caught: type[Exception] | tuple[()]) -> Callable[..., Sequence[Any]]:
        """A last result says whether the call went as it did when it was traced."""

        def run(*arrays: np.ndarray) -> Sequence[Any]:
            try:
                found, numbers = Layout.of(self(arrays))
                if layout.fits(found):
                    return [*numbers, True]
            except caught:
                pass
            return [*(np.zeros(*type) for type in layout.types), False]

        return run

    def learn(self, values: Sequence[np.ndarray]) -> Layout:
        arrays = [np.array(x, order=order) for x, order in zip(values, self.orders, strict=True)]  # type: ignore[call-overload]
        with warnings.catch_warnings(action="ignore"):  # the program's own call gives them
            result = self(arrays)
        if any(new.tobytes() != old.tobytes() for new, old in zip(arrays, values, strict=True)):
            raise UnsupportedError(
                f"{self.label} changes an array that it is given, but fad can only hand it a copy.",
                "Let it work on a copy of its own, and return that.",
            )
        layout = Layout.of(result)[0]
        for leaf in layout.leaves:
            if not (leaf is None or isinstance(leaf, _Number | str | bytes | np.dtype | type)):
                raise HoldsObject(
                    f"{self.label} returns {tree.describe(leaf)}, which a compiled program cannot hold.",
                    "Return arrays and numbers, alone or in tuples, lists, dicts and dataclasses.",
                )
        return layout


def call(
    watcher: Watcher,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    label: str,
    *,
    refusal: tuple[str, str] | None = None,
    like: Any = None,
    linear: Any = (),
    may_vary: bool = False,
    samples: Mapping[Atom, Atom] | None = None,
) -> Any:
    """Emits the call, and gives its traced result.

    `refusal` is the error of a derivative. `like` is a tree with the result's shapes and dtypes, if they are
    known. The function is linear in the tracers of the tree `linear`. If the result's shapes `may_vary`, a call
    with others is traced again. `samples` has stand-ins for the arguments that have no value to learn from.
    """
    trace = watcher.trace
    parts, tracers = template(watcher, (function, tuple(args), dict(kwargs)), label)
    atoms, kinds = [exact(x.atom) for x in tracers], [x.kind for x in tracers]
    orders = ["F" if x.ndim > 1 and x.strides and x.strides[0] < x.strides[-1] else "C" for x in tracers]
    real = _Call(label, parts, kinds, orders, user_source())
    is_caught = current() is trace and trace.is_inside_try()
    is_guarded = is_caught or (may_vary and current() is trace)

    given = Flat.of_tracers((tuple(args), dict(kwargs)))
    key = id(function), given.structure, *map(static_key, given.statics), *(x.type for x in atoms), *kinds
    numbers = {id(x): k for k, x in enumerate(tracers)}
    key += (*orders, *(numbers.get(id(x)) for x in given.numbers))
    known = None if is_guarded else watcher.opaque_calls.get(key)
    # A later step of a loop has no values of its own. It is taken to be like an earlier call from that line.
    site = label, real.source, given.structure, *(x.type for x in atoms)
    site += tuple(static_key(x) for x in given.statics if not callable(x))
    earlier = known or (may_vary and any(x.depth > 0 for x in atoms) and watcher.opaque_calls.get(site))
    if like is not None or earlier:
        layout = earlier[0] if earlier else Layout.of(like)[0]
    else:
        try:
            layout = real.learn(examples([(samples or {}).get(atom, atom) for atom in atoms]))
        except Exception as error:
            if is_caught and not isinstance(error, UnsupportedError):
                watcher.only_this_call(f"it goes on after an error in {label}")
            raise
    watcher.opaque_calls[site] = layout, given.statics
    refusal = refusal or (
        f"{label} is opaque and has no derivative rule, but it is differentiated.",
        GIVE_A_RULE,
    )
    if is_guarded:
        run = real.flagged(layout, Exception if is_caught else ())
        *outputs, fits = emit(Callback(label, run, (*layout.types, Type((), BOOL)), refusal), *atoms)
        emit(Check(True, None, user_source()), fits)
        return layout.with_atoms(outputs)
    moving = set(map(id, Flat.of_tracers(linear).numbers))
    places = frozenset(itertools.compress(itertools.count(), (id(x) in moving for x in tracers)))
    op = Callback(label, real.checked(layout), layout.types, refusal, places)
    if known and not any(map(watcher.is_owned, (function, *given.statics))):  # which may have changed since
        op = known[1]
    watcher.opaque_calls[key] = layout, op, function, given.statics
    return layout.with_atoms(emit(op, *atoms))

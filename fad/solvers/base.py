"""What solvers are written with: loops and branches over trees of atoms, and the primitive that hides them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fad import ops, tree
from fad.errors import user_source
from fad.ops.check import Check, Fault
from fad.ops.movement import with_batch
from fad.ops.notice import warn
from fad.ops.table import absolute, equal, not_equal
from fad.tape import Atom, Maybe, Type, constant, current, emit, full, subtape
from fad.tape.builder import keeping_source
from fad.trace.trace import this_trace
from fad.transforms.batch import over_lanes
from fad.transforms.control.cond import cond
from fad.transforms.control.lanes import LaneByLane
from fad.transforms.control.loop import loop
from fad.transforms.control.nested import Wrapper, present, spread
from fad.transforms.control.trips import Length, Trips

_T = TypeVar("_T")
_FEW_TERMS = 16
EPS = float(np.finfo(float).eps)


def flat(value: _T) -> tuple[list[Atom], Callable[[Sequence[Any]], _T]]:
    """The atoms of a tree, and what puts others in their places. Numbers become constants, and None stays."""
    structure: Any
    leaves, structure = tree.flatten(value)
    atoms = [x if isinstance(x, Atom) else constant(x) for x in present(leaves)]
    places = [leaf is not None for leaf in leaves]
    return atoms, lambda others: structure.unflatten(spread(others, places))


def scan(
    step: Callable[[_T, Any], tuple[_T, Any]], init: Any, xs: Any, length: Length, reverse: bool = False
) -> tuple[_T, Any]:
    (carry, as_carry), (rows, as_row), makers = flat(init), flat(xs), []

    def body(atoms: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        following, y = step(as_carry(atoms), as_row(slices))
        outputs, as_y = flat(y)
        makers.append(as_y)
        return flat(following)[0], outputs

    last, stacked = loop(body, carry, rows, length, reverse)
    return as_carry(last), makers[0](stacked)


def scan_while(test: Callable[[_T], Atom], step: Callable[[_T], tuple[_T, Any]], init: Any) -> tuple[_T, Any]:
    def body(carry: tuple[Atom, _T], _: None) -> tuple[tuple[Atom, _T], Any]:
        following, y = step(carry[1])
        return (test(_as_atoms(following)), following), y

    (_, last), stacked = scan(body, (test(_as_atoms(init)), init), None, Trips.WHILE)
    return last, stacked


def repeat(test: Callable[[_T], Atom], step: Callable[[_T], _T], init: Any) -> _T:
    return scan_while(test, lambda state: (step(state), None), init)[0]


def _as_atoms(value: _T) -> _T:
    atoms, rebuild = flat(value)
    return rebuild(atoms)


def branch(test: Atom, yes: Callable[[], _T], no: Callable[[], _T]) -> _T:
    makers = []

    def arm(function: Callable[[], _T]) -> list[Atom]:
        atoms, rebuild = flat(function())
        makers.append(rebuild)
        return atoms

    results = cond(test, lambda: arm(yes), lambda: arm(no))
    return makers[0](results)


def select(test: Atom, yes: Any, no: Any) -> Any:
    """`where`, for two trees."""
    atoms, rebuild = flat(yes)
    return rebuild([ops.where(test, a, b) for a, b in zip(atoms, flat(no)[0], strict=True)])


def for_each(function: Callable[..., Atom], *arrays: Atom) -> Atom:
    """`function` of each row, for all rows at once."""
    size = arrays[0].shape[0]
    outputs, mapped = over_lanes(size, lambda *rows: [function(*rows)], arrays)
    return with_batch(size, mapped, outputs)[0]


# ---- Small arithmetic


def zeros(*shape: int) -> Atom:
    return full(Type(shape, np.dtype(float)), 0)


def rows(x: Atom, start: int, stop: int) -> Atom:
    return ops.window(x, [range(start, stop), *map(range, x.shape[1:])])


def row(x: Atom, i: int | Atom) -> Atom:
    """A position that is traced is clipped to the array."""
    if isinstance(i, Atom):
        return ops.gather(x, [ops.table.minimum(ops.table.maximum(i, 0), x.shape[0] - 1)], [0])
    i %= x.shape[0]
    return ops.reshape(rows(x, i, i + 1), x.shape[1:])


def with_row(x: Atom, i: Atom, value: Atom) -> Atom:
    return ops.scatter(x, value, [i], [0])


def stack(items: Sequence[Atom]) -> Atom:
    return ops.concatenate([ops.reshape(x, (1, *x.shape)) for x in items])


def ravel(*arrays: Atom) -> Atom:
    """All their elements, as one vector of doubles."""
    return ops.concatenate([ops.cast(ops.reshape(x, (x.size,)), np.dtype(float)) for x in arrays])


def unravel(vector: Atom, models: Sequence[Atom]) -> list[Atom]:
    """The inverse of `ravel`, along the last axis."""
    ends, front = np.cumsum([x.size for x in models]).tolist(), vector.shape[:-1]
    pieces = (
        ops.window(vector, [*map(range, front), range(end - x.size, end)])
        for x, end in zip(models, ends, strict=True)
    )
    return [
        ops.cast(ops.reshape(piece, front + x.shape), x.dtype)
        for piece, x in zip(pieces, models, strict=True)
    ]


def combined(weights: Any, terms: Atom) -> Atom:
    """The sum of the rows of `terms` with these weights, or one such sum for each row of a matrix of weights."""
    weights, size = weights if isinstance(weights, Atom) else constant(weights), terms.shape[0]
    lines = ops.reshape(terms, (size, terms.size // size))
    if size > _FEW_TERMS:
        total = ops.reduce("add", ops.reshape(weights, (*weights.shape, 1)) * lines, [weights.ndim - 1])
    else:  # written out, so that the vector lanes run along the rows
        columns = ops.move_axis(ops.reshape(weights, (*weights.shape, 1)), -2, 0)
        products = [row(columns, j) * row(lines, j) for j in range(size) if row(columns, j).fill != 0]
        total = functools.reduce(operator.add, products)
    return ops.reshape(total, weights.shape[:-1] + terms.shape[1:])


def largest(x: Atom) -> Atom:
    """Magnitude."""
    return ops.reduce("maximum", absolute(x)) if x.size else zeros()


def count(flags: Atom) -> Atom:
    return ops.reduce("add", ops.cast(flags, np.dtype(np.int64)))


def argmax(x: Atom) -> Atom:
    """Of a vector. It is the last position if there is a NaN."""
    is_largest = equal(x, ops.reduce("maximum", x))
    return ops.reduce("minimum", ops.where(is_largest, ops.iota(x.shape), x.size - 1))


def clip(x: Atom, low: Any, high: Any) -> Atom:
    """A NaN becomes `low`."""
    return ops.where(x > low, ops.table.minimum(x, high), low)


# ---- The primitive


@dataclass(frozen=True)
class Solver(Wrapper, LaneByLane):
    """An algorithm whose results have no derivative, unless a subclass gives them one."""

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return [False] * len(outputs)


def solved(algorithm: Callable[[], _T]) -> _T:
    """Emits `algorithm` as one equation, which no differentiation looks into."""
    makers = []

    def body() -> list[Atom]:
        atoms, rebuild = flat(algorithm())
        makers.append(rebuild)
        return atoms

    with keeping_source() as builder:
        builder.source = builder.source or user_source()
        tape, free = subtape(body, ())
        start = len(builder.equations)
        results = emit(Solver(tape), *free)
    if builder is builder.root and hasattr(builder, "raise_from"):
        this_trace().raise_from(start)
    return makers[0](results)


def expect(holds: Atom, fault: Fault, detail: Atom | None = None) -> None:
    """Makes the program fail unless all of `holds` is true. Unlike `require`, it runs nothing while tracing."""
    details = [] if detail is None else [ops.broadcast(detail, holds.shape)]
    emit(Check(False, fault, current().source or user_source()), holds, *details)


def is_wanted(given: Sequence[Maybe]) -> Atom:
    """Whether any of these tangents or cotangents is not zero."""
    return functools.reduce(operator.or_, (not_equal(largest(x), 0) for x in present(given)), constant(False))


def unless_failed(succeeded: Atom, label: str, given: Sequence[Maybe], found: Sequence[Maybe]) -> list[Maybe]:
    """The derivatives `found` for the vector `given`: NaN, with a warning, where a failed solver's are wanted."""
    if succeeded.fill is True:
        return list(found)
    wanted = is_wanted(given)
    warn(
        f"{label} has failed, for the value or for its derivative, so the derivative is NaN.",
        "Test the status of its result before you use it, or give it a better start or looser tolerances.",
        where=wanted & ~succeeded,
    )
    return [x and ops.where(succeeded, x, ops.where(wanted, full(x.type, np.nan), 0)) for x in found]

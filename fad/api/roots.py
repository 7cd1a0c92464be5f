"""custom_root: any solver's result, differentiated through the equations that it solves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fad import capture, tree
from fad.api import untraceable
from fad.errors import DTypeError, ShapeError
from fad.ops.complex.parts import from_parts, parts
from fad.ops.movement import Mark
from fad.runtime.decorator import check_callable
from fad.solvers.base import ravel, unravel
from fad.solvers.functions import record
from fad.solvers.implicit import root
from fad.tape import Atom, constant
from fad.tape.dtypes import dtype_kind
from fad.trace.copies import fresh
from fad.trace.flat import Flat
from fad.trace.steering.flow import Ruled
from fad.trace.trace import active_trace

Function = Callable[..., Any]


def _reals(atoms: Sequence[Atom]) -> list[Atom]:
    return [part for x in atoms for part in (parts(x) if x.is_complex else [x])]


def _marked(value: Any) -> Any:
    """A solver may compare these as it likes, since it is not differentiated."""
    flat = Flat.of_tracers(value)
    return flat.with_atoms([Mark(Ruled())(x) for x in flat.atoms])


def _unwatched(f: Function, *args: Any) -> Any:
    return _marked(capture.call(f, *args))


def custom_root(f: Function, guess: Any, solve: Function) -> Any:
    """`solve(f, guess)`, differentiated through `f(x) == 0` by whatever `f` closes over.

    `x` is a tree of floats, and `f(x)` has as many numbers. `solve` is not differentiated, and may be opaque.
    """
    for function in (f, solve):
        check_callable(function, "custom_root")
    if active_trace() is None:
        return fresh(solve(f, guess))
    returned = untraceable.attempt(solve, functools.partial(_unwatched, f), _marked(guess))
    found = Flat.of(untraceable.called(solve, [f, guess]) if returned is untraceable.REFUSED else returned)
    if not found.numbers or not all(dtype_kind(x.dtype) in "fc" for x in found.numbers):
        raise DTypeError(
            f"the solver of fad.custom_root must return floats, not {', '.join(map(tree.describe, found.leaves))}."
        )
    unknowns = _reals(found.atoms)

    def as_tree(x: Atom) -> Any:
        rest = iter(unravel(x, unknowns))
        return found.with_atoms(
            [from_parts(next(rest), next(rest)) if own.is_complex else next(rest) for own in found.atoms]
        )

    def residuals(x: Atom) -> Atom:
        result = ravel(*_reals(Flat.of(capture.call(f, as_tree(x))).atoms))
        if result.size != x.size:
            raise ShapeError(
                f"the function given to fad.custom_root returns {result.size} numbers for {x.size} unknowns."
            )
        return result

    x = ravel(*map(Mark(Ruled()), unknowns))
    function, params = record(residuals, [x], f, "fad.custom_root")
    return as_tree(root("fad.custom_root", function, params, x, constant(True)))

"""Trees taken apart into their traced numbers and their static rest."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fad import tree
from fad.ops.movement import or_zeros
from fad.tape import Atom, Maybe, current
from fad.tape.sizes import exact, padded, ragged, sizes_in, varies
from fad.trace.leaves import as_host
from fad.trace.lifting import lift, wrap
from fad.trace.sizes.padding import fit
from fad.trace.tracer import Kind, Tracer
from fad.trace.views import Cell


def traced(leaf: Any, where: str = "a leaf") -> Tracer:
    return lift(leaf if isinstance(leaf, Tracer | bool) else as_host(leaf, where))


def wrap_like(value: Atom, model: Tracer) -> Tracer:
    """`value` as the same kind of thing as `model`, or as an array if it has axes."""
    return wrap(value, Kind.ARRAY if value.shape else model.kind)


def with_own_cell(value: Atom, model: Tracer) -> Tracer:
    """A stand-in for `model` with a cell of its own."""
    copy = Tracer(Cell(value), (), model.type, model.kind, model.strides)
    copy.cell.read_only = model.cell.read_only
    return copy


def derivative_like(value: Maybe, model: Tracer) -> Tracer:
    value = ragged(padded(value), model.shape) if value and varies(model.shape) else value
    return wrap(or_zeros(value, model.type), Kind.ARRAY if model.kind is Kind.ARRAY else Kind.SCALAR)


@dataclass(frozen=True)
class Flat:
    """A tree taken apart. `numbers` are its numeric leaves as tracers, and `places` their positions among all."""

    structure: tree.Structure
    leaves: list[Any]
    places: list[int]
    numbers: list[Tracer]

    @staticmethod
    def of(value: Any, with_bools: bool = False) -> Flat:
        """Python's bools are static, unless `with_bools` is set."""
        leaves, structure = tree.flatten(value)
        places = [
            i for i, leaf in enumerate(leaves) if tree.is_numeric(leaf) or (with_bools and type(leaf) is bool)
        ]
        return Flat(structure, leaves, places, [traced(leaves[i]) for i in places])

    @staticmethod
    def of_tracers(value: Any) -> Flat:
        """Only what is traced already counts as a number."""
        leaves, structure = tree.flatten(value)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer)]
        return Flat(structure, leaves, places, [leaves[i] for i in places])

    @property
    def atoms(self) -> list[Atom]:
        """Sizes at run time get guards."""
        return [exact(number.atom) for number in self.numbers]

    @property
    def padded(self) -> list[Atom]:
        return [padded(number.atom) for number in self.numbers]

    @property
    def statics(self) -> list[Any]:
        places = set(self.places)
        return [leaf for place, leaf in enumerate(self.leaves) if place not in places]

    def path(self, k: int) -> str:
        """Where the k-th numeric leaf is."""
        return tree.show_path(self.structure.paths()[self.places[k]])

    def with_numbers(self, numbers: Sequence[Any], keep_static: bool = True) -> Any:
        leaves = list(self.leaves) if keep_static else [None] * len(self.leaves)
        for place, number in zip(self.places, numbers, strict=True):
            leaves[place] = number
        return self.structure.unflatten(leaves)

    def with_atoms(self, atoms: Sequence[Atom]) -> Any:
        return self.with_numbers([wrap_like(a, model) for a, model in zip(atoms, self.numbers, strict=True)])

    def padded_like(self, other: Flat) -> list[Atom]:
        """For a tree that is known to have the other's shapes."""
        return [fit(x.atom, model.shape) for x, model in zip(self.numbers, other.numbers, strict=True)]

    def leaving(self) -> Flat:
        """For the results of a sub-tape. A size that only the sub-tape knows has to be exact."""
        for n in (n for number in self.numbers for n in sizes_in(number.shape)):
            if any(symbol.scope is current() or not symbol.scope.is_open for symbol in n.symbols):
                operator.index(n)
        return self

    def with_padded(self, atoms: Sequence[Atom]) -> Any:
        """For arrays with the shapes of its own, as a tape holds them."""
        return self.with_atoms([ragged(a, model.shape) for a, model in zip(atoms, self.numbers, strict=True)])

    def derivatives(self, values: Sequence[Maybe]) -> Any:
        """A tree of this shape with None for the static leaves."""
        return self.with_numbers(
            [derivative_like(v, m) for v, m in zip(values, self.numbers, strict=True)], False
        )

"""The static side of a gradient buffer: its tree, and each leaf's type and mode."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fad import capture, tree
from fad.backends.cuda.views import view_of
from fad.errors import ArgumentError, DTypeError, ShapeError, TreeError
from fad.tape import Type
from fad.tape.dtypes import checked_dtype, complex_of, dtype_kind
from fad.trace.leaves import as_host, is_on_gpu, type_of
from fad.trace.trace import active_trace
from fad.trace.tracer import Tracer

FROM_THE_SAME = "Make the buffer from the same parameters, with GradBuffer.like(params)."


class Mode(enum.Enum):
    """What a new gradient does to a leaf of a buffer."""

    ACCUMULATE = "accumulate"
    OVERWRITE = "overwrite"
    FROZEN = "frozen"


@dataclass(frozen=True)
class Slot:
    """One numeric leaf of the parameters. One of integers is always frozen."""

    place: int  # among all leaves
    type: Type
    mode: Mode
    is_stored: bool  # a leaf that has always been frozen has no array
    is_sparse: bool = False

    @property
    def is_integer(self) -> bool:
        return is_integer(self.type)

    @property
    def kind(self) -> str:
        return f"{'sparse ' * self.is_sparse}{self.type} in mode {self.mode.name}"


@dataclass(frozen=True)
class Layout:
    structure: tree.Structure
    slots: tuple[Slot, ...]
    reduction: str

    @staticmethod
    def of(
        params: Any,
        reduction: str = "sum",
        mode: Any = Mode.ACCUMULATE,
        dtype: Any = None,
        sparse: Any = None,
    ) -> Layout:
        if reduction not in ("sum", "mean"):
            raise ArgumentError(f"reduction must be 'sum' or 'mean', not {reduction!r}.")
        structure, types = numeric_leaves(params)
        inexact = {place: type for place, type in types.items() if not is_integer(type)}
        if dtype is not None:
            dtype = checked_dtype(dtype, "the buffer")
            wide = {
                place: Type(
                    type.shape,
                    complex_of(dtype) if type.dtype.kind == "c" and dtype_kind(dtype) == "f" else dtype,
                )
                for place, type in inexact.items()
            }
            if not all(holds(wide[place].dtype, type.dtype) for place, type in inexact.items()):
                raise DTypeError(
                    f"a buffer of {dtype} cannot hold these parameters' gradients.",
                    "Choose a float at least as wide.",
                )
            types |= wide
        modes = per_leaf(mode, structure, list(types), Mode, "mode")
        picked = per_leaf(False if sparse is None else sparse, structure, list(types), bool, "sparse")
        slots = [
            Slot(k, type, m, m is not Mode.FROZEN, bool(is_picked) and k in inexact and has_rows(type))
            for (k, type), m, is_picked in zip(types.items(), modes, picked, strict=True)
        ]
        return make_layout(structure, slots, reduction)

    @staticmethod
    def for_update(params: Any) -> Layout:
        """What a tree of gradients has to fit where there is no buffer."""
        structure, types = numeric_leaves(params)
        mode = lambda type: Mode.FROZEN if is_integer(type) else Mode.ACCUMULATE
        return make_layout(structure, [Slot(k, type, mode(type), False) for k, type in types.items()], "sum")

    def __post_init__(self) -> None:
        for slot in self.slots:
            if slot.is_integer and slot.mode is not Mode.FROZEN:
                raise DTypeError(
                    f"the parameters hold {slot.type} at {self.path(slot)}, which has no gradient.",
                    "Convert it to float, give it the mode fad.Mode.FROZEN, or keep it outside the parameters.",
                )

    def path(self, slot: Slot) -> str:
        return tree.show_path(self.structure.paths()[slot.place])

    def tree_of(self, values: Sequence[Any]) -> Any:
        """A value for each slot as a tree, with None for the static leaves."""
        leaves = [None] * self.structure.num_leaves
        for slot, value in zip(self.slots, values, strict=True):
            leaves[slot.place] = value
        return self.structure.unflatten(leaves)

    def entries(
        self, value: Any, what: str, holder: str = "the buffer", advice: str = FROM_THE_SAME
    ) -> list[Any]:
        """For each slot, the leaf of a tree that must fit the buffer. None may stand for a leaf or a subtree."""
        leaves, structure = tree.flatten(value)
        if structure != self.structure and structure.is_prefix(self.structure):
            subtrees = structure.flatten_up_to(self.structure.unflatten(range(self.structure.num_leaves)))
            if all(leaf is None or type(sub) is int for leaf, sub in zip(leaves, subtrees, strict=True)):
                leaves, structure = tree.spread(value, self.structure, what), self.structure
        tree.check_same(self.structure, structure, f"the {what}", holder, advice)
        found = [leaves[slot.place] for slot in self.slots]
        for slot, leaf in zip(self.slots, found, strict=True):
            if leaf is not None and (
                not tree.is_numeric(leaf) or leaf_type(leaf, what).shape != slot.type.shape
            ):
                raise ShapeError(
                    f"this {what} does not fit {holder} at {self.path(slot)}:\n"
                    f"{holder} holds {slot.type} and the {what} is {tree.describe(leaf)}.",
                    advice,
                )
            if leaf is not None and slot.type.dtype.kind != "c" and leaf_type(leaf, what).dtype.kind == "c":
                raise DTypeError(
                    f"this {what} is complex at {self.path(slot)}, where {holder} holds {slot.type}.",
                    advice,
                )
        places = {slot.place for slot in self.slots}
        for place, leaf in enumerate(leaves):
            if place not in places and tree.is_numeric(leaf):
                where = tree.show_path(self.structure.paths()[place])
                raise ShapeError(f"this {what} has numbers at {where}, where {holder} has none.", advice)
        return [leaf if leaf is None or isinstance(leaf, Tracer) else as_host(leaf) for leaf in found]

    def check_parameters(self, params: Any) -> None:
        for slot, leaf in zip(self.slots, self.entries(params, "parameter tree"), strict=True):
            dtype = None if leaf is None else leaf_type(leaf, "parameter").dtype
            if dtype is None or (dtype_kind(dtype) in "fc" and not holds(slot.type.dtype, dtype)):
                raise DTypeError(
                    f"the parameters do not fit the buffer at {self.path(slot)}:\n"
                    f"the buffer holds {slot.type} and the parameter is {tree.describe(leaf)}.",
                    FROM_THE_SAME,
                )

    def with_modes(self, modes: Sequence[Mode]) -> Layout:
        slots = tuple(replace(slot, mode=mode) for slot, mode in zip(self.slots, modes, strict=True))
        return replace(self, slots=slots).storing([mode is not Mode.FROZEN for mode in modes])

    def storing(self, wanted: Sequence[bool]) -> Layout:
        """The layout that has arrays for the `wanted` leaves too."""
        slots = [replace(s, is_stored=s.is_stored or w) for s, w in zip(self.slots, wanted, strict=True)]
        return make_layout(self.structure, slots, self.reduction)

    def joined(self, other: Layout) -> Layout:
        """The layout of the sum of two buffers, which may differ in nothing but their numbers."""
        if other is self:
            return self
        self._check_agrees(other)
        return self.storing([slot.is_stored for slot in other.slots])

    def _check_agrees(self, other: Layout) -> None:
        tree.check_same(self.structure, other.structure, "the second buffer", "the first", FROM_THE_SAME)
        if self.reduction != other.reduction:
            raise ArgumentError(
                f"a {self.reduction!r} buffer and a {other.reduction!r} buffer cannot be added."
            )
        for a, b in itertools.zip_longest(self.slots, other.slots):
            if a is None or b is None or a.place != b.place:
                raise TreeError(
                    f"only one of the two buffers has numbers at {self.path(a or b)}.", FROM_THE_SAME
                )
            for differs, kind in (
                (a.type.shape != b.type.shape, ShapeError),
                (a.type.dtype != b.type.dtype, DTypeError),
                ((a.mode, a.is_sparse) != (b.mode, b.is_sparse), ArgumentError),
            ):
                if differs:
                    shown = " and the other ".join(slot.kind for slot in (a, b))
                    raise kind(
                        f"the buffers cannot be added: at {self.path(a)} one holds {shown}.", FROM_THE_SAME
                    )


@functools.lru_cache(maxsize=256)
def _interned(layout: Layout, spelling: str) -> Layout:
    return layout


def make_layout(structure: tree.Structure, slots: Sequence[Slot], reduction: str) -> Layout:
    """Equal layouts are mostly one object, which a compiled call recognises at once."""
    return _interned(Layout(structure, tuple(slots), reduction), repr(structure))


def leaf_type(leaf: Any, what: str) -> Type:
    if is_on_gpu(leaf):
        view = view_of(leaf, f"the {what}")
        return Type(view.shape, view.dtype)
    return leaf.type if isinstance(leaf, Tracer) else type_of(as_host(leaf, f"the {what}"))


def holds(dtype: np.dtype, parameter: np.dtype) -> bool:
    """Whether sums of this dtype can take a parameter's gradients."""
    return dtype_kind(dtype) == dtype_kind(parameter) and np.can_cast(parameter, dtype)


def is_integer(type: Type) -> bool:
    return type.dtype.kind in "biu"


def has_rows(type: Type) -> bool:
    """Whether a leaf can be sparse. Its rows are numbered in 32 bits."""
    return bool(type.shape and type.size) and type.shape[0] < 2**31 - 1


def numeric_leaves(params: Any) -> tuple[tree.Structure, dict[int, Type]]:
    """The parameters' tree, and the type of each numeric leaf by its place."""
    tree.refuse_sealed(params, "the parameters cannot include")
    leaves, structure = tree.flatten(params)
    types = {k: leaf_type(leaf, "parameters") for k, leaf in enumerate(leaves) if tree.is_numeric(leaf)}
    if type(params) is int:
        types = {0: Type((), np.dtype(float))}
    if not types:
        raise DTypeError(f"the parameters are {tree.describe(params)} with no float in it.")
    if all(map(is_integer, types.values())):
        where = tree.show_path(structure.paths()[min(types)])
        raise DTypeError(
            f"the parameters hold {tree.describe(leaves[min(types)])} at {where}, which has no gradient.",
            "Convert it to float.",
        )
    return structure, types


def per_leaf(
    choice: Any, structure: tree.Structure, places: Sequence[int], kind: type, what: str
) -> list[Any]:
    """One value, a prefix tree or a function of a leaf's path, as a value for each of `places`."""
    if callable(choice):
        paths = structure.paths()
        values = [capture.call(choice, paths[k]) if active_trace() else choice(paths[k]) for k in places]
        return [bool(value) for value in values] if kind is bool else _checked(values, kind, what)
    spread = tree.spread(choice, structure, what)
    return _checked([spread[k] for k in places], kind, what)


def _checked(values: list[Any], kind: type, what: str) -> list[Any]:
    for value in values:
        if not isinstance(value, bool | np.bool_ if kind is bool else kind):
            raise ArgumentError(
                f"{what} must give a {kind.__name__} for each leaf, not {value!r}.",
                "Pass one value, a prefix tree of them, or a function of a leaf's path.",
            )
    return values

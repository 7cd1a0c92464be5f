"""Settings that may differ from leaf to leaf, as in torch's parameter groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fad import capture, tree
from fad.errors import ArgumentError
from fad.optim.schedules import checked_rate, in_range


def checked_rates(lr: Any) -> Any:
    """A copy of a rate, a schedule or a tree of them."""
    leaves, structure = tree.flatten(lr, callable)
    return structure.unflatten(x if x is None and x is not lr else checked_rate(x) for x in leaves)


def checked_decays(weight_decay: Any) -> Any:
    """A function of a leaf's path, or a copy of a number or a tree of them."""
    if callable(weight_decay):
        return weight_decay
    leaves, structure = tree.flatten(weight_decay)
    return structure.unflatten(
        x if x is None and x is not weight_decay else in_range("weight_decay", x) for x in leaves
    )


def _holds(structure: tree.Structure, kind: type) -> bool:
    return structure.type is kind or any(_holds(part, kind) for part in structure.children())


def _is_function(node: Any, structure: tree.Structure) -> bool:
    """A schedule may be a dataclass, and a model's dataclass may be callable."""
    return callable(node) and not _holds(structure, type(node))


def by_leaf(setting: Any, structure: tree.Structure, places: Sequence[int], name: str) -> list[Any]:
    """The value that a prefix tree has for each of some leaves."""
    values = tree.spread(setting, structure, name, lambda node: _is_function(node, structure))
    for place in places:
        if values[place] is None:
            where = tree.show_path(structure.paths()[place])
            raise ArgumentError(f"{name} is None for the parameter at {where}.", "Give it a number.")
    return [values[place] for place in places]


def decays_by_leaf(weight_decay: Any, structure: tree.Structure, places: Sequence[int]) -> list[float]:
    if not _is_function(weight_decay, structure):
        return by_leaf(weight_decay, structure, places, "weight_decay")
    paths = structure.paths()
    return [in_range("weight_decay", capture.call(weight_decay, paths[place])) for place in places]

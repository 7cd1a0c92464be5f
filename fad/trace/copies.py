"""Copies of trees, by which a result aliases nothing whether or not it is computed inside a trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad import tree
from fad.trace.lifting import wrap
from fad.trace.spendable import Spendable
from fad.trace.tracer import Kind, Tracer


def fresh_leaf(leaf: Any) -> Any:
    """A buffer's copy shares its mark."""
    if isinstance(leaf, Spendable):
        leaf._check_owned()
        # A read-only array is never written, even when it is donated. It may be the zeros of an absent leaf.
        arrays = [x.copy() if isinstance(x, np.ndarray) and x.flags.writeable else x for x in leaf._arrays]
        return leaf._with_arrays(arrays)
    if isinstance(leaf, Tracer):
        return wrap(leaf.atom, Kind.ARRAY) if leaf.kind is Kind.ARRAY else leaf
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def fresh(value: Any) -> Any:
    leaves, structure = tree.flatten(value, tree.is_sealed)
    return structure.unflatten(map(fresh_leaf, leaves))

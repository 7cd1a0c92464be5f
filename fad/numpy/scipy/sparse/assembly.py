"""Subscripts of sparse matrices. In the lil and dok formats each takes the time of the entries that it touches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fad import ops
from fad.numpy.arrays.matrix_class import Matrix, plain_array
from fad.numpy.scipy import objects
from fad.numpy.scipy.objects import Edit, fixed, methods, operand, picked
from fad.numpy.scipy.sparse.storage import (
    PATTERN,
    Match,
    Sparse,
    Stored,
    Values,
    added_up,
    built,
    is_sparse,
    overwrite,
    stored,
)
from fad.numpy.scipy.sparse.structure import rearranged
from fad.tape import Atom
from fad.trace.lifting import wrap
from fad.trace.tracer import Kind


@methods(Sparse, "__getitem__")
def get(matrix: Any, key: Any) -> Any:
    key = fixed(key, PATTERN)
    if "_labels" not in vars(matrix):
        return rearranged(lambda x: x[key], [matrix])
    source = stored(matrix)
    labels = source.labels[key]
    if is_sparse(labels):
        return built(Stored(labels, source.values, source.match))
    taken = wrap(source.values.take(labels), Kind.ARRAY if np.ndim(labels) else Kind.SCALAR)
    return Matrix(taken) if isinstance(labels, np.matrix) else taken


def _assign(matrix: Any, value: Any, write: Callable[[Any, Any], None]) -> None:
    is_listed = matrix.format in ("lil", "dok")
    if is_listed and "_labels" not in vars(matrix):
        overwrite(matrix, built(stored(matrix)))
    target, source = stored(matrix).distinct(), stored(plain_array(value), False).distinct()
    labels = source.shifted(target.values.count)
    write(target.labels, labels[()] if isinstance(labels, np.ndarray) else labels)
    for piece in source.values.pieces:
        target.values.append(wrap(ops.cast(operand(piece).atom, target.values.dtype), Kind.ARRAY))
    if not is_listed:
        match = Match.OTHER if target.match or source.match else Match.EXACT
        overwrite(matrix, built(Stored(target.labels, target.values, match)))


@methods(Sparse, "__setitem__", changes=True)
def put(matrix: Any, key: Any, value: Any) -> None:
    key = fixed(key, PATTERN)
    _assign(matrix, value, lambda target, labels: target.__setitem__(key, labels))


@methods(Sparse, "setdiag", changes=True)
def setdiag(matrix: Any, values: Any, k: Any = 0) -> None:
    offset = fixed(k, PATTERN)
    _assign(matrix, values, lambda target, labels: target.setdiag(labels, offset))


def _last_of_each(*keys: np.ndarray) -> np.ndarray:
    """The positions, in order, that no later one equals in all keys."""
    order = np.lexsort(keys)
    is_last = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
    return np.sort(order[np.append(is_last, True)[: order.size]])


def _apply(matrix: Any, edits: Any, values: Atom) -> None:
    """An entry is its last assignment, plus the additions that follow that."""
    before = stored(matrix).entries()
    old = np.ravel_multi_index(before.coords, matrix.shape) * int(Edit.PLACE)
    codes = np.append(old, fixed(edits, PATTERN))
    has = lambda flag: (codes & int(flag)) > 0
    keys, slots = np.unique(codes // int(Edit.PLACE), return_inverse=True)
    kept = _last_of_each(slots, np.cumsum(has(Edit.FIRST)))  # one assignment may name a place twice
    starts, assigned = np.zeros(keys.size, np.int64), kept[~has(Edit.ADDS)[kept]]
    np.maximum.at(starts, slots[assigned], assigned)
    kept = kept[(kept >= starts[slots[kept]]) & ~has(Edit.ZERO)[kept]]
    used, slots = np.unique(slots[kept], return_inverse=True)
    totals = added_up(picked(ops.concatenate([before.values, values]), kept), slots, used.size)
    coo = sparse.coo_array(
        (np.arange(1.0, used.size + 1), np.unravel_index(keys[used], matrix.shape)), matrix.shape
    )
    # A dok matrix would have its keys in the order of their first assignments.
    match = Match.OTHER if matrix.format == "dok" else Match.ZEROS
    overwrite(matrix, built(Stored(type(matrix)(coo), Values.of([wrap(totals)], totals.dtype), match)))


objects.ON_EDITS[Sparse] = _apply

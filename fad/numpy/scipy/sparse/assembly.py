"""Subscripts of sparse matrices. In the lil and dok formats each takes the time of the entries that it touches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fad import ops
from fad.numpy.scipy.objects import fixed, methods, operand
from fad.numpy.scipy.sparse.dense import Matrix, plain_array
from fad.numpy.scipy.sparse.storage import (
    PATTERN,
    Match,
    Sparse,
    Stored,
    built,
    is_sparse,
    overwrite,
    stored,
)
from fad.numpy.scipy.sparse.structure import rearranged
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

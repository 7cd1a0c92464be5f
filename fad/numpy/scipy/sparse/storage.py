"""A sparse matrix as a plain one of labels and the traced values that those stand for.

Label k is the k-th value, and 0 is zero. What SciPy does to the labels, it would have done to the values.
"""

from __future__ import annotations

import bisect
import enum
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse._base import _spbase as Sparse

from fad import ops
from fad.errors import UnsupportedError
from fad.numpy.scipy import objects
from fad.numpy.scipy.objects import Access, field, fixed, operand, picked, positions, refuse, shared
from fad.tape import Atom, Type, full
from fad.trace.lifting import wrap
from fad.trace.trace import require, this_trace
from fad.trace.tracer import Kind, Tracer

PATTERN = "the pattern of a sparse matrix"
_COMPRESSED = ("indices", "indptr")
_INDICES = {
    "csr": _COMPRESSED,
    "csc": _COMPRESSED,
    "bsr": _COMPRESSED,
    "coo": ("coords",),
    "dia": ("offsets",),
}
_LISTED = ("lil", "dok")  # these keep Python numbers, so a traced one has `_labels` and `_pieces` instead

objects.KINDS.append(Sparse)


class Match(enum.IntEnum):
    """How the stored entries compare with those of the plain function's matrix."""

    EXACT = 0
    ZEROS = 1  # SciPy leaves out those that happen to be 0, which still have a derivative
    OTHER = 2  # only the matrix is the same


def is_sparse(x: Any) -> bool:
    return issubclass(type(x), Sparse)


@dataclass(frozen=True)
class Values:
    """Vectors, numbered in turn from 1. Only those that are asked for are ever joined."""

    pieces: list[Any]  # tracers
    ends: list[int]
    dtype: np.dtype

    @staticmethod
    def of(pieces: Sequence[Any], dtype: np.dtype) -> Values:
        return Values(list(pieces), list(itertools.accumulate(x.size for x in pieces)), dtype)

    @property
    def count(self) -> int:
        return self.ends[-1] if self.ends else 0

    def append(self, piece: Any) -> None:
        self.ends.append(self.count + piece.size)
        self.pieces.append(piece)

    def take(self, labels: Any) -> Atom:
        index = np.asarray(labels).astype(np.int64) - 1
        if not (index >= 0).any():
            return full(Type(index.shape, self.dtype), 0)
        if index.size == 1:
            k = bisect.bisect_right(self.ends, index.item())
            return picked(self._vector(k), index - (self.ends[k] - self.pieces[k].size))
        ends = np.array(self.ends)
        owners = np.searchsorted(ends, index, side="right")
        is_used = np.bincount(owners[index >= 0], minlength=len(ends)) > 0
        skipped = np.cumsum(np.where(is_used, 0, np.diff(ends, prepend=0)))
        vectors = [self._vector(k) for k in np.flatnonzero(is_used).tolist()]
        index = np.where(index < 0, sum(x.size for x in vectors), index - skipped[owners])
        zero = [full(Type((1,), self.dtype), 0)] if (np.asarray(labels) == 0).any() else []
        return picked(ops.concatenate(vectors + zero), index)

    def _vector(self, k: int) -> Atom:
        return ops.cast(ops.reshape(self.pieces[k].atom, (self.pieces[k].size,)), self.dtype)


@dataclass(frozen=True)
class Entries:
    """One value for each of some distinct places."""

    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]
    values: Atom

    def labels_at(self, coords: Sequence[np.ndarray]) -> np.ndarray:
        """The places broadcast against this shape."""
        own = [
            c if n > 1 else np.zeros_like(c)
            for c, n in zip(coords[-len(self.shape) :], self.shape, strict=True)
        ]
        keys, wanted = _keys(self.coords, self.shape), _keys(own, self.shape)
        if not keys.size:
            return np.zeros_like(wanted)
        order = np.argsort(keys, kind="stable")
        found = order[np.minimum(np.searchsorted(keys[order], wanted), keys.size - 1)]
        return np.where(keys[found] == wanted, found + 1, 0)

    def at(self, coords: Sequence[np.ndarray]) -> Atom:
        return Values.of([wrap(self.values)], self.values.dtype).take(self.labels_at(coords))


def _keys(coords: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    return np.ravel_multi_index(tuple(coords), shape) if len(coords[0]) else np.zeros(0, np.int64)


def added_up(values: Atom, places: np.ndarray, count: int) -> Atom:
    zeros = full(Type((count, *values.shape[1:]), values.dtype), 0)
    return ops.scatter(zeros, values, [positions(places)], [0], "add") if values.size else zeros


def mapped(matrix: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """A plain matrix that is stored like this one, with `function` of its entries."""
    if matrix.format in _LISTED:
        return mapped(matrix.tocoo(), function).asformat(matrix.format)
    result = matrix.copy()
    result.data = function(matrix.data)
    return result


def _counting(data: Any) -> np.ndarray:
    return np.arange(1.0, data.size + 1).reshape(data.shape)


def numbered(matrix: Any) -> Any:
    return mapped(matrix, _counting)


@dataclass(frozen=True)
class Stored:
    labels: Any  # a plain sparse matrix or array
    values: Values
    match: Match = Match.EXACT

    def entries(self) -> Entries:
        """Those that repeat are added up."""
        coo = sparse.coo_array(self.labels)
        values = self.values.take(coo.data)
        keys, places = np.unique(_keys(coo.coords, coo.shape), return_inverse=True)
        if keys.size == coo.data.size:
            return Entries(coo.shape, tuple(c.astype(np.int64) for c in coo.coords), values)
        return Entries(coo.shape, np.unravel_index(keys, coo.shape), added_up(values, places, keys.size))

    def distinct(self) -> Stored:
        """With no place stored twice, since SciPy would add up the labels."""
        if getattr(self.labels, "format", "dia") in ("dia", *_LISTED):
            return self
        pattern = self.ones(float)
        pattern.sum_duplicates()
        return (
            self
            if pattern.data.size == self.labels.data.size
            else shaped(pattern, self.entries().at, self.match)
        )

    def ones(self, dtype: Any = None) -> Any:
        """A plain matrix with this pattern, in which nothing cancels."""
        dtype = dtype or self.values.dtype
        if isinstance(self.labels, np.ndarray):
            return (self.labels != 0).astype(dtype)
        return mapped(self.labels, lambda data: np.ones(data.shape, dtype))

    def shifted(self, offset: int) -> Any:
        """The labels for values that follow `offset` others."""
        shift = lambda labels: np.where(labels == 0, 0.0, labels + offset)
        if not offset:
            return self.labels
        return shift(self.labels) if isinstance(self.labels, np.ndarray) else mapped(self.labels, shift)


def stored(x: Any, is_matrix: bool = True) -> Stored:
    """A sparse matrix, or an array. One that `is_matrix` loses the zeros that are not differentiated."""
    if not is_sparse(x):
        return _of_array(operand(x), is_matrix)
    if not type(x).__module__.startswith("scipy."):
        refuse(f"the subclass {type(x).__name__} of a sparse matrix")
    own = Access.fields(x)
    match = own.get("_match", Match.EXACT)
    if "_labels" in own:
        return Stored(own["_labels"], Values(own["_pieces"], own["_ends"], x.dtype), match)
    if x.format in _LISTED:
        if not Access.is_own(x):
            refuse(f"a {x.format} matrix from outside the function", "Convert it with .tocsr() first.")
        return Stored(numbered(x), Values.of([operand(x.tocoo().data)], x.dtype))
    data, indices = operand(field(x, "data")), [fixed(field(x, name), PATTERN) for name in _INDICES[x.format]]
    labels = type(x)((_counting(data), *indices), shape=fixed(field(x, "_shape"), PATTERN))
    return Stored(labels, Values.of([data], data.dtype), match)


def _of_array(x: Any, is_matrix: bool) -> Stored:
    labels, trace = _counting(x), this_trace()
    is_known = x.atom.depth < 0 or (is_matrix and x.atom.depth == 0 and not trace.carries_derivative(x.atom))
    if is_known:
        labels = np.where(fixed(wrap(ops.table.not_equal(x.atom, 0), Kind.ARRAY), PATTERN), labels, 0.0)
    return Stored(labels, Values.of([x], x.dtype), Match.ZEROS if is_matrix and not is_known else Match.EXACT)


def entries(x: Any) -> Entries:
    return stored(x).entries()


def shaped(pattern: Any, values_at: Callable[[Sequence[np.ndarray]], Atom], match: Match) -> Stored:
    """Stored as the plain `pattern` is, with the values that a function gives for its places."""
    labels = numbered(pattern)
    coo = labels.tocoo()
    if np.unique(_keys(coo.coords, coo.shape)).size < coo.data.size:
        pattern.sum_duplicates()
        return shaped(pattern, values_at, Match.OTHER)
    order = np.argsort(coo.data, kind="stable")
    values = values_at([c[order].astype(np.int64) for c in coo.coords])
    if pattern.format == "dia":  # its corners hold no entries
        ranks = np.zeros(labels.data.size + 1)
        ranks[coo.data[order].astype(np.int64)] = _counting(order)
        labels = mapped(labels, lambda data: ranks[data.astype(np.int64)])
    return Stored(labels, Values.of([wrap(values)], values.dtype), match)


def built(source: Stored, data: Any = None) -> Any:
    """The traced matrix. It takes over the labels, and has `data` as its entries if that is given."""
    matrix, values, match = source.labels, source.values, source.match
    match = Match.OTHER if match and matrix.format in ("dia", "bsr") else match
    if matrix.format in _LISTED:
        coo = matrix.tocoo()
        piece, empty = wrap(values.take(coo.data)), type(matrix)(matrix.shape, dtype=values.dtype)
        for name in ("data", "rows", "_dict"):
            vars(empty).pop(name, None)
        held = {"_labels": numbered(matrix), "_pieces": [piece], "_ends": [piece.size]}
        return objects.with_fields(empty, **held, _match=max(match, Match.ZEROS))
    traced = lambda x: tuple(wrap(shared(c)) for c in x) if type(x) is tuple else wrap(shared(x))
    indices = {name: traced(getattr(matrix, name)) for name in _INDICES[matrix.format]}
    data = wrap(values.take(matrix.data)) if data is None else data
    return objects.with_fields(matrix, data=data, **indices, _match=match)


def overwrite(target: Any, source: Any) -> None:
    """Makes a matrix into another of its class. Entries that keep their number stay in their memory."""
    old, new = vars(target), dict(vars(source))
    if type(old.get("data")) is Tracer and old["data"].type == new["data"].type:
        old["data"].write(new["data"].atom)
        new["data"] = old["data"]
    old.clear()
    old.update(new)


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return function(*args)


def _before_reading(matrix: Any, name: str) -> None:
    """Code that looks at the storage must see what the plain function would."""
    own = Access.fields(matrix)
    match = own.get("_match")
    if not match or name not in ("data", "indices", "indptr", "coords", "offsets", "rows", "_dict"):
        return
    advice = "Use the matrix as a whole, or keep the array that it was built from."
    if match is Match.OTHER or "_labels" in own:
        refuse(f"the stored entries of this {matrix.format} matrix, which it lays out in its own way", advice)
    data = own["data"].atom
    if data.depth > 0 or this_trace().carries_derivative(data):
        what = "the stored entries of a sparse matrix are read, but SciPy would have left out those that are 0 here."
        require(ops.table.not_equal(data, 0), lambda _: UnsupportedError(what, advice))
        return
    source = stored(matrix)
    source.labels.data *= fixed(wrap(ops.table.not_equal(data, 0)), PATTERN)
    source.labels.eliminate_zeros()
    overwrite(matrix, built(Stored(source.labels, source.values)))


def _on_exit(matrix: Any) -> None:
    own = vars(matrix)
    match = own.pop("_match", None)
    if "_labels" in own:
        values = np.concatenate(
            [np.zeros(1, matrix.dtype), *map(np.ravel, own["_pieces"])], dtype=matrix.dtype
        )
        coo = mapped(own["_labels"].tocoo(), lambda labels: values[labels.astype(np.int64)])
        coo.eliminate_zeros()
        own.clear()
        own.update(vars(coo.asformat(matrix.format)))
    elif match and hasattr(matrix, "eliminate_zeros"):
        own.update(vars(matrix.copy()))  # another matrix may share its entries
        matrix.eliminate_zeros()


objects.ON_READ[Sparse], objects.ON_EXIT[Sparse] = _before_reading, _on_exit

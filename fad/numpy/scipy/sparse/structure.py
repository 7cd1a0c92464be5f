"""What only moves entries about: constructors, conversions, slices and stacks."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fad import ops
from fad.numpy.arrays.matrix_class import Matrix, plain_array
from fad.numpy.protocol.core import as_dtype
from fad.numpy.scipy.objects import field, fixed, form, methods, operand, positions, rank, refuse_options
from fad.numpy.scipy.sparse.storage import (
    PATTERN,
    Match,
    Sparse,
    Stored,
    Values,
    built,
    entries,
    is_sparse,
    overwrite,
    quietly,
    stored,
)
from fad.tape import Type, full
from fad.trace.lifting import wrap
from fad.trace.tracer import Kind, Tracer


def rearranged(
    call: Callable[..., Any], operands: Sequence[Any], dtype: Any = None, are_matrices: bool = True
) -> Any:
    """`call(*operands)`, where each entry of the result is zero or one of theirs."""
    given = [stored(plain_array(x), are_matrices) for x in operands]
    parts = [part.distinct() for part in given]
    if any(map(operator.is_not, parts, given)):
        counts = quietly(call, *(part.ones(float) for part in given))
        parts = given if getattr(counts, "format", "") == "coo" and (counts.data <= 1).all() else parts
    if dtype is None:
        model = call(*(part.ones() for part in given))  # for its dtype, its warnings and its errors
        dtype = model.dtype
    starts = itertools.accumulate((part.values.count for part in parts), initial=0)
    labels = [part.shifted(start) for part, start in zip(parts, starts, strict=False)]
    result = quietly(call, *labels)
    values = Values.of([piece for part in parts for piece in part.values.pieces], as_dtype(dtype))
    if not is_sparse(result):
        taken = wrap(values.take(result), Kind.ARRAY if isinstance(result, np.ndarray) else Kind.SCALAR)
        return Matrix(taken) if isinstance(result, np.matrix) else taken
    if result is labels[0] and values.dtype == parts[0].values.dtype:
        return operands[0]
    match: int = Match.EXACT
    for old, part, own in zip(given, parts, labels, strict=True):
        source = getattr(own, "format", None)
        drops_zeros = (source == "dia" and result.format != "dia") or result.format in ("lil", "dok")
        keeps_repeats = part is not old and (source != "coo" or result.format == "coo")
        match = max(match, part.match, Match.ZEROS * drops_zeros, Match.OTHER * keeps_repeats)
    return built(
        Stored(result, values, Match(match)), _shared_data(result, labels[0], given[0], values.dtype)
    )


def _shared_data(result: Any, labels: Any, source: Stored, dtype: np.dtype) -> Any:
    """The first operand's own array, where SciPy has made no copy of it."""
    old, new = (
        labels if isinstance(labels, np.ndarray) else getattr(labels, "data", None),
        getattr(result, "data", None),
    )
    if labels is not source.labels or source.values.dtype != dtype or new is None or old is None:
        return None
    is_same = (
        new.dtype != object and np.may_share_memory(old, new) and np.array_equal(old.ravel(), new.ravel())
    )
    data = source.values.pieces[0] if is_same else None
    return data if data is None or data.shape == new.shape else data.reshape(new.shape)


# ---- Constructors


def _construct(
    kind: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, **options: Any
) -> Any:
    options.update(shape=fixed(shape, PATTERN), copy=copy)
    if type(arg1) is not tuple:
        return rearranged(lambda x: kind(x, **options), [arg1], dtype)
    if not rank(arg1[0]):
        return kind(fixed(arg1, PATTERN), dtype=dtype, **options)
    indices = fixed(arg1[1:], PATTERN)
    if len(arg1) == 2 and kind._format in ("csr", "csc", "bsr"):  # repeated places are added up
        coo = sparse.coo_array if issubclass(kind, sparse.sparray) else sparse.coo_matrix
        return _construct(kind, _construct(coo, arg1, shape, dtype), **options)
    return rearranged(lambda data: kind((data, *indices), **options), arg1[:1], dtype, are_matrices=False)


for _format, _family in itertools.product(
    ("csr", "csc", "coo", "dia", "bsr", "lil", "dok"), ("array", "matrix")
):
    _kind = getattr(sparse, f"{_format}_{_family}")
    form(_kind)(functools.partial(_construct, _kind))


def _diagonals(function: Any, diagonals: Any, *args: Any, **options: Any) -> Any:
    """The diagonals may differ in length."""
    options.update(zip(("offsets", "shape", "format", "dtype"), args, strict=False))
    dtype = options.pop("dtype") if options.get("dtype") is not None else None
    options = {name: fixed(value, PATTERN) for name, value in options.items()}
    is_ragged = isinstance(diagonals, list | tuple) and any(map(rank, diagonals))
    call = lambda *rows: function(list(rows) if is_ragged else rows[0], **options)
    result = rearranged(call, diagonals if is_ragged else [diagonals], dtype, are_matrices=False)
    return _without_zeros(result)


def _without_zeros(matrix: Any) -> Any:
    """For one that SciPy converts from diagonals."""
    if matrix.format != "dia":
        matrix._match = max(matrix._match, Match.OTHER if matrix.format == "bsr" else Match.ZEROS)
    return matrix


@form(sparse.spdiags)
def spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: Any = None) -> Any:
    rest = fixed((diags, m, n, format), PATTERN)
    return _without_zeros(rearranged(lambda x: sparse.spdiags(x, *rest), [data], are_matrices=False))


def _blocks(function: Any, depth: int, blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    rows = [list(row) for row in blocks] if depth == 2 else [list(blocks)]
    if function is sparse.block_diag:
        rows = [[x if is_sparse(x) or rank(x) else [[x]] for x in rows[0]]]

    def call(*given: Any) -> Any:
        rest = iter(given)
        filled = [[None if x is None else next(rest) for x in row] for row in rows]
        return function(filled if depth == 2 else filled[0], format=format)

    return rearranged(call, [x for row in rows for x in row if x is not None], dtype)


def _of_one(function: Any, matrix: Any, *args: Any, **options: Any) -> Any:
    args, options = fixed(args, PATTERN), {name: fixed(x, PATTERN) for name, x in options.items()}
    return rearranged(lambda x: function(x, *args, **options), [matrix])


for _function in (sparse.diags, sparse.diags_array):
    form(_function)(functools.partial(_diagonals, _function))
for _function in (sparse.hstack, sparse.vstack, sparse.block_diag, sparse.bmat, sparse.block_array):
    form(_function)(
        functools.partial(_blocks, _function, 2 if _function in (sparse.bmat, sparse.block_array) else 1)
    )
for _function in (sparse.tril, sparse.triu):
    form(_function)(functools.partial(_of_one, _function))


# ---- Methods


def _method(name: str) -> Callable[..., Any]:
    return lambda matrix, *args, **options: getattr(matrix, name)(*args, **options)


for (
    _name
) in "asformat diagonal getcol getrow reshape tobsr tocoo tocsc tocsr todia todok tolil transpose".split():  # noqa: SIM905
    methods(Sparse, _name)(functools.partial(_of_one, _method(_name)))
methods(Sparse, "T")(functools.partial(_of_one, _method("transpose")))
methods(Sparse, "sorted_indices")(functools.partial(_of_one, _method("sorted_indices")))


@methods(Sparse, "dtype")
def dtype_of(matrix: Any) -> np.dtype:
    return field(matrix, "dtype") if matrix.format in ("lil", "dok") else field(matrix, "data").dtype


def dense(matrix: Any) -> Any:
    found = entries(matrix)
    result = full(Type(found.shape, found.values.dtype), 0)
    places = [positions(c) for c in found.coords]
    return wrap(ops.scatter(result, found.values, places, range(len(places)), unique=True), ordered=False)


@methods(Sparse, "toarray")
def toarray(matrix: Any, order: Any = None, out: Any = None) -> Tracer:
    refuse_options("toarray", out=out is not None, order=order not in (None, "C", "F"))
    is_fortran = order == "F" or (order is None and matrix.format == "csc")
    return wrap(dense(matrix).T.atom).T if is_fortran else wrap(dense(matrix).atom)  # type: ignore[attr-defined]


@methods(Sparse, "todense")
def todense(matrix: Any, order: Any = None, out: Any = None) -> Any:
    return as_family(matrix, toarray(matrix, order, out))


def as_family(matrix: Any, array: Any) -> Any:
    """The dense results of a sparse matrix are np.matrix, unlike those of a sparse array."""
    return Matrix(array) if isinstance(matrix, sparse.spmatrix) else array


@methods(Sparse, "trace")
def trace(matrix: Any, offset: Any = 0) -> Any:
    return operand(_of_one(_method("diagonal"), matrix, offset)).sum()


def _in_place(name: str, matrix: Any, *args: Any) -> None:
    def call(labels: Any) -> Any:
        changed = labels.copy()
        getattr(changed, name)(*fixed(args, PATTERN))
        return changed

    before, result = vars(matrix).get("_match", Match.EXACT), rearranged(call, [matrix])
    result._match = before if name == "sum_duplicates" else result._match
    overwrite(matrix, result)


for _name in ("resize", "sort_indices", "sum_duplicates"):
    methods(Sparse, _name, changes=True)(functools.partial(_in_place, _name))


@methods(Sparse, "eliminate_zeros", changes=True)
def eliminate_zeros(matrix: Any) -> None:
    source = stored(matrix)
    kept = Stored(source.labels, source.values, max(source.match, Match.ZEROS))
    overwrite(matrix, built(kept))

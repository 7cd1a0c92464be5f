"""Einstein summation, as a sequence of products of two operands."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fad import ops
from fad.errors import ArgumentError, ShapeError
from fad.numpy.protocol import steps
from fad.numpy.protocol.casting import check_casts
from fad.numpy.protocol.core import as_array, as_dtype, as_order, write_out
from fad.numpy.protocol.registry import implements
from fad.tape import Atom, Type, full
from fad.trace.lifting import Array, wrap, writable
from fad.trace.tracer import Tracer

Labels = Sequence[Hashable]  # one for each axis: letters, numbers, and negative numbers for an ellipsis

# With more operands than this, the order of the products is chosen greedily.
_EXHAUSTIVE = 5


class _Term(NamedTuple):
    value: Atom
    labels: Labels

    def summed_to(self, needed: set[Hashable]) -> _Term:
        axes = [d for d, label in enumerate(self.labels) if label not in needed]
        return _Term(ops.reduce("add", self.value, axes), [label for label in self.labels if label in needed])

    def arranged(self, labels: Labels) -> Atom:
        """With these axes, of length 1 where it has none."""
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        moved = ops.transpose(self.value, [self.labels.index(label) for label in labels if label in sizes])
        return ops.reshape(moved, [sizes.get(label, 1) for label in labels])


def _product(a: _Term, b: _Term, needed: set[Hashable], sizes: dict[Hashable, int]) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([label for label in shared if (label in needed) == kept] for kept in (True, False))
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    if not (inner and rows and columns):  # no matrix product, so the axes need not be merged
        larger, smaller = sorted((a, b), key=lambda term: -term.value.size)
        labels = list(dict.fromkeys([*larger.labels, *smaller.labels] if inner else [*a.labels, *b.labels]))
        return _Term(a.arranged(labels) * b.arranged(labels), labels).summed_to(needed)
    front = [sizes[label] for label in batch]
    m, k, n = (math.prod(sizes[label] for label in group) for group in (rows, inner, columns))
    left = ops.reshape(a.arranged(batch + rows + inner), (*front, m, k))
    right = ops.reshape(b.arranged(batch + inner + columns), (*front, k, n))
    labels = batch + rows + columns
    return _Term(ops.reshape(ops.matrix_product(left, right), [sizes[label] for label in labels]), labels)


def _path(
    terms: list[set[Hashable]], output: set[Hashable], sizes: dict[Hashable, int]
) -> tuple[int, list[tuple[int, int]]]:
    """The least work, and the pairs that give it. The product of each pair goes to the end of the list."""
    if len(terms) == 1:
        return 0, []
    size = lambda labels: math.prod(sizes[label] for label in labels)
    choices = []
    for i, j in itertools.combinations(range(len(terms)), 2):
        rest, both = [term for k, term in enumerate(terms) if k not in (i, j)], terms[i] | terms[j]
        result = both & output.union(*rest)
        growth = size(result) - size(terms[i]) - size(terms[j])
        choices.append((growth, size(both), (i, j), [*rest, result]))
    plans = []
    for _, work, pair, remaining in choices if len(terms) <= _EXHAUSTIVE else [min(choices)]:
        later_work, later_pairs = _path(remaining, output, sizes)
        plans.append((work + later_work, [pair, *later_pairs]))
    return min(plans)


def sum_of_products(values: Sequence[Atom], labels: Sequence[Labels], output: Labels) -> Atom:
    """The operands have one dtype, and none has a label twice. Axes of length 1 broadcast."""
    sizes: dict[Hashable, int] = {}
    for value, names in zip(values, labels, strict=True):
        for label, n in zip(names, value.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = n
            elif n not in (1, sizes[label]):
                shapes = " and ".join(str(x.shape) for x in values)
                raise ShapeError(f"axes of sizes {sizes[label]} and {n} are paired, in shapes {shapes}.")
    if any(type(n) is int and n == 0 for n in sizes.values()):  # then no factor counts, not even a NaN
        return full(Type(tuple(sizes[label] for label in output), values[0].dtype), 0)
    terms = []
    for value, names in zip(values, labels, strict=True):
        kept = [label for label, n in zip(names, value.shape, strict=True) if n == sizes[label]]
        terms.append(_Term(ops.reshape(value, [sizes[label] for label in kept]), kept))
    needed_by = lambda others: set(output).union(*(term.labels for term in others))
    terms = [term.summed_to(needed_by(terms[:k] + terms[k + 1 :])) for k, term in enumerate(terms)]
    for i, j in _path([set(term.labels) for term in terms], set(output), sizes)[1]:
        second, first = terms.pop(j), terms.pop(i)
        terms.append(_product(first, second, needed_by(terms), sizes))
    return terms[0].arranged(output)


def _letters(text: str) -> list[Any]:
    before, dots, after = text.partition("...")
    if not all(letter.isalpha() for letter in before + after):
        raise ArgumentError(f"the einsum subscripts {text!r} may hold only letters and one ellipsis.")
    return [*before, *([...] if dots else []), *after]


def _subscripts(arguments: Sequence[Any]) -> tuple[Sequence[Array], list[list[Any]], list[Any] | None]:
    """The operands, their subscripts and the result's, from either way of calling einsum."""
    if isinstance(arguments[0], str):
        inputs, arrow, output = arguments[0].replace(" ", "").partition("->")
        return (
            arguments[1:],
            [_letters(text) for text in inputs.split(",")],
            _letters(output) if arrow else None,
        )
    numbers = lambda items: [item if item is ... else operator.index(item) for item in items]
    pairs = len(arguments) // 2
    output_list = numbers(arguments[-1]) if len(arguments) % 2 else None
    return arguments[: 2 * pairs : 2], [numbers(items) for items in arguments[1::2]], output_list


def _spelled_out(subscripts: list[Any], ndim: int) -> list[Any]:
    """An ellipsis's axes are numbered from its right end, as broadcasting pairs them."""
    if ... in subscripts and ndim >= len(subscripts) - 1:
        at = subscripts.index(...)
        subscripts = [*subscripts[:at], *range(len(subscripts) - 1 - ndim, 0), *subscripts[at + 1 :]]
    if len(subscripts) != ndim or ... in subscripts:
        raise ShapeError(f"the einsum subscripts {subscripts} do not fit an operand with {ndim} axes.")
    return subscripts


def _diagonals(x: Tracer, labels: list[Any]) -> tuple[Tracer, list[Any]]:
    """A view in which no label is repeated."""
    for label in dict.fromkeys(labels):
        axes = [d for d, other in enumerate(labels) if other == label]
        if len(axes) > 1:
            if len({x.shape[d] for d in axes}) > 1:
                raise ShapeError(f"the axes called {label!r} differ in size, in shape {x.shape}.")
            x = steps.picked(x, [ops.iota((x.shape[axes[0]],))] * len(axes), axes, unique=True)
            labels = [label, *(other for other in labels if other != label)]
    return x, labels


@implements(np.einsum, view=True, takes_half=True)
def einsum(
    *arguments: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: str = "K",
    casting: str = "safe",
) -> Tracer:  # fmt: skip
    operands, subscripts, wanted = _subscripts(arguments)
    if len(operands) != len(subscripts):
        raise ArgumentError(f"einsum has subscripts for {len(subscripts)} operands, but got {len(operands)}.")
    arrays = [as_array(x) for x in operands]
    labels = [_spelled_out(names, x.ndim) for names, x in zip(subscripts, arrays, strict=True)]
    used = list(itertools.chain(*labels))
    unnamed = {label for label in used if isinstance(label, int) and label < 0}
    if wanted is None:
        wanted = [..., *sorted(label for label in set(used) - unnamed if used.count(label) == 1)]
    output = _spelled_out(wanted, len(wanted) + (len(unnamed) - 1 if ... in wanted else 0))
    if len(set(output)) < len(output) or not unnamed <= set(output) <= set(used):
        raise ArgumentError(f"the result's subscripts {wanted} do not fit those of einsum's operands.")
    views, labels = map(list, zip(*map(_diagonals, arrays, labels), strict=True))
    if len(views) == 1 and output and len(output) == len(labels[0]) and out is None:
        return steps.permuted(views[0], [labels[0].index(label) for label in output])  # type: ignore[arg-type]
    targets = [] if out is None else [writable(out)]
    common = as_dtype(dtype, np.result_type(*[x.dtype for x in arrays + targets]))
    result = sum_of_products([ops.cast(x.atom, common) for x in views], labels, output)  # type: ignore[attr-defined]
    if targets or dtype is not None or casting != "safe":
        rules = {"optimize": optimize, "dtype": dtype, "casting": casting}
        check_casts(np.einsum, arguments, rules, wrap(result), out)
    if targets:
        return write_out(out, wrap(result), "unsafe")
    order = as_order(order, "K")  # by default, NumPy chooses the layout as suits its loops
    return steps.laid_out(result, order) if output and order in "CF" else wrap(result, ordered=False)

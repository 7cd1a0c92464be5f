"""Gaussian elimination with row exchanges for three diagonals, as two compiled loops."""

from __future__ import annotations

from fad import ops
from fad.ops.table import absolute, equal
from fad.tape import INDEX, Atom, Type, full
from fad.transforms.control.loop import loop


def _rows(x: Atom, start: int, stop: int) -> Atom:
    return ops.window(x, [range(start, stop), *map(range, x.shape[1:])])


def _first(x: Atom) -> Atom:
    return ops.reshape(_rows(x, 0, 1), x.shape[1:])


def solve_tridiagonal(below: Atom, middle: Atom, above: Atom, b: Atom) -> tuple[Atom, Atom]:
    """The solution for each row of b, and for each a status that is 1 if the matrix is singular."""
    n, zero, right = middle.size, full(Type((), b.dtype), 0), ops.transpose(b, [1, 0])

    def eliminate(carry: list[Atom], following: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        present = [carry[0], carry[1], zero, carry[2]]  # three entries of a row, and its right sides
        swaps = absolute(following[0]) > absolute(present[0])
        pivot = [ops.where(swaps, y, x) for x, y in zip(present, following, strict=True)]
        other = [ops.where(swaps, x, y) for x, y in zip(present, following, strict=True)]
        factor = other[0] / pivot[0]
        return [x - factor * p for x, p in zip(other[1:], pivot[1:], strict=True)], pivot

    def substitute(known: list[Atom], row: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        x = (row[3] - row[2] * known[1] - row[1] * known[0]) / row[0]
        return [x, known[0]], [x]

    above = ops.concatenate([above, ops.reshape(zero, (1,))])
    start, rest = (
        [_first(x) for x in (middle, above, right)],
        [_rows(x, 1, n) for x in (middle, above, right)],
    )
    (corner, _, last), triangle = loop(eliminate, start, [below, *rest], n - 1)
    last = last / corner
    (others,) = loop(substitute, [last, full(last.type, 0)], triangle, n - 1, reverse=True)[1]
    is_singular = ops.reduce("maximum", equal(triangle[0], 0)) | equal(corner, 0)
    x = ops.concatenate([others, ops.reshape(last, (1, *last.shape))])
    return ops.transpose(x, [1, 0]), ops.broadcast(ops.cast(is_singular, INDEX), b.shape[:1])

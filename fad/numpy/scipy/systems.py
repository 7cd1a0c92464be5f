"""Linear systems with a fixed pattern and traced entries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad import ops
from fad.errors import LinAlgError, ShapeError
from fad.numpy.scipy.objects import operand, picked, positions
from fad.tape import Atom, Tape, Type, emit, full
from fad.trace.lifting import Array, wrap
from fad.trace.trace import require
from fad.transforms.control.callback import Callback
from fad.transforms.control.linear_solve import LinearSolve, System, closed
from fad.transforms.control.tridiagonal import solve_tridiagonal


@dataclass(frozen=True)
class Pattern:
    """The distinct places of a matrix's entries. It is square, unless it has a `width`."""

    size: int
    rows: np.ndarray
    columns: np.ndarray
    width: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size if self.width is None else self.width

    def product(self, values: Type) -> Tape:
        result, vector = (Type((n,), values.dtype) for n in self.shape)
        rows, columns = positions(self.rows), positions(self.columns)

        def times(entries: Atom, x: Atom) -> Atom:
            return ops.scatter(full(result, 0), entries * ops.gather(x, [columns], [0]), [rows], [0], "add")

        return closed(times, [values, vector])

    def tridiagonal(self) -> Callable[..., Sequence[Atom]] | None:
        """The native solver, if there are no other entries."""
        if self.size < 2 or (abs(self.rows - self.columns) > 1).any():
            return None
        index = np.full((3, self.size), self.rows.size)
        index[self.columns - self.rows + 1, np.minimum(self.rows, self.columns)] = np.arange(self.rows.size)
        tables = [positions(x) for x in (index[0, :-1], index[1], index[2, :-1])]

        def native(is_transposed: bool, values: Atom, b: Atom) -> Sequence[Atom]:
            padded = ops.concatenate([values, full(Type((1,), values.dtype), 0)])
            below, middle, above = (
                ops.gather(padded, [x], [0]) for x in (tables[::-1] if is_transposed else tables)
            )
            return solve_tridiagonal(below, middle, above, b)

        return native


class LastFactor:
    """Factorises only entries that differ from the last. So a reverse sweep, or a loop, reuses the factor."""

    def __init__(self, factorise: Callable[[np.ndarray], Any]) -> None:
        self._factorise = factorise
        self._last: tuple[bytes | None, Any] = None, None

    def __call__(self, values: np.ndarray) -> Any:
        key, last = values.tobytes(), self._last  # another thread may replace it
        if key != last[0]:
            last = self._last = None, None  # to free the old one first
            last = self._last = key, self._factorise(values)
        return last[1]


def underivable(source: Atom, what: str, advice: str) -> Atom:
    """A zero to add to a value that has no derivative by `source`. One that is needed after all is refused."""
    zero = Callback("a zero", lambda _: [0], (Type((), source.dtype),), (what, advice))
    return emit(zero, ops.reduce("add", source))[0]


def floating(*dtypes: Any) -> np.dtype:
    return np.result_type(*dtypes, np.float32)


def solved(op: LinearSolve, parameters: Sequence[Atom], b: Array, dtype: np.dtype) -> tuple[Any, Atom]:
    """The solution in the shape of b, whose first axis has the equations, and the statuses."""
    right = operand(b)
    rows = ops.transpose(
        ops.reshape(ops.cast(right.atom, dtype), (len(right), right.size // max(len(right), 1))), [1, 0]
    )
    x, status = emit(op, *parameters, rows)
    return wrap(ops.reshape(ops.transpose(x, [1, 0]), right.shape), ordered=False), status


def check_sides(size: int, b: Any, name: str) -> None:
    if b.ndim not in (1, 2) or b.shape[0] != size:
        raise ShapeError(f"{name} has a matrix of {size} rows, but a right side of shape {b.shape}.")


def require_solved(status: Atom, what: str = "singular matrix") -> None:
    require(ops.table.equal(status, 0), lambda _: LinAlgError(what))


def solve_band(lower: int, upper: int, ab: Any, b: Any, is_regular: bool = False) -> Any:
    """For a matrix in LAPACK's band storage, and a right side with any number of axes."""
    n, dtype = ab.shape[1], floating(ab.dtype, b.dtype)
    band, columns = np.indices(ab.shape).reshape(2, -1)
    inside = np.flatnonzero((band + columns >= upper) & (band + columns - upper < n))
    pattern = Pattern(n, (band + columns - upper)[inside], columns[inside])
    values = picked(ops.reshape(ops.cast(ab.atom, dtype), (ab.size,)), inside)
    system = System(
        "solve_banded",
        pattern.product(values.type),
        _band_solver(pattern, lower, upper, dtype),
        pattern.tridiagonal(),
    )
    x, status = solved(LinearSolve(system), [values], b, dtype)
    if not is_regular:
        require_solved(status)
    return x


@functools.cache
def _routines(dtype: np.dtype) -> Any:
    from scipy.linalg import get_lapack_funcs  # slow to import, and not needed for sparse matrices

    return get_lapack_funcs(("gbtrf", "gbtrs"), dtype=dtype)


def _band_solver(pattern: Pattern, lower: int, upper: int, dtype: np.dtype) -> Callable[..., Any]:
    (factorise, substitute), height = _routines(dtype), 2 * lower + upper + 1
    places = pattern.columns * height + (lower + upper + pattern.rows - pattern.columns)

    @LastFactor
    def factor(values: np.ndarray) -> Any:
        band = np.zeros(pattern.size * height, dtype)
        band[places] = values
        return factorise(band.reshape(pattern.size, height).T, lower, upper, overwrite_ab=True)

    def solve(is_transposed: bool, values: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, int]:
        lu, pivots, info = factor(values)
        if info or not b.size:
            return np.full_like(b, np.nan), info
        return substitute(lu, lower, upper, b.T, pivots, trans=int(is_transposed))[0].T, 0

    return solve

"""scipy.linalg's solvers for banded matrices. The `overwrite_*` arguments only give permission."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg

from fad import ops
from fad.errors import ArgumentError, LinAlgError, ShapeError
from fad.numpy.protocol.registry import implements
from fad.numpy.scipy.objects import fixed, operand, refuse
from fad.numpy.scipy.systems import LastFactor, check_sides, floating, solve_band
from fad.ops.movement import StopGradient
from fad.tape import BOOL, Atom, Type, emit
from fad.trace.lifting import Array, atom, wrap
from fad.trace.trace import require
from fad.transforms.control.callback import Callback
from fad.transforms.control.linear_solve import NO_RULE
from fad.transforms.control.loop import loop


def _operands(name: str, ab: Array, b: Array, check_finite: bool) -> tuple[Any, Any]:
    band, right = operand(ab), operand(b)
    if band.ndim > 2 or right.ndim > 2:
        refuse(f"scipy.linalg.{name} of a stack of matrices", "Use fad.vmap.")
    if band.ndim < 2:
        raise ShapeError(f"{name} needs the diagonals as the rows of a matrix, not shape {band.shape}.")
    check_sides(band.shape[1], right, name)
    for x in (band, right) if check_finite else ():
        require(np.isfinite(x).atom, lambda _: ArgumentError("array must not contain infs or NaNs."))
    return band, right


@implements(scipy.linalg.solve_banded, ordered=False, takes_complex=True)
def solve_banded(
    l_and_u: Any,
    ab: Array,
    b: Array,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    lower, upper = map(int, fixed(l_and_u, "the width of a band"))
    band, right = (
        x if x.dtype.kind in "fc" else x.astype(float) for x in _operands("solve_banded", ab, b, check_finite)
    )
    if lower + upper + 1 != len(band):
        raise ShapeError(f"l + u + 1 is {lower + upper + 1}, but `ab` has {len(band)} diagonals.")
    return (
        (right / band[upper, 0]).astype(right.dtype)
        if len(right) == 1
        else solve_band(lower, upper, band, right)
    )


def _lower_form(band: Any, lower: bool) -> Any:
    """Row k has the k-th diagonal below the main one, from its start."""
    rows = range(len(band))
    return band if lower else np.stack([np.roll(band[-1 - k], -k).conj() for k in rows])


def _is_definite(band: Any) -> Atom:
    atom, n = StopGradient()(band.atom), band.shape[1]
    if len(band) == 2 and band.dtype.kind == "f" and n > 1:
        middle, below = (ops.reshape(ops.window(atom, [range(k, k + 1), range(n)]), (n,)) for k in (0, 1))

        def step(carry: list[Atom], row: list[Atom]) -> tuple[list[Atom], list[Atom]]:
            pivot = row[0] - carry[0]
            return [row[1] * row[1] / pivot], [pivot]

        start = [ops.reshape(ops.window(middle, [range(1)]), ()) * 0]
        return ~(loop(step, start, [middle, below], n)[1][0] <= 0)
    (cholesky,) = scipy.linalg.get_lapack_funcs(("pbtrf",), dtype=band.dtype)
    holds = LastFactor(lambda values: [cholesky(values, lower=True)[1] == 0])
    return emit(Callback("solveh_banded", holds, (Type((), BOOL),), NO_RULE), atom)[0]


@implements(scipy.linalg.solveh_banded, ordered=False, takes_complex=True)
def solveh_banded(
    ab: Array,
    b: Array,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Array:
    given, right = _operands("solveh_banded", ab, b, check_finite)
    band = _lower_form(given.astype(floating(given.dtype, right.dtype)), lower)
    require(_is_definite(band), lambda _: LinAlgError("a leading minor is not positive definite."))
    width = len(band) - 1
    above = [np.roll(band[k], k).conj() for k in range(width, 0, -1)]
    return solve_band(width, width, np.stack([*above, band[0].real, *band[1:]]), right)


@implements(scipy.linalg.cho_solve_banded, ordered=False, takes_complex=True)
def cho_solve_banded(
    cb_and_lower: Any, b: Array, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    given, right = _operands("cho_solve_banded", cb_and_lower[0], b, check_finite)
    band, width = _lower_form(given, cb_and_lower[1]), len(given) - 1
    above = np.stack([np.roll(band[k], k).conj() for k in range(width, -1, -1)])
    return solve_band(0, width, above, solve_band(width, 0, band, right))


@implements(scipy.linalg.cholesky_banded, ordered=False, takes_complex=True)
def cholesky_banded(
    ab: Array, overwrite_ab: bool = False, lower: bool = False, check_finite: bool = True
) -> Array:
    """A window of the matrix moves down its diagonal. Each step eliminates its first column, and takes in a row."""
    given = operand(ab)
    given = _operands("cholesky_banded", given, np.zeros(given.shape[-1:]), check_finite)[0]
    given, (height, n) = given.astype(floating(given.dtype)), given.shape
    is_used = np.add.outer(np.arange(height), np.arange(n)) < n
    # It starts and ends in a unit matrix. The rows of `incoming` are the parts of the matrix's rows up to the diagonal.
    band = np.where(is_used, _lower_form(given, lower), 0)
    unit = np.eye(height, 1, dtype=given.dtype).repeat(height, 1)
    wide = np.concatenate([unit, np.concatenate([band[:1].real, band[1:]]), unit], 1)
    incoming = np.stack([wide[k, height - k : n + 2 * height - k] for k in range(height - 1, -1, -1)], 1)

    def step(carry: list[Atom], row: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        window: Any = wrap(carry[0])
        column = window[:, 0] / np.sqrt(window[0, 0].real)
        rest = np.pad(window[1:, 1:] - np.outer(column[1:], column[1:].conj()), [(0, 0), (0, 1)])
        return [atom(np.concatenate([rest, operand(wrap(row[0]))[None]]))], [
            column.atom,
            window[0, 0].real.atom,
        ]

    columns, pivots = loop(step, [atom(np.eye(height, dtype=given.dtype))], [atom(incoming)], n + height)[1]
    require(~(pivots <= 0), lambda _: LinAlgError("a leading minor is not positive definite."))
    factor = operand(wrap(columns))[height:].T
    if lower:
        return np.where(is_used, factor, given)
    turned = np.stack([np.roll(factor[k], k).conj() for k in range(height - 1, -1, -1)])
    return np.where(is_used[::-1, ::-1], turned, given)

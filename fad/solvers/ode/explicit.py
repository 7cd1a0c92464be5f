"""Explicit Runge-Kutta methods, with SciPy's tables and its control of the step, so that they take its steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import integrate

from fad.ops.elementwise import where
from fad.ops.table import equal, maximum, sqrt
from fad.solvers.base import clip, combined, scan, with_row, zeros
from fad.solvers.ode.matrices import Matrices
from fad.solvers.ode.method import Attempt, Counts, System, nested_form
from fad.tape import Atom, Maybe, constant

_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0


@dataclass(frozen=True, eq=False)
class Explicit:
    """Its stages include the slope at the end of the step, and any that only the interpolant needs."""

    order: int
    times: np.ndarray
    stages: np.ndarray  # each row has the weights that lead to a stage
    weights: np.ndarray  # of the result, and then of each estimate of its error
    dense: np.ndarray
    new_slopes: int  # how many a step costs in SciPy

    def memory(self, y: Atom, matrices: Matrices) -> Any:
        return False  # whether the last attempt was rejected

    def attempt(
        self, system: System, t: Atom, y: Atom, q: Maybe, h: Atom, remaining: Atom, memory: Any
    ) -> Attempt:
        return self.with_slopes(system, t, y, q, h, memory)[0]

    def with_slopes(
        self, system: System, t: Atom, y: Atom, q: Maybe, h: Atom, was_rejected: Atom
    ) -> tuple[Attempt, Atom]:
        """The stages are a loop, so that the right-hand side is compiled once."""

        def stage(carry: tuple[Atom, list[Atom]], given: Any) -> tuple[Any, None]:
            (slopes, sums), (i, time, weights, shares) = carry, given
            slope, integrand = system.slope(t + time * h, y + combined(weights, slopes) * h)
            return (
                with_row(slopes, i, slope),
                [x + w * integrand for x, w in zip(sums, shares, strict=False)],
            ), None

        size, sums = len(self.times), [zeros(*q.shape)] * len(self.weights) if q else []
        table = np.arange(size), self.times, self.stages, list(self.weights)
        slopes, sums = scan(stage, (zeros(size, *y.shape), sums), table, size)[0]
        following = y + h * combined(self.weights[0], slopes)
        scale = system.scale(y, following)
        squares = [system.square(h * combined(w, slopes) / scale) for w in self.weights[1:]]
        if q is not None:
            q, before = q + h * sums[0], q
            squares = [
                maximum(own, system.q_error(h * x, before, q))
                for own, x in zip(squares, sums[1:], strict=True)
            ]
        if len(squares) == 1:
            error = sqrt(squares[0])
        else:
            both = squares[0] + 0.01 * squares[1]
            error = where(equal(both, 0), 0, squares[0] / sqrt(both))
        factor = clip(_SAFETY * error ** (-1 / (self.order + 1)), _LEAST_FACTOR, _MOST_FACTOR)
        factor, is_accepted = where(was_rejected & (factor > 1), 1, factor), error < 1
        dense = h * combined(constant(self.dense), slopes)
        return Attempt(
            is_accepted, following, q, dense, factor, ~is_accepted, Counts(self.new_slopes)
        ), slopes


def _square(size: int, *blocks: np.ndarray) -> np.ndarray:
    """The rows of all blocks, each filled up with zeros to this length."""
    return np.vstack(
        [np.pad(block, [(0, 0), (0, size - block.shape[1])]) for block in map(np.atleast_2d, blocks)]
    )


def _embedded(pair: Any) -> Explicit:
    size = pair.n_stages + 1
    stages, weights = _square(size, pair.A, pair.B), _square(size, pair.B, pair.E)
    dense = np.vstack([weights[:1], nested_form(pair.P.T)[1:]])
    return Explicit(pair.error_estimator_order, np.append(pair.C, 1), stages, weights, dense, pair.n_stages)


def _dop853(pair: Any) -> Explicit:
    times = np.concatenate([pair.C, [1], pair.C_EXTRA])
    size = len(times)
    stages, weights = _square(size, pair.A, pair.B, pair.A_EXTRA), _square(size, pair.B, pair.E5, pair.E3)
    whole, (first, last) = weights[0], np.eye(size)[[0, pair.n_stages]]
    dense = np.vstack([whole, first - whole, 2 * whole - first - last, pair.D])
    return Explicit(pair.error_estimator_order, times, stages, weights, dense, pair.n_stages)


RK23, RK45, DOP853 = _embedded(integrate.RK23), _embedded(integrate.RK45), _dop853(integrate.DOP853)

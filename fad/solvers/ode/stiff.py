"""Methods for stiff problems: Radau IIA of order 5, and one that changes between that and an explicit method."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fad import ops
from fad.ops.elementwise import where
from fad.ops.table import absolute, isfinite, maximum, minimum, sqrt
from fad.solvers.base import (
    EPS,
    branch,
    clip,
    combined,
    repeat,
    row,
    rows,
    scan,
    select,
    stack,
    zeros,
)
from fad.solvers.ode.explicit import RK45
from fad.solvers.ode.matrices import Matrices, Spectrum
from fad.solvers.ode.method import Attempt, Counts, System, change_at, nested_form
from fad.tape import FLOAT, INDEX, Atom, Maybe, constant

_ITERATIONS = 6

# The method is collocation at these nodes, and all of its constants follow from them.
_NODES = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
_POWERS = np.linalg.inv(_NODES[:, None] ** [1, 2, 3])  # from the changes at the nodes to the polynomial
_TO_SLOPES = ([1, 2, 3] * _NODES[:, None] ** [0, 1, 2]) @ _POWERS  # the inverse of Butcher's matrix
_FROM_SLOPES = np.linalg.inv(_TO_SLOPES)
_DEFECT = -_POWERS[0]  # with the slope at the start, how far the polynomial's misses it
_WITHIN = 0.018  # the most that the polynomial with roots at 0 and at the nodes reaches between them
_DENSE = np.vstack([[0, 0, 1], nested_form(_POWERS)[1:]])
_SPECTRUM = Spectrum.of(_TO_SLOPES)


class _Matrices(NamedTuple):
    jacobian: Atom
    factors: Any


class _Memory(NamedTuple):
    matrices: _Matrices
    inverted_for: Any  # the step
    needs_jacobian: Any
    is_fresh: Any  # the Jacobian is that of this point
    dense: Atom  # of the last step that was accepted, as are the next two
    h: Any
    error: Any


class _Iterate(NamedTuple):
    changes: Atom  # of y at the nodes
    count: Any
    size: Any  # of the last correction
    rate: Any
    is_converged: Any
    has_failed: Any
    slope: Atom  # at the start of the step
    integrands: Maybe


class Radau:
    order = 3

    def memory(self, y: Atom, matrices: Matrices) -> Any:
        return _Memory(_Matrices(*matrices.blank()), 0.0, True, True, zeros(3, *y.shape), np.inf, 0.0)

    def attempt(
        self, system: System, t: Atom, y: Atom, q: Maybe, h: Atom, remaining: Atom, memory: Any
    ) -> Attempt:
        def refresh() -> _Matrices:
            jacobian = branch(
                memory.needs_jacobian, lambda: system.jacobian(t, y), lambda: memory.matrices.jacobian
            )
            return _Matrices(jacobian, system.matrices.factors(jacobian, _SPECTRUM, h))

        is_stale = memory.needs_jacobian | (absolute(h - memory.inverted_for) > 1e-3 * absolute(h))
        matrices, is_fresh = (
            branch(is_stale, refresh, lambda: memory.matrices),
            memory.is_fresh | memory.needs_jacobian,
        )
        ahead = ops.reshape(1 + constant(_NODES) * (h / memory.h), (3, 1))
        guess = change_at(memory.dense, ahead) - row(memory.dense, 0)
        found = self._collocate(system, t, y, q, h, matrices.factors, guess)

        following = y + row(found.changes, 2)
        defect = system.matrices.solve_real(
            matrices.factors, found.slope + combined(_DEFECT, found.changes) / h
        )
        square = system.square(defect / system.scale(y, following))
        if system.interpolates:
            # That estimate forgives a stiff element all but its end. The last step's polynomial shows the rest.
            r = h / memory.h
            share = _WITHIN * r**3 / ((1 + r) * (1 + r - _NODES[0]) * (1 + r - _NODES[1]))
            missed = share * (row(found.changes, 2) - row(guess, 2))
            square = maximum(square, system.square(missed / system.scale(y, following)))
        if q is not None and found.integrands is not None:
            q, before = q + h * combined(np.append(0, _FROM_SLOPES[2]), found.integrands), q
            defect = h * combined(np.append(1, _DEFECT @ _FROM_SLOPES) / _SPECTRUM.real, found.integrands)
            square = maximum(square, system.q_error(defect, before, q))
        error = sqrt(square)
        is_accepted = found.is_converged & (error <= 1)

        # Gustafsson's controller, which looks at the trend of the error too.
        trend = where((memory.error > 0) & (error > 0), h / memory.h * sqrt(sqrt(memory.error / error)), 1)
        safety = 0.9 * (2 * _ITERATIONS + 1) / (2 * _ITERATIONS + ops.cast(found.count, FLOAT))
        factor = clip(safety * minimum(trend, 1) / sqrt(sqrt(error)), 0.2, 10.0)
        is_slow = is_accepted & (found.count > 2) & (found.rate > 1e-3)
        factor = where(
            is_accepted & ~is_slow & (factor < (2.5 if system.matrices.is_dear else 1.2)), 1, factor
        )
        factor = where(found.is_converged, factor, select(is_fresh, 0.5, 1.0))

        dense = combined(_DENSE, found.changes)
        last = select(is_accepted, (dense, h, error), (memory.dense, memory.h, memory.error))
        needs_jacobian = is_slow | ~(found.is_converged | is_fresh)
        inverted_for = where(is_stale, h, memory.inverted_for)
        counts = Counts(
            4 * found.count, ops.cast(memory.needs_jacobian, INDEX), 2 * ops.cast(is_stale, INDEX)
        )
        memory = _Memory(matrices, inverted_for, needs_jacobian, is_fresh & ~is_accepted, *last)
        return Attempt(is_accepted, following, q, dense, factor, memory, counts)

    def _collocate(
        self, system: System, t: Atom, y: Atom, q: Maybe, h: Atom, factors: Any, guess: Atom
    ) -> _Iterate:
        """Newton's method, with one matrix for all iterations."""
        rtol, scale = ops.reduce("minimum", system.rtol), system.scale(y, y)
        enough = maximum(10 * EPS / rtol, minimum(sqrt(rtol), 0.03))

        def iterate(state: _Iterate) -> _Iterate:
            points = np.append(0, _NODES), ops.concatenate([zeros(1, y.size), state.changes])
            slopes, integrands = scan(
                lambda _, x: (None, system.slope(t + x[0] * h, y + x[1])), None, points, 4
            )[1]
            residual = rows(slopes, 1, 4) - combined(_TO_SLOPES, state.changes) / h
            correction = system.matrices.solve_stages(factors, _SPECTRUM, residual)
            size = sqrt(system.square(correction / scale))
            rate = size / state.size
            left = where((state.count > 0) & (rate < 1), rate / (1 - rate) * size, size * 100)
            # The integrands are from before the correction, so that has to be small itself.
            is_converged = left < enough if q is None else size < 0.03
            has_failed = ~(rate < 1) | ~isfinite(size) | (state.count + 1 >= _ITERATIONS)
            found = size, rate, is_converged, has_failed, row(slopes, 0), integrands
            return _Iterate(state.changes + correction, state.count + 1, *found)

        first = _Iterate(guess, 0, np.inf, 0.0, False, False, zeros(y.size), q and zeros(4, *q.shape))
        return repeat(lambda state: ~(state.is_converged | state.has_failed), iterate, first)


RADAU = Radau()


class _Choice(NamedTuple):
    is_stiff: Any
    evidence: Any  # for stiffness: about the number of steps in a row that stability has limited
    explicit: Any
    implicit: _Memory


class Switching:
    """Explicit until stability rather than accuracy limits the step, and implicit for as long as it would."""

    order = RK45.order

    def memory(self, y: Atom, matrices: Matrices) -> Any:
        return _Choice(False, 0, RK45.memory(y, matrices), RADAU.memory(y, matrices))

    def attempt(
        self, system: System, t: Atom, y: Atom, q: Maybe, h: Atom, remaining: Atom, memory: Any
    ) -> Attempt:
        def explicit() -> Attempt:
            found, slopes = RK45.with_slopes(system, t, y, q, h, memory.explicit)
            # The last two stages are at one time, so their differences give h times the dominant eigenvalue.
            scale = system.scale(y, found.y)
            rise = system.square((row(slopes, -1) - row(slopes, -2)) / scale)
            run = system.square(combined(RK45.stages[-1] - RK45.stages[-2], slopes) / scale)
            is_limited = (rise > 4 * run) & (remaining > 50 * absolute(h))
            change = where(found.is_accepted, select(is_limited, 2, -1), 0)
            evidence = maximum(memory.evidence + change, 0)
            implicit = memory.implicit._replace(needs_jacobian=True, h=np.inf, error=0.0)
            return found._replace(memory=_Choice(evidence >= 8, evidence, found.memory, implicit))

        def implicit() -> Attempt:
            found = RADAU.attempt(system, t, y, q, h, remaining, memory.implicit)
            bound = system.matrices.bound(found.memory.matrices.jacobian)
            is_stiff = ~(found.is_accepted & (bound * absolute(h) * found.factor < 0.5))
            dense = ops.concatenate([found.dense, stack([zeros(*y.shape)])])
            return found._replace(dense=dense, memory=_Choice(is_stiff, 0, False, found.memory))

        return branch(memory.is_stiff, implicit, explicit)


SWITCHING = Switching()

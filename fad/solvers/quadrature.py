"""Adaptive Gauss-Kronrod quadrature, and its derivative by Leibniz's rule.

The derivative is an integral of its own, with its own subdivision. Where bisection does not converge, as at a
singularity, the integral is handed to QUADPACK, which extrapolates, or says what is wrong.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import integrate

from fad import ops
from fad.errors import Source, UnsupportedError, warn_as
from fad.ops.elementwise import times, where
from fad.ops.movement import plus
from fad.ops.notice import warn
from fad.ops.table import absolute, equal, isfinite, maximum, minimum, sign, sqrt
from fad.solvers import jumps
from fad.solvers.base import (
    EPS,
    Solver,
    argmax,
    branch,
    combined,
    flat,
    for_each,
    is_wanted,
    largest,
    ravel,
    repeat,
    row,
    rows,
    scan,
    select,
    solved,
    stack,
    unravel,
    with_row,
    zeros,
)
from fad.solvers.functions import Function, compiled
from fad.tape import BOOL, FLOAT, Atom, Duals, Maybe, Sweep, Type, constant, emit, subtape
from fad.transforms.control.callback import Callback
from fad.transforms.control.nested import chosen, present, split, spread

_MOST_INTERVALS = 200
_PROBES = 32  # stretches of each piece that are searched for a jump


def _kronrod(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The 2n + 1 nodes, their weights, and those less the weights of the Gauss rule among them."""
    gauss, weights = legendre.leggauss(n)
    # The new nodes are the roots of the polynomial that is orthogonal to P_n times each one of lower degree.
    x, w = legendre.leggauss(2 * n + 2)
    values = legendre.legvander(x, n + 1)
    products = (values[:, : n + 1].T * (w * values[:, n])) @ values
    new = legendre.legroots(np.append(np.linalg.solve(products[:, :-1], -products[:, -1]), 1)).real
    nodes = np.sort(np.append(gauss, new))
    nodes = (nodes - nodes[::-1]) / 2
    whole = np.linalg.solve(legendre.legvander(nodes, 2 * n).T, 2 * np.eye(2 * n + 1)[0])
    difference = whole.copy()
    difference[1::2] -= weights
    return nodes, np.array([whole, difference])


# QUADPACK's choices, so that both see the same of an integrand.
_FINITE, _INFINITE = _kronrod(10), _kronrod(7)


@dataclass(frozen=True)
class Method:
    label: str
    limit: int  # of the intervals
    is_finite: bool | None  # both limits. None if only the program knows
    source: Source | None
    is_quiet: bool = False  # it does not warn if it fails
    is_outer: bool = False  # the integrand's last element is the error of an inner integral
    weight: tuple[tuple[str, Any], ...] = ()  # QUADPACK's options for a weight function


class Problem(NamedTuple):
    params: Sequence[Atom]
    edges: Sequence[Atom]  # numbers in increasing order: the limits, and any points between them
    wvar: Maybe
    epsabs: Atom
    epsrel: Atom


class Integral(NamedTuple):
    value: Atom
    error: Atom
    has_converged: Atom


def _pieces(method: Method, edges: Sequence[Atom]) -> tuple[Atom, Atom, Callable[[Atom], tuple[Atom, Atom]]]:
    """The intervals to start from, and the map from their variable to x and its derivative."""
    lows, highs = stack(edges[:-1]), stack(edges[1:])
    if method.is_finite or len(edges) > 2:
        return lows, highs, lambda t: (t, constant(1.0))
    low, high = edges
    below, above, zero = ~isfinite(low), ~isfinite(high), zeros()
    centre, is_mapped = where(below, where(above, zero, high), low), (below | above) & (low < high)
    lows = stack([where(is_mapped, zero, low), where(is_mapped & below, -1, zero)])
    highs = stack([where(is_mapped, where(above, 1, zero), high), zero])
    return (
        lows,
        highs,
        lambda t: select(is_mapped, (centre + (sign(t) - t) / absolute(t), 1 / (t * t)), (t, 1.0)),
    )


class _Estimate(NamedTuple):
    value: Atom
    error: Atom
    rounding: Atom
    inner_error: Atom
    is_doubtful: Any


class _Table(NamedTuple):
    lows: Atom
    highs: Atom
    values: Atom
    errors: Atom
    least_error: Atom  # that of rounding, or of an inner integral
    size: Any
    due: Any  # the next interval to evaluate
    later: Any  # the one after that
    is_doubtful: Any  # a first estimate has shown no convergence at all
    is_done: Any
    has_converged: Any


def _bisect(method: Method, f: Function, problem: Problem) -> Integral:
    integrand, (lows, highs, place) = f.bound(problem.params), _pieces(method, problem.edges)
    nodes, weights = _INFINITE if method.is_finite is False else _FINITE
    count, capacity = lows.size, max(min(method.limit, _MOST_INTERVALS), lows.size)

    size = f.result.size - method.is_outer

    def weighted(t: Atom) -> Atom:
        x, stretch = place(t)
        y = integrand(x)
        return where(ops.iota(y.shape) < size, y * stretch, y) if method.is_outer else y * stretch

    def estimate(low: Atom, high: Atom) -> _Estimate:
        half = (high - low) * 0.5
        found = for_each(weighted, (low + high) * 0.5 + half * constant(nodes))
        samples, inner = (
            ops.window(found, [range(len(nodes)), x]) for x in (range(size), range(size, f.result.size))
        )
        value, gap = combined(weights[0], samples), absolute(combined(weights[1], samples))
        variation = combined(weights[0], absolute(samples - value * 0.5))
        ratio, is_rounding = 200 * gap / variation, gap <= 50 * EPS * (variation + absolute(value))
        error = where(is_rounding, 0, variation * minimum(ratio * sqrt(ratio), 1))
        rounding = combined(weights[0], absolute(samples)) * half * (50 * EPS)
        is_doubtful = ops.reduce("maximum", (ratio >= 1) & ~is_rounding)
        return _Estimate(value * half, error * half, rounding, largest(inner), is_doubtful)

    def decide(table: _Table) -> _Table:
        value, error = (ops.reduce("add", x, [0]) for x in (table.values, table.errors))
        tolerance = maximum(problem.epsabs, problem.epsrel * maximum(absolute(value), 1e-6 * largest(value)))
        has_converged = (
            ops.reduce("minimum", error <= tolerance) & ~table.is_doubtful & isfinite(largest(value))
        )

        def halve() -> _Table:
            worst = argmax(ops.reduce("maximum", table.errors / maximum(tolerance, 1e-300), [1]))
            low, high, new = (
                row(table.lows, worst),
                row(table.highs, worst),
                minimum(table.size, capacity - 1),
            )
            is_stuck = (
                (table.size >= capacity)
                | ~(high - low > 1e-11 * absolute(low + high))
                | ~isfinite(largest(error))
            )
            ends = (
                with_row(table.lows, new, middle := (low + high) * 0.5),
                with_row(with_row(table.highs, new, high), worst, middle),
            )
            return _Table(
                *ends,
                table.values,
                table.errors,
                table.least_error,
                table.size + 1,
                worst,
                new,
                False,
                is_stuck,
                False,
            )

        return branch(has_converged, lambda: table._replace(is_done=True, has_converged=True), halve)

    def step(table: _Table) -> _Table:
        low, high = row(table.lows, table.due), row(table.highs, table.due)
        nothing = lambda: _Estimate(zeros(size), zeros(size), zeros(size), zeros(), False)
        new, is_first = (
            branch(equal(low, high), nothing, lambda: estimate(low, high)),
            equal(table.size, count),
        )
        table = table._replace(
            values=with_row(table.values, table.due, new.value),
            errors=with_row(table.errors, table.due, new.error),
            least_error=maximum(table.least_error + where(is_first, new.rounding, 0), new.inner_error),
            due=table.later,
            later=table.later + 1,
            is_doubtful=table.is_doubtful | (new.is_doubtful & is_first),
        )
        return branch(table.due < table.size, lambda: table, lambda: decide(table))

    padded = lambda x: ops.concatenate([x, zeros(capacity - count)])
    blank = zeros(capacity, size)
    first = _Table(padded(lows), padded(highs), blank, blank, zeros(size), count, 0, 1, False, False, False)
    table = repeat(lambda table: ~table.is_done, step, first)
    value, error = (ops.reduce("add", x, [0]) for x in (table.values, table.errors))
    return Integral(value, maximum(error, table.least_error), table.has_converged)


@dataclass(frozen=True, eq=False)
class _Quadpack:
    """Integrates each element of the compiled integrand by SciPy."""

    method: Method
    f: Function
    as_problem: Callable[[Sequence[Any]], Any]

    def __call__(self, *arrays: np.ndarray) -> list[Any]:
        params, (low, *points, high), wvar, epsabs, epsrel = self.as_problem(arrays)
        f, options = compiled(self.f, params), dict(self.method.weight, epsabs=epsabs, epsrel=epsrel)
        options |= {"points": points} if points else {} if wvar is None else {"wvar": wvar.tolist()}
        inner_errors = [0.0]

        def element(x: float, j: int) -> float:
            values = f(x)
            if self.method.is_outer:
                inner_errors.append(values[-1])
            return values[j]

        found = [
            integrate.quad(element, low, high, (j,), full_output=1, limit=self.method.limit, **options)
            for j in range(self.f.result.size - self.method.is_outer)
        ]
        complaints = [own[3] for own in found if len(own) > 3]
        if complaints and not self.method.is_quiet:
            warn_as(integrate.IntegrationWarning, complaints[0], self.method.source)
        return [[own[0] for own in found], [max(own[1], *inner_errors) for own in found], not complaints]


def integral(method: Method, f: Function, problem: Problem) -> Integral:
    """Of a function from a number to a vector."""
    inputs, as_problem = flat(problem)
    leading = lambda params, x: rows(f(params, x), 0, f.result.size - 1)
    own = Function.of(leading, problem.params, Type((), FLOAT)) if method.is_outer else f

    def body(*atoms: Atom) -> list[Atom]:
        op = Callback(
            "quad", _Quadpack(method, f, as_problem), (own.result, own.result, Type((), BOOL)), ("", "")
        )
        by_quadpack = lambda: Integral(*emit(op, *atoms))
        if method.weight:
            return list(by_quadpack())
        found = _bisect(method, f, as_problem(atoms))
        return list(branch(found.has_converged, lambda: found, by_quadpack))

    return Integral(
        *emit(Quadrature(subtape(body, [x.type for x in inputs])[0], method, own, as_problem), *inputs)
    )


@dataclass(frozen=True)
class Quadrature(Solver):
    """Takes a `Problem` and gives an `Integral`, whose value has derivatives."""

    method: Method = field(repr=False)
    f: Function = field(repr=False)
    problem: Callable[[Sequence[Any]], Problem] = field(repr=False)  # from a list of the inputs

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        params, edges, wvar = self.problem(active)[:3]
        return [any([*params, *edges, wvar]), False, False]

    def _by_parameters(
        self, problem: Problem, moving: Sequence[bool], vector: Sequence[Atom], integrand: Callable[..., Atom]
    ) -> tuple[Atom, Atom]:
        """The integral of `integrand(parameters, vector, x)`, which is linear in the vector, and whether it converged."""
        params, size = [*problem.params, *vector], largest(ravel(*vector))
        g = Function.of(lambda given, x: integrand(*split(given, self.f.count), x), params, Type((), FLOAT))
        # Where the integrand has a kink this one jumps, and so needs more intervals.
        least = _MOST_INTERVALS if jumps.may_jump(g.tape, [*[False] * g.count, True]) else 0
        method = dataclasses.replace(
            self.method, is_quiet=True, is_outer=False, limit=max(self.method.limit, least)
        )
        found = integral(
            method, g, problem._replace(params=params, epsabs=problem.epsabs * where(size > 0, size, 1))
        )
        self._warn_of_jumps(problem, [*moving, False])
        return found.value, found.has_converged

    def _warn_of_jumps(self, problem: Problem, active: Sequence[bool]) -> None:
        if not jumps.may_jump(self.f.tape, active):
            return

        def search() -> Atom:
            lows, highs, place = _pieces(self.method, problem.edges)

            def look(has_jumped: Atom, k: Atom) -> tuple[Atom, None]:
                piece = ops.table.floor_divide(k, _PROBES)
                low, width = row(lows, piece), row(highs, piece) - row(lows, piece)
                fraction = lambda s: 1e-9 + (1 - 2e-9) * (ops.cast(k - piece * _PROBES, FLOAT) + s) / _PROBES
                along = lambda: jumps.jumps_along(
                    self.f,
                    problem.params,
                    active,
                    lambda s: place(low + width * fraction(s))[:1],
                    1e-3 * problem.epsabs,
                )
                return has_jumped | branch(width > 0, along, lambda: constant(False)), None

            return scan(look, constant(False), ops.iota((lows.size * _PROBES,)), lows.size * _PROBES)[0]

        advice = "Name that place in `points`, or make it a limit of the integral."
        jumps.warn_of_jump(f"the integrand given to {self.method.label}", advice, solved(search))

    def _by_edges(self, problem: Problem, given: Problem) -> list[Maybe]:
        """For each edge that is `given`, the integrand below it less that above it."""
        if self.method.weight and (any(given.edges) or given.wvar):
            raise UnsupportedError(
                f"{self.method.label} with a weight has no derivative by its limits or by wvar.",
                "Multiply the integrand by the weight function instead.",
            )
        low, high = problem.edges[0], problem.edges[-1]

        def beside(x: Atom, side: int) -> Atom:
            """The limit from within the range. The integrand may jump at x, or be 0 / 0 or undefined there."""
            scale = absolute(x) + where(isfinite(high - low), high - low, 1)

            def look(state: tuple[Atom, Atom, Atom]) -> tuple[Atom, Atom, Atom]:
                gap = minimum(state[1], (high - low) * 0.5)
                near = minimum(maximum(x + side * gap, low + gap), high - gap)
                is_finite = isfinite(largest(self.f(problem.params, near)))
                return near, maximum(100 * state[1], 1e-12 * scale), ~is_finite & (state[1] < 1e-11 * scale)

            first = x, 8 * EPS * maximum(absolute(x), 1e-100), constant(True)
            offset = lambda: repeat(lambda state: state[2], look, first)[0] - x
            value = lambda: self.f(problem.params, x + solved(offset))
            return branch(isfinite(x), value, lambda: zeros(*self.f.result.shape))

        def drop(i: int, x: Atom) -> Atom:
            if i == 0:
                return -beside(x, 1)
            return beside(x, -1) if i == len(problem.edges) - 1 else beside(x, -1) - beside(x, 1)

        return [drop(i, x) if given.edges[i] else None for i, x in enumerate(problem.edges)]

    def _are_finite(self, drops: Sequence[Maybe]) -> Atom:
        return isfinite(largest(ravel(zeros(), *present(drops))))

    def _warn_unless(self, has_converged: Atom) -> None:
        warn(
            f"{self.method.label} has not converged, for the value or for its derivative, so the derivative is unreliable.",
            "Raise `limit`, name the difficult places in `points`, or remove a singularity by a substitution.",
            where=~has_converged,
        )

    def jvp(self, inputs: Sequence[Atom], tangents: Sequence[Maybe]) -> Duals:
        problem, given, outputs = self.problem(inputs), self.problem(tangents), emit(self, *inputs)
        slope, has_converged = None, outputs[2]
        if any(moving := [t is not None for t in given.params]):
            integrand = lambda own, vector, x: self.f.tangent([*own, x], [*spread(vector, moving), None])
            slope, also = self._by_parameters(problem, moving, present(given.params), integrand)
            has_converged &= also
        for drop, tangent in zip(drops := self._by_edges(problem, given), given.edges, strict=True):
            slope = plus(slope, drop and times(drop, tangent))
        self._warn_unless(has_converged & self._are_finite(drops))
        return outputs, [slope, None, None]

    def vjp(self, sweep: Sweep, cotangents: Sequence[Maybe], totals: Sequence[Maybe]) -> Sequence[Maybe]:
        problem, active, cotangent = self.problem(sweep.inputs), self.problem(sweep.active), cotangents[0]
        assert cotangent is not None
        moving, has_converged = (
            [bool(a and p.size) for a, p in zip(active.params, problem.params, strict=True)],
            sweep.outputs[2],
        )
        shares: list[Maybe] = [None] * len(moving)
        if any(moving):
            integrand = lambda own, vector, x: ravel(
                *present(self.f.cotangents([*own, x], [*moving, False], *vector))
            )
            gradient, also = self._by_parameters(problem, moving, [cotangent], integrand)
            shares, has_converged = (
                spread(unravel(gradient, chosen(problem.params, moving)), moving),
                has_converged & also,
            )
        drops = self._by_edges(problem, active)
        shares += [drop and ops.reduce("add", times(drop, cotangent)) for drop in drops]
        self._warn_unless((has_converged & self._are_finite(drops)) | ~is_wanted([cotangent]))
        return [*map(plus, totals, shares), *totals[len(shares) :]]

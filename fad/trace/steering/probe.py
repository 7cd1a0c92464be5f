"""Tries the branches that Python took at points nearby, to find those that hold almost nowhere else.

A branch at a kink or a threshold holds on one side at least. A test for convergence holds on both, since the
iterate moves with the argument. Only what fails on both sides is reported.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fad.errors import Source
from fad.ops import table
from fad.ops.check import Failed
from fad.tape import Atom, Equation, Tape, Var, interpreter
from fad.trace.decisions import Decision, Role, role_at
from fad.trace.steering.causes import EQUALITY, ONLY_COMPARED
from fad.trace.steering.flow import MANY, Analysis, is_comparison, is_equality
from fad.trace.trace import this_trace

_FAR, _NEAR = 1e-3, 1e-6  # relative steps
_SINGLE = {_FAR: 1e-2, _NEAR: 1e-4}  # the same for float32
# How far a line's gaps must close to count as a search. A lookup in a table closes them too, but its
# result is then interpolated, so the argument reaches the result.
_CLOSED = {True: 2.0**-20, False: 2.0**-5}


class _Gap(NamedTuple):
    """The differences between the two sides of a comparison."""

    least: float
    most: float
    has_tie: bool


class _Run(NamedTuple):
    outcomes: dict[Atom, bool]
    gaps: dict[Equation, _Gap]


class _Probe:
    def __init__(self, analysis: Analysis, decisions: Sequence[Decision]) -> None:
        self._analysis = analysis
        self._truths = [decision.truth for decision in decisions]
        live, kept = set(self._truths), []
        for equation in reversed(analysis.tape.equations):
            if not live.isdisjoint(equation.outputs):
                live.update(equation.inputs)
                kept.append(equation)
        inputs = tuple(var for var in analysis.tape.inputs if var in live)
        self._tape = Tape(inputs, tuple(reversed(kept)), tuple(self._truths))
        self._runs: dict[float, _Run] = {}

    def _moved(self, step: float) -> list[np.ndarray]:
        random, values = np.random.default_rng(0), []
        for var in self._tape.inputs:
            x = this_trace().peek(var)
            if step and self._analysis.is_active(var):
                size = step if var.dtype.itemsize > 4 else np.copysign(_SINGLE[abs(step)], step)
                direction = random.uniform(-0.5, 0.5, x.shape)
                direction = direction + np.copysign(1, direction)
                with np.errstate(all="ignore"):
                    x = np.asarray(x + size * direction * np.where(x == 0, 1, x), x.dtype)
            values.append(x)
        return values

    def at(self, step: float) -> _Run:
        """What the run did not reach, because it left the function's domain, is missing."""
        if step in self._runs:
            return self._runs[step]
        run = self._runs[step] = _Run({}, {})
        truths = set(self._truths)

        def note(equation: Equation, values: interpreter.Values) -> None:
            if is_comparison(equation):
                a, b, *_ = *(values[x] for x in equation.inputs), 0
                gap = np.asarray(a - b)
                run.gaps[equation] = _Gap(float(gap.min()), float(gap.max()), bool((a == b).any()))
            run.outcomes.update((var, bool(values[var])) for var in equation.outputs if var in truths)

        with contextlib.suppress(Failed, IndexError, np.linalg.LinAlgError):
            try:
                with this_trace().values.limited():
                    interpreter.run(self._tape, self._moved(step), note)
            except interpreter.TooLong:
                self._run_compiled(self._moved(step), note)
        return run

    def _run_compiled(
        self, inputs: Sequence[Any], note: Callable[[Equation, interpreter.Values], None]
    ) -> None:
        tape, compiled = self._tape, this_trace().values.compiled
        assert compiled is not None
        seen = [e for e in tape.equations if is_comparison(e) or not set(self._truths).isdisjoint(e.outputs)]
        compared = (x for e in seen if is_comparison(e) for x in e.inputs)
        atoms = tuple(dict.fromkeys([*self._truths, *compared]))
        values = interpreter.Values(
            zip(atoms, compiled(Tape(tape.inputs, tape.equations, atoms), inputs), strict=True)
        )
        for equation in seen:
            note(equation, values)

    def flips(self, decision: Decision, step: float) -> bool:
        return self.at(step).outcomes.get(decision.truth, decision.outcome) != decision.outcome

    def gap(self, comparison: Equation, step: float = 0) -> _Gap:
        return self.at(step).gaps.get(comparison, _Gap(np.nan, np.nan, False))

    def moves(self, comparison: Equation) -> bool:
        """Whether its sides part further with a longer step, as rounding errors do not."""
        here, near, far = (self.gap(comparison, step) for step in (0, _NEAR, _FAR))
        factor = 20 if comparison.inputs[0].dtype.itemsize > 4 else 8
        return any(0 < factor * abs(near[k] - here[k]) < abs(far[k] - here[k]) for k in (0, 1))


def _is_of_signs(atom: Atom) -> bool:
    return atom.op is table.sign or (
        atom.op is table.multiply and any(x.op is table.sign for x in atom.operands)
    )


def comparisons_in(truth: Atom, limit: int = 64) -> list[Equation]:
    """Those that a truth value is made of, the latest first, as far as `limit` steps back find them."""
    found, pending, seen = [], [truth], set[Atom]()
    while pending and len(seen) < limit:
        var = pending.pop()
        if (
            isinstance(var, Var)
            and var.equation
            and var not in seen
            and (not var.is_inexact or _is_of_signs(var))
        ):
            seen.add(var)
            if is_comparison(var.equation):
                found.append(var.equation)
            if var.op is not table.sign and not var.equation.op.subtapes:
                pending += var.operands
    return sorted(found, key=lambda equation: -equation.outputs[0].serial)


def _closes_in(probe: _Probe, line: Sequence[tuple[Decision, list[Equation]]], factor: float) -> bool:
    """Whether a line's decisions bracket the argument ever more tightly."""
    if not all(any(probe.flips(decision, step) for decision, _ in line) for step in (_FAR, -_FAR)):
        return False
    tests = [comparisons[0] for _, comparisons in line]
    gaps = [gap for test in tests if (gap := abs(probe.gap(test).most)) > 0]
    is_tight = len(gaps) >= MANY and max(gaps[-3:]) < factor * np.median(gaps[:3])
    return bool(is_tight) and all(map(probe.moves, tests[-3:]))


def _is_switch(analysis: Analysis, line: Sequence[tuple[Decision, list[Equation]]]) -> bool:
    """Whether a line compares one active value many times, with both outcomes."""
    compared = collections.Counter(x for _, tests in line for x in tests[0].inputs if analysis.is_active(x))
    return max(compared.values()) >= MANY and len({decision.outcome for decision, _ in line}) == 2


def causes(analysis: Analysis, is_reached: bool) -> dict[Source | None, tuple[str, str]]:
    """By line. `is_reached` says whether the result has a derivative by the analysis's active inputs."""
    lines: dict[Any, list[tuple[Decision, list[Equation]]]] = collections.defaultdict(list)
    for decision in dict.fromkeys(this_trace().decisions):
        if decision.truth in analysis.flows:
            tests = [e for e in comparisons_in(decision.truth) if any(map(analysis.is_active, e.inputs))]
            if tests:
                lines[decision.site, decision.source].append((decision, tests))
    # A narrow branch is as often a series for small values. It is suspect if it cuts an iteration short.
    is_suspect = lambda site: not is_reached or role_at(site) is Role.EXIT
    worth_trying = {
        (site, source): line
        for (site, source), line in lines.items()
        if role_at(site) is not Role.VALIDATION
        and (len(line) >= MANY or is_suspect(site) or any(is_equality(e) for _, tests in line for e in tests))
    }
    found: dict[Source | None, tuple[str, str]] = {}
    if not worth_trying:
        return found
    probe = _Probe(analysis, [decision for line in worth_trying.values() for decision, _ in line])
    for (site, source), line in worth_trying.items():
        narrow = [
            test
            for decision, tests in line
            if probe.flips(decision, _FAR) and probe.flips(decision, -_FAR)
            for test in tests
            if probe.moves(test)
        ]
        has_tolerance = any(
            test.op is table.less_equal for test in narrow
        )  # np.isclose tests for equality too
        if not has_tolerance and any(is_equality(test) and probe.gap(test).has_tie for test in narrow):
            found[source] = EQUALITY
        elif (
            (is_suspect(site) and any(_is_within_tolerance(probe, test) for test in narrow))
            or (len(line) >= MANY and _closes_in(probe, line, _CLOSED[is_reached]))
            or (not is_reached and _is_switch(analysis, line))
        ):
            found.setdefault(source, ONLY_COMPARED)
    return found


def _is_within_tolerance(probe: _Probe, test: Equation) -> bool:
    """In an array, two elements may just lie next to a threshold. Within a tolerance, all of them do."""
    here, far = probe.gap(test), probe.gap(test, _FAR)
    return here.most - here.least <= max(abs(far.most - here.most), abs(far.least - here.least))

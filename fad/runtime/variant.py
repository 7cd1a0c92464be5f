"""One trace of a function, as something that later calls can run."""

from __future__ import annotations

import dataclasses
import functools
import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import config, tree
from fad.backends import signals
from fad.backends.cuda.views import view_of
from fad.capture import Capture
from fad.capture.state.references import Reference, References, is_abandoned
from fad.capture.state.script import listed
from fad.errors import FadError, OutOfMemoryError, Source, user_source, warn_gradient
from fad.ops.check import Check, Failed
from fad.runtime.conditions import Conditions, Retrace, memory_limit
from fad.runtime.results import Results
from fad.runtime.signature import Signature
from fad.runtime.widening import costly_widening
from fad.schedule.job import Job, match_donations
from fad.tape import Tape, Type
from fad.trace.demand import Evaluate
from fad.trace.inputs import Inputs, overlaps
from fad.trace.leaves import as_host, is_on_gpu, kind_of, subclass_of, type_of, warn_if_recorded
from fad.trace.spendable import claim, spent_here, unclaim
from fad.trace.trace import Trace, suspended
from fad.trace.tracer import Kind
from fad.transforms.control.budget import Budget, Report, saved_bytes, stacks_of, too_much, within
from fad.transforms.notices import concerns_of, with_flags
from fad.transforms.simplify import simplify

MISS = object()

# Takes the inputs, and returns a tuple of the results, None if the inputs do not fit, or
# complex(check number, offending value) if a check failed.
Runner = Callable[..., Any]
OUT_OF_MEMORY = -1


@dataclass(frozen=True)
class Definition:
    """What is compiled: a function of tracers, and how it takes its arguments."""

    function: Callable[..., Any]
    name: str
    donated: frozenset[int] = frozenset()
    static: frozenset[int] = frozenset()
    warned: set[Any] | None = field(default=None, compare=False)  # None if its calls cannot warn


def among(argnums: frozenset[int], args: Sequence[Any]) -> set[int]:
    """Those of `argnums` that this call has, counted from the front."""
    return {i % len(args) for i in argnums if -len(args) <= i < len(args)}


@dataclass(frozen=True)
class Expected:
    type: Type
    kind: Kind
    is_dense: bool  # the trace relied on C order


def _outside_trace(handler: signals.Handler, number: int, frame: Any) -> None:
    """A signal's handler is no part of the function that it interrupts."""
    with suspended():
        handler(number, frame)


def traced(
    definition: Definition,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    assume_valid: bool = False,
    conditions: Conditions | None = None,
    compiled: Evaluate | None = None,
) -> Variant:
    """A variant whose loops together keep to the memory limit. Each try gives them less, until one cannot fit."""
    while True:
        try:
            return Variant(definition, args, kwargs, assume_valid, conditions, compiled)
        except Retrace as again:
            conditions = again.conditions


def _first_levels(definition: Definition) -> int:
    """A call that has run out of room cannot be made again if it donates, so under a limit it takes no chances."""
    return int(bool(definition.donated and config.current.get().memory_limit))


def _without_guards(tape: Tape) -> Tape:
    kept = (e for e in tape.equations if not (isinstance(e.op, Check) and e.op.decided))
    return Tape(tape.inputs, tuple(kept), tape.outputs)


class Variant:
    """`call(args, kwargs)` gives the function's result, or MISS if this trace does not hold for the call."""

    def __init__(
        self,
        definition: Definition,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        assume_valid: bool = False,
        conditions: Conditions | None = None,
        compiled: Evaluate | None = None,
    ) -> None:
        """`compiled` runs a long loop whose result Python asks for."""
        self.conditions = conditions = conditions or Conditions(levels=_first_levels(definition))
        self.report, self.compiled = Report(limit := memory_limit()), compiled
        budget = Budget(limit * conditions.share, conditions.levels, self.report)
        trace = Trace(assume_valid, compiled, conditions.runs_loops)
        inputs = Inputs(trace)
        signature = Signature(inputs)
        self.definition = definition
        self._caller = user_source()  # what fad's own functions take for their line. Later calls have others
        with signals.intercepted(_outside_trace), within(budget), trace.running():
            traced_args, traced_kwargs = self._read_arguments(signature, args, kwargs)
            capture = Capture(inputs, (traced_args, traced_kwargs))
            with capture.watching():
                result = definition.function(*traced_args, **traced_kwargs)
                capture.references.close(signature.objects)
                self.captured = capture.finish(result)
            results = Results(signature, self._caller)
            self.result_text = results.build(result)
            effects = results.effects()
            returned = len(results.tracers)
            stored = [results.kept(tracer) for tracer in self.captured.stored]
            self.written = [i for i, item in enumerate(inputs.items) if item.is_written]
            outputs = results.tracers + [inputs.items[i].tracer for i in self.written]
            recorded = trace.finish([tracer.atom for tracer in outputs])[0]
            self.stacks, saved = stacks_of(recorded), saved_bytes(recorded)
            if (needed := saved + self.report.segments) > limit:  # several loops, or lanes, add up
                largest = min(self.report.largest, budget.nbytes)
                if not largest:
                    raise too_much(needed, limit, self.stacks[0].loop)
                raise Retrace(dataclasses.replace(conditions, share=0.9 * largest / needed))
            self._flags = [] if definition.warned is None else concerns_of(recorded)
            if self._flags:
                recorded = with_flags(recorded, self._flags)
            tape = simplify(recorded)

        self.donated = [i for i in signature.donated if i not in self.written]
        arrays = [j for j in range(returned) if outputs[j].kind is Kind.ARRAY]
        aliases = match_donations(tape, self.donated, arrays)
        placed = (
            *(aliases.get(j) for j in range(len(results.tracers))),
            *self.written,
            *[None] * len(self._flags),
        )
        self.job = Job(tape, placed, frozenset(self.written), trace.catches and not conditions.runs_loops)
        if any(stack.whole.type.is_dynamic for stack in self.stacks):
            self.job = dataclasses.replace(self.job, room=limit - saved)
        self.result_kinds = [tracer.kind for tracer in outputs] + [Kind.SCALAR] * len(self._flags)
        values = [item.value for item in inputs.items]
        self.expected = [
            Expected(i.tracer.type, i.tracer.kind, i.tracer.strides is not None) for i in inputs.items
        ]
        self._subclasses = [subclass_of(inputs.subclassed.get(item.var)) for item in inputs.items]
        self.overlaps = overlaps(values, self.written)
        self.argument_count, self.input_names = len(signature.leaves), inputs.names
        self.devices = {i: view_of(leaf).device for i, leaf in inputs.on_gpu.items()}
        hidden = range(self.argument_count, len(values))
        self.first_hidden = tuple(inputs.on_gpu.get(i, values[i]) for i in hidden)
        # Kept until the first call. Rounding may tip a guard, though the trace has seen that it holds.
        self.as_traced = (
            None if assume_valid else (_without_guards(recorded), [trace.values[var] for var in trace.inputs])
        )
        self.volatile = trace.volatile
        self.widened_at = costly_widening(recorded, trace.widenings) if trace.widenings else None
        self.key: Hashable = (tuple(signature.key), config.current.get(), *self.devices.items())
        self.missed_at: Source | None = None  # the line of the guard that failed last
        self.runner: Runner = _not_ready
        self.on_device = False  # its runner then does all that `run_converted` does
        self.call = self._generate(signature, results, capture, effects, stored)
        self.captured = dataclasses.replace(self.captured, stored=())  # tracers hold the call's values
        self.first_objects = tuple(capture.references.objects.values())  # kept until the first call is over
        self._given = [References.to(value) for value in signature.objects]
        self._watched: list[Reference] = []

    def watch(self, on_death: Callable[[Any], None]) -> None:
        """Has `on_death` called when an object that the trace is for goes, if it takes a weak reference."""
        self._watched = [References.to(value, on_death) for value in self.first_objects]

    def let_go(self) -> None:
        """Drops what only the first call needed."""
        self.first_hidden, self.first_objects, self.as_traced = (), (), None
        if self.volatile:
            self.retire()
        if self._watched and gc.isenabled():
            gc.collect(0)  # what is left of the tracing holds the objects, in cycles that are still young

    @property
    def is_obsolete(self) -> bool:
        return any(map(is_abandoned, self._watched))

    @property
    def has_lost_argument(self) -> bool:
        """Then no call can have this signature again."""
        return any(map(is_abandoned, self._given))

    def retire(self) -> None:
        """Breaks its cycles, so that its memory goes at once. Calls that are under way end as usual, or miss."""
        self.call, self.runner = lambda *arguments: MISS, _not_ready

    def _read_arguments(
        self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        text, definition = signature.text, self.definition
        keywords = f"(*kwargs,) != {text.constant(tuple(kwargs))}" if kwargs else "kwargs"
        options = f"{text.constant(config.current.get)}() is not {text.constant(config.current.get())}"
        text.miss_if(f"len(args) != {len(args)} or {keywords} or {options}")
        signature.key += [len(args), tuple(kwargs)]
        names, keyword_names = text.variables(len(args)), text.variables(len(kwargs))
        text.lines.append(f"({listed(names)}) = args")
        text.lines += [f"({listed(keyword_names)}) = kwargs.values()"] if kwargs else []
        static, donated = among(definition.static, args), among(definition.donated, args)
        return (
            [signature.read(names[i], arg, (i,), i in static, i in donated) for i, arg in enumerate(args)],
            {
                key: signature.read(name, value, (key,), False, False)
                for name, (key, value) in zip(keyword_names, kwargs.items(), strict=True)
            },
        )

    def _generate(
        self, signature: Signature, results: Results, capture: Capture, effects: list[str], stored: list[str]
    ) -> Callable[..., Any]:
        text, load, replay = signature.text, self.captured.load, self.captured.replay
        text.constants.update(MISS=MISS, captured=load)
        if load is not None:
            text.lines.append(f"hidden = load({listed(signature.watched)})")
            text.miss_if("hidden is None")
        results.guard_marks()
        results.refuse_shared(capture.containers)
        gone = [
            f"{name}._mark = [{text.constant(spent_here)}({text.constant(self.definition.name)}, True)]"
            for name in signature.donated_nodes
        ]
        run = f"out = run({listed(signature.leaves)}{'*hidden' if load else ''})"
        if_interrupted = ["except BaseException:", *(f"    {line}" for line in gone), "    raise"]
        donated = listed(signature.donated_nodes)
        text.lines += (
            [f"{text.constant(claim)}({donated})", f"try: {run}", *if_interrupted] if gone else [run]
        )
        text.lines += [
            "if type(out) is not tuple:",
            f"    error = {text.constant(self._failure)}(out)",
            f"    if not isinstance(error, {text.constant(FadError)}):",
            *[f"        {text.constant(unclaim)}({donated})"] * bool(gone),
            "        if error is None: return MISS",
            "        raise error",
            *(f"    {line}" for line in gone),
            "    raise error",
            f"({listed([f'r{j}' for j in range(len(self.job.aliases))])}) = out",
            f"result = {self.result_text}",
            *effects,
            *gone,
        ]
        if replay is not None:
            for value in capture.references.objects.values():
                text.constant(value)  # the call then holds it, though another thread may let go
            plain = [
                f"{name}.item()" if t.kind is Kind.NUMBER else name
                for name, t in zip(stored, self.captured.stored, strict=True)
            ]
            text.lines.append(f"{text.constant(replay)}({listed(signature.watched + plain)})")
        for j, concern in enumerate(self._flags, len(self.job.aliases) - len(self._flags)):
            warn = functools.partial(warn_gradient, *concern, self.definition.warned)
            text.lines.append(f"if r{j}: {text.constant(warn)}()")
        text.lines.append("return result")
        return text.function("args, kwargs, run=None, load=captured", capture.references)

    def bind(self, runner: Runner, takes_any_input: bool) -> None:
        """Sets what runs the tape. Unless it `takes_any_input` it checks its inputs, and `call` uses it directly."""
        self.runner = runner
        direct = not (takes_any_input or self.overlaps)
        self.call.__defaults__ = (runner if direct else self.run_converted, self.captured.load)

    def _failure(self, outcome: complex | None) -> FadError | Retrace | None:
        """The error for a run that gave no results, or None if the function has to be traced again."""
        if outcome is None:
            return None
        if outcome.real == OUT_OF_MEMORY:
            error: FadError | Retrace = self._out_of_memory(int(outcome.imag))
        else:
            check = self.job.checks[int(outcome.real)]
            if check.decided:
                self.missed_at = check.source
                return None
            is_caught = self.job.is_retried and not self.volatile
            caught = Retrace(dataclasses.replace(self.conditions, runs_loops=True))
            error = caught if is_caught else Failed(check, outcome.imag).error()
        if isinstance(error, Retrace):
            return error
        advice = error.advice + "\nThe donated arguments may be lost." * bool(self.donated)
        return type(error)(error.what, advice.strip(), None if error.source == self._caller else error.source)

    def _out_of_memory(self, wanted: int) -> OutOfMemoryError | Retrace:
        """`wanted` is what the stacks of unknown length would have grown to, or 0 if something else did not fit."""
        lines = [stack.loop for stack in self.stacks if stack.whole.type.is_dynamic]
        if not (wanted and lines):
            return OutOfMemoryError(
                f"{self.definition.name} needs more working memory than can be had.",
                "fad.explain shows what it stores. A lower fad.options(memory_limit=...) makes its loops save less.",
            )
        if self.report.unbounded and not self.donated:
            return Retrace(dataclasses.replace(self.conditions, levels=self.conditions.levels + 1))
        if self.report.segments and not self.donated:  # lanes or tangents have multiplied them
            return Retrace(dataclasses.replace(self.conditions, share=self.conditions.share / 2))
        error = too_much(wanted + self.report.limit - self.job.room, self.report.limit, lines[0])
        if self.report.unbounded:
            error.advice = (
                "Call it under fad.options(memory_limit=...), which checkpoints a function that donates."
            )
        return error

    def run_converted(self, *leaves: Any, runner: Runner | None = None) -> Any:
        """Runs on inputs of any layout or library: copies what the runner cannot take, and writes updates back."""
        if any(subclass_of(leaf) is not kind for leaf, kind in zip(leaves, self._subclasses, strict=False)):
            return None
        for i, leaf in enumerate(leaves[: self.argument_count]):
            if type(leaf) is not np.ndarray:
                warn_if_recorded(leaf, self.input_names[i])
        if self.on_device:
            return self.runner(*leaves, runner=runner)
        values = []
        for leaf, expected in zip(leaves, self.expected, strict=True):
            try:
                value = as_host(leaf) if tree.is_numeric(leaf) and not is_on_gpu(leaf) else None
            except FadError:
                return None  # the next trace says which argument it is
            if value is None or kind_of(value) is not expected.kind or type_of(value) != expected.type:
                return None
            if expected.is_dense and expected.kind is Kind.ARRAY and not value.flags.c_contiguous:
                return None
            values.append(value)
        if (
            not all(values[i].flags.writeable for i in self.written)
            or overlaps(values, self.written) != self.overlaps
        ):
            return None
        ready = [self._converted(i, values) for i in range(len(values))]
        outcome = (runner or self.runner)(*ready)
        if type(outcome) is tuple:
            for i in self.written:
                if ready[i] is not values[i]:
                    values[i][...] = ready[i]
        return outcome

    def _converted(self, i: int, values: list[Any]) -> Any:
        value, (_, dtype) = values[i], self.expected[i].type
        if not isinstance(value, np.ndarray):
            return dtype.type(value) if isinstance(value, np.generic) else value
        if i in self.job.aliases:
            others = (other for j, other in enumerate(values) if j != i and isinstance(other, np.ndarray))
            if not value.flags.writeable or any(np.may_share_memory(value, other) for other in others):
                return np.array(value, dtype, order="C")
        return np.require(value, dtype, ["C", "A"])


def _not_ready(*inputs: Any) -> None:
    return None

"""`as_numba`: decides whether a trace can stand alone inside njit code, and describes it to the back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import tree
from fad.backends.cpu import interrupts
from fad.backends.failure import NO_MEMORY
from fad.errors import UnsupportedError
from fad.ops.check import Check, Failed
from fad.runtime.runners import Programs
from fad.runtime.tracing import Definition, among, trace_call
from fad.runtime.variant import Variant
from fad.tape import Atom
from fad.trace.lifting import lift
from fad.trace.methods import Opaque
from fad.trace.tracer import Kind
from fad.transforms.control.callback import Callback


class _Interrupted(KeyboardInterrupt, Exception):
    """njit code can raise only subclasses of Exception."""


def _check_stands_alone(variant: Variant, arguments: int) -> None:
    name, tape = variant.definition.name, variant.job.tape
    if variant.volatile:
        what = f"{name} cannot be called from njit code, because {variant.volatile.reason}."
        raise UnsupportedError(what, "Do that outside the function.", variant.volatile.source)
    if variant.written or variant.captured.replay:
        raise UnsupportedError(
            f"{name} cannot be called from njit code, because it updates its arguments or other outside state.",
            "Return the new values instead.",
        )
    for equation in (e for inner in tape.walk() for e in inner.equations if isinstance(e.op, Callback)):
        raise UnsupportedError(
            f"{name} cannot be called from njit code, because it calls {equation.op.label} in Python.",  # type: ignore[attr-defined]
            "Call it from Python.",
            equation.source,
        )
    varying: set[Atom] = set(tape.inputs[:arguments])
    for equation in tape.equations:
        if varying.isdisjoint(equation.inputs):
            continue
        varying.update(equation.outputs)
        if isinstance(equation.op, Check) and equation.op.fault is None:
            raise UnsupportedError(
                f"{name} cannot be called from njit code, because its Python depends on an argument's value.",
                "Decide with np.where, fad.cond or fad.while_loop, and make sizes static.",
                equation.op.source,
            )


def _builtin_error(check: Check) -> tuple[type[Exception], str]:
    """njit code raises constant messages, so the offending value is left out."""
    error = Failed(check, float("nan")).error()
    kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
    return kind, str(error).replace("nan", "?", getattr(error, "what", "").count("nan"))


def as_numba(definition: Definition, args: Sequence[Any], programs: Programs) -> Any:
    from fad.backends.cpu import embed  # numba's front end takes a while to import

    leaves, structure = tree.flatten(tuple(args))
    static = among(definition.static, args)
    paths = {
        k: path
        for k, path in enumerate(structure.paths())
        if tree.is_numeric(leaves[k]) and path[0] not in static
    }
    returned: list[bool] = []

    def flat(*numbers: Any) -> list[Any]:
        given = dict(zip(paths, numbers, strict=True))
        result = definition.function(
            *structure.unflatten(given.get(k, leaf) for k, leaf in enumerate(leaves))
        )
        returned.append(tree.is_numeric(result))
        return [lift(leaf) for leaf in tree.leaves(result) if tree.is_numeric(leaf)]

    variant = Variant(
        trace_call(Definition(flat, definition.name), [leaves[k] for k in paths], {}, assume_valid=True)
    )
    _check_stands_alone(variant, len(paths))
    job = variant.job
    parameters: list[embed.Parameter] = []
    for i, arg in enumerate(args):
        if not isinstance(arg, Opaque):  # a method's self
            name = lambda path: tree.show_argument((len(parameters), *path[1:]))
            pairs = zip(paths.values(), variant.expected, strict=False)
            own = [(name(path), e.type, e.kind is Kind.ARRAY) for path, e in pairs if path[0] == i]
            parameters.append(embed.Parameter(own, not tree.is_numeric(arg), arg))
    hidden = zip(variant.first_hidden, variant.expected[len(paths) :], strict=True)
    fixed = [np.array(value, e.type.dtype, order="C") for value, e in hidden]
    fixed += [constant.data for constant in job.tape.data_constants()]
    results = [
        (x.type, kind is Kind.ARRAY) for x, kind in zip(job.tape.outputs, variant.result_kinds, strict=True)
    ]
    errors = {n + 1: _builtin_error(check) for n, check in enumerate(job.checks) if check.fault}
    errors[NO_MEMORY] = MemoryError, f"{definition.name} needs more working memory than can be had"
    errors[interrupts.INTERRUPTED] = _Interrupted, ""
    return embed.as_numba(programs.program(job), parameters, fixed, results, not returned[0], errors)

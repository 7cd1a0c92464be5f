"""`debug_nans`: interprets a tape, and follows a NaN in a result back to the line that made it.

A NaN that is discarded, as by `np.where`, is no error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.config import assigned
from fad.errors import NanError
from fad.ops.annotations import Annotation
from fad.tape import Atom, Equation, Tape, interpreter
from fad.tape.dtypes import dtype_kind


@dataclass(frozen=True)
class Watch(Annotation):
    """Makes a value count as a result. A loss does, even where only its gradient is returned."""

    def lower(self, lowering: Any, *inputs: Any) -> Sequence[Any]:
        return ()


@dataclass(frozen=True)
class _Origin:
    equation: Equation
    was_given: bool  # the equation only read it from an input or a constant


def _has_nan(value: Any) -> bool:
    return dtype_kind(value.dtype) in "fc" and bool(np.isnan(value).any())


def _error(origin: _Origin | None) -> NanError:
    if origin is None:
        return NanError("an input that holds NaN is returned as it is.")
    name, source = origin.equation.op.name, origin.equation.source
    if origin.was_given:
        return NanError(
            "a NaN reaches the result. It comes from an input or a constant, which is first used at",
            "",
            source,
        )
    return NanError(
        f"a NaN reaches the result. It first appears in `{name}`, while computing this line or its derivative:",
        "Keep the operands inside the function's domain, or discard the value with np.where.",
        source,
    )


class _Follower:
    def __init__(self) -> None:
        self.escaped: list[_Origin | None] = []  # for each NaN output of the tapes that ran last

    def __call__(self, tape: Tape, inputs: Sequence[Any]) -> list[np.ndarray]:
        values = interpreter.Values(zip(tape.inputs, map(np.asarray, inputs), strict=True))
        origins: dict[Atom, _Origin] = {}
        earlier = self.escaped
        for equation in tape.equations:
            self.escaped = []
            values.step(equation)
            if isinstance(equation.op, Watch) and _has_nan(values[equation.inputs[0]]):
                raise _error(origins.get(equation.inputs[0]))
            tainted = [var for var in equation.outputs if _has_nan(values[var])]
            if tainted:
                inside = [origin for origin in self.escaped if origin]
                sources = [atom for atom in equation.inputs if _has_nan(values[atom])]
                known = (
                    [o for o in inside if not o.was_given]
                    + [origins[a] for a in sources if a in origins]
                    + inside
                )
                origins.update(
                    dict.fromkeys(tainted, known[0] if known else _Origin(equation, bool(sources)))
                )
        earlier += [origins.get(atom) for atom in tape.outputs if _has_nan(values[atom])]
        self.escaped = earlier
        return [values[atom] for atom in tape.outputs]


def run(tape: Tape, inputs: Sequence[Any]) -> list[np.ndarray]:
    follower = _Follower()
    with assigned(interpreter.stand_in, follower), np.errstate(all="ignore"):
        outputs = follower(tape, inputs)
    if follower.escaped:
        raise _error(follower.escaped[0])
    return outputs

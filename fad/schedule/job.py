"""What a back end is asked to compile: a tape, and which of its results live in its inputs' memory."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fad.ops.check import Check
from fad.tape import Atom, Tape
from fad.tape.caching import cached_property
from fad.tape.printer import show


@dataclass(frozen=True)
class Job:
    tape: Tape
    aliases: tuple[int | None, ...]  # for each result, the input that it overwrites
    updated: frozenset[int] = (
        frozenset()
    )  # the aliased inputs that were not donated, which a failure must leave alone
    # It is run again after a loop fails, so all loops must precede the writes to donated inputs too.
    is_retried: bool = False
    room: int = 2**62  # bytes, for the stacks of loops of unknown length

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(
            f"{self.aliases} {sorted(self.updated)} {self.is_retried} {self.room}\n{show(self.tape)}".encode()
        ).hexdigest()

    @cached_property
    def checks(self) -> list[Check]:
        """A program reports a failed check by its position here."""
        return [e.op for tape in self.tape.walk() for e in tape.equations if isinstance(e.op, Check)]


def match_donations(tape: Tape, donated: Collection[int], results: Sequence[int]) -> dict[int, int]:
    """Gives some of `results` the memory of a donated input of the same type.

    Any such pairing is right. It saves a copy if the result is an update of that very input, so each
    result first asks for the input that it descends from in the fewest steps.
    """
    nearest: dict[Atom, tuple[int, int]] = {tape.inputs[i]: (0, i) for i in donated}
    for equation in tape.equations if donated else ():
        known = [(nearest[atom], atom.type) for atom in equation.inputs if atom in nearest]
        for var in equation.outputs:
            fitting = [(type != var.type, *origin) for origin, type in known if type.size == var.size]
            if fitting:
                _, steps, source = min(fitting)
                nearest[var] = steps + 1, source
    free, aliases = sorted(donated), {}
    wishes = sorted((*nearest[tape.outputs[j]], j) for j in results if tape.outputs[j] in nearest)
    for j, choices in [(j, [i]) for _, i, j in wishes] + [(j, free) for j in results]:
        alias = next((i for i in choices if i in free and tape.inputs[i].type == tape.outputs[j].type), None)
        if alias is not None and j not in aliases:
            aliases[j] = alias
            free.remove(alias)
    return aliases

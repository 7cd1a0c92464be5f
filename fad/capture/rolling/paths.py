"""Where control may be in a function, and what its variables hold."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fad.capture.bytecode.blocks import Block, live_at
from fad.capture.state.kinds import MISSING
from fad.tape import Atom, constant

TRUE: Atom = constant(True)
FALSE: Atom = constant(False)

Slot = Any  # a variable's name, (block, k) for the k-th entry of the stack at a block, or a Place


@dataclass
class Paths:
    """Exactly one of the flags is true when the program runs. Its block is the next."""

    flags: dict[Block, Atom]
    values: dict[Slot, Any]

    @staticmethod
    def at(block: Block, values: dict[Slot, Any]) -> Paths:
        return Paths({block: TRUE}, values)

    def among(self, blocks: Iterable[Block]) -> Paths:
        """These paths, given that one of them is taken."""
        flags = {block: self.flags[block] for block in blocks}
        return Paths(dict.fromkeys(flags, TRUE) if len(flags) == 1 else flags, dict(self.values))

    def others(self, block: Block) -> Paths:
        return self.among(other for other in self.flags if other is not block)

    def live(self) -> dict[Slot, Any]:
        return {slot: self.values.get(slot, MISSING) for slot in slots_at(self.flags)}

    def stack(self, block: Block) -> list[Any]:
        return [self.values.get((block, k)) for k in range(len(block.stack or ()))]

    def put_stack(self, block: Block, stack: Iterable[Any]) -> None:
        self.values.update(
            ((block, k), value) for k, value in zip(range(len(block.stack or ())), stack, strict=False)
        )


def slots_at(blocks: Iterable[Block]) -> list[Slot]:
    """In a fixed order, so that equal traces give equal programs."""
    blocks = sorted(blocks, key=lambda block: block.order)
    return [
        *sorted(live_at(blocks)),
        *((block, k) for block in blocks for k in range(len(block.stack or ()))),
    ]


def both(a: Atom, b: Atom) -> Atom:
    return b if a.fill is True or b.fill is False else a if b.fill is True or a.fill is False else a & b


def either(a: Atom, b: Atom) -> Atom:
    return b if a.fill is False or b.fill is True else a if b.fill is False or a.fill is True else a | b


def possible(flags: dict[Block, Atom]) -> dict[Block, Atom]:
    kept = {block: flag for block, flag in flags.items() if flag.fill is not False}
    sure = [block for block, flag in kept.items() if flag.fill is True or len(kept) == 1]
    return {sure[0]: TRUE} if sure else kept

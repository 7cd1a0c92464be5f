"""A function's instructions as basic blocks, with its loops, the layout of its stack and its live variables."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bytecode import Instr, Label, TryBegin, TryEnd

from fad.errors import Source

LOAD = "LOAD_FAST_CHECK" if sys.version_info >= (3, 12) else "LOAD_FAST"


@dataclass(eq=False)
class Block:
    """A test of a truth value, and the FOR_ITER of a loop, each make a block of their own."""

    label: Label = field(default_factory=Label)
    items: list[Any] = field(default_factory=list)
    code: list[Instr] = field(default_factory=list)  # the items that are instructions
    following: Block | None = None  # where it falls through to
    target: Block | None = None  # where it jumps to
    handlers: list[Block] = field(default_factory=list)
    stack: tuple[bool, ...] | None = None  # which entries are NULL. None if only an exception leads here
    order: int = -1  # every edge but those that repeat a loop leads to a greater one
    live: frozenset[str] = frozenset()
    loop: Loop | None = None  # the one that starts here
    is_doomed: bool = False  # every path from here raises
    source: Source | None = None

    @property
    def successors(self) -> list[Block]:
        return [block for block in (self.following, self.target) if block]

    @property
    def is_test(self) -> bool:
        return bool(self.code) and is_test(self.code[0])

    @property
    def outcomes(self) -> tuple[Block, Block]:
        """Where a test leads if it holds, and where if not."""
        assert self.target and self.following
        jumps_if_true = self.code[0].name.endswith("TRUE")
        return (self.target, self.following) if jumps_if_true else (self.following, self.target)

    @property
    def is_under_except(self) -> bool:
        """Whether an `except` clause, rather than a `with` or a `finally`, is the first to get one of its errors."""
        openings = ([x.name for x in handler.code] for handler in self.handlers)
        return any(
            "CHECK_EXC_MATCH" in names or names[:2] == ["PUSH_EXC_INFO", "POP_TOP"] for names in openings
        )

    @property
    def enters_while(self) -> bool:
        """Whether this is the copy of a `while` loop's test that Python puts in front of the loop."""
        loop = self.following and self.following.loop
        return bool(loop and not loop.is_for and self not in loop.blocks)


@dataclass(eq=False)
class Loop:
    header: Block
    blocks: set[Block]

    @property
    def is_for(self) -> bool:
        return bool(self.header.code) and self.header.code[0].name == "FOR_ITER"

    @property
    def iterator(self) -> int:
        """Its place on the stack. From Python 3.15 an empty entry lies above it."""
        assert self.header.stack
        return len(self.header.stack) - 1 - self.header.stack[-1]

    @property
    def may_break(self) -> bool:
        others = self.blocks - {self.header} if self.is_for else self.blocks
        return any(not (x in self.blocks or x.is_doomed) for block in others for x in block.successors)


def is_test(instruction: Instr) -> bool:
    return instruction.name.startswith("POP_JUMP") and instruction.name.endswith(("TRUE", "FALSE"))


def split(items: Sequence[Any]) -> list[Block]:
    """The blocks, in the order of their code."""
    blocks, labelled = [Block()], {}
    covering: list[tuple[Block, Label]] = []
    handler: Label | None = None
    is_over = False
    for item in items:
        stands_alone = isinstance(item, Instr) and (is_test(item) or item.name == "FOR_ITER")
        if not isinstance(item, TryEnd) and (
            is_over or ((stands_alone or isinstance(item, Label)) and blocks[-1].code)
        ):
            blocks.append(Block())
            is_over = False
        block = blocks[-1]
        if isinstance(item, Label):
            labelled[item] = block
            continue
        block.items.append(item)
        if isinstance(item, Instr):
            block.code.append(item)
            covering += [(block, handler)] if handler else []
            is_over = item.has_jump() or item.is_final()
        else:
            handler = item.target if isinstance(item, TryBegin) else None  # type: ignore[assignment]
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        last = block.code[-1] if block.code else None
        block.following = None if last and last.is_final() else following
        if last and last.has_jump():
            block.target = labelled[last.arg]  # type: ignore[index]
            last.arg = block.target.label
        for item in block.items:
            if isinstance(item, TryBegin):
                item.target = labelled[item.target].label  # type: ignore[index]
    for block, label in dict.fromkeys(covering):
        block.handlers.append(labelled[label])
    return blocks


def _stack_after(stack: list[bool], instruction: Instr, jumps: bool) -> None:
    name, effect = instruction.name, instruction.stack_effect(jumps)
    if name == "SWAP":
        depth: Any = instruction.arg
        stack[-1], stack[-depth] = stack[-depth], stack[-1]
    elif effect > 0:
        stack += [name in ("PUSH_NULL", "GET_ITER")] * effect
    elif effect < 0:
        del stack[effect:]
        if name.startswith("CALL"):
            stack[-1] = False


def lay_out_stacks(entry: Block) -> None:
    entry.stack, pending = (), [entry]
    while pending:
        block = pending.pop()
        for successor, jumps in ((block.following, False), (block.target, True)):
            if successor and successor.stack is None:
                stack = list(block.stack or ())
                for instruction in block.code:
                    _stack_after(stack, instruction, jumps and instruction.has_jump())
                successor.stack = tuple(stack)
                pending.append(successor)


def mark_doomed(blocks: Sequence[Block]) -> None:
    for block in reversed(blocks):
        if block.successors:
            block.is_doomed = all(successor.is_doomed for successor in block.successors)
        else:
            block.is_doomed = bool(block.code) and block.code[-1].name == "RAISE_VARARGS"


def find_loops(entry: Block) -> bool:
    """Orders the blocks, as in the source where it is free, and says whether every loop has one way in."""
    edges = lambda block: sorted([*block.handlers, *block.successors[::-1]], key=lambda x: x.is_doomed)
    finished: list[Block] = []
    sources: dict[Block, list[Block]] = {entry: []}
    path = [(entry, iter(edges(entry)))]
    while path:
        block, rest = path[-1]
        if (successor := next(rest, None)) is None:
            finished.append(path.pop()[0])
            continue
        if successor not in sources:
            path.append((successor, iter(edges(successor))))
        sources.setdefault(successor, []).append(block)
    for order, block in enumerate(reversed(finished)):
        block.order = order
    for header in finished:
        pending = [block for block in sources[header] if block.order >= header.order]
        header.loop = Loop(header, {header}) if pending else None
        while header.loop and pending:
            if (block := pending.pop()).order < header.order:
                return False
            if block not in header.loop.blocks:
                header.loop.blocks.add(block)
                pending += sources[block]
        if header.loop and header.stack is None and any(x.stack is not None for x in header.loop.blocks):
            return False
    return True


def find_live(blocks: Sequence[Block], counts: Callable[[Instr], bool] = lambda _: True) -> None:
    """A variable is live where a later load that `counts` may see its present value."""
    summaries = []
    for block in reversed(blocks):
        read: set[Any] = set()
        written: set[Any] = set()
        for instruction in block.code:
            if instruction.name == LOAD and instruction.arg not in written and counts(instruction):
                read.add(instruction.arg)
            elif instruction.name == "STORE_FAST":
                written.add(instruction.arg)
        block.live = frozenset(read)
        summaries.append((block, written))
    has_grown = True
    while has_grown:
        has_grown = False
        for block, written in summaries:
            live = block.live | (live_at(block.successors) - written) | live_at(block.handlers)
            has_grown, block.live = has_grown or live != block.live, live


def live_at(blocks: Iterable[Block]) -> frozenset[str]:
    return frozenset().union(*(block.live for block in blocks))

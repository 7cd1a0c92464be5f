"""Turns hooked code into a function that runs any one of its blocks, and hands back the frame.

Python itself still runs each instruction, so fad needs to know little of what they do. The function takes the
bits of a block's number, the variables and the stack. It returns the next block, the variables and the stack.
Every variable is an ordinary local: a cell is held as an object, and one without a value holds MISSING.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from bytecode import Bytecode, Compare, FreeVar, Instr, Label, TryBegin, TryEnd

from fad.capture.bytecode import blocks
from fad.capture.bytecode.blocks import LOAD, Block
from fad.capture.bytecode.rewrite import Entry, Site, loaded, marked, through
from fad.capture.state.kinds import MISSING
from fad.errors import Source

_VERSION = sys.version_info[:2]
_FORWARD = "POP_JUMP_FORWARD_IF_" if _VERSION < (3, 12) else "POP_JUMP_IF_"
_DROPPED = ("COPY_FREE_VARS", "NOP", "NOT_TAKEN", "RESUME")

# A generator expression becomes a function that folds its items into TOTAL, by the function in FOLD.
FOLD, TOTAL = ".fold", ".total"


@dataclass(frozen=True)
class Resumable:
    code: CodeType
    entry: Block
    end: Block  # its stack holds the function's result
    variables: tuple[str, ...]
    initial: dict[str, Any]
    selectors: dict[Block, tuple[bool, ...]]  # the first arguments, for each block that can be run
    depth: int  # how many arguments are for the stack
    catches: bool  # it has a `try` or a `with`


def free(name: str) -> str:
    """The variable that holds a free variable's cell. From Python 3.12, a local may have the same name."""
    return f"{name}^"


def _variable(arg: Any) -> str:
    return free(arg.name) if isinstance(arg, FreeVar) else str(getattr(arg, "name", arg))


def _hook(name: str, count: int, key: Any = None) -> list[Instr]:
    return through(Site(name, key), count)


def _store(name: str, value: Any) -> list[Instr]:
    return [loaded(value), Instr("STORE_FAST", name)]


class _Plain:
    """Replaces the instructions that differ between versions, or that would hide something from the driver."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.unchecked: set[int] = set()  # the ids of loads that may find no value
        self.deleted: set[int] = set()  # likewise of the stores that take a value away
        self.doubtful: set[str] = set()  # variables that may have no value when they are read

    def items(self) -> Iterator[Any]:
        given, copies = self.entry.items, {}
        code = [item for item in given if isinstance(item, Instr)]
        position = 0
        for item in given:
            if isinstance(item, TryBegin):
                copies[item] = TryBegin(item.target, item.push_lasti, self.entry.depths[item])
                yield copies[item]
            elif isinstance(item, Instr):
                position += 1
                for new in self._replaced(item, code[position : position + 4]):
                    if isinstance(new, Instr):
                        new.location = item.location
                    yield new
            else:
                yield TryEnd(copies[item.entry]) if isinstance(item, TryEnd) else item

    def _peek(self, name: str) -> Instr:
        self.unchecked.add(id(load := Instr(LOAD, name)))
        return load

    def _replaced(self, item: Instr, following: Sequence[Instr]) -> list[Any]:
        name: str = item.name
        arg: Any = item.arg
        is_tested = bool(following) and (blocks.is_test(following[0]) or following[0].name == "UNARY_NOT")
        truth = [] if is_tested else _hook("truth", 1)
        if name in _DROPPED:
            return []
        if name in ("LOAD_FAST_CHECK", "DELETE_FAST"):
            self.doubtful.add(_variable(arg))
        match name:
            case "LOAD_FAST_AND_CLEAR":
                return [self._peek(_variable(arg)), *_store(_variable(arg), MISSING)]
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_BORROW" | "LOAD_CLOSURE":
                return [Instr(LOAD, _variable(arg))]
            case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
                return [Instr(LOAD, _variable(x)) for x in arg]
            case "STORE_FAST":
                return [Instr(name, _variable(arg))]
            case "STORE_FAST_LOAD_FAST":
                return [Instr("STORE_FAST", _variable(arg[0])), Instr(LOAD, _variable(arg[1]))]
            case "STORE_FAST_STORE_FAST":
                return [Instr("STORE_FAST", _variable(x)) for x in arg]
            case "DELETE_FAST":
                removal = _store(_variable(arg), MISSING)
                self.deleted.add(id(removal[-1]))
                return [Instr(LOAD, _variable(arg)), Instr("POP_TOP"), *removal]
            case "MAKE_CELL":
                return [self._peek(arg.name), *_hook("make_cell", 1), Instr("STORE_FAST", arg.name)]
            case "LOAD_DEREF":
                return [Instr(LOAD, _variable(arg)), *_hook("read_cell", 1, arg)]
            case "STORE_DEREF" | "DELETE_DEREF":
                written = _hook("write_cell", 1 + (name == "STORE_DEREF"), arg)
                return [Instr(LOAD, _variable(arg)), *written, Instr("POP_TOP")]
            case "RETURN_CONST":
                return [loaded(arg), *self._replaced(Instr("RETURN_VALUE"), ())]
            case "RETURN_GENERATOR":
                return [loaded(None)]
            case "RETURN_VALUE" if self.entry.is_generator:
                return [Instr("POP_TOP"), Instr(LOAD, TOTAL), Instr("RETURN_VALUE")]
            case "YIELD_VALUE":
                return self._folded()
            case "TO_BOOL":
                return truth
            case "COMPARE_OP" if arg.name.endswith("_CAST"):
                return [Instr(name, Compare[arg.name.removesuffix("_CAST")]), *truth]
            case "CONTAINS_OP":
                return _hook("contains", 2, bool(arg))
            case "UNARY_NOT":
                return _hook("negated", 1)
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                return [Instr("COPY", 1), Instr(_FORWARD + name.split("_")[2], arg), Instr("POP_TOP")]
            case "GET_ITER":  # Python 3.15 would keep an index beside a list
                return [*_hook("iterator", 1), item.copy()]
            case "BUILD_LIST" if arg == 0:
                return [item.copy(), *_hook("new_list", 1)]
            case "LIST_APPEND":
                return [Instr("COPY", arg + 1), *_hook("collect", 2), Instr("POP_TOP")]
            case "SET_ADD":
                return [Instr("COPY", arg + 1), *_hook("collect_member", 2), Instr("POP_TOP")]
            case "MAP_ADD":
                return [Instr("COPY", arg + 2), *_hook("collect_entry", 3), Instr("POP_TOP")]
            case "BEFORE_WITH" | "COPY" if name != "COPY" or following[0].name == "LOAD_SPECIAL":
                return [*_hook("managed", 1), item.copy()]
        if name == "LOAD_CONST" and _loads_super(arg) and "__class__" in self.entry.code.co_freevars:
            # The frame no longer shows `super()` its class and instance. The stack has the hook's empty operands.
            first = (*self.entry.arguments, "")[0]
            site = Site("explicit_super", first in self.entry.code.co_cellvars)
            owners = [Instr(LOAD, free("__class__")), self._peek(first), Instr("BUILD_TUPLE", 2)]
            return [Instr("POP_TOP"), *owners, loaded(site)]
        return [item.copy()]

    @staticmethod
    def _folded() -> list[Any]:
        """`any` and `all` stop early."""
        more = Label()
        fold = [Instr(LOAD, TOTAL), Instr(LOAD, FOLD), *_hook("fold", 3), Instr("STORE_FAST", TOTAL)]
        test = [
            Instr(LOAD, TOTAL),
            Instr(LOAD, FOLD),
            *_hook("is_settled", 2),
            Instr(_FORWARD + "FALSE", more),
        ]
        return [*fold, *test, Instr(LOAD, TOTAL), Instr("RETURN_VALUE"), more, loaded(None)]

    def track(self, block: Block) -> None:
        """Gives each doubtful variable a flag that says whether it has a value. The flag may come to be traced."""
        items = []
        for item in block.items:
            new = [item]
            if isinstance(item, Instr) and item.name in (LOAD, "STORE_FAST") and item.arg in self.doubtful:
                if item.name == "STORE_FAST":
                    new += _store(f"{item.arg}?", id(item) not in self.deleted)
                elif id(item) not in self.unchecked:
                    new += [Instr(LOAD, f"{item.arg}?"), *_hook("bound", 2, item.arg)]
                for instruction in new:
                    instruction.location = item.location
            items += new
        block.items, block.code = items, [item for item in items if isinstance(item, Instr)]


def _loads_super(site: Any) -> bool:
    return isinstance(site, Site) and site.name == "super" and site.hook.__name__ == "load_global"


def _slot(k: int) -> str:
    return f".stack{k}"


def _leaving(block: Block, out: Label) -> list[Instr]:
    """Empties the stack into variables, and returns to the driver."""
    stack = block.stack or ()
    stores = [Instr("STORE_FAST", ".null" if stack[k] else _slot(k)) for k in reversed(range(len(stack)))]
    return [*stores, loaded(block), Instr("JUMP_FORWARD", out)]


def _dispatch(
    starts: Sequence[tuple[Block, Label]], selectors: dict[Block, Any], bits: tuple[bool, ...] = ()
) -> list[Any]:
    """A binary search for the block to run, which then refills its stack."""
    if len(starts) > 1:
        upper, half = Label(), len(starts) // 2
        test = [Instr(LOAD, f".bit{len(bits)}"), Instr(_FORWARD + "TRUE", upper)]
        low, high = (
            _dispatch(starts[:half], selectors, (*bits, False)),
            _dispatch(starts[half:], selectors, (*bits, True)),
        )
        return [*test, *low, upper, *high]
    ((block, label),) = starts
    selectors[block] = bits
    loads = [
        Instr("PUSH_NULL") if is_null else Instr(LOAD, _slot(k))
        for k, is_null in enumerate(block.stack or ())
    ]
    return [*loads, Instr("JUMP_FORWARD", label)]


def _after_exhaustion(block: Block) -> list[Instr]:
    """From Python 3.12, a FOR_ITER that ends skips the instructions at its target, and never pushes what they pop."""
    if not block.code or block.code[0].name != "END_FOR":
        return []
    skipped = [Instr("END_FOR"), Instr("POP_TOP")][: 1 + (_VERSION == (3, 13))]
    return skipped + [loaded(None) for _ in range(1 + (_VERSION < (3, 14)))]


def _body(block: Block, start: Label, out: Label, end: Block) -> list[Any]:
    stops = block.stack is not None
    items: list[Any] = [
        block.label,
        *(_after_exhaustion(block) + _leaving(block, out) if stops else ()),
        start,
    ]
    for item in block.items:
        if not isinstance(item, Instr):
            items.append(item)
            continue
        new = [item]
        if item.name == "RETURN_VALUE":
            new = _leaving(end, out)
            if block.stack and len(block.code) == 2 and block.code[0].arg == TOTAL:  # a fold that stops early
                new[1:1] = [Instr("STORE_FAST", ".null") for _ in block.stack]
        elif blocks.is_test(item) and _VERSION >= (3, 13):
            new = [Instr("TO_BOOL"), item]
        for instruction in new:
            instruction.location = item.location
        items += new
    return items


def resumable(entry: Entry) -> Resumable | None:
    """None if a loop has several ways in."""
    plain, code = _Plain(entry), entry.code
    graph = blocks.split([Instr("NOP"), Label(), *plain.items()])
    first, end = graph[0], Block(stack=(False,), order=len(graph))
    blocks.lay_out_stacks(first)
    blocks.mark_doomed(graph)
    if not blocks.find_loops(first):
        return None
    blocks.find_live(graph, lambda load: id(load) not in plain.unchecked)
    given = {*entry.arguments, *map(free, code.co_freevars), FOLD, TOTAL}
    plain.doubtful |= first.live - given
    line = code.co_firstlineno
    for block in graph:
        plain.track(block)
        line = next((x.lineno for x in block.code if isinstance(x.lineno, int)), line)
        block.source = Source(code.co_filename, line, code.co_name)
    blocks.find_live(graph)

    named = (x.arg for block in graph for x in block.code if x.name in (LOAD, "STORE_FAST"))
    variables: tuple[Any, ...] = tuple(dict.fromkeys([*entry.arguments, *named]))
    initial = dict.fromkeys(variables, MISSING) | {f"{name}?": name in given for name in plain.doubtful}
    depth = max(len(block.stack or ()) for block in (*graph, end))
    starts, out = {block: Label() for block in graph}, Label()
    selectors: dict[Block, tuple[bool, ...]] = {}
    search = _dispatch([pair for pair in starts.items() if pair[0].stack is not None], selectors)
    width = max(map(len, selectors.values()))
    held = [*variables, *map(_slot, range(depth))]

    program = Bytecode([Instr("RESUME", 0), *search])
    for block in graph:
        program += _body(block, starts[block], out, end)
    program += [
        out,
        *(Instr(LOAD, name) for name in held),
        Instr("BUILD_TUPLE", len(held) + 1),
        Instr("RETURN_VALUE"),
    ]
    program.argnames = [*(f".bit{k}" for k in range(width)), *held]
    program.argcount, program.first_lineno = len(program.argnames), code.co_firstlineno
    program.name, program.qualname, program.filename = code.co_name, code.co_qualname, code.co_filename
    program.flags = inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS  # type: ignore[assignment]
    room = max(code.co_stacksize + 12, len(held) + 2)
    built = marked(program.to_code(stacksize=room, compute_exception_stack_depths=False))
    selectors = {block: bits + (False,) * (width - len(bits)) for block, bits in selectors.items()}
    catches = any(x.name == "PUSH_EXC_INFO" for block in graph for x in block.code)
    return Resumable(built, first, end, variables, initial, selectors, depth, catches)

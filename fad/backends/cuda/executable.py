"""A program loaded on a device, and the host's part in running it: launches, loops, branches and graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fad.backends.cuda import codegen
from fad.backends.cuda.codegen import DETAIL, MAIL, SCRATCH, STATUS, Frame
from fad.backends.cuda.device import Allocation, Cache, Device
from fad.backends.failure import NO_MEMORY, Failure
from fad.loops.exprs import Buffer
from fad.loops.index import Axis, Index
from fad.loops.statements import Block, If, Loop, Program, Region, Reserve, Statement, walk, with_blocks
from fad.schedule.gpu.statements import Kernel, LibraryCall, Polled, Settle

_GRAPH_LAUNCHES = range(2, 20_000)  # more take too long to instantiate
_MOST_GRAPHS = 8  # for one run of launches
_MOST_UNPOLLED = 16  # steps


@dataclass(frozen=True, eq=False)
class _Graphed(Statement):
    """Launches that are the same on every call, but for the addresses that libraries are given."""

    body: Block
    parts: Block  # the same, in smaller graphs that still serve when an input such as the batch moves
    operands: tuple[Buffer, ...]  # of libraries
    graphs: dict[tuple[int, ...], Callable[[], None] | None] = field(default_factory=dict)  # None: seen once


def _launch_count(statement: Statement) -> int | None:
    """None unless it is known in advance, and a graph can hold them all."""
    if isinstance(statement, Kernel) or (isinstance(statement, LibraryCall) and statement.may_be_captured):
        return 1
    if isinstance(statement, Loop) and statement.limit is None and statement.test is None:
        counts = [_launch_count(inner) for inner in statement.body]
        return None if None in counts else statement.axis.extent * sum(filter(None, counts))
    return None


def _operands(block: Block) -> set[Buffer]:
    return {buffer for s in walk(block) if isinstance(s, LibraryCall) for buffer in s.touched}


def _with_graphs(block: Block, given: frozenset[Buffer], left_out: frozenset[Buffer] = frozenset()) -> Block:
    """`given` are the arguments that the program only reads. No graph holds a library call on those `left_out`."""

    def is_fixed(statement: Statement) -> bool:
        launches = _launch_count(statement)
        return (
            launches is not None
            and launches < _GRAPH_LAUNCHES.stop
            and not left_out & _operands((statement,))
        )

    result: list[Statement] = []
    for fixed, group in itertools.groupby(block, is_fixed):
        run = tuple(group)
        if fixed and sum(_launch_count(s) or 0 for s in run) >= _GRAPH_LAUNCHES.start:
            parts = _with_graphs(run, given, given) if given & _operands(run) else run
            result.append(_Graphed(run, parts, tuple(_operands(run))))
            continue
        for s in run:
            result.append(
                with_blocks(s, [_with_graphs(b, given) for b in s.blocks]) if isinstance(s, If) else s
            )
    return tuple(result)


class Executable:
    """Use it inside `with device.active()`."""

    def __init__(self, device: Device, program: Program, cache: Cache) -> None:
        self.device, self.program, self.layout = device, program, Frame.of(program)
        entries, fillers = codegen.entries(program), self.layout.fillers
        launchers = device.load(
            codegen.generate(program, entries), [*{entry.name for entry in entries}, *fillers], cache
        )
        self._launchers = {entry.kernel: (launchers[entry.name], entry.places) for entry in entries}
        self._fillers = [(launchers[name], slots) for name, slots in fillers.items()]
        self._callers = {s: device.prepare(s) for s in walk(program.body) if isinstance(s, LibraryCall)}
        given = frozenset(program.arguments).difference(*(statement.written for statement in program.body))
        self._body = _with_graphs(program.body, given)
        # Calls follow each other on one stream, so they can all use the same frame.
        self._frame = device.allocate(8 * self.layout.size)
        self._words = [0] * self.layout.size
        self._sent: list[int] = []  # what the frame holds, if its status is 0
        self._growing: dict[Buffer, Allocation] = {}
        self._uncapturable: set[_Graphed] = set()

    def run(self, arguments: Sequence[int | np.ndarray]) -> None:
        """Each argument is an address or, if the program only reads it, an array of one element on the host."""
        layout, words, frame = self.layout, self._words, self._frame.address
        for buffer, argument in zip(self.program.arguments, [*arguments, frame + 8 * MAIL], strict=True):
            if not isinstance(argument, int):
                words[layout.values[buffer]] = int.from_bytes(argument.tobytes(), "little", signed=True)
                argument = frame + 8 * layout.values[buffer]
            words[layout.addresses[buffer]] = argument
        scratch = self.device.allocate(self.program.scratch_bytes)
        words[SCRATCH] = scratch.address
        try:
            self._send()
            self._run(self._body, {})
        except BaseException:
            self._sent = []
            raise
        finally:
            self._growing.clear()
            del scratch  # a traceback would keep it from the pool

    def _send(self) -> None:
        if self._words != self._sent:
            for launch, slots in self._fillers:
                launch(1, 1, [self._frame.address, *self._words[slots.start : slots.stop]])
            self._sent = list(self._words)

    def _fetch(self) -> int:
        """Waits for the device, and gives the number in the mailbox unless a check has failed."""
        head = np.empty(SCRATCH, np.int64)
        self.device.download(head, self._frame.address)
        if head[STATUS]:
            raise Failure(int(head[STATUS]) - 1, float(head.view(np.float64)[DETAIL]))
        return int(head[MAIL])

    def _value(self, index: Index, steps: Mapping[Axis, int]) -> int:
        return index.substitute(
            {axis: Index(n) for axis, n in steps.items()}, lambda _: Index(self._fetch())
        ).offset

    def _address(self, buffer: Buffer) -> int:
        slot = self.layout.addresses.get(buffer)
        return self._words[SCRATCH] + self.program.offsets[buffer] if slot is None else self._words[slot]

    def _start(self, region: Region, steps: Mapping[Axis, int]) -> int:
        return self._address(region.buffer) + self._value(region.start, steps) * region.buffer.dtype.itemsize

    def _run(self, block: Block, steps: Mapping[Axis, int]) -> None:
        for statement in block:
            match statement:
                case Kernel():
                    launch, places = self._launchers[statement]
                    words = [self._frame.address, *steps.values(), *places]
                    launch(statement.block.extent, statement.thread.extent, words)
                case _Graphed():
                    self._replay(statement)
                case LibraryCall(inputs, outputs):
                    self._callers[statement]([self._start(region, steps) for region in inputs + outputs])
                case Settle():
                    self._fetch()
                case If(_, yes, no):
                    self._run(yes if self._fetch() else no, steps)
                case Loop():
                    self._repeat(statement, steps)
                case Reserve(buffer, size):
                    self._grow(buffer, self._value(size, steps) * buffer.dtype.itemsize)
                case _:
                    raise TypeError(statement)

    def _repeat(self, loop: Loop, steps: Mapping[Axis, int]) -> None:
        count, next_poll = loop.axis.extent, 0
        if loop.limit is not None:
            count = min(count, self._value(loop.limit, steps))
        for step in range(count):
            if loop.test is not None and step == next_poll:
                if not self._fetch():
                    break
                next_poll += min(step + 1, _MOST_UNPOLLED) if isinstance(loop, Polled) else 1
            self._run(loop.body, {**steps, loop.axis: step})

    def _grow(self, buffer: Buffer, nbytes: int) -> None:
        old = self._growing.get(buffer)
        if old is not None and nbytes <= old.nbytes:
            return
        self._fetch()  # sending the frame clears its status
        wanted = nbytes + sum(block.nbytes for other, block in self._growing.items() if other is not buffer)
        if wanted > self.program.room:
            raise Failure(NO_MEMORY, wanted)
        spare = min(old.nbytes if old else 0, (self.program.room - wanted) // 8)
        new = self._growing[buffer] = self.device.allocate(max(nbytes, (old.nbytes if old else 0) + spare))
        if old is not None:
            self.device.copy(new.address, old.address, old.nbytes)
        self._words[self.layout.addresses[buffer]] = new.address
        self._send()

    def _replay(self, run: _Graphed) -> None:
        """Launches plainly the first time, and captures a graph the second."""
        key = tuple(map(self._address, run.operands))
        is_known, graph = key in run.graphs, run.graphs.pop(key, None)
        if is_known and graph is None and run not in self._uncapturable:
            graph = self.device.record(lambda: self._run(run.body, {}))
            if graph is None:
                self._uncapturable.add(run)
        if graph is None:
            self._run(run.body if run in self._uncapturable else run.parts, {})
        else:
            graph()
        run.graphs[key] = graph  # only now, so that a run that failed is not captured next
        if len(run.graphs) > _MOST_GRAPHS:
            del run.graphs[next(iter(run.graphs))]

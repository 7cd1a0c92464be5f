"""A scheduled program's kernels as one module of NVVM IR.

Each is `void kernel<n>(char *frame, int64 steps..., int64 places...)`, given the step of each host loop around it.
The frame is a small table in device memory with every address that a call uses, so a launch has
the same arguments on every call and a captured graph serves them all.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir

from fad.backends import llvm
from fad.backends.cuda.arithmetic import GLOBAL, SHARED, accumulate_atomically, maths, pin, prefetch, shuffled
from fad.backends.llvm import BYTES, F64, I8, I32, I64, VOID, i64
from fad.backends.llvm.arithmetic import operate
from fad.backends.llvm.scalars import Axes, Scalars
from fad.backends.llvm.walk import Walk
from fad.loops.exprs import Buffer, Role
from fad.loops.index import ZERO, Axis, Quotient, Remainder, Term
from fad.loops.statements import (
    Loop,
    Program,
    Require,
    Statement,
    Store,
    buffers_of,
    instructions,
    leaves,
    walk,
)
from fad.schedule.gpu.statements import (
    WARP,
    Atomic,
    Barrier,
    Grouped,
    Kernel,
    Prefetch,
    Shuffle,
    Strided,
    shared_size,
)

# The frame's first words. STATUS is 0, or a failed check's number plus 1 with its value in DETAIL.
STATUS, DETAIL, MAIL, SCRATCH, HEAD = range(5)
_MOST_WORDS = 256  # in a launch's arguments, which may take 4 KB
_FEW_REGISTERS = 64  # for each thread, which lets a multiprocessor hold 32 warps
_FEW_INSTRUCTIONS = 128  # a longer kernel might spill


@dataclass(frozen=True)
class Frame:
    """Which word of the frame holds what."""

    addresses: dict[Buffer, int]  # of each argument and each growing buffer
    values: dict[Buffer, int]  # room for each argument of one element, in case it comes from the host
    size: int

    @staticmethod
    def of(program: Program) -> Frame:
        growing = (buffer for buffer in program.offsets if buffer.role is Role.GROWING)
        addresses = {buffer: slot for slot, buffer in enumerate((*program.arguments, *growing), HEAD)}
        single = (buffer for buffer in program.arguments if buffer.size == 1)
        values = {buffer: slot for slot, buffer in enumerate(single, HEAD + len(addresses))}
        return Frame(addresses, values, HEAD + len(addresses) + len(values))

    @property
    def fillers(self) -> dict[str, range]:
        """The kernels that write the frame from their arguments, which a launch copies at once."""
        slots = range(SCRATCH, self.size)
        return {f"fill{at}": slots[at : at + _MOST_WORDS] for at in range(0, len(slots), _MOST_WORDS)}


@dataclass(frozen=True)
class Entry:
    """How a kernel is launched. Those that are equal but for their buffers have one name, and are told where these are."""

    name: str
    kernel: Kernel
    steps: tuple[Axis, ...]
    places: tuple[
        int, ...
    ] = ()  # for each buffer, its word in the frame or else its offset in scratch memory


def _in_memory(kernel: Kernel) -> list[Buffer]:
    own = {*kernel.local, *kernel.shared}
    return [buffer for buffer in buffers_of([kernel]) if buffer not in own]


def entries(program: Program) -> list[Entry]:
    found = [(statement, steps) for statement, steps in leaves(program.body) if isinstance(statement, Kernel)]
    result = [Entry(f"kernel{n}", *pair) for n, pair in enumerate(found)]
    slots = Frame.of(program).addresses
    outlines = [
        (e.kernel.block.extent, len(e.kernel.accesses), *(b.nbytes for b in _in_memory(e.kernel)))
        for e in result
    ]
    alike = collections.Counter(outlines)
    equal: dict[str, dict[int, tuple[int, ...]]] = collections.defaultdict(dict)
    for n, (entry, outline) in enumerate(zip(result, outlines, strict=True)):
        places = tuple(slots[b] if b in slots else program.offsets[b] for b in _in_memory(entry.kernel))
        if alike[outline] > 1 and 0 < len(places) <= _MOST_WORDS:
            module = ir.Module()
            _define(module, Entry("kernel", entry.kernel, entry.steps, places), program, slots, False)
            equal[str(module)][n] = places
    for group in (group for group in equal.values() if len(group) > 1):
        for n, places in group.items():
            result[n] = dataclasses.replace(result[n], name=f"kernel{min(group)}", places=places)
    return result


class _Scalars(Scalars):
    def __init__(self, thread: _Thread, axes: Axes) -> None:
        super().__init__(thread.b, thread.addresses.__getitem__, axes)
        self.written = thread.kernel.written

    def maths(self, name: str, *operands: ir.Value) -> ir.Value:
        return maths(self.b, name, *operands)

    def _term(self, term: Term, axes: Axes) -> ir.Value:
        """A GPU divides 32-bit numbers several times faster."""
        if isinstance(term, Quotient | Remainder) and term.index.within(2**31) and term.divisor < 2**31:
            divide = self.b.udiv if isinstance(term, Quotient) else self.b.urem
            return self.b.zext(
                divide(self.b.trunc(self.index(term.index, axes), I32), I32(term.divisor)), I64
            )
        return super()._term(term, axes)

    def fetch(self, buffer: Buffer, place: ir.Value) -> ir.Value:
        value = self.b.load(place)
        if buffer not in self.written:  # so that it goes through the read-only cache
            value.set_metadata("invariant.load", self.b.module.add_metadata([]))
        return value

    def store(self, store: Store) -> None:
        """A store that is turned off loads nothing either."""
        if store.when is None:
            self.write(store, self.value(store.value), None)
            return
        with self.b.if_then(self.value(store.when)):
            known = dict(self._known)
            self.write(store, self.value(store.value), None)
            self._known = {expr: value for expr, value in known.items() if store.buffer not in expr.buffers}

    def put(self, store: Store, place: ir.Value, value: ir.Value, when: ir.Value | None) -> ir.Value | None:
        if not (store.combine and isinstance(store, Atomic)):
            return super().put(store, place, value, when)
        accumulate_atomically(self.b, store.combine, store.buffer.dtype, place, value)
        return None


def _special(b: ir.IRBuilder, register: str) -> ir.Value:
    return b.zext(llvm.call(b, f"llvm.nvvm.read.ptx.sreg.{register}.x", I32), I64)


def _word(b: ir.IRBuilder, frame: ir.Value, slot: int, kind: ir.Type = I64) -> ir.Value:
    return b.bitcast(b.gep(frame, [i64(8 * slot)]), kind.as_pointer())


class _Thread(Walk):
    """Emits what one thread of a kernel does. It uses no phi node, so the simulator can cut a block anywhere."""

    def __init__(
        self, b: ir.IRBuilder, kernel: Kernel, frame: ir.Value, addresses: Mapping[Buffer, ir.Value]
    ) -> None:
        self.b, self.kernel, self.frame, self.addresses = b, kernel, frame, dict(addresses)
        self.number, self.block_number = _special(b, "tid"), _special(b, "ctaid")
        in_grid = b.add(b.mul(self.block_number, i64(kernel.thread.extent)), self.number)
        spills = dict(kernel.spills)
        for buffer in (*kernel.local, *kernel.shared):
            kind, owners = llvm.memory_type(buffer.dtype), kernel.team if buffer in kernel.shared else 1
            size = buffer.size
            if buffer in spills:
                start, owner = addresses[spills[buffer]], b.udiv(in_grid, i64(owners))
            elif buffer in kernel.shared:
                size = shared_size(buffer, owners, kernel.thread.extent)
                start = self._shared(kind, size * (kernel.thread.extent // owners))
                owner = b.udiv(self.number, i64(owners))
            else:
                start, owner = b.bitcast(b.alloca(ir.ArrayType(kind, buffer.size)), kind.as_pointer()), i64(0)
            self.addresses[buffer] = b.gep(start, [b.mul(owner, i64(size))])

    def _shared(self, kind: ir.Type, size: int) -> ir.Value:
        module, array = self.b.module, ir.ArrayType(kind, size + -size % 4)
        variable = ir.GlobalVariable(
            module, array, module.get_unique_name(f"shared{len(module.globals)}"), SHARED
        )
        variable.linkage, variable.align, variable.initializer = "internal", 8, array(ir.Undefined)
        return self.b.addrspacecast(self.b.gep(variable, [I32(0), I32(0)]), kind.as_pointer())

    def run(self, steps: Axes) -> None:
        b, kernel = self.b, self.kernel
        axes = {**steps, kernel.block: self.block_number, kernel.thread: self.number}
        with b.if_then(_Scalars(self, axes).value(kernel.when)) if kernel.when else contextlib.nullcontext():
            self.block(kernel.body, _Scalars(self, axes))
        b.ret_void()

    def scalars(self, axes: Axes) -> Scalars:
        return _Scalars(self, axes)

    def fail(self, status: int, details: Sequence[ir.Value]) -> None:
        b = self.b
        with b.if_then(b.icmp_unsigned("==", self.number, i64(0))):
            for value in details:
                b.store(value, _word(b, self.frame, DETAIL, F64))
            b.store(i64(status), _word(b, self.frame, STATUS))
        b.ret_void()

    def statement(self, statement: Statement, scalars: Scalars) -> None:
        b = self.b
        match statement:
            case Barrier():
                if self.kernel.team > WARP:
                    llvm.call(b, "llvm.nvvm.barrier0", VOID)
                else:
                    llvm.call(b, "llvm.nvvm.bar.warp.sync", VOID, self._members())
                for buffer in self.kernel.written:
                    scalars.forget(buffer)
            case Prefetch(element):
                prefetch(b, b.gep(self.addresses[element.buffer], [scalars.index(element.index)]))
            case Shuffle(buffer, combine):
                total, distance = scalars.read(buffer, ZERO, False), min(self.kernel.team, WARP)
                while distance := distance // 2:
                    total = operate(
                        b, combine, buffer.dtype, total, shuffled(b, total, self._members(), distance)
                    )
                b.store(scalars.to_memory(buffer, total), self.addresses[buffer])
            case _:
                super().statement(statement, scalars)

    def _members(self) -> ir.Value:
        """The mask of this thread's team within its warp."""
        size = self.kernel.team
        if size >= WARP:
            return I32(-1)
        first = self.b.and_(self.b.trunc(self.number, I32), I32(WARP - size))
        return self.b.shl(I32(2**size - 1), first)

    def loop(self, loop: Loop, stop: ir.Value, scalars: Scalars) -> None:
        b = self.b
        first, step = (loop.first, loop.step) if isinstance(loop, Strided) else (ZERO, 1)
        start, size = scalars.index(first), loop.size if isinstance(loop, Grouped) else 1
        group = lambda at, span: [b.add(at, i64(k), flags=["nsw"]) for k in range(0, span, step)]
        if size == 1 or loop.limit is not None:
            with self._counted(loop, start, stop, size * step, scalars) as at:
                self._iterations(loop, group(at, size * step), 1, stop, scalars)
            return
        # All threads take the same number of whole groups, and then the rest as one more.
        rest = loop.axis.extent % (size * step)
        if whole := loop.axis.extent - rest:
            with self._counted(loop, start, i64(whole), size * step, scalars) as at:
                self._iterations(loop, group(at, size * step), size, stop, scalars)
        self._iterations(loop, group(b.add(start, i64(whole)), rest), rest // step, stop, scalars)

    @contextlib.contextmanager
    def _counted(
        self, loop: Loop, start: ir.Value, stop: ir.Value, step: int, scalars: Scalars
    ) -> Iterator[ir.Value]:
        b = self.b
        counter = llvm.stack_slot(b, I64)
        b.store(start, counter)
        head, body, done = (b.append_basic_block(name) for name in ("head", "body", "done"))
        b.branch(head)
        b.position_at_end(head)
        current = b.load(counter)
        goes_on = b.icmp_signed("<", current, stop)
        if loop.test is not None:
            goes_on = b.and_(goes_on, _Scalars(self, {**scalars.axes, loop.axis: current}).value(loop.test))
        b.cbranch(goes_on, body, done)
        b.position_at_end(body)
        yield current
        b.store(b.add(current, i64(step), flags=["nsw"]), counter)
        b.branch(head)
        b.position_at_end(done)

    def _iterations(
        self, loop: Loop, values: Sequence[ir.Value], certain: int, stop: ir.Value, scalars: Scalars
    ) -> None:
        """Those after the `certain` ones may not exist. They then load what the loop's last one does, and do no more."""
        b = self.b
        tests = [None if k < certain else b.icmp_signed("<", at, stop) for k, at in enumerate(values)]
        places = (
            at if test is None else b.select(test, at, b.sub(stop, i64(1)))
            for at, test in zip(values, tests, strict=True)
        )
        group = [_Scalars(self, {**scalars.axes, loop.axis: at}) for at in places]
        if len(group) > 1 and isinstance(loop, Grouped):
            pin(b, [iteration.value(expr) for iteration in group for expr in loop.early])
        for iteration, test in zip(group, tests, strict=True):
            with contextlib.nullcontext() if test is None else b.if_then(test):
                self.block(loop.body, iteration)


def _locate(b: ir.IRBuilder, frame: ir.Value, slot: ir.Value, offset: ir.Value, buffer: Buffer) -> ir.Value:
    word = b.gep(frame, [b.mul(slot, i64(8))])
    start = b.load(b.bitcast(word, I8.as_pointer(GLOBAL).as_pointer()))
    start.set_metadata("invariant.load", b.module.add_metadata([]))
    return b.bitcast(
        b.gep(b.addrspacecast(start, BYTES), [offset]), llvm.memory_type(buffer.dtype).as_pointer()
    )


def _start(module: ir.Module, name: str, words: int, threads: int) -> ir.IRBuilder:
    function = ir.Function(module, ir.FunctionType(VOID, [BYTES, *[I64] * words]), name)
    for key, value in (("kernel", 1), ("maxntidx", threads)):
        module.add_named_metadata("nvvm.annotations", [function, key, I32(value)])
    return ir.IRBuilder(function.append_basic_block("entry"))


def _waits_for_memory(kernel: Kernel) -> bool:
    """Then it needs warps to cover the wait more than registers to keep addresses in. In float64 it would spill."""
    groups = [statement for statement in walk(kernel.body) if isinstance(statement, Grouped)]
    is_narrow = all(x.dtype.itemsize <= 4 for group in groups for x in group.early)
    return len(groups) > 1 and is_narrow and instructions(kernel.body) <= _FEW_INSTRUCTIONS


def _define(
    module: ir.Module, entry: Entry, program: Program, slots: Mapping[Buffer, int], may_have_failed: bool
) -> None:
    kernel, count = entry.kernel, len(entry.steps)
    b = _start(module, entry.name, count + len(entry.places), kernel.thread.extent)
    function, buffers = b.function, _in_memory(kernel)
    if _waits_for_memory(kernel):
        module.add_named_metadata("nvvm.annotations", [function, "maxnreg", I32(_FEW_REGISTERS)])
    frame, *steps = function.args[: 1 + count]
    places = function.args[1 + count :] or [
        i64(slots[x] if x in slots else program.offsets[x]) for x in buffers
    ]
    addresses = {
        buffer: _locate(b, frame, *((place, i64(0)) if buffer in slots else (i64(SCRATCH), place)), buffer)
        for buffer, place in zip(buffers, places, strict=True)
    }
    if any(isinstance(statement, Barrier | Shuffle) for statement in walk(kernel.body)):
        inner = b  # LLVM would move accesses through noalias pointers across a barrier
    else:
        given = [*addresses.values(), frame, *steps]
        inner = llvm.internal_function(
            module, f"{entry.name}_body", VOID, [value.type for value in given], "alwaysinline"
        )
        b.call(inner.function, given)
        b.ret_void()
        addresses = dict(zip(addresses, inner.function.args, strict=False))
        frame, *steps = inner.function.args[len(addresses) :]
        for pointer in addresses.values():
            pointer.add_attribute("noalias")
    thread = _Thread(inner, kernel, frame, addresses)
    if may_have_failed:
        with inner.if_then(inner.icmp_signed("!=", inner.load(_word(inner, frame, STATUS)), i64(0))):
            inner.ret_void()
    thread.run(dict(zip(entry.steps, steps, strict=True)))


def _define_filler(module: ir.Module, name: str, slots: range) -> None:
    b = _start(module, name, len(slots), 1)
    frame, *words = b.function.args
    for slot, word in zip((STATUS, *slots), (i64(0), *words), strict=True):
        b.store(word, _word(b, frame, slot))
    b.ret_void()


def generate(program: Program, chosen: Iterable[Entry], fills: bool = True) -> str:
    """The chosen kernels and, if it `fills`, those that write the frame.

    `toolkit` adds the lines that name NVVM's version.
    """
    module, frame = ir.Module("fad"), Frame.of(program)
    module.triple = "nvptx64-nvidia-cuda"
    may_fail = any(isinstance(statement, Require) for statement in walk(program.body))
    for entry in {entry.name: entry for entry in chosen}.values():
        _define(module, entry, program, frame.addresses, may_fail)
    for name, slots in frame.fillers.items() if fills else ():
        _define_filler(module, name, slots)
    return str(module)
